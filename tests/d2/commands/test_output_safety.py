"""Commands that use Detectron2 lose no data on a full disk or among a user's files."""

import pytest

from tests.support.helpers import RELEASE_0_2_DIRECTORY, TINY_MODEL_OVERRIDES, write_toy_dataset
from tests.support.output_safety import assert_command_loses_no_data

FRAMES = RELEASE_0_2_DIRECTORY / "frames"
RGB_RUN = RELEASE_0_2_DIRECTORY / "rgb"
CURVE_RUN = RELEASE_0_2_DIRECTORY / "yeo_johnson"
ADAPTIVE_RUN = RELEASE_0_2_DIRECTORY / "adaptive"
TRAINING_ARGUMENTS = [
    *("--config-file", "quick", *TINY_MODEL_OVERRIDES),
    *("SOLVER.MAX_ITER", 2, "OUTPUT_DIR", "out"),
]
COMMANDS = {
    "eval": ["eval", "toy_val", "--model", ADAPTIVE_RUN, "--output", "out"],
    "export-onnx": ["export", RGB_RUN, "--frames", FRAMES, "--output", "out/a.onnx"],
    "export-table": ["export", CURVE_RUN, "--output", "out/a.csv"],
    "prepare": ["prepare", *TRAINING_ARGUMENTS],
    "train": ["train", "--resume", *TRAINING_ARGUMENTS],
    "eval-only": [
        *("train", "--eval-only", "--config-file", ADAPTIVE_RUN / "config.yaml"),
        *("MODEL.WEIGHTS", ADAPTIVE_RUN / "model_final.pth"),
        *("DATASETS.TEST", "toy_val", "OUTPUT_DIR", "out"),
    ],
    "compare": [
        *("compare", "--runs", ADAPTIVE_RUN, "--ev", 0, "--output", "out"),
        *("DATASETS.TEST", "toy_val"),
    ],
}


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_loses_no_data(name):
    write_toy_dataset(3)
    assert_command_loses_no_data(COMMANDS[name])


def test_adapt_rcnn_loses_no_data():
    raw_directory = write_toy_dataset(5) / "raw"
    arguments = ["adapt", raw_directory, "--model", ADAPTIVE_RUN, "--steps", 1, "--output", "out"]
    assert_command_loses_no_data(arguments, rerun_error=None)  # a finished run is only read


def test_demo_loses_no_data(monkeypatch):
    monkeypatch.setattr("rawdet.commands.demo.SPLIT_SIZES", {"train": 4, "val": 2})
    arguments = ["demo", "--steps", 1, "--output", "out"]
    assert_command_loses_no_data(arguments, rerun_error="not an empty")
