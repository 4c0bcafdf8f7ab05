"""Detection of counts that were decoded with the wrong byte order."""

from __future__ import annotations

import numpy as np

_SAMPLES_PER_AXIS = 48
_MIN_ANALYZED_SIZE = 16
_MIN_ROUGHNESS_RATIO = 4


def has_swapped_bytes(counts: np.ndarray, bytes_per_pixel: int) -> bool:
    """Return whether reversing each pixel's bytes gives a much smoother image.

    Args:
        counts: an (H, W) mosaic of unsigned integers.
        bytes_per_pixel: the stored size of one count.
    """
    if bytes_per_pixel < 2 or min(counts.shape) < _MIN_ANALYZED_SIZE:
        return False
    rows, columns = (np.arange(0, size - 2, size // _SAMPLES_PER_AXIS | 1) for size in counts.shape)
    samples = np.array(
        [counts[rows[:, None] + dy, columns + dx] for dy, dx in ((0, 0), (0, 2), (2, 0))], np.int64
    )
    differences = np.abs(samples[1:] - samples[0])
    # Swapping also reduces the differences of left-aligned counts, whose low byte is padding, and
    # may reduce those of a synthetic image with a few levels.
    if np.isin(samples & 0xFF, (0, 0xFF)).mean() > 0.5 or differences.astype(bool).mean() < 0.5:
        return False
    swapped = samples.astype(np.uint64).byteswap() >> np.uint64(64 - 8 * bytes_per_pixel)
    swapped_differences = np.abs(swapped[1:].astype(np.float64) - swapped[0])
    return bool(differences.mean() > _MIN_ROUGHNESS_RATIO * swapped_differences.mean())
