"""Reader for 8-bit BMP mosaic files, which the viewers of industrial cameras write."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from rawdet.raw.frame import validate_frame_size
from rawdet.raw.io.mosaic.dump import open_dump
from rawdet.raw.io.mosaic.frame_reader import FrameReader, StoredFrame
from rawdet.raw.sensor.config import Sensor
from rawdet.utils.errors import RawError

# "BM", the file size, reserved bytes, the data offset, and the size of a known info header.
BMP_HEADER = re.compile(rb"BM.{10}\0\0[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", re.DOTALL)


def open_bmp(path: Path, sensor: Sensor) -> FrameReader:
    """Return a reader for the BMP file at `path`, which `sensor` describes."""
    if sensor.offset and sensor.orientation != 1:
        return open_dump(path, sensor)  # the config describes the bottom-up rows as stored
    if sensor.offset:
        raise RawError(
            f"{path}: is a BMP, whose header specifies the position and order of its rows; remove "
            "`offset` from the sensor config, and give `layout` for the displayed top-left cell"
        )
    return FrameReader(1, lambda _index: _read_bmp(path))


def _read_bmp(path: Path) -> StoredFrame:
    with BmpImageFile(path) as image:
        validate_frame_size(path, image.height, image.width)
        if image.mode not in ("L", "RGB"):
            raise RawError(f"{path}: is a BMP of mode {image.mode}; save it as 8-bit grayscale")
        return np.asarray(image), 1
