"""Tests of the learned tone mapper and the highlight roll-off."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from rawdet import build_frontend, read_raw
from rawdet.commands.render import render_frame
from rawdet.frontends import with_temporal_state
from rawdet.frontends.adaptive.tone_mapping import compress_highlights
from rawdet.raw.bayer import downsample
from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.illumination import sample_illumination
from rawdet.simulation.scenes import draw_scene
from tests.support.adaptive import make_half_shaded_frame, mark_unmet_tolerance
from tests.support.helpers import make_frame, make_mosaic

UNIT_GAINS = (1.0, 1.0, 1.0)
CAMERA = SimulatedCamera(bits=16, black=2048, full_well=200_000)


@pytest.fixture(scope="module")
def scene_image():
    return cv2.resize(draw_scene(np.random.default_rng(0))[0], (576, 384))


@pytest.fixture(scope="module")
def photos(real_data):
    """Three training photos that have no deep shadows of their own."""
    records = json.loads((real_data / "photos/train.json").read_text())["images"]
    paths = [real_data / "photos/images" / records[index]["file_name"] for index in (0, 4, 5)]
    return [cv2.resize(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), (320, 240)) for path in paths]


def render_adaptive(frame, strength=1.0, **options):
    adaptive = build_frontend("adaptive", **options)
    adaptive.tone.strength.data.fill_(strength)
    return render_frame(frame, adaptive).astype(float)


def capture_photo(photo, illumination_name=None, seed=0):
    illumination = None
    if illumination_name:
        illumination = sample_illumination(illumination_name, photo.shape, np.random.default_rng(1))
    return CAMERA.capture_frame(photo, 0, np.random.default_rng(seed), illumination)


@pytest.mark.parametrize("peak", [1.0, 1.5, 16.0])
def test_compress_highlights_is_increasing_and_maps_the_peak_to_white(peak):
    linear = torch.linspace(-1, peak, 200)
    compressed = compress_highlights(linear, torch.tensor(peak))
    assert (compressed.diff() > 0).all()
    assert torch.equal(compressed[linear < 0.7], linear[linear < 0.7])
    assert compressed[-1] == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("name", ["shade", "narrow-shadows", "colored-shadows", "haze"])
def test_tone_mapping_approaches_the_evenly_lit_image(photos, name):
    errors = np.zeros(2)
    for photo in photos:
        expected = render_adaptive(capture_photo(photo), strength=0)
        frame = capture_photo(photo, name)
        errors += [np.abs(render_adaptive(frame, x) - expected).mean() for x in (1, 0)]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("black_error", [-0.002, 0.002])
def test_tone_mapping_compensates_for_a_wrong_black_level(photos, black_error):
    errors = np.zeros(2)
    for photo in photos:
        frame = CAMERA.capture_frame(photo, -5, np.random.default_rng(0))
        shifted = replace(frame, black=(CAMERA.black - black_error * CAMERA.white,) * 4)
        errors += [
            np.abs(render_adaptive(shifted, x) - render_adaptive(frame, x)).mean() for x in (1, 0)
        ]
    assert errors[0] < 0.6 * errors[1]


def test_tone_mapping_changes_evenly_lit_photos_little(photos):
    frames = map(capture_photo, photos)
    changes = [np.abs(render_adaptive(x) - render_adaptive(x, strength=0)).mean() for x in frames]
    assert np.mean(changes) < 8


@pytest.mark.parametrize("stops", [6, 10, 14])
def test_tone_mapping_recovers_shade_without_changing_sunlit_areas(scene_image, stops):
    reflectance = (scene_image[:, :288].mean(2) / 255) ** 2.2
    frame = make_half_shaded_frame(reflectance, stops)
    image = render_adaptive(frame)
    shaded = image[:, 306:]
    assert shaded.std() > 12
    assert shaded.mean() > 40 > render_adaptive(frame, strength=0)[:, 306:].mean()
    actual_gradients = np.diff(shaded.mean(2), axis=1).ravel()
    expected_gradients = np.diff(reflectance[:, 18:] ** 0.45, axis=1).ravel()
    assert np.corrcoef(actual_gradients, expected_gradients)[0, 1] > 0.8
    sunlit_frame = make_frame(reflectance.astype(np.float32), white=1, white_balance=UNIT_GAINS)
    expected_sunlit = render_adaptive(sunlit_frame, strength=0)[:, :270]
    assert np.abs(image[:, :270] - expected_sunlit).mean() < 8


@pytest.mark.parametrize(
    "tolerance",
    [mark_unmet_tolerance(4, reason="measured 5.1 levels in the sun, 10.8 in the shade"), 12],
)
def test_tone_mapping_creates_no_halo_at_a_shadow_edge(tolerance):
    reflectance = np.full((384, 288), 0.3)
    reflectance[:40] = 1  # sets the highlight level
    profile = render_adaptive(make_half_shaded_frame(reflectance, 7))[150:].mean((0, 2))
    assert np.abs(profile[:282] - profile[20]).max() < tolerance
    assert np.abs(profile[294:] - profile[-20]).max() < tolerance


@pytest.mark.parametrize(
    "tolerance", [mark_unmet_tolerance(2, reason="measured 18 levels: haze removal darkens it"), 20]
)
def test_tone_mapping_preserves_a_dark_object_in_an_evenly_lit_frame(scene_image, tolerance):
    image = scene_image.clip(110)
    image[200:240, 100:140] = 20
    frame = SimulatedCamera().capture_frame(image, 0, np.random.default_rng(0))
    expected = render_adaptive(frame, strength=0, denoise=False)
    assert np.abs(render_adaptive(frame) - expected).max() <= tolerance


@pytest.mark.parametrize("level", [10, 20, 40])
def test_haze_removal_keeps_the_texture_of_a_small_dark_object(scene_image, level):
    image = scene_image.clip(110)
    image[200:240, 100:120] = level
    image[200:240, 120:140] = level + 10
    frame = SimulatedCamera().capture_frame(image, 0, np.random.default_rng(0))
    rows = render_adaptive(frame)[204:236]
    darker_level, brighter_level = rows[:, 104:116].mean(), rows[:, 124:136].mean()
    assert darker_level > min(level, 10)
    assert brighter_level > darker_level + 8


def test_tone_mapping_keeps_a_dark_object_dark_in_an_evenly_lit_frame(scene_image):
    image = scene_image.clip(110)
    image[200:240, 100:140] = 20
    frame = capture_photo(image)
    actual, expected = (render_adaptive(frame, x)[204:236, 104:136].mean() for x in (1, 0))
    assert actual < expected + 10


@pytest.mark.parametrize("tolerance", [mark_unmet_tolerance(5, reason="measured 25.7 levels"), 28])
def test_tone_mapping_brightens_shade_between_a_lit_object_and_the_border(tolerance):
    radiance = np.full((384, 576), 2.0**-7)
    radiance[40:300, 200:400] = 1
    counts = np.random.default_rng(0).poisson(radiance * 2**20).astype(np.float32)
    frame = make_frame(counts, white=2**20, white_balance=UNIT_GAINS)
    profile = render_adaptive(frame)[10:20].mean((0, 2))
    assert profile.min() > 40
    assert np.ptp(profile) < tolerance


@pytest.mark.parametrize("object_level", [1200, 1800])
def test_haze_removal_keeps_an_object_visible_on_a_uniform_background(object_level):
    levels = np.full((214, 320), 900)
    levels[60:120, 100:200] = object_level
    counts = np.random.default_rng(0).poisson(levels).astype("u2")
    image = render_adaptive(make_frame(counts, white_balance=UNIT_GAINS))
    background = image[140:]
    assert image[70:110, 110:190].mean() - background.mean() > 5 * background.std()


def test_haze_removal_acts_on_a_scene_that_is_mostly_dark(scene_image):
    radiance = (scene_image.mean(2) / 255) ** 2.2
    radiance[:, 200:] *= 0.03
    counts = np.random.default_rng(0).poisson(2**20 * (0.5 * radiance + 0.35))
    frame = make_frame(counts.astype(np.float32), white=2**20, white_balance=UNIT_GAINS)
    actual, baseline = (render_adaptive(frame, strength)[:, 230:] for strength in (1, 0))
    assert actual.std() > 3 * baseline.std()


def test_haze_removal_does_not_clip_a_channel_of_a_saturated_color():
    rgb = np.full((200, 300, 3), 900.0)
    rgb[30:150, 40:160] = (3000, 400, 200)
    counts = np.random.default_rng(0).poisson(make_mosaic(rgb)).astype("u2")
    image = render_adaptive(make_frame(counts, white_balance=UNIT_GAINS))
    assert image[50:130, 60:140, 1].mean() > 30


@pytest.mark.parametrize("level", [-0.01, 0.0, 0.2, 1.0])
def test_constant_frame_has_a_finite_image_and_gradient(level):
    adaptive = build_frontend("adaptive")
    mosaic = torch.full((1, 1, 32, 32), level, requires_grad=True)
    image = adaptive(mosaic)
    gradients = torch.autograd.grad(
        image.mean(), [mosaic, *adaptive.parameters()], materialize_grads=True
    )
    assert all(tensor.isfinite().all() for tensor in (image, *gradients))


def test_small_bright_object_keeps_its_texture():
    rng = np.random.default_rng(0)
    counts = cv2.resize(rng.uniform(400, 900, (9, 12)), (600, 400), interpolation=cv2.INTER_CUBIC)
    texture = cv2.resize(rng.uniform(8000, 30_000, (5, 6)), (36, 30))
    counts[100:130, 400:436] = texture
    image = render_adaptive(make_frame(counts.astype("u2"), white=2**16 - 1))
    actual = image[103:127, 403:433].mean(2)
    assert (actual >= 253).mean() < 0.05
    assert actual.std() > 4
    assert np.corrcoef(actual.ravel(), texture[3:-3, 3:-3].ravel())[0, 1] > 0.8


@pytest.mark.parametrize("white_level", [4095, 5000])
def test_saturated_area_is_neutral_and_bright(scene_image, white_level):
    frame = SimulatedCamera().capture_frame(scene_image, -2, np.random.default_rng(0))
    counts = frame.mosaic.copy()
    counts[100:124, 100:124] = 4095
    image = render_adaptive(make_frame(counts, white=white_level, white_balance=(2.2, 1.0, 1.7)))
    assert np.ptp(image[106:118, 106:118], axis=2).max() <= 2
    assert image[106:118, 106:118].min() > 200


def test_local_gain_does_not_flicker_in_a_noisy_static_sequence(scene_image):
    adaptive = with_temporal_state(build_frontend("adaptive").requires_grad_(False), {})
    illumination = sample_illumination("shade", (192, 288), np.random.default_rng(0))
    gain_stops = []
    for seed in range(5):
        noise_rng, sequence_rng = (np.random.default_rng(x) for x in (seed, 100))
        frame = SimulatedCamera().capture_frame(
            scene_image[::2, ::2], 0, noise_rng, illumination, sequence_rng
        )
        statistics = adaptive.compute_statistics(torch.from_numpy(frame.linear())[None, None], None)
        gain = statistics.local_maps[0, 0] * statistics.gains[0, 1]
        gain_stops.append(cv2.resize(gain.log2().numpy(), (9, 6), interpolation=cv2.INTER_AREA))
    assert np.ptp(gain_stops[0]) > 3
    assert np.abs(np.diff(gain_stops, axis=0)).mean() < 0.02


@pytest.mark.slow
def test_tone_mapping_does_not_amplify_real_dark_noise(real_data):
    frame = read_raw(real_data / "raw/raspberrypi_dark.dng")
    frame.mosaic[:200, :200] = 900  # sets the highlight level
    tone_mapped = render_adaptive(frame, denoise=False)[400:]
    baseline = render_adaptive(frame, strength=0, denoise=False)[400:]
    assert tone_mapped.mean() < baseline.mean() + 1
    assert render_adaptive(frame)[400:].std() < baseline.std()


def test_tone_mapping_lifts_real_shade(real_data):
    frame = read_raw(real_data / "scenes/pascalraw_grey/raw/2014_000007.png")
    people, unchanged = (render_adaptive(frame, x)[100:260, 240:380] for x in (1, 0))
    is_shaded = unchanged < 30
    assert is_shaded.mean() > 0.5
    assert people[is_shaded].mean() > 3 * unchanged[is_shaded].mean()


@pytest.mark.parametrize("factor", [1, 2])
def test_real_dark_ceiling_has_no_tint(real_data, factor):
    frame = downsample(read_raw(real_data / "scenes/room/exposure_00ff.raw"), factor)
    ceiling = render_adaptive(frame)[: 180 // factor, 300 // factor : 700 // factor]
    assert np.ptp(ceiling.mean((0, 1))) < 5


def test_tone_mapping_raises_the_contrast_of_real_fog(real_data):
    frame = downsample(read_raw(real_data / "scenes/companded/street.tiff"), 3)
    assert render_adaptive(frame).std() > 1.3 * render_adaptive(frame, strength=0).std()
