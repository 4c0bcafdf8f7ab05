"""Edge-preserving luma denoising, scaled by the estimated noise."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawdet.frontends.conditional import ConditionalBranch

# Each pass is (dy, dx, threshold), where dy and dx are the offset of the neighbor. The threshold
# is the mean squared difference, in units of the noise variance, at which the flow is halved.
# The thresholds were fitted to minimize the difference between dark and bright frames.
_PASSES = ((0, 1, 4.0), (1, 0, 2.2), (0, 2, 1.5), (2, 0, 0.75), (0, 4, 0.75), (4, 0, 0.4))
_DIFFUSION_RATE = 0.3  # below 1/2, so that each pass is a weighted average
_CLEAN_SNR = 20.0  # the mid-tone SNR at and above which the denoiser is off
_BOX_BLUR_COUNT = 3  # 3×3 box blurs in the unsharp mask


def _sum_3x3(image: Tensor) -> Tensor:
    """Sum each 3×3 neighborhood. On one channel this is faster than pooling or convolution."""
    padded = F.pad(image, (1, 1, 1, 1), mode="replicate")
    vertical_sums = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return vertical_sums[..., :-2] + vertical_sums[..., 1:-1] + vertical_sums[..., 2:]


class LumaDenoiser(nn.Module):
    """Perona-Malik diffusion, followed by an unsharp mask that restores the lost contrast."""

    def __init__(self) -> None:
        super().__init__()
        self.shortcut = ConditionalBranch()
        self.sharpening = nn.Parameter(torch.tensor(0.8))
        thresholds = [threshold for _, _, threshold in _PASSES]
        self.log_thresholds = nn.Parameter(torch.tensor(thresholds).log())

    def forward(
        self,
        luma: Tensor,
        shot_noise_gain: Tensor,
        read_noise_variance: Tensor,
        relative_noise: Tensor,
    ) -> Tensor:
        """Denoise `luma`, whose noise variance is `shot_noise_gain * luma + read_noise_variance`.

        Args:
            luma: (N, 1, H, W), linear.
            shot_noise_gain: broadcastable to `luma`.
            read_noise_variance: broadcastable to `luma`.
            relative_noise: (N, 1, 1, 1), 1 / SNR² in the mid-tones.

        Returns:
            (N, 1, H, W) linear luma.
        """
        blend_weight = (relative_noise * _CLEAN_SNR**2 - 1).clamp(0, 1)

        def denoise_luma() -> Tensor:
            return self._denoise_and_blend(luma, shot_noise_gain, read_noise_variance, blend_weight)

        if torch.is_grad_enabled():  # distributed training needs a gradient for every parameter
            return denoise_luma()
        return self.shortcut.run_if_nonzero(blend_weight, denoise_luma, lambda: luma)

    def _denoise_and_blend(
        self,
        luma: Tensor,
        shot_noise_gain: Tensor,
        read_noise_variance: Tensor,
        blend_weight: Tensor,
    ) -> Tensor:
        # The generalized Anscombe transform gives the noise unit variance. This form of it is also
        # valid when `shot_noise_gain` is 0.
        black_variance = read_noise_variance + 1e-12
        stabilized = (2 * luma) / (
            torch.addcmul(black_variance, shot_noise_gain, luma.clamp(min=0)).sqrt()
            + black_variance.sqrt()
        )
        stabilized = self._apply_unsharp_mask(self._apply_diffusion(stabilized))
        denoised = stabilized * torch.addcmul(
            black_variance.sqrt(), shot_noise_gain / 4, stabilized.clamp(min=0)
        )
        return torch.addcmul(luma, blend_weight, denoised - luma)

    def _apply_diffusion(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        for (dy, dx, _), log_threshold in zip(_PASSES, self.log_thresholds, strict=True):
            neighbor = F.pad(image, (0, dx, 0, dy), mode="replicate")[..., dy:, dx:]
            difference = neighbor - image
            edge_strength = _sum_3x3(difference * difference) * (torch.exp(-log_threshold) / 9)
            inflow = difference / (1 + edge_strength * edge_strength)
            outflow = F.pad(inflow, (dx, 0, dy, 0))[..., :height, :width]
            image = torch.add(image, inflow - outflow, alpha=_DIFFUSION_RATE)
        return image

    def _apply_unsharp_mask(self, image: Tensor) -> Tensor:
        box_sums = image
        for _ in range(_BOX_BLUR_COUNT):
            box_sums = _sum_3x3(box_sums)
        return image + self.sharpening * torch.sub(image, box_sums, alpha=9.0**-_BOX_BLUR_COUNT)
