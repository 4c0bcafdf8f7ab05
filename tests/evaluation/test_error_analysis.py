"""Operating points, confusion counts and per-frame errors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.error_analysis import BACKGROUND, ErrorAnalysis, find_best_operating_point
from rawdet.evaluation.matching import GroundTruth, match_detections
from tests.support.match_results import make_random_match_results


@given(st.integers(0, 2**32))
def test_best_operating_point_maximizes_f1(seed):
    rng = np.random.default_rng(seed)
    frames = make_random_match_results(rng, 5, class_count=1, crowd_probability=0)
    label_count = sum(len(frame.ground_truth.classes) for frame in frames)

    def compute_f1(threshold):
        outcomes = np.concatenate(
            [frame.outcomes[frame.scores >= threshold, 0] for frame in frames]
        )
        return 2 * outcomes.sum() / (len(outcomes) + label_count)

    point = find_best_operating_point(BootstrapAP(frames, 1, 0).rankings[0])
    max_f1 = max(compute_f1(score) for frame in frames for score in frame.scores)
    assert (compute_f1(point.score) if point else 0) == pytest.approx(max_f1)


def test_error_analysis_counts_confusions_and_frame_errors():
    car, person, truck = range(3)  # the dataset has no trucks
    boxes = np.array([[20.0 * index, 0, 20 * index + 10, 10] for index in range(7)])
    label_classes = np.array([car, car, person, person, car])
    ground_truth = GroundTruth(boxes[:5], label_classes, is_crowd=np.arange(5) == 4)
    detections = [(0, car, 0.8), (1, truck, 0.9), (2, car, 0.9), (4, car, 0.9), (5, car, 0.95)]
    detections += [(6, truck, 0.9), (6, car, 0.1)]
    box_indices, classes, scores = map(np.array, zip(*detections, strict=True))
    no_labels = GroundTruth(boxes[:0], classes[:0], is_crowd=np.zeros(0, bool))
    frames = [
        match_detections(no_labels, boxes[:0], scores[:0], classes[:0]),
        match_detections(ground_truth, boxes[box_indices], scores, classes),
    ]
    analysis = ErrorAnalysis(BootstrapAP(frames, 2, 0), 3)
    assert analysis.confusion_counts == {
        (car, car): 1,
        (car, truck): 1,
        (person, car): 1,
        (person, BACKGROUND): 1,
        (BACKGROUND, car): 1,
    }
    assert analysis.frame_errors[1].false_negatives.tolist() == [1, 2, 3]
    assert len(analysis.frame_errors[1].false_positives) == 2
    assert analysis.find_worst_frames(5) == [1]
