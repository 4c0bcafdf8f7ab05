"""Conversion between a mosaic and an image whose four channels are the Bayer planes."""

from __future__ import annotations

import cv2
import numpy as np


def pack_planes(mosaic: np.ndarray) -> np.ndarray:
    """Convert an (H, W) float32 mosaic to (H/2, W/2, 4) planes, padding an odd edge."""
    height, width = mosaic.shape
    if height % 2 or width % 2:
        mosaic = np.pad(mosaic, ((0, height % 2), (0, width % 2)), mode="reflect")
    pairs = mosaic.view(np.int64)  # copying two pixels as one element is several times faster
    return np.stack([pairs[0::2], pairs[1::2]], -1).view(np.float32)


def unpack_planes(planes: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Invert `pack_planes` for a mosaic of `shape`."""
    pairs = np.ascontiguousarray(planes.view(np.int64).transpose(0, 2, 1))
    return pairs.reshape(-1, planes.shape[1]).view(np.float32)[: shape[0], : shape[1]]


def compute_luma(planes: np.ndarray) -> np.ndarray:
    """Return the (h, w) mean of (h, w, 4) float32 `planes`."""
    return (planes.reshape(-1, 4) @ np.full(4, 0.25, np.float32)).reshape(planes.shape[:2])


def blend_planes(first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Interpolate from `first` to `second` by `weight`, which is resized to their resolution."""
    weight = cv2.resize(weight, first.shape[1::-1])
    return cv2.blendLinear(first, second, 1 - weight, weight)
