"""The preprocessing in a fixed-shape graph: sensor counts to the resized linear mosaic."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawdet.raw.bayer import get_same_color_offsets
from rawdet.raw.frame import SITES, RawFrame, map_box
from rawdet.raw.resampling import InputSize


def _make_blank_frame(height: int, width: int) -> RawFrame:
    mosaic = np.zeros((height, width), np.uint16)
    return RawFrame(mosaic, (0.0,) * 4, 1.0, (height, width), (0, 0, width, height))


def _compute_downsample_factor(frame: RawFrame, downsampled: RawFrame) -> int:
    left, _, right, _ = map_box(downsampled.window, frame.window, frame.mosaic_box)
    return round((right - left) / downsampled.mosaic.shape[1])


def _build_downsample_kernels(factor: int) -> Tensor:
    """Return the (4, 1, 2·factor, 2·factor) kernels that compute `downsample`, one per site."""
    kernels = torch.zeros(4, 1, 2 * factor, 2 * factor)
    for kernel, site in zip(kernels, SITES, strict=True):
        rows, columns = zip(*get_same_color_offsets(site, factor), strict=True)
        kernel[0, rows, columns] = 1 / len(rows)
    return kernels


class CountsPreprocessor(nn.Module):
    """Downsampling, resizing and level normalization, as traceable operations for one shape.

    Args:
        size: the detector's input size.
        shape: the (height, width) of the sensor counts.

    Attributes:
        resample_plan: the plan that `size` gives for a frame of `shape`, which this reproduces.
    """

    def __init__(self, size: InputSize, shape: tuple[int, int]) -> None:
        super().__init__()
        full_frame = _make_blank_frame(*shape)
        downsampled = size.downsample_frame(full_frame)
        plan = size.plan_full_frame_resampling(downsampled)
        self.resample_plan = plan
        factors = (
            _compute_downsample_factor(full_frame, downsampled),
            _compute_downsample_factor(downsampled, plan.frame),
        )
        self._kernels = [_build_downsample_kernels(factor) for factor in factors if factor > 1]
        # Within two pixels of the mosaic's shape, the plan crops or reflect-pads it instead of
        # interpolating. `_padding` is (left, right, top, bottom), and negative for a crop.
        self._is_crop_or_pad = factors[1] == 1 and plan.is_identity
        self._padding = [0, plan.shape[1] - downsampled.mosaic.shape[1]]
        self._padding += [0, plan.shape[0] - downsampled.mosaic.shape[0]]

    def forward(self, counts: Tensor, levels: Tensor) -> Tensor:
        """Return the (1, 1, h, w) float mosaic, from 0 at black to 1 at white.

        Args:
            counts: (1, 1, H, W) integer sensor counts.
            levels: (5,) the black level of each of the four sites, then the white level.
        """
        mosaic = counts.float()
        black = levels[:4].view(1, 1, 2, 2)
        for kernels in self._kernels:
            kernel_size = int(kernels.shape[-1])  # during tracing, a dimension is a tensor
            black = black.repeat(1, 1, kernel_size // 2, kernel_size // 2)
            mosaic = F.pixel_shuffle(F.conv2d(mosaic, kernels, stride=kernel_size), 2)
            black = F.pixel_shuffle(F.conv2d(black, kernels, stride=kernel_size), 2)
        height, width = self.resample_plan.shape
        if self._is_crop_or_pad and any(self._padding):
            padded = F.pad(mosaic, [max(0, length) for length in self._padding], "reflect")
            mosaic = padded[..., :height, :width]
        if not self.resample_plan.is_identity:
            for axis in (0, 1):
                lower_indices, upper_indices, weights = map(
                    torch.from_numpy, self.resample_plan.compute_interpolation_taps(axis)
                )
                lower = mosaic.index_select(2 + axis, lower_indices)
                upper = mosaic.index_select(2 + axis, upper_indices)
                mosaic = lower + (upper - lower) * weights.unsqueeze(1 - axis)
        black = black.repeat(1, 1, 1, width // 2)
        row_pairs = mosaic.reshape(1, height // 2, 2, width)
        return ((row_pairs - black) / (levels[4] - black)).view(1, 1, height, width)

    def map_boxes_to_counts(self, boxes: Tensor) -> Tensor:
        """Map (N, 4) `boxes` from pixels of the resized mosaic to pixels of the `counts` input."""
        left, top, right, bottom = self.resample_plan.window
        height, width = self.resample_plan.shape
        scale = torch.tensor([(right - left) / width, (bottom - top) / height] * 2)
        return boxes * scale + torch.tensor([float(left), float(top)] * 2)
