"""Tests that a file's content, rather than its name or size, selects its decoder."""

import io
import itertools

import numpy as np
import pytest
import rawpy
import tifffile

from rawdet import RawError, read_raw
from rawdet.detectors.inputs import open_input_frame
from rawdet.raw.io.format_detection import HEADERLESS_CAMERA_FILE_SIZES
from tests.support.helpers import write_dng

SENSOR = {"layout": "RGGB", "black": 0, "white": 4095}
DUMP_SENSOR = SENSOR | {"packing": "uint16", "width": 48, "height": 32}
COUNTS = np.arange(32 * 48, dtype=np.uint16).reshape(32, 48)


def assert_frames_equal(frame, expected):
    np.testing.assert_array_equal(frame.mosaic, expected.mosaic)
    assert vars(frame) | {"mosaic": None} == vars(expected) | {"mosaic": None}


def is_libraw_camera_size(size):
    with rawpy.RawPy() as raw:
        try:
            raw.open_buffer(io.BytesIO(bytes(size)))
        except rawpy.LibRawError:
            return False
    return True


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("a.raw", 1920 * 1080 * 2),
        ("a.bay", 1600 * 1200),
        ("a.out", 640 * 480),
        ("a", 640 * 480 * 3 // 2),
    ],
)
def test_dump_with_libraw_camera_size_requires_sensor_config(tmp_path, name, size):
    assert is_libraw_camera_size(size)
    for prefix in (b"", b"IIII", b"MMOR", b"\xff\xd8\xff"):
        (tmp_path / name).write_bytes(prefix.ljust(size, b"\x07"))
        with pytest.raises(RawError, match="requires a sensor config|is a JPEG"):
            read_raw(tmp_path / name)


def test_headerless_camera_sizes_match_libraw_but_no_sensor_mode():
    assert all(map(is_libraw_camera_size, HEADERLESS_CAMERA_FILE_SIZES))
    aspect_ratios = ((1, 1), (5, 4), (4, 3), (3, 2), (16, 10), (16, 9), (2, 1))
    modes = itertools.product(range(320, 8200, 16), aspect_ratios, (8, 10, 12, 14, 16, 24))
    assert not HEADERLESS_CAMERA_FILE_SIZES & {
        width * (width * aspect_y // aspect_x) * bits // 8
        for width, (aspect_x, aspect_y), bits in modes
    }


@pytest.mark.parametrize("sensor", [None, SENSOR, DUMP_SENSOR])
def test_camera_file_bytes_decode_like_path(real_file, sensor):
    with open_input_frame(real_file.read_bytes(), sensor) as frame:
        assert_frames_equal(frame, read_raw(real_file))


@pytest.mark.parametrize("name", ["a.tif", "a.raw", "a.bin"])
def test_dng_is_detected_with_any_extension(tmp_path, name):
    path = write_dng(tmp_path / name, COUNTS, "BGGR", black=256)
    (tmp_path / "sensor.yaml").write_text(str(SENSOR))
    with open_input_frame(path.read_bytes(), SENSOR) as from_bytes:
        for frame in (read_raw(path), from_bytes):
            assert (frame.layout, frame.black) == ("BGGR", (256,) * 4)


@pytest.mark.parametrize(("make", "photometric"), [("NIKON", 1), ("Basler", 32803)])
def test_tiff_with_make_tag_uses_sensor_config(tmp_path, make, photometric):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, COUNTS, photometric=photometric, extratags=[(271, "s", 0, make)])
    with open_input_frame(path.read_bytes(), SENSOR) as from_bytes:
        for frame in (read_raw(path, SENSOR), from_bytes):
            assert frame.white == 4095 and (frame.mosaic == COUNTS).all()


@pytest.mark.parametrize("options", [{"imagej": True}, {"photometric": "minisblack"}])
def test_tiff_stack_with_single_ifd_reports_frame_count(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([COUNTS] * 5), truncate=True, **options)
    with pytest.raises(RawError, match="contains 5 frames"):
        read_raw(tmp_path / "a.tif", SENSOR)
    tifffile.imwrite(tmp_path / "a.tif", COUNTS, **options)
    assert (read_raw(tmp_path / "a.tif", SENSOR).mosaic == COUNTS).all()
