"""Tests of the Makefile."""

import shutil

from tests.support.helpers import REPOSITORY_ROOT, run_subprocess


def test_make_without_conda_explains_how_to_install_it(tmp_path):
    for name in ("Makefile", ".python-version", "environment.yml", "setup.py"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)
    result = run_subprocess(
        [shutil.which("make"), "demo"], cwd=tmp_path, env={"PATH": str(tmp_path)}
    )
    assert result.returncode != 0
    assert "Install micromamba" in result.stderr
