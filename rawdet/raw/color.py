"""Validation and conversion of white balance gains and color matrices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

XYZ_FROM_SRGB = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
MAX_WHITE_BALANCE_GAIN = 16.0
MAX_COLOR_MATRIX_ENTRY = 8.0


def parse_white_balance(gains: Sequence[float]) -> tuple[float, ...] | None:
    """Normalize R, G, B `gains` to G = 1, or return None if they are implausible for a camera."""
    red, green, blue = gains[:3]
    if not 0 < green < np.inf:
        return None
    balance = (red / green, 1.0, blue / green)
    if all(1 / MAX_WHITE_BALANCE_GAIN <= gain <= MAX_WHITE_BALANCE_GAIN for gain in balance):
        return balance
    return None


def parse_color_matrix(matrix: np.ndarray) -> tuple[float, ...] | None:
    """Flatten a (3, 3) camera-to-sRGB matrix to a row-major tuple.

    Returns:
        None if an entry is implausibly large, or if the matrix does not preserve gray (each row
        must sum to about 1).
    """
    if np.abs(matrix).max() <= MAX_COLOR_MATRIX_ENTRY and np.allclose(matrix.sum(1), 1, atol=0.1):
        return tuple(matrix.ravel().tolist())
    return None


def compute_srgb_from_camera(camera_from_xyz: np.ndarray) -> tuple[float, ...] | None:
    """Convert a DNG-style (3, 3) ColorMatrix to the matrix from balanced camera RGB to sRGB.

    Returns:
        Nine entries in row-major order, or None if the matrix is invalid.
    """
    camera_from_srgb = camera_from_xyz @ XYZ_FROM_SRGB
    response_to_white = camera_from_srgb.sum(1, keepdims=True)
    if not (np.isfinite(response_to_white) & (response_to_white > 1e-5)).all():
        return None
    return parse_color_matrix(np.linalg.pinv(camera_from_srgb / response_to_white))


def compute_camera_from_xyz(
    color_matrix: Sequence[float], daylight_balance: Sequence[float]
) -> np.ndarray:
    """Return a DNG-style (3, 3) ColorMatrix. This is the inverse of `compute_srgb_from_camera`.

    Args:
        color_matrix: the row-major matrix from balanced camera RGB to linear sRGB.
        daylight_balance: the camera's R, G, B gains in daylight.
    """
    balanced_from_srgb = np.linalg.inv(np.reshape(color_matrix, (3, 3)))
    camera_from_srgb = balanced_from_srgb / np.array(daylight_balance)[:, None]
    return camera_from_srgb @ np.linalg.inv(XYZ_FROM_SRGB)
