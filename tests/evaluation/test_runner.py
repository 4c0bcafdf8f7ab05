"""Evaluating a dataset with and without a journal."""

from unittest.mock import Mock

import numpy as np

from rawdet import load_detector
from rawdet.commands.evaluate import read_dataset
from rawdet.evaluation.class_map import ClassMap
from rawdet.evaluation.runner import EvaluationConfig, evaluate_dataset
from tests.support.helpers import RELEASE_0_2_DIRECTORY, write_toy_dataset


def test_evaluate_dataset_runs_only_new_config_and_scores_edited_labels(tmp_path):
    labels = read_dataset(str(write_toy_dataset(2)))
    detector = load_detector(RELEASE_0_2_DIRECTORY / "adaptive.onnx")
    class_map = ClassMap(labels.class_names, detector.class_names)
    configs = [EvaluationConfig(detector, ev) for ev in (0, -4)]
    evaluate_dataset(labels.records, configs[:1], class_map, journal_directory=tmp_path)
    labels.records[0]["annotations"][0]["bbox"] = [0, 0, 20, 20]
    expected = evaluate_dataset(labels.records, configs, class_map)

    detector.infer = Mock(wraps=detector.infer)
    actual = evaluate_dataset(labels.records, configs, class_map, journal_directory=tmp_path)
    assert detector.infer.call_count == len(labels.records)
    for actual_match, expected_match in zip(sum(actual, []), sum(expected, []), strict=True):
        assert len(expected_match.scores)
        np.testing.assert_array_equal(actual_match.boxes, expected_match.boxes, strict=True)
        np.testing.assert_array_equal(actual_match.scores, expected_match.scores, strict=True)
        np.testing.assert_array_equal(
            actual_match.ground_truth.boxes, expected_match.ground_truth.boxes
        )
