"""A run that is trained on tiles is scored on tiles, and loads with them."""

import json

import numpy as np
import pytest

from rawdet import load_detector
from rawdet.d2.data.catalog import read_dataset_labels
from tests.support.helpers import run_cli, write_toy_dataset
from tests.support.training import TINY_RCNN_ARGUMENTS, make_training_arguments


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["rcnn", "hub"])
def test_training_scores_the_boxes_of_the_loaded_run(tmp_path, model_type):
    if model_type == "hub":
        arguments = make_training_arguments("hub", tmp_path)
    else:
        write_toy_dataset()
        arguments = [*TINY_RCNN_ARGUMENTS, "INPUT.RAW.PATCH_SIZE", 0, "SOLVER.MAX_ITER", 2]
        arguments += ["MODEL.FRONTEND.NAME", "adaptive", "TEST.DETECTIONS_PER_IMAGE", 8]
    run_directory = tmp_path / "run"
    overrides = ["INPUT.RAW.TILE_SIZE", 64, "TEST.EVAL_PERIOD", 1, "OUTPUT_DIR", run_directory]
    run_cli("train", *arguments, *overrides)

    record = read_dataset_labels("toy_val").records[0]
    results = json.loads((run_directory / "inference/coco_instances_results.json").read_text())
    scores = [entry["score"] for entry in results if entry["image_id"] == record["image_id"]]
    detections = load_detector(run_directory)(record["file_name"])
    np.testing.assert_allclose(scores, detections.scores, atol=1e-3)
    untiled = load_detector(run_directory, tile=False)(record["file_name"])
    assert len(detections) > len(untiled) > 0
