"""Geometry of axis-aligned boxes."""

from __future__ import annotations

import numpy as np


def compute_pairwise_iou(
    first: np.ndarray, second: np.ndarray, is_crowd: np.ndarray | bool = False
) -> np.ndarray:
    """Return the (N, G) IoU of two sets of boxes.

    Args:
        first: (N, 4) x0, y0, x1, y1.
        second: (G, 4) x0, y0, x1, y1.
        is_crowd: (G,) the crowd boxes in `second`. For these, as in COCO, the intersection is
            divided by the area of the box in `first` instead of the union.
    """
    top_left = np.maximum(first[:, None, :2], second[:, :2])
    bottom_right = np.minimum(first[:, None, 2:], second[:, 2:])
    intersection = (bottom_right - top_left).clip(min=0).prod(2)
    first_area = (first[:, 2:] - first[:, :2]).prod(1)[:, None]
    second_area = (second[:, 2:] - second[:, :2]).prod(1)
    union = first_area + second_area - intersection
    return intersection / np.where(is_crowd, first_area, union).clip(min=1e-12)
