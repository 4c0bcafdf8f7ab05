"""Full-resolution crops of detected objects, and the directory names of their classes."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Sequence

import cv2
import numpy as np

from rawdet.detectors.base import RegionRenderer
from rawdet.raw.frame import Box, RawFrame, map_box

_REGION_ALIGNMENT = 16
_TILE_SIZE = 1024
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 95)
_MAX_DIRECTORY_NAME_BYTES = 100
_RESERVED_CHARACTER_PATTERN = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff<>:"/\\|?*]')
# No name, one that a shell command takes for an option, or a device of Windows.
_RESERVED_NAME_PATTERN = re.compile(r"|-.*|(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", re.IGNORECASE)


def make_class_directory_names(class_names: Sequence[str]) -> dict[str, str]:
    """Return a distinct name for each class that is valid on Linux, macOS and Windows."""
    directory_names = {}
    used_names = set()
    for class_name in dict.fromkeys(class_names):
        text = _RESERVED_CHARACTER_PATTERN.sub("_", unicodedata.normalize("NFC", class_name))
        text = text.encode()[:_MAX_DIRECTORY_NAME_BYTES].decode(errors="ignore").strip(". ")
        if _RESERVED_NAME_PATTERN.fullmatch(text):
            text = f"_{text}"
        candidates = itertools.chain([text], (f"{text}_{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if name.casefold() not in used_names)
        used_names.add(name.casefold())
        directory_names[class_name] = name
    return directory_names


def render_crop(render_region: RegionRenderer, frame: RawFrame, box: Box) -> np.ndarray:
    """Render the pixels of `frame` that a box touches, in tiles of bounded size.

    Args:
        render_region: renders regions of `frame.mosaic`.
        frame: a full-resolution frame.
        box: in sensor coordinates.

    Returns:
        (H, W, 3) uint8 RGB, of at least one pixel.
    """
    height, width = frame.mosaic.shape
    corners = np.reshape(map_box(box, frame.window, frame.mosaic_box), (2, 2)).round(3)
    start = np.floor(corners.min(0)).clip(0, (width - 1, height - 1)).astype(int)
    stop = np.ceil(corners.max(0)).clip(start + 1, (width, height)).astype(int)
    column_slices, row_slices = map(_split_into_tiles, start, stop, (width, height))
    image = np.vstack(
        [
            np.hstack([render_region(rows, columns) for columns in column_slices])
            for rows in row_slices
        ]
    )
    left, top = start % _REGION_ALIGNMENT
    crop_width, crop_height = stop - start
    return image[top : top + crop_height, left : left + crop_width]


def _split_into_tiles(start: int, stop: int, length: int) -> list[slice]:
    """Return aligned slices that cover `start` to `stop`, on an axis of `length` pixels."""
    start -= start % _REGION_ALIGNMENT
    stop = min(stop + -stop % _REGION_ALIGNMENT, length)
    return [
        slice(offset, int(min(offset + _TILE_SIZE, stop)))
        for offset in range(start, stop, _TILE_SIZE)
    ]


def encode_crop(image: np.ndarray) -> bytes:
    """Return the JPEG file content of the (H, W, 3) uint8 RGB `image`."""
    return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), _JPEG_OPTIONS)[1].tobytes()
