"""`RawFrame`, which decoders, the simulator and the cache return, and coordinate mapping."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rawdet.utils.errors import RawError

Box = tuple[float, float, float, float]
"""(x0, y0, x1, y1) along pixel edges, so a full W×H frame is (0, 0, W, H)."""

SITES = ((0, 0), (0, 1), (1, 0), (1, 1))
"""(row, column) of R, G, G and B in a cell. Every per-site tuple has this order."""

SITE_CHANNEL = (0, 1, 1, 2)
"""The RGB channel index of each site."""

MAX_FRAME_PIXELS = 250_000_000
MIN_FRAME_SIZE = 4


def subsample_to_mosaic(planes: np.ndarray, cell_channels: np.ndarray) -> np.ndarray:
    """Return an (H, W) mosaic that keeps one channel of `planes` at each pixel.

    Args:
        planes: an (H, W, 3) image.
        cell_channels: (2, 2) indices of the channel to keep at each site.
    """
    mosaic = np.empty(planes.shape[:2], planes.dtype)
    for row, column in SITES:
        mosaic[row::2, column::2] = planes[row::2, column::2, cell_channels[row, column]]
    return mosaic


def validate_frame_size(source: object, height: int, width: int) -> None:
    """Raise `RawError` if a frame is too large or too small to decode.

    Args:
        source: what the error message names, usually the file's path.
        height: the frame's height, in pixels.
        width: the frame's width, in pixels.
    """
    if height * width > MAX_FRAME_PIXELS:
        raise RawError(
            f"{source}: {width}×{height} pixels is above the limit of "
            f"{MAX_FRAME_PIXELS // 10**6} MP"
        )
    if min(height, width) < MIN_FRAME_SIZE:
        raise RawError(
            f"{source}: {width}×{height} pixels is too small to be a frame; "
            f"expected at least {MIN_FRAME_SIZE}×{MIN_FRAME_SIZE}"
        )


@dataclass(frozen=True, eq=False)
class RawFrame:
    """An upright RGGB Bayer mosaic, with the metadata needed to interpret it.

    `read_raw` and `read_frames` convert every file to this form, whatever its orientation and
    color filter array. Fields cannot be reassigned; transforms return a new frame.

    *Sensor coordinates* are pixels of the upright, full-resolution visible area. A box is
    (x0, y0, x1, y1) along pixel edges. A *site* is one position of the 2×2 Bayer cell, and
    per-site tuples are in R, G, G, B order. *Counts* are the sensor's digital values.

    Attributes:
        mosaic: (H, W) counts. The dtype is uint16, or float32 if the values were averaged or
            corrected, or exceed 16 bits.
        black: the black level of each site, in counts.
        white: the white (full-scale) level, in counts.
        sensor_size: the (height, width) of the upright, full-resolution visible area.
        window: the box that `mosaic` covers, in sensor coordinates. x0 > x1 or y0 > y1 means that
            the mosaic is mirrored along that axis.
        camera_crops: every crop that the file records, as boxes in sensor coordinates. The first is
            the crop of the camera's JPEG.
        saturation: the counts at which the sensor clips, if the file gives a level below `white`.
        white_balance: the as-shot R, G, B gains with G = 1, or None if unknown.
        daylight_balance: the daylight R, G, B gains with G = 1, or None if unknown.
        color_matrix: the 3×3 matrix from white-balanced camera RGB to linear sRGB, as nine entries
            in row-major order, or None if unknown.
        noise: (a, b) such that one sensor pixel at level x, on the scale of `linear()`, has
            variance a·x + b. None if unknown.
        is_noise_measured: True if `noise` was estimated from the pixels, False if it comes from the
            file or its sensor config.
        samples: for each site, the number of sensor pixels averaged into one mosaic pixel.
        layout: the layout of the original file, such as "GBRG", "RCCB", "X-Trans", "mono" or
            "linear". `mosaic` is in RGGB order regardless.
        lens_warp: the maximum displacement, in sensor pixels, of the distortion correction that the
            file records. `mosaic` is not corrected, but a JPEG of the same shot usually is.
        has_turned_crop: True if the file also records a crop that is not axis-aligned, such as a
            straightened one. That crop is not in `camera_crops`.
    """

    mosaic: np.ndarray
    black: tuple[float, ...]
    white: float
    sensor_size: tuple[int, int]
    window: Box
    camera_crops: tuple[Box, ...] = ()
    saturation: float | None = None
    white_balance: tuple[float, ...] | None = None
    daylight_balance: tuple[float, ...] | None = None
    color_matrix: tuple[float, ...] | None = None
    noise: tuple[float, float] | None = None
    is_noise_measured: bool = False
    samples: tuple[int, ...] = (1, 1, 1, 1)
    layout: str = "RGGB"
    lens_warp: float = 0.0
    has_turned_crop: bool = False

    def linear(self, overwrite: bool = False) -> np.ndarray:
        """Return the mosaic normalized so that `black` is 0 and `white` is 1.

        Args:
            overwrite: allow the result to reuse the memory of `mosaic`, which must not be read
                afterwards.

        Returns:
            An (H, W) float32 array. It is not clipped, so noise can be negative.
        """
        black = self.tile_site_values(self.black)
        dynamic_range = np.float32(self.white) - black
        reuses_memory = overwrite and self.mosaic.dtype == np.float32 and self.mosaic.flags.carray
        linear = self.mosaic if reuses_memory else np.empty(self.mosaic.shape, np.float32)
        for row in (0, 1):
            np.subtract(self.mosaic[row::2], black[row], out=linear[row::2])
            linear[row::2] /= dynamic_range[row]
        return linear

    def color(self) -> np.ndarray:
        """Return the color metadata in the form that a front-end takes.

        Returns:
            A (4, 3) float32 array. Row 0 is `white_balance`, or else `daylight_balance`; rows 1 to
            3 are `color_matrix`. Unknown values are zeros.
        """
        gains = self.white_balance or self.daylight_balance or (0,) * 3
        matrix = self.color_matrix or (0,) * 9
        return np.array(gains + matrix, np.float32).reshape(4, 3)

    def tile_site_values(self, site_values: tuple[float, ...]) -> np.ndarray:
        """Tile per-site values along an even and an odd mosaic row.

        Args:
            site_values: four values in R, G, G, B order, such as `black`.

        Returns:
            A (2, W) float32 array, whose row `i` broadcasts against `mosaic[i::2]`.
        """
        width = self.mosaic.shape[1]
        cell = np.array(site_values, np.float32).reshape(2, 2)
        return np.tile(cell, (1, (width + 1) // 2))[:, :width]

    @property
    def sensor_box(self) -> Box:
        """The full visible area, as a box in sensor coordinates."""
        return (0, 0, self.sensor_size[1], self.sensor_size[0])

    @property
    def mosaic_box(self) -> Box:
        """The full mosaic, as a box in mosaic pixels."""
        return (0, 0, self.mosaic.shape[1], self.mosaic.shape[0])


def map_points(points: ArrayLike, source: Box, target: Box) -> np.ndarray:
    """Apply the scale and translation that maps the box `source` onto the box `target`.

    Args:
        points: (..., 2k) interleaved x, y coordinates, such as (N, 4) boxes.
        source: a box in the coordinates of `points`.
        target: the same box in the output coordinates.

    Returns:
        A float64 array with the shape of `points`.
    """
    points = np.asarray(points, np.float64)
    source_origin = np.array(source[:2])
    target_origin = np.array(target[:2])
    scale = (target[2:] - target_origin) / (source[2:] - source_origin)
    return ((points.reshape(-1, 2) - source_origin) * scale + target_origin).reshape(points.shape)


def map_box(box: Box, source: Box, target: Box) -> Box:
    """Apply `map_points`, with the same `source` and `target`, to the corners of `box`."""
    x0, y0, x1, y1 = map_points(np.array(box), source, target).tolist()
    return (x0, y0, x1, y1)
