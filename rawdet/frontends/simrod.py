"""The front-end of SimROD, AAAI 2026, written from its description."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rawdet.frontends.base import OUTPUT_WHITE, Frontend
from rawdet.frontends.curves import safe_pow
from rawdet.frontends.demosaic import pack_bayer_planes
from rawdet.frontends.ops import build_conv_block, denormalize_features
from rawdet.frontends.registry import register_frontend


def _build_branch(in_channels: int) -> nn.Module:
    return nn.Sequential(build_conv_block(in_channels, 8, 3), build_conv_block(8, 16, 3))


@register_frontend("simrod")
class SimROD(Frontend):
    """A learned gamma for each Bayer plane, then convolutions guided by the two green planes.

    The output has half the height and width of the mosaic.
    """

    has_random_init = True

    def __init__(self) -> None:
        super().__init__()
        self.gamma_logits = nn.Parameter(torch.zeros(4))
        self.all_planes = _build_branch(4)
        self.greens = _build_branch(2)
        self.to_rgb = nn.Conv2d(32, 3, 1)

    def process_mosaic(self, mosaic: Tensor, color: Tensor | None) -> Tensor:
        gamma = 7 + 3.5 * (self.gamma_logits.tanh() + 1) / 2
        planes = OUTPUT_WHITE * safe_pow(pack_bayer_planes(mosaic), 1 / gamma[:, None, None])
        planes = planes.contiguous(memory_format=torch.channels_last)
        features = self.all_planes(planes)
        guided_features = features + self.greens(planes[:, 1:3])
        return denormalize_features(self.to_rgb(torch.cat([features, guided_features], 1)))
