"""`FrameReader`, the interface to the frames of a mosaic file or array, and its error messages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rawdet.utils.errors import RawError

StoredFrame = tuple[np.ndarray, int]
"""One frame's counts as stored (a mosaic or four planes), and its EXIF orientation."""


@dataclass(frozen=True)
class FrameReader:
    """Random access to the frames of one source. It keeps no decoded pixels and no open file.

    Attributes:
        frame_count: the number of complete frames.
        read: returns the frame at an index, in a time that is independent of `frame_count`.
        error_message: set if a partial frame follows the complete ones.
        ambiguity_message: set if the data is read as four planes but could also be four frames.
    """

    frame_count: int
    read: Callable[[int], StoredFrame]
    error_message: str | None = None
    ambiguity_message: str | None = None

    def resolve_index(self, source: object, index: int | None) -> int:
        """Validate a requested frame index, and return the index to pass to `read`.

        Args:
            source: the name to use in error messages.
            index: the requested index, or None for the only frame of a single-frame source.

        Raises:
            RawError: if `index` is out of range, or is None for a multi-frame source.
        """
        if index is None and (self.frame_count > 1 or self.error_message):
            reason = self.error_message or format_frame_count_message(source, self.frame_count)
            raise RawError(
                f"{reason}; iterate over them with `rawdet.read_frames`, or select one as FILE#N"
            )
        if index and index >= self.frame_count:
            reason = (
                self.error_message
                or self.ambiguity_message
                or format_frame_count_message(source, self.frame_count)
            )
            raise make_frame_index_error(reason, index)
        return index or 0


def format_frame_count(frame_count: int) -> str:
    """Return "one frame" or "N frames"."""
    return "one frame" if frame_count == 1 else f"{frame_count} frames"


def format_truncation_message(source: object, frame_count: int) -> str:
    """Return the error message for a `source` that ends after `frame_count` complete frames."""
    return f"{source}: is truncated after {format_frame_count(frame_count)}"


def format_frame_count_message(source: object, frame_count: int) -> str:
    """Return the start of an error message that gives the `frame_count` of `source`."""
    return f"{source}: contains {format_frame_count(frame_count)}"


def make_frame_index_error(reason: str, index: int) -> RawError:
    """Return the error for an out-of-range frame `index`. Its message starts with `reason`."""
    return RawError(f"{reason}; it has no frame #{index} (indices start at 0)")
