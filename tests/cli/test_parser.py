"""Tests of the argument parser."""

import sys

import pytest

from rawdet.cli import simulate
from rawdet.cli.arguments import ILLUMINATION_NAMES
from rawdet.simulation.camera import CAMERA_PRESETS
from rawdet.simulation.illumination import ILLUMINATION_PATTERNS
from rawdet.simulation.mosaic_camera import MOSAIC_CAMERA_PRESETS
from tests.support.helpers import run_cli, run_subprocess


def test_parser_imports_no_heavy_library():
    program = "import sys, rawdet.cli; rawdet.cli.main([]); print(*sys.modules)"
    modules = set(run_subprocess([sys.executable, "-c", program], check=True).stdout.split())
    assert "rawdet.cli.simulate" in modules
    assert not modules & {"cv2", "numpy", "rawpy", "torch", "yaml"}


def test_parser_choices_match_simulator():
    """The parser repeats these names, since importing the simulator would slow down --help."""
    assert list(ILLUMINATION_NAMES) == list(ILLUMINATION_PATTERNS)
    assert sorted(simulate._CAMERA_NAMES) == sorted([*CAMERA_PRESETS, *MOSAIC_CAMERA_PRESETS])


@pytest.mark.parametrize(
    "command", "demo detect eval adapt render inspect prepare train compare simulate export".split()
)
def test_help_prints_usage(command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_cli(command, "--help")
    assert exit_info.value.code == 0
    assert f"rawdet {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["demo", "--steps", "0"], "--steps: must be at least 1, got 0"),
        (["demo", "--steps", "x"], "--steps: invalid int value: 'x'"),
        (["eval", "--ev", "1"], "--ev: must be from -20 to 0, got 1"),
        (["eval", "--ev", "dusk"], "one of shade, backlight, lamps, narrow-shadows, "),
        (["eval", "--map", "truck"], "--map: must be NAME=OTHER, such as truck=car, got truck"),
        (["export", "--shape", "33x64"], "must be even and from 32 to 12000, got 33x64"),
    ],
)
def test_parser_error_names_option_and_value(arguments, expected_message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    assert exit_info.value.code == 2
    assert expected_message in capsys.readouterr().err
