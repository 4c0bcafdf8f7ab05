"""Detection of a wrong stride in a pipe, which has no total size that the stride must divide."""

from __future__ import annotations

import numpy as np

from rawdet.raw.cfa import get_cell_size
from rawdet.raw.io.streams.stream_frame import make_buffer_range_reader
from rawdet.raw.probe.dump_format import DumpBytes, estimate_strides
from rawdet.raw.sensor.config import Sensor
from rawdet.raw.sensor.packing import PACKINGS, unpack_rows

_SAMPLE_BYTES = 2**18
_SAMPLED_ROW_COUNT = 48
_MIN_ROW_COUNT = 16
_MIN_ANALYZED_SIZE = 64
_MIN_STRIDE_RATIO = 0.6  # a gray image is also smooth at half of its stride
_STRIDE_ALIGNMENT = 4
_DRIVER_ALIGNMENTS = (4, 8, 16, 32, 64, 128, 256)
_AVERAGED_CELL_COUNT = 4
_MAX_DISTANCE_RATIO = 0.6


def find_stride_mismatch(data: np.ndarray, sensor: Sensor) -> str | None:
    """Return how the rows contradict `sensor`, as part of an error message, or None.

    This requires evidence of another stride, so a frame without image structure passes.

    Args:
        data: the first frame, as a flat uint8 array.
        sensor: its complete sensor config, without an offset.
    """
    assert sensor.packing and sensor.width and sensor.height
    packing_name = sensor.packing
    packing = PACKINGS[packing_name]
    has_unaligned_rows = packing.is_bitstream and sensor.width % packing.pixels_per_group
    if has_unaligned_rows or min(sensor.width, sensor.height) < _MIN_ANALYZED_SIZE:
        return None
    configured_stride = sensor.stride or packing.compute_row_bytes(sensor.width)
    cell_size = get_cell_size(sensor.layout)
    group_width = _AVERAGED_CELL_COUNT * cell_size
    width = sensor.width // 2 // group_width * group_width

    def compute_row_distance(stride: int) -> float:
        """Return the mean difference between rows of the same colors, with the noise averaged."""
        rows = data[: len(data) // stride * stride].reshape(-1, stride)
        margin = max(len(rows) // 8, cell_size + 1)  # the outer rows may be embedded data
        indices = np.linspace(margin, len(rows) - margin, _SAMPLED_ROW_COUNT).astype(int)
        upper, lower = (
            unpack_rows(rows[indices + shift], packing_name, width, sensor.byte_order).astype(float)
            for shift in (0, cell_size)
        )
        differences = (upper - lower).reshape(-1, _AVERAGED_CELL_COUNT, cell_size)
        return float(np.abs(differences.mean(1)).mean())

    sample = data[max(0, len(data) - _SAMPLE_BYTES) // 2 :][:_SAMPLE_BYTES]
    candidates = estimate_strides(DumpBytes(len(sample), make_buffer_range_reader(sample)))
    for alignment in _DRIVER_ALIGNMENTS:  # the estimates are unreliable for a smooth image
        next_stride = (configured_stride // alignment + 1) * alignment
        candidates |= {next_stride + count * alignment for count in range(3)}
    max_distance = _MAX_DISTANCE_RATIO * compute_row_distance(configured_stride)
    strides = [
        stride
        for stride in candidates
        if stride % _STRIDE_ALIGNMENT == 0
        and _MIN_STRIDE_RATIO * configured_stride < stride <= len(data) // _MIN_ROW_COUNT
        and compute_row_distance(stride) < max_distance
    ]
    if not strides:
        return None
    stride = min(strides, key=compute_row_distance)
    return f"its rows appear to be {stride} bytes apart, not {configured_stride}"
