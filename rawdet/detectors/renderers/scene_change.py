"""A cheap test of whether the statistics of one frame are still valid for a later one."""

from __future__ import annotations

import cv2
import numpy as np

_GRID_SIZE = 64  # in Bayer cells
_BLOCK_SIZE = 8  # in grid cells
_BLOCK_COUNT = (_GRID_SIZE // _BLOCK_SIZE) ** 2
_HIGHLIGHT_INDEX = _GRID_SIZE**2 * 99 // 100
# The limit on the median change of each row of a signature.
_MAX_GLOBAL_CHANGE_STOPS = np.array([0.03, 0.03, 0.03, 0.03, 0.2, 0.15])
_MAX_LOCAL_CHANGE_STOPS = 0.25
_MAX_CHANGED_BLOCK_COUNT = 3
_GAIN_EDGE_STOPS = 1.0  # within 3×3 grid cells
_MAX_MOVED_CELL_COUNT = 2


def sample_cells(mosaic: np.ndarray) -> np.ndarray:
    """Sample the Bayer cells of a linear RGGB `mosaic` of even size on a grid.

    Returns:
        (5, 64, 64): the levels at the four sites, then the absolute difference of the two greens.
    """
    for axis in (0, 1):
        cells = np.arange(_GRID_SIZE) * (mosaic.shape[axis] // 2) // _GRID_SIZE
        mosaic = mosaic.take((2 * cells[:, None] + (0, 1)).ravel(), axis)
    sites = [mosaic[row::2, column::2] for row in (0, 1) for column in (0, 1)]
    with np.errstate(invalid="ignore"):
        return np.stack([*sites, np.abs(sites[1] - sites[2])])


def compute_scene_signature(samples: np.ndarray) -> np.ndarray:
    """Summarize `samples`, the result of `sample_cells`, on a grid of blocks.

    Returns:
        (6, 64) base-2 logarithms. Rows 0 to 3 hold each block's mean at the four sites, and row 4
        the mean absolute difference of its two greens, which rises with the noise. Row 5 repeats
        the 99th percentile of the frame.
    """
    signature = np.empty((6, _BLOCK_COUNT), np.float32)
    with np.errstate(invalid="ignore"):
        row_sums = samples.reshape(-1, _BLOCK_SIZE, _GRID_SIZE).sum(1)
        signature[:5] = row_sums.reshape(5, _BLOCK_COUNT, _BLOCK_SIZE).sum(2) / _BLOCK_SIZE**2
    signature[5] = np.partition(samples[:4].max(0), _HIGHLIGHT_INDEX, None)[_HIGHLIGHT_INDEX]
    return np.log2(np.maximum(signature, 1e-12))


def is_same_scene(signature: np.ndarray, reference: np.ndarray) -> bool:
    """Return whether exposure, color, noise and illumination agree in two scene signatures."""
    change_stops = signature - reference
    if not np.isfinite(change_stops).all():
        return False
    median_stops = np.sort(change_stops)[:, _BLOCK_COUNT // 2]
    is_block_changed = np.abs(change_stops[:4].mean(0)) > _MAX_LOCAL_CHANGE_STOPS
    return bool(
        (np.abs(median_stops) < _MAX_GLOBAL_CHANGE_STOPS).all()
        and is_block_changed.sum() <= _MAX_CHANGED_BLOCK_COUNT
    )


def compute_level_bounds(
    samples: np.ndarray, signature: np.ndarray, gain: np.ndarray
) -> np.ndarray:
    """Return the (2, 64, 64) range of each sampled cell's mean level in which `gain` stays valid.

    An edge of the gain must move with its object, and a new bright object needs a lower gain.

    Args:
        samples: the result of `sample_cells` for the frame.
        signature: the result of `compute_scene_signature` for the frame.
        gain: (h, w), the frame's local gain.
    """
    gain_stops = np.log2(cv2.resize(gain, (_GRID_SIZE, _GRID_SIZE)))
    is_edge = cv2.morphologyEx(gain_stops, cv2.MORPH_GRADIENT, np.ones((3, 3))) > _GAIN_EDGE_STOPS
    level = samples[:4].mean(0)
    noise_margin = 3 * np.median(samples[4])
    upper = 2 * level + noise_margin
    lower = np.where(is_edge, level / 2 - noise_margin, -1)
    return np.stack([lower, np.where(is_edge, upper, np.maximum(upper, 2 * 2 ** signature[5, 0]))])


def is_within_bounds(samples: np.ndarray, bounds: np.ndarray) -> bool:
    """Return whether a later frame's `samples` are within `bounds`, from `compute_level_bounds`."""
    level = samples[:4].mean(0)
    moved_count = int(np.count_nonzero((level < bounds[0]) | (level > bounds[1])))
    return moved_count <= _MAX_MOVED_CELL_COUNT
