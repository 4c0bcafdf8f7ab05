"""Readers for PNG and PGM mosaic files."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from rawdet.raw.frame import validate_frame_size
from rawdet.raw.io.decoder_isolation import filter_decoder_stderr
from rawdet.raw.io.mosaic.frame_reader import StoredFrame
from rawdet.utils.errors import RawError

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PGM_HEADER = re.compile(rb"P5" + rb"(?:\s|#[^\r\n]*[\r\n])+(\d+)" * 3 + rb"\s")

_ORIENTATION_TAG = 274
_GRAYSCALE_COLOR_TYPE = 0
_RGB_COLOR_TYPE = 2


def _make_multi_frame_error(path: Path, frame_count: int) -> RawError:
    return RawError(
        f"{path}: contains {frame_count} frames, expected one; save each frame as a separate file"
    )


def read_png(path: Path) -> StoredFrame:
    """Return the (H, W) or (H, W, 3) RGB counts of a PNG, and its EXIF orientation."""
    data = path.read_bytes()
    signature, width, height, bits, color_type = struct.unpack_from(">8s8xIIBB", data)
    if signature != PNG_SIGNATURE:
        raise ValueError("no PNG signature")
    if color_type not in (_GRAYSCALE_COLOR_TYPE, _RGB_COLOR_TYPE):
        raise RawError(f"{path}: is a PNG with a palette or alpha, expected grayscale or RGB")
    if bits < 8:
        raise RawError(f"{path}: is a {bits}-bit PNG; save the counts with 8 or 16 bits")
    validate_frame_size(path, height, width)
    exif = Image.Exif()
    for chunk_type, body in _iterate_chunks(data):
        if chunk_type == b"acTL" and (frame_count := int.from_bytes(body[:4], "big")) > 1:
            raise _make_multi_frame_error(path, frame_count)
        if chunk_type == b"eXIf":
            exif.load(bytes(body))
    with filter_decoder_stderr():
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("truncated or corrupt pixel data")
    if color_type == _RGB_COLOR_TYPE:
        pixels = pixels[..., 2::-1]  # OpenCV returns BGR, with alpha if the file has a tRNS chunk
    return pixels, exif.get(_ORIENTATION_TAG, 1)


def _iterate_chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and the body of each chunk."""
    offset = len(PNG_SIGNATURE)
    while offset + 8 <= len(png):
        size, chunk_type = struct.unpack_from(">I4s", png, offset)
        yield chunk_type, memoryview(png)[offset + 8 : offset + 8 + size]
        offset += size + 12


def read_pgm(path: Path) -> StoredFrame:
    """Return the (H, W) counts of a binary PGM, and orientation 1, as PGM stores none."""
    data = path.read_bytes()
    header = PGM_HEADER.match(data)
    if not header:
        raise RawError(f"{path}: is not a binary (P5) PGM; save it as one, or as a 16-bit PNG")
    width, height, max_value = map(int, header.groups())
    validate_frame_size(path, height, width)
    pixels = np.frombuffer(data, ">u2" if max_value > 0xFF else "u1", height * width, header.end())
    frame_count = len(data) // (header.end() + pixels.nbytes)
    if frame_count > 1:
        raise _make_multi_frame_error(path, frame_count)
    return pixels.reshape(height, width), 1
