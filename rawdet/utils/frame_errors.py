"""Reporting any exception that one frame causes as an error of that frame."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rawdet.utils.errors import RawError, StrPath


def format_frame_error(frame_path: StrPath, error: Exception) -> str:
    """Return a one-line message for `error` that names the file of `frame_path`."""
    if not isinstance(error, RawError):
        return str(RawError(f"{frame_path}: {type(error).__name__}: {error!s:.300}"))
    name = Path(frame_path).name
    is_named = (name.rpartition("#")[0] or name) in str(error)
    return str(error) if is_named else f"{frame_path}: {error}"


@contextmanager
def wrap_frame_errors(frame_path: StrPath) -> Iterator[None]:
    """Convert any exception but a missing dependency to a `RawError` about `frame_path`."""
    try:
        yield
    except (RawError, ImportError):
        raise
    except Exception as error:
        raise RawError(format_frame_error(frame_path, error)) from error
