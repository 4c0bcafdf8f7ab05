"""Find a detector's errors at IoU 0.5, with each class thresholded at its best F1 score."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rawdet.evaluation.average_precision import BootstrapAP, RankedDetections
from rawdet.evaluation.matching import (
    FALSE_POSITIVE,
    IOU_THRESHOLDS,
    TRUE_POSITIVE,
    MatchResult,
    compute_pairwise_iou,
)

BACKGROUND = -1
"""The class that the confusion counts pair with a missed label or an unmatched detection."""

_DEFAULT_SCORE_THRESHOLD = 0.5


class OperatingPoint(NamedTuple):
    """A score threshold, and the precision and recall of the detections at or above it."""

    score: float
    precision: float
    recall: float


def find_best_operating_point(ranking: RankedDetections) -> OperatingPoint | None:
    """Return the operating point with the highest F1, or None if there is no true positive."""
    precision, recall, scores = ranking.compute_precision_recall_curve()
    if not recall.any():
        return None
    index = np.argmax(precision * recall / (precision + recall).clip(min=1e-12))
    return OperatingPoint(float(scores[index]), float(precision[index]), float(recall[index]))


@dataclass(frozen=True)
class FrameErrors:
    """The outcomes in one frame after score thresholding, as indices into its `MatchResult`.

    Attributes:
        true_positives: the detections that match a label.
        false_positives: the detections of a scored class that match no label.
        false_negatives: the non-crowd ground-truth boxes that no detection matches.
    """

    true_positives: np.ndarray
    false_positives: np.ndarray
    false_negatives: np.ndarray

    @property
    def error_count(self) -> int:
        """The number of false positives and false negatives."""
        return len(self.false_positives) + len(self.false_negatives)


class ErrorAnalysis:
    """The false positives, false negatives and class confusions of an evaluation.

    Args:
        scores: the evaluation of the dataset.
        class_count: the number of scored classes plus the model's remaining classes.

    Attributes:
        operating_points: the best operating point of each scored class, or None.
        confusion_counts: the count of each (ground-truth class, predicted class) pair.
        frame_errors: the errors in each frame.
    """

    def __init__(self, scores: BootstrapAP, class_count: int) -> None:
        self.operating_points = [find_best_operating_point(ranking) for ranking in scores.rankings]
        self._score_thresholds = np.full(class_count, _DEFAULT_SCORE_THRESHOLD)
        self._score_thresholds[: len(self.operating_points)] = [
            point.score if point else _DEFAULT_SCORE_THRESHOLD for point in self.operating_points
        ]
        self.confusion_counts: Counter[tuple[int, int]] = Counter()
        self.frame_errors = [self._analyze_frame(frame) for frame in scores.frames]

    def _analyze_frame(self, frame: MatchResult) -> FrameErrors:
        """Return the errors in `frame`, and add its class pairs to `confusion_counts`."""
        ground_truth = frame.ground_truth
        is_confident = frame.scores >= self._score_thresholds[frame.classes]
        true_positives = np.flatnonzero(is_confident & (frame.outcomes[:, 0] == TRUE_POSITIVE))
        false_positives = np.flatnonzero(is_confident & (frame.outcomes[:, 0] == FALSE_POSITIVE))
        false_negatives = np.setdiff1d(
            np.flatnonzero(~ground_truth.is_crowd), frame.matched_label_indices[true_positives]
        )
        predicted_classes = frame.classes[false_positives]
        missed_classes = ground_truth.classes[false_negatives]
        is_scored = predicted_classes < len(self.operating_points)

        self.confusion_counts.update(
            (index, index) for index in frame.classes[true_positives].tolist()
        )
        # A false positive that overlaps a missed label is a confusion of their two classes.
        iou = compute_pairwise_iou(
            frame.boxes[false_positives], ground_truth.boxes[false_negatives]
        )
        is_unpaired = np.ones(len(false_negatives), bool)
        for row, predicted_class in enumerate(predicted_classes.tolist()):
            candidate_iou = iou[row] * is_unpaired
            if candidate_iou.max(initial=0) >= IOU_THRESHOLDS[0]:
                column = candidate_iou.argmax()
                is_unpaired[column] = False
                self.confusion_counts[int(missed_classes[column]), predicted_class] += 1
            elif is_scored[row]:
                self.confusion_counts[BACKGROUND, predicted_class] += 1
        self.confusion_counts.update(
            (index, BACKGROUND) for index in missed_classes[is_unpaired].tolist()
        )
        return FrameErrors(true_positives, false_positives[is_scored], false_negatives)

    def find_worst_frames(self, count: int) -> list[int]:
        """Return the indices of up to `count` frames that have errors, the most errors first."""
        order = np.argsort([-errors.error_count for errors in self.frame_errors], kind="stable")
        return [index for index in order[:count].tolist() if self.frame_errors[index].error_count]
