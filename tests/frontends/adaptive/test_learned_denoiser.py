"""Tests of the pretrained denoising network."""

import cv2
import numpy as np
import pytest

from rawdet import build_frontend
from rawdet.commands.render import render_frame
from rawdet.frontends.adaptive.learned_denoiser import DENOISER_WEIGHTS_PATH
from rawdet.simulation.camera import CAMERA_PRESETS
from rawdet.simulation.scenes import draw_scene


def render_adaptive(frame, denoise):
    return render_frame(frame, build_frontend("adaptive", denoise=denoise)).astype(float)


@pytest.mark.parametrize("camera", CAMERA_PRESETS)
def test_learned_denoiser_reduces_the_error_of_dark_frames_only(camera):
    image = cv2.resize(draw_scene(np.random.default_rng(0))[0], (576, 384))
    bright_frame, dark_frame = (
        CAMERA_PRESETS[camera].capture_frame(image, ev, np.random.default_rng(0)) for ev in (0, -7)
    )
    reference = render_adaptive(bright_frame, denoise=True)
    denoised = render_adaptive(dark_frame, denoise=True)
    noisy = render_adaptive(dark_frame, denoise=False)
    assert (denoised - reference).std() < 0.8 * (noisy - reference).std()
    assert np.array_equal(reference, render_adaptive(bright_frame, denoise=False))
    if camera == "mono":
        assert np.ptp(denoised, axis=2).max() <= 1


def test_learned_denoiser_leaves_less_noise_than_a_blur_in_very_low_light():
    image = np.full((192, 256, 3), 150, np.uint8)
    image[:40] = 250
    frame = CAMERA_PRESETS["ideal"].capture_frame(image, -10, np.random.default_rng(0))
    blurred = cv2.GaussianBlur(render_adaptive(frame, denoise=False), (0, 0), 1)
    assert render_adaptive(frame, denoise=True)[60:, :, 1].std() < blurred[60:, :, 1].std()


def test_bundled_weights_are_under_1_mb():
    paths = DENOISER_WEIGHTS_PATH.parent.glob("*.safetensors")
    assert 0 < sum(path.stat().st_size for path in paths) < 10**6
