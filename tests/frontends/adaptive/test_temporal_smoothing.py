"""Tests of the smoothing of image statistics over a frame sequence."""

import numpy as np
import pytest
import torch

from rawdet.frontends import build_untrained_frontend, with_temporal_state
from rawdet.frontends.tiling import render_tiled
from tests.support.helpers import make_frame
from tests.support.video_clips import make_scene_counts


def render_counts(frontend, counts, temporal_state=None):
    frame = make_frame(counts)
    return render_tiled(frontend, frame.linear(), frame.color(), temporal_state)


@pytest.mark.slow
def test_temporal_smoothing_adapts_gradually_until_a_scene_cut():
    frontend = build_untrained_frontend("adaptive")
    without_object = make_scene_counts()
    with_object = make_scene_counts(has_red_object=True)

    def measure_background(counts, temporal_state=None):
        return render_counts(frontend, counts, temporal_state)[:, :140].mean((0, 1))

    initial_color = measure_background(without_object)
    target_color = measure_background(with_object)
    unsmoothed_change = np.abs(target_color - initial_color).max()
    assert unsmoothed_change > 25

    temporal_state = {}
    sequence = [without_object] + [with_object] * 20
    colors = [measure_background(counts, temporal_state) for counts in sequence]
    assert np.array_equal(colors[0], initial_color)
    assert np.abs(np.diff(colors, axis=0)).max() < 4
    assert np.abs(colors[-1] - target_color).max() < 0.8 * unsmoothed_change

    after_cut = make_scene_counts(seed=1, gain=0.2)
    actual = render_counts(frontend, after_cut, temporal_state)
    assert np.array_equal(actual, render_counts(frontend, after_cut))


def test_temporal_smoothing_compensates_for_a_global_brightness_change():
    frontend = build_untrained_frontend("adaptive")
    temporal_state = {}
    sequence = (make_scene_counts(gain=3 * 0.75**step) for step in range(10))
    means = [render_counts(frontend, counts, temporal_state).mean() for counts in sequence]
    assert np.ptp(means) < 3


def test_temporal_smoothing_resets_when_a_lamp_lights_part_of_the_frame():
    frontend = build_untrained_frontend("adaptive")
    unlit = make_scene_counts(gain=0.1)
    lit = unlit.copy()
    lit[:, :90] = make_scene_counts(gain=3.2)[:, :90]
    temporal_state = {}
    render_counts(frontend, unlit, temporal_state)
    actual = render_counts(frontend, lit, temporal_state)
    assert np.array_equal(actual, render_counts(frontend, lit))


@pytest.mark.parametrize("lit_column_count", [8, 26])
def test_temporal_smoothing_does_not_saturate_a_small_area_that_a_lamp_lights(lit_column_count):
    frontend = build_untrained_frontend("adaptive")
    unlit = make_scene_counts(gain=0.1)
    lit = unlit.copy()
    lit[:, :lit_column_count] = make_scene_counts(gain=3.2)[:, :lit_column_count]
    temporal_state = {}
    render_counts(frontend, unlit, temporal_state)
    in_sequence, alone = (
        (render_counts(frontend, lit, state)[:, :lit_column_count].min(2) >= 250).mean()
        for state in (temporal_state, None)
    )
    assert in_sequence < alone + 0.1 < 0.5


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("bad_frame_index", [0, 1])
def test_temporal_smoothing_ignores_non_finite_frame(value, bad_frame_index):
    frontend = build_untrained_frontend("adaptive")
    frames = [make_frame(make_scene_counts(has_red_object=flag)) for flag in (False, True)]
    mosaics = [torch.from_numpy(frame.linear())[None, None] for frame in frames]

    def compute_last_gains(mosaics):
        stateful_frontend = with_temporal_state(frontend, {})
        for mosaic in mosaics:
            gains = stateful_frontend.compute_statistics(mosaic, None).gains
            assert all(item.isfinite().all() for item in stateful_frontend.temporal_state.values())
        return gains

    expected = compute_last_gains(mosaics)
    bad_mosaic = mosaics[0].clone()
    bad_mosaic[..., :20, :] = value
    mosaics.insert(bad_frame_index, bad_mosaic)
    assert torch.equal(compute_last_gains(mosaics), expected)
