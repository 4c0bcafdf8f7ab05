"""Temporal merging in `Detector.stream`, together with the front-end's own temporal state."""

import numpy as np
import pytest

from rawdet import wrap_detector
from tests.support.noisy_sequences import capture_frame, make_signal


def render_frames(frames, batch_size=1, sequence=True, temporal_merge=True):
    detector = wrap_detector(lambda _: (np.zeros((0, 4)), np.zeros(0), np.zeros(0, int)), ["a"])
    detector.batch_size = batch_size
    detector.temporal_merge = temporal_merge
    results = detector.stream(frames, pictures=True, sequence=sequence)
    return np.stack([result.picture.pixels for result in results])


def capture_scenes(seeds, level=12.0):
    rng = np.random.default_rng(0)
    return [capture_frame(make_signal(seed, level=level)[:96, :128], rng) for seed in seeds]


@pytest.mark.parametrize("batch_size", [1, 4])
def test_frames_after_a_cut_do_not_depend_on_earlier_ones(batch_size):
    frames = capture_scenes([0, 0, 1, 1, 2])
    expected = [render_frames(frames[:2]), render_frames(frames[2:4])]
    expected.append(render_frames(frames[4:], sequence=False))
    np.testing.assert_array_equal(render_frames(frames, batch_size), np.concatenate(expected))


@pytest.mark.parametrize(("level", "is_merged"), [(12.0, True), (1500.0, False)])
def test_only_noisy_frames_are_merged(level, is_merged):
    frames = capture_scenes([0, 0], level)
    is_equal = np.array_equal(render_frames(frames), render_frames(frames, temporal_merge=False))
    assert is_equal != is_merged
