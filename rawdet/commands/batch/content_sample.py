"""Recognizing a file by a few blocks of its content, whatever its size."""

from __future__ import annotations

import os
from typing import NamedTuple

import xxhash

from rawdet.raw.io.reader import CAMERA_SUFFIXES

_HEAD_BYTES = 2**12
_BLOCK_BYTES = 2**14
_BLOCK_COUNT = 8


class ContentSample(NamedTuple):
    """A file's size in bytes, and hashes of its first bytes and of evenly spaced blocks."""

    size: int
    head_digest: str
    blocks_digest: str

    def matches(self, other: ContentSample | None, file_name: str) -> bool:
        """Return whether `other` is of the same file. A recording may have changed its length."""
        if other is None or other.size == self.size:
            return other == self
        is_camera_file = os.path.splitext(file_name)[1].lower() in CAMERA_SUFFIXES
        return not is_camera_file and other.head_digest == self.head_digest


def read_content_sample(path: str) -> ContentSample | None:
    """Return the sample of the file `path`, or None if it is unreadable or empty."""
    if os.path.isdir(path):  # a ROS 2 bag
        path = os.path.join(path, "metadata.yaml")
    try:
        size = os.path.getsize(path)
        if not size:  # also a pipe, which must not be opened
            return None
        blocks = []
        with open(path, "rb", buffering=0) as file:
            for offset in range(0, size, max(_BLOCK_BYTES, -(-size // _BLOCK_COUNT))):
                file.seek(offset)
                blocks.append(file.read(_BLOCK_BYTES))
    except (OSError, ValueError):  # reading the frame reports the error
        return None
    data = b"".join(blocks)
    return ContentSample(
        size, xxhash.xxh3_64_hexdigest(data[:_HEAD_BYTES]), xxhash.xxh3_64_hexdigest(data)
    )
