"""Detection of a sensor config whose `width`, `height` or `packing` contradicts a dump's pixels.

The tests compare sampled pixels with those at a fixed *lag*, a distance in bytes. Each requires
evidence of another size, so a dump without image structure, such as a dark frame, passes.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from rawdet.raw.cfa import get_cell_size
from rawdet.raw.io.mosaic.dump import RangeReader
from rawdet.raw.sensor.config import Sensor
from rawdet.raw.sensor.packing import PACKINGS, unpack_rows

_MIN_ANALYZED_SIZE = 64
_SEGMENT_COUNT = 48
_SEGMENT_PIXELS = 48  # an integer number of cells and of pixel groups, in every layout and packing
_AVERAGED_CELL_COUNT = 4
_MAX_STRIDE_FACTOR = 8
_MAX_REPEAT_COUNT = 4
_SIMILARITY_RATIO = 0.6
_DISCONTINUITY_RATIO = 3
_PACKING_ROUGHNESS_RATIO = 4
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def find_size_mismatch(byte_count: int, read_range: RangeReader, sensor: Sensor) -> str | None:
    """Return how the pixels contradict `sensor`, as part of an error message, or None.

    Args:
        byte_count: the total size of the dump, which contains at least one frame.
        read_range: returns a range of the dump's bytes. Only samples are read.
        sensor: its sensor config. If `frame_stride` is set, the size is not tested.
    """
    if sensor.frame_stride or min(sensor.width or 0, sensor.height or 0) < _MIN_ANALYZED_SIZE:
        return None
    dump = _SampledDump(byte_count, read_range, sensor)
    if dump.has_unaligned_rows:
        return None
    if packing := _find_better_packing(dump):
        return f"decodes to a much smoother image with the packing {packing}"
    if stride := _find_better_stride(dump):
        return f"its rows appear to be {stride} bytes apart, not {dump.stride}"
    if dump.row_count >= dump.height + dump.cell_size:
        return _find_height_mismatch(dump)
    return None


class _SampledDump:
    """Reads short segments of a dump's rows, according to its sensor config."""

    def __init__(self, byte_count: int, read_range: RangeReader, sensor: Sensor) -> None:
        assert sensor.packing and sensor.width and sensor.height
        packing_spec = PACKINGS[sensor.packing]
        self._read_range = read_range
        self._sensor = sensor
        self.packing = sensor.packing
        self._row_bytes = packing_spec.compute_row_bytes(sensor.width)
        self._segment_bytes = packing_spec.compute_row_bytes(_SEGMENT_PIXELS)
        self.data_bytes = byte_count - sensor.offset
        self.height = sensor.height
        self.stride = sensor.stride or self._row_bytes
        self.row_count = self.data_bytes // self.stride
        self.cell_size = get_cell_size(sensor.layout)
        # The smallest lag that preserves both the color and the position in a pixel group.
        self.unit_bytes = packing_spec.compute_row_bytes(
            math.lcm(self.cell_size, packing_spec.pixels_per_group)
        )
        self.has_unaligned_rows = bool(
            packing_spec.is_bitstream and sensor.width % packing_spec.pixels_per_group
        )

    def compute_positions(self, first_row: int, row_count: int) -> np.ndarray:
        """Return the byte positions of segments spread over `row_count` rows from `first_row`."""
        indices = np.arange(_SEGMENT_COUNT)
        # Sample each row of the cell equally often, as their colors differ.
        cell_rows = indices * (row_count // self.cell_size) // _SEGMENT_COUNT
        rows = first_row + cell_rows * self.cell_size + indices % self.cell_size
        unit_count = (self._row_bytes - self._segment_bytes) // self.unit_bytes + 1
        units = (indices * _GOLDEN_RATIO % 1 * unit_count).astype(np.int64)
        return rows * self.stride + units * self.unit_bytes

    def read_segments(self, positions: np.ndarray, packing: str | None = None) -> np.ndarray:
        """Return (N, `_SEGMENT_PIXELS`) counts. Positions past the end of the data are clipped.

        Args:
            positions: the N byte positions.
            packing: replaces the configured packing, whose group size it must have.
        """
        starts = positions.clip(0, self.data_bytes - self._segment_bytes) + self._sensor.offset
        data = np.array([self._read_range(start, self._segment_bytes) for start in starts.tolist()])
        counts = unpack_rows(
            data, packing or self.packing, _SEGMENT_PIXELS, self._sensor.byte_order
        )
        return counts.astype(np.float64)

    def compute_distance(self, segments: np.ndarray, other_segments: np.ndarray) -> float:
        """Return the mean absolute difference, after averaging a few cells to suppress noise."""
        differences = (segments - other_segments).reshape(-1, _AVERAGED_CELL_COUNT, self.cell_size)
        return float(np.abs(differences.mean(1)).mean())


def _find_better_packing(dump: _SampledDump) -> str | None:
    """Return a packing that has the same size as the configured one, and fits much better."""
    configured_spec = PACKINGS[dump.packing]
    packings = [
        name
        for name, spec in PACKINGS.items()
        if (spec.bits, spec.pixels_per_group)
        == (configured_spec.bits, configured_spec.pixels_per_group)
    ]
    if len(packings) == 1:
        return None
    margin = dump.height // 8  # the outer rows may be embedded data
    positions = dump.compute_positions(margin, dump.height - 2 * margin)
    differences = {}
    for packing in packings:
        segments = dump.read_segments(positions, packing)
        differences[packing] = np.abs(
            segments[:, dump.cell_size :] - segments[:, : -dump.cell_size]
        )
    # A wrong packing may drop the only bits that vary in a synthetic or clipped image.
    candidates = [name for name in packings if differences[name].astype(bool).mean() > 0.5]
    best_packing = min(candidates, key=lambda name: differences[name].mean(), default=dump.packing)
    threshold = _PACKING_ROUGHNESS_RATIO * differences[best_packing].mean()
    return best_packing if differences[dump.packing].mean() > threshold else None


def _find_better_stride(dump: _SampledDump) -> int | None:
    """Return a stride at which the rows align, if the configured one misaligns or joins rows."""
    # Omit the last rows, so that the lags of most candidates stay inside the data.
    row_count = min(dump.height, dump.row_count * 3 // 4)
    margin = row_count // 8  # embedded data in the outer rows would dominate a dark frame
    positions = dump.compute_positions(margin, row_count - 2 * margin)
    segments = dump.read_segments(positions)
    column_distance = dump.compute_distance(segments, np.roll(segments, 1, axis=1))

    @cache
    def compute_lag_distance(lag: int) -> float:
        return dump.compute_distance(segments, dump.read_segments(positions + lag))

    def compute_cell_distance(stride: int) -> float:
        return compute_lag_distance(dump.cell_size * stride)

    def are_rows_aligned(stride: int) -> bool:
        cell_distance = compute_cell_distance(stride)
        if compute_lag_distance(stride) > 1.5 * max(column_distance, cell_distance):
            return False
        shift = round(0.3 * stride / dump.unit_bytes) * dump.unit_bytes
        shifted_distance = compute_lag_distance(dump.cell_size * stride + shift)
        return cell_distance < _SIMILARITY_RATIO * shifted_distance

    cell_distance = compute_cell_distance(dump.stride)
    if are_rows_aligned(dump.stride):
        # Rows also align at a multiple of the true stride, where the image repeats side by side.
        strides = [
            dump.stride // factor
            for factor in range(_MAX_REPEAT_COUNT, 1, -1)
            if dump.stride % factor == 0
            and compute_cell_distance(dump.stride // factor) < 1.1 * cell_distance
        ]
    else:
        max_stride = min(_MAX_STRIDE_FACTOR * dump.stride, dump.data_bytes // _MIN_ANALYZED_SIZE)
        candidates = np.arange(dump.stride // _MAX_STRIDE_FACTOR, max_stride + 1)
        row_distance = compute_lag_distance(dump.stride)
        max_distance = _SIMILARITY_RATIO * max(cell_distance, row_distance)
        strides = [
            stride
            for stride in candidates[dump.data_bytes % candidates == 0].tolist()
            if compute_cell_distance(stride) < max_distance
        ]
    return min(filter(are_rows_aligned, strides), key=compute_cell_distance, default=None)


def _find_height_mismatch(dump: _SampledDump) -> str | None:
    """Test whether the image continues past the first frame's end, or restarts before it."""
    height = dump.height
    cell_size = dump.cell_size

    def read_rows(first_row: int, row_count: int = cell_size) -> np.ndarray:
        return dump.read_segments(dump.compute_positions(first_row, row_count))

    last_rows = read_rows(height - cell_size)
    next_rows = read_rows(height)
    boundary_distance = dump.compute_distance(last_rows, next_rows)
    # This shift pairs different columns of rows that have the same colors.
    shifted_distance = dump.compute_distance(last_rows, np.roll(next_rows, 2 * cell_size, axis=0))
    first_rows = read_rows(height % cell_size)
    if (
        boundary_distance < _SIMILARITY_RATIO * shifted_distance
        and _DISCONTINUITY_RATIO * boundary_distance < dump.compute_distance(last_rows, first_rows)
    ):
        return f"its image continues across row {height}, where the first frame should end"

    for repeat_count in range(_MAX_REPEAT_COUNT, 1, -1):
        period, remainder = divmod(height, repeat_count)
        if remainder or period % cell_size:
            continue
        rows = read_rows(0, period)
        period_distance = dump.compute_distance(rows, read_rows(period, period))
        other_rows = read_rows(period // 3 // cell_size * cell_size, period)
        last_rows = read_rows(period - cell_size)
        inner_distance = dump.compute_distance(last_rows, read_rows(period - 2 * cell_size))
        boundary_distance = dump.compute_distance(last_rows, read_rows(period))
        if (
            _DISCONTINUITY_RATIO * period_distance < dump.compute_distance(rows, other_rows)
            and _DISCONTINUITY_RATIO * inner_distance < boundary_distance
        ):
            return f"its image restarts every {period} rows, not every {height}"
    return None
