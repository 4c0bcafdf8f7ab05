"""Sensor defects beyond shot and read noise, which become visible in low light."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rawdet.raw.frame import SITES

# In multiples of the read noise.
_MIN_HOT_PIXEL_LEVEL = 10
_MAX_HOT_PIXEL_LEVEL = 1000


@dataclass(frozen=True)
class Defects:
    """The magnitudes of simulated sensor defects. All are zero by default.

    Attributes:
        row_noise: the standard deviation of a per-row offset, in multiples of the read noise.
        black_error: the standard deviation of a per-site black level error, in the same unit.
        hot_pixels: the fraction of sensor pixels that are hot.
    """

    row_noise: float = 0.0
    black_error: float = 0.0
    hot_pixels: float = 0.0

    @classmethod
    def sample_random(cls, rng: np.random.Generator) -> Defects:
        """Sample each magnitude uniformly from 0 to twice its value in `TYPICAL_DEFECTS`."""
        typical_values = (
            TYPICAL_DEFECTS.row_noise,
            TYPICAL_DEFECTS.black_error,
            TYPICAL_DEFECTS.hot_pixels,
        )
        return cls(*(rng.uniform(0, 2, 3) * typical_values).tolist())

    def add_to_mosaic(
        self,
        mosaic: np.ndarray,
        read_noise: float,
        rng: np.random.Generator,
        samples: int = 1,
        sequence_rng: np.random.Generator | None = None,
    ) -> None:
        """Add the defects to a mosaic in place.

        Args:
            mosaic: an (H, W) float array.
            read_noise: the standard deviation for one sensor pixel, on the scale of `mosaic`.
            rng: the random generator.
            samples: the number of sensor pixels averaged into one mosaic pixel.
            sequence_rng: replaces `rng` for the black level error and the hot pixels, which are
                the same in every frame of a sequence.
        """
        if self.row_noise:
            row_offsets = rng.standard_normal((len(mosaic), 1), np.float32)
            # A mosaic row averages sqrt(samples) sensor rows, which divides the variance by that.
            mosaic += row_offsets * np.float32(self.row_noise * read_noise / samples**0.25)
        rng = sequence_rng or rng
        if self.black_error:
            for row, column in SITES:
                site_offset = rng.normal(0, self.black_error * read_noise)
                mosaic[row::2, column::2] += np.float32(site_offset)
        if self.hot_pixels:
            hot_pixel_count = rng.poisson(self.hot_pixels * mosaic.size * samples)
            rows, columns = rng.integers(mosaic.shape, size=(hot_pixel_count, 2)).T
            levels = _MIN_HOT_PIXEL_LEVEL * (
                _MAX_HOT_PIXEL_LEVEL / _MIN_HOT_PIXEL_LEVEL
            ) ** rng.random(hot_pixel_count)
            mosaic[rows, columns] += levels * read_noise / samples


TYPICAL_DEFECTS = Defects(row_noise=0.15, black_error=0.2, hot_pixels=3e-5)
"""Slightly stronger than the defects in a real dark frame of a Raspberry Pi camera."""
