"""Chroma denoising, scaled by the estimated noise. A noise-free image is left unchanged."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rawdet.frontends.scaling import downsample_2x, upsample_2x

# For each pyramid level, finest first: the local energy, in units of the noise variance, at which
# the detail is attenuated by half.
_THRESHOLDS = (20.0, 0.25, 0.8)


class ChromaDenoiser(nn.Module):
    """Shrinks each level of a Laplacian pyramid where its local energy is near the noise level."""

    def __init__(self) -> None:
        super().__init__()
        self.log_thresholds = nn.Parameter(torch.tensor(_THRESHOLDS).log())

    def forward(
        self, image: Tensor, shot_noise_gain: Tensor, read_noise_variance: Tensor, level: int = 0
    ) -> Tensor:
        """Denoise the chroma of `image` at pyramid `level` and, recursively, at the coarser levels.

        The noise variance is `shot_noise_gain * luma + read_noise_variance`.

        Args:
            image: (N, 3, H, W), linear luma followed by two chroma channels.
            shot_noise_gain: (N, 1, H, W), spatially smooth.
            read_noise_variance: (N, 1, H, W), spatially smooth.
            level: the pyramid level of `image`; 0 is the finest.

        Returns:
            (N, 2, H, W) denoised chroma.
        """
        coarse = downsample_2x(image)
        shot_noise_gain = shot_noise_gain[..., ::2, ::2]
        read_noise_variance = read_noise_variance[..., ::2, ::2]
        low_pass = upsample_2x(coarse, image)
        detail = image - low_pass
        if level + 1 == len(_THRESHOLDS):
            base_chroma = low_pass[:, 1:]
        else:
            coarse_chroma = self(coarse, shot_noise_gain, read_noise_variance, level + 1)
            base_chroma = upsample_2x(coarse_chroma, image)
        # The energy includes luma, so that color is preserved along edges.
        energy = downsample_2x((detail * detail).sum(1, keepdim=True))
        noise_variance = shot_noise_gain * coarse[:, :1].clamp(min=0) + read_noise_variance
        threshold = noise_variance * self.log_thresholds[level].exp()
        detail_weight = 1 / (1 + (threshold / (energy + 1e-12)).clamp(max=1e3).square())
        return torch.addcmul(base_chroma, upsample_2x(detail_weight, image), detail[:, 1:])
