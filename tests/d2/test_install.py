"""Tests of the package as pip installs it, from a wheel and from a git repository."""

import os
import shutil
import sys

import pytest

from rawdet import __version__
from tests.support.helpers import REPOSITORY_ROOT, run_subprocess

PIP = [sys.executable, "-m", "pip"]
OFFLINE_OPTIONS = ["--no-deps", "--no-build-isolation", "--no-index"]
FIND_CONFIG_PROGRAM = """
from rawdet.d2.config import find_config
print(find_config("configs/raw_yj.yaml"))
"""
MINIMAL_DEMO_PROGRAM = """
from rawdet.cli import main
from rawdet.commands import demo
demo.SPLIT_SIZES = {"train": 4, "val": 2}
main(["demo", "--steps", "2"])
"""


@pytest.fixture
def source_directory(tmp_path):
    """A copy of the files that a build needs."""
    directory = tmp_path / "source"
    for name in ("rawdet", "configs"):
        shutil.copytree(
            REPOSITORY_ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, directory)
    return directory


def assert_installed_package_runs(requirement, source_directory, extra_program=""):
    """Install `requirement` and delete its source. Check its script and configs from outside."""
    site_directory = source_directory.parent / "site"
    run_subprocess(
        [
            *PIP,
            "install",
            *OFFLINE_OPTIONS,
            "--no-compile",
            "--target",
            site_directory,
            requirement,
        ],
        check=True,
    )
    shutil.rmtree(source_directory)
    options = {
        "cwd": source_directory.parent,
        "env": {**os.environ, "PYTHONPATH": str(site_directory)},
    }
    result = run_subprocess([site_directory / "bin/rawdet", "--version"], **options)
    assert result.stdout == f"rawdet {__version__}\n", result.stderr
    result = run_subprocess([sys.executable, "-c", FIND_CONFIG_PROGRAM + extra_program], **options)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(site_directory))


def test_wheel_install_finds_configs_and_runs_demo(source_directory, tmp_path):
    run_subprocess(
        [*PIP, "wheel", *OFFLINE_OPTIONS, "--wheel-dir", tmp_path, source_directory], check=True
    )
    (wheel_path,) = tmp_path.glob("*.whl")
    assert_installed_package_runs(wheel_path, source_directory, MINIMAL_DEMO_PROGRAM)
    assert (tmp_path / "runs/demo/demo.png").exists()


def test_git_install_finds_configs(source_directory):
    author_options = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*author_options, "commit", "-m", "test"]):
        run_subprocess(["git", *arguments], cwd=source_directory, check=True)
    assert_installed_package_runs(f"git+{source_directory.as_uri()}", source_directory)
