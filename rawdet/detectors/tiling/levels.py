"""The pixels of a pyramid's levels: RGB images from one rendering, or mosaics."""

from __future__ import annotations

import itertools
from dataclasses import replace

import cv2
import numpy as np

from rawdet.detectors.base import RegionRenderer
from rawdet.detectors.tiling.pyramid import Shape
from rawdet.raw.bayer import downsample
from rawdet.raw.frame import SITES, RawFrame
from rawdet.raw.resampling import ResamplePlan, plan_resampling, round_to_even_size

_BLOCK_SIZE = 1536  # in source pixels; bounds the front-end's memory
_REGION_ALIGNMENT = 16
_BALANCE_SAMPLE_COUNT = 128  # along the short edge


def compute_level_shape(shape: tuple[int, ...], factor: float) -> Shape:
    """Return the even (height, width) of an image of `shape` that is shrunk by `factor`."""
    return round_to_even_size(shape[0] / factor), round_to_even_size(shape[1] / factor)


def render_level(render_region: RegionRenderer, source_shape: Shape, shape: Shape) -> np.ndarray:
    """Render and shrink an image block by block, so that it is never in memory at full size.

    Args:
        render_region: returns any region of the source.
        source_shape: the source's (height, width).
        shape: the output's (height, width).

    Returns:
        (H, W, 3) uint8 if the source is uint8, and otherwise float16.
    """
    image = None
    for (source_rows, rows), (source_columns, columns) in itertools.product(
        *map(_split_axis, source_shape, shape)
    ):
        block = render_region(source_rows, source_columns)
        is_uint8 = block.dtype == np.uint8
        if image is None:
            image = np.empty((*shape, 3), np.uint8 if is_uint8 else np.float16)
        image[rows, columns] = cv2.resize(
            block if is_uint8 else np.ascontiguousarray(block, np.float32),
            (columns.stop - columns.start, rows.stop - rows.start),
            interpolation=cv2.INTER_AREA,
        )
    assert image is not None
    return image


def _split_axis(source_length: int, length: int) -> list[tuple[slice, slice]]:
    """Return each block's source slice and output slice, which agree to half an output pixel."""
    edges = [*range(0, source_length - _REGION_ALIGNMENT, _BLOCK_SIZE)] or [0]
    spans = [
        (
            slice(start, stop),
            slice(*(round(edge * length / source_length) for edge in (start, stop))),
        )
        for start, stop in itertools.pairwise([*edges, source_length])
    ]
    return [span for span in spans if span[1].stop > span[1].start]


def make_array_renderer(image: np.ndarray) -> RegionRenderer:
    """Return a `RegionRenderer` that slices the (H, W, 3) `image`."""
    return lambda rows, columns: image[rows, columns]


def plan_mosaic_level(frame: RawFrame, factor: float) -> ResamplePlan:
    """Plan the even-sized mosaic that is `factor` times smaller than that of `frame`."""
    binning = max(1, min(int(factor), min(frame.mosaic.shape) // 2))
    binned = downsample(frame, binning)
    shape = compute_level_shape(binned.mosaic.shape, factor / binning)
    return plan_resampling(binned, binned.window, shape)


def fill_white_balance(frame: RawFrame) -> RawFrame:
    """Return `frame` with an estimated white balance if it has none, for its tiles to share."""
    if frame.white_balance or frame.daylight_balance:
        return frame
    factor = max(1, min(frame.mosaic.shape) // _BALANCE_SAMPLE_COUNT)
    linear = downsample(frame, factor).linear().clip(min=0)
    red, green, _, blue = (
        float(np.sqrt(np.square(linear[row::2, column::2]).mean())) + 1e-12 for row, column in SITES
    )
    gains = np.clip([green / red, 1.0, green / blue], 1 / 3, 3)
    return replace(frame, white_balance=tuple(gains.tolist()))
