"""Estimation of a sensor's layout and levels from its pixels, as a draft for the user to verify."""

from __future__ import annotations

from typing import Any

import numpy as np

from rawdet.raw.cfa import RGB_LAYOUT
from rawdet.raw.sensor.packing import PACKINGS

_COMMON_BIT_DEPTHS = (8, 10, 12, 14, 16, 20, 24, 32)
_COMMON_BLACK_LEVELS = (16, 32, 50, 64, 128, 168, 200, 240, 256, 512, 800, 1024, 2048, 3200, 4096)
_MAX_BLOCKS_PER_AXIS = 100
_MAX_TILES_PER_BLOCK_AXIS = 4
_RED_BLUE_SWAPPED_LAYOUTS = {"RGGB": "BGGR", "GRBG": "GBRG"}


def estimate_sensor_config(counts: np.ndarray, known_fields: dict[str, Any]) -> dict[str, Any]:
    """Estimate `layout`, `black` and `white` from one frame.

    Args:
        counts: the (H, W) mosaic as stored.
        known_fields: `Sensor` fields that are already known. They override the estimates.

    Returns:
        The estimates merged with `known_fields`.
    """
    tiles = _sample_mean_tiles(counts)
    max_value = float(counts.max())
    packing_spec = PACKINGS.get(known_fields.get("packing", ""))
    if packing_spec and packing_spec.bit_fields:
        bit_depth = packing_spec.bits
    else:
        sufficient_depths = (bits for bits in _COMMON_BIT_DEPTHS if max_value < 2**bits)
        bit_depth = next(sufficient_depths, _COMMON_BIT_DEPTHS[-1])
    is_normalized = counts.dtype.kind == "f" and max_value <= 4
    white = 1 if is_normalized else 2**bit_depth - 1
    # Use block means, because noise spreads dark pixels above and below the black level.
    dark_level = float(np.quantile(tiles.mean((2, 3)), 0.002))
    black_candidates = (
        level
        for level in _COMMON_BLACK_LEVELS
        if 0.95 * level <= dark_level <= 1.3 * level and level <= (white + 1) / 8
    )
    black = max(black_candidates, default=0)
    return {"layout": _estimate_layout(tiles), "black": black, "white": white, **known_fields}


def _sample_mean_tiles(counts: np.ndarray) -> np.ndarray:
    """Return (h, w, 4, 4): the mean 4×4 tile of evenly spaced blocks, which suppresses texture."""
    tile_count = min(_MAX_TILES_PER_BLOCK_AXIS, min(counts.shape) // 4)
    block_size = 4 * tile_count
    row_count, column_count = (size // block_size for size in counts.shape)
    blocks = counts[: block_size * row_count, : block_size * column_count].reshape(
        row_count, tile_count, 4, column_count, tile_count, 4
    )
    row_step = -(-row_count // _MAX_BLOCKS_PER_AXIS)
    column_step = -(-column_count // _MAX_BLOCKS_PER_AXIS)
    return blocks[::row_step, :, :, ::column_step].mean((1, 4), dtype=np.float64).swapaxes(1, 2)


def _estimate_layout(tiles: np.ndarray) -> str:
    """Estimate the layout from the green positions. Red and blue cannot be distinguished."""

    def is_green_on_antidiagonal(cells: np.ndarray) -> bool:
        # The two greens are the diagonal whose values differ least.
        diagonal_differences = np.abs(cells[..., 0, :] - cells[..., 1, ::-1]).mean((0, 1))
        return bool(diagonal_differences.argmin())

    def compute_contrast(cells: np.ndarray) -> float:
        return np.abs(np.diff(cells, axis=2)).mean() + np.abs(np.diff(cells, axis=3)).mean()

    # A Bayer filter has a period of two pixels, and Quad Bayer of four. Without a filter, a
    # smooth gradient gives twice as much contrast at the longer period.
    quadrants = tiles.reshape(*tiles.shape[:2], 2, 2, 2, 2)
    bayer_cells = quadrants.mean((2, 4))
    quad_cells = quadrants.mean((3, 5))
    bayer_contrast = compute_contrast(bayer_cells)
    quad_contrast = compute_contrast(quad_cells)
    if bayer_contrast > quad_contrast:
        return "RGGB" if is_green_on_antidiagonal(bayer_cells) else "GRBG"
    if quad_contrast > 5 * bayer_contrast:
        return "quad_RGGB" if is_green_on_antidiagonal(quad_cells) else "quad_GRBG"
    return "mono"


def list_candidate_layouts(layout: str) -> list[str]:
    """Return the layouts to preview: the estimated `layout`, its red-blue swap, then the others."""
    prefix = "quad_" if layout.startswith("quad_") else ""
    bayer_layouts = [prefix + name for pair in _RED_BLUE_SWAPPED_LAYOUTS.items() for name in pair]
    swapped_layout = prefix + _RED_BLUE_SWAPPED_LAYOUTS.get(layout.removeprefix(prefix), layout)
    return list(dict.fromkeys([layout, swapped_layout, *bayer_layouts, "mono"]))


def format_sensor_draft(config: dict[str, Any], min_value: float, max_value: float) -> str:
    """Return the text of a sensor.yaml, with comments that help to verify the estimates.

    Args:
        config: the result of `estimate_sensor_config`.
        min_value: the frame's minimum count.
        max_value: the frame's maximum count.
    """
    if config["layout"] == "mono":
        layout_comment = "unless another layout shows correct colors in the preview"
    elif config["layout"] == RGB_LAYOUT:
        layout_comment = "only if the image is linear, without gamma"
    else:
        swapped_layout = list_candidate_layouts(config["layout"])[1]
        layout_comment = f"or {swapped_layout}, if red and blue look swapped"
    comments = {
        "layout": layout_comment,
        "black": f"the darkest pixel is {min_value:g}; check the data sheet or a dark frame",
        "white": f"the brightest pixel is {max_value:g}",
    }
    lines = ["# Estimated from the pixels. Verify each line."]
    for key, value in config.items():
        comment = f"  # {comments[key]}" if key in comments else ""
        lines.append(f"{key}: {value}{comment}")
    return "\n".join(lines) + "\n"
