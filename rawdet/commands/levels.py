"""A frame's signal levels, as `inspect` and `prepare` report them."""

from __future__ import annotations

import numpy as np

from rawdet.raw.frame import RawFrame

_CLIPPING_THRESHOLD = 0.995  # a fraction of the saturation level


def format_levels(frame: RawFrame) -> str:
    """Return the distinct black levels and the white level, as in "black 64/66, white 1023"."""
    black_levels = "/".join(dict.fromkeys(f"{level:.6g}" for level in frame.black))
    return f"black {black_levels}, white {frame.white:.10g}"


def compute_clipped_fraction(frame: RawFrame, counts: np.ndarray) -> float:
    """Return the fraction of `counts`, a subsample of `frame.mosaic`, that is at saturation."""
    return float(np.mean(counts >= _CLIPPING_THRESHOLD * (frame.saturation or frame.white)))
