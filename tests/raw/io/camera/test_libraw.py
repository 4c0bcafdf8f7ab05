"""Tests for decoding camera files with LibRaw."""

import os
import struct

import cv2
import numpy as np
import pytest
import rawpy
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from rawdet import RawError, read_raw
from rawdet.raw.frame import map_points
from rawdet.raw.io.decoder_isolation import enable_decoder_stderr_filter
from rawdet.raw.isp import run_isp
from tests.support.helpers import (
    BAYER_LAYOUTS,
    ORIENTATION_TRANSFORMS,
    find_red_patch_box,
    make_mosaic,
    make_red_patch_image,
    write_dng,
)


def write_nef(path, rows, width, model, tags=()):
    """Write `rows` of bytes with a Nikon header. LibRaw infers the encoding from their length."""
    tags = [(271, "s", 0, "NIKON CORPORATION"), (272, "s", 0, f"NIKON {model}"), *tags]
    tifffile.imwrite(path, rows, photometric=32803, rowsperstrip=len(rows), extratags=tags)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for code, value in ((256, width), (258, 12), (259, 34713)):
            tiff.pages[0].tags[code].overwrite(value)
    return path


def pack_ifd(tag, count, value_offset):
    return struct.pack("<HHHII4x", 1, tag, 7, count, value_offset)


@pytest.mark.slow
def test_read_raw_matches_libraw_on_real_files(real_file):
    frame = read_raw(real_file)
    with rawpy.imread(str(real_file)) as raw:
        linear_options = {"gamma": (1, 1), "no_auto_bright": True, "adjust_maximum_thr": 0}
        color_options = {"user_wb": [1] * 4, "output_color": rawpy.ColorSpace.raw, "output_bps": 16}
        reference = raw.postprocess(**linear_options, **color_options) / 65535
    left, top, right, bottom = frame.window
    assert reference.shape[:2] == frame.sensor_size
    expected = make_mosaic(reference[top:bottom, left:right])
    assert np.abs(frame.linear().clip(0, 1) - expected).mean() < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("as_shot", [False, True])
def test_run_isp_matches_libraw_rendering(real_file, as_shot):
    frame = read_raw(real_file)
    with rawpy.imread(str(real_file)) as raw:
        reference = raw.postprocess(use_camera_wb=as_shot)
    left, top, right, bottom = frame.window
    assert (
        np.abs(run_isp(frame, as_shot).astype(int) - reference[top:bottom, left:right]).mean() < 1
    )


@pytest.mark.parametrize("orientation", ORIENTATION_TRANSFORMS)
@pytest.mark.parametrize("layout", BAYER_LAYOUTS)
@pytest.mark.parametrize(("size", "margin"), [((48, 64), (0, 0)), ((47, 65), (2, 4))])
def test_read_raw_returns_upright_rggb(tmp_path, layout, orientation, size, margin):
    stored = make_red_patch_image(*size, (4, 6, 24, 18))
    path = write_dng(
        tmp_path / "a.dng", make_mosaic(stored, layout), layout, 0, 4095, orientation, margin
    )
    frame = read_raw(path)
    upright = ORIENTATION_TRANSFORMS[orientation](stored)
    left, top, right, bottom = frame.window
    assert frame.sensor_size == upright.shape[:2]
    assert max(left, top, upright.shape[1] - right, upright.shape[0] - bottom) <= 1
    np.testing.assert_array_equal(frame.mosaic, make_mosaic(upright[top:bottom, left:right]))
    with rawpy.imread(str(path)) as raw:
        rendered = raw.postprocess()
    patch_box = map_points(find_red_patch_box(frame.mosaic), frame.mosaic_box, frame.window)
    x0, y0, x1, y1 = patch_box.round().astype(int)
    assert rendered[y0:y1, x0:x1].mean((0, 1)).argmax() == 0


@pytest.mark.parametrize("margin", [(1, 0), (0, 1), (3, 5)])
@pytest.mark.parametrize("layout", BAYER_LAYOUTS)
def test_read_raw_preserves_colors_with_odd_margins(tmp_path, layout, margin):
    mosaic = make_mosaic(np.full((40, 48, 3), (3000, 400, 200)), layout)
    frame = read_raw(write_dng(tmp_path / "a.dng", mosaic, layout, margin=margin))
    assert frame.mosaic[:2, :2].tolist() == [[3000, 400], [400, 200]]


@pytest.mark.parametrize("orientation", ORIENTATION_TRANSFORMS)
@pytest.mark.parametrize("layout", BAYER_LAYOUTS)
def test_read_raw_subtracts_black_per_site(tmp_path, layout, orientation):
    black = [100, 110, 120, 130]
    dark = np.tile(np.reshape(black, (2, 2)), (16, 17))[:31]
    frame = read_raw(write_dng(tmp_path / "a.dng", dark, layout, black, 4095, orientation))
    assert not frame.linear().any()


def test_linear_values_are_independent_of_bit_depth(tmp_path):
    scene = np.random.default_rng(0).random((32, 32))
    frame_12_bit = read_raw(write_dng(tmp_path / "a.dng", (scene * 3839 + 256).round(), black=256))
    counts = (scene * 14335 + 2048).round()
    frame_14_bit = read_raw(write_dng(tmp_path / "b.dng", counts, black=2048, white=16383))
    np.testing.assert_allclose(frame_12_bit.linear(), frame_14_bit.linear(), atol=2e-4)


def test_read_raw_accepts_non_ascii_path_with_uppercase_extension(tmp_path):
    path = write_dng(tmp_path / "Café" / "夜 1.DNG", np.full((32, 32), 7))
    assert (read_raw(path).mosaic == 7).all()


def test_read_raw_reads_monochrome_and_linear_dng(tmp_path):
    ramp = np.arange(32 * 40).reshape(32, 40)
    mono = read_raw(write_dng(tmp_path / "mono.dng", ramp, None))
    assert mono.layout == "mono" and (mono.mosaic == ramp).all()
    assert np.ptp(run_isp(mono), axis=2).max() == 0
    rgb = make_red_patch_image(32, 40, (4, 4, 20, 20))
    linear = read_raw(write_dng(tmp_path / "linear.dng", rgb, None))
    np.testing.assert_array_equal(linear.mosaic, make_mosaic(rgb))


def test_unknown_color_filter_raises(tmp_path):
    with pytest.raises(RawError, match=r"x\.dng.*not Bayer, Quad Bayer or X-Trans"):
        read_raw(write_dng(tmp_path / "x.dng", np.ones((48, 48)), "RGB" * 12))


def test_implausible_white_balance_is_ignored(tmp_path):
    neutral = (50728, "2I", 3, (1, 1000, 1, 1, 1, 1))
    assert (
        read_raw(write_dng(tmp_path / "a.dng", np.ones((32, 32)), tags=[neutral])).white_balance
        is None
    )


@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.5, 0.99995])
def test_truncated_real_file_raises_without_stderr_output(real_file, tmp_path, fraction, capfd):
    data = real_file.read_bytes()
    path = tmp_path / f"cut{real_file.suffix}"
    path.write_bytes(data[: int(len(data) * fraction)])
    with (
        enable_decoder_stderr_filter(),
        pytest.raises(RawError, match=r"cut\..*(truncated|damaged)"),
    ):
        read_raw(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (cv2.imencode(".jpg", np.zeros((64, 64), np.uint8))[1].tobytes(), "JPEG"),
        (b"some text\n" * 500, "not a RAW format"),
    ],
    ids=["missing", "empty", "jpeg", "text"],
)
def test_non_raw_file_raises_with_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.nef").write_bytes(content)
    with pytest.raises(RawError, match=rf"a\.nef.*{message}"):
        read_raw(tmp_path / "a.nef")


@pytest.mark.parametrize("size", [20_000, 60_000, 2**31])
def test_oversized_header_raises(tmp_path, size):
    path = write_dng(tmp_path / "a.dng", np.ones((32, 32)))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in (256, 257, 278):
            tiff.pages[0].tags[tag].overwrite(size)
    with pytest.raises(RawError, match="250 MP"):
        read_raw(path)


@given(st.lists(st.tuples(st.integers(0, 450), st.integers(0, 255)), min_size=1, max_size=6))
def test_damaged_header_raises_only_raw_error(tmp_path, changes):
    path = write_dng(tmp_path / "a.dng", np.full((32, 32), 9))
    data = bytearray(path.read_bytes())
    for position, value in changes:
        data[position] = value
    path.write_bytes(data)
    try:
        assert np.isfinite(read_raw(path).linear()).all()
    except RawError as error:
        assert "a.dng" in str(error)


def test_read_raw_accepts_latin_1_file_name(tmp_path):
    path = write_dng(tmp_path / os.fsdecode(b"caf\xe9.dng"), np.full((32, 32), 7))
    assert (read_raw(path).mosaic == 7).all()


@pytest.mark.parametrize(
    ("name", "message"),
    [("sony_a7c_jpeg_xl.dng", "JPEG XL.*DNG Converter"), ("gopro_hero6.gpr", "VC-5.*gpr_tools")],
)
def test_unsupported_codec_error_names_converter(real_data, name, message):
    with pytest.raises(RawError, match=message):
        read_raw(real_data / "raw" / name)


@pytest.mark.parametrize("model", ["Z 8", "Z5_2"])
def test_nikon_high_efficiency_error_names_codec(tmp_path, model):
    rows = np.zeros((64, 40), np.uint8)
    rows[0, :4] = 0xFF, 0x10, 0xFF, 0x50
    with pytest.raises(RawError, match="High Efficiency.*DNG Converter"):
        read_raw(write_nef(tmp_path / "a.nef", rows, 96, model))


def test_small_nef_is_not_white_balanced_twice(tmp_path):
    pairs = b"".join(
        (y | y << 12 | 0x800 << 24 | 0x800 << 36).to_bytes(6, "little") for y in range(500, 980, 10)
    )
    rows = np.tile(np.frombuffer(pairs, np.uint8), (64, 1))
    path = write_nef(tmp_path / "a.nef", rows, 96, "D4S", [(50728, "2I", 3, (4, 9, 1, 1, 2, 3))])
    frame = read_raw(path)
    for as_shot, actual in ((True, frame.white_balance), (False, frame.daylight_balance)):
        with rawpy.imread(str(path)) as raw:
            raw.postprocess(use_camera_wb=as_shot)
            libraw_gains = np.array(raw.auto_whitebalance[:3])
        np.testing.assert_allclose(actual, libraw_gains / libraw_gains[1], rtol=1e-5)


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("maker", ["Nikon", "Pentax"])
def test_multiple_exposure_is_not_white_balanced_twice(tmp_path, maker, mode):
    if maker == "Nikon":
        note = b"Nikon\0\2\x10\0\0II*\0\x08\0\0\0" + pack_ifd(0xB0, 16, 26)
        note += struct.pack("<4s3I", b"0100", mode, 2, 0)
    else:
        note = b"PENTAX \0II" + pack_ifd(0x205, 16, 28) + bytes(10) + bytes([mode]) + bytes(5)
    tags = [(271, "s", 0, maker.upper()), (272, "s", 0, "X"), (34666, "I", 1, 0)]
    tags += [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    tags += [(50728, "2I", 3, (1, 2, 1, 1, 2, 3))]
    path = tmp_path / "a.nef"
    tifffile.imwrite(path, np.full((64, 96), 900, "u2"), photometric=32803, extratags=tags)
    data = path.read_bytes()
    # tifffile writes no Exif directory, so a placeholder entry is replaced by its pointer.
    placeholder = struct.pack("<HHII", 34666, 4, 1, 0)
    pointer = struct.pack("<HHII", 34665, 4, 1, len(data))
    path.write_bytes(
        data.replace(placeholder, pointer) + pack_ifd(0x927C, len(note), len(data) + 18) + note
    )
    with rawpy.imread(str(path)) as raw:
        raw.postprocess(use_camera_wb=True)
        assert (np.ptp(raw.auto_whitebalance) == 0) == bool(mode)
    assert read_raw(path).white_balance == pytest.approx((1, 1, 1) if mode else (2, 1, 1.5))


def test_phase_one_black_is_subtracted_per_row(tmp_path):
    signal = np.random.default_rng(0).integers(0, 30_000, (48, 64))
    row_offsets = np.arange(48)
    pixels = (signal + 900 - row_offsets[:, None]).astype("<u2").tobytes()
    tables = row_offsets.repeat(2).astype("<i2").tobytes()
    values = {0x108: 64, 0x109: 48, 0x10C: 64, 0x10D: 48, 0x10E: 0, 0x10F: 12, 0x21D: 900}
    values |= {0x222: 32, 0x223: 12 + len(pixels)}
    entries = b"".join(struct.pack("<4I", tag, 4, 4, value) for tag, value in values.items())
    header = b"IIII\0waR" + struct.pack("<I", 12 + len(pixels + tables))
    count = struct.pack("<II", len(values), 0)
    (tmp_path / "a.iiq").write_bytes(header + pixels + tables + count + entries + bytes(4096))
    frame = read_raw(tmp_path / "a.iiq")
    np.testing.assert_allclose(frame.linear() * 65535, signal, atol=1.01)


def test_scanner_white_level_matches_data(real_data):
    assert 0.7 < read_raw(real_data / "raw/nikon_scanner_linear.nef").linear().max() <= 1


def test_white_level_far_below_pixels_raises(tmp_path):
    with pytest.raises(RawError, match="white level of 1023 is wrong"):
        read_raw(write_dng(tmp_path / "a.dng", np.full((32, 32), 300 << 6), white=1023))


def test_headerless_camera_file_is_detected_by_size_only_without_sensor_config(real_data):
    path = real_data / "raw/kodak_c330.raw"
    assert read_raw(path).sensor_size == (912, 1216)
    dump_sensor = {"layout": "RGGB", "black": 0, "white": 255, "packing": "uint8"}
    # The file holds YCbCr and not a mosaic, so `frame_stride` must confirm the size.
    dump_sensor["frame_stride"] = 2464 * 912
    assert read_raw(path, dump_sensor | {"width": 2464, "height": 912}).sensor_size == (912, 2464)
