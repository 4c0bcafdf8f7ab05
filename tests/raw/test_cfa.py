"""Decoding of Quad Bayer, X-Trans and broadband color filter arrays."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import center_of_mass

from rawdet import RawError, Sensor, read_raw
from rawdet.raw import remosaic
from rawdet.raw.io.mosaic.reader import build_frame_from_array
from rawdet.raw.isp import run_isp
from tests.support.helpers import (
    ORIENTATION_TRANSFORMS,
    make_mosaic,
    write_dng,
)

CELLS = {
    "Quad Bayer": ["RRGG", "RRGG", "GGBB", "GGBB"],
    "X-Trans": ["GBGGRG", "RGRBGB", "GBGGRG", "GRGGBG", "BGBRGR", "GRGGBG"],
}


def make_layout(cfa_name, top=0, left=0):
    """Return the letters of the CFA's cell, rolled by `top` rows and `left` columns."""
    return "".join(np.roll([list(row) for row in CELLS[cfa_name]], (top, left), (0, 1)).flat)


def sample_mosaic(rgb, layout):
    period = int(len(layout) ** 0.5)
    y, x = np.indices(rgb.shape[:2])
    return rgb[
        y, x, np.array(["RGB".index(color) for color in layout])[y % period * period + x % period]
    ]


def make_scene(height=48, width=60):
    """Return an image of one hue, with detail that per-channel interpolation would lose."""
    y, x = np.indices((height, width))
    return (1000 + 400 * np.sin(x / 1.3) * np.cos(y / 1.7))[..., None] * (0.5, 1, 0.7)


@pytest.mark.parametrize("cfa_name", CELLS)
@given(st.integers(0, 5), st.integers(0, 5), st.integers(6, 21), st.integers(6, 21))
def test_remosaic_is_exact_for_flat_color(cfa_name, top, left, height, width):
    rgb = np.full((height, width, 3), (900, 2000, 300), np.uint16)
    layout = make_layout(cfa_name, top, left)
    frame = build_frame_from_array(sample_mosaic(rgb, layout), Sensor(layout, 64, 4095))
    assert (frame.layout, frame.sensor_size, frame.black) == (cfa_name, (height, width), (64,) * 4)
    expected = make_mosaic(rgb)[: height // 2 * 2, : width // 2 * 2]
    np.testing.assert_allclose(frame.mosaic, expected, atol=0.05)


@pytest.mark.parametrize("cfa_name", CELLS)
def test_remosaic_preserves_detail_across_bands(cfa_name, monkeypatch):
    monkeypatch.setattr(remosaic, "_BAND_PIXELS", 1)
    stored = sample_mosaic(make_scene(), make_layout(cfa_name))
    bayer = make_mosaic(make_scene())
    mosaic = build_frame_from_array(stored, Sensor(CELLS[cfa_name], 0, 4095)).mosaic
    np.testing.assert_allclose(mosaic[stored == bayer], bayer[stored == bayer], atol=0.01)
    assert np.abs(mosaic - bayer)[4:-4, 4:-4].mean() < 0.1 * make_scene()[..., 1].std()


@pytest.mark.parametrize("cfa_name", CELLS)
def test_remosaic_preserves_noise_below_black(cfa_name):
    stored = np.random.default_rng(0).normal(66, 4, (240, 240)).round().astype(np.uint16)
    mosaic = build_frame_from_array(stored, Sensor(make_layout(cfa_name), 64, 4095)).mosaic
    assert mosaic.mean() == pytest.approx(66, abs=0.15)
    assert 3 < mosaic.std() < 4.1


@pytest.mark.parametrize("cfa_name", CELLS)
@pytest.mark.parametrize("margin", [(0, 0), (1, 3), (7, 8), (16, 21)])
def test_dng_decodes_like_mosaic_array(tmp_path, cfa_name, margin):
    layout = make_layout(cfa_name, 1, 2)
    stored = sample_mosaic(make_scene(), layout).astype(np.uint16)
    frame = read_raw(write_dng(tmp_path / "a.dng", stored, layout, black=32, margin=margin))
    expected = build_frame_from_array(stored, Sensor(layout, 32, 4095))
    assert frame.layout == cfa_name
    np.testing.assert_allclose(frame.linear(), expected.linear(), atol=1e-6)


@pytest.mark.parametrize("cfa_name", CELLS)
@pytest.mark.parametrize("orientation", ORIENTATION_TRANSFORMS)
def test_remosaic_preserves_position(tmp_path, cfa_name, orientation):
    y, x = np.indices((49, 62))
    spot = 2000 * np.exp(-((y - 21) ** 2 + (x - 20) ** 2) / 40)  # a sharp edge would alias
    stored = (
        sample_mosaic(300 + spot[..., None] * (1, 0, 0), make_layout(cfa_name))
        .round()
        .astype(np.uint16)
    )
    frame = read_raw(
        write_dng(tmp_path / "a.dng", stored, make_layout(cfa_name), orientation=orientation)
    )
    red = frame.mosaic[::2, ::2]
    centroid = 2 * np.array(center_of_mass(red - np.median(red))) + frame.window[1::-1]
    np.testing.assert_allclose(
        centroid, center_of_mass(ORIENTATION_TRANSFORMS[orientation](spot)), atol=0.25
    )


def make_opcode_list_tag(tag_code, opcode_id, parameters, optional=False):
    data = struct.pack(">5I", 1, opcode_id, 0x01030000, optional, len(parameters)) + parameters
    return tag_code, 7, len(data), data


@pytest.mark.parametrize("cfa_name", CELLS)
def test_dng_opcodes_apply_to_correct_channels(tmp_path, cfa_name):
    layout = make_layout(cfa_name)
    rgb = np.full((48, 60, 3), (500, 1000, 300))
    trim_bounds = make_opcode_list_tag(51009, 6, struct.pack(">4I", 1, 3, 41, 53))
    double_red = make_opcode_list_tag(
        51022, 8, struct.pack(">9I2d", 0, 0, 0, 0, 0, 1, 1, 1, 1, 0, 2)
    )
    path = write_dng(
        tmp_path / "a.dng", sample_mosaic(rgb, layout), layout, tags=[trim_bounds, double_red]
    )
    np.testing.assert_allclose(
        read_raw(path).mosaic, make_mosaic(rgb * (2, 1, 1))[:40, :50], atol=0.1
    )
    fix_bad_pixels = make_opcode_list_tag(51008, 4, bytes(8))
    with pytest.raises(RawError, match=f"FixBadPixelsConstant on {cfa_name}"):
        read_raw(write_dng(path, sample_mosaic(rgb, layout), layout, tags=[fix_bad_pixels]))


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ({"layout": "X-Trans"}, "36 letters"),
        ({"layout": "R" + make_layout("X-Trans")[1:]}, "`layout` must be"),
        ({"layout": "quad RGGB", "black": [1, 2, 3, 4]}, "one number for Quad Bayer"),
        ({"layout": make_layout("X-Trans")}, "less than one cell"),
    ],
)
def test_invalid_cfa_config_raises(config, expected_message):
    with pytest.raises(RawError, match=expected_message):
        build_frame_from_array(np.ones((4, 4), "u2"), Sensor(**{"black": 0, "white": 9} | config))


@pytest.mark.parametrize("is_balanced", [True, False])
@pytest.mark.parametrize("layout", ["R C C B", "C B R C", "Cy Y Y R", "Y R Cy Y", "C C R C"])
def test_broadband_color_matrix_recovers_scene_color(layout, is_balanced):
    rgb_passbands = {"R": "100", "B": "001", "C": "111", "Y": "110", "Cy": "011"}
    responses = np.array([[*rgb_passbands[name]] for name in layout.split()], int) * (0.47, 1, 0.59)

    def decode_flat_color(color, **config):
        counts = np.tile((responses @ color).reshape(2, 2), (4, 4)) * 1000 + 64
        frame = build_frame_from_array(counts, Sensor(layout, 64, 4095, **config))
        return frame, frame.linear()[[0, 0, 1], [0, 1, 1]]

    config = {"white_balance": (4.4, 1, 3.5)} if is_balanced else {}
    is_rccc = layout.split().count("C") == 3  # RCCC cannot separate green from blue
    color = (0.8, 0.3, 0.3 if is_rccc else 0.1)
    _, gray_levels = decode_flat_color((1, 1, 1), **config)
    frame, color_levels = decode_flat_color(color, **config)
    matrix = np.reshape(frame.color_matrix, (3, 3))
    np.testing.assert_allclose(matrix @ (color_levels / gray_levels), color, atol=0.02)
    assert (
        is_balanced or (gray_levels[1] / gray_levels).max() < 2.5
    )  # within a front-end's gain range
    assert run_isp(frame).shape == (*frame.mosaic.shape, 3)
