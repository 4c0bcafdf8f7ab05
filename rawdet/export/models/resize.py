"""Traceable resizing that reproduces torchvision and Pillow.

They resize a uint8 image horizontally and then vertically, and round after each pass.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The values of Pillow's `Resampling` enum.
BILINEAR = 2
BICUBIC = 3

_FIXED_POINT_ONE = 2**14  # their fixed-point scale when the largest weight is 1


def _round_pixels(image: Tensor) -> Tensor:
    return (image + 0.5).floor().clamp(0, 255)


def upsample_bilinear(image: Tensor, height: Any, width: Any, round_to_uint8: bool) -> Tensor:
    """Upsample `image` bilinearly. Downsampling would need antialiasing, which few runtimes have.

    Args:
        image: (1, 3, H, W) float pixels in 0–255.
        height: the output height, as an integer or a traced tensor.
        width: the output width, likewise.
        round_to_uint8: whether to reproduce uint8 arithmetic. The result's dtype is still float.
    """
    if not round_to_uint8:
        return F.interpolate(image, (height, width), mode="bilinear", align_corners=False)
    for axis, output_length in ((3, width), (2, height)):
        input_length = image.shape[axis]
        # Source positions are exact integers, in units of 1 / (2 * output_length) pixels, because a
        # weight that is one fixed-point step off changes the rounding of about 2% of the pixels.
        positions = ((2 * torch.arange(output_length) + 1) * input_length - output_length).clamp(
            min=0
        )
        lower_indices = positions // (2 * output_length)
        fractions = (positions - lower_indices * 2 * output_length).float() / (2 * output_length)
        upper_indices = torch.minimum(
            lower_indices + 1, torch.zeros_like(lower_indices) + input_length - 1
        )
        weights = ((fractions * _FIXED_POINT_ONE).round() / _FIXED_POINT_ONE).view(
            -1, *[1] * (3 - axis)
        )
        lower = image.index_select(axis, lower_indices)
        upper = image.index_select(axis, upper_indices)
        image = (lower + (upper - lower) * weights + 0.5).floor()
    return image


def resize_antialiased(
    image: Tensor, height: Any, width: Any, method: int, round_to_uint8: bool
) -> Tensor:
    """Resize `image` to any shape, by multiplying with matrices that depend only on the shapes.

    A runtime can therefore precompute the matrices once for each shape.

    Args:
        image: (1, 3, H, W) float pixels in 0–255.
        height: the output height, as an integer or a traced tensor.
        width: the output width, likewise.
        method: `BILINEAR` or `BICUBIC`.
        round_to_uint8: whether to reproduce uint8 arithmetic. The result's dtype is still float.
    """
    vertical = _build_resize_matrix(image.shape[2], height, method)
    horizontal = _build_resize_matrix(image.shape[3], width, method)
    if not round_to_uint8:
        return vertical @ (image @ horizontal.T)
    return _round_pixels(
        _round_to_fixed_point(vertical) @ _round_pixels(image @ _round_to_fixed_point(horizontal).T)
    )


def _build_resize_matrix(input_length: Any, output_length: Any, method: int) -> Tensor:
    """Return the (output_length, input_length) weights. During tracing, lengths are tensors."""
    scale = (torch.zeros(1) + input_length) / output_length
    centers = (torch.arange(output_length).float() + 0.5) * scale
    x = ((torch.arange(input_length).float() + 0.5 - centers[:, None]) / scale.clamp(min=1)).abs()
    if method == BILINEAR:
        weights = (1 - x).clamp(min=0)
    else:  # Keys' cubic kernel, with a = −1/2
        clamped_x = x.clamp(max=2)
        outer_weights = ((clamped_x - 5) * clamped_x + 8) * clamped_x * -0.5 + 2
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer_weights)
    return weights / weights.sum(1, keepdim=True)


def _round_to_fixed_point(weights: Tensor) -> Tensor:
    """Round `weights` to int16 fixed point, which determines how sums near x.5 are rounded."""
    scale = 2 ** ((32767.5 / weights.max()).log2().ceil() - 1)
    return (weights * scale).round() / scale
