"""Layers and output scaling that the convolutional front-ends (`ram`, `simrod`) share."""

from __future__ import annotations

from torch import Tensor, nn

# ImageNet's pixel statistics on the 0–255 scale, averaged over R, G and B.
_IMAGENET_MEAN = 114.5
_IMAGENET_STD = 57.6


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int, bias: bool = True
) -> nn.Module:
    """Return a size-preserving Conv2d, BatchNorm2d, LeakyReLU block; arguments are Conv2d's."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=bias),
        nn.BatchNorm2d(out_channels),
        nn.LeakyReLU(inplace=True),
    )


def denormalize_features(features: Tensor) -> Tensor:
    """Map unit-variance `features` to the 0–255 scale, inverting the detector's normalization."""
    return features * _IMAGENET_STD + _IMAGENET_MEAN
