"""Encoding of a sequence of images as an MP4 video."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np

from rawdet.raw.resampling import round_to_even_size
from rawdet.report.drawing import resize_to_fit
from rawdet.utils.errors import RawError
from rawdet.utils.output_directory import OutputDirectory

_MAX_LONG_EDGE = 3840  # in pixels; the limit of common video players


class VideoWriter:
    """Writes an MP4 file atomically. The first image determines the frame size.

    Args:
        output_directory: the directory to write to.
        name: the name of the file, which `close` creates.
        owner_tag: the file's owner tag in the manifest.
        fps: the frame rate.
    """

    def __init__(
        self, output_directory: OutputDirectory, name: str, owner_tag: str, fps: float
    ) -> None:
        self._output_directory = output_directory
        self._name = name
        self._owner_tag = owner_tag
        self._fps = fps
        # OpenCV selects the container by the extension, which `write_atomically`'s path lacks.
        # It also crashes on a path that is not UTF-8, so the system's directory replaces that.
        directory = os.path.abspath(output_directory.directory)
        self._temporary_directory = tempfile.TemporaryDirectory(
            prefix=".", dir=directory if _is_utf8(directory) else None
        )
        self._video_path = str(Path(self._temporary_directory.name, "video.mp4"))
        self._frame_count = 0
        self._writer = cv2.VideoWriter()

    def add(self, image: np.ndarray) -> None:
        """Append the (H, W, 3) uint8 RGB `image`, resized and padded to the video's frame size."""
        height, width = image.shape[:2]
        if not self._frame_count:
            scale = min(1, _MAX_LONG_EDGE / max(height, width))
            self._shape = (round_to_even_size(height * scale), round_to_even_size(width * scale))
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            self._writer.open(self._video_path, cv2.CAP_FFMPEG, codec, self._fps, self._shape[::-1])
        if (height, width) != self._shape:
            image_box = (0, 0, width, height)
            image = resize_to_fit(image, image_box, image_box, self._shape)
            pad_bottom, pad_right = np.subtract(self._shape, image.shape[:2])
            image = np.pad(image, ((0, pad_bottom), (0, pad_right), (0, 0)))
        self._writer.write(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
        self._frame_count += 1

    def close(self) -> None:
        """Finish the video and move it into the output directory.

        Raises:
            RawError: if the encoded file does not contain all frames.
        """
        with (
            self._temporary_directory,
            self._output_directory.write_atomically(self._name, self._owner_tag) as temporary_path,
        ):
            self._writer.release()
            # OpenCV's writer does not report errors, so the frame count is read back.
            reader = cv2.VideoCapture(self._video_path, cv2.CAP_FFMPEG)
            encoded_count = reader.get(cv2.CAP_PROP_FRAME_COUNT)
            reader.release()
            if encoded_count != self._frame_count:
                raise RawError(
                    f"{temporary_path}: cannot be written: {max(encoded_count, 0):.0f} of "
                    f"{self._frame_count} frames were encoded; check the free disk space"
                )
            shutil.move(self._video_path, temporary_path)


def _is_utf8(path: str) -> bool:
    """Return whether the file system stores `path` as UTF-8, the only encoding that OpenCV uses."""
    return os.fsencode(path) == path.encode(errors="replace")
