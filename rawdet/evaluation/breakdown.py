"""Scores on parts of a dataset: the objects of each size, and the frames with each tag."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rawdet.evaluation.average_precision import METRICS, BootstrapAP, format_metric_key
from rawdet.evaluation.matching import restrict_to_area_range
from rawdet.labels.label_set import TAGS_KEY, Record

AREA_RANGES = {"APs": (0, 32**2), "APm": (32**2, 96**2), "APl": (96**2, math.inf)}
"""COCO's small, medium and large areas by metric, in square pixels of the label frame."""

UNTAGGED = ""
"""The tag under which `group_frames_by_tag` lists the frames that have none."""


def compute_size_samples(scores: BootstrapAP, class_names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the bootstrap samples of AP for each of `AREA_RANGES`.

    Args:
        scores: the evaluation of the dataset.
        class_names: the names of the class indices of `scores`.

    Returns:
        The samples by keys such as "APs" and "APs-person". Sizes without labels are omitted.
    """
    samples = {}
    for metric, area_range in AREA_RANGES.items():
        frames = [restrict_to_area_range(frame, *area_range) for frame in scores.frames]
        size_scores = BootstrapAP(frames, len(scores.rankings), block_indices=scores.block_indices)
        if size_scores.scored_classes:
            samples[metric] = size_scores.compute_bootstrap_samples("AP")
        for index in size_scores.scored_classes:
            key = format_metric_key(metric, class_names[index])
            samples[key] = size_scores.compute_bootstrap_samples("AP", index)
    return samples


def group_frames_by_tag(records: Sequence[Record]) -> dict[str, list[int]]:
    """Return the indices of the records with each tag, the most frequent tag first.

    Records without a tag are under `UNTAGGED`. The result is empty if no record has a tag.
    """
    indices_by_tag = defaultdict(list)
    for index, record in enumerate(records):
        for tag in dict.fromkeys(record.get(TAGS_KEY) or [UNTAGGED]):
            indices_by_tag[tag].append(index)
    if set(indices_by_tag) == {UNTAGGED}:
        return {}
    return dict(sorted(indices_by_tag.items(), key=lambda item: (-len(item[1]), item[0])))


def compute_subset_samples(
    scores: BootstrapAP, frame_indices: Sequence[int]
) -> dict[str, np.ndarray]:
    """Return the bootstrap samples of each of `METRICS` on some frames, as if they were a dataset.

    The resamples depend only on the frames' blocks, so the results of two detectors are paired.

    Args:
        scores: the evaluation of the full dataset.
        frame_indices: at least one index into `scores.frames`.
    """
    frames = [scores.frames[index] for index in frame_indices]
    _, block_indices = np.unique(scores.block_indices[list(frame_indices)], return_inverse=True)
    subset_scores = BootstrapAP(frames, len(scores.rankings), block_indices=block_indices)
    return {metric: subset_scores.compute_bootstrap_samples(metric) for metric in METRICS}
