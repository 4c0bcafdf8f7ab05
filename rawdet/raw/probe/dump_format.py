"""Search for the frame size and packing of a headerless dump.

Candidates are ranked by roughness: the estimated bits per stored byte if each pixel were coded as
a difference from its neighbors of the same color. The correct format gives the smoothest image.
Normalizing by stored bytes makes packings of different bit depths comparable.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rawdet.raw.frame import MAX_FRAME_PIXELS
from rawdet.raw.io.mosaic.dump import RangeReader, open_byte_range_reader
from rawdet.raw.sensor.config import Sensor
from rawdet.raw.sensor.packing import PACKINGS, Packing, unpack_rows
from rawdet.utils.errors import RawError, wrap_errors

# The search range. Strides are in bytes, and the frame size is in pixels.
_MIN_STRIDE = 32
MAX_STRIDE = 65_536
_MIN_FRAME_SIZE = 16
_MAX_ASPECT_RATIO = 5
_TYPICAL_ASPECT_RATIO = 1.5

# Roughness is measured on evenly spaced bands of rows.
_BAND_COUNT = 12
_ROWS_PER_BAND = 6

# The autocorrelation is measured on evenly spaced chunks of the file.
_CHUNK_COUNT = 3
_CHUNK_BYTES = 1 << 20
_BASELINE_LAG_BYTES = 60  # an integer number of pixel pairs in nearly every packing

_MAX_IMAGE_ROUGHNESS = 7.9  # random bytes have a roughness of about 8
_MIN_ROUGHNESS_IMPROVEMENT = 0.5
_LONGER_STRIDE_FACTORS = (1.25, 4 / 3, 1.5, 1.6, 2)
_PACKINGS_AND_BYTE_ORDERS = [(name, "little") for name in PACKINGS] + [
    (f"uint{bits}", "big") for bits in (16, 24, 32)
]


@dataclass(frozen=True)
class DumpFormatCandidate:
    """One possible format of a dump.

    Attributes:
        width: the frame width in pixels.
        height: the frame height in pixels.
        packing: a key of `PACKINGS`.
        byte_order: "little" or "big".
        stride: the bytes from one row to the next.
        offset: the bytes before the first row.
        frame_count: the number of complete frames.
        roughness: in bits per stored byte; lower is better.
    """

    width: int
    height: int
    packing: str
    byte_order: str
    stride: int
    offset: int
    frame_count: int
    roughness: float

    def to_sensor_config(self) -> dict[str, Any]:
        """Return the `Sensor` fields of this format that differ from their defaults."""
        config = {"width": self.width, "height": self.height, "packing": self.packing}
        if self.byte_order != "little":
            config["byte_order"] = self.byte_order
        if self.stride != PACKINGS[self.packing].compute_row_bytes(self.width):
            config["stride"] = self.stride
        if self.offset:
            config["offset"] = self.offset
            if self.frame_count > 1:
                config["frame_stride"] = self.stride * self.height
        return config


@dataclass(frozen=True)
class DumpBytes:
    """A dump's bytes, read on demand. A memory map would take address space for all of them."""

    size: int
    read_range: RangeReader

    def read_rows(self, stride: int, offset: int, first_row: int, row_count: int) -> np.ndarray:
        """Return (row_count, stride) bytes from `first_row` on. Row 0 starts at byte `offset`."""
        return self.read_range(offset + first_row * stride, row_count * stride).reshape(-1, stride)


@contextmanager
def _open_dump_bytes(path: Path) -> Iterator[DumpBytes]:
    with wrap_errors(path), open_byte_range_reader(path) as read_range:
        yield DumpBytes(path.stat().st_size, read_range)


def probe_dump_format(path: Path, max_count: int) -> list[DumpFormatCandidate]:
    """Return the most likely formats of a dump, best first.

    Args:
        path: the dump. Only samples are read, so the time is independent of its size.
        max_count: the maximum number of candidates to return.

    Raises:
        RawError: if no format decodes the file to an image that is smoother than noise.
    """
    with _open_dump_bytes(path) as data:
        candidates = _rank_candidates(data, 4 * max_count)
    if not candidates or candidates[0].roughness > _MAX_IMAGE_ROUGHNESS:
        raise RawError(
            f"{path}: no size and packing decodes it to an image; it may be blank, compressed, or "
            "not sensor data"
        )
    return candidates[:max_count]


def _rank_candidates(data: DumpBytes, max_count: int) -> list[DumpFormatCandidate]:
    candidates = [
        candidate
        for stride in estimate_strides(data)
        for offset in {0, data.size % stride}  # the remainder may be a header
        for candidate in _list_candidates(data, stride, offset)
    ]

    def compute_cost(candidate: DumpFormatCandidate) -> float:
        # A slightly sheared image can be equally smooth, so penalize partial rows and odd widths.
        is_irregular = data.size % candidate.stride or candidate.width % 2
        return candidate.roughness + (0.25 if is_irregular else 0.0)

    shortlist = sorted(candidates, key=compute_cost)[:max_count]
    candidates = sorted(
        (_split_into_frames(data, candidate) for candidate in shortlist),
        key=lambda candidate: compute_cost(candidate) + _compute_aspect_penalty(candidate),
    )
    return [
        candidate
        for candidate in candidates
        if candidate.width * candidate.height <= MAX_FRAME_PIXELS
    ]


def probe_row_packing(rows: np.ndarray, max_count: int) -> list[DumpFormatCandidate]:
    """Return the most likely formats of one frame whose stride is known, best first.

    Args:
        rows: (H, stride) uint8 bytes.
        max_count: the maximum number of candidates to return.
    """
    if len(rows) < _MIN_FRAME_SIZE:
        return []
    flat_bytes = rows.ravel()
    data = DumpBytes(rows.size, lambda start, count: flat_bytes[start : start + count])
    candidates = _list_candidates(data, rows.shape[1], 0)
    return sorted(candidates, key=lambda candidate: candidate.roughness)[:max_count]


def find_better_dump_format(path: Path, sensor: Sensor) -> DumpFormatCandidate | None:
    """Return a format with longer rows that is much smoother than the configured one, if any.

    This detects a config whose frame is too small, which would split one frame into several.

    Args:
        path: the dump.
        sensor: its sensor config, with `packing` and `width` set.
    """
    with _open_dump_bytes(path) as data:
        return _find_better_format(data, sensor)


def _find_better_format(data: DumpBytes, sensor: Sensor) -> DumpFormatCandidate | None:
    assert sensor.packing and sensor.width
    packing_spec = PACKINGS[sensor.packing]
    stride = sensor.stride or packing_spec.compute_row_bytes(sensor.width)
    data_bytes = data.size - sensor.offset
    if stride < _MIN_STRIDE or data_bytes < 2 * stride * _MIN_FRAME_SIZE:
        return None
    pixels = unpack_rows(
        _sample_bands(data, stride, sensor.offset), sensor.packing, sensor.width, sensor.byte_order
    )
    threshold = _compute_roughness(pixels, packing_spec) - _MIN_ROUGHNESS_IMPROVEMENT
    longer_strides = [round(stride * factor) for factor in _LONGER_STRIDE_FACTORS]
    candidates = [
        candidate
        for longer_stride in longer_strides
        if data_bytes % longer_stride == 0
        for candidate in _list_candidates(data, longer_stride, sensor.offset)
        if candidate.roughness < threshold
    ]
    return min(candidates, key=lambda candidate: candidate.roughness, default=None)


def _compute_aspect_penalty(candidate: DumpFormatCandidate) -> float:
    """Penalize unusual aspect ratios, since a noisy frame is equally smooth at twice its width."""
    return 0.04 * abs(math.log2(candidate.width / candidate.height / _TYPICAL_ASPECT_RATIO))


def estimate_strides(data: DumpBytes) -> set[int]:
    """Return likely strides. In any packing, the bytes' autocorrelation peaks at two rows."""
    max_stride = min(MAX_STRIDE, data.size // _MIN_FRAME_SIZE)
    if max_stride < _MIN_STRIDE:
        return set()
    chunk_bytes = min(_CHUNK_BYTES, data.size)
    lag_count = 2 * max_stride + _BASELINE_LAG_BYTES + 1
    fft_size = 1 << (chunk_bytes + lag_count).bit_length()
    autocorrelation = np.zeros(lag_count)
    for start in set(np.linspace(0, data.size - chunk_bytes, _CHUNK_COUNT).astype(int)):
        chunk = data.read_range(start, chunk_bytes).astype(np.float32)
        power = np.abs(np.fft.rfft(chunk - chunk.mean(), fft_size)) ** 2
        autocorrelation += np.fft.irfft(power)[:lag_count] / (chunk_bytes - np.arange(lag_count))
    strides = np.arange(_MIN_STRIDE, max_stride + 1)
    lags = 2 * strides
    prominence = (
        2 * autocorrelation[lags]
        - autocorrelation[lags - _BASELINE_LAG_BYTES]
        - autocorrelation[lags + _BASELINE_LAG_BYTES]
    )
    ranked = strides[np.argsort(-prominence)]
    best = {*ranked[:4].tolist(), *ranked[data.size % ranked == 0][:5].tolist()}
    # A peak may also be at a lag of one row or of four rows.
    harmonics = {2 * int(ranked[0])} | {stride // 2 for stride in best if stride % 2 == 0}
    return {stride for stride in best | harmonics if _MIN_STRIDE <= stride <= max_stride}


def _sample_bands(data: DumpBytes, stride: int, offset: int) -> np.ndarray:
    """Return the concatenated rows of evenly spaced bands, each starting at an even row."""
    row_count = (data.size - offset) // stride
    first_rows = np.linspace(0, row_count - _ROWS_PER_BAND, _BAND_COUNT).astype(int) // 2 * 2
    return np.concatenate(
        [data.read_rows(stride, offset, row, _ROWS_PER_BAND) for row in first_rows.tolist()]
    )


def _list_candidates(data: DumpBytes, stride: int, offset: int) -> list[DumpFormatCandidate]:
    """Return a single-frame candidate for each packing that is consistent with the rows."""
    sample = _sample_bands(data, stride, offset)
    height = (data.size - offset) // stride
    # Trailing constant columns are padding.
    varying_columns = np.flatnonzero(np.ptp(sample, axis=0))
    used_bytes = int(varying_columns[-1]) + 1 if len(varying_columns) else 0
    candidates = []
    for packing, byte_order in _PACKINGS_AND_BYTE_ORDERS:
        packing_spec = PACKINGS[packing]
        used_width = -(-used_bytes // packing_spec.bytes_per_group) * packing_spec.pixels_per_group
        max_width = stride // packing_spec.bytes_per_group * packing_spec.pixels_per_group
        # A sensor may blank its last few columns, which are then not padding.
        width = max_width if max_width - used_width < 4 else used_width + used_width % 2
        if width < _MIN_FRAME_SIZE:
            continue
        if _has_unused_bits_set(sample[:, : packing_spec.compute_row_bytes(width)], packing_spec):
            continue
        pixels = unpack_rows(sample, packing, width, byte_order)
        roughness = _compute_roughness(pixels, packing_spec)
        candidates.append(
            DumpFormatCandidate(width, height, packing, byte_order, stride, offset, 1, roughness)
        )
    return candidates


def _has_unused_bits_set(rows: np.ndarray, packing_spec: Packing) -> bool:
    if not packing_spec.bit_fields:
        return False
    bit_fields = itertools.chain(*packing_spec.bit_fields)
    used_bits = sum((2**length - 1) << first_bit for first_bit, length in bit_fields)
    mask = np.frombuffer(used_bits.to_bytes(packing_spec.bytes_per_group, "little"), np.uint8)
    return bool((rows & ~np.resize(mask, rows.shape[1])).any())


def _compute_roughness(pixels: np.ndarray, packing_spec: Packing) -> float:
    """Return the roughness of unpacked `_sample_bands`, assuming Laplace-distributed residuals."""
    bands = pixels.astype(np.float32).reshape(_BAND_COUNT, _ROWS_PER_BAND, -1)
    column_differences = np.abs(bands[..., 2:] - bands[..., :-2]).mean((0, 1))
    row_difference = np.abs(bands[:, 2:] - bands[:, :-2]).mean()
    entropy_bits = math.log2(math.e * (column_differences.mean() + row_difference) + 1)
    # A wrong offset creates a vertical discontinuity, which barely affects the mean.
    discontinuity = column_differences.max() / (column_differences.mean() + 1e-6)
    # With half the true stride, a monochrome image is smooth too, but adjacent rows differ.
    adjacent_column_difference = np.abs(np.diff(bands, axis=2)).mean()
    adjacent_row_difference = np.abs(np.diff(bands, axis=1)).mean()
    baseline_difference = max(adjacent_column_difference, row_difference)
    interleaving = max(0.0, math.log2((adjacent_row_difference + 1) / (baseline_difference + 1)))
    bits_per_pixel = entropy_bits + 0.02 * math.log2(1 + discontinuity) + 2 * interleaving
    return bits_per_pixel * packing_spec.pixels_per_group / packing_spec.bytes_per_group


def _split_into_frames(data: DumpBytes, candidate: DumpFormatCandidate) -> DumpFormatCandidate:
    """Set the frame height of `candidate` to the row at which the image restarts, if it does."""
    packing_spec = PACKINGS[candidate.packing]
    group_bytes = packing_spec.bytes_per_group
    width = candidate.width
    min_height = max(_MIN_FRAME_SIZE, width // _MAX_ASPECT_RATIO)
    row_count = min(candidate.height, 6 * width)
    max_height = row_count // 2
    heights = np.arange(min_height, max_height + 1)
    if not len(heights):
        return candidate

    # Unpack only 32 pixel groups of each row.
    group_indices = np.linspace(0, width // packing_spec.pixels_per_group - 1, 32).astype(int)
    byte_indices = (group_indices[:, None] * group_bytes + np.arange(group_bytes)).ravel()
    rows_per_chunk = _CHUNK_BYTES // candidate.stride
    chunks = (
        data.read_rows(
            candidate.stride, candidate.offset, row, min(rows_per_chunk, row_count - row)
        )
        for row in range(0, row_count, rows_per_chunk)
    )
    pixels = unpack_rows(
        np.concatenate([chunk[:, byte_indices] for chunk in chunks]),
        candidate.packing,
        32 * packing_spec.pixels_per_group,
        candidate.byte_order,
    ).astype(np.float32)

    # At a frame boundary, both the even rows and the odd rows change abruptly.
    row_differences = np.abs(pixels[2:] - pixels[:-2]).mean(1)
    discontinuities = np.minimum(row_differences[heights - 2], row_differences[heights - 1])
    is_boundary = discontinuities > 2 * np.median(row_differences)
    boundaries = heights[is_boundary]

    # Rows one frame apart are much more similar than rows half a frame apart.
    sampled_rows = (boundaries[:, None] * np.linspace(0, 1, 24, endpoint=False)).astype(int)

    def compute_distances(shifts: np.ndarray) -> np.ndarray:
        differences = pixels[sampled_rows + shifts[:, None]] - pixels[sampled_rows]
        distances = np.zeros(len(heights))
        distances[is_boundary] = np.abs(differences).mean((1, 2))
        return distances

    frame_distances = compute_distances(boundaries)
    is_period = frame_distances < 0.5 * compute_distances(boundaries // 4 * 2)
    is_divisor = candidate.height % heights == 0
    if (is_period & is_divisor).any():  # a partial last frame is less likely
        is_period &= is_divisor
    if is_period.any():
        is_near_best = frame_distances <= 2 * frame_distances[is_period].min()
        height = int(heights[is_period & is_near_best][0])
    elif candidate.height > 3 * width:  # too tall for one frame, so use the largest discontinuity
        if is_divisor.any():
            discontinuities = np.where(is_divisor, discontinuities, 0)
        height = int(heights[np.argmax(discontinuities)])
    else:
        return candidate
    return replace(candidate, height=height, frame_count=candidate.height // height)
