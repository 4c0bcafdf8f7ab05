"""Validation of a dump's sensor config against a sample of its pixels."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path

from rawdet.raw.io.mosaic.dump import RangeReader, open_byte_range_reader
from rawdet.raw.io.mosaic.frame_reader import FrameReader
from rawdet.raw.probe.dump_format import find_better_dump_format
from rawdet.raw.probe.dump_size import find_size_mismatch
from rawdet.raw.sensor.config import Sensor
from rawdet.raw.sensor.packing import PACKINGS
from rawdet.utils.errors import RawError, wrap_errors


class DumpSizeError(RawError):
    """Raised if a dump's pixels contradict the size or packing in its sensor config."""


def validate_dump_file(path: Path, reader: FrameReader, sensor: Sensor) -> None:
    """Raise `DumpSizeError` if another size or packing fits the file much better than `sensor`.

    Args:
        path: the dump.
        reader: its reader.
        sensor: its sensor config. `frame_stride` confirms the size, and disables the validation.
    """
    if sensor.frame_stride:
        return
    exceeds_one_frame = reader.frame_count > 1 or bool(reader.error_message)
    with wrap_errors(path):
        stat = path.stat()
        _validate_dump_file_cached(
            path, sensor, exceeds_one_frame, stat.st_size, stat.st_ino, stat.st_ctime_ns
        )


@lru_cache(maxsize=4096)
def _validate_dump_file_cached(
    path: Path, sensor: Sensor, exceeds_one_frame: bool, byte_count: int, *_cache_key: int
) -> None:
    """Cache a success, since a sequence is opened again for each of its frame paths."""
    if exceeds_one_frame and (candidate := find_better_dump_format(path, sensor)):
        reason = (
            f"decodes to a much smoother image as rows of {candidate.width} {candidate.packing} "
            "pixels"
        )
        raise _make_size_error(path, reason, sensor)
    with open_byte_range_reader(path) as read_range:
        validate_dump_size(path, byte_count, read_range, sensor)


def validate_dump_size(
    source: object, byte_count: int, read_range: RangeReader, sensor: Sensor
) -> None:
    """Raise `DumpSizeError` if the pixels contradict `sensor.width` or `sensor.height`.

    Args:
        source: the name to use in error messages.
        byte_count: the total size of the dump, which contains at least one frame.
        read_range: returns a range of the dump's bytes as uint8.
        sensor: its sensor config.
    """
    if reason := find_size_mismatch(byte_count, read_range, sensor):
        raise _make_size_error(source, reason, sensor)


def _make_size_error(source: object, reason: str, sensor: Sensor) -> DumpSizeError:
    assert sensor.packing and sensor.width and sensor.height  # ensured by `build_dump_reader`
    stride = sensor.stride or PACKINGS[sensor.packing].compute_row_bytes(sensor.width)
    return DumpSizeError(
        f"{source}: {reason}, but sensor `width`, `height` and `packing` are "
        f"{sensor.width}×{sensor.height} {sensor.packing}; run `rawdet inspect --guess`, or set "
        f"`frame_stride: {stride * sensor.height}` if the config is correct, as for a top-bottom "
        "stereo pair or a line-scan camera"
    )
