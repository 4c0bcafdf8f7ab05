"""Reading the RGB frames of a video file, or of a directory of images."""

from __future__ import annotations

import re
from collections.abc import Generator
from pathlib import Path

import cv2
import numpy as np

from rawdet.utils.errors import RawError, wrap_errors

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


def read_video_frames(path: Path) -> Generator[np.ndarray]:
    """Yield each frame as (H, W, 3) uint8 RGB.

    Args:
        path: a video file, or a directory of images, which are ordered by the numbers in their
            names.

    Raises:
        RawError: if there is no frame, an image is unreadable, or the frames differ in size.
    """
    first_shape = None
    for image in _read_images(path) if path.is_dir() else _decode_video(path):
        first_shape = first_shape or image.shape
        if image.shape != first_shape:
            raise RawError(
                f"{path}: has a frame of {image.shape[1]}×{image.shape[0]}, expected the first "
                f"frame's size, {first_shape[1]}×{first_shape[0]}"
            )
        yield cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    if first_shape is None:
        raise RawError(f"{path}: not a readable video, or a directory of its frames")


def _decode_video(path: Path) -> Generator[np.ndarray]:
    with wrap_errors(path, "not a readable video", cv2.error), path.open("rb") as file:
        # OpenCV cannot open every path, and takes some for URLs.
        reader = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
        try:
            while (image := reader.read()[1]) is not None:
                yield image
        finally:
            reader.release()


def _read_images(directory: Path) -> Generator[np.ndarray]:
    with wrap_errors(directory):
        paths = [
            path
            for path in sorted(directory.iterdir())
            if path.suffix.lower() in PHOTO_SUFFIXES and not path.name.startswith(".")
        ]
    for path in sorted(paths, key=lambda path: list(map(int, re.findall("[0-9]+", path.stem)))):
        with wrap_errors(path, "not a readable photo", cv2.error):
            image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
        if image is None:
            raise RawError(f"{path}: not a readable photo")
        yield image
