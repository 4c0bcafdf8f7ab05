"""Reading and listing the frames of multi-frame files."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rawdet.raw.frame import RawFrame
from rawdet.raw.io.frame_path import make_frame_path, split_frame_path
from rawdet.raw.io.mosaic.dump_validation import DumpSizeError
from rawdet.raw.io.mosaic.reader import open_mosaic_file, read_mosaic_frame
from rawdet.raw.io.reader import copy_if_borrowed, read_raw, resolve_mosaic_sensor
from rawdet.raw.sensor.config import SensorLike
from rawdet.utils.errors import RawError, StrPath


class FrameList(NamedTuple):
    """The frames of one file.

    Attributes:
        frame_paths: the path to pass to `read_raw` for each complete frame.
        error_message: why frames are missing from `frame_paths`, if any are.
    """

    frame_paths: list[Path]
    error_message: str | None = None


class FrameIterator(itertools.chain[RawFrame]):
    """An iterator over one file's frames. `Detector.stream` treats this type as a sequence."""


def read_frames(path: StrPath, sensor: SensorLike | None = None) -> FrameIterator:
    """Return an iterator that reads the frames of a file lazily, in order.

    Headerless dumps, TIFF files and `.npy` files can contain several frames. Any other file that
    `read_raw` accepts yields one frame.

    Args:
        path: the file. A frame path, `FILE#N`, yields only frame N.
        sensor: the sensor config of a mosaic file, as a `Sensor`, a mapping of its fields, or the
            path of a YAML or JSON file. By default, a sensor.yaml is searched for, as in
            `read_raw`. Camera files ignore a config without `override_camera`.

    Returns:
        An iterator of upright RGGB `RawFrame` objects. `Detector.stream` treats it as a sequence.

    Raises:
        RawError: during iteration, at the first frame that cannot be read. For a partial last
            frame, it is raised after all complete frames, with that frame's index as `position`.
    """
    return FrameIterator(_iterate_frames(path, sensor))


def _iterate_frames(path: StrPath, sensor: SensorLike | None) -> Iterator[RawFrame]:
    file, index = split_frame_path(path)
    mosaic_sensor = resolve_mosaic_sensor(file, sensor) if index is None else None
    if not mosaic_sensor:
        yield read_raw(path, sensor)
        return
    reader = open_mosaic_file(file, mosaic_sensor)
    if reader.ambiguity_message:
        raise RawError(reader.ambiguity_message)
    for index in range(reader.frame_count):
        source = make_frame_path(file, index) if reader.frame_count > 1 else file
        yield copy_if_borrowed(read_mosaic_frame(source, reader, index, mosaic_sensor))
    if reader.error_message:
        raise RawError(reader.error_message, reader.frame_count)


def list_frames(path: StrPath, sensor: SensorLike | None = None) -> FrameList:
    """List the frames of a file. At most a sample of its pixels is read.

    Args:
        path: a file or a frame path.
        sensor: an explicit sensor config, or None to search for a sensor.yaml.

    Returns:
        `FILE#N` for each complete frame, or only `path` if it refers to a single frame. An
        unreadable file is also listed as `path`, so that reading it raises the error.
    """
    file, index = split_frame_path(path)
    try:
        mosaic_sensor = resolve_mosaic_sensor(file, sensor) if index is None else None
        reader = open_mosaic_file(file, mosaic_sensor) if mosaic_sensor else None
    except DumpSizeError as error:
        return FrameList([], str(error))
    except RawError:
        reader = None
    if not reader or (reader.frame_count == 1 and not reader.error_message):
        return FrameList([Path(path)])
    frame_paths = [make_frame_path(file, index) for index in range(reader.frame_count)]
    return FrameList(frame_paths, reader.error_message)
