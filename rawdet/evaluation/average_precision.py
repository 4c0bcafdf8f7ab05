"""Compute COCO-style average precision for a dataset and for bootstrap samples of its frames."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rawdet.evaluation.matching import IGNORED, IOU_THRESHOLDS, TRUE_POSITIVE, MatchResult

METRICS = {"AP": slice(None), "AP50": slice(0, 1), "AP75": slice(5, 6)}
"""The slice of `IOU_THRESHOLDS` that each metric averages over."""

BOOTSTRAP_SAMPLE_COUNT = 1000
MIN_BOOTSTRAP_FRAMES = (
    20  # frames or blocks with labels; resampling fewer underestimates the spread
)
BOOTSTRAP_SEED = 0
_MIN_BOOTSTRAP_BATCH_SIZE = 50
_BOOTSTRAP_BATCH_ELEMENTS = 2**17  # a small dataset gets larger batches, up to this array size
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


class Estimate(NamedTuple):
    """A value and its 95% confidence interval. The bounds are NaN if there is no interval."""

    value: float
    low: float
    high: float


def compute_bootstrap_estimate(samples: np.ndarray) -> Estimate:
    """Return a statistic with its bootstrap confidence interval.

    Args:
        samples: (1 + R,) the statistic on the dataset, followed by that on each of R resamples.
    """
    value = samples[0]
    resampled = samples[1:][np.isfinite(samples[1:])]
    if not len(resampled):
        return Estimate(float(value), np.nan, np.nan)
    # Resamples omit rare classes and repeat frames, which biases them, so only the spread is used.
    low, median, high = np.quantile(resampled, (0.025, 0.5, 0.975))
    return Estimate(float(value), float(value + low - median), float(value + high - median))


def compute_percentage_estimate(samples: np.ndarray) -> Estimate:
    """Return `compute_bootstrap_estimate(samples)` with its interval clipped to [0, 100]."""
    value, low, high = compute_bootstrap_estimate(samples)
    return Estimate(value, max(low, 0.0), min(high, 100.0))


def format_metric_key(metric: str, class_name: str | None = None) -> str:
    """Return the key of `metric` for `class_name`, as in "AP50-person", or for all classes."""
    return metric if class_name is None else f"{metric}-{class_name}"


@dataclass(frozen=True)
class RankedDetections:
    """One class's detections in all frames, sorted by descending score.

    Attributes:
        frame_indices: (N,) the frame of each detection.
        scores: (N,) the score of each detection.
        outcomes: (N, 10) the outcome at each IoU threshold, as in `MatchResult`.
        label_frame_indices: (G,) the frame of each non-crowd ground-truth box of the class.
    """

    frame_indices: np.ndarray
    scores: np.ndarray
    outcomes: np.ndarray
    label_frame_indices: np.ndarray

    def compute_average_precision(self, weights: np.ndarray) -> np.ndarray:
        """Return the 101-point interpolated AP of several resamples.

        Args:
            weights: (R, F) the number of times that each of F frames occurs in each resample.

        Returns:
            (R, 10) AP in [0, 1] at each IoU threshold, or NaN for a resample without labels.
        """
        label_counts = weights[:, self.label_frame_indices].sum(1, keepdims=True)
        detection_counts = weights[:, self.frame_indices].cumsum(1)
        average_precision = np.empty((len(weights), len(IOU_THRESHOLDS)))
        for iou_index, outcomes in enumerate(self.outcomes.T):
            # Precision peaks at true positives, so the curve's other points are not needed.
            matched_ranks = np.flatnonzero(outcomes == TRUE_POSITIVE)
            ignored_ranks = np.flatnonzero(outcomes == IGNORED)
            true_positive_counts = weights[:, self.frame_indices[matched_ranks]].cumsum(1)
            ignored_counts = np.pad(
                weights[:, self.frame_indices[ignored_ranks]].cumsum(1), ((0, 0), (1, 0))
            )
            positive_counts = (
                detection_counts[:, matched_ranks]
                - ignored_counts[:, np.searchsorted(ignored_ranks, matched_ranks)]
            )
            precision = true_positive_counts / positive_counts.clip(min=1)
            precision = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            recall = true_positive_counts / label_counts.clip(min=1)
            # Each point is weighted by the number of recall thresholds that it is first to reach.
            threshold_counts = np.searchsorted(_RECALL_THRESHOLDS, recall, side="right")
            precision_sum = (precision * np.diff(threshold_counts, prepend=0)).sum(1)
            average_precision[:, iou_index] = precision_sum / len(_RECALL_THRESHOLDS)
        return np.where(label_counts > 0, average_precision, np.nan)

    def compute_precision_recall_curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the precision, recall and score threshold at IoU 0.5, for each distinct score."""
        is_counted = self.outcomes[:, 0] != IGNORED
        true_positive_counts = np.cumsum(self.outcomes[is_counted, 0] == TRUE_POSITIVE)
        scores = self.scores[is_counted]
        last_indices = np.flatnonzero(np.diff(scores, append=-np.inf))  # of each run of ties
        precision = true_positive_counts[last_indices] / (last_indices + 1)
        recall = true_positive_counts[last_indices] / max(1, len(self.label_frame_indices))
        return precision, recall, scores[last_indices]


def _rank_detections(frames: Sequence[MatchResult], class_count: int) -> list[RankedDetections]:
    """Return the ranked detections of each of the first `class_count` classes."""

    def split_by_class(classes: np.ndarray, order: np.ndarray) -> list[np.ndarray]:
        return np.split(order, np.searchsorted(classes[order], np.arange(1, class_count + 1)))[:-1]

    scores = np.concatenate([frame.scores for frame in frames])
    classes = np.concatenate([frame.classes for frame in frames])
    outcomes = np.concatenate([frame.outcomes for frame in frames])
    frame_indices = np.repeat(np.arange(len(frames)), [len(frame.scores) for frame in frames])
    frame_labels = [frame.ground_truth.classes[~frame.ground_truth.is_crowd] for frame in frames]
    label_classes = np.concatenate(frame_labels)
    label_frame_indices = np.repeat(np.arange(len(frames)), list(map(len, frame_labels)))
    rows_by_class = split_by_class(classes, np.lexsort((-scores, classes)))
    label_rows_by_class = split_by_class(label_classes, np.argsort(label_classes))
    return [
        RankedDetections(
            frame_indices[rows], scores[rows], outcomes[rows], label_frame_indices[label_rows]
        )
        for rows, label_rows in zip(rows_by_class, label_rows_by_class, strict=True)
    ]


class BootstrapAP:
    """AP in percent, on a dataset and on bootstrap samples of its frames.

    The resamples depend only on the blocks, so two instances for one dataset are paired.

    Args:
        frames: the match result of each frame.
        class_count: the number of classes to score. Higher class indices are ignored.
        sample_count: the number of resamples.
        block_indices: (frames,) from `assign_bootstrap_blocks`. The frames of a block are resampled
            together. By default each frame is a block.

    Attributes:
        frames: the match result of each frame.
        rankings: the ranked detections of each of the `class_count` classes.
        block_indices: (frames,) the block of each frame.
        has_blocks: whether any block has several frames.
    """

    def __init__(
        self,
        frames: Sequence[MatchResult],
        class_count: int,
        sample_count: int = BOOTSTRAP_SAMPLE_COUNT,
        block_indices: np.ndarray | None = None,
    ) -> None:
        self.frames = frames
        self.rankings = _rank_detections(frames, class_count)
        rng = np.random.default_rng(BOOTSTRAP_SEED)
        frame_count = len(frames)
        self.block_indices = np.arange(frame_count) if block_indices is None else block_indices
        block_count = int(self.block_indices.max(initial=-1)) + 1
        self.has_blocks = block_count < frame_count
        tables = [self._compute_ap_table(np.ones((1, frame_count), np.int64))]
        if not self._can_resample(self.rankings):
            sample_count = 0
        row_length = max([frame_count, *(len(ranking.scores) for ranking in self.rankings)])
        max_batch_size = max(_MIN_BOOTSTRAP_BATCH_SIZE, _BOOTSTRAP_BATCH_ELEMENTS // row_length)
        for start in range(0, sample_count, max_batch_size):
            batch_size = min(max_batch_size, sample_count - start)
            resamples = rng.integers(block_count, size=(batch_size, block_count))
            weights = [np.bincount(indices, minlength=block_count) for indices in resamples]
            tables.append(self._compute_ap_table(np.stack(weights)[:, self.block_indices]))
        self._ap_table = 100 * np.concatenate(tables)

    def _can_resample(self, rankings: Sequence[RankedDetections]) -> bool:
        """Return whether at least `MIN_BOOTSTRAP_FRAMES` blocks have labels of these classes."""
        frame_indices = np.concatenate([ranking.label_frame_indices for ranking in rankings])
        return len(np.unique(self.block_indices[frame_indices])) >= MIN_BOOTSTRAP_FRAMES

    def _compute_ap_table(self, weights: np.ndarray) -> np.ndarray:
        """Return the (R, classes, IoU thresholds) AP for (R, frames) `weights`."""
        table = np.full((len(weights), len(self.rankings), len(IOU_THRESHOLDS)), np.nan)
        for index in self.scored_classes:
            table[:, index] = self.rankings[index].compute_average_precision(weights)
        return table

    @property
    def scored_classes(self) -> list[int]:
        """The indices of the classes that have at least one non-crowd label."""
        return [
            index for index, ranking in enumerate(self.rankings) if len(ranking.label_frame_indices)
        ]

    def compute_bootstrap_samples(self, metric: str, class_index: int | None = None) -> np.ndarray:
        """Return a metric on the dataset, followed by that on each resample.

        Args:
            metric: a key of `METRICS`.
            class_index: the class to score, or None for the mean over the classes with labels.

        Returns:
            (1 + sample_count,) values, or (1,) if under `MIN_BOOTSTRAP_FRAMES` blocks have labels.
        """
        classes = slice(None) if class_index is None else [class_index]
        class_ap = self._ap_table[:, classes, METRICS[metric]].mean(2)
        rankings = self.rankings if class_index is None else [self.rankings[class_index]]
        if not self._can_resample(rankings):
            class_ap = class_ap[:1]
        return np.ma.masked_invalid(class_ap).mean(1).filled(np.nan)

    def compute_metric_values(self, class_names: Sequence[str]) -> dict[str, float]:
        """Return every metric on the dataset, with keys such as "AP75" and "AP50-person"."""
        name_by_index = {None: None} | {index: class_names[index] for index in self.scored_classes}
        return {
            format_metric_key(metric, name): float(self.compute_bootstrap_samples(metric, index)[0])
            for (index, name), metric in itertools.product(name_by_index.items(), METRICS)
        }

    def compute_estimate(self, metric: str, class_index: int | None = None) -> Estimate:
        """Return a metric with its 95% interval. See `compute_bootstrap_samples` for arguments."""
        return compute_percentage_estimate(self.compute_bootstrap_samples(metric, class_index))

    def compute_paired_difference(
        self, other: BootstrapAP, metric: str, class_index: int | None = None
    ) -> Estimate:
        """Return this result minus another, with the paired 95% interval.

        Args:
            other: a result on the same frames, in the same order.
            metric: a key of `METRICS`.
            class_index: the class to score, or None for the mean over the classes with labels.
        """
        return compute_bootstrap_estimate(
            self.compute_bootstrap_samples(metric, class_index)
            - other.compute_bootstrap_samples(metric, class_index)
        )
