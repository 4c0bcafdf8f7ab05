"""Adaptation of an RGB-pretrained ResNet stem to mosaic input."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from rawdet.utils.errors import RawError

# The kernels of bilinear demosaicing.
_RED_BLUE_KERNEL = torch.tensor([[1.0, 2, 1], [2, 4, 2], [1, 2, 1]]) / 4
_GREEN_KERNEL = torch.tensor([[0.0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4


@torch.no_grad()
def fold_demosaic_into_stem(backbone: nn.Module, input_format: str) -> None:
    """Fold bilinear demosaicing into the weights of the first convolution, in place.

    The curve front-ends repeat the RGGB mosaic in three channels, which is a gray checkerboard to
    RGB-pretrained weights. With a stride of 2, each kernel tap always samples the same Bayer site.
    Each channel's filter is therefore convolved with the demosaicing kernel, and masked to the
    sites of its color. The result is truncated to the original kernel size.

    Args:
        backbone: A backbone whose first convolution has 3 input channels.
        input_format: The order of those channels, "RGB" or "BGR".

    Raises:
        RawError: If the stride of that convolution is not 2.
    """
    conv = next(
        module
        for module in backbone.modules()
        if isinstance(module, nn.Conv2d) and module.in_channels == 3
    )
    if conv.stride != (2, 2):
        raise RawError(
            "MODEL.FRONTEND.DEMOSAIC_IN_STEM requires a first convolution of stride 2, "
            f"got {conv.stride}"
        )
    row_parity, column_parity = (
        (torch.arange(conv.kernel_size[axis]) - int(conv.padding[axis])) % 2 for axis in (0, 1)
    )
    tap_colors = row_parity[:, None] + column_parity  # 0, 1 and 2 are red, green and blue
    for channel, color in enumerate(input_format):
        kernel = (_GREEN_KERNEL if color == "G" else _RED_BLUE_KERNEL).to(conv.weight)[None, None]
        filters = F.conv2d(conv.weight[:, channel, None], kernel, padding=1)[:, 0]
        conv.weight[:, channel] = filters * (tap_colors == "RGB".index(color)).to(filters)
