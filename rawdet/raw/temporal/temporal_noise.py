"""An upper bound on a frame's noise, from what the earlier frames cannot predict.

Within one frame, dense texture and noise look alike. Only the texture recurs in the next frame.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rawdet.raw.temporal.planes import unpack_planes

_PATCH_SIZE = 12  # in Bayer cells
_PATCHES_PER_AXIS = 5
_FILTER_SIZE = 5  # in pixels; covers the rounding of the flow to cells, and its error
_WINDOW_SIZE = _PATCH_SIZE + 2  # a patch with a margin of one cell for the filter


def measure_unpredictable_variance(
    planes: np.ndarray, history_planes: np.ndarray, flow: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Predict evenly spaced green patches from the history, each with its own linear filter.

    The filter is fitted by least squares, so it absorbs subpixel motion and any change of gain.

    Args:
        planes: (H/2, W/2, 4) float32 linear R, G, G and B of the new frame.
        history_planes: those of the earlier frames, not aligned.
        flow: (H/2, W/2, 2) x, y offsets from `planes` to `history_planes`, in cells.

    Returns:
        The (patches,) mean level and residual variance. Constant patches are omitted.
    """
    max_corner = np.subtract(planes.shape[:2], _WINDOW_SIZE)
    grid = np.indices((_PATCHES_PER_AXIS,) * 2).reshape(2, -1).T
    corners = grid * max_corner // (_PATCHES_PER_AXIS - 1)
    offsets = np.rint(flow[*(corners + _WINDOW_SIZE // 2).T]).astype(int)[:, ::-1]
    history_windows = _extract_windows(history_planes, (corners + offsets).clip(0, max_corner))
    mosaics = np.stack(
        [unpack_planes(window, (2 * _WINDOW_SIZE,) * 2) for window in history_windows]
    )
    # Each neighborhood is centered on the green site of a red row.
    neighborhoods = sliding_window_view(mosaics, (1, _FILTER_SIZE, _FILTER_SIZE))[:, 0::2, 1::2]
    predictors = neighborhoods.reshape(len(corners), _PATCH_SIZE**2, -1).astype(np.float64)
    targets = _extract_windows(planes, corners)[:, 1:-1, 1:-1, 1].reshape(len(corners), -1, 1)
    level = targets.mean((1, 2), np.float64)
    targets = targets - level[:, None, None]
    predictors -= predictors.mean(1, keepdims=True)
    gram = predictors.mT @ predictors
    gram += np.eye(_FILTER_SIZE**2) * (1e-9 * gram.max((1, 2), keepdims=True) + 1e-30)
    residuals = targets - predictors @ np.linalg.solve(gram, predictors.mT @ targets)
    variance = (residuals**2).sum((1, 2)) / (_PATCH_SIZE**2 - _FILTER_SIZE**2 - 1)
    has_variation = np.ptp(targets, (1, 2)) > 0
    return level[has_variation], variance[has_variation]


def _extract_windows(planes: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return the (N, S, S, 4) windows of `planes` whose top-left (y, x) are `corners`."""
    return np.stack([planes[y : y + _WINDOW_SIZE, x : x + _WINDOW_SIZE] for y, x in corners])
