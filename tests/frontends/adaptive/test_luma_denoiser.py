"""Tests of the diffusion-based luma denoiser."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter

from rawdet import RawError, build_frontend, read_raw
from rawdet.commands.render import render_frame
from rawdet.frontends.adaptive.luma_denoiser import LumaDenoiser
from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.scenes import draw_scene


def run_denoiser(denoiser, luma, shot_gain, read_variance, relative_noise=1.0):
    """Denoise the (H, W) array `luma` in float64."""
    noise_values = torch.tensor([shot_gain, read_variance, relative_noise], dtype=torch.float64)
    batch = torch.from_numpy(luma)[None, None]
    return denoiser.double()(batch, *noise_values.view(3, 1, 1, 1, 1))[0, 0].detach().numpy()


def build_denoiser_without_sharpening():
    denoiser = LumaDenoiser()
    torch.nn.init.zeros_(denoiser.sharpening)
    return denoiser


def test_luma_denoiser_matches_a_per_pixel_reference():
    shot_gain = 0.01
    read_variance = 0.001
    height = 7
    width = 9
    luma = np.random.default_rng(0).uniform(0.2, 0.5, (height, width))
    denoiser = LumaDenoiser()
    image = 2 / shot_gain * np.sqrt(shot_gain * luma + read_variance)  # the Anscombe transform
    pixels = list(np.ndindex(height, width))

    def clamp_index(y, x):
        return min(max(y, 0), height - 1), min(max(x, 0), width - 1)

    offsets = [(0, 1), (1, 0), (0, 2), (2, 0), (0, 4), (4, 0)]
    for (dy, dx), threshold in zip(offsets, denoiser.log_thresholds.exp().tolist(), strict=True):
        differences = {(y, x): image[clamp_index(y + dy, x + dx)] - image[y, x] for y, x in pixels}
        for y, x in pixels:
            neighborhood = itertools.product((y - 1, y, y + 1), (x - 1, x, x + 1))
            energy = np.mean([differences[clamp_index(*pixel)] ** 2 for pixel in neighborhood])
            flow = 0.3 * differences[y, x] / (1 + (energy / threshold) ** 2)
            image[y, x] += flow
            if y + dy < height and x + dx < width:
                image[y + dy, x + dx] -= flow
    blurred = image
    for _ in range(3):
        blurred = uniform_filter(blurred, 3, mode="nearest")
    sharpened = image + 0.8 * (image - blurred)
    expected = ((sharpened * shot_gain / 2) ** 2 - read_variance) / shot_gain
    actual = run_denoiser(denoiser, luma, shot_gain, read_variance)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@given(st.integers(1, 12), st.integers(1, 12), st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_diffusion_stays_within_the_input_range(height, width, shot_gain, read_variance, seed):
    luma = np.random.default_rng(seed).uniform(-0.2, 1, (height, width))
    denoised = run_denoiser(build_denoiser_without_sharpening(), luma, shot_gain, read_variance)
    assert denoised.min() >= luma.min() - 1e-9
    assert denoised.max() <= luma.max() + 1e-9


def test_diffusion_reduces_noise_without_blurring_an_edge():
    step_edge = np.repeat([0.2, 0.7], 32) * np.ones((256, 1))
    noisy = step_edge + 0.03 * np.random.default_rng(0).standard_normal(step_edge.shape)
    error = run_denoiser(build_denoiser_without_sharpening(), noisy, 0, 0.03**2) - step_edge
    assert error.std() < 0.01
    assert np.abs(error.mean(0)).max() < 0.01


@pytest.mark.parametrize("is_grad_enabled", [False, True])
def test_luma_denoiser_is_active_only_below_an_snr_of_20(is_grad_enabled):
    luma = np.random.default_rng(0).uniform(0.2, 0.25, (8, 8))
    with torch.set_grad_enabled(is_grad_enabled):
        assert (run_denoiser(LumaDenoiser(), luma, 0, 1e-4, 1 / 21**2) == luma).all()
        assert (run_denoiser(LumaDenoiser(), luma, 0, 1e-4, 1 / 19**2) != luma).any()


def test_denoise_luma_halves_the_noise_of_a_dark_frame(tmp_path):
    image = draw_scene(np.random.default_rng(0))[0]
    frames = []
    for ev in (0, -7):
        path = tmp_path / f"{ev}.dng"
        SimulatedCamera().write_raw_file(image, path, ev, np.random.default_rng(0))
        frames.append(read_raw(path))

    def measure_luma_noise(**options):
        frontend = build_frontend("adaptive", **options)
        bright, dark = (render_frame(frame, frontend) for frame in frames)
        return np.diff(bright.mean(2) - dark.mean(2)).std()

    assert measure_luma_noise(denoise_luma=True) < 0.5 * measure_luma_noise(denoise=False)


def test_denoise_luma_processes_batch_elements_independently():
    noise = torch.randn(2, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    mosaics = 0.3 + noise * torch.tensor([0.001, 0.1]).view(2, 1, 1, 1)
    adaptive = build_frontend("adaptive", denoise_luma=True)
    with torch.no_grad():
        expected = torch.cat([adaptive(mosaic[None]) for mosaic in mosaics])
        torch.testing.assert_close(adaptive(mosaics), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("value", ["false", 0.5])
def test_denoise_luma_rejects_a_non_boolean_value(value):
    with pytest.raises(RawError, match=f"denoise_luma must be True or False, got {value!r}"):
        build_frontend("adaptive", denoise_luma=value)
