"""Statistics that distinguish a stack of frames from the color planes of one frame."""

from __future__ import annotations

import numpy as np

_SIGNIFICANT_RATIO = 1.2
_SIGNIFICANT_Z_SCORE = 5
_SAMPLES_PER_AXIS = 128
MIN_ANALYZED_SIZE = 16
"""In smaller images, noise alone could resemble a pattern."""


class _SampleGrid:
    """A grid of positions in (..., H, W) images. Its step is odd, so it covers every site."""

    def __init__(self, images: np.ndarray, margin: int) -> None:
        self._images = images
        rows, self.columns = (
            np.arange(1, size - margin, size // _SAMPLES_PER_AXIS | 1) for size in images.shape[-2:]
        )
        self.rows = rows[:, None]
        self.values = self.sample_shifted(0, 0)

    def sample_shifted(self, dy: int, dx: int) -> np.ndarray:
        return self._images[..., self.rows + dy, self.columns + dx].astype(np.float64)

    def compute_mean_difference(self, distance: int) -> np.ndarray:
        """Return each image's mean horizontal plus vertical absolute difference at `distance`."""
        horizontal = np.abs(self.sample_shifted(0, distance) - self.values)
        vertical = np.abs(self.sample_shifted(distance, 0) - self.values)
        return (horizontal + vertical).mean((-2, -1))


def _has_positive_mean(values: np.ndarray) -> bool:
    """Return whether the mean of `values` is positive by more than noise could explain."""
    return bool(values.mean() * np.sqrt(values.size) > _SIGNIFICANT_Z_SCORE * values.std())


def _has_nonzero_mean(values: np.ndarray) -> bool:
    return _has_positive_mean(values) or _has_positive_mean(-values)


def has_cfa_pattern(image: np.ndarray, cell_size: int) -> bool:
    """Return whether an (H, W) image shows a color filter array whose period is `cell_size`."""
    if min(image.shape) < MIN_ANALYZED_SIZE:
        return False
    grid = _SampleGrid(image, cell_size)
    # Only in a mosaic do pixels differ more at half a cell than at a full cell.
    half_cell_difference = grid.compute_mean_difference(cell_size // 2)
    if half_cell_difference > _SIGNIFICANT_RATIO * grid.compute_mean_difference(cell_size):
        return True
    # The greens of a Bayer filter form a checkerboard, which averaging recovers from noise.
    mixed_differences = (
        grid.values
        - grid.sample_shifted(0, 1)
        - grid.sample_shifted(1, 0)
        + grid.sample_shifted(1, 1)
    )
    return _has_nonzero_mean(mixed_differences * (-1) ** (grid.rows + grid.columns))


def is_uniform_noise(images: list[np.ndarray]) -> bool:
    """Return whether the (H, W) `images` are noise around one level, with no scene or color."""
    if min(images[0].shape) < MIN_ANALYZED_SIZE:
        return False
    grids = [_SampleGrid(image, 1) for image in images]
    level = np.mean([grid.values for grid in grids])
    return all(
        grid.values.std() > 0
        and not _has_nonzero_mean(grid.values - level)
        and not _has_positive_mean((grid.values - level) * (grid.sample_shifted(0, 1) - level))
        for grid in grids
    )


def are_color_planes(planes: np.ndarray, layout: str) -> bool:
    """Return whether the pixels show that (4, H, W) values are one mosaic's planes, not 4 frames.

    Args:
        planes: the values. If they are too small to analyze or not finite, the result is True.
        layout: the Bayer layout that gives the colors of the planes.
    """
    if min(planes.shape[1:]) < MIN_ANALYZED_SIZE:
        return True
    grid = _SampleGrid(planes, 2)
    samples = grid.values
    if not np.isfinite(samples).all():
        return True  # the caller raises an error for non-finite values
    green_1, green_2 = (index for index, color in enumerate(layout) if color == "G")
    if _resembles_four_frames(grid, green_1, green_2):
        return False
    if all(has_cfa_pattern(plane, 2) for plane in planes):
        return False
    # The green planes are half a pixel apart, so their difference follows the diagonal gradient.
    green_difference = samples[green_1] - samples[green_2]
    dx = 1 if green_1 else -1
    gradient = (grid.sample_shifted(-1, dx) - grid.sample_shifted(1, -dx))[green_2]
    if _has_positive_mean(green_difference * gradient):
        return True
    # Without detail, only the levels remain: the greens are equal, and differ from red and blue.
    color_differences = [samples[layout.index(color)] - samples[green_1] for color in "RB"]
    return all(
        _has_nonzero_mean(difference) and abs(difference.mean()) > 3 * abs(green_difference.mean())
        for difference in color_differences
    )


def _resembles_four_frames(grid: _SampleGrid, green_1: int, green_2: int) -> bool:
    """Return whether four images have statistics that one mosaic's planes cannot have."""

    def compute_mean_deviation(values: np.ndarray) -> float:
        return float(np.abs(values - values.mean()).mean())

    samples = grid.values
    adjacent_difference = grid.compute_mean_difference(1)
    are_mosaics = (adjacent_difference > _SIGNIFICANT_RATIO * grid.compute_mean_difference(2)).any()
    # In one frame, a pixel of the first green plane is midway between two diagonal neighbors of
    # the second green plane, so it differs equally from both.
    aligned_deviation = compute_mean_deviation(samples[green_1] - samples[green_2])
    diagonal_samples = grid.sample_shifted(-1, 1 if green_1 else -1)
    diagonal_deviation = compute_mean_deviation(samples[green_1] - diagonal_samples[green_2])
    are_different_scenes = (
        aligned_deviation > adjacent_difference[green_1] + 0.02 * np.abs(samples[green_1]).mean()
    )
    is_green_duplicated = not aligned_deviation and np.ptp(samples, axis=0).any()
    are_aligned_frames = (
        diagonal_deviation > _SIGNIFICANT_RATIO * aligned_deviation and not is_green_duplicated
    )
    return bool(are_mosaics or are_different_scenes or are_aligned_frames)
