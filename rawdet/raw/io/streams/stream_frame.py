"""`StreamFrame`, the undecoded frame that every sequential source yields."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rawdet.raw.frame import RawFrame
from rawdet.raw.io.mosaic.dump import RangeReader, build_dump_reader
from rawdet.raw.io.mosaic.reader import read_mosaic_frame
from rawdet.raw.sensor.config import Sensor


class StreamFrame(NamedTuple):
    """A frame whose bytes have been received.

    Attributes:
        path: `SOURCE#N`, where N is the frame's zero-based index in its source.
        decode: returns the frame, or raises a `RawError` that concerns only this frame.
        timestamp: the capture time in seconds, if the source records it.
    """

    path: Path
    decode: Callable[[], RawFrame]
    timestamp: float | None = None


def make_buffer_range_reader(data: np.ndarray) -> RangeReader:
    """Return a `RangeReader` for the flat uint8 array `data`."""
    return lambda start, count: data[start : start + count]


def decode_buffer(source: object, data: np.ndarray, sensor: Sensor) -> RawFrame:
    """Decode the first frame of a dump in memory.

    Args:
        source: the name to use in error messages.
        data: the dump, as a flat uint8 array.
        sensor: its sensor config.
    """
    reader = build_dump_reader(source, len(data), make_buffer_range_reader(data), sensor)
    return read_mosaic_frame(source, reader, 0, sensor)
