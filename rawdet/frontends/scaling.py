"""Bilinear resizing of (N, C, H, W) images."""

from __future__ import annotations

import cv2
import torch
import torch.nn.functional as F
from torch import Tensor

from rawdet.frontends.conditional import is_untracked_cpu_float32


def resize_bilinear(image: Tensor, size: int | torch.Size) -> Tensor:
    """Resize `image` to `size`, a length or a (height, width), without antialiasing."""
    return F.interpolate(image, size, mode="bilinear", align_corners=False)


def downsample_2x(image: Tensor) -> Tensor:
    """Return the means of 2×2 pixel blocks. An odd height or width is padded by replication."""
    if torch.jit.is_tracing() or image.shape[-2] % 2 or image.shape[-1] % 2:
        image = F.pad(image, (0, 1, 0, 1), mode="replicate")
    return _scale_bilinear(image, 0.5)


def upsample_2x(image: Tensor, reference: Tensor) -> Tensor:
    """Double the size of `image`, and crop the result to the height and width of `reference`."""
    return _scale_bilinear(image, 2.0)[..., : reference.shape[-2], : reference.shape[-1]]


def _scale_bilinear(image: Tensor, factor: float) -> Tensor:
    if not is_untracked_cpu_float32(image):
        return F.interpolate(image, scale_factor=factor, mode="bilinear", align_corners=False)
    # OpenCV computes the same result ten times as fast.
    height, width = (int(length * factor) for length in image.shape[-2:])
    batch = image.numpy(force=True)[..., : int(height / factor), : int(width / factor)]
    resized = image.new_empty((*image.shape[:2], height, width))
    for source_planes, target_planes in zip(batch, resized.numpy(), strict=True):
        for source, target in zip(source_planes, target_planes, strict=True):
            cv2.resize(source, (width, height), target)
    return resized
