"""Average precision against pycocotools, and its bootstrap intervals."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.matching import match_detections
from tests.support.match_results import evaluate_match_results, make_random_match_results


def compute_pycocotools_ap(frames, class_count=3):
    """Return pycocotools' AP, AP50 and AP75, and its AP of each class, in percent."""
    evaluator = evaluate_match_results(frames, class_count)
    return 100 * evaluator.stats[:3], 100 * evaluator.eval["precision"][..., 0, -1].mean((0, 1))


@pytest.mark.slow
@given(st.integers(0, 2**32), st.integers(1, 8), st.sampled_from([4, 4, 4, 400]))
def test_average_precision_equals_pycocotools(seed, frame_count, max_false_positives):
    rng = np.random.default_rng(seed)
    frames = make_random_match_results(rng, frame_count, max_false_positives=max_false_positives)
    scores = BootstrapAP(frames, 3, 0)
    expected, expected_by_class = compute_pycocotools_ap(frames)
    actual = [scores.compute_bootstrap_samples(metric)[0] for metric in ("AP", "AP50", "AP75")]
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    actual_by_class = [scores.compute_bootstrap_samples("AP", index)[0] for index in range(3)]
    expected_by_class[expected_by_class < 0] = np.nan  # a class without labels
    np.testing.assert_allclose(actual_by_class, expected_by_class, atol=1e-9)


@pytest.mark.slow
@given(st.integers(0, 2**32))
def test_weighted_average_precision_equals_that_of_repeated_frames(seed):
    rng = np.random.default_rng(seed)
    frames = make_random_match_results(rng, 6, class_count=1)
    indices = [0, *rng.integers(6, size=5)]
    (ranking,) = BootstrapAP(frames, 1, 0).rankings
    actual = 100 * ranking.compute_average_precision(np.bincount(indices, minlength=6)[None]).mean()
    expected = compute_pycocotools_ap([frames[index] for index in indices], 1)[0][0]
    assert actual == pytest.approx(expected)


@pytest.mark.slow
def test_confidence_interval_has_about_95_percent_coverage():
    population = make_random_match_results(np.random.default_rng(0), 6000, class_count=2)
    population_ap = BootstrapAP(population, 2, 0).compute_estimate("AP").value
    estimates = [
        BootstrapAP(population[start::100], 2, 200).compute_estimate("AP") for start in range(100)
    ]
    assert 86 <= sum(low <= population_ap <= high for _, low, high in estimates) <= 99


@pytest.mark.slow
def test_paired_interval_detects_difference_within_separate_intervals():
    frames = make_random_match_results(np.random.default_rng(1), 60)
    shifted_frames = [
        match_detections(frame.ground_truth, frame.boxes + 1.4, frame.scores, frame.classes)
        for frame in frames
    ]
    original = BootstrapAP(frames, 3)
    shifted = BootstrapAP(shifted_frames, 3)
    assert original.compute_estimate("AP").low < shifted.compute_estimate("AP").value
    assert original.compute_paired_difference(shifted, "AP").low > 0
    assert original.compute_paired_difference(BootstrapAP(frames, 3), "AP") == (0, 0, 0)


def test_confidence_interval_is_nan_for_few_frames():
    frames = make_random_match_results(np.random.default_rng(1), 4)
    assert np.isnan(BootstrapAP(frames, 3).compute_estimate("AP").low)
