"""Tests of the `rgb_denoised` baseline: LibRaw followed by non-local means."""

import cv2
import numpy as np

from rawdet import read_raw
from rawdet.raw.isp import denoise_rgb_image, run_isp
from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.scenes import draw_scene
from tests.support.helpers import run_cli


def test_denoise_rgb_image_changes_only_noisy_images():
    clean = cv2.resize(draw_scene(np.random.default_rng(0))[0], (576, 384))
    noise = np.random.default_rng(0).normal(0, 30, clean.shape)
    noisy = (clean + noise).clip(0, 255).astype(np.uint8)
    error_before = noisy - clean.astype(float)
    error_after = denoise_rgb_image(noisy) - clean.astype(float)
    assert error_after.std() < 0.8 * error_before.std()
    assert np.array_equal(denoise_rgb_image(clean), clean)


def test_render_accepts_rgb_denoised(tmp_path):
    rng = np.random.default_rng(0)
    path = tmp_path / "dark.dng"
    SimulatedCamera().write_raw_file(draw_scene(rng)[0], path, -8, rng)
    run_cli("render", path, "--frontend", "rgb_denoised", "--output", tmp_path / "out")
    noisy = run_isp(read_raw(path))
    actual = cv2.imread(str(tmp_path / "out/dark.png"), cv2.IMREAD_COLOR_RGB)
    assert not np.array_equal(actual, noisy)
    assert np.array_equal(actual, denoise_rgb_image(noisy))
