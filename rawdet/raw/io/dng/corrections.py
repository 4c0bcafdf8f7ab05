"""Application of a DNG's levels and opcode lists, in the order that the specification defines.

A mosaic that requires only a black level per CFA position is not copied. A linear (demosaiced)
image is first subsampled to a mosaic, which takes a third of the memory.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rawdet.raw.cfa import REMOSAIC_PATTERNS, shift_layout
from rawdet.raw.frame import SITE_CHANNEL, SITES, subsample_to_mosaic
from rawdet.raw.io.dng.float_decoder import read_float_image
from rawdet.raw.io.dng.opcodes import (
    BAD_PIXEL_OPCODES,
    WARP_OPCODES,
    Opcode,
    OpcodeType,
    UnsupportedOpcodeError,
    apply_value_opcode,
    compute_max_warp_shift,
    fix_bad_pixels,
    parse_opcodes,
)
from rawdet.raw.io.dng.tags import DngTags
from rawdet.raw.orientation import BAYER_PATTERNS
from rawdet.raw.remosaic import remosaic

_RGB_INDICES_IN_RGGB = [0, 1, 3]
_MAX_STORED_VALUE = 0xFFFF  # the full scale of integer data before linearization


@dataclass
class StoredImage:
    """A camera file's image in its stored orientation, which the corrections modify in place.

    Attributes:
        pixels: (H, W, planes) counts.
        layout: the CFA pattern at the top left, such as "RGGB", or "mono" or "linear".
        black: the black level of each position in that pattern; in RGGB order for "linear".
        white: the white level.
        lens_warp: the maximum displacement, in pixels, of the warp opcodes, which are not applied.
        is_rescaled: whether an opcode changed the values, which invalidates the noise profile.
        site_channels: (2, 2) index of the color plane at each top-left CFA position. It is
            set only for a linear image that has been subsampled to a mosaic.
    """

    pixels: np.ndarray
    layout: str
    black: list[float] = field(default_factory=lambda: [0.0] * 4)
    white: float = 1.0
    lens_warp: float = 0.0
    is_rescaled: bool = False
    site_channels: np.ndarray | None = None

    def crop(self, rows: slice, columns: slice) -> None:
        """Crop to `rows` and `columns`, and shift `site_channels`, but not `layout`, to match."""
        self.pixels = self.pixels[rows, columns]
        if self.site_channels is not None:
            self.site_channels = np.roll(self.site_channels, (rows.start, columns.start), (0, 1))

    def convert_to_bayer(self, source: object, black: list[float]) -> list[float]:
        """Remosaic Quad Bayer or X-Trans pixels to RGGB. Other layouts are left unchanged.

        Args:
            source: the name to use in error messages.
            black: the current black levels of `pixels`.

        Returns:
            The black levels after the conversion.
        """
        if self.layout not in REMOSAIC_PATTERNS:
            return black
        mosaic, black_level = remosaic(source, self.pixels[..., 0], self.layout, black)
        self.pixels = mosaic[..., None]
        self.layout = "RGGB"
        return [black_level] * 4


def apply_dng_corrections(
    image: StoredImage, path: Path, tags: DngTags, active_area: tuple[slice, slice]
) -> None:
    """Crop `image` to the active area, and apply the DNG's levels and opcodes, in place.

    Args:
        image: the full stored image, with LibRaw's levels and the active area's layout.
        path: the DNG file, from which floating-point data is read again.
        tags: the tags of its raw image.
        active_area: the rows and columns of the active area.

    Raises:
        UnsupportedOpcodeError: if a mandatory opcode cannot be applied.
    """
    # Stage 1 applies to stored values, stage 2 to linear ones, and stage 3 after demosaicing.
    stage_1_opcodes, stage_2_opcodes, stage_3_opcodes = map(parse_opcodes, tags.opcode_lists)
    if tags.is_lossy:  # LibRaw has applied these curves while decoding
        stage_2_opcodes = [
            opcode for opcode in stage_2_opcodes if opcode.opcode_type != OpcodeType.MapPolynomial
        ]
    layout = image.layout
    if layout in REMOSAIC_PATTERNS:
        stage_1_opcodes = _remove_bad_pixel_opcodes(stage_1_opcodes, layout)
        stage_2_opcodes = _remove_bad_pixel_opcodes(stage_2_opcodes, layout)
    if layout == "linear":
        image.site_channels = _compute_site_channels(
            active_area, stage_1_opcodes + stage_2_opcodes + stage_3_opcodes
        )
    if tags.is_float:
        image.pixels = read_float_image(path, tags.page_offset, image.site_channels)
    elif image.site_channels is not None:
        image.pixels = subsample_to_mosaic(image.pixels, image.site_channels)[..., None]
    _apply_stage_1_opcodes(image, stage_1_opcodes, tags)
    image.crop(*active_area)
    image.layout = layout  # refers to the active area, so revert any shift by a stage 1 TrimBounds

    black_pattern, white_levels = _compute_black_and_white_levels(image, tags)
    site_planes = SITE_CHANNEL if layout == "linear" else (0,) * 4
    repeat_height, repeat_width = black_pattern.shape[:2]
    image.black = [
        float(black_pattern[y % repeat_height :: 2, x % repeat_width :: 2, plane].mean())
        for (y, x), plane in zip(SITES, site_planes, strict=True)
    ]
    image.white = float(white_levels.max())
    black_deltas = [tags.get(f"BlackLevelDelta{axis}", (0,)) for axis in "VH"]
    cell_size = 1 if layout == "linear" else 2
    is_black_per_site = (
        all(cell_size % size == 0 for size in black_pattern.shape[:2])
        or not np.ptp(black_pattern, axis=(0, 1)).any()
    )
    needs_normalization = (
        not is_black_per_site
        or np.ptp(white_levels)
        or any(delta.any() for delta in black_deltas)
        or any(
            opcode.opcode_type not in WARP_OPCODES for opcode in stage_2_opcodes + stage_3_opcodes
        )
    )
    if needs_normalization:
        image.pixels = _normalize_pixels(image, black_pattern, white_levels, black_deltas)
    for opcode in stage_2_opcodes:
        _apply_opcode(image, opcode, 1.0, is_demosaiced=False)
    if needs_normalization:
        image.convert_to_bayer(path, [0.0])  # normalized values have one black level, 0
    for opcode in stage_3_opcodes:
        _apply_opcode(image, opcode, 1.0, is_demosaiced=True)
    if needs_normalization:  # convert back to counts
        black_level = float(np.mean(image.black))
        image.pixels *= np.float32(image.white - black_level)
        image.pixels += np.float32(black_level)
        image.black = [black_level] * 4


def _remove_bad_pixel_opcodes(opcodes: list[Opcode], layout: str) -> list[Opcode]:
    """Drop the bad-pixel opcodes, which are defined only for Bayer; raise for a mandatory one."""
    for opcode in opcodes:
        if opcode.opcode_type in BAD_PIXEL_OPCODES and not opcode.is_optional:
            raise UnsupportedOpcodeError(
                f"{opcode.opcode_type.name} on {REMOSAIC_PATTERNS[layout]}"
            )
    return [opcode for opcode in opcodes if opcode.opcode_type not in BAD_PIXEL_OPCODES]


def _compute_site_channels(active_area: tuple[slice, slice], opcodes: list[Opcode]) -> np.ndarray:
    """Return the (2, 2) planes to sample so that the mosaic is RGGB after all cropping."""
    trim_origins = [
        struct.unpack_from(">2I", opcode.body)
        for opcode in opcodes
        if opcode.opcode_type == OpcodeType.TrimBounds
    ]
    shift = np.sum([(active_area[0].start, active_area[1].start), *trim_origins], 0)
    return np.roll(np.reshape(SITE_CHANNEL, (2, 2)), tuple(shift), (0, 1))


def _apply_stage_1_opcodes(image: StoredImage, opcodes: list[Opcode], tags: DngTags) -> None:
    # LibRaw has already applied this table, although the specification applies it after stage 1.
    linearization_table = tags.get("LinearizationTable")
    is_linearized = tags.is_lossy or not np.array_equal(
        linearization_table, np.arange(len(linearization_table))
    )

    def linearize_value(value: int) -> float:
        return (
            linearization_table[min(value, len(linearization_table) - 1)]
            if len(linearization_table)
            else value
        )

    for opcode in opcodes:
        if opcode.opcode_type in BAD_PIXEL_OPCODES:
            fix_bad_pixels(image.pixels, opcode, linearize_value)
        elif opcode.opcode_type in (*WARP_OPCODES, OpcodeType.TrimBounds):
            _apply_opcode(image, opcode, 0, is_demosaiced=False)
        elif not is_linearized:
            image.pixels = image.pixels.astype(np.float32, copy=False)
            _apply_opcode(
                image, opcode, 1.0 if tags.is_float else _MAX_STORED_VALUE, is_demosaiced=False
            )
        elif not opcode.is_optional:
            raise UnsupportedOpcodeError(f"{opcode.opcode_type.name} before a LinearizationTable")


def _compute_black_and_white_levels(
    image: StoredImage, tags: DngTags
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (rows, columns, planes) black level pattern and the (planes,) white levels."""
    plane_count = 3 if image.layout == "linear" else 1
    black_tag = tags.get("BlackLevel")
    repeat_height, repeat_width = tags.get("BlackLevelRepeatDim", (1, 1)).astype(int).tolist()
    has_deltas = any(f"BlackLevelDelta{axis}" in tags.numeric_tags for axis in "VH")
    if tags.is_lossy or not (black_tag.any() or has_deltas or tags.is_float):
        # Use LibRaw's levels, which it measures in MaskedAreas if the file has them.
        libraw_black = np.array(image.black)
        if plane_count == 3:
            black_pattern = libraw_black[_RGB_INDICES_IN_RGGB].reshape(1, 1, 3)
        else:
            cell_size = math.isqrt(len(libraw_black))
            black_pattern = libraw_black.reshape(cell_size, cell_size, 1)
    elif len(black_tag) == repeat_height * repeat_width * tags.shape[2]:
        black_pattern = black_tag.reshape(repeat_height, repeat_width, -1)[..., :plane_count]
    elif len(black_tag) == repeat_height * repeat_width:
        # Some writers store one pattern for all planes.
        black_pattern = black_tag.reshape(repeat_height, repeat_width, 1).repeat(plane_count, 2)
    else:
        black_pattern = np.full((1, 1, plane_count), black_tag.mean() if len(black_tag) else 0.0)
    white_levels = tags.get("WhiteLevel", (1.0 if tags.is_float else image.white,))
    white_levels = np.resize(
        image.white if tags.is_lossy or not white_levels.all() else white_levels, plane_count
    )
    if tags.is_float:  # an HDR merge stores highlights above the white level
        white_levels = white_levels * max(1.0, float(image.pixels.max()) / white_levels.max())
    return black_pattern, white_levels


def _normalize_pixels(
    image: StoredImage,
    black_pattern: np.ndarray,
    white_levels: np.ndarray,
    black_deltas: list[np.ndarray],
) -> np.ndarray:
    """Return (H, W, 1) float32 values with black at 0 and white at 1."""
    pixels = image.pixels
    site_channels = np.zeros((2, 2), int) if image.site_channels is None else image.site_channels
    height, width, _ = pixels.shape
    row_deltas = np.resize(black_deltas[0], height).astype(np.float32)
    column_deltas = np.resize(black_deltas[1], width).astype(np.float32)
    plane_ranges = white_levels - black_pattern.max((0, 1)) - row_deltas.max() - column_deltas.max()
    if not (plane_ranges > 0).all():
        raise ValueError(
            "the white level must exceed the black level, got a difference of "
            f"{plane_ranges.min():g}"
        )
    normalized = np.empty(pixels.shape, np.float32)
    row_period = math.lcm(len(black_pattern), 2)
    column_indices = np.arange(width)
    for row in range(row_period):
        planes = site_channels[row % 2, column_indices % 2]
        output_rows = normalized[row::row_period, :, 0]
        row_black = (
            black_pattern[row % len(black_pattern), column_indices % black_pattern.shape[1], planes]
            + column_deltas
        )
        np.subtract(pixels[row::row_period, :, 0], row_black.astype(np.float32), out=output_rows)
        if row_deltas.any():
            output_rows -= row_deltas[row::row_period, None]
        output_rows /= plane_ranges[planes].astype(np.float32)
    return normalized


def _apply_opcode(
    image: StoredImage, opcode: Opcode, max_value: float, is_demosaiced: bool
) -> None:
    """Apply one opcode in place.

    Args:
        image: the image to modify.
        opcode: the opcode to apply.
        max_value: the full-scale pixel value. Warp, trim and bad-pixel opcodes ignore it.
        is_demosaiced: whether `opcode` addresses R, G and B planes instead of a mosaic.
    """
    is_bayer = image.layout in BAYER_PATTERNS
    height, width, _ = image.pixels.shape
    if opcode.opcode_type in WARP_OPCODES:
        image.lens_warp += compute_max_warp_shift(opcode, (height, width))
    elif opcode.opcode_type == OpcodeType.TrimBounds:
        y0, x0, y1, x1 = struct.unpack(">4I", opcode.body)
        image.crop(slice(y0, y1), slice(x0, x1))
        if is_bayer or image.layout in REMOSAIC_PATTERNS:
            image.layout = shift_layout(image.layout, y0, x0)
    elif opcode.opcode_type in BAD_PIXEL_OPCODES:
        fix_bad_pixels(image.pixels, opcode, lambda value: value / _MAX_STORED_VALUE)
    else:
        site_channels = image.site_channels
        if is_bayer and is_demosaiced:
            site_channels = np.reshape(["RGB".index(color) for color in image.layout], (2, 2))
        with np.errstate(over="raise", invalid="raise"):
            apply_value_opcode(image.pixels, opcode, max_value, site_channels)
        image.is_rescaled = True
