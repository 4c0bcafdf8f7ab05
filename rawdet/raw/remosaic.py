"""Conversion of Quad Bayer and X-Trans counts to an RGGB mosaic of the same size.

A pixel that already has the target color is kept. Any other is the best linear estimate from its
neighborhood (kriging), assuming that fine detail is correlated across the color channels. The
estimate uses square roots of the counts, so that a bright pixel's error does not dominate a dark
neighbor.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rawdet.raw.cfa import REMOSAIC_PATTERNS, get_cell_channels
from rawdet.utils.errors import RawError

_KERNEL_RADIUS = 4
_BAND_PIXELS = 1 << 17
_MAX_SAMPLED_CELLS_PER_AXIS = 128
_MAX_CHANNEL_GAIN = 4
# The variogram (half the mean squared difference of two pixels) is linear in their distance. Its
# slope is 1 for detail common to all channels, plus this for detail specific to one channel.
_CHANNEL_VARIOGRAM_SLOPE = 0.05
_VARIOGRAM_NUGGET = 0.1  # the noise term, which does not depend on distance


def remosaic(
    source: object, pixels: np.ndarray, layout: str, black: Sequence[float]
) -> tuple[np.ndarray, float]:
    """Convert a Quad Bayer or X-Trans mosaic to RGGB.

    Args:
        source: what error messages name, usually the file's path.
        pixels: (H, W) counts.
        layout: the top-left cell of `pixels`, a key of `REMOSAIC_PATTERNS`.
        black: a repeating square of black levels, in row-major order.

    Returns:
        (H, W) float32 RGGB counts, and their single black level.

    Raises:
        RawError: if `pixels` is smaller than one cell.
    """
    cell = get_cell_channels(layout)
    period = len(cell)
    height, width = pixels.shape
    if min(height, width) < period:
        cfa_name = REMOSAIC_PATTERNS[layout]
        raise RawError(f"{source}: {width}×{height} pixels is less than one cell of {cfa_name}")
    black_period = math.isqrt(len(black))
    mean_black = float(np.mean(black))
    cell_black = np.tile(
        np.reshape(black, (black_period, black_period)), (period // black_period,) * 2
    )

    min_signal = float(pixels.min()) - max(black)
    max_signal = float(pixels.max()) - min(black)
    # The pedestal preserves noise below black, and keeps the square root of a dark frame linear.
    pedestal = max(0.0, -min_signal)

    padded_cell_indices = np.ix_(
        *(np.arange(-_KERNEL_RADIUS, period + _KERNEL_RADIUS) % period,) * 2
    )
    channel_gains = _estimate_channel_gains(pixels, cell, cell_black, pedestal)
    weights = _compute_kriging_weights(layout) * channel_gains[_get_target_channels(period).ravel()]
    weights = (weights / channel_gains[cell[padded_cell_indices].reshape(-1, 1)]).astype(np.float32)

    rows, columns = (_compute_padded_indices(length, period) for length in pixels.shape)
    mosaic = np.empty(
        (len(rows) - 2 * _KERNEL_RADIUS, len(columns) - 2 * _KERNEL_RADIUS), np.float32
    )
    band_height = period * max(1, _BAND_PIXELS // (period * width))
    offsets = (cell_black - pedestal)[:, columns % period].astype(np.float32)
    for top in range(0, height, band_height):
        band_rows = rows[top : top + band_height + 2 * _KERNEL_RADIUS]
        roots = np.sqrt(
            (pixels[band_rows].take(columns, 1) - offsets[band_rows % period]).clip(min=0)
        )
        patches = sliding_window_view(roots, (period + 2 * _KERNEL_RADIUS,) * 2)[::period, ::period]
        cells = patches.reshape(-1, len(weights)) @ weights
        # Clip the overshoot at edges, which is far below black next to a bright light.
        cells = cells.clip(math.sqrt(min_signal + pedestal), math.sqrt(max_signal + pedestal)) ** 2
        cells = cells.reshape(*patches.shape[:2], period, period).swapaxes(1, 2)
        mosaic[top : top + band_height] = cells.reshape(-1, mosaic.shape[1]) + (
            mean_black - pedestal
        )
    return mosaic[:height, :width], mean_black


def _get_target_channels(period: int) -> np.ndarray:
    """Return the (period, period) RGB channel indices of an RGGB mosaic."""
    return np.tile(get_cell_channels("RGGB"), (period // 2,) * 2)


def _compute_padded_indices(length: int, period: int) -> np.ndarray:
    """Return line indices for full cells plus a margin, padded by the nearest same-phase line."""
    indices = np.arange(-_KERNEL_RADIUS, length + -length % period + _KERNEL_RADIUS)
    trailing_indices = length - period + (indices - length) % period
    return np.select([indices < 0, indices < length], [indices + period, indices], trailing_indices)


def _estimate_channel_gains(
    pixels: np.ndarray, cell: np.ndarray, cell_black: np.ndarray, pedestal: float
) -> np.ndarray:
    """Return the (3,) sensitivities of the square roots of R, G and B to light, relative to G."""
    period = len(cell)
    rows, columns = (length // period for length in pixels.shape)
    cells = pixels[: rows * period, : columns * period].reshape(rows, period, columns, period)
    row_stride, column_stride = (
        -(-count // _MAX_SAMPLED_CELLS_PER_AXIS) for count in (rows, columns)
    )
    levels = cells[::row_stride, :, ::column_stride].mean((0, 2), dtype=np.float64) - cell_black
    means = np.array([levels[cell == channel].mean() for channel in range(3)]).clip(min=1e-12)
    slopes = means / np.sqrt(means + pedestal)
    return (slopes / slopes[1]).clip(1 / _MAX_CHANNEL_GAIN, _MAX_CHANNEL_GAIN)


@cache
def _compute_kriging_weights(layout: str) -> np.ndarray:
    """Return (padded cell pixels, cell pixels) weights, for channels with equal gains."""
    cell = get_cell_channels(layout)
    period = len(cell)
    target_channels = _get_target_channels(period)
    offsets = np.array(
        list(itertools.product(range(-_KERNEL_RADIUS, _KERNEL_RADIUS + 1), repeat=2))
    )
    pair_distances = np.linalg.norm(offsets[:, None] - offsets, axis=2)
    center_distances = np.hypot(*offsets.T)
    weights = np.zeros((period + 2 * _KERNEL_RADIUS,) * 2 + (period,) * 2)
    for y, x in np.ndindex(period, period):
        kernel = weights[y : y + 2 * _KERNEL_RADIUS + 1, x : x + 2 * _KERNEL_RADIUS + 1, y, x]
        if cell[y, x] == target_channels[y, x]:
            kernel[_KERNEL_RADIUS, _KERNEL_RADIUS] = 1
            continue
        channels = cell[tuple(((offsets + (y, x)) % period).T)]
        pair_variogram = pair_distances * (
            1 + _CHANNEL_VARIOGRAM_SLOPE * (channels[:, None] == channels)
        )
        target_variogram = center_distances * (
            1 + _CHANNEL_VARIOGRAM_SLOPE * (channels == target_channels[y, x])
        )
        # The target channel's weights sum to 1 and the others' to 0, so flat areas are exact.
        channel_masks = np.eye(3)[channels]
        system = np.block(
            [
                [pair_variogram - _VARIOGRAM_NUGGET * np.eye(len(offsets)), channel_masks],
                [channel_masks.T, np.zeros((3, 3))],
            ]
        )
        solution = np.linalg.solve(
            system, np.append(target_variogram, np.eye(3)[target_channels[y, x]])
        )
        kernel[:] = solution[:-3].reshape(kernel.shape)
    return weights.reshape(-1, period**2)
