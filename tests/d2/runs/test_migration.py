"""Evaluating a run from 0.2.0, whose files are in no manifest."""

import json
import shutil

import pytest
import torch

from rawdet.utils.output_directory import MANIFEST_FILE_NAME
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    run_cli,
    run_cli_expecting_error,
    write_toy_dataset,
)

RELEASED_RUN = RELEASE_0_2_DIRECTORY / "adaptive"
CATEGORY_ID_OFFSET = 100


def write_scenes_dataset():
    """Write the released run's dataset, with category IDs that differ from the default ones."""
    toy_directory = write_toy_dataset()
    labels_path = toy_directory.rename(toy_directory.with_name("scenes")) / "val.json"
    labels = json.loads(labels_path.read_text())
    for entries, key in ((labels["categories"], "id"), (labels["annotations"], "category_id")):
        for entry in entries:
            entry[key] += CATEGORY_ID_OFFSET
    labels_path.write_text(json.dumps(labels))


def build_evaluate_arguments(run, min_score):
    options = ["--eval-only", "--resume", "--config-file", run / "config.yaml"]
    return ["train", *options, "OUTPUT_DIR", run, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", min_score]


@pytest.fixture(scope="module")
def run_template(tmp_path_factory):
    """The released run, with predictions and without a manifest."""
    root = tmp_path_factory.mktemp("run_template")
    run = shutil.copytree(RELEASED_RUN, root / "run")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAWDET_CACHE", str(root / "cache"))
        monkeypatch.setenv("DETECTRON2_DATASETS", str(root / "datasets"))
        write_scenes_dataset()
        run_cli(*build_evaluate_arguments(run, min_score=0))
    (run / MANIFEST_FILE_NAME).unlink()
    return run


@pytest.fixture
def run(run_template, tmp_path):
    write_scenes_dataset()
    return shutil.copytree(run_template, tmp_path / "run")


def test_unedited_predictions_are_replaced(run):
    json_path = run / "inference/coco_instances_results.json"
    assert json.loads(json_path.read_text())
    run_cli(*build_evaluate_arguments(run, min_score=1))
    assert json.loads(json_path.read_text()) == []


@pytest.mark.parametrize("edit", ["box", "class", "pth"])
def test_edited_predictions_are_not_overwritten(run, edit):
    json_path, pth_path = sorted((run / "inference").iterdir())
    boxes = json.loads(json_path.read_text())
    if edit == "box":
        boxes[0]["bbox"][0] += 1
    elif edit == "class":
        boxes = [box | {"category_id": box["category_id"] - CATEGORY_ID_OFFSET} for box in boxes]
    else:
        torch.save(torch.load(pth_path)[1:], pth_path)
    json_path.write_text(json.dumps(boxes))
    expected_contents = json_path.read_bytes(), pth_path.read_bytes()
    message = run_cli_expecting_error(*build_evaluate_arguments(run, min_score=1))
    assert f"{json_path}: would be overwritten" in message
    assert (json_path.read_bytes(), pth_path.read_bytes()) == expected_contents


def test_user_log_blocks_training_but_not_evaluation(tmp_path):
    write_toy_dataset().rename(tmp_path / "datasets/scenes")
    run = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    (run / "log.txt").write_text("notes\n")
    arguments = ["--resume", "--config-file", run / "config.yaml", "OUTPUT_DIR", run]
    run_cli("train", "--eval-only", *arguments)
    assert (run / "inference/coco_instances_results.json").exists()
    assert "log.txt: would be overwritten" in run_cli_expecting_error("train", *arguments)
