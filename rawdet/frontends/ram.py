"""The Raw Adaptation Module of Gamrian et al., ICCV 2025, written from its description."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawdet.frontends.base import Frontend
from rawdet.frontends.curves import safe_pow
from rawdet.frontends.demosaic import demosaic_half_size
from rawdet.frontends.ops import build_conv_block, denormalize_features
from rawdet.frontends.registry import register_frontend


def _build_head(out_features: int) -> nn.Module:
    return nn.Sequential(nn.Linear(128, 128), nn.LeakyReLU(), nn.Linear(128, out_features))


@register_frontend("ram")
class RawAdaptationModule(Frontend):
    """Four parallel image-adaptive operations, fused by convolutions into a half-size image.

    The operations are channel gains, a color matrix, a gamma curve and an offset. An encoder
    predicts their parameters from the full frame.
    """

    has_random_init = True

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(
                nn.Sequential(
                    build_conv_block(in_channels, out_channels, kernel_size), nn.MaxPool2d(2)
                )
                for in_channels, out_channels, kernel_size in (
                    (3, 16, 7),
                    (16, 32, 5),
                    (32, 128, 3),
                )
            )
        )
        self.gains = _build_head(3)
        self.matrix = _build_head(9)
        self.exponent = _build_head(1)
        self.offset = _build_head(1)
        self.fusion = nn.Sequential(
            build_conv_block(12, 16, 3),
            build_conv_block(16, 64, 3),
            build_conv_block(64, 16, 3),
            nn.Conv2d(16, 3, 1),
            nn.BatchNorm2d(3),
        )

    def process_mosaic(self, mosaic: Tensor, color: Tensor | None) -> Tensor:
        rgb = demosaic_half_size(mosaic).clamp(0, 1)
        return self._apply_operations(rgb, self._compute_embedding(rgb))

    def make_tile_renderer(
        self, mosaic: Tensor, color: Tensor | None
    ) -> Callable[[slice, slice], Tensor]:
        rgb = demosaic_half_size(mosaic).clamp_(0, 1)
        embedding = self._compute_embedding(rgb)

        def render_tile(*mosaic_slices: slice) -> Tensor:
            rows, columns = (slice(span.start // 2, span.stop // 2) for span in mosaic_slices)
            return self._apply_operations(rgb[..., rows, columns], embedding)

        return render_tile

    def _compute_embedding(self, rgb: Tensor) -> Tensor:
        """Return the (N, 128) global feature vector from which the heads predict."""
        thumbnail = F.interpolate(rgb, (256, 256), mode="bilinear", align_corners=False)
        return self.encoder(thumbnail.contiguous(memory_format=torch.channels_last)).mean((2, 3))

    def _apply_operations(self, rgb: Tensor, embedding: Tensor) -> Tensor:
        branches = (
            self.gains(embedding)[..., None, None] * rgb,
            torch.einsum("nij,njhw->nihw", self.matrix(embedding).view(-1, 3, 3), rgb),
            safe_pow(rgb, self.exponent(embedding).sigmoid()[..., None, None]),
            rgb + self.offset(embedding).sigmoid()[..., None, None],
        )
        stacked = torch.cat(branches, 1).contiguous(memory_format=torch.channels_last)
        return denormalize_features(self.fusion(stacked))
