"""Reader for headerless sensor dumps of one or more frames."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rawdet.raw.cfa import RGB_LAYOUT
from rawdet.raw.frame import validate_frame_size
from rawdet.raw.io.mosaic.frame_reader import FrameReader, StoredFrame, format_frame_count_message
from rawdet.raw.sensor.config import Sensor
from rawdet.raw.sensor.packing import PACKINGS, unpack_rows
from rawdet.utils.errors import RawError

RangeReader = Callable[[int, int], np.ndarray]
"""A function of (start, count) that returns those elements of a flat array."""

_WRONG_CONFIG_HINT = "the sensor's `width`, `height`, `packing`, `stride` or `offset` is wrong"


def make_file_range_reader(path: Path, dtype: np.dtype, offset: int = 0) -> RangeReader:
    """Return a `RangeReader` for a flat array that is stored in a file.

    Args:
        path: the file.
        dtype: the type of the array's elements.
        offset: the byte offset of the first element.
    """
    return lambda start, count: np.fromfile(
        path, dtype, count, offset=offset + start * dtype.itemsize
    )


@contextmanager
def open_byte_range_reader(path: Path) -> Iterator[RangeReader]:
    """Yield a `RangeReader` for a file's bytes that keeps the file open, for many small reads."""
    with path.open("rb", buffering=0) as file:

        def read_range(start: int, count: int) -> np.ndarray:
            file.seek(start)
            return np.frombuffer(file.read(count), np.uint8)

        yield read_range


def open_dump(path: Path, sensor: Sensor) -> FrameReader:
    """Return a reader for the dump at `path`, whose size and packing `sensor` specifies."""
    return build_dump_reader(
        path, path.stat().st_size, make_file_range_reader(path, np.dtype(np.uint8)), sensor
    )


def build_dump_reader(
    source: object, byte_count: int, read_range: RangeReader, sensor: Sensor
) -> FrameReader:
    """Return a reader for the frames of a dump in a file or in memory.

    Args:
        source: the name to use in error messages.
        byte_count: the total size of the dump.
        read_range: returns a range of the dump's bytes as uint8.
        sensor: specifies the frame size, packing, offset and strides.

    Raises:
        RawError: if `sensor` is incomplete, or inconsistent with `byte_count`.
    """
    packing = sensor.packing
    height = sensor.height
    width = sensor.width
    if sensor.layout == RGB_LAYOUT:
        raise RawError(
            f"{source}: is a headerless dump, but `layout: RGB` requires PNG, TIFF or NPY"
        )
    if not (packing and width and height):
        raise RawError(
            f"{source}: a headerless dump requires `width`, `height`, and `packing` or `format` in "
            f"its sensor config, got width={width}, height={height}, packing={packing}"
        )
    validate_frame_size(source, height, width)
    packing_spec = PACKINGS[packing]
    frame_description = f"{width}×{height} {packing} pixels"
    # Rows of an unpadded bitstream may end inside a pixel group, so unpack the frame as one row.
    if packing_spec.is_bitstream and not sensor.stride and width % packing_spec.pixels_per_group:
        row_count = 1
        pixels_per_row = height * width
    else:
        row_count = height
        pixels_per_row = width
    row_bytes = packing_spec.compute_row_bytes(pixels_per_row)
    stride = sensor.stride or row_bytes
    if stride < row_bytes:
        raise RawError(
            f"{source}: sensor `stride` must be at least {row_bytes} bytes for "
            f"{frame_description}, got {stride}; give `stride` in bytes"
        )
    padded_bytes = stride * row_count
    unpadded_bytes = padded_bytes - stride + row_bytes  # Android does not pad the last row
    frame_stride = sensor.frame_stride or padded_bytes
    if frame_stride < unpadded_bytes:
        raise RawError(
            f"{source}: sensor `frame_stride` must be at least {unpadded_bytes} bytes for "
            f"{frame_description}, got {frame_stride}"
        )

    frame_count, extra_bytes = divmod(byte_count - sensor.offset, frame_stride)
    if extra_bytes == unpadded_bytes or (sensor.frame_stride and extra_bytes > unpadded_bytes):
        frame_count += 1
        extra_bytes = 0
    if frame_count < 1:
        raise RawError(
            f"{source}: has {byte_count} bytes, expected {sensor.offset + padded_bytes} for "
            f"{frame_description}; it is truncated, or {_WRONG_CONFIG_HINT}"
        )
    if not sensor.frame_stride and (frame_count > 1 or extra_bytes):
        _validate_default_frame_stride(
            source, byte_count, sensor.offset, padded_bytes, unpadded_bytes, extra_bytes
        )

    def read_frame(index: int) -> StoredFrame:
        data = read_range(sensor.offset + index * frame_stride, unpadded_bytes)
        rows = np.ndarray((row_count, row_bytes), np.uint8, data, strides=(stride, 1))
        counts = unpack_rows(rows, packing, pixels_per_row, sensor.byte_order)
        return counts.reshape(height, width), 1

    error_message = None
    if extra_bytes:
        error_message = (
            f"{format_frame_count_message(source, frame_count)} of {frame_description} and "
            f"{extra_bytes} extra bytes; the last frame is partial, or {_WRONG_CONFIG_HINT}"
        )
    return FrameReader(frame_count, read_frame, error_message)


def _validate_default_frame_stride(
    source: object,
    byte_count: int,
    offset: int,
    padded_bytes: int,
    unpadded_bytes: int,
    extra_bytes: int,
) -> None:
    """Raise if every frame might repeat the header, or might lack its last row's padding."""
    for frame_stride in (offset + padded_bytes, offset + unpadded_bytes):
        if frame_stride != padded_bytes and byte_count % frame_stride == 0:
            raise RawError(
                f"{source}: appears to contain {byte_count // frame_stride} frames, one every "
                f"{frame_stride} bytes; set `frame_stride: {frame_stride}` if so, or "
                f"{padded_bytes} if not, unless {_WRONG_CONFIG_HINT}"
            )
    if offset and extra_bytes and byte_count >= offset + padded_bytes + unpadded_bytes:
        raise RawError(
            f"{source}: does not end with a complete frame; set "
            f"`frame_stride: {offset + padded_bytes}` if every frame has the header, or "
            f"{padded_bytes} if only the first does, unless {_WRONG_CONFIG_HINT}"
        )
