"""Signatures of file formats that have no reader, and must not be decoded as headerless dumps."""

from __future__ import annotations

import re
from pathlib import Path

from rawdet.raw.sensor.config import Sensor
from rawdet.utils.errors import RawError

HEADER_BYTE_COUNT = 1024

# Clipped 8-bit pixels can equal the first three bytes, so the first segment must match too.
JPEG_HEADER = re.compile(
    rb"\xff\xd8\xff(?:[\xe0-\xef\xfe]..(?:JFIF\0|Exif\0|AVI1|Adobe|ICC_PROF|Lavc|http:|Photoshop)"
    rb"|\xdb\0[\x43\x83\x84\xc5][\0\x01\x10]|\xc0\0[\x0b\x11]\x08|\xc4(?:\0\x1f|\x01\xa2)\0)",
    re.DOTALL,
)

_CONVERT_HINT = "save its sensor counts as TIFF or `.npy`"
_EXTRACT_HINT = "extract it first"
_MESSAGE_HINT = "use `rawdet detect BAG`, or pass each image message's data to `rawdet.read_raw`"
_PROCESSED_HINT = "use the camera's RAW file"

# (signature, name, hint). A short magic number is extended with the fields that follow it, so that
# pixel values do not match by chance.
_CONTAINERS = (
    (rb"SIMPLE  = +[TF]", "a FITS file", f"{_CONVERT_HINT}, for example with Siril or Astropy"),
    (rb"LUCAM-RECORDER", "a SER video", f"{_CONVERT_HINT}, for example with Siril"),
    (rb"XISF0100", "an XISF file", _CONVERT_HINT),
    (rb"\x89MCAP.\r\n", "an MCAP file", _MESSAGE_HINT),
    (rb"#ROSBAG V\d", "a ROS bag", _MESSAGE_HINT),
    (rb"SQLite format 3\0", "an SQLite database, such as a ROS 2 bag", _MESSAGE_HINT),
    (rb"MATLAB \d\.\d MAT-file", "a MATLAB file", _CONVERT_HINT),
    (rb"(?:.{512})?\x89HDF\r\n\x1a\n", "an HDF5 file", _CONVERT_HINT),
    (rb".{128}DICM\x02\0", "a DICOM file", _CONVERT_HINT),
    (rb"v/1\x01\x02[\0-\x1f]\0\0", "an OpenEXR file", _CONVERT_HINT),
    (rb"#\?(?:RADIANCE|RGBE)", "a Radiance HDR file", _CONVERT_HINT),
    (rb"SDPX.{4}V\d\.\d|XPDS.{4}V\d\.\d", "a DPX file", _CONVERT_HINT),
    (rb"P[1-46Ff](?:\s|#[^\r\n]*[\r\n])+\d+\s+\d+\s", "a PPM, PFM or ASCII PGM", _CONVERT_HINT),
    (rb"P7\nWIDTH ", "a PAM file", _CONVERT_HINT),
    (rb"\x80[\x04\x05]\x95.{4}\0{4}[\x8c}\]]", "a Python pickle", _CONVERT_HINT),
    (rb'.{4}\0{4}\{"[ -~]{8}', "a safetensors file", _CONVERT_HINT),
    (rb"MLVI.\0\0\0v2", "a Magic Lantern MLV video", "export its frames as DNG"),
    (rb"RIFF.{4}AVI ", "an AVI video", _CONVERT_HINT),
    (rb"YUV4MPEG2 ", "a Y4M video", _CONVERT_HINT),
    (rb"\x1aE\xdf\xa3.{1,60}(?:matroska|webm)", "a Matroska or WebM video", _CONVERT_HINT),
    (rb"\x06\x0e\+4\x02\x05\x01\x01", "an MXF video", _CONVERT_HINT),
    (rb"\0\0\0.ftyp(?:hei[cx]|mif1|avi[fs])", "a HEIF or AVIF image", _PROCESSED_HINT),
    (rb"\0\0\0.ftyp|\0\0\0\x08wide", "an MP4 or QuickTime video", _CONVERT_HINT),
    (JPEG_HEADER.pattern, "a JPEG", _PROCESSED_HINT),
    (rb"\0\0\0\x0cjP  \r\n|\xffO\xffQ\0[)/2]\0", "a JPEG 2000 image", _CONVERT_HINT),
    (rb"\0\0\0\x0cJXL \r\n", "a JPEG XL image", _CONVERT_HINT),
    (rb"RIFF.{4}WEBP", "a WebP image", _PROCESSED_HINT),
    (rb"GIF8[79]a", "a GIF image", _PROCESSED_HINT),
    (rb"8BPS\0[\x01\x02]\0{6}", "a Photoshop file", _CONVERT_HINT),
    (rb"%PDF-\d\.\d", "a PDF document", _PROCESSED_HINT),
    (rb"PK\x03\x04[\0-\x3f][\0\x03]..[\0-\x63]\0", "a ZIP or `.npz` archive", _EXTRACT_HINT),
    (rb"\x1f\x8b\x08[\0-\x1f].{4}[\0\x02\x04][\0-\x13\xff]", "a gzip file", _EXTRACT_HINT),
    (rb"BZh[1-9]1AY&SY", "a bzip2 file", _EXTRACT_HINT),
    (rb"\xfd7zXZ\0", "an xz file", _EXTRACT_HINT),
    (rb"\(\xb5/\xfd", "a Zstandard file", _EXTRACT_HINT),
    (rb'\x04"M\x18[\x40-\x7f][\x40\x50\x60\x70]', "an LZ4 file", _EXTRACT_HINT),
    (rb"7z\xbc\xaf'\x1c", "a 7z archive", _EXTRACT_HINT),
    (rb"Rar!\x1a\x07", "a RAR archive", _EXTRACT_HINT),
    (rb".{257}ustar(?:\x0000|  \0)", "a tar archive", _EXTRACT_HINT),
    (rb"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull`"),
)
# These can store plain rows at fixed intervals, which `offset` and `frame_stride` can describe.
_UNCOMPRESSED_CONTAINER_NAMES = ("a SER video", "an AVI video", "a Y4M video", "an HDF5 file")


def reject_unsupported_container(path: Path, first_bytes: bytes, sensor: Sensor | None) -> None:
    """Raise a `RawError` that names the file's format, if it is known and has no reader.

    Args:
        path: the file.
        first_bytes: its first `HEADER_BYTE_COUNT` bytes.
        sensor: its sensor config, if it has one.
    """
    for signature, name, hint in _CONTAINERS:
        is_header_skipped = sensor and sensor.offset and name in _UNCOMPRESSED_CONTAINER_NAMES
        if re.match(signature, first_bytes, re.DOTALL) and not is_header_skipped:
            reason = "is not a frame" if hint == _MESSAGE_HINT else "rawdet does not read"
            raise RawError(f"{path}: is {name}, which {reason}; {hint}")
