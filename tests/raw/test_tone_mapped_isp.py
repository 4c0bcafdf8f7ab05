"""Tests of the `rgb_tone_mapped` baseline: LibRaw's linear output, a local gain and a log curve."""

import cv2
import numpy as np
import pytest

from rawdet import read_raw, wrap_detector
from rawdet.detectors.tiling.detector import TiledDetector
from rawdet.raw.isp import apply_tone_mapping, run_isp
from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.illumination import sample_illumination
from rawdet.simulation.scenes import draw_scene
from tests.support.helpers import run_cli


def test_run_isp_with_tone_mapping_lifts_shade_and_keeps_its_texture():
    rng = np.random.default_rng(0)
    photo = rng.integers(90, 200, (48, 64, 1), np.uint8).repeat(4, 0).repeat(4, 1).repeat(3, 2)
    illumination = sample_illumination("shade", photo.shape, rng)
    frame = SimulatedCamera(16, 2048).capture_frame(photo, 0, rng, illumination)
    is_shade = illumination.factors[..., 0] < 2**-5.9
    plain = run_isp(frame)[..., 1]
    actual = run_isp(frame, is_tone_mapped=True)[..., 1]
    assert actual[is_shade].mean() > 3 * plain[is_shade].mean()
    assert np.corrcoef(actual[is_shade], photo[is_shade, 1])[0, 1] > 0.8
    assert (actual == 255).mean() < 0.05


def test_apply_tone_mapping_does_not_depend_on_the_exposure():
    linear = np.random.default_rng(0).uniform(0, 1, (40, 60, 3))
    difference = apply_tone_mapping(linear).astype(int) - apply_tone_mapping(linear * 5000)
    assert np.abs(difference).max() <= 1


@pytest.mark.parametrize("shape", [(4, 4), (4, 3000), (300, 200)])
def test_apply_tone_mapping_accepts_a_black_frame_with_one_lit_pixel(shape):
    linear = np.zeros((*shape, 3), np.uint16)
    assert not apply_tone_mapping(linear).any()
    linear[2, 2] = 1000
    assert np.argwhere(apply_tone_mapping(linear)[..., 1]).tolist() == [[2, 2]]


def test_render_and_detectors_accept_rgb_tone_mapped(tmp_path):
    rng = np.random.default_rng(0)
    path = tmp_path / "shade.dng"
    SimulatedCamera().write_raw_file(draw_scene(rng)[0], path, 0, rng, "shade")
    expected = run_isp(read_raw(path), is_tone_mapped=True)
    run_cli("render", path, "--frontend", "rgb_tone_mapped", "--output", tmp_path / "out")
    assert np.array_equal(cv2.imread(tmp_path / "out/shade.png", cv2.IMREAD_COLOR_RGB), expected)
    detector = wrap_detector(lambda image: ([], [], []), ["person"], max(expected.shape))
    detector = detector.with_frontend("rgb_tone_mapped")
    assert np.array_equal(detector.preprocess(path).rgb_image, expected)
    tiled_frame = TiledDetector(detector, 64).preprocess(path)
    assert np.array_equal(tiled_frame.rgb_image, expected)
