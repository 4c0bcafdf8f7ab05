"""Tests of simulated uneven illumination, sensor defects and in-memory capture."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rawdet import read_raw
from rawdet.simulation.camera import CAMERA_PRESETS, SimulatedCamera
from rawdet.simulation.defects import TYPICAL_DEFECTS, Defects
from rawdet.simulation.exposure import simulate_evaluation_exposure
from rawdet.simulation.illumination import sample_illumination
from rawdet.simulation.scenes import draw_scene


@settings(max_examples=15)
@given(st.sampled_from(["shade", "backlight", "lamps", "narrow-shadows"]), st.integers(0, 2**32))
def test_sample_illumination_has_a_wide_range_at_any_resolution(pattern, seed):
    small, large = (
        sample_illumination(pattern, (height, 2 * height), np.random.default_rng(seed)).factors
        for height in (200, 600)
    )
    assert 0 < small.min() < 2**-4
    assert 0.7 < small.max() <= 1.001
    assert np.abs(large[1::3, 1::3] - small).max() < 0.01
    if pattern == "shade":
        assert 0.5 < (small < 2**-5.5).mean() < 0.6


def test_simulated_shade_has_the_noise_of_a_direct_capture():
    camera = SimulatedCamera(16, 2048)
    flat_image = np.full((400, 600, 3), 200, np.uint8)
    bright_frame = camera.capture_frame(flat_image, 0, np.random.default_rng(0))
    actual = simulate_evaluation_exposure(bright_frame, "shade", "a.dng").linear()[::2, 1::2]
    expected = camera.capture_frame(flat_image, -6, np.random.default_rng(0)).linear()[::2, 1::2]
    is_dark = (actual < 3 * expected.mean()).astype(np.uint8)
    is_full_shade = cv2.erode(is_dark, np.ones((15, 15))) > 0
    assert actual[is_full_shade].mean() == pytest.approx(expected.mean(), rel=0.02)
    assert actual[is_full_shade].std() == pytest.approx(expected.std(), rel=0.05)


def measure_defects(counts):
    """Return the row noise and the black level error, relative to the pixel noise."""
    pixel_std = np.clip(counts, *np.quantile(counts, (0.001, 0.999))).std()
    row_means = np.clip(counts, None, counts.mean() + 5 * pixel_std).mean(1)[::2]
    site_means = [counts[y::2, x::2].mean() for y in (0, 1) for x in (0, 1)]
    return np.array([np.diff(row_means).std() / 2**0.5, np.std(site_means)]) / pixel_std


@pytest.mark.slow
def test_typical_defects_match_a_real_dark_frame(real_data):
    real_counts = read_raw(real_data / "raw/raspberrypi_dark.dng").mosaic.astype(float)
    black_image = np.zeros((*real_counts.shape, 3), np.uint8)
    rng = np.random.default_rng(0)

    def capture_counts(defects):
        camera = SimulatedCamera(16, 2048, defects=defects)
        return camera.capture_frame(black_image, 0, rng).mosaic.astype(float)

    typical_counts = capture_counts(TYPICAL_DEFECTS)
    ideal_counts = capture_counts(Defects())
    real_defects = measure_defects(real_counts)
    ratios = measure_defects(typical_counts) / real_defects
    assert ((ratios > 0.4) & (ratios < 2)).all()
    assert (measure_defects(ideal_counts) / real_defects < 0.4).all()
    hot_pixel_fraction = (typical_counts > ideal_counts.max()).mean()
    assert hot_pixel_fraction == pytest.approx(TYPICAL_DEFECTS.hot_pixels, rel=0.5)


@pytest.mark.parametrize("preset", CAMERA_PRESETS)
def test_capture_frame_matches_write_raw_file(tmp_path, preset):
    camera = CAMERA_PRESETS[preset]
    image = draw_scene(np.random.default_rng(0))[0]
    camera.write_raw_file(image, tmp_path / "a.dng", -2, np.random.default_rng(0))
    expected = read_raw(tmp_path / "a.dng")
    actual = camera.capture_frame(image, -2, np.random.default_rng(0))
    assert np.array_equal(actual.linear(), expected.linear())
    assert actual.layout == expected.layout
    np.testing.assert_allclose(expected.color(), actual.color(), atol=2e-3)
