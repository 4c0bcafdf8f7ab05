"""Normalization of orientation, Bayer phase and pixel aspect ratio, shared by all decoders."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rawdet.raw.bayer import resize
from rawdet.raw.frame import (
    SITE_CHANNEL,
    Box,
    RawFrame,
    map_box,
    subsample_to_mosaic,
    validate_frame_size,
)
from rawdet.utils.errors import RawError

BAYER_PATTERNS = ("RGGB", "GRBG", "GBRG", "BGGR")

ORIENTATION_TO_FLIP = {1: 0, 2: 1, 3: 3, 4: 2, 5: 4, 6: 6, 7: 7, 8: 5}
"""EXIF orientation to LibRaw's flip bits: 1 mirrors columns, 2 mirrors rows, 4 then transposes."""

_MONO_COLOR_MATRIX = (0.25, 0.5, 0.25) * 3


def build_upright_frame(
    source: object,
    pixels: np.ndarray,
    layout: str,
    black: Sequence[float],
    white: float,
    flip: int = 0,
    camera_crops: Sequence[Box] = (),
    **metadata: Any,
) -> RawFrame:
    """Build an upright RGGB frame whose mosaic is a view of `pixels`.

    At most one row or column is dropped at each edge, to align the Bayer phase.

    Args:
        source: what error messages name, usually the file's path.
        pixels: (H, W) counts of the visible area, in the stored orientation.
        layout: a Bayer layout; "mono"; or "linear" for (H, W, 3) pixels or their RGGB samples.
        black: the black level at each position of the stored 2×2 cell, in row-major order.
        white: the white level, in counts.
        flip: LibRaw's flip bits; see `ORIENTATION_TO_FLIP`.
        camera_crops: boxes in the coordinates of `pixels`.
        **metadata: further `RawFrame` fields.

    Raises:
        RawError: if the size is out of range, or a black level is not below `white`.
    """
    height, width = pixels.shape[:2]
    validate_frame_size(source, height, width)
    if not max(black) < white:
        raise RawError(f"{source}: black level {max(black):g} is not below white level {white:g}")
    if pixels.ndim == 3:
        pixels = subsample_to_mosaic(pixels, np.reshape(SITE_CHANNEL, (2, 2)))
    if layout == "mono":
        metadata |= {
            "white_balance": (1.0,) * 3,
            "daylight_balance": None,
            "color_matrix": _MONO_COLOR_MATRIX,
        }

    cell = np.arange(4).reshape(2, 2)
    crops = list(dict.fromkeys(camera_crops))
    if flip & 1:
        pixels = pixels[:, ::-1]
        crops = [(width - x1, y0, width - x0, y1) for x0, y0, x1, y1 in crops]
        cell = np.roll(cell, width - 1, axis=1)
    if flip & 2:
        pixels = pixels[::-1]
        crops = [(x0, height - y1, x1, height - y0) for x0, y0, x1, y1 in crops]
        cell = np.roll(cell, height - 1, axis=0)
    if flip & 4:
        pixels = pixels.T
        cell = cell.T
        crops = [(y0, x0, y1, x1) for x0, y0, x1, y1 in crops]
        height, width = width, height

    if layout in BAYER_PATTERNS:
        red_index = layout.index("R")
    elif layout == "linear":
        red_index = 0
    else:  # monochrome has no Bayer phase, so the origin stays at the top-left pixel
        red_index = cell[0, 0]
    top, left = np.argwhere(cell == red_index)[0].tolist()
    bottom = height - (height - top) % 2
    right = width - (width - left) % 2
    return RawFrame(
        mosaic=pixels[top:bottom, left:right],
        black=tuple(float(black[int(i)]) for i in np.roll(cell, (top, left), axis=(0, 1)).flat),
        white=float(white),
        sensor_size=(height, width),
        window=(left, top, right, bottom),
        camera_crops=tuple(crops),
        layout=layout,
        **metadata,
    )


def correct_pixel_aspect(source: object, frame: RawFrame, aspect: float) -> RawFrame:
    """Stretch a frame to square pixels, as the camera does for its JPEG.

    Args:
        source: what error messages name, usually the file's path.
        frame: an upright, full-resolution frame.
        aspect: a pixel's width divided by its height.
    """
    if abs(aspect - 1) < 0.005:
        return frame
    scale = (max(1 / aspect, 1), max(aspect, 1))
    height, width = (
        round(length * factor) for length, factor in zip(frame.sensor_size, scale, strict=True)
    )
    rows, columns = (
        int(length * factor) // 2 * 2
        for length, factor in zip(frame.mosaic.shape, scale, strict=True)
    )
    validate_frame_size(source, height, width)

    def stretch_box(box: Box) -> Box:
        return map_box(box, frame.sensor_box, (0, 0, width, height))

    # Use an integer window, so that mosaic pixels align with sensor pixels, as in other files.
    left, top = map(round, stretch_box(frame.window)[:2])
    rows = min(rows, (height - top) // 2 * 2)
    columns = min(columns, (width - left) // 2 * 2)
    window = (left, top, left + columns, top + rows)
    region = map_box(window, stretch_box(frame.window), frame.mosaic_box)
    return replace(
        resize(frame, (rows, columns), region),
        sensor_size=(height, width),
        window=window,
        camera_crops=tuple(map(stretch_box, frame.camera_crops)),
    )
