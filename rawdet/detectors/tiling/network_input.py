"""The resolution at which a detector's network receives a frame."""

from __future__ import annotations

from rawdet.detectors.base import Detector
from rawdet.detectors.tiling.pyramid import Shape
from rawdet.raw.resampling import InputSize, round_to_even_size

_DEFAULT_TILE_LENGTH = 640  # for a network that accepts any size
_LARGE_LENGTH = 1 << 16


def compute_shrink_factor(detector: Detector, sensor_size: Shape) -> float:
    """Return the factor by which a frame is shrunk for the network, along the most reduced axis.

    Args:
        detector: the detector. For a tiled one, the result is that of its full-frame pass.
        sensor_size: the frame's (height, width), as in `Detections.sensor_size`.
    """
    frontend_shape = detector.compute_frontend_shape(*sensor_size)
    network_shape = detector.compute_network_shape(*frontend_shape)
    return max(
        length / min(lengths)
        for length, *lengths in zip(sensor_size, frontend_shape, network_shape, strict=True)
    )


def compute_tile_shape(detector: Detector, tile_size: int | None) -> Shape:
    """Return the even (height, width) at which `detector` receives a tile.

    Args:
        detector: an untiled detector.
        tile_size: the long edge of the smallest tiles in sensor pixels, or None for the largest
            tile that the network does not shrink.
    """
    if fixed_shape := detector.fixed_mosaic_shape:
        height, width = detector.compute_frontend_shape(*fixed_shape)
        scale = min(1.0, tile_size / max(height, width)) if tile_size else 1.0
        return round_to_even_size(height * scale), round_to_even_size(width * scale)
    length = compute_tile_length(detector.size, tile_size)
    return length, length


def compute_tile_length(size: InputSize, tile_size: int | None) -> int:
    """Return the even edge of a square tile after resizing, which never enlarges it.

    Args:
        size: the size rule of the front-end's input.
        tile_size: as in `compute_tile_shape`.
    """
    if tile_size:
        length = tile_size / (size.downsample or 1)
        return min(round_to_even_size(length), size.get_output_shape(length, length)[0])
    if not size.min_size:
        return _DEFAULT_TILE_LENGTH
    return size.get_output_shape(_LARGE_LENGTH, _LARGE_LENGTH)[0]


def bound_input_size(size: InputSize, tile_size: int | None) -> InputSize:
    """Return `size`, or if that never shrinks a frame, the rule that fits a frame into one tile.

    Args:
        size: the size rule of the front-end's input.
        tile_size: as in `compute_tile_shape`.
    """
    if size.min_size or size.downsample > 1:
        return size
    length = compute_tile_length(size, tile_size)
    return InputSize(min_size=length, max_size=length, enlarge=False)
