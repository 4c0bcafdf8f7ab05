"""Evaluation during training, through Detectron2's `COCOEvaluator`."""

import json
import math

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Boxes, Instances
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rawdet.d2.data.catalog import register_discovered_datasets
from rawdet.d2.evaluation.evaluator import ClassMappingEvaluator
from tests.support.helpers import read_metrics_json, run_cli, write_toy_dataset
from tests.support.training import TINY_RCNN_ARGUMENTS


def rasterize_boxes(boxes, height, width):
    """Return an (N, H, W) boolean mask for each of the (N, 4) boxes."""
    x0, y0, x1, y1 = boxes.T[..., None, None]
    rows = torch.arange(height)[:, None]
    columns = torch.arange(width)
    return (x0 <= columns) & (columns < x1) & (y0 <= rows) & (rows < y1)


def evaluate_noisy_detections(output_directory, detection_count):
    """Evaluate `detection_count` copies of each frame's label, with noisy boxes and masks."""
    register_discovered_datasets()
    evaluator = ClassMappingEvaluator("toy_val", [], str(output_directory))
    evaluator.reset()
    class_count = len(MetadataCatalog.get("toy_val").thing_classes)
    for record in DatasetCatalog.get("toy_val"):
        box = torch.tensor(record["annotations"][0]["bbox"])
        image_size = (record["height"], record["width"])
        instances = Instances(
            image_size,
            pred_boxes=Boxes(box + 4 * torch.randn(detection_count, 4)),
            pred_masks=rasterize_boxes(box + 10 * torch.randn(detection_count, 4), *image_size),
            scores=torch.rand(detection_count),
            pred_classes=torch.randint(class_count, (detection_count,)),
        )
        evaluator.process([record], [{"instances": instances}])
    return evaluator.evaluate()


@pytest.mark.parametrize("task", ["bbox", "segm"])
@pytest.mark.parametrize("class_names", [["car"], ["person", "bicycle", "car"]])
def test_per_class_metrics_match_pycocotools(tmp_path, class_names, task):
    write_toy_dataset(6, class_names)
    results = evaluate_noisy_detections(tmp_path, 12)
    assert results["bbox"]["AP50"] != results["segm"]["AP50"]
    actual = results[task]
    ground_truth = COCO(MetadataCatalog.get("toy_val").json_file)
    detections = json.loads((tmp_path / "coco_instances_results.json").read_text())
    reference = COCOeval(ground_truth, ground_truth.loadRes(detections), task)
    reference.evaluate()
    reference.accumulate()
    precision = 100 * reference.eval["precision"][..., 0, -1]  # IoU, recall, class
    assert 0 < actual["AP50"] < 100
    for index, name in enumerate(class_names):
        assert actual[f"AP-{name}"] == pytest.approx(precision[..., index].mean())
        assert actual[f"AP50-{name}"] == pytest.approx(precision[0, :, index].mean())


def test_mask_ap50_is_nan_for_class_without_labels(tmp_path):
    write_toy_dataset(2)
    actual = evaluate_noisy_detections(tmp_path, 12)["segm"]
    assert math.isnan(actual["AP50-car"])
    assert actual["AP50-person"] >= 0


def test_no_detections_score_zero(tmp_path):
    write_toy_dataset(2)
    actual = evaluate_noisy_detections(tmp_path, 0)["bbox"]
    assert [actual[key] for key in ("AP", "AP50", "AP-person", "AP50-bicycle")] == [0] * 4
    assert math.isnan(actual["AP50-car"])  # it has no labels


def test_classes_are_matched_by_name(tmp_path):
    write_toy_dataset(3)
    register_discovered_datasets()
    evaluator = ClassMappingEvaluator("toy_val", ["Car", "dog", "person"], str(tmp_path))
    evaluator.reset()
    for record, predicted_class in zip(DatasetCatalog.get("toy_val"), (2, 1, 0), strict=True):
        instances = Instances(
            (64, 96),
            pred_boxes=Boxes(torch.tensor([record["annotations"][0]["bbox"]])),
            scores=torch.ones(1),
            pred_classes=torch.tensor([predicted_class]),
        )
        evaluator.process([record], [{"instances": instances}])
    metrics = evaluator.evaluate()["bbox"]
    actual = [round(metrics[f"AP50-{name}"]) for name in ("person", "bicycle", "car")]
    assert actual == [100, 0, 100]


def test_proposal_network_is_evaluated(tmp_path, capsys):
    write_toy_dataset()
    run_directory = tmp_path / "run"
    arguments = [*TINY_RCNN_ARGUMENTS, "OUTPUT_DIR", run_directory]
    arguments += ["MODEL.META_ARCHITECTURE", "ProposalNetwork", "MODEL.FRONTEND.NAME", ""]
    arguments += ["MODEL.RPN.POST_NMS_TOPK_TEST", 200]
    run_cli("train", *arguments)
    recall = read_metrics_json(run_directory)[-1]["box_proposals/AR@100"]
    assert recall > 0
    assert (run_directory / "inference/box_proposals.pkl").is_file()
    capsys.readouterr()
    run_cli("train", "--eval-only", "--resume", *arguments)
    assert f"Proposals on toy_val: AR@100 {recall:.1f}" in capsys.readouterr().out
