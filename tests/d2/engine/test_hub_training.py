"""End-to-end training of hub models with `rawdet train`."""

import json
import re
import shutil

import numpy as np
import pytest

from rawdet import load_detector
from rawdet.detectors.huggingface.serialization import load_pretrained_model
from tests.support.helpers import (
    read_csv_rows,
    read_metrics_json,
    run_cli,
    run_cli_expecting_error,
    write_toy_dataset,
)
from tests.support.tiny_models import MODEL_FAMILIES, save_tiny_model
from tests.support.training import (
    TINY_HUB_OVERRIDES,
    TOY_DATASET_OVERRIDES,
    load_final_checkpoint,
    load_final_weights,
)


@pytest.fixture(scope="module")
def detr_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("detr"))


def make_train_arguments(dataset_directory, model_directory, run_directory):
    overrides = ["MODEL.WEIGHTS", model_directory, *TINY_HUB_OVERRIDES]
    return ["train", dataset_directory, "--output", run_directory, *overrides]


@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_trained_model_detects_the_evaluated_boxes(tmp_path, capsys, family):
    dataset_directory = write_toy_dataset(categories=("car", "crate"))
    model_directory = save_tiny_model(tmp_path / "model", family)
    run_directory = tmp_path / "run"
    label_path = dataset_directory / "train.json"
    labels = json.loads(label_path.read_text())
    label_path.write_text(json.dumps(labels | {"annotations": labels["annotations"][:2]}))

    arguments = make_train_arguments(dataset_directory, model_directory, run_directory)
    run_cli(*arguments, "TEST.SELECTION_DATASET", "")  # so that the run opens the trained weights
    output_lines = capsys.readouterr().out.splitlines()
    assert len(output_lines) == 8
    assert "4 frames, 2 boxes of car, crate" in output_lines[0]
    assert "AP50" in output_lines[4]
    assert output_lines[-1].startswith(("Use it with", "Training made the model worse"))
    assert "Starting training" in (run_directory / "log.txt").read_text()
    assert read_metrics_json(run_directory)[0]["total_loss"] > 0

    shutil.rmtree(model_directory)
    moved_run = run_directory.rename(tmp_path / "moved")
    detections = load_detector(moved_run)(dataset_directory / "raw/0.dng")
    results = json.loads((moved_run / "inference/coco_instances_results.json").read_text())
    expected_boxes = np.array([result["bbox"] for result in results if result["image_id"] == 0])
    expected_boxes[:, 2:] += expected_boxes[:, :2]
    assert detections.class_names == ["car", "crate"]
    assert len(detections) == len(expected_boxes)
    assert np.abs(detections.boxes[:, None] - expected_boxes).max(2).min(1).max() < 0.1


@pytest.mark.slow
def test_train_recommends_only_a_model_that_is_no_worse(tmp_path, detr_directory, capsys):
    dataset_directory = write_toy_dataset(categories=("person", "car"))
    # Label the model's own detections, so that training can only lower its score.
    detector = load_detector(detr_directory, size=96)
    labels = json.loads((dataset_directory / "val.json").read_text())
    category_ids = {category["name"]: category["id"] for category in labels["categories"]}
    annotations = []
    for image in labels["images"]:
        detections = detector(dataset_directory / f"raw/{image['id']}.dng")
        for (x0, y0, x1, y1), name in zip(detections.boxes.tolist(), detections.names, strict=True):
            if name in category_ids:
                annotation = {"image_id": image["id"], "category_id": category_ids[name]}
                annotation |= {"id": len(annotations) + 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
                annotations.append(annotation)
    (dataset_directory / "val.json").write_text(json.dumps(labels | {"annotations": annotations}))

    options = ["--model", detr_directory, "--size", 96, "--output", tmp_path / "run"]
    run_cli("train", dataset_directory, *options, "SOLVER.MAX_ITER", 2, "SOLVER.BASE_LR", 0.3)
    output = capsys.readouterr().out
    assert float(re.search(r"AP before training ([\d.]+)", output)[1]) > 50
    assert "made the model worse" in output
    assert "Use it with" not in output
    actual_weights = load_pretrained_model(str(tmp_path / "run/transformers"))[0].state_dict()
    for key, tensor in load_pretrained_model(str(detr_directory))[0].state_dict().items():
        assert actual_weights[key].equal(tensor)


@pytest.mark.parametrize(
    ("overrides", "expected_trained"),
    [
        ("", {"head"}),
        ("MODEL.HUB.FREEZE_BACKBONE False", {"head", "backbone"}),
        ("MODEL.FRONTEND.FREEZE_DETECTOR True MODEL.FRONTEND.LR_FACTOR 1", {"frontend"}),
    ],
)
def test_training_changes_only_unfrozen_modules(
    tmp_path, detr_directory, overrides, expected_trained
):
    dataset_directory = write_toy_dataset(categories=("motorbike", "person"))
    run_directory = tmp_path / "run"
    arguments = make_train_arguments(dataset_directory, detr_directory, run_directory)
    run_cli(*arguments, *overrides.split())

    initial_weights = load_pretrained_model(str(detr_directory))[0].state_dict()
    final_weights = load_final_weights(run_directory)
    initial_head = initial_weights["class_labels_classifier.weight"]
    if "head" in expected_trained:
        initial_head = initial_head[[3, 0, 4]]  # the pretrained motorcycle, person and "no object"
    max_changes = {
        "head": (final_weights["detector.class_labels_classifier.weight"] - initial_head)
        .abs()
        .max(),
        "backbone": max(
            (final_weights[f"detector.{key}"] - tensor).abs().max()
            for key, tensor in initial_weights.items()
            if "backbone" in key
        ),
        "frontend": (final_weights["frontend.lmbda"] - 0.35).abs(),
    }
    assert {name for name, change in max_changes.items() if change > 0} == expected_trained
    assert max_changes["head"] < 0.01


def test_moved_run_uses_its_saved_config_and_weights(tmp_path, detr_directory, capsys):
    dataset_directory = write_toy_dataset()
    run_directory = tmp_path / "run"
    run_cli(*make_train_arguments(dataset_directory, detr_directory, run_directory))
    metrics_line = capsys.readouterr().out.splitlines()[4]
    moved_run = run_directory.rename(tmp_path / "moved")

    run_cli("train", dataset_directory, "--output", moved_run, "--eval-only")
    output = capsys.readouterr().out
    assert f"Scoring {moved_run / 'model_selected.pth'}" in output
    assert metrics_line in output

    run_cli("train", "--config-file", moved_run / "config.yaml", "--resume", "SOLVER.MAX_ITER", 3)
    run_cli("train", dataset_directory, "--output", moved_run, "--resume")
    assert load_final_checkpoint(moved_run)["iteration"] == 2
    assert not run_directory.exists()
    assert "no checkpoint" in run_cli_expecting_error(
        "train", dataset_directory, "--output", tmp_path / "empty", "--eval-only", "--resume"
    )


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("MODEL.FRONTEND.NAME simrod", "random weights"),
        ("MODEL.FRONTEND.FREEZE_DETECTOR True", "no class 'bicycle'"),
        ("SOLVER.LR_SCHEDULER_NAME cosine", "cosine"),
        ("INPUT.RANDOM_FLIP True", "none, horizontal or vertical"),
    ],
)
def test_invalid_setting_exits_with_one_line(tmp_path, detr_directory, overrides, expected_message):
    arguments = make_train_arguments(write_toy_dataset(), detr_directory, tmp_path / "run")
    assert expected_message in run_cli_expecting_error(*arguments, *overrides.split())


def test_compared_run_supports_eval_adapt_and_export(tmp_path, detr_directory):
    dataset_directory = write_toy_dataset(6, ("car", "person"))
    comparison_directory = tmp_path / "comparison"
    arguments = "compare --configs frozen_detr --frontends rgb simrod".split()
    arguments += [*"--seeds 0 --ev 0 --jobs 1 --output".split(), comparison_directory]
    arguments += ["MODEL.WEIGHTS", detr_directory, "MODEL.FRONTEND.FIT_STEPS", 2]
    run_cli(*arguments, *TINY_HUB_OVERRIDES, *TOY_DATASET_OVERRIDES)
    comparison_rows = read_csv_rows(comparison_directory / "results.csv")
    assert len(comparison_rows) == 2
    assert read_csv_rows(comparison_directory / "leads.csv")
    run_directory = comparison_directory / "simrod/seed0"

    run_cli("eval", dataset_directory, "--model", run_directory, "--output", tmp_path / "eval")
    (evaluation_row,) = read_csv_rows(tmp_path / "eval/results.csv")
    assert float(evaluation_row["AP"]) == pytest.approx(float(comparison_rows[1]["AP"]), abs=0.06)

    raw_directory = dataset_directory / "raw"
    adapted_run = tmp_path / "adapted"
    run_cli("adapt", raw_directory, "--model", run_directory, "--steps", 2, "--output", adapted_run)
    assert load_detector(adapted_run).frontend_name == "simrod"

    run_cli("export", run_directory, "--output", tmp_path / "model.onnx")
    expected = load_detector(run_directory)(raw_directory / "1.dng")
    actual = load_detector(tmp_path / "model.onnx")(raw_directory / "1.dng")
    assert np.abs(actual.boxes - expected.boxes).max() < 0.1
