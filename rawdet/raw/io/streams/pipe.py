"""Reading the frames of a headerless dump from standard input or a named pipe."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rawdet.raw.io.camera.header import TIFF_SIGNATURES
from rawdet.raw.io.containers import HEADER_BYTE_COUNT, reject_unsupported_container
from rawdet.raw.io.mosaic.dump import build_dump_reader
from rawdet.raw.io.mosaic.dump_validation import DumpSizeError
from rawdet.raw.io.mosaic.png_pgm import PGM_HEADER, PNG_SIGNATURE
from rawdet.raw.io.streams.stream_frame import StreamFrame, decode_buffer, make_buffer_range_reader
from rawdet.raw.io.streams.stride_validation import find_stride_mismatch
from rawdet.raw.probe.dump_size import find_size_mismatch
from rawdet.raw.sensor.config import Sensor, SensorLike, find_sensor, load_sensor
from rawdet.raw.sensor.packing import PACKINGS
from rawdet.utils.errors import RawError, wrap_errors

_STANDARD_INPUT = Path("-")
_FILE_SIGNATURES = (*TIFF_SIGNATURES, PNG_SIGNATURE, np.lib.format.MAGIC_PREFIX)
_GSTREAMER_STATUS_TEXT = b"Setting pipeline to "


def is_pipe(path: Path) -> bool:
    """Return whether `path` is `-`, a named pipe or a process substitution."""
    return path == _STANDARD_INPUT or path.is_fifo()


class PipeReader:
    """Iterates once over the frames of a pipe. No byte is read before its frame is requested.

    Args:
        path: a path for which `is_pipe` is true.
        sensor: the frames' sensor config. For a named pipe, None searches for a sensor.yaml.

    Attributes:
        name: the prefix of each frame's path: `stdin`, `pipe` for /dev/fd/N, or else `path`.
        error_message: set after the iteration, if the pipe was empty or ended inside a frame.

    Raises:
        RawError: if `sensor` is missing or does not determine the frame size. During iteration, if
            the first two frames contradict it.
    """

    def __init__(self, path: Path, sensor: SensorLike | None) -> None:
        self._path = path
        self.name = Path("pipe") if path.parent.name == "fd" else path
        self.error_message: str | None = None
        if path == _STANDARD_INPUT:
            self.name = Path("stdin")
            if sys.stdin is None or sys.stdin.isatty():
                raise RawError("stdin: is a terminal or closed; pipe the frames into rawdet")
        elif sensor is None:
            sensor = find_sensor(path)
        if sensor is None:
            raise RawError(
                f"{self.name}: a pipe is read as a headerless dump, which requires --sensor FILE "
                "with `width`, `height`, `format` and `black`"
            )
        self._sensor = load_sensor(sensor)
        if self._sensor.offset and not self._sensor.frame_stride:
            raise RawError(
                f"{self.name}: sensor `offset` requires `frame_stride` for a pipe; set it to the "
                "number of bytes from the start of one frame to the next"
            )
        image_bytes = _compute_image_bytes(self._sensor)
        self._frame_bytes = self._sensor.frame_stride or image_bytes
        # `offset` is a header of each frame if it fits, and otherwise one of the stream.
        has_frame_headers = self._sensor.offset + image_bytes <= self._frame_bytes
        self._stream_header_bytes = 0 if has_frame_headers else self._sensor.offset
        self._frame_sensor = replace(
            self._sensor,
            offset=self._sensor.offset - self._stream_header_bytes,
            frame_stride=self._frame_bytes or None,
        )
        self._validate_byte_count(self._frame_bytes)

    def __iter__(self) -> Generator[StreamFrame]:
        """Yield each frame. This blocks until it has arrived, or the pipe is closed."""
        with wrap_errors(self.name), self._open_file() as file:
            header = _read_bytes(file, self._stream_header_bytes)
            first_frames = []
            index = 0
            while len(data := _read_bytes(file, self._frame_bytes)):
                if index == 0:
                    self._validate_signature(header if len(header) else data)
                if len(data) < self._frame_bytes and not self._contains_image(data):
                    if index == 0 or len(data) != self._frame_sensor.offset:
                        self.error_message = self._format_partial_frame_message(index, len(data))
                    return
                if index < 2 and not self._sensor.frame_stride:
                    first_frames.append(data)
                    self._validate_frame_size(first_frames)
                path = Path(f"{self.name}#{index}")
                yield StreamFrame(path, partial(decode_buffer, path, data, self._frame_sensor))
                index += 1
            if index == 0:
                self.error_message = f"{self.name}: the pipe was closed before the first frame"

    def _open_file(self) -> io.FileIO:
        # Unbuffered: a thread that is blocked in a buffered read aborts the interpreter's exit.
        is_standard_input = self._path == _STANDARD_INPUT
        return io.FileIO(os.dup(sys.stdin.fileno()) if is_standard_input else self._path)

    def _validate_byte_count(self, byte_count: int) -> None:
        """Raise unless the sensor config is complete, and `byte_count` bytes contain a frame."""
        read_range = make_buffer_range_reader(np.empty(0, np.uint8))
        build_dump_reader(self.name, byte_count, read_range, self._frame_sensor)

    def _contains_image(self, data: np.ndarray) -> bool:
        """Return whether `data` lacks only the padding at the end of a frame."""
        try:
            self._validate_byte_count(len(data))
        except RawError:
            return False
        return True

    def _format_partial_frame_message(self, index: int, byte_count: int) -> str:
        return (
            f"{self.name}#{index}: the last frame is partial, with {byte_count} of "
            f"{self._frame_bytes} bytes; the pipe was closed early, or sensor `width`, `height`, "
            "`packing`, `stride` or `frame_stride` is wrong"
        )

    def _validate_signature(self, data: np.ndarray) -> None:
        first_bytes = data[:HEADER_BYTE_COUNT].tobytes()
        if first_bytes.startswith(_GSTREAMER_STATUS_TEXT):
            raise RawError(f"{self.name}: starts with gst-launch's status text; pass -q to it")
        if first_bytes.startswith(_FILE_SIGNATURES) or PGM_HEADER.match(first_bytes):
            raise RawError(
                f"{self.name}: starts with the header of a camera, image or NPY file, expected a "
                "headerless dump; give the file's path instead"
            )
        reject_unsupported_container(self.name, first_bytes, self._sensor)

    def _validate_frame_size(self, frames: list[np.ndarray]) -> None:
        """Test the stride on the first frame, and the height once the second has arrived."""
        sensor = self._sensor
        if len(frames) == 1:
            reason = find_stride_mismatch(frames[0], sensor)
        else:
            data = np.concatenate(frames)
            reason = find_size_mismatch(len(data), make_buffer_range_reader(data), sensor)
        if reason:
            raise DumpSizeError(
                f"{self.name}: {reason}; check sensor `stride`, `width`, `height` and `packing` "
                f"({sensor.width}×{sensor.height} {sensor.packing}), or set `frame_stride` to a "
                "frame's size in bytes if the config is correct"
            )


def _compute_image_bytes(sensor: Sensor) -> int:
    """Return the size of a frame's padded rows, or 0 if `sensor` does not determine it."""
    if not (sensor.packing and sensor.width and sensor.height):
        return 0
    packing = PACKINGS[sensor.packing]
    if packing.is_bitstream and not sensor.stride:
        return packing.compute_row_bytes(sensor.width * sensor.height)
    return (sensor.stride or packing.compute_row_bytes(sensor.width)) * sensor.height


def _read_bytes(file: io.FileIO, byte_count: int) -> np.ndarray:
    """Return the next `byte_count` bytes as uint8, or fewer at the end of `file`."""
    data = np.empty(byte_count, np.uint8)
    position = 0
    while position < byte_count and (read_count := file.readinto(data.data[position:])):
        position += read_count
    return data[:position]
