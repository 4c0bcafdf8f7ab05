"""Converting each type of input that a detector accepts to a `RawFrame`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rawdet.raw.frame import RawFrame
from rawdet.raw.io.reader import BytesLike, RawSource, is_tensor, open_raw
from rawdet.raw.sensor.config import SensorLike
from rawdet.utils.errors import RawError

type DetectorInput = RawSource | RawFrame

_NUMERIC_FRAME_FIELDS = (
    "mosaic",
    "black",
    "white",
    "saturation",
    "white_balance",
    "daylight_balance",
    "color_matrix",
    "noise",
)


@contextmanager
def open_input_frame(source: Any, sensor: SensorLike | None) -> Iterator[RawFrame]:
    """Yield the frame of `source`. Its mosaic may be valid only inside the `with` block.

    Args:
        source: a `DetectorInput`.
        sensor: the sensor config of an array or a mosaic file. Ignored for a `RawFrame`.

    Raises:
        RawError: if `source` has an unsupported type, cannot be decoded, or is not finite.
    """
    if isinstance(source, RawFrame):
        _validate_finite(source)
        yield source
    elif isinstance(source, str | os.PathLike) and os.path.isdir(source):
        raise RawError(
            f"{source}: is a directory, expected a file; pass a list of its files to `stream`"
        )
    elif isinstance(source, str | os.PathLike | BytesLike | np.ndarray) or is_tensor(source):
        with open_raw(source, sensor) as frame:
            yield frame
    else:
        raise RawError(
            "source must be a RAW file's path or bytes, an array or tensor of sensor counts, or a "
            f"RawFrame, got {type(source).__name__}; pass multiple frames to `stream`"
        )


def copy_if_mutable(source: Any) -> Any:
    """Return a copy of `source` if it is a buffer that the caller could reuse for a later frame."""
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    if is_tensor(source):
        return source.clone()
    return source.copy() if isinstance(source, np.ndarray) else source


def _validate_finite(frame: RawFrame) -> None:
    for name in _NUMERIC_FRAME_FIELDS:
        values = np.asarray(getattr(frame, name))
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise RawError(f"RawFrame: `{name}` contains NaN or infinity")
