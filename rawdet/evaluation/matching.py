"""Match detections to ground-truth boxes by the COCO protocol."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from rawdet.utils.boxes import compute_pairwise_iou

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
MAX_DETECTIONS_PER_CLASS = 100

TRUE_POSITIVE = 1
FALSE_POSITIVE = 0
IGNORED = -1


@dataclass(frozen=True)
class GroundTruth:
    """The labels of one frame.

    Attributes:
        boxes: (G, 4) x0, y0, x1, y1 in the label frame.
        classes: (G,) class indices.
        is_crowd: (G,) whether each box is a region to ignore.
        areas: (G,) each object's area in square pixels of the label frame, which may be that of
            its mask. None stands for the areas of the boxes.
    """

    boxes: np.ndarray
    classes: np.ndarray
    is_crowd: np.ndarray
    areas: np.ndarray | None = None


@dataclass(frozen=True)
class MatchResult:
    """The detections of one frame, sorted by descending score, and their outcomes.

    Attributes:
        ground_truth: the frame's labels.
        boxes: (N, 4) x0, y0, x1, y1 in the label frame.
        scores: (N,) confidence scores.
        classes: (N,) class indices.
        outcomes: (N, 10) `TRUE_POSITIVE`, `FALSE_POSITIVE` or `IGNORED` at each IoU threshold.
        matched_label_indices: (N,) the label that each detection matches at IoU 0.5, or -1.
    """

    ground_truth: GroundTruth
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    outcomes: np.ndarray
    matched_label_indices: np.ndarray


def match_detections(
    ground_truth: GroundTruth, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray
) -> MatchResult:
    """Match one frame's detections greedily, at each of `IOU_THRESHOLDS`.

    In order of descending score, each detection is assigned the unmatched label of its class with
    the highest IoU. Unmatched detections inside a crowd box are ignored, and so are those beyond
    `MAX_DETECTIONS_PER_CLASS`.

    Args:
        ground_truth: the frame's labels.
        boxes: (N, 4) x0, y0, x1, y1 in the label frame.
        scores: (N,) confidence scores, in any order.
        classes: (N,) indices into the same class list as `ground_truth.classes`.
    """
    order = np.argsort(-scores, kind="stable")
    boxes = boxes[order]
    classes = classes[order]
    is_excluded = np.zeros(len(ground_truth.classes), bool)
    outcomes, label_indices = _compute_outcomes(ground_truth, boxes, classes, is_excluded)
    return MatchResult(ground_truth, boxes, scores[order], classes, outcomes, label_indices)


def restrict_to_area_range(frame: MatchResult, min_area: float, max_area: float) -> MatchResult:
    """Match `frame` again, counting only the objects in a range of areas, as COCO's APs does.

    A detection is ignored if it matches a label outside the range, or if it matches no label and
    is itself outside the range.

    Args:
        frame: a result of `match_detections`.
        min_area: the inclusive lower bound, in square pixels of the label frame.
        max_area: the inclusive upper bound.

    Returns:
        A result in which the labels outside the range are marked as crowds, and which omits the
        detections that are ignored at every IoU threshold.
    """
    ground_truth = frame.ground_truth
    areas = _compute_areas(ground_truth.boxes) if ground_truth.areas is None else ground_truth.areas
    is_excluded = (areas < min_area) | (areas > max_area)
    outcomes = frame.outcomes.copy()
    label_indices = frame.matched_label_indices
    if is_excluded.any():
        outcomes, label_indices = _compute_outcomes(
            ground_truth, frame.boxes, frame.classes, is_excluded
        )
    box_areas = _compute_areas(frame.boxes)
    is_outside = (box_areas < min_area) | (box_areas > max_area)
    outcomes[(outcomes == FALSE_POSITIVE) & is_outside[:, None]] = IGNORED
    rows = np.flatnonzero((outcomes != IGNORED).any(1))
    return MatchResult(
        replace(ground_truth, is_crowd=ground_truth.is_crowd | is_excluded),
        frame.boxes[rows],
        frame.scores[rows],
        frame.classes[rows],
        outcomes[rows],
        label_indices[rows],
    )


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _compute_outcomes(
    ground_truth: GroundTruth, boxes: np.ndarray, classes: np.ndarray, is_excluded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `MatchResult.outcomes` and `matched_label_indices` for detections in score order.

    A label for which the (G,) `is_excluded` is true is ignored as a crowd is, but matches at most
    one detection, by the usual IoU.
    """
    is_same_class = classes[:, None] == ground_truth.classes
    iou = compute_pairwise_iou(boxes, ground_truth.boxes, ground_truth.is_crowd) * is_same_class
    outcomes = np.full((len(classes), len(IOU_THRESHOLDS)), FALSE_POSITIVE, np.int8)
    for class_index in np.flatnonzero(np.bincount(classes) > MAX_DETECTIONS_PER_CLASS):
        excess_rows = np.flatnonzero(classes == class_index)[MAX_DETECTIONS_PER_CLASS:]
        outcomes[excess_rows] = IGNORED
        iou[excess_rows] = 0

    matched_label_indices = np.full(len(classes), -1)
    is_ignored = ground_truth.is_crowd | is_excluded
    is_available = np.ones((len(IOU_THRESHOLDS), len(is_ignored)), bool)
    for row in np.flatnonzero(iou.max(1, initial=0) >= IOU_THRESHOLDS[0]):
        is_candidate = is_available & (iou[row] >= IOU_THRESHOLDS[:, None])
        is_match = (is_candidate & ~is_ignored).any(1)
        # An ignored label is a candidate only if no other label is.
        is_candidate &= ~(is_match[:, None] & is_ignored)
        # On a tie, COCO selects the last label.
        best_labels = len(is_ignored) - 1 - (iou[row] * is_candidate)[:, ::-1].argmax(1)
        is_assigned = is_candidate.any(1)
        assigned_labels = best_labels[is_assigned]
        is_available[is_assigned, assigned_labels] = ground_truth.is_crowd[assigned_labels]
        outcomes[row, is_assigned] = IGNORED
        outcomes[row, is_match] = TRUE_POSITIVE
        matched_label_indices[row] = best_labels[0] if is_match[0] else -1
    return outcomes, matched_label_indices
