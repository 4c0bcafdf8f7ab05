"""Companding: the piecewise linear curve that compresses an HDR sensor into fewer bits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Knees = Sequence[Sequence[float]]
"""The knee points (breakpoints) of the curve, as (stored, linear) pairs.

(0, 0) is prepended unless a coordinate of the first point is 0.
"""

_MAX_KNEE_VALUE = 1e12
_MIN_KNEE_DELTA = 1e-3


def parse_knees(value: Any) -> Knees | None:
    """Convert (stored, linear) pairs, or a mapping of them, to a tuple of pairs.

    Args:
        value: the `knees` of a sensor config.

    Returns:
        The pairs, or None unless all values are in [0, `_MAX_KNEE_VALUE`), both coordinates
        increase by at least `_MIN_KNEE_DELTA` from point to point, and the linear range is at
        least as large as the stored range.

    Raises:
        ValueError, TypeError: if `value` is not a numeric array.
    """
    points = np.array(list(value.items()) if isinstance(value, Mapping) else value, np.float64)
    is_in_range = ((points >= 0) & (points < _MAX_KNEE_VALUE)).all()
    if points.ndim != 2 or points.shape[1] != 2 or not is_in_range:
        return None
    knees = tuple(map(tuple, points.tolist()))
    deltas = np.diff(build_companding_curve(knees))
    stored_range, linear_range = deltas.sum(axis=1)
    is_increasing = deltas.size and (deltas >= _MIN_KNEE_DELTA).all()
    return knees if is_increasing and linear_range >= stored_range else None


def build_companding_curve(knees: Knees) -> np.ndarray:
    """Return the (2, N) stored and linear values of all points, including an implicit origin."""
    return np.array([(0, 0), *knees] if all(knees[0]) else knees, np.float64).T


def decompand_counts(counts: Any, knees: Knees) -> np.ndarray:
    """Convert stored counts to linear float32 counts.

    Args:
        counts: a scalar or an array of stored values. Values above the last knee are clipped.
        knees: the companding curve.
    """
    counts = np.asarray(counts)
    stored, linear = build_companding_curve(knees)
    slope = (linear[1] - linear[0]) / (stored[1] - stored[0])

    def apply_curve(values: np.ndarray) -> np.ndarray:
        # Extrapolate below the first knee, so that noise below the black level is not clipped.
        extrapolation = (values - stored[0]).clip(max=0) * slope
        return (np.interp(values, stored, linear) + extrapolation).astype(np.float32)

    if counts.dtype.kind == "u" and counts.itemsize <= 2:
        return apply_curve(np.arange(int(counts.max()) + 1))[counts]
    return apply_curve(counts)
