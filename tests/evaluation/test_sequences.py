"""The block bootstrap of sequences."""

import numpy as np
import pytest

from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.matching import GroundTruth, match_detections
from rawdet.evaluation.sequences import FrameSequence, assign_bootstrap_blocks


def make_sequences(lengths):
    indices = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return [FrameSequence("video", [None] * len(part), part.tolist()) for part in indices]


@pytest.mark.parametrize(
    ("lengths", "expected_count"), [([12] * 40, 40), ([400], 26), ([200, 200], 28), ([30], 6)]
)
def test_blocks_are_consecutive_frames_of_one_sequence(lengths, expected_count):
    blocks = assign_bootstrap_blocks(sum(lengths), make_sequences(lengths))
    assert blocks.max() + 1 == pytest.approx(expected_count, abs=2)
    assert set(np.diff(blocks)) == {0, 1}
    assert (np.diff(blocks)[np.cumsum(lengths)[:-1] - 1] == 1).all()


def test_frames_outside_sequences_are_resampled_separately():
    np.testing.assert_array_equal(assign_bootstrap_blocks(7, []), np.arange(7))


@pytest.mark.parametrize("scene_count", [10, 30])
def test_repeating_frames_does_not_narrow_the_interval(scene_count):
    rng = np.random.default_rng(0)
    box = np.array([[0.0, 0, 10, 10]])
    truth = GroundTruth(box, np.zeros(1, int), np.zeros(1, bool))
    scenes = [
        match_detections(truth, box + rng.uniform(0, 3), rng.random(1), np.zeros(1, int))
        for _ in range(scene_count)
    ]
    frames = [scene for scene in scenes for _ in range(5)]
    blocks = assign_bootstrap_blocks(len(frames), make_sequences([5] * scene_count))
    np.testing.assert_allclose(
        BootstrapAP(frames, 1, 100, blocks).compute_estimate("AP"),
        BootstrapAP(scenes, 1, 100).compute_estimate("AP"),
    )
