"""Frame paths: `FILE#N` refers to the frame with zero-based index N in a multi-frame file."""

from __future__ import annotations

import os
import re
from pathlib import Path

from rawdet.utils.errors import StrPath

_FRAME_PATH_PATTERN = re.compile(r"(.+)#([0-9]{1,18})", re.DOTALL)
_IMAGE_NAME_PATTERN = re.compile(r"(.+)_frame_([0-9]{6,18})(?:\.\w+)?", re.DOTALL)


def split_frame_path(frame_path: StrPath) -> tuple[Path, int | None]:
    """Split `FILE#N` into the file's path and the frame index.

    The index is None if the path has no `#N` suffix, or if a file exists with the full name.
    """
    path = Path(frame_path)
    match = _FRAME_PATH_PATTERN.fullmatch(path.name)
    if not match or os.path.lexists(path):
        return path, None
    return path.parent / match[1], int(match[2])


def format_image_stem(file_stem: str, index: int | None) -> str:
    """Return the stem of a frame's rendered image. It has no "#", which labeling tools remove.

    Args:
        file_stem: the stem of the RAW file.
        index: the frame index, or None for a single-frame file.
    """
    return file_stem if index is None else f"{file_stem}_frame_{index:06}"


def parse_frame_name(name: str) -> tuple[str, int] | None:
    """Return the file name and frame index in `name`, or None if it has no index.

    Args:
        name: `FILE#N`, or an image name whose stem comes from `format_image_stem`.
    """
    match = _FRAME_PATH_PATTERN.fullmatch(name) or _IMAGE_NAME_PATTERN.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def make_frame_path(file: StrPath, index: int) -> Path:
    """Return `FILE#N`. This is the inverse of `split_frame_path`.

    Args:
        file: the path of a multi-frame file.
        index: the frame index. It gets leading zeros if a file named `FILE#N` exists.
    """
    digits = str(index)
    while os.path.lexists(frame_path := f"{os.fspath(file)}#{digits}"):
        digits = f"0{digits}"
    return Path(frame_path)
