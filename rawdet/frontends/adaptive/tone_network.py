"""The networks of the learned tone mapper, which run on a grid of fixed size.

Levels are linear camera RGB, on the scale where the frame's highlight level is 1.
"""

from __future__ import annotations

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from rawdet.frontends.scaling import resize_bilinear

TONE_WEIGHTS_PATH = Path(__file__).with_name("tone_network.safetensors")
"""The pretrained weights, which tools/train_adaptive.py writes."""

TONE_GRID_SIZE = 128
"""The height and width of the input, so that the result does not depend on the resolution."""

TONE_LAYER_SHAPES = {
    "offset_stem": (16, 6, 4, 4),
    "offset_down": (32, 16, 2, 2),
    "offset_context": (32, 38, 1, 1),
    "offset_color": (3, 32, 1, 1),
    "offset_profile": (1, 32, 3, 3),
    "stem": (16, 3, 4, 4),
    "down_1": (16, 16, 4, 4),
    "encoder_1": (16, 16, 3, 3),
    "down_2": (32, 16, 4, 4),
    "encoder_2": (32, 32, 3, 3),
    "down_3": (32, 32, 2, 2),
    "encoder_3": (32, 32, 3, 3),
    "context": (32, 64, 1, 1),
    "decoder_3": (32, 32, 3, 3),
    "decoder_2": (32, 32, 3, 3),
    "tint": (3, 32, 1, 1),
    "up": (16, 32, 1, 1),
    "decoder_1": (16, 16, 3, 3),
    "decoder_0": (16, 16, 3, 3),
    "head": (3, 16, 1, 1),
}
"""The shape of each convolution's weight. An even kernel has a stride of 2."""

_DARK_CELL_COUNT = 16  # of 32 × 32
_BRIGHT_CELL_COUNT = 205  # a fifth
_TIE_BREAK_WEIGHT = 1e-4
_RETAINED_LEVEL = 0.025  # the darkest cell keeps this, except for what is within the noise
_MAX_STRETCH = 6.0  # the largest ratio of the offset to the frame's range of levels
_MAX_SHADOW_STRETCH = 12.0  # the same for the range from the darkest areas to the brightest fifth
_DEAD_ZONE_STOPS = 0.15  # so that evenly lit areas get a gain of exactly 1


def compute_stops(level: Tensor, noise_std: Tensor) -> Tensor:
    """Return the base-2 logarithm of `level`, with a floor at the noise of a 4×4 pixel mean."""
    return (level.clamp(min=0) + (noise_std / 4 + 2.0**-20)).log2()


def slice_bilateral_grid(coefficients: Tensor, guide_stops: Tensor) -> Tensor:
    """Evaluate a bilateral grid whose intensity axis is a soft step.

    The step puts the edges of the gain on those of `guide_stops`, at any resolution.

    Args:
        coefficients: (N, 3, h, w) in stops: the gain of bright pixels, the additional gain of dark
            pixels, and the level that separates them.
        guide_stops: (N, 1, H, W), the brightness from `compute_stops`.

    Returns:
        (N, 1, H, W) gains in stops.
    """
    base, step, threshold = resize_bilinear(coefficients, guide_stops.shape[2:]).split(1, 1)
    gain_stops = base + step * torch.sigmoid(threshold - guide_stops)
    return gain_stops - gain_stops.clamp(-_DEAD_ZONE_STOPS, _DEAD_ZONE_STOPS)


def _upsample_features(features: Tensor) -> Tensor:
    return F.interpolate(features, scale_factor=2.0, mode="bilinear", align_corners=False)


class ToneNetwork(nn.Module):
    """Predicts the offset and the gain that turn a frame into an evenly lit one.

    Its weights are buffers, so checkpoints store them but training a detector does not update them.
    """

    def __init__(self) -> None:
        super().__init__()
        for name, tensor in load_file(TONE_WEIGHTS_PATH).items():
            self.register_buffer(name, tensor.float())

    def _apply_conv(self, name: str, x: Tensor) -> Tensor:
        kernel_size = TONE_LAYER_SHAPES[name][-1]
        weight = self.get_buffer(f"{name}_weight")
        bias = self.get_buffer(f"{name}_bias")
        return F.conv2d(x, weight, bias, 2 - kernel_size % 2, (kernel_size - 1) // 2)

    def _apply_residual_conv(self, name: str, x: Tensor) -> Tensor:
        return x + self._apply_conv(name, x).relu()

    def predict_offset(self, grid: Tensor, noise_std: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Predict the level that haze, flare and a wrong black level add to the scene.

        It is a fraction of the darkest levels, which it therefore cannot exceed.

        Args:
            grid: (N, 3, TONE_GRID_SIZE, TONE_GRID_SIZE) levels, not clipped at black.
            noise_std: (N, 1, 1, 1), the standard deviation of one pixel's noise at black.

        Returns:
            The (N, 3, 1, 1) color of the offset, the (N, 1, 4, 4) profile that multiplies it, and
            the (N, 3, 1, 1) color of the darkest areas.
        """
        cells = F.avg_pool2d(grid, 4)
        brightness = cells.mean(1, keepdim=True)
        # Otherwise rounding, which differs between runtimes, would order equally bright colors.
        sort_keys = brightness + _TIE_BREAK_WEIGHT * (cells[:, :1] + cells[:, 1:2] / math.pi)
        dark_indices = sort_keys.flatten(2).topk(_DARK_CELL_COUNT, largest=False).indices
        dark = cells.flatten(2).gather(2, dark_indices.expand(-1, 3, -1)).mean(2)[..., None, None]
        dark_level = dark.mean(1, keepdim=True)
        floor = noise_std / 4 + dark_level.abs() + 2.0**-20
        x = torch.cat([cells, brightness, -brightness], 1)
        means = F.avg_pool2d(x[:, :3], 2)
        extremes = F.max_pool2d(x[:, 3:], 2)
        x = torch.cat([means, extremes[:, :1], -extremes[:, 1:]], 1)
        x = (x.clamp(min=0) / floor + 0.25).log()
        x = torch.cat([x[:, :3] - x[:, :3].mean(1, keepdim=True), x[:, 3:] / 2], 1)
        x = torch.cat([x, x[:, 3:4] - x[:, 4:]], 1)
        x = self._apply_conv("offset_down", self._apply_conv("offset_stem", x).relu()).relu()
        summary = torch.cat(
            [
                x.mean((2, 3), keepdim=True),
                dark / floor,
                noise_std / 4 / floor,
                floor.log() / 4,
                floor.sqrt(),
            ],
            1,
        )
        context = self._apply_conv("offset_context", summary).relu()
        noise_level = torch.minimum(2 * noise_std, 0.8 * dark_level.abs() + 1e-12)
        min_level = brightness.amin((2, 3), keepdim=True)
        bright_level = brightness.flatten(1).topk(_BRIGHT_CELL_COUNT).values[:, -1:, None, None]
        # If most of the frame is as dark as its darkest areas, they are a background and not haze.
        max_level = torch.minimum(
            min_level - _RETAINED_LEVEL, _MAX_SHADOW_STRETCH * (bright_level - dark_level)
        )
        max_level = torch.maximum(max_level, noise_level)
        # A frame without contrast is a flat surface, or saturated.
        max_level = torch.minimum(max_level, _MAX_STRETCH * (1 - dark.amax(1, keepdim=True)).relu())
        scale = (max_level / dark_level.clamp(min=1e-12)).clamp(max=1)
        # A saturated color can have a channel below that of the darkest areas.
        channel_minima = cells.amin((2, 3), keepdim=True) + noise_std / 4
        max_scales = (channel_minima.relu() + 1e-12) / (dark.relu() + 1e-12)
        scale = torch.minimum(scale, max_scales.amin(1, keepdim=True))
        color = dark * scale * self._apply_conv("offset_color", context).sigmoid()
        # Only dense haze varies over the frame.
        local_dark = -F.max_pool2d(extremes[:, 1:], 4)
        excess = ((local_dark - dark_level) / floor).clamp(0, 1)
        fraction = self._apply_conv("offset_profile", (x + context).relu()).sigmoid()
        return color, 1 + excess * fraction * (5 * dark_level - 1.5).clamp(0, 1), dark

    def forward(self, grid: Tensor, noise_std: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the gain that compensates for the illumination, but not for reflectance.

        Args:
            grid: as for `predict_offset`, with the offset removed.
            noise_std: as for `predict_offset`.

        Returns:
            The (N, 3, 64, 64) coefficients for `slice_bilateral_grid`, and the (N, 2) logarithms
            of the red and blue gains that give the shadows the color of the lit areas.
        """
        red, green, blue = compute_stops(grid, noise_std).split(1, 1)
        chroma = torch.cat([red - green, blue - green], 1)
        chroma = chroma - chroma.mean((2, 3), keepdim=True)  # independent of the white balance
        brightness = (red + blue) / 4 + green / 2
        x = torch.cat([brightness / 2 + 1.5, chroma.clamp(-2, 2)], 1)
        skip_0 = self._apply_conv("stem", x.contiguous(memory_format=torch.channels_last)).relu()
        skip_1 = self._apply_residual_conv("encoder_1", self._apply_conv("down_1", skip_0))
        skip_2 = self._apply_residual_conv("encoder_2", self._apply_conv("down_2", skip_1))
        x = self._apply_residual_conv("encoder_3", self._apply_conv("down_3", skip_2))
        summary = torch.cat([F.avg_pool2d(x, 8), F.max_pool2d(x, 8)], 1)
        x = self._apply_residual_conv(
            "decoder_3", (x + self._apply_conv("context", summary)).relu()
        )
        x = self._apply_residual_conv("decoder_2", skip_2 + _upsample_features(x))
        tints, attention = self._apply_conv("tint", x).flatten(2).split([2, 1], 1)
        x = skip_1 + _upsample_features(self._apply_conv("up", x))
        x = skip_0 + _upsample_features(self._apply_residual_conv("decoder_1", x))
        x = self._apply_conv("head", self._apply_residual_conv("decoder_0", x))
        base, step, threshold = x.split(1, 1)
        threshold = threshold + F.avg_pool2d(brightness, 2)
        return torch.cat([base, step.abs(), threshold], 1), (tints * attention.softmax(2)).sum(2)
