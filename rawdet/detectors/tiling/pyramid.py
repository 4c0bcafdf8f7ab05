"""The geometry of tiled inference: the levels of the pyramid, and the tiles of each level."""

from __future__ import annotations

import itertools
import math
from numbers import Integral

import numpy as np

from rawdet.utils.errors import RawError

type Shape = tuple[int, int]
type Region = tuple[slice, slice]

MIN_TILE_SIZE = 64
MAX_TILE_SIZE = 16384

_MIN_OVERLAP_FRACTION = 0.1
_MIN_OVERLAP = 32  # in tile pixels; a truncated object is then large enough for the next level
_LEVEL_RATIO = 2
# The full frame replaces the coarser levels once it is less than this much coarser than they are.
_MIN_RATIO_TO_FULL_FRAME = 1.6
_MIN_USEFUL_SHRINK_FACTOR = 1.25
# A frame with more tiles at the sensor's scale starts at the reduced factor, which halves the time.
_MAX_NATIVE_TILE_COUNT = 48
_REDUCED_FACTOR = 1.5


def validate_tile_size(tile: object, name: str = "tile") -> None:
    """Raise a `RawError` that names `name`, unless `tile` is None, a bool or a valid tile size."""
    if tile is None or isinstance(tile, bool | np.bool_):
        return
    if not (isinstance(tile, Integral) and MIN_TILE_SIZE <= int(tile) <= MAX_TILE_SIZE):
        raise RawError(
            f"{name} must be an integer size from {MIN_TILE_SIZE} to {MAX_TILE_SIZE} pixels, "
            f"got {tile!r}"
        )


def select_finest_factor(
    frame_shape: Shape, tile_shape: Shape, shrink_factor: float, allow_fraction: bool
) -> float:
    """Return the number of frame pixels along a tile pixel, for the finest level.

    Args:
        frame_shape: the mosaic's (height, width).
        tile_shape: the (height, width) of a tile, as the network receives it.
        shrink_factor: the factor by which the network's input shrinks the full frame. It is
            returned if tiles would add too little resolution.
        allow_fraction: whether a level can be resized by a non-integer factor without blur.
    """
    if shrink_factor < _MIN_USEFUL_SHRINK_FACTOR:
        return shrink_factor
    is_large = len(plan_tiles(frame_shape, tile_shape)) > _MAX_NATIVE_TILE_COUNT
    return _REDUCED_FACTOR if is_large and allow_fraction else 1.0


def plan_level_factors(finest_factor: float, shrink_factor: float) -> list[float]:
    """Return the ascending factors of the levels that are finer than the full frame.

    Args:
        finest_factor: the number of frame pixels along a tile pixel, in the finest level.
        shrink_factor: the factor by which the network's input shrinks the full frame.
    """
    factors = [finest_factor] if finest_factor < shrink_factor else []
    while factors and factors[-1] * _LEVEL_RATIO * _MIN_RATIO_TO_FULL_FRAME <= shrink_factor:
        factors.append(factors[-1] * _LEVEL_RATIO)
    return factors


def plan_tiles(level_shape: Shape, tile_shape: Shape) -> list[Region]:
    """Return the fewest evenly spaced, overlapping tiles that cover a level.

    Args:
        level_shape: the level's even (height, width).
        tile_shape: a tile's even (height, width). It is clipped to `level_shape`.

    Returns:
        The row and column slices of each tile. All have one shape, and start at even indices,
        which preserves the Bayer phase.
    """
    spans = []
    for length, tile_length in zip(level_shape, tile_shape, strict=True):
        last_start = max(0, length - tile_length)
        overlap = max(tile_length * _MIN_OVERLAP_FRACTION, min(_MIN_OVERLAP, tile_length / 2))
        step_count = math.ceil(last_start / (tile_length - overlap))
        starts = 2 * np.linspace(0, last_start // 2, step_count + 1).round().astype(int)
        spans.append([slice(start, min(length, start + tile_length)) for start in starts.tolist()])
    return list(itertools.product(spans[0], spans[1]))
