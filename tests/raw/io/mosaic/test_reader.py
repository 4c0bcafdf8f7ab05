"""Tests for reading mosaic files with a sensor config."""

import json

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rawdet import RawError, Sensor, read_frames, read_raw
from rawdet.raw.io.decoder_isolation import enable_decoder_stderr_filter
from rawdet.raw.io.mosaic.reader import build_frame_from_array
from tests.support.helpers import ORIENTATION_TRANSFORMS, make_mosaic, make_red_patch_image

RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)
PLANES = np.stack([RAMP[row::2, column::2] for row in (0, 1) for column in (0, 1)])
SENSOR_12_BIT = {"layout": "RGGB", "black": 0, "white": 4095}
WRITERS = {
    "a.png": lambda path: cv2.imwrite(path, RAMP),
    "lzw.tif": lambda path: cv2.imwrite(path, RAMP),
    "plain.TIFF": lambda path: tifffile.imwrite(path, RAMP, byteorder=">"),
    "a.pgm": lambda path: cv2.imwrite(path, RAMP),
    "lzw_pages.tif": lambda path: cv2.imwritemulti(path, list(PLANES)),
    "a.npy": lambda path: np.save(path, RAMP),
    "float.npy": lambda path: np.save(path, RAMP.astype(np.float64)),
    "first.npy": lambda path: np.save(path, PLANES),
    "last.npy": lambda path: np.save(path, PLANES.transpose(1, 2, 0)),
}


def pack_pixels(values, packing, byte_order="little"):
    values = [int(value) for value in values.ravel()]
    if packing.startswith("uint"):
        return b"".join(value.to_bytes(int(packing[4:]) // 8, byte_order) for value in values)
    low_bit_count = int(packing[4:]) - 8
    data = bytearray()
    group_size = 8 // low_bit_count
    for start in range(0, len(values), group_size):
        group = values[start : start + group_size]
        data += bytes(value >> low_bit_count for value in group)
        data.append(
            sum((value % 2**low_bit_count) << (low_bit_count * i) for i, value in enumerate(group))
        )
    return bytes(data)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("name", WRITERS)
def test_mosaic_file_requires_sensor_config_and_preserves_counts(tmp_path, name):
    WRITERS[name](str(tmp_path / name))
    with pytest.raises(RawError, match="requires a sensor config"):
        read_raw(tmp_path / name)
    frame = read_raw(tmp_path / name, SENSOR_12_BIT)
    np.testing.assert_allclose(frame.linear(), RAMP / 4095, rtol=1e-6)


def test_planes_are_read_in_rgbg_order(tmp_path):
    np.save(tmp_path / "a.npy", PLANES[[0, 1, 3, 2]])
    assert (read_raw(tmp_path / "a.npy", {**SENSOR_12_BIT, "planes": "RGBG"}).mosaic == RAMP).all()


@pytest.mark.parametrize("byte_order", ["little", "big"])
@pytest.mark.parametrize("packing", ["uint8", "uint16", "uint24", "mipi10", "mipi12"])
def test_dump_round_trips_with_offset_and_stride(tmp_path, packing, byte_order):
    white = 2 ** int(packing[4:]) - 1
    values = np.random.default_rng(0).integers(0, white + 1, (8, 12))
    values[0, :3] = 0, 1, white
    rows = [pack_pixels(row, packing, byte_order) + b"pad" for row in values]
    (tmp_path / "a.raw").write_bytes(b"head" + b"".join(rows))
    sensor = Sensor("RGGB", 0, white, 12, 8, packing, byte_order, offset=4, stride=len(rows[0]))
    np.testing.assert_array_equal(read_raw(tmp_path / "a.raw", sensor).mosaic, values)


@pytest.mark.parametrize("config_path", ["sensor.yaml", "raw/sensor.yaml", "raw/day/a.sensor.yaml"])
def test_sensor_config_is_found_on_search_path(tmp_path, config_path):
    rgb = make_red_patch_image(16, 24, (0, 0, 24, 16)) // 4
    (tmp_path / "raw/day").mkdir(parents=True)
    (tmp_path / "raw/day/a.bin").write_bytes(pack_pixels(make_mosaic(rgb, "GRBG"), "mipi10"))
    text = "layout: GRBG\nblack: 0\nwhite: 1023\nwidth: 24\nheight: 16\npacking: mipi10\n"
    (tmp_path / config_path).write_text(text)
    assert read_raw(tmp_path / "raw/day/a.bin").mosaic[:2, :2].tolist() == [[750, 100], [100, 50]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("sensor.yaml", "\ufeff\r\nLayout :  rggb \r\n\r\nblack:\t0.0\r\nwhite: '4095'  \r\n"),
        ("sensor.json", "\ufeff" + json.dumps(SENSOR_12_BIT, indent="\t").replace("\n", "\r\n")),
    ],
)
def test_sensor_config_tolerates_bom_case_and_whitespace(tmp_path, name, text):
    np.save(tmp_path / "a.npy", RAMP)
    (tmp_path / name).write_bytes(text.encode())
    np.testing.assert_allclose(read_raw(tmp_path / "a.npy").linear(), RAMP / 4095, rtol=1e-6)


@pytest.mark.parametrize(
    ("pixels", "overrides", "message"),
    [
        (RAMP << 4, {}, "values reach 65520"),
        (RAMP / 4095, {}, "in the range 0–1"),
        ((RAMP >> 4).astype(np.uint8), {}, "8-bit data"),
        (RAMP * np.nan, {}, "NaN"),
        (np.dstack([RAMP] * 3), {}, "one plane, or four"),
        (RAMP, {"width": 32, "height": 128}, "64×64.*32×128"),
        (RAMP, {"black": 4095}, "not below white"),
        (RAMP, {"layout": "RGBG"}, "`layout` must be"),
        (RAMP, {"blak": 3}, "unknown sensor key 'blak'"),
    ],
)
def test_mismatched_sensor_config_raises(tmp_path, pixels, overrides, message):
    np.save(tmp_path / "a.npy", pixels)
    with pytest.raises(RawError, match=message):
        read_raw(tmp_path / "a.npy", SENSOR_12_BIT | overrides)


def test_wrong_dump_size_error_reports_sizes(tmp_path):
    (tmp_path / "a.raw").write_bytes(bytes(100))
    with pytest.raises(RawError, match="100 bytes.*128"):
        read_raw(tmp_path / "a.raw", Sensor("RGGB", 0, 4095, 8, 8, "uint16"))
    with pytest.raises(RawError, match="250 MP"):
        read_raw(tmp_path / "a.raw", Sensor("RGGB", 0, 4095, 20000, 20000, "uint16"))


@pytest.mark.parametrize("name", ["a.png", "lzw.tif", "plain.TIFF", "a.npy"])
@given(st.integers(0, 200), st.integers(0, 255), st.sampled_from([1, 1, 0.5]))
def test_damaged_file_raises_only_raw_error(tmp_path, capfd, name, position, value, fraction):
    WRITERS[name](str(tmp_path / name))
    data = bytearray((tmp_path / name).read_bytes())
    data[position] = value
    (tmp_path / name).write_bytes(data[: int(len(data) * fraction)])
    try:
        with enable_decoder_stderr_filter():
            read_raw(tmp_path / name, SENSOR_12_BIT)
        assert fraction == 1
    except RawError as error:
        assert name in str(error)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("key", Sensor.__dataclass_fields__)
@given(JSON_VALUES)
def test_arbitrary_sensor_value_raises_only_raw_error(tmp_path, key, value):
    (tmp_path / "a.raw").write_bytes(RAMP.tobytes())
    sensor = {**SENSOR_12_BIT, "width": 64, "height": 64, "packing": "uint16", key: value}
    try:
        assert np.isfinite(read_raw(tmp_path / "a.raw", sensor).color()).all()
    except RawError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize("orientation", ORIENTATION_TRANSFORMS)
@pytest.mark.parametrize(
    ("name", "options"), [("a.tif", {}), ("a.tif", {"compression": "tiff_lzw"}), ("a.png", {})]
)
def test_exif_orientation_is_applied_to_stored_layout(tmp_path, name, options, orientation):
    stored = make_red_patch_image(24, 40, (2, 4, 14, 10))
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(make_mosaic(stored, "GBRG")).save(tmp_path / name, exif=exif, **options)
    for sensor_orientation in (1, orientation):
        frame = read_raw(
            tmp_path / name, Sensor("GBRG", 0, 4095, 40, 24, orientation=sensor_orientation)
        )
        left, top, right, bottom = frame.window
        upright = ORIENTATION_TRANSFORMS[orientation](stored)[top:bottom, left:right]
        np.testing.assert_array_equal(frame.mosaic, make_mosaic(upright))


def test_conflicting_orientations_raise(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RAMP, extratags=[(274, "H", 1, 6)])
    with pytest.raises(RawError, match="orientation 6.*is 3"):
        read_raw(tmp_path / "a.tif", SENSOR_12_BIT | {"orientation": 3})


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_white_is_zero_tiff_is_inverted(tmp_path, dtype, compression):
    stored = (RAMP // 17).astype(dtype)
    white = np.iinfo(dtype).max
    Image.fromarray(stored).save(tmp_path / "a.tif", compression=compression)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages[0].tags[262].overwrite(0)
    frame = read_raw(tmp_path / "a.tif", Sensor("RGGB", 0, white))
    np.testing.assert_array_equal(frame.mosaic, white - stored)


def test_packed_12_bit_tiff_preserves_counts(tmp_path):
    bits = np.unpackbits(RAMP.astype(">u2").view(np.uint8)).reshape(64, 64, 16)[..., 4:]
    tifffile.imwrite(tmp_path / "a.tif", np.packbits(bits.reshape(64, -1), 1), metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages[0].tags[256].overwrite(64)
        tiff.pages[0].tags[258].overwrite(12)
    np.testing.assert_array_equal(read_raw(tmp_path / "a.tif", SENSOR_12_BIT).mosaic, RAMP)


def test_tiff_thumbnail_is_skipped_with_warning(tmp_path, caplog):
    cv2.imwritemulti(str(tmp_path / "a.tif"), [RAMP[::8, ::8].astype(np.uint8), RAMP])
    np.testing.assert_array_equal(read_raw(tmp_path / "a.tif", SENSOR_12_BIT).mosaic, RAMP)
    assert "thumbnails" in caplog.text


def test_small_tiff_page_of_same_format_is_frame(tmp_path):
    cv2.imwritemulti(str(tmp_path / "a.tif"), [RAMP, RAMP[::2, ::2]])
    frames = read_frames(tmp_path / "a.tif", SENSOR_12_BIT)
    assert [frame.sensor_size for frame in frames] == [(64, 64), (32, 32)]


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.pgm", "a.npy", "a.raw"])
def test_multi_frame_file_reports_frame_count(tmp_path, name):
    path = tmp_path / name
    frames = [(RAMP >> shift).astype(np.uint8) for shift in range(4, 9)]
    if name == "a.npy":
        np.save(path, frames)
    elif name in ("a.pgm", "a.raw"):
        header = b"P5 64 64 255\n" if name == "a.pgm" else b""
        path.write_bytes(b"".join(header + frame.tobytes() for frame in frames))
    else:
        first, *other_images = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=other_images)
    with pytest.raises(RawError, match=r"\b5 frames") as error_info:
        read_raw(path, Sensor("RGGB", 0, 255, 64, 64, "uint8"))
    assert "truncated" not in str(error_info.value)


def test_pgm_is_detected_with_any_extension(tmp_path):
    header = b"P5\n# gain 2\n64 64\n4095\n"
    (tmp_path / "a.raw").write_bytes(header + RAMP.astype(">u2").tobytes())
    sensor = Sensor("RGGB", 0, 65535, 64, 64, "uint16", offset=len(header))
    np.testing.assert_array_equal(read_raw(tmp_path / "a.raw", sensor).mosaic, RAMP)


@pytest.mark.parametrize("packing", ["uint16", "mipi12"])
def test_dump_last_row_needs_no_padding(tmp_path, packing):
    rows = [pack_pixels(row, packing) for row in RAMP]
    (tmp_path / "a.raw").write_bytes(b"12345".join(rows))
    sensor = Sensor("RGGB", 0, 4095, 64, 64, packing, stride=len(rows[0]) + 5)
    np.testing.assert_array_equal(read_raw(tmp_path / "a.raw", sensor).mosaic, RAMP)
    (tmp_path / "a.raw").write_bytes(b"12345".join(rows)[:-1])
    with pytest.raises(RawError, match="truncated"):
        read_raw(tmp_path / "a.raw", sensor)


@pytest.mark.slow
def test_real_frames_are_distinguished_from_planes(real_data):
    files = [*real_data.glob("scenes/*/*.png"), *real_data.glob("scenes/*/*.tiff")]
    files += [*real_data.glob("scenes/*.dng"), real_data / "raw/nikon_d2h_compressed.nef"]
    sensor = Sensor("RGGB", 0, 65535)
    for mosaic in (read_raw(file).mosaic.astype(np.uint16) for file in files):
        planes = np.stack([mosaic[row::2, column::2] for row in (0, 1) for column in (0, 1)])
        np.testing.assert_array_equal(build_frame_from_array(planes, sensor).mosaic, mosaic)
        with pytest.raises(RawError, match="4 frames.*`planes`"):
            build_frame_from_array(np.stack([mosaic] * 4), sensor)


@pytest.mark.parametrize(
    "batch",
    [
        np.stack([make_mosaic(make_red_patch_image(32, 48, (4, 4, 20, 20)))] * 4),
        np.stack([np.rot90(RAMP, rotation_count) for rotation_count in range(4)]),
        np.random.default_rng(0).poisson(RAMP**2 % 997, (4, 64, 64)),
        PLANES[:, None],
    ],
    ids=["still", "gray scenes", "gray burst", "batch axis"],
)
def test_four_frames_are_merged_only_with_planes_field(batch):
    with pytest.raises(RawError, match="4 frames"):
        build_frame_from_array(batch, Sensor(**SENSOR_12_BIT))
    merged = build_frame_from_array(batch, Sensor(**SENSOR_12_BIT, planes="RGGB")).mosaic
    np.testing.assert_array_equal(merged[1::2, 1::2], batch[3].squeeze())
