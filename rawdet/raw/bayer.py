"""Geometric transforms of a Bayer mosaic that never mix colors and always return RGGB.

Each transform updates `RawFrame.window`, so sensor coordinates can be recovered after any
sequence of transforms.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np

from rawdet.raw.frame import SITE_CHANNEL, SITES, Box, RawFrame, map_box
from rawdet.utils.errors import RawError

_BAND_PIXELS = 1 << 19  # small enough for a band's partial sums to fit in the CPU cache


def downsample(frame: RawFrame, factor: int) -> RawFrame:
    """Downsample a frame by an integer factor, preserving the Bayer pattern.

    This is the downsampling of the paper. The mosaic is divided into `factor`×`factor` blocks, and
    each block becomes one pixel: the mean of the block's pixels that have the output pixel's
    color. Trailing rows and columns that do not fill a 2×2 cell of blocks are dropped.

    Args:
        frame: the input frame, with an (H, W) mosaic. It is not modified.
        factor: the reduction along each axis, from 1 to min(H, W) // 2.

    Returns:
        A frame with a float32 mosaic of about (H / factor, W / factor), and with `window`,
        `black` and `samples` updated. `frame` itself if `factor` is 1.

    Raises:
        RawError: if `factor` is not an integer in that range.
    """
    height, width = frame.mosaic.shape
    max_factor = min(height, width) // 2
    if factor != int(factor) or not 1 <= factor <= max_factor:
        raise RawError(
            f"cannot downsample {width}×{height} pixels by factor={factor}; "
            f"expected an integer from 1 to {max_factor}"
        )
    if factor == 1:
        return frame
    factor = int(factor)
    height -= height % (2 * factor)
    width -= width % (2 * factor)
    blocks = [get_same_color_offsets(site, factor) for site in SITES]
    return replace(
        frame,
        mosaic=_compute_block_means(frame.mosaic[:height, :width], factor),
        window=map_box((0, 0, width, height), frame.mosaic_box, frame.window),
        black=_compute_block_black_levels(tuple(frame.black), factor),
        samples=tuple(
            count * len(block) for count, block in zip(frame.samples, blocks, strict=True)
        ),
    )


@lru_cache(16)  # the frames of a sequence share their levels
def _compute_block_black_levels(black: tuple[float, ...], factor: int) -> tuple[float, ...]:
    blocks = (get_same_color_offsets(site, factor) for site in SITES)
    return tuple(float(np.mean([black[y % 2 * 2 + x % 2] for y, x in block])) for block in blocks)


def get_same_color_offsets(site: tuple[int, int], factor: int) -> list[tuple[int, int]]:
    """Return the (row, column) offsets of the input pixels that `downsample` averages for a site.

    Args:
        site: the output pixel's (row, column) in its RGGB cell.
        factor: the downsampling factor. Offsets are relative to a cell of 2×2 blocks of this size.
    """
    row, column = site
    return [
        (y, x)
        for y in range(row * factor, (row + 1) * factor)
        for x in range(column * factor, (column + 1) * factor)
        if SITE_CHANNEL[y % 2 * 2 + x % 2] == SITE_CHANNEL[row * 2 + column]
    ]


def _compute_block_means(mosaic: np.ndarray, factor: int) -> np.ndarray:
    """Return the float32 same-color mean of each `factor`×`factor` block."""
    if abs(mosaic.strides[0]) < abs(mosaic.strides[1]):  # transposed view: follow memory order
        return cv2.transpose(_compute_block_means(mosaic.T, factor))
    cell_size = 2 * factor
    height, width = mosaic.shape
    means = np.empty((height // factor, width // factor), np.float32)
    blocks = [get_same_color_offsets(site, factor) for site in SITES]
    taps_by_site = [sorted({(y % 2, x) for y, x in block}) for block in blocks]
    band_height = cell_size * max(1, _BAND_PIXELS // (cell_size * width))
    for top in range(0, height, band_height):
        band = mosaic[top : top + band_height]
        if band.dtype != np.uint16 or int(band.max()) * max(map(len, blocks)) > 0xFFFF:
            band = band.astype(np.float32, copy=False)
        band_means = means[top // factor : (top + band_height) // factor]
        # Sum rows first: those additions are contiguous, and leave less data for the strided ones.
        row_sums = {
            (row, first_row % 2): _sum_arrays(
                [band[y::cell_size] for y in range(first_row, (row + 1) * factor, 2)]
            )
            for row in (0, 1)
            for first_row in (row * factor, row * factor + 1)
        }
        for (row, column), block, taps in zip(SITES, blocks, taps_by_site, strict=True):
            block_sum = _sum_arrays([row_sums[row, parity][:, x::cell_size] for parity, x in taps])
            np.divide(block_sum, np.float32(len(block)), out=band_means[row::2, column::2])
    return means


def _sum_arrays(arrays: list[np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    total = arrays[0] + arrays[1]
    for array in arrays[2:]:
        total += array
    return total


def crop(frame: RawFrame, x: int, y: int, width: int, height: int) -> RawFrame:
    """Crop a frame, preserving the Bayer phase.

    Args:
        frame: the input frame. It is not modified.
        x: the left edge, in mosaic pixels. An odd value is decremented, so the result is RGGB.
        y: the top edge, in mosaic pixels. An odd value is decremented too.
        width: the output width, in mosaic pixels.
        height: the output height, in mosaic pixels.

    Returns:
        A frame with a (height, width) mosaic and an updated `window`. A crop that extends past the
        right or bottom edge is padded by reflection; any other is a view of the input mosaic.
    """
    x -= x % 2
    y -= y % 2
    mosaic = frame.mosaic[y : y + height, x : x + width]
    if mosaic.shape != (height, width):
        padding = ((0, height - mosaic.shape[0]), (0, width - mosaic.shape[1]))
        mosaic = np.pad(mosaic, padding, mode="reflect")
    window = map_box((x, y, x + width, y + height), frame.mosaic_box, frame.window)
    return replace(frame, mosaic=mosaic, window=window)


def flip(frame: RawFrame, horizontal: bool = True) -> RawFrame:
    """Mirror a frame, preserving the Bayer phase.

    If the flipped axis has an even length, the mosaic is also shifted by one pixel, so that the
    result is RGGB.

    Args:
        frame: the input frame. It is not modified.
        horizontal: True to swap left and right, False to swap top and bottom.

    Returns:
        A frame of the same shape. Its `window` is reversed along the flipped axis (x0 > x1 or
        y0 > y1), and includes the shift.
    """
    axis = 1 if horizontal else 0
    length = frame.mosaic.shape[axis]
    last_even_index = (length - 1) // 2 * 2
    box = list(frame.mosaic_box)
    box[1 - axis] = last_even_index + 1
    box[3 - axis] = last_even_index + 1 - length
    mosaic = cv2.flip(frame.mosaic, axis)
    if length % 2 == 0:
        lines = np.moveaxis(mosaic, axis, 0)
        segments = (lines[1:], lines[-2:-1])
        mosaic = np.concatenate([np.moveaxis(segment, 0, axis) for segment in segments], axis)
    window = map_box((box[0], box[1], box[2], box[3]), frame.mosaic_box, frame.window)
    return replace(frame, mosaic=mosaic, window=window)


def resize(frame: RawFrame, size: tuple[int, int], region: Box | None = None) -> RawFrame:
    """Resize a frame, or a region of it, preserving the Bayer pattern.

    `downsample` applies the integer part of a reduction first, so that fine detail does not alias.
    Each Bayer site is then interpolated bilinearly from its own color plane, at its true position.

    Args:
        frame: the input frame. It is not modified.
        size: the output (height, width), in pixels.
        region: the (x0, y0, x1, y1) box to resize, in mosaic pixels. Defaults to the full mosaic.

    Returns:
        A frame with a float32 mosaic of shape `size`, whose `window` is `region` in sensor
        coordinates.
    """
    window = map_box(region or frame.mosaic_box, frame.mosaic_box, frame.window)
    return interpolate_window(downsample_for_window(frame, window, size), window, size)


def downsample_for_window(frame: RawFrame, window: Box, size: tuple[int, int]) -> RawFrame:
    """Downsample by the largest integer factor that keeps `window` at least as large as `size`.

    Args:
        frame: the input frame.
        window: a box in sensor coordinates.
        size: the minimum (height, width) of `window` in the result's mosaic pixels.
    """
    x0, y0, x1, y1 = map_box(window, frame.window, frame.mosaic_box)
    factor = int(min((x1 - x0) / size[1], (y1 - y0) / size[0]) + 1e-9)
    return downsample(frame, max(1, min(factor, min(frame.mosaic.shape) // 2)))


def compute_plane_grid(
    frame: RawFrame, window: Box, size: tuple[int, int], axis: int
) -> tuple[tuple[float, float], float]:
    """Compute the sampling positions of a resized mosaic along one axis.

    Args:
        frame: the frame to sample.
        window: the box to resize, in sensor coordinates.
        size: the output (height, width).
        axis: 0 for rows, 1 for columns.

    Returns:
        The positions of the first even and the first odd output line, and the step between lines
        of one parity. All are in pixels of the half-resolution color planes of `frame`.
    """
    start, end = map_box(window, frame.window, frame.mosaic_box)[1 - axis :: 2]
    step = (end - start) / size[axis]
    even, odd = ((start + (parity + 0.5) * (step - 1)) / 2 for parity in (0, 1))
    return (even, odd), step


def interpolate_window(frame: RawFrame, window: Box, size: tuple[int, int]) -> RawFrame:
    """Interpolate each Bayer site bilinearly from its own color plane, without anti-aliasing.

    Args:
        frame: the frame to sample.
        window: the box to resize, in sensor coordinates.
        size: the (height, width) of the float32 output mosaic.
    """
    origin_y, step_y = compute_plane_grid(frame, window, size, axis=0)
    origin_x, step_x = compute_plane_grid(frame, window, size, axis=1)
    mosaic = np.empty(size, np.float32)
    for row, column in SITES:
        output_plane = mosaic[row::2, column::2]
        input_plane = frame.mosaic[row::2, column::2].astype(np.float32)
        origin = (origin_x[column], origin_y[row])
        output_plane[:] = sample_grid(input_plane, origin, (step_x, step_y), output_plane.shape)
    return replace(frame, mosaic=mosaic, window=window)


def sample_grid(
    image: np.ndarray,
    origin: tuple[float, float],
    step: tuple[float, float],
    size: tuple[int, ...],
    interpolation: int = cv2.INTER_LINEAR,
) -> np.ndarray:
    """Sample an image on a regular grid, replicating its border.

    Args:
        image: an (H, W) or (H, W, C) array.
        origin: the (x, y) of the first sample, with pixel centers at integers.
        step: the (x, y) distance between samples, in pixels.
        size: the output (height, width).
        interpolation: an OpenCV interpolation flag.
    """
    return cv2.warpAffine(
        image,
        np.array([[step[0], 0, origin[0]], [0, step[1], origin[1]]]),
        (size[1], size[0]),
        flags=interpolation | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def crop_and_resize(
    image: np.ndarray,
    source: Box,
    target: Box,
    size: tuple[int, ...],
    interpolation: int = cv2.INTER_LINEAR,
) -> np.ndarray:
    """Resample a box of an ordinary (not mosaicked) image, with anti-aliasing.

    Args:
        image: an (H, W) or (H, W, C) array.
        source: the box that `image` covers.
        target: the box that the output covers, in the same coordinates as `source`.
        size: the output (height, width).
        interpolation: an OpenCV interpolation flag. `INTER_NEAREST` disables anti-aliasing.
    """
    x0, y0, x1, y1 = map_box(target, source, (0, 0, image.shape[1], image.shape[0]))
    step = ((x1 - x0) / size[1], (y1 - y0) / size[0])
    factor = int(min(abs(step[0]), abs(step[1])))
    if factor > 1 and interpolation != cv2.INTER_NEAREST:
        reduced_size = (image.shape[1] // factor, image.shape[0] // factor)
        image = cv2.resize(image, reduced_size, interpolation=cv2.INTER_AREA)
        return crop_and_resize(image, source, target, size, interpolation)
    origin = (x0 + step[0] / 2 - 0.5, y0 + step[1] / 2 - 0.5)
    return sample_grid(image, origin, step, size, interpolation)
