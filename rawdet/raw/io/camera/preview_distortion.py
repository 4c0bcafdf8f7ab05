"""Measuring a camera's distortion correction, by registering its embedded preview to the mosaic.

*Working pixels* are those of the preview after resizing its longer side to `_WORKING_LENGTH`.
"""

from __future__ import annotations

import itertools
from pathlib import Path

import cv2
import numpy as np

from rawdet.raw.frame import Box, RawFrame, map_box
from rawdet.raw.io.camera.embedded_preview import read_embedded_preview
from rawdet.raw.io.reader import has_camera_content

_WORKING_LENGTH = 640
_MIN_PREVIEW_LENGTH = 320
_ASPECT_RATIO_TOLERANCE = 0.015
_GRID_SIZE = 10  # patches along each axis
_PATCH_SIZE = 32  # in working pixels, as are the next three
_SEARCH_RADIUS = 48
_MAX_MATCH_ERROR = 1.0
_MIN_NONLINEAR_SHIFT = 0.5
_MIN_SIGNAL_TO_NOISE = 4
_MIN_CORRELATION = 0.6
_MIN_PEAK_MARGIN = 0.1  # over the second peak, which is as high on an edge or a periodic texture
_MIN_INLIER_COUNT = 16
_MIN_INLIER_FRACTION = 0.7
_LINEAR_TERM_COUNT = 6

# The result by path, size and modification time, because training visits each file many times.
_WARP_CACHE: dict[tuple[Path, int, int], float | None] = {}


def measure_file_lens_warp(path: Path, frame: RawFrame) -> float | None:
    """Apply `measure_lens_warp` to the preview embedded in a file, once per file and process.

    Args:
        path: a RAW file or a frame path.
        frame: its full frame, at any resolution.

    Returns:
        None also if `path` is not a camera file with a preview.
    """
    if not path.is_file():
        return None
    stat = path.stat()
    key = (path, stat.st_size, stat.st_mtime_ns)
    if key not in _WARP_CACHE:
        preview = read_embedded_preview(path, _WORKING_LENGTH) if has_camera_content(path) else None
        _WARP_CACHE[key] = None if preview is None else measure_lens_warp(preview, frame)
    return _WARP_CACHE[key]


def measure_lens_warp(preview: np.ndarray, frame: RawFrame) -> float | None:
    """Return the largest displacement between a preview and the window that it nominally shows.

    Only matched patches count, so the result is a lower bound on the displacement at the corners.

    Args:
        preview: the upright (H, W) luminance of the camera's JPEG.
        frame: the full frame of the same shot, at any resolution.

    Returns:
        The displacement in sensor pixels. It is 0 if an affine transform, such as a crop, explains
        the matches, and None if the images cannot be registered.
    """
    window = _find_preview_window(preview, frame)
    if window is None or min(max(preview.shape), max(frame.mosaic.shape)) < _MIN_PREVIEW_LENGTH:
        return None
    scale = _WORKING_LENGTH / max(preview.shape)
    size = (round(preview.shape[1] * scale), round(preview.shape[0] * scale))
    resized = cv2.resize(preview.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    positions, shifts = _match_patches(
        _normalize_contrast(resized), _normalize_contrast(_render_luminance(frame, window, size))
    )
    max_shift = _fit_max_shift(positions, shifts)
    return None if max_shift is None else max_shift * (window[2] - window[0]) / size[0]


def _find_preview_window(preview: np.ndarray, frame: RawFrame) -> Box | None:
    """Return the first recorded crop, or else the sensor box, with the preview's aspect ratio."""
    height, width = preview.shape
    for x0, y0, x1, y1 in (*frame.camera_crops, frame.sensor_box):
        if abs((x1 - x0) * height / ((y1 - y0) * width) - 1) <= _ASPECT_RATIO_TOLERANCE:
            return (x0, y0, x1, y1)
    return None


def _render_luminance(frame: RawFrame, window: Box, size: tuple[int, int]) -> np.ndarray:
    """Return the gamma-encoded luminance of `window`, resized to the (width, height) `size`."""
    height, width = (length // 2 for length in frame.mosaic.shape)
    cells = frame.linear()[: 2 * height, : 2 * width]
    luminance = cv2.resize(cells, (width, height), interpolation=cv2.INTER_AREA)
    cell_window = map_box((0, 0, 2 * width, 2 * height), frame.mosaic_box, frame.window)
    x0, y0, x1, y1 = map_box(cell_window, window, (0, 0, *size))
    reduced_size = (round(abs(x1 - x0)), round(abs(y1 - y0)))
    luminance = cv2.resize(luminance, reduced_size, interpolation=cv2.INTER_AREA)
    x_scale = (x1 - x0) / reduced_size[0]
    y_scale = (y1 - y0) / reduced_size[1]
    # OpenCV's coordinates refer to pixel centers, and a box's to pixel edges.
    matrix = np.array([[x_scale, 0, x0 + (x_scale - 1) / 2], [0, y_scale, y0 + (y_scale - 1) / 2]])
    luminance = cv2.warpAffine(luminance, matrix, size, borderMode=cv2.BORDER_REPLICATE)
    return 255 * np.sqrt(luminance.clip(min=0))


def _normalize_contrast(image: np.ndarray) -> np.ndarray:
    """Band-pass `image` and equalize its local contrast, to remove the camera's tone curve."""
    detail = cv2.GaussianBlur(image, (0, 0), 1) - cv2.GaussianBlur(image, (0, 0), 3)
    return detail / np.sqrt(cv2.blur(detail * detail, (15, 15)) + 0.01)


def _match_patches(preview: np.ndarray, rendering: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Locate a grid of `preview` patches in `rendering`, and omit the ambiguous ones.

    Returns:
        The (N, 2) x, y patch centers relative to the image center, and their (N, 2) shifts, in
        working pixels.
    """
    image_size = np.array(preview.shape[::-1])
    margin = _PATCH_SIZE // 4
    grid = np.linspace(margin, image_size - _PATCH_SIZE - margin, _GRID_SIZE).astype(int)
    positions = []
    shifts = []
    for x, y in itertools.product(*grid.T.tolist()):
        left = max(0, x - _SEARCH_RADIUS)
        top = max(0, y - _SEARCH_RADIUS)
        extent = _PATCH_SIZE + _SEARCH_RADIUS
        correlation = cv2.matchTemplate(
            rendering[top : y + extent, left : x + extent],
            preview[y : y + _PATCH_SIZE, x : x + _PATCH_SIZE],
            cv2.TM_CCOEFF_NORMED,
        )
        if peak := _find_unique_peak(correlation):
            positions.append((x, y) + (_PATCH_SIZE - image_size) / 2)
            shifts.append((left + peak[0] - x, top + peak[1] - y))
    return np.reshape(positions, (-1, 2)), np.reshape(shifts, (-1, 2))


def _find_unique_peak(correlation: np.ndarray) -> tuple[float, float] | None:
    """Return the subpixel (x, y) of the maximum, or None if it is weak or ambiguous."""
    _, peak, _, (x, y) = cv2.minMaxLoc(correlation)
    height, width = correlation.shape
    if peak < _MIN_CORRELATION or not (0 < x < width - 1 and 0 < y < height - 1):
        return None
    background = correlation.copy()
    background[max(0, y - 3) : y + 4, max(0, x - 3) : x + 4] = -1
    if peak - background.max() < _MIN_PEAK_MARGIN:
        return None
    x_offset, y_offset = (
        float((after - before) / (2 * max(2 * peak - before - after, 1e-6)))  # a parabola's vertex
        for before, _, after in (correlation[y, x - 1 : x + 2], correlation[y - 1 : y + 2, x])
    )
    return x + x_offset, y + y_offset


def _fit_max_shift(positions: np.ndarray, shifts: np.ndarray) -> float | None:
    """Fit an affine transform plus a radial polynomial to the results of `_match_patches`.

    Returns:
        The largest fitted shift in working pixels, 0 if the radial terms are insignificant, or None
        if too few matches fit.
    """
    points = positions / (_WORKING_LENGTH / 2)
    radius_squared = (points**2).sum(1, keepdims=True)
    terms = [
        np.outer(term, axis) for term in (*points.T, np.ones(len(points))) for axis in np.eye(2)
    ]
    design = np.stack([*terms, points * radius_squared, points * radius_squared**2], axis=-1)
    min_count = max(_MIN_INLIER_COUNT, _MIN_INLIER_FRACTION * len(points))
    while len(shifts) >= min_count:
        fitted = _fit_least_squares(design, shifts)
        errors = np.linalg.norm(shifts - fitted, axis=1)
        if errors.max() <= _MAX_MATCH_ERROR:
            affine = _fit_least_squares(design[..., :_LINEAR_TERM_COUNT], shifts)
            nonlinear_shift = np.linalg.norm(fitted - affine, axis=1).max()
            noise = np.sqrt(np.mean(errors**2))
            if nonlinear_shift < max(_MIN_NONLINEAR_SHIFT, _MIN_SIGNAL_TO_NOISE * noise):
                return 0.0
            return float(np.linalg.norm(fitted, axis=1).max())
        design = np.delete(design, errors.argmax(), axis=0)
        shifts = np.delete(shifts, errors.argmax(), axis=0)
    return None


def _fit_least_squares(design: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Return the combination of the (N, 2, K) `design` terms nearest to the (N, 2) `shifts`."""
    return design @ np.linalg.lstsq(design.reshape(shifts.size, -1), shifts.ravel(), rcond=None)[0]
