"""AP by object size and by tag, against pycocotools."""

from dataclasses import replace

import numpy as np
import pytest

from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.breakdown import (
    AREA_RANGES,
    UNTAGGED,
    compute_size_samples,
    compute_subset_samples,
    group_frames_by_tag,
)
from rawdet.evaluation.matching import match_detections
from tests.support.match_results import evaluate_match_results, make_random_match_results

CLASS_NAMES = ["a", "b"]


def scale_frames(frames, factor, rng=None):
    """Scale the boxes. With `rng`, each label has a mask that fills a random part of its box."""
    scaled_frames = []
    for frame in frames:
        boxes = frame.ground_truth.boxes * factor
        areas = None
        if rng:
            areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) * rng.uniform(0.05, 1, len(boxes))
        labels = replace(frame.ground_truth, boxes=boxes, areas=areas)
        scaled_frames.append(
            match_detections(labels, frame.boxes * factor, frame.scores, frame.classes)
        )
    return scaled_frames


# With these factors, the areas of boxes equal the bounds of 32² and 96² exactly.
@pytest.mark.parametrize("factor", [2, 4, 6])
@pytest.mark.parametrize("has_masks", [False, True])
def test_size_ap_equals_pycocotools(factor, has_masks):
    rng = np.random.default_rng([factor, has_masks])
    frames = make_random_match_results(rng, 16, 2)
    frames += make_random_match_results(rng, 2, 2, max_false_positives=400)
    for _ in range(4):  # overlapping labels of one class compete for the detections
        frames += make_random_match_results(rng, 1, 1, max_corner=6)
    frames = scale_frames(frames, factor, rng if has_masks else None)
    samples = compute_size_samples(BootstrapAP(frames, 2, 0), CLASS_NAMES)
    evaluator = evaluate_match_results(frames, 2)
    expected = dict(zip(AREA_RANGES, evaluator.stats[3:6], strict=True))
    class_ap = evaluator.eval["precision"][..., 1:, -1].mean((0, 1))
    for name, values in zip(CLASS_NAMES, class_ap, strict=True):
        expected |= {f"{key}-{name}": ap for key, ap in zip(AREA_RANGES, values, strict=True)}
    expected = {key: 100 * ap for key, ap in expected.items() if ap >= 0}
    assert len(expected) >= 6
    assert {key: array[0] for key, array in samples.items()} == pytest.approx(expected, abs=1e-9)


def test_size_samples_are_paired_with_those_of_all_sizes():
    frames = make_random_match_results(np.random.default_rng(0), 60, 2)  # every box is small
    scores = BootstrapAP(scale_frames(frames, 0.5), 2, block_indices=np.arange(60) // 2)
    samples = compute_size_samples(scores, CLASS_NAMES)
    assert list(samples) == ["APs", "APs-a", "APs-b"]
    assert len(samples["APs"]) == 1001
    np.testing.assert_allclose(samples["APs"], scores.compute_bootstrap_samples("AP"))


def test_subset_scores_equal_pycocotools_on_those_frames():
    frames = make_random_match_results(np.random.default_rng(2), 80, 2)
    samples = compute_subset_samples(BootstrapAP(frames, 2, 0), range(1, 80, 2))
    expected = 100 * evaluate_match_results(frames[1::2], 2).stats[:3]
    np.testing.assert_allclose([array[0] for array in samples.values()], expected)
    assert len(samples["AP"]) == 1001


def test_subset_has_no_interval_with_few_blocks():
    frames = make_random_match_results(np.random.default_rng(2), 80, 2)
    scores = BootstrapAP(frames, 2, 0, np.arange(80) // 3)
    assert len(compute_subset_samples(scores, range(40))["AP"]) == 1


def test_group_frames_by_tag_orders_by_frequency():
    records = [{"tags": ["rain", "night", "rain"]}, {"tags": ["night"]}, {"tags": []}, {}, {}]
    groups = group_frames_by_tag(records)
    assert list(groups.items()) == [(UNTAGGED, [2, 3, 4]), ("night", [0, 1]), ("rain", [0])]
    assert group_frames_by_tag(records[2:]) == {}
