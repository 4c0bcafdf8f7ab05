"""Tests of narrow and colored shadows, haze, spotlights, black-level error and their mixtures."""

import zlib

import numpy as np
import pytest

from rawdet.raw.frame import SITE_CHANNEL, SITES
from rawdet.simulation.camera import CAMERA_PRESETS, SimulatedCamera
from rawdet.simulation.exposure import simulate_exposure
from rawdet.simulation.illumination import ILLUMINATION_PATTERNS, sample_illumination
from rawdet.simulation.random_illumination import sample_random_illumination

SHAPE = (96, 128)
NOISELESS_CAMERA = SimulatedCamera(16, 2048, full_well=1e9, read_noise=0)


def make_photo():
    """Return a photo of muted random colors, whose top rows are white."""
    photo = np.random.default_rng(0).integers(90, 200, (*SHAPE, 3), np.uint8)
    photo[:8] = 255
    return photo


def sample_factors(name, seed):
    return sample_illumination(name, (256, 256), np.random.default_rng(seed)).factors


@pytest.mark.parametrize(
    ("name", "expected_checksum"),
    [("shade", 839410885), ("backlight", 270729451), ("lamps", 2320330760), (None, 950078065)],
)
def test_sample_illumination_reproduces_released_frames(name, expected_checksum):
    photo = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    rng = np.random.default_rng(3)
    illumination = sample_illumination(name, photo.shape, rng)
    frame = CAMERA_PRESETS["phone"].capture_frame(photo, -1, rng, illumination)
    assert zlib.crc32(frame.mosaic.tobytes()) == expected_checksum


@pytest.mark.parametrize("name", [*ILLUMINATION_PATTERNS, *range(12)])
def test_capture_and_re_exposure_follow_the_true_illumination(name):
    if isinstance(name, int):
        illumination = sample_random_illumination(SHAPE, np.random.default_rng(name), -1)
    else:
        illumination = sample_illumination(name, SHAPE, np.random.default_rng(0))
    even = NOISELESS_CAMERA.capture_frame(make_photo(), 0, np.random.default_rng(0))
    factors = np.broadcast_to(illumination.factors, (*SHAPE, 3))
    veil = np.zeros((*SHAPE, 3)) if illumination.veil is None else illumination.veil
    expected = even.linear()
    for (row, column), channel in zip(SITES, SITE_CHANNEL, strict=True):
        site = np.s_[row::2, column::2]
        expected[site] *= factors[site][..., channel]
        expected[site] += veil[site][..., channel] / even.white_balance[channel]
    expected = expected / 2 + illumination.black_error
    rng = np.random.default_rng(0)
    captured = NOISELESS_CAMERA.capture_frame(make_photo(), -1, rng, illumination)
    re_exposed = simulate_exposure(even, rng, (0.5,) * 3, illumination=illumination)
    np.testing.assert_allclose(captured.linear(), expected, atol=2e-4)
    np.testing.assert_allclose(re_exposed.linear(), expected, atol=2e-4)


def test_re_exposed_haze_has_the_noise_of_a_direct_capture():
    camera = SimulatedCamera(16, 2048)
    illumination = sample_illumination("haze", SHAPE, np.random.default_rng(0))
    expected, captured = (
        sensor.capture_frame(make_photo(), 0, np.random.default_rng(0), illumination).linear()
        for sensor in (NOISELESS_CAMERA, camera)
    )
    even = camera.capture_frame(make_photo(), 0, np.random.default_rng(0))
    re_exposed = simulate_exposure(
        even, np.random.default_rng(1), (1, 1, 1), illumination=illumination
    ).linear()
    # The difference of neighboring rows removes the small error in the level of the veil.
    actual_std, expected_std = (
        (x - expected)[2:] - (x - expected)[:-2] for x in (re_exposed, captured)
    )
    assert actual_std.std() == pytest.approx(expected_std.std(), rel=0.05)


def test_narrow_shadows_are_narrower_than_a_quarter_of_the_frame():
    stops = -np.log2([sample_factors("narrow-shadows", seed)[..., 0] for seed in range(8)])
    is_shadow = stops > 1
    assert stops.max() == pytest.approx(4.5, abs=0.01)
    assert is_shadow.mean() == pytest.approx(0.6, abs=0.02)
    shadow_count = (is_shadow[..., 1:] & ~is_shadow[..., :-1]).sum() + is_shadow[..., 0].sum()
    assert 0.12 < is_shadow.sum() / shadow_count / 256 < 0.2


def test_colored_shadows_are_blue_or_orange_and_sunlight_is_white():
    blue_minus_red_stops = set()
    for seed in range(6):
        stops = np.log2(sample_factors("colored-shadows", seed)).reshape(-1, 3)
        np.testing.assert_allclose(stops.max(0), 0, atol=1e-5)
        blue_minus_red_stops.add(round(float(stops[:, 2].min() - stops[:, 0].min()), 2))
    assert blue_minus_red_stops == {-1.6, 1.6}


def test_spotlights_cover_under_one_percent_of_the_frame():
    for seed in range(6):
        factors = sample_factors("spotlights", seed)
        assert 0.002 < (factors > 0.5).mean() < 0.01
        assert factors.max() / np.median(factors) == pytest.approx(32, rel=0.01)


def test_sample_random_illumination_covers_every_condition_and_lights_objects():
    rng = np.random.default_rng(0)
    box = np.array([[20, 30, 30, 50]])
    samples = [sample_random_illumination(SHAPE, rng, boxes=box) for _ in range(100)]
    assert all(0 < sample.factors.min() <= sample.factors.max() < 1.001 for sample in samples)
    assert any(sample.factors.min() == 1 for sample in samples)
    assert any(sample.factors.shape[2] == 3 for sample in samples)
    assert any(sample.veil is not None for sample in samples)
    assert any(sample.black_error for sample in samples)
    assert any(
        sample.factors[32:48, 22:28].min() > 0.9 and (sample.factors > 0.9).mean() < 0.05
        for sample in samples
    )


@pytest.mark.parametrize("name", ["colored-shadows", "haze"])
def test_colored_light_leaves_a_monochrome_frame_without_a_grid(name):
    camera = CAMERA_PRESETS["mono"]
    rng = np.random.default_rng(0)
    photo = np.full((*SHAPE, 3), 200, np.uint8)
    illumination = sample_illumination(name, SHAPE, rng)
    even = camera.capture_frame(photo, 0, rng)
    for frame in (
        camera.capture_frame(photo, 0, rng, illumination),
        simulate_exposure(even, rng, (1, 1, 1), illumination=illumination),
    ):
        site_medians = [np.median(frame.linear()[row::2, column::2]) for row, column in SITES]
        assert max(site_medians) / min(site_medians) < 1.1
