"""Color filter arrays (CFAs), and parsing of their layout names."""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from rawdet.raw.orientation import BAYER_PATTERNS

X_TRANS_PATTERN = "GGRGGBGGBGGRBRGRBGGGBGGRGGRGGBRBGBRG"
RGB_LAYOUT = "RGB"
"""The layout of a demosaiced linear image, which has all three colors at every pixel."""


@dataclass(frozen=True)
class BroadbandFilter:
    """A 2×2 CFA with wider passbands than Bayer's, decoded as a Bayer CFA with other primaries.

    Attributes:
        color_names: the filter colors at the red, green and blue sites.
        rgb_weights: for each filter color, the fractions of white-balanced R, G and B in its
            response, assuming ideal dyes in daylight.
        gains: per-color gains that raise each response, relative to the second color, to at least
            the level that it has in a Bayer sensor.
    """

    color_names: tuple[str, str, str]
    rgb_weights: tuple[tuple[float, float, float], ...]
    gains: tuple[float, float, float]

    @property
    def color_matrix(self) -> tuple[float, ...]:
        """The row-major 3×3 matrix from balanced filter responses to linear RGB."""
        return tuple(np.linalg.inv(self.rgb_weights).ravel().tolist())


# Clear is R + G + B, yellow R + G and cyan G + B, where daylight gives R, G, B = 0.47, 1, 0.59.
_BROADBAND_FILTERS = (
    BroadbandFilter(("R", "C", "B"), ((1, 0, 0), (0.23, 0.48, 0.29), (0, 0, 1)), (2, 1, 2)),
    BroadbandFilter(("R", "Y", "Cy"), ((1, 0, 0), (0.32, 0.68, 0), (0, 0.63, 0.37)), (1.5, 1, 1)),
    # Green and blue are not separable, so each is assigned the full non-red response.
    BroadbandFilter(("R", "C", "C"), ((1, 0, 0), (0.23, 0.77, 0), (0.23, 0, 0.77)), (2, 1, 1)),
)
BROADBAND_PATTERNS = {
    "".join(color_filter.color_names["RGB".index(color)] for color in bayer_layout): (
        color_filter,
        bayer_layout,
    )
    for color_filter in _BROADBAND_FILTERS
    for bayer_layout in BAYER_PATTERNS
}
"""Maps a layout such as "CRBC" to its filter and the Bayer layout with red at the same site."""


def get_cell_channels(layout: str) -> np.ndarray:
    """Convert a layout of n² letters, in row-major order, to (n, n) RGB channel indices."""
    return np.reshape(["RGB".index(color) for color in layout], (math.isqrt(len(layout)), -1))


def _format_cell(cell: np.ndarray) -> str:
    return "".join("RGB"[color] for color in cell.flat)


def shift_layout(layout: str, top: int, left: int) -> str:
    """Return the layout of the same CFA as seen from another origin.

    Args:
        layout: the letters of a square cell, in row-major order.
        top: the row of the new origin.
        left: the column of the new origin.
    """
    return _format_cell(np.roll(get_cell_channels(layout), (-top, -left), (0, 1)))


_QUAD_BAYER_LAYOUTS = {
    f"quad_{bayer_layout}": _format_cell(get_cell_channels(bayer_layout).repeat(2, 0).repeat(2, 1))
    for bayer_layout in BAYER_PATTERNS
}
REMOSAIC_PATTERNS = {
    shift_layout(layout, top, left): name
    for name, layout in (
        ("Quad Bayer", _QUAD_BAYER_LAYOUTS["quad_RGGB"]),
        ("X-Trans", X_TRANS_PATTERN),
    )
    for top, left in itertools.product(range(6), repeat=2)
}
"""Maps the letters of each supported 4×4 or 6×6 cell to the name of its CFA."""


def get_cell_size(layout: str) -> int:
    """Return the period of a layout's pattern in pixels. It is 2 if there is no pattern."""
    return math.isqrt(len(layout)) if layout in REMOSAIC_PATTERNS else 2


def _normalize_name(text: str) -> str:
    return re.sub(r"[\s,/_-]", "", text).lower()


_LAYOUT_BY_NORMALIZED_NAME = {
    _normalize_name(name): _QUAD_BAYER_LAYOUTS.get(name, name)
    for name in (
        *BAYER_PATTERNS,
        "mono",
        RGB_LAYOUT,
        *BROADBAND_PATTERNS,
        *_QUAD_BAYER_LAYOUTS,
        *REMOSAIC_PATTERNS,
    )
}


def parse_layout(value: Any) -> str | None:
    """Return the canonical layout for a user's value, or None if it is not supported.

    Args:
        value: a layout's name, or its letters as one string or a list of rows. Case and separators
            are ignored.
    """
    rows = value if isinstance(value, list | tuple) else [value]
    return _LAYOUT_BY_NORMALIZED_NAME.get(_normalize_name("".join(rows)))


def get_bayer_equivalent(layout: str) -> str | None:
    """Return the Bayer layout with the same color order as `layout`, or None if there is none."""
    if layout in BROADBAND_PATTERNS:
        return BROADBAND_PATTERNS[layout][1]
    bayer_by_quad_layout = {
        letters: name.removeprefix("quad_") for name, letters in _QUAD_BAYER_LAYOUTS.items()
    }
    return layout if layout in BAYER_PATTERNS else bayer_by_quad_layout.get(layout)
