"""Random training crops, on which alone the front-end runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rawdet.detectors.base import PreprocessedFrame
from rawdet.detectors.torch_detector import TorchDetector, resample_on_device
from rawdet.detectors.uploads import upload_array
from rawdet.frontends.base import Frontend, resize_to_mosaic

# In pixels of the network's input.
_MAX_CROP_SIZE = 256
_MIN_CROP_SIZE = 128
_CROP_SIZE_DIVISOR = 32
_REGION_ALIGNMENT = 16  # in mosaic pixels, as `Frontend.make_tile_renderer` requires

type FramePair = tuple[PreprocessedFrame, PreprocessedFrame]  # daylight, simulated low light


@torch.no_grad()
def sample_crops(
    detector: TorchDetector, pairs: Sequence[FramePair], rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return one random crop of each pair, at about the scale at which the network sees it.

    Args:
        detector: provides the front-end and the network's input shape.
        pairs: N pairs of frames. The two frames of a pair have the same shape.
        rng: the source of the crops' positions.

    Returns:
        The (N, 3, S, S) daylight crops and the aligned low-light crops, as input for
        `detector.extract_features`.
    """
    shapes = [pair[0].resample_plan.shape for pair in pairs]
    network_shapes = [detector.compute_network_shape(*shape) for shape in shapes]
    crop_size = min(map(min, network_shapes)) // _CROP_SIZE_DIVISOR * _CROP_SIZE_DIVISOR
    crop_size = min(max(crop_size, _CROP_SIZE_DIVISOR), _MAX_CROP_SIZE)
    crops = []
    for pair, shape, network_shape in zip(pairs, shapes, network_shapes, strict=True):
        rows, columns = (
            _sample_span(length, crop_size * length / network_length, rng)
            for length, network_length in zip(shape, network_shape, strict=True)
        )
        images = torch.cat([_render_region(detector, frame, rows, columns) for frame in pair])
        images = F.interpolate(images, (crop_size, crop_size), mode="bilinear", antialias=True)
        padding = max(_MIN_CROP_SIZE - crop_size, 0)
        crops.append(F.pad(images, (0, padding, 0, padding), mode="replicate"))
    daylight_crops, dark_crops = torch.stack(crops, 1)
    return daylight_crops, dark_crops


def _sample_span(axis_length: int, span_length: float, rng: np.random.Generator) -> slice:
    """Return a random aligned slice of about `span_length` pixels."""
    length = min(max(round(span_length / _REGION_ALIGNMENT), 1) * _REGION_ALIGNMENT, axis_length)
    start = _REGION_ALIGNMENT * int(rng.integers((axis_length - length) // _REGION_ALIGNMENT + 1))
    return slice(start, start + length)


def _render_region(
    detector: TorchDetector, frame: PreprocessedFrame, rows: slice, columns: slice
) -> Tensor:
    """Return a (1, 3, H, W) region of the front-end's output, with the full frame's statistics."""
    if not isinstance(detector.frontend, Frontend):
        return detector.compute_network_inputs([frame])[..., rows, columns]
    # Not `make_region_renderer`, whose margins would triple the area of a crop.
    mosaic = resample_on_device(frame.resample_plan, detector.device)[None, None]
    color = upload_array(frame.resample_plan.frame.color(), detector.device)[None]
    image = detector.frontend.make_tile_renderer(mosaic, color)(rows, columns)
    return resize_to_mosaic(mosaic[..., rows, columns], image)
