"""Tests of the local tone mapping of checkpoints without a tone network."""

import cv2
import numpy as np
import pytest

from rawdet import build_frontend, read_raw
from rawdet.commands.render import render_frame
from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.scenes import draw_scene
from tests.support.adaptive import make_half_shaded_frame, remove_tone_network
from tests.support.helpers import make_frame

UNIT_GAINS = (1.0, 1.0, 1.0)


@pytest.fixture(scope="module")
def scene_image():
    return cv2.resize(draw_scene(np.random.default_rng(0))[0], (576, 384))


def render_adaptive(frame, strength=1.0, **options):
    adaptive = build_frontend("adaptive", **options)
    adaptive.load_state_dict(remove_tone_network(adaptive.state_dict()))
    adaptive.tone.strength.data.fill_(strength)
    return render_frame(frame, adaptive).astype(float)


@pytest.mark.parametrize("stops", [6, 10, 14])
def test_tone_mapping_recovers_shade_without_changing_sunlit_areas(scene_image, stops):
    reflectance = (scene_image[:, :288].mean(2) / 255) ** 2.2
    frame = make_half_shaded_frame(reflectance, stops)
    image = render_adaptive(frame)
    sunlit = image[:, :270]
    shaded = image[:, 306:]
    assert shaded.std() > 12
    assert shaded.mean() > 40 > render_adaptive(frame, strength=0)[:, 306:].mean()
    actual_gradients = np.diff(shaded.mean(2), axis=1).ravel()
    expected_gradients = np.diff(reflectance[:, 18:] ** 0.45, axis=1).ravel()
    assert np.corrcoef(actual_gradients, expected_gradients)[0, 1] > 0.8
    sunlit_frame = make_frame(reflectance.astype(np.float32), white=1, white_balance=UNIT_GAINS)
    expected_sunlit = render_adaptive(sunlit_frame, strength=0)[:, :270]
    assert np.abs(sunlit - expected_sunlit).mean() < 8


def test_tone_mapping_creates_no_halo_at_a_shadow_edge():
    reflectance = np.full((384, 288), 0.3)
    reflectance[:40] = 1  # sets the highlight level
    profile = render_adaptive(make_half_shaded_frame(reflectance, 7))[150:].mean((0, 2))
    assert np.abs(profile[:282] - profile[20]).max() < 4
    assert np.abs(profile[294:] - profile[-20]).max() < 4


def test_tone_mapping_preserves_a_dark_object_in_an_evenly_lit_frame(scene_image):
    image = scene_image.clip(110)
    image[200:240, 100:140] = 20
    frame = SimulatedCamera().capture_frame(image, 0, np.random.default_rng(0))
    expected = render_adaptive(frame, strength=0, denoise=False)
    assert np.abs(render_adaptive(frame) - expected).max() <= 2


def test_tone_mapping_brightens_shade_between_a_lit_object_and_the_border():
    radiance = np.full((384, 576), 2.0**-7)
    radiance[40:300, 200:400] = 1
    counts = np.random.default_rng(0).poisson(radiance * 2**20).astype(np.float32)
    frame = make_frame(counts, white=2**20, white_balance=UNIT_GAINS)
    profile = render_adaptive(frame)[10:20].mean((0, 2))
    assert profile.min() > 40
    assert np.ptp(profile) < 5


@pytest.mark.slow
def test_tone_mapping_does_not_amplify_real_dark_noise(real_data):
    frame = read_raw(real_data / "raw/raspberrypi_dark.dng")
    frame.mosaic[:200, :200] = 900  # sets the highlight level
    tone_mapped = render_adaptive(frame, denoise=False)[400:]
    baseline = render_adaptive(frame, strength=0, denoise=False)[400:]
    assert tone_mapped.mean() < baseline.mean() + 1
    assert render_adaptive(frame)[400:].std() < baseline.std()
