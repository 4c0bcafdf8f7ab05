"""Temporal merging, checked against the noise-free signal of synthetic sequences."""

import copy
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy import ndimage

from rawdet import read_raw
from rawdet.raw.bayer import crop, downsample
from rawdet.raw.noise import measure_blocks
from rawdet.raw.resampling import InputSize, ResamplePlan
from rawdet.raw.temporal.state import merge_into_state
from tests.support.noisy_sequences import (
    BLACK,
    READ_NOISE,
    WHITE,
    WIDTH,
    capture_frame,
    make_signal,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def merge_one(frame, state, timestamp=None):
    return merge_into_state(ResamplePlan(frame, frame.window, frame.mosaic.shape), state, timestamp)


def merge_signals(signals, rng, state=None):
    state = {} if state is None else state
    return [merge_one(capture_frame(signal, rng), state) for signal in signals][-1]


def get_counts(result):
    return result.plan.frame.linear() * (WHITE - BLACK)


def compute_relative_error(result, signal, gain=1.0):
    """Return the RMS error as a fraction of that of a single frame."""
    squared_error = (get_counts(result) / gain - signal) ** 2
    return np.sqrt(squared_error.mean() / (signal.mean() + READ_NOISE**2))


def test_static_scene_reaches_the_noise_of_the_mean(rng):
    result = merge_signals([make_signal()] * 9, rng)
    assert compute_relative_error(result, make_signal()) < 1 / 3
    assert np.median(result.variance_scale) == pytest.approx(1, rel=0.25)


@pytest.mark.parametrize("velocity", [(0.3, 0), (5, 3), (21, 0)])
def test_camera_motion_is_compensated(rng, velocity):
    signals = [make_signal(shift=np.multiply(velocity, index)) for index in range(8)]
    assert compute_relative_error(merge_signals(signals, rng), signals[-1]) < 0.6


def test_variance_scale_is_high_where_the_scene_enters(rng):
    signals = [make_signal(shift=(12 * index, 0), level=120) for index in range(8)]
    result = merge_signals(signals, rng)
    squared_error = (get_counts(result) - signals[-1]) ** 2 / signals[-1]
    expected = squared_error[:, -8:].mean() / squared_error[:, 40:80].mean()
    actual = result.variance_scale[:, -4:].mean() / result.variance_scale[:, 20:40].mean()
    assert expected > 3
    assert actual == pytest.approx(expected, rel=0.3)


def test_moving_object_is_no_noisier_than_its_background(rng):
    signals = [make_signal()] * 12 + [make_signal().copy()]
    signals[-1][64:128, 96:160] = 1
    error = get_counts(merge_signals(signals, rng)) - signals[-1]
    detail = error[2:] - error[:-2]
    assert detail[72:120, 104:152].std() < detail[:, :24].std()


@pytest.mark.parametrize("speed", [4, 14, 40])
@pytest.mark.parametrize(
    ("size", "cell"),
    [(24, [[4, 4], [4, 4]]), (6, [[60, 60], [60, 60]]), (24, [[12, -6], [-6, 0]])],
    ids=["faint", "small", "isoluminant"],
)
def test_moving_object_is_neither_erased_nor_duplicated(rng, speed, size, cell):
    background = make_signal() / 2 + 6
    contrast = np.tile(cell, (size // 2, size // 2))
    regions = [np.s_[80 : 80 + size, x : x + size] for x in range(20, 20 + 6 * speed, speed)]
    signals = [background] * 6 + [background.copy() for _ in regions]
    for signal, region in zip(signals[6:], regions, strict=True):
        signal[region] += contrast
    result = merge_signals(signals, rng)

    def measure_contrast(image, region):
        return (image[region] * contrast).sum() / (contrast**2).sum()

    assert measure_contrast(get_counts(result) - background, regions[-1]) > 0.7
    for region in regions[:-1]:
        assert measure_contrast(get_counts(result) - signals[-1], region) < 0.25


@pytest.mark.parametrize(("light", "gain"), [(2, 1), (0.5, 1), (1, 4), (0.5, 2)])
def test_history_follows_exposure_and_gain(rng, light, gain):
    state = {}
    merge_signals([make_signal()] * 8, rng, state)
    signal = light * make_signal()
    result = merge_one(capture_frame(signal, rng, gain), state)
    assert get_counts(result).mean() == pytest.approx(gain * signal.mean(), rel=0.02)
    assert compute_relative_error(result, signal, gain) < 0.55


@pytest.mark.parametrize("level", [0.0, 1.0, 12.0])
def test_unrelated_frames_are_returned_unchanged(rng, level):
    state = {}
    for seed in range(12):
        state["frontend"] = seed
        frame = capture_frame(make_signal(seed, level=level), rng)
        result = merge_one(frame, state)
        assert result.plan.frame is frame
        assert ("frontend" in state) == (seed == 0)


def test_clean_frames_are_unchanged_and_keep_no_state(rng):
    state = {}
    merge_signals([make_signal()], rng, state)
    for _ in range(2):
        frame = capture_frame(make_signal(level=1500), rng)
        assert merge_one(frame, state).plan.frame is frame
        assert not state


@pytest.mark.parametrize(
    ("timestamps", "expected"),
    [
        ([0, 0.03, 0.2, 0.2], [False, True, True, True]),
        ([0, 0.03, 1.03, 1.06], [False, True, False, True]),
        ([5, 5.03, 0, 0.03], [False, True, False, True]),
        ([0, 1, 2, 3], [False, False, True, True]),
        ([0, 60, 120, 180], [False] * 4),
        ([0, np.nan, 0.06, 0.09], [False, False, False, False]),
    ],
    ids=["dropped frames", "gap", "backward", "slow camera", "time lapse", "not a number"],
)
def test_timestamp_gap_resets(rng, timestamps, expected):
    state = {}
    results = [merge_one(capture_frame(make_signal(), rng), state, time) for time in timestamps]
    assert [result.variance_scale is not None for result in results] == expected


def test_state_has_constant_size_and_is_not_modified_in_place(rng):
    state = {}
    merge_signals([make_signal()] * 2, rng, state)
    arrays = dict(state)
    expected = copy.deepcopy(state)
    merge_signals([make_signal()] * 2, rng, state)
    np.testing.assert_equal(arrays, expected)
    assert [array.nbytes for array in state.values()] == [a.nbytes for a in expected.values()]


@pytest.mark.parametrize("shape", [(4, 4), (63, 200), (65, 67), (70, WIDTH), (191, 64)])
def test_any_frame_shape_is_accepted(rng, shape):
    state = {}
    merge_signals([make_signal()], rng, state)
    signal = make_signal()[: shape[0], : shape[1]]
    result = merge_signals([signal] * 4, rng, state)
    assert result.plan.frame.mosaic.shape == shape
    assert compute_relative_error(result, signal) < (0.65 if min(shape) >= 64 else 1.5)


@pytest.mark.parametrize("value", [0, BLACK, WHITE, np.nan, np.inf])
def test_degenerate_frame_does_not_corrupt_later_frames(rng, value):
    state = {}
    frame = capture_frame(make_signal(), rng)
    for region in (np.s_[:], np.s_[:100], np.s_[17, 17]):
        merge_signals([make_signal()], rng, state)
        mosaic = frame.mosaic.astype(np.float32)
        mosaic[region] = value
        merge_one(replace(frame, mosaic=mosaic), state)
    result = merge_signals([make_signal()] * 5, rng, state)
    assert compute_relative_error(result, make_signal()) < 0.55


def test_frame_is_merged_at_the_resampled_shape(rng):
    state = {}
    for _ in range(6):
        frame = capture_frame(make_signal(), rng)
        plan = InputSize.from_short_edge(160).plan_full_frame_resampling(frame)
        result = merge_into_state(plan, state)
    assert result.plan.is_identity
    assert (result.plan.window, result.plan.shape) == (plan.window, plan.shape)
    signal = cv2.resize(make_signal(), plan.shape[::-1])
    assert compute_relative_error(result, signal) < 0.35


def test_stated_noise_model_tells_texture_from_noise(rng):
    texture = rng.uniform(0.8, 1.2, make_signal().shape)
    stated_noise = (1 / (WHITE - BLACK), (READ_NOISE / (WHITE - BLACK)) ** 2)
    for signal, noise, is_noisy in [
        (make_signal(level=1500) * texture, stated_noise, False),
        (make_signal(), (1e-9, 0), True),
    ]:
        frame = replace(capture_frame(signal, rng), noise=noise)
        assert (merge_one(frame, {}).history is not None) == is_noisy


@pytest.mark.parametrize("velocity", [(0, 0), (0.5, 0.3), (1, 0), (7.4, 3)])
@pytest.mark.parametrize(("level", "is_noisy"), [(1500, False), (80, True)])
def test_earlier_frames_tell_texture_from_noise(rng, velocity, level, is_noisy):
    height, width = make_signal().shape
    texture = cv2.GaussianBlur(rng.standard_normal((height, width)), (0, 0), 0.7)
    texture = 1 + 0.2 * texture / texture.std()
    state = {}
    for index in range(4):
        shift = np.multiply(velocity, index)
        moved_texture = ndimage.shift(texture, -shift[::-1], mode="grid-wrap")
        frame = capture_frame(make_signal(shift=shift, level=level) * moved_texture, rng)
        result = merge_one(frame, state)
        assert result.history is not None  # the frame alone is measured as noisy
        assert not result.is_cut
        assert (result.plan.frame is not frame) == (is_noisy and index > 0)


@pytest.mark.slow
def test_real_burst_halves_the_noise(real_data):
    state = {}
    for path in sorted(real_data.glob("scenes/noisy/bottles_*.tiff")):
        frame = crop(read_raw(path), 600, 100, 384, 384)
        merged_frame = merge_one(frame, state).plan.frame

    def measure_noise_std(frame, factor):
        return np.median(measure_blocks(downsample(frame, factor))[1]) ** 0.5

    # At a factor of 4, a blur of the noise would not pass for its removal.
    for factor in (1, 4):
        assert measure_noise_std(merged_frame, factor) < 0.5 * measure_noise_std(frame, factor)
