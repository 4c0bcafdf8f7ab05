"""The margins that make neighboring regions of a frame agree. Does not import torch."""

from __future__ import annotations

REGION_MARGIN = 96
"""In mosaic pixels. It exceeds the receptive field radius of every built-in front-end."""


def add_region_margin(
    rows: slice, columns: slice, shape: tuple[int, ...]
) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
    """Extend a region by `REGION_MARGIN` on each side, within its frame.

    Args:
        rows: the region's rows, starting at a multiple of 16.
        columns: the region's columns, starting at a multiple of 16.
        shape: the frame's even (height, width).

    Returns:
        The row and column slices of the extended region in the frame, which have even lengths, and
        those of the original region in the extended one.
    """
    outer_slices = []
    inner_slices = []
    for span, length in zip((rows, columns), shape, strict=True):
        start, stop, _ = span.indices(length)
        outer_start = max(0, start - REGION_MARGIN)
        outer_slices.append(slice(outer_start, min(length, stop + stop % 2 + REGION_MARGIN)))
        inner_slices.append(slice(start - outer_start, stop - outer_start))
    return (outer_slices[0], outer_slices[1]), (inner_slices[0], inner_slices[1])
