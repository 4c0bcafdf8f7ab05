"""COCO evaluation of a model whose class list differs from the dataset's."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator
from detectron2.utils.file_io import PathManager
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rawdet.d2.runs.paths import COCO_RESULTS_FILE_NAME
from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.breakdown import compute_size_samples
from rawdet.evaluation.matching import GroundTruth, MatchResult, match_detections
from rawdet.labels.class_names import map_class_indices
from rawdet.utils.errors import RawError

CocoEntry = dict[str, Any]


class ClassMappingEvaluator(DatasetEvaluator):
    """Wraps a `COCOEvaluator`, and maps the model's classes to the dataset's by name.

    Detections of classes absent from the dataset are dropped. The results also contain
    `AP50-<class>`, and `AP-<class>` for a dataset with one class. A model that detects nothing
    scores 0, where `COCOEvaluator` returns NaN.

    Args:
        dataset_name: The name of a registered dataset.
        model_classes: The model's class names. If empty, those of the dataset.
        output_dir: The directory in which `COCOEvaluator` overwrites its files.

    Raises:
        RawError: If the model and the dataset have no class in common.
    """

    def __init__(self, dataset_name: str, model_classes: Sequence[str], output_dir: str) -> None:
        self._coco_evaluator = COCOEvaluator(dataset_name, output_dir=output_dir)
        self._results_path = Path(output_dir, COCO_RESULTS_FILE_NAME)
        self._metadata = MetadataCatalog.get(dataset_name)
        dataset_classes = self._metadata.thing_classes
        self._class_indices = torch.tensor(
            map_class_indices(model_classes or dataset_classes, dataset_classes)
        )
        if not (self._class_indices >= 0).any():
            raise RawError(
                f"dataset {dataset_name!r} and the model have no class in common: the dataset has "
                f"{', '.join(dataset_classes[:8])}; the model has {', '.join(model_classes[:8])}"
            )

    def reset(self) -> None:
        """Discard the accumulated predictions."""
        self._coco_evaluator.reset()

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        """Accumulate the model's `outputs` for one batch of `inputs`."""
        self._coco_evaluator.process(inputs, [self._map_classes(output) for output in outputs])

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Return the metrics of each task, in percent. Only the main process receives them."""
        results = self._coco_evaluator.evaluate()
        if "bbox" not in results:  # a secondary process, a proposal network, or no annotations
            return results
        class_names = self._metadata.thing_classes
        detections = json.loads(self._results_path.read_bytes())
        box_metrics = self._compute_box_metrics(detections)
        if not detections:
            # A size without labels has no score.
            results["bbox"] = {key: box_metrics.get(key, math.nan) for key in results["bbox"]}
        for metrics in results.values():
            if len(class_names) == 1:
                metrics[f"AP-{class_names[0]}"] = metrics["AP"]
        for metric in ("AP", "AP50"):
            for name in class_names:
                key = f"{metric}-{name}"
                results["bbox"].setdefault(key, box_metrics.get(key, math.nan))
        if "segm" in results:
            results["segm"] |= self._compute_mask_ap50(detections)
        return results

    def _map_classes(self, output: dict[str, Any]) -> dict[str, Any]:
        if "instances" not in output:  # a proposal network has no classes
            return output
        instances = output["instances"].to("cpu")
        instances.pred_classes = self._class_indices[instances.pred_classes]
        return {**output, "instances": instances[instances.pred_classes >= 0]}

    def _compute_mask_ap50(self, detections: list[CocoEntry]) -> dict[str, float]:
        """Return each class's mask AP50, keyed as in "AP50-person". It is NaN without labels."""
        ground_truth = COCO(PathManager.get_local_path(self._metadata.json_file))
        coco_eval = COCOeval(ground_truth, ground_truth.loadRes(detections), "segm")
        coco_eval.params.iouThrs = np.array([0.5])
        coco_eval.params.areaRng = coco_eval.params.areaRng[:1]  # objects of any area
        coco_eval.evaluate()
        coco_eval.accumulate()
        values = coco_eval.eval["precision"][0, :, :, 0, -1].mean(0).tolist()  # over recall
        return {
            f"AP50-{name}": 100 * value if value >= 0 else math.nan
            for name, value in zip(self._metadata.thing_classes, values, strict=True)
        }

    def _compute_box_metrics(self, detections: list[CocoEntry]) -> dict[str, float]:
        """Return box AP for `detections` in COCO's result format, keyed as in "AP50-person"."""
        class_names = self._metadata.thing_classes
        ground_truth_path = PathManager.get_local_path(self._metadata.json_file)
        ground_truth = json.loads(Path(ground_truth_path).read_bytes())
        class_indices = self._metadata.get(
            "thing_dataset_id_to_contiguous_id", range(len(class_names))
        )
        annotations_by_image = _group_by_image(ground_truth["annotations"])
        detections_by_image = _group_by_image(detections)
        match_results = [
            _match_image(
                annotations_by_image[image_id], detections_by_image[image_id], class_indices
            )
            for image_id in sorted(image["id"] for image in ground_truth["images"])
        ]
        average_precision = BootstrapAP(match_results, len(class_names), sample_count=0)
        metrics = average_precision.compute_metric_values(class_names)
        if not detections:  # otherwise `COCOEvaluator` computes these
            size_samples = compute_size_samples(average_precision, class_names)
            metrics |= {key: float(samples[0]) for key, samples in size_samples.items()}
        return metrics


def _group_by_image(entries: list[CocoEntry]) -> defaultdict[Any, list[CocoEntry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry["image_id"]].append(entry)
    return groups


def _match_image(
    annotations: list[CocoEntry],
    detections: list[CocoEntry],
    class_indices: Mapping[int, int] | range,
) -> MatchResult:
    """Match one image's detections to its annotations. `class_indices` is keyed by category id."""

    def get_xyxy_boxes(entries: list[CocoEntry]) -> np.ndarray:
        boxes = np.array([entry["bbox"] for entry in entries], float).reshape(-1, 4)
        return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])

    def get_class_indices(entries: list[CocoEntry]) -> np.ndarray:
        return np.array([class_indices[entry["category_id"]] for entry in entries], int)

    is_crowd = np.array([annotation.get("iscrowd", 0) for annotation in annotations], bool)
    areas = np.array(
        [entry.get("area", np.prod(entry["bbox"][2:])) for entry in annotations], float
    )
    ground_truth = GroundTruth(
        get_xyxy_boxes(annotations), get_class_indices(annotations), is_crowd, areas
    )
    scores = np.array([detection["score"] for detection in detections], float)
    return match_detections(
        ground_truth, get_xyxy_boxes(detections), scores, get_class_indices(detections)
    )
