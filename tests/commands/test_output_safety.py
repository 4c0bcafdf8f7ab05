"""Commands that need no Detectron2 lose no data on a full disk or among a user's files."""

import json
import shutil

import cv2
import numpy as np
import pytest

from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    REPOSITORY_ROOT,
    make_coco_labels,
    run_cli,
    write_toy_dataset,
)
from tests.support.output_safety import (
    assert_command_loses_no_data,
    get_exit_code,
    read_output_files,
)

pytestmark = pytest.mark.slow

FRAMES = RELEASE_0_2_DIRECTORY / "frames"
HUB_MODEL = REPOSITORY_ROOT / "tests/released/0.4.0/transformers_model"


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_detect_loses_no_data():
    assert_command_loses_no_data(["detect", FRAMES, "--model", HUB_MODEL, "--output", "out"])


def test_render_loses_no_data():
    assert_command_loses_no_data(["render", FRAMES, "--output", "out"])


def test_simulate_loses_no_data(tmp_path):
    (tmp_path / "photos").mkdir()
    cv2.imwrite("photos/a.jpg", np.full((64, 96, 3), 99, np.uint8))
    labels = make_coco_labels([("a.jpg", 96, 64)], [(0, 0, [1, 2, 30, 20])])
    (tmp_path / "val.json").write_text(json.dumps(labels))
    assert_command_loses_no_data(["simulate", "val.json", "--images", "photos", "--output", "out"])


def test_adapt_hub_model_loses_no_data():
    raw_directory = write_toy_dataset(5) / "raw"
    arguments = ["adapt", raw_directory, "--model", HUB_MODEL, "--steps", 1, "--output", "out"]
    assert_command_loses_no_data(arguments, rerun_error=None)  # a finished run is only read


@pytest.mark.parametrize("command", [["render"], ["detect", "--model", HUB_MODEL]])
def test_image_is_overwritten_only_from_the_same_source(tmp_path, command):
    day_path = shutil.copytree(FRAMES, tmp_path / "day") / "scene.dng"
    night_path = shutil.copytree(FRAMES, tmp_path / "night") / "scene.dng"
    arguments = [*command, "--output", tmp_path / "out"]
    for _ in range(2):
        assert get_exit_code([*arguments, day_path]) is None
    expected_files = read_output_files(tmp_path / "out")
    if "render" in command:
        assert "was written from other input;" in get_exit_code([*arguments, night_path])
    assert get_exit_code([*arguments, tmp_path / "unreadable.dng"]) == 1
    assert read_output_files(tmp_path / "out") == expected_files
    if "detect" in command:
        run_cli(*arguments, night_path)
        image_path = tmp_path / "out/scene.jpg"
        assert image_path.read_bytes() == expected_files[image_path]
        run_cli(*arguments, "--no-pictures", "--min-score", 0.9, day_path)
        assert [path.name for path in tmp_path.glob("out/*.jpg")] == ["night_scene_dng.jpg"]
