"""The simulated camera, re-exposure of its frames, and estimation of their noise."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import rawpy

from rawdet import downsample, read_raw
from rawdet.raw.noise import measure_noise
from rawdet.simulation import camera as camera_module
from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.exposure import simulate_exposure
from tests.support.helpers import BAYER_LAYOUTS

GRAY_PHOTO = np.full((400, 400, 3), 128, np.uint8)


def capture_dng(tmp_path, photo, ev=0.0, **camera_options):
    SimulatedCamera(**camera_options).write_raw_file(
        photo, tmp_path / "a.dng", ev, np.random.default_rng(0)
    )
    return read_raw(tmp_path / "a.dng")


@pytest.mark.parametrize("layout", BAYER_LAYOUTS)
def test_libraw_recovers_photo_color(tmp_path, layout):
    color = np.array([180, 120, 70])
    capture_dng(tmp_path, np.full((64, 64, 3), color, np.uint8), layout=layout)
    with rawpy.imread(str(tmp_path / "a.dng")) as raw:
        rgb = raw.postprocess(use_camera_wb=True, no_auto_bright=True, gamma=(1, 1), output_bps=16)
    linear = rgb.mean((0, 1)) / 65535
    encoded = 1.055 * linear ** (1 / 2.4) - 0.055
    np.testing.assert_allclose(255 * (3 * encoded**2 - 2 * encoded**3), color, atol=2)


@pytest.mark.parametrize("ev", [0, -3, -7])
def test_noise_matches_shot_and_read_noise_model(tmp_path, ev):
    electrons = capture_dng(tmp_path, GRAY_PHOTO, ev, bits=16).linear()[::2, 1::2] * 10_000
    assert electrons.mean() == pytest.approx(2160 * 2.0**ev, rel=0.02)
    assert electrons.var() == pytest.approx(electrons.mean() + 3**2, rel=0.04)


@pytest.mark.parametrize("factor", [1, 3])
@pytest.mark.parametrize("ev", [-1, -6])
def test_simulate_exposure_matches_dark_capture(tmp_path, ev, factor):
    bright, dark = (
        downsample(capture_dng(tmp_path, GRAY_PHOTO, exposure), factor) for exposure in (0, ev)
    )
    darkened = simulate_exposure(bright, np.random.default_rng(1), (2.0**ev,) * 3)
    for site in (np.s_[::2, ::2], np.s_[::2, 1::2]):
        actual = darkened.linear()[site]
        expected = dark.linear()[site]
        assert (actual.mean(), actual.std()) == pytest.approx(
            (expected.mean(), expected.std()), rel=0.05
        )


def test_simulate_exposure_adjusts_white_balance(tmp_path):
    frame = simulate_exposure(
        capture_dng(tmp_path, GRAY_PHOTO), np.random.default_rng(0), (0.5, 0.8, 1.0)
    )
    linear = frame.linear()
    means = [linear[::2, ::2].mean(), linear[::2, 1::2].mean(), linear[1::2, 1::2].mean()]
    balanced = np.multiply(means, frame.white_balance)
    np.testing.assert_allclose(balanced, balanced[1], rtol=0.01)


def test_measure_noise_ignores_texture_and_clipping(tmp_path):
    photo = np.tile(np.linspace(0, 255, 800)[None, :, None], (400, 1, 3)).astype(np.uint8)
    photo[:120] = np.random.default_rng(0).integers(0, 255, (120, 800, 1))
    frame = capture_dng(tmp_path, photo, 1.0, full_well=2000, read_noise=8)
    measured = measure_noise(replace(frame, noise=None))
    for level in (0.02, 0.3):
        expected = np.dot(frame.noise, (level, 1))
        assert np.dot(measured, (level, 1)) == pytest.approx(expected, rel=0.35)


def test_banded_capture_bounds_memory_without_seams(tmp_path, monkeypatch):
    photo = np.random.default_rng(0).integers(0, 256, (1001, 600, 3), np.uint8)
    noiseless = {"full_well": 1e9, "read_noise": 0}
    expected = capture_dng(tmp_path, photo, **noiseless).mosaic
    monkeypatch.setattr(camera_module, "_BAND_PIXELS", 600 * 25)
    tracemalloc.start()
    SimulatedCamera(**noiseless).write_raw_file(
        photo, tmp_path / "b.dng", 0, np.random.default_rng(0)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.2 * photo.nbytes
    np.testing.assert_allclose(read_raw(tmp_path / "b.dng").mosaic, expected, atol=1)
