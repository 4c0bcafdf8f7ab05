"""Compact, asynchronous transfer of frames to a GPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. A copy to a CUDA device is asynchronous.

    Args:
        array: uint16 is reinterpreted as int16, which more of torch's kernels support.
        device: the target device. On the CPU, the tensor may share memory with `array`.
    """
    array = np.require(array, requirements=("C", "W"))
    tensor = torch.from_numpy(array.view(np.int16) if array.dtype == np.uint16 else array)
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def normalize_counts(counts: Tensor, levels: Tensor) -> Tensor:
    """Return `counts` as floats from 0 at black to 1 at white, as `RawFrame.linear` does.

    Args:
        counts: an (H, W) mosaic from `upload_array`.
        levels: (5,) the black level of each of the four sites, then the white level.
    """
    height, width = counts.shape
    counts = counts.int() & 0xFFFF if counts.dtype == torch.int16 else counts
    black = levels[:4].view(2, 2).repeat(-(-height // 2), -(-width // 2))[:height, :width]
    return (counts - black) / (levels[4] - black)
