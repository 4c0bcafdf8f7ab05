"""Estimation of the sensor noise model, in which the variance at linear level x is a·x + b."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from rawdet.raw.frame import RawFrame

NOISE_BLOCK_SIZE = 16
"""The width and height, in pixels, of the mosaic blocks in which noise is measured."""

_MAX_SAMPLED_BLOCKS_PER_AXIS = 32


def fit_noise_model(level: Any, variance: Any) -> tuple[Any, Any]:
    """Fit variance = a·level + b to the lowest-variance blocks, since texture only adds variance.

    Uses only operations that NumPy arrays and torch tensors have in common, and accepts either.

    Args:
        level: (N, blocks) mean of each block, scaled so that the frame's highlights are near 1.
        variance: (N, blocks) high-frequency variance of each block, on the same scale.

    Returns:
        a and b, each of shape (N, 1) and non-negative.
    """

    def sum_blocks(values: Any) -> Any:
        return values.sum(-1)[:, None]

    level = level.clip(min=0)
    variance = variance + 1e-9
    # Downweight clipped and constant blocks, whose zero variance would bias the fit.
    validity = (1 - 1e-9 / variance) ** 2 * (9.5 - 10 * level).clip(min=1e-3, max=1) + 1e-12
    initial_profile = level + 0.03
    # Initialize the scale with a harmonic mean, then refine by reweighted least squares.
    fitted_variance = (
        initial_profile * sum_blocks(validity) / sum_blocks(validity * initial_profile / variance)
    )
    for _ in range(3):
        excess = (variance / (1.3 * fitted_variance)).clip(max=100) ** 2
        weight = validity / ((1 + excess**3) * fitted_variance**2)
        weight = weight / sum_blocks(weight)
        mean_level = sum_blocks(weight * level)
        mean_variance = sum_blocks(weight * variance)
        centered_level = level - mean_level
        slope = sum_blocks(weight * centered_level * variance) / (
            sum_blocks(weight * centered_level**2) + 1e-8
        )
        # The fraction of the mean variance that is shot noise.
        shot_fraction = (slope * (mean_level + 1e-4) / mean_variance).clip(min=0, max=0.99)
        a = shot_fraction * mean_variance / (mean_level + 1e-4)
        b = (1 - shot_fraction) * mean_variance
        fitted_variance = a * level + b
    return a, b


def measure_noise(frame: RawFrame) -> tuple[float, float]:
    """Estimate (a, b) of one sensor pixel from evenly spaced blocks of a full-resolution frame."""
    return fit_block_noise(*measure_blocks(frame))


def measure_blocks(
    frame: RawFrame, max_blocks_per_axis: int = _MAX_SAMPLED_BLOCKS_PER_AXIS
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (blocks,) linear mean and high-frequency variance of evenly spaced blocks."""
    block_size = min(NOISE_BLOCK_SIZE, *(length // 4 * 4 for length in frame.mosaic.shape))
    rows, columns = (length // block_size for length in frame.mosaic.shape)
    blocks = frame.mosaic[: rows * block_size, : columns * block_size].reshape(
        rows, block_size, columns, block_size
    )
    strides = [-(-count // max_blocks_per_axis) for count in (rows, columns)]
    stacked_blocks = (
        blocks[:: strides[0], :, :: strides[1]].transpose(0, 2, 1, 3).reshape(-1, block_size)
    )
    linear = (
        replace(frame, mosaic=stacked_blocks)
        .linear()
        .reshape(-1, block_size // 4, 2, 2, block_size // 4, 2, 2)
    )
    row_difference = linear[:, :, 0] - linear[:, :, 1]
    diagonal_detail = (row_difference[..., 0, :] - row_difference[..., 1, :]).reshape(
        len(linear), -1
    )
    level = linear.reshape(len(linear), -1).mean(1, dtype=np.float64)
    variance = (diagonal_detail**2).mean(1, dtype=np.float64) / 4
    return level, variance


def fit_block_noise(level: np.ndarray, variance: np.ndarray) -> tuple[float, float]:
    """Return the noise model (a, b) for the results of `measure_blocks`."""
    scale = max(level.max(), variance.mean() ** 0.5, 1e-12)
    a, b = fit_noise_model(level[None] / scale, variance[None] / scale**2)
    return float(a.item() * scale), float(b.item() * scale**2)
