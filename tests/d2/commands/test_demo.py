"""Tests of `rawdet demo`, and tests that need a more accurate detector than the stored ones."""

import json

import cv2
import numpy as np
import pytest
import torch
from torchvision.ops import box_convert, box_iou

from rawdet import read_raw
from rawdet.d2 import Trainer
from rawdet.d2.data.catalog import validate_datasets
from rawdet.d2.runs.directory import load_inference_config, load_trained_model
from rawdet.detectors.onnx.detector import OnnxDetector
from tests.support.helpers import (
    build_cli_command,
    evaluate_with_pycocotools,
    read_csv_rows,
    read_metrics_json,
    run_cli,
    run_cli_expecting_error,
    run_subprocess,
    write_dng,
)
from tests.support.released_fixtures import read_json

SCENE_HEIGHT = 192
SCENE_WIDTH = 288


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """The demo's run directory, moved after training."""
    root = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAWDET_CACHE", str(root / "cache"))
        result = run_subprocess(build_cli_command("demo", "--output", root / "trained"))
    assert result.returncode == 0 and "AP50" in result.stdout, result.stderr
    assert "Warning" not in result.stderr and "Traceback" not in result.stderr
    return (root / "trained").rename(root / "moved")


@pytest.fixture(scope="module")
def calibration_paths(run_directory):
    return sorted((run_directory / "scenes/raw").glob("train_00*"))


@pytest.fixture(scope="module")
def onnx_path(run_directory, calibration_paths):
    path = run_directory / "model.onnx"
    run_cli("export", run_directory, "--output", path, "--frames", *calibration_paths)
    return path


def test_the_demo_learns(run_directory):
    assert read_metrics_json(run_directory)[-1]["bbox/AP50"] >= 70
    assert cv2.imread(str(run_directory / "demo.png")).std() > 30


def test_demo_rejects_nonempty_directory(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "not an empty directory" in run_cli_expecting_error("demo", "--output", tmp_path)


@pytest.mark.parametrize("model_fixture", ["run_directory", "onnx_path"])
def test_detect_returns_upright_sensor_coordinates(run_directory, tmp_path, request, model_fixture):
    """The scene is enlarged 4x, rotated, and stored with another layout and bit depth."""
    labels = read_json(run_directory / "scenes/val.json")
    annotations = [box for box in labels["annotations"] if box["image_id"] == 1]
    frame = read_raw(run_directory / "scenes/raw/val_000.dng")
    cells = frame.mosaic.reshape(96, 1, 2, 144, 1, 2)
    enlarged = np.broadcast_to(cells, (96, 4, 2, 144, 4, 2)).reshape(768, 1152)
    write_dng(tmp_path / "in/a.dng", np.rot90(enlarged) * 4, "GBRG", 512, 16380, orientation=6)
    model = request.getfixturevalue(model_fixture)
    run_cli("detect", tmp_path / "in", "--model", model, "--output", tmp_path)

    (entry,) = read_json(tmp_path / "detections.json")
    assert (entry["width"], entry["height"]) == (1152, 768)
    detections = [detection for detection in entry["detections"] if detection["score"] > 0.5]
    actual_boxes = torch.tensor([detection["box"] for detection in detections])
    label_boxes = torch.tensor([annotation["bbox"] for annotation in annotations])
    ious, indices = box_iou(box_convert(4 * label_boxes, "xywh", "xyxy"), actual_boxes).max(1)
    class_names = {category["id"]: category["name"] for category in labels["categories"]}
    is_detected = [
        iou > 0.5 and detections[index]["class"] == class_names[annotation["category_id"]]
        for iou, index, annotation in zip(ious, indices, annotations, strict=True)
    ]
    assert np.mean(is_detected) >= 0.75


def test_int8_export_matches_float32_boxes(run_directory, onnx_path, calibration_paths, tmp_path):
    int8_path = tmp_path / "int8.onnx"
    run_cli(
        "export", run_directory, "--int8", "--output", int8_path, "--frames", *calibration_paths
    )
    assert int8_path.stat().st_size < 0.4 * onnx_path.stat().st_size
    frame_path = run_directory / "scenes/raw/val_000.dng"
    expected = OnnxDetector(onnx_path).detect(frame_path)
    actual = OnnxDetector(int8_path).detect(frame_path)
    ious = box_iou(torch.tensor(expected.boxes[expected.scores > 0.8]), torch.tensor(actual.boxes))
    assert ious.max(1).values.mean() > 0.85


def test_int8_export_validates_on_more_than_blank_frames(run_directory, tmp_path, capsys):
    blank_path = write_dng(tmp_path / "a.dng", np.full((SCENE_HEIGHT, SCENE_WIDTH), 4095))
    output_path = tmp_path / "a.onnx"
    run_cli("export", run_directory, "--int8", "--frames", blank_path, "--output", output_path)
    detection_count = int(capsys.readouterr().out.split()[-3])  # "... of N test detections"
    assert detection_count >= 10


def test_two_process_evaluation_matches_one_process(run_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(run_directory))
    arguments = "train --verbose --eval-only --num-gpus 2 --config-file demo".split()
    overrides = ["MODEL.WEIGHTS", run_directory / "model_final.pth", "OUTPUT_DIR", tmp_path]
    result = run_subprocess(build_cli_command(*arguments, *overrides))
    scores = result.stdout.strip().rpartition("copypaste: ")[2].split(",")
    expected_ap = read_metrics_json(run_directory)[-1]["bbox/AP"]
    assert float(scores[0]) == pytest.approx(expected_ap, abs=0.01), result.stderr


def convert_to_crop_xywh(box, margin):
    """Map an (x0, y0, x1, y1) sensor box into the crop that has a (left, top) `margin`."""
    crop_size = np.array([SCENE_WIDTH, SCENE_HEIGHT]) - 2 * np.array(margin)
    start, end = (np.reshape(box, (2, 2)) - margin).clip(0, crop_size).astype(float)
    return [*start.tolist(), *(end - start).tolist()]


def write_cropped_dataset(scenes_directory, directory, margin, frame_count=16):
    """Copy validation scenes with a camera crop, and return labels in the crop's coordinates."""
    labels = read_json(scenes_directory / "val.json")
    labels["images"] = labels["images"][:frame_count]
    width = SCENE_WIDTH - 2 * margin[0]
    height = SCENE_HEIGHT - 2 * margin[1]
    # DefaultCropOrigin and DefaultCropSize
    crop_tags = [(50719, "I", 2, margin), (50720, "I", 2, (width, height))]
    for image in labels["images"]:
        mosaic = read_raw(scenes_directory / "raw" / image["file_name"]).mosaic
        write_dng(directory / "raw" / image["file_name"], mosaic, black=128, tags=crop_tags)
        image.update(width=width, height=height)
    for annotation in labels["annotations"]:
        x, y, w, h = annotation["bbox"]
        annotation["bbox"] = convert_to_crop_xywh([x, y, x + w, y + h], margin)
    image_ids = {image["id"] for image in labels["images"]}
    labels["annotations"] = [
        annotation
        for annotation in labels["annotations"]
        if annotation["image_id"] in image_ids and min(annotation["bbox"][2:]) > 0
    ]
    (directory / "val.json").write_text(json.dumps(labels))
    return labels


def compute_pycocotools_ap(labels, entries, margin):
    """Score the `entries` of a detections.json against the labels of `write_cropped_dataset`."""
    category_ids = {category["name"]: category["id"] for category in labels["categories"]}
    results = [
        {
            "image_id": image["id"],
            "category_id": category_ids[detection["class"]],
            "score": detection["score"],
            "bbox": convert_to_crop_xywh(detection["box"], margin),
        }
        for image, entry in zip(labels["images"], entries, strict=True)
        for detection in entry["detections"]
    ]
    results = [result for result in results if min(result["bbox"][2:]) > 0]
    return 100 * evaluate_with_pycocotools(labels, results).stats[0]


@pytest.mark.parametrize("margin", [(0, 0), (24, 14)], ids=["full_frame", "camera_crop"])
def test_eval_and_trainer_match_pycocotools(run_directory, onnx_path, tmp_path, margin):
    dataset = tmp_path / "datasets/mine"
    labels = write_cropped_dataset(run_directory / "scenes", dataset, margin)
    run_cli(
        "detect", dataset / "raw", "--model", run_directory, "--no-pictures", "--output", tmp_path
    )
    reference_ap = compute_pycocotools_ap(labels, read_json(tmp_path / "detections.json"), margin)
    assert reference_ap > 30

    for model in (run_directory, onnx_path):
        run_cli("eval", dataset, "--model", model, "--ev", 0, -5, "--output", tmp_path / "eval")
        rows = read_csv_rows(tmp_path / "eval/results.csv")
        bright_ap, dark_ap = (float(row["AP"]) for row in rows)
        assert bright_ap == pytest.approx(reference_ap, abs=0.15)
        assert dark_ap < bright_ap - 5
    for ev, expected_ap in ((0, reference_ap), (-5, dark_ap)):
        overrides = ["DATASETS.TEST", "mine_val", "INPUT.RAW.TEST_EV", ev]
        cfg = load_inference_config(run_directory, overrides)
        cfg.OUTPUT_DIR = str(tmp_path / "run")
        model, cfg = load_trained_model(cfg)
        validate_datasets(cfg.DATASETS.TEST)
        assert Trainer.test(cfg, model)["bbox"]["AP"] == pytest.approx(expected_ap, abs=0.15)
