"""Bit packings of sensor counts in binary dumps, and their decoder."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_BitField = tuple[int, int]
"""(bit offset, bit count) in a group of bytes. Offset 0 is the first byte's lowest bit."""


@dataclass(frozen=True)
class Packing:
    """The layout of a repeating group of pixels in bytes.

    Attributes:
        bits: the number of bits per pixel.
        pixels_per_group: the number of pixels in one group.
        bytes_per_group: the number of bytes in one group.
        bit_fields: for each pixel of a group, the fields that hold its bits, least significant
            first. Empty for plain integers.
        is_bitstream: a row can end inside a group. Without padding, the next row starts there.
    """

    bits: int
    pixels_per_group: int
    bytes_per_group: int
    bit_fields: tuple[tuple[_BitField, ...], ...] = ()
    is_bitstream: bool = False

    def compute_row_bytes(self, width: int) -> int:
        """Return the number of bytes that a row of `width` pixels takes, without padding."""
        if self.is_bitstream:
            return -(-width * self.bytes_per_group // self.pixels_per_group)
        return -(-width // self.pixels_per_group) * self.bytes_per_group


def _make_mipi_packing(bits: int, pixels_per_group: int) -> Packing:
    """MIPI CSI-2: each pixel's high eight bits, then all low bits, the first pixel's lowest."""
    low_bits = bits - 8
    bit_fields = tuple(
        ((8 * pixels_per_group + low_bits * i, low_bits), (8 * i, 8))
        for i in range(pixels_per_group)
    )
    return Packing(bits, pixels_per_group, bits * pixels_per_group // 8, bit_fields)


def _make_lsb_first_packing(bits: int, pixels_per_group: int) -> Packing:
    """GenICam "p": a contiguous bitstream, least significant bit first."""
    bit_fields = tuple(((bits * i, bits),) for i in range(pixels_per_group))
    return Packing(
        bits, pixels_per_group, bits * pixels_per_group // 8, bit_fields, is_bitstream=True
    )


def _make_gige_packing(bits: int) -> Packing:
    """GigE Vision "Packed": two pixels' high bytes, with a byte of their low bits between."""
    low_bits = bits - 8
    return Packing(
        bits, 2, 3, (((8, low_bits), (0, 8)), ((12, low_bits), (16, 8))), is_bitstream=True
    )


PACKINGS = {
    **{f"uint{bits}": Packing(bits, 1, bits // 8) for bits in (8, 16, 24, 32)},
    "mipi10": _make_mipi_packing(10, 4),
    "mipi12": _make_mipi_packing(12, 2),
    "mipi14": _make_mipi_packing(14, 4),
    "10p": _make_lsb_first_packing(10, 4),
    "12p": _make_lsb_first_packing(12, 2),
    "14p": _make_lsb_first_packing(14, 4),
    "10Packed": _make_gige_packing(10),
    "12Packed": _make_gige_packing(12),
}


def unpack_rows(
    rows: np.ndarray, packing: str, width: int, byte_order: str = "little"
) -> np.ndarray:
    """Decode packed rows to (H, width) unsigned integer counts.

    Args:
        rows: an (H, bytes) uint8 array. Padding at the end of a row is ignored.
        packing: a key of `PACKINGS`.
        width: the number of pixels in a row.
        byte_order: "little" or "big". It applies only to plain integers.
    """
    spec = PACKINGS[packing]
    rows = rows[:, : spec.compute_row_bytes(width)]
    if not spec.bit_fields and spec.bytes_per_group != 3:
        order = "<" if byte_order == "little" else ">"
        return np.ascontiguousarray(rows).view(f"{order}u{spec.bytes_per_group}")
    if padding := -rows.shape[1] % spec.bytes_per_group:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    groups = rows.reshape(len(rows), -1, spec.bytes_per_group)
    if not spec.bit_fields:
        low, middle, high = np.moveaxis(groups, 2, 0)[:: 1 if byte_order == "little" else -1]
        return high.astype(np.uint32) << 16 | middle.astype(np.uint16) << 8 | low
    counts = np.empty((*groups.shape[:2], spec.pixels_per_group), np.uint16)
    for index, bit_fields in enumerate(spec.bit_fields):
        values, *remaining_parts = _iterate_shifted_bits(groups, bit_fields)
        for part in remaining_parts:
            values |= part
        counts[..., index] = values
    return counts.reshape(len(rows), -1)[:, :width]


def _iterate_shifted_bits(
    groups: np.ndarray, bit_fields: tuple[_BitField, ...]
) -> Iterator[np.ndarray]:
    """Yield each byte's contribution to one pixel of the (H, N, bytes) groups, as (H, N) uint16."""
    output_shift = 0
    for bit_offset, length in bit_fields:
        while length:
            byte_index, shift = divmod(bit_offset, 8)
            bit_count = min(length, 8 - shift)
            bits = groups[..., byte_index]
            if bit_count < 8:
                bits = (bits >> shift) & (2**bit_count - 1)
            yield np.left_shift(bits, output_shift, dtype=np.uint16)
            bit_offset += bit_count
            output_shift += bit_count
            length -= bit_count
