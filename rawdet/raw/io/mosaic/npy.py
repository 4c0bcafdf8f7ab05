"""Readers for arrays and `.npy` files that contain counts or the bytes of a camera buffer."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rawdet.raw.io.mosaic.dump import RangeReader, build_dump_reader, make_file_range_reader
from rawdet.raw.io.mosaic.dump_validation import validate_dump_size
from rawdet.raw.io.mosaic.frame_reader import FrameReader, StoredFrame, format_truncation_message
from rawdet.raw.io.mosaic.planes import infer_frame_count_and_shape, reject_channels_as_frames
from rawdet.raw.sensor.config import Sensor
from rawdet.raw.sensor.packing import PACKINGS
from rawdet.utils.errors import RawError

_MAX_MAPPED_BYTES = 2**25


def open_npy(path: Path, sensor: Sensor) -> FrameReader:
    """Return a reader for the `.npy` file at `path`, which `sensor` describes."""
    npy = np.lib.format
    with path.open("rb") as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(file)
        data_offset = file.tell()
        validate_counts_dtype(path, dtype)
        # Sizes are in elements.
        declared_size = math.prod(shape)
        file.seek(min(data_offset + declared_size * dtype.itemsize, path.stat().st_size))
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            raise RawError(
                f"{path}: contains several arrays, expected one; stack the frames and save them "
                "with one `np.save` call"
            )
    stored_size = (path.stat().st_size - data_offset) // dtype.itemsize
    is_truncated = stored_size < declared_size

    if is_fortran_order and is_truncated:
        raise RawError(f"{path}: is truncated; copy it again from its source")
    read_range = (
        partial(_read_fortran_range, path, shape, dtype, data_offset)
        if is_fortran_order
        else make_file_range_reader(path, dtype, data_offset)
    )
    if buffer_sensor := resolve_buffer_sensor(path, shape, dtype, sensor):
        byte_count = min(stored_size, declared_size)
        reader = build_dump_reader(path, byte_count, read_range, buffer_sensor)
        validate_dump_size(path, byte_count, read_range, buffer_sensor)
    else:
        reader = _build_counts_reader(path, shape, dtype, stored_size, read_range, sensor)
    if is_truncated:
        return replace(reader, error_message=format_truncation_message(path, reader.frame_count))
    return reader


def _read_fortran_range(
    path: Path, shape: tuple[int, ...], dtype: np.dtype, data_offset: int, start: int, count: int
) -> np.ndarray:
    """Return `array.flat[start : start + count]` of a Fortran-order array, mapping it in blocks."""
    outer_size, *inner_shape = [size for size in shape if size != 1] or [1]
    inner_size = math.prod(inner_shape)
    first_index, skipped_count = divmod(start, inner_size)
    stop_index = min(math.ceil((start + count) / inner_size), outer_size)
    # The file is a C-order (inner_size, outer_size) matrix, of which some columns are needed.
    columns = np.empty((inner_size, max(stop_index - first_index, 0)), dtype)
    row_bytes = outer_size * dtype.itemsize
    block_row_count = max(_MAX_MAPPED_BYTES // row_bytes, 1)
    for first_row in range(0, inner_size, block_row_count):
        rows = columns[first_row : first_row + block_row_count]
        offset = data_offset + first_row * row_bytes
        block = np.memmap(path, dtype, "r", offset, (len(rows), outer_size))
        rows[:] = block[:, first_index:stop_index]
    values = columns.reshape(*reversed(inner_shape), columns.shape[1]).T.ravel()
    return values[skipped_count : skipped_count + count]


def _build_counts_reader(
    path: Path,
    shape: tuple[int, ...],
    dtype: np.dtype,
    stored_size: int,
    read_range: RangeReader,
    sensor: Sensor,
) -> FrameReader:
    """Return a reader for an array of unpacked counts, of which `stored_size` are in the file."""
    region = _find_image_region(shape, dtype, sensor)
    image_shape = (*shape[:-2], *(part.stop - part.start for part in region)) if region else shape
    frame_count, frame_shape, ambiguity_message = infer_frame_count_and_shape(
        path, image_shape, sensor
    )
    if region:
        frame_shape = (*frame_shape[:-2], *shape[-2:])
    frame_size = math.prod(frame_shape)
    if stored_size < frame_size:
        raise RawError(f"{path}: is truncated; copy it again from its source")

    def read_frame(index: int) -> StoredFrame:
        array = read_range(index * frame_size, frame_size).reshape(frame_shape)
        return _crop_last_axes(array, region), 1

    complete_frame_count = min(frame_count, stored_size // frame_size)
    reader = FrameReader(complete_frame_count, read_frame, ambiguity_message=ambiguity_message)
    if not region:  # padding implies a camera's buffer
        reject_channels_as_frames(path, shape, reader, sensor)
    return reader


def extract_array_counts(source: object, array: np.ndarray, sensor: Sensor) -> np.ndarray:
    """Return the counts of a single-frame array, unpacked and without row padding.

    Args:
        source: the name to use in error messages.
        array: counts, or the uint8 bytes of a camera buffer.
        sensor: specifies the size, packing and stride of a buffer.

    Raises:
        RawError: if `array` is not numeric, or is a buffer that is not exactly one frame.
    """
    validate_counts_dtype(source, array.dtype)
    if buffer_sensor := resolve_buffer_sensor(source, array.shape, array.dtype, sensor):
        data = np.ascontiguousarray(array).ravel()

        def read_range(start: int, count: int) -> np.ndarray:
            return data[start : start + count]

        reader = build_dump_reader(source, len(data), read_range, buffer_sensor)
        validate_dump_size(source, len(data), read_range, buffer_sensor)
        if reader.error_message:
            raise RawError(reader.error_message)
        if reader.frame_count > 1:
            raise RawError(
                f"{source}: contains {reader.frame_count} frames, expected one; pass them to "
                "`stream` as separate arrays"
            )
        return reader.read(0)[0]
    return _crop_last_axes(array, _find_image_region(array.shape, array.dtype, sensor))


def _crop_last_axes(array: np.ndarray, region: tuple[slice, ...]) -> np.ndarray:
    return array[(slice(None),) * (array.ndim - len(region)) + region]


def validate_counts_dtype(source: object, dtype: np.dtype) -> None:
    """Raise a `RawError` that names `source` unless `dtype` is an integer or float type."""
    if dtype.kind not in "uif":
        raise RawError(f"{source}: has dtype {dtype}, expected integer or float sensor counts")


def _find_image_region(
    shape: tuple[int, ...], dtype: np.dtype, sensor: Sensor
) -> tuple[slice, ...]:
    """Return the image's (rows, columns) in an integer view of a padded buffer, or else ()."""
    if sensor.packing != f"uint{8 * dtype.itemsize}" or len(shape) < 2 or not sensor.width:
        return ()
    row_count, column_count = shape[-2:]
    stride = sensor.stride or sensor.width * dtype.itemsize
    if column_count * dtype.itemsize != stride or column_count < sensor.width:
        return ()
    height = sensor.height or row_count
    top, left = divmod(sensor.offset // dtype.itemsize, column_count)
    is_full_buffer = row_count * stride == (sensor.frame_stride or (top + height) * stride)
    contains_image = top + height <= row_count and left + sensor.width <= column_count
    if row_count > height and is_full_buffer and contains_image:
        return slice(top, top + height), slice(left, left + sensor.width)
    return (slice(0, row_count), slice(0, sensor.width)) if sensor.width < column_count else ()


def resolve_buffer_sensor(
    source: object, shape: tuple[int, ...], dtype: np.dtype, sensor: Sensor
) -> Sensor | None:
    """Return the sensor config with which to read an array of bytes as a dump.

    Args:
        source: the name to use in error messages.
        shape: the array's shape.
        dtype: the array's type.
        sensor: the user's sensor config.

    Returns:
        `sensor` with the offset and strides that `shape` implies, or None if the array contains
        unpacked counts.

    Raises:
        RawError: if the array's row length does not match the sensor's stride.
    """
    height = sensor.height
    width = sensor.width
    if dtype != np.uint8 or not sensor.packing:
        return None
    packing_spec = PACKINGS[sensor.packing]
    squeezed_shape = tuple(size for size in shape if size != 1)
    if not (height and width):
        # `build_dump_reader` raises the error about the missing size.
        return sensor if packing_spec.bits > 8 else None
    if len(squeezed_shape) < 2:
        return sensor
    row_bytes = packing_spec.compute_row_bytes(width)
    stride = sensor.stride or row_bytes
    if squeezed_shape[-2:] == (height, width):
        return None
    has_byte_axis = squeezed_shape[-3:] == (height, width, packing_spec.bytes_per_group)
    if has_byte_axis and packing_spec.pixels_per_group == 1:
        return replace(sensor, offset=0, stride=None, frame_stride=row_bytes * height)
    if squeezed_shape[-2:] == (height, stride):
        return replace(sensor, offset=0, stride=stride, frame_stride=stride * height)
    frame_bytes = sensor.frame_stride or sensor.offset + stride * height
    has_extra_rows = squeezed_shape[-1] == stride and squeezed_shape[-2] * stride == frame_bytes
    if has_extra_rows or (len(squeezed_shape) == 2 and squeezed_shape[1] == frame_bytes):
        return replace(sensor, frame_stride=frame_bytes)
    if squeezed_shape[-2] == height and squeezed_shape[-1] > width:
        raise RawError(
            f"{source}: has rows of {squeezed_shape[-1]} bytes, expected {stride} for {width} "
            f"{sensor.packing} pixels; check `width` and `packing`, and set `stride` if the rows "
            "are padded"
        )
    return None
