"""Tests that a known file format is decoded or rejected by name, and never read as a dump."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile

import cv2
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save

from rawdet import RawError, read_frames, read_raw
from tests.support.helpers import run_cli_expecting_error

COUNTS = np.random.default_rng(0).integers(0, 256, (32, 48), np.uint8)
SENSOR = {"format": "SRGGB8", "black": 0, "width": 48, "height": 32}


def encode_image(format_name, pixels=COUNTS):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), format_name)
    return buffer.getvalue()


def encode_npz():
    np.savez(buffer := io.BytesIO(), COUNTS)
    return buffer.getvalue()


HEADERS = {
    "FITS": b"SIMPLE  =" + b"T".rjust(21),
    "SER": b"LUCAM-RECORDER",
    "MCAP": b"\x89MCAP0\r\n",
    "ROS bag": b"#ROSBAG V2.0\n",
    "SQLite": b"SQLite format 3\0",
    "HDF5": b"\x89HDF\r\n\x1a\n",
    "OpenEXR": b"\x76\x2f\x31\x01\x02\0\0\0",
    "AVI": b"RIFF\0\x10\0\0AVI LIST",
    "MP4": b"\0\0\0\x1cftypisom",
    "ZIP": encode_npz(),
    "gzip": gzip.compress(b"counts"),
    "bzip2": bz2.compress(b"counts"),
    "xz": lzma.compress(b"counts"),
    "tar": tarfile.TarInfo("a.raw").tobuf(),
    "Python pickle": pickle.dumps(COUNTS, 5),
    "safetensors": save({"counts": COUNTS}),
    "PPM": encode_image("PPM", np.dstack([COUNTS] * 3)),
    **{name: encode_image(name) for name in ("JPEG", "GIF", "WebP")},
}


@pytest.mark.parametrize("name", HEADERS)
def test_container_is_rejected_by_name(tmp_path, name):
    data = HEADERS[name].ljust(COUNTS.size, b"\0")[: COUNTS.size]  # exactly one frame
    (path := tmp_path / "a.raw").write_bytes(data)
    for source, sensor in ((path, SENSOR), (path, None), (data, SENSOR)):
        with pytest.raises(RawError, match=f"is an? {name}"):
            read_raw(source, sensor)
    with pytest.raises(RawError, match=f"is an? {name}"):
        next(read_frames(path, SENSOR))


def test_inspect_does_not_guess_format_of_container(tmp_path):
    (path := tmp_path / "a.raw").write_bytes(HEADERS["MCAP"] + COUNTS.tobytes())
    assert "MCAP" in run_cli_expecting_error("inspect", path, "--guess", "--output", tmp_path / "d")


def test_offset_skips_header_of_ser_but_not_of_fits():
    frame = read_raw(HEADERS["SER"].ljust(178) + COUNTS.tobytes(), SENSOR | {"offset": 178})
    np.testing.assert_array_equal(frame.mosaic, COUNTS)
    with pytest.raises(RawError, match="FITS"):
        read_raw(HEADERS["FITS"].ljust(2880) + COUNTS.tobytes(), SENSOR | {"offset": 2880})


@pytest.mark.parametrize(
    "prefix", [b"BM", b"PK", b"\x1f\x8b\x08", b"\xff\xd8\xff\xe0", b"P6", b"BZh"]
)
def test_dump_may_start_with_short_magic_number(prefix):
    data = prefix + COUNTS.tobytes()[len(prefix) :]
    assert read_raw(data, SENSOR).mosaic.astype(np.uint8).tobytes() == data


def test_bmp_is_decoded_upright(tmp_path):
    cv2.imwrite(path := tmp_path / "a.bmp", COUNTS)
    for source in (path, path.read_bytes()):
        np.testing.assert_array_equal(read_raw(source, SENSOR).mosaic, COUNTS)
    with pytest.raises(RawError, match="BMP.*`offset`"):
        read_raw(path, SENSOR | {"offset": 1078})
    flipped_sensor = SENSOR | {"format": "SGBRG8", "offset": 1078, "orientation": 4}
    np.testing.assert_array_equal(read_raw(path, flipped_sensor).mosaic, COUNTS)


@pytest.mark.parametrize(
    ("data", "expected"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"), (encode_npz(), "ZIP")],
    ids=["lfs", "zip"],
)
def test_container_with_camera_extension_is_named(tmp_path, data, expected):
    (tmp_path / "a.dng").write_bytes(data)
    with pytest.raises(RawError, match=expected):
        read_raw(tmp_path / "a.dng")


@pytest.mark.parametrize(("mode", "expected"), [("RGBA", "alpha"), ("CMYK", "color space")])
def test_four_channel_image_is_not_read_as_bayer_planes(mode, expected):
    Image.fromarray(COUNTS).convert(mode).save(buffer := io.BytesIO(), "TIFF")
    with pytest.raises(RawError, match=expected):
        read_raw(buffer.getvalue(), {"layout": "RGGB", "black": 0, "white": 255})


def test_planes_key_confirms_a_clipped_fourth_plane():
    planes = np.dstack([COUNTS] * 3 + [np.full_like(COUNTS, 255)])
    frame = read_raw(planes, {"layout": "RGGB", "planes": "RGGB", "black": 0, "white": 255})
    np.testing.assert_array_equal(frame.mosaic[::2, ::2], COUNTS)
