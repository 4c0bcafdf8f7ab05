"""A fast RGB preview of a frame, for display only."""

from __future__ import annotations

import cv2
import numpy as np

from rawdet.raw.frame import SITE_CHANNEL, RawFrame

_FULL_SCALE = 0xFFFF


def render_preview(frame: RawFrame) -> np.ndarray:
    """Return an (H, W, 3) uint8 RGB image of the mosaic's size, which covers `frame.window`."""
    linear = frame.linear()
    stride = 2 * (1 + len(linear) // 200)
    cells = linear[: len(linear) // 2 * 2, : linear.shape[1] // 2 * 2]
    rgb_samples = np.stack(
        [cells[y::stride, x::stride].ravel() for y, x in ((0, 0), (0, 1), (1, 1))], 1
    )
    channel_means = rgb_samples.mean(0).clip(min=1e-9)
    gains = np.array(
        frame.white_balance or frame.daylight_balance or channel_means[1] / channel_means
    )
    white = max(min(np.quantile(rgb_samples.max(1), 0.99), 20 * channel_means[1]), 1e-9)
    gains *= _FULL_SCALE / gains.min() / white
    row_gains = frame.tile_site_values(tuple(gains[list(SITE_CHANNEL)]))
    for row in (0, 1):
        linear[row::2] *= row_gains[row]
    counts = linear.clip(0, _FULL_SCALE).astype(np.uint16)
    rgb = cv2.cvtColor(counts, cv2.COLOR_BayerRGGB2RGB)
    matrix = np.reshape(frame.color_matrix or np.eye(3), (3, 3))
    return cv2.convertScaleAbs(cv2.sqrt(cv2.transform(rgb, matrix).astype("f4")), alpha=255 / 256)
