"""Learned local tone mapping, and the highlight roll-off."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawdet.frontends.adaptive.statistics import FrameMeasurements, compute_luma
from rawdet.frontends.adaptive.temporal_smoothing import TemporalSmoother
from rawdet.frontends.adaptive.tone_network import (
    TONE_GRID_SIZE,
    ToneNetwork,
    compute_stops,
    slice_bilateral_grid,
)
from rawdet.frontends.scaling import resize_bilinear

_MAX_GAIN_STOPS = 14.0
_MIN_FITTED_VARIANCE = 2e-9  # below it, rounding decides the noise fit of a noise-free frame
_MAX_AMPLIFIED_NOISE = 0.1  # the read noise after the gain, as a fraction of the highlight level
# Deeper shadows are rare in training, so the network underestimates them.
_TRAINED_STOPS = 7.5
_EXTRAPOLATION_SLOPE = 0.5
# The gain of an area rises from none to full between these local SNRs.
_ZERO_GAIN_SNR = 0.4
_FULL_GAIN_SNR = 1.2
_MIN_HIGHLIGHT_SNR = 7.0  # a frame with noisier highlights gets no gain
_SNR_GRID_SIZE = 24
# The lowest SNR that the median level keeps after the offset is subtracted. An offset below either
# of the next two limits is exempt.
_MIN_MEDIAN_SNR = 6.0
_UNLIMITED_OFFSET_FRACTION = 0.6  # of the median level
_UNLIMITED_OFFSET = 0.1  # as a fraction of the highlight level
_MEDIAN_POOL_SIZE = 8  # in grid cells
_TINT_DEAD_ZONE = 0.2  # a smaller predicted tint is more often the color of the objects
_SHOULDER_START = 0.7  # as a fraction of white


@dataclass(frozen=True)
class ToneMap:
    """The local corrections of N frames, on the scale where the highlight level is 1.

    The corrected level is `(level - offset * offset_profile) * gain`.

    Attributes:
        gain: (N, 1, H/4, W/4) linear gains.
        offset: (N, 3), the camera RGB that haze, flare and a wrong black level add.
        offset_profile: (N, 1, H/4, W/4) factors of `offset`.
        shadow_balance: (N, 3), the RGB gains that remove the tint of deep shadows.
    """

    gain: Tensor
    offset: Tensor
    offset_profile: Tensor
    shadow_balance: Tensor


def compute_shadow_weight(gain: Tensor) -> Tensor:
    """Return the fraction of the light that is missing where the local gain is `gain`."""
    return (1 - gain.reciprocal()).relu()


def compress_highlights(linear: Tensor, peak: Tensor) -> Tensor:
    """Map the levels from `_SHOULDER_START` to `peak` smoothly onto those up to 1.

    Args:
        linear: levels of any shape, with white at 1. Those above `peak` give more than 1.
        peak: broadcastable to `linear`, at least 1. At 1, the curve is almost the identity.
    """
    # The hyperbola that is tangent to the identity at the start, in the form with the fewest
    # operations on `linear`. Its height is bounded to preserve precision.
    curvature = 1 / (1 - _SHOULDER_START) - 1 / (peak - _SHOULDER_START)
    height = curvature.clamp(min=0.05).reciprocal()
    denominator = linear.clamp(min=_SHOULDER_START) + (height - _SHOULDER_START)
    return torch.minimum(linear, (_SHOULDER_START + height) - height.square() / denominator)


class LearnedToneMapper(nn.Module):
    """Compensates for illumination, haze and black-level error, but not for reflectance.

    Attributes:
        strength: the learned multiplier of all corrections. At 0, there are none.
    """

    def __init__(self) -> None:
        super().__init__()
        self.strength = nn.Parameter(torch.tensor(1.0))
        self.network = ToneNetwork()

    def forward(
        self,
        measurements: FrameMeasurements,
        highlight: Tensor,
        has_color: Tensor,
        smoother: TemporalSmoother,
    ) -> ToneMap:
        """Compute the corrections of a frame.

        Args:
            measurements: the frame's levels and noise.
            highlight: (N, 1), the sensor's level that is 1 in `measurements`.
            has_color: (N, 1), 0 for a monochrome sensor and 1 otherwise.
            smoother: smooths the corrections over a sequence.
        """
        cells = measurements.cell_colors
        grid = resize_bilinear(cells, TONE_GRID_SIZE)
        read_variance = measurements.read_variance.clamp(min=_MIN_FITTED_VARIANCE)
        black_variance = torch.minimum(read_variance, 2 * measurements.min_variance)
        noise_std = black_variance.detach().sqrt()[..., None, None]
        offset, profile, dark = self.network.predict_offset(grid, noise_std)
        offset = offset.flatten(1)
        offset = torch.lerp(offset.mean(1, keepdim=True), offset, has_color)
        offset = _limit_offset_by_snr(offset, grid, measurements)
        highlight = highlight.detach()
        # A lagging offset must not clip the shadows when haze or flare ends.
        offset = torch.minimum(
            smoother.smooth_offset("offset", offset * highlight) / highlight,
            torch.maximum(offset, 0.9 * dark.flatten(1)),
        )
        grid_offset = offset[..., None, None] * resize_bilinear(profile, TONE_GRID_SIZE)
        coefficients, tint = self.network(grid - grid_offset, noise_std)

        profile = resize_bilinear(profile, cells.shape[2:])
        brightness = compute_luma(cells) - compute_luma(offset[..., None, None]) * profile
        guide_stops = compute_stops(brightness, noise_std)
        coefficients = _limit_gain_by_snr(coefficients, measurements)
        gain_stops = slice_bilateral_grid(coefficients, guide_stops)
        gain_stops = gain_stops + _EXTRAPOLATION_SLOPE * (gain_stops - _TRAINED_STOPS).relu()
        max_stops = (_MAX_AMPLIFIED_NOISE / (noise_std + 1e-12)).log2().clamp(0, _MAX_GAIN_STOPS)
        gain_stops = torch.minimum(gain_stops, max_stops)
        # The brightest cell stays near white, so that a saturated lamp does not turn gray.
        min_stops = -(guide_stops.amax((2, 3), keepdim=True) + 0.5).relu()
        gain_stops = torch.maximum(gain_stops, min_stops) * self.strength
        coarse_gain_stops = F.avg_pool2d(resize_bilinear(gain_stops, 64), 2)

        tint = (tint - tint.clamp(-_TINT_DEAD_ZONE, _TINT_DEAD_ZONE)).clamp(-1, 1)
        # Without deep shadows the prediction is unreliable.
        shadow_fraction = (coarse_gain_stops - 2).clamp(0, 1).flatten(1).mean(1, keepdim=True)
        has_shadows = (3 * shadow_fraction).clamp(max=1)
        tint = smoother.smooth_value("tint", (tint * has_color * has_shadows).exp())
        shadow_balance = torch.cat([tint[:, :1], torch.ones_like(has_color), tint[:, 1:]], 1)

        highlight_stops = highlight.log2()[..., None, None]
        lag_stops = smoother.compute_gain_lag(
            compute_stops(compute_luma(F.avg_pool2d(grid, 4)), noise_std) + highlight_stops,
            coarse_gain_stops - highlight_stops,
        )
        if lag_stops is not None:
            gain_stops = gain_stops + resize_bilinear(lag_stops, cells.shape[2:])
        return ToneMap(
            gain=(gain_stops * math.log(2)).exp(),
            offset=offset * self.strength,
            offset_profile=profile,
            shadow_balance=shadow_balance,
        )


def _limit_offset_by_snr(offset: Tensor, grid: Tensor, measurements: FrameMeasurements) -> Tensor:
    """Reduce the (N, 3) `offset` if it would leave only noise in most of the frames in `grid`.

    The network mistakes a uniform background for dense haze.
    """
    levels = compute_luma(F.avg_pool2d(grid, _MEDIAN_POOL_SIZE)).flatten(1)
    median = levels.topk((TONE_GRID_SIZE // _MEDIAN_POOL_SIZE) ** 2 // 2).values[:, -1:]
    variance = measurements.shot_gain * median.relu() + measurements.read_variance
    max_level = torch.maximum(
        median - _MIN_MEDIAN_SNR * variance.detach().sqrt(), _UNLIMITED_OFFSET_FRACTION * median
    ).clamp(min=_UNLIMITED_OFFSET)
    level = compute_luma(offset[..., None, None]).flatten(1)
    return offset * (max_level / torch.maximum(level, max_level))


def _limit_gain_by_snr(coefficients: Tensor, measurements: FrameMeasurements) -> Tensor:
    """Reduce the positive gains of a bilateral grid where they would amplify only noise."""
    snr = measurements.block_mean / (measurements.block_variance + 1e-20).sqrt()
    snr = resize_bilinear(snr.detach().clamp(0, 4 * _FULL_GAIN_SNR), 2 * _SNR_GRID_SIZE)
    # The closing lets a dark object share the gain of the shadow around it.
    snr = -F.max_pool2d(-F.max_pool2d(F.avg_pool2d(snr, 2), 7, 1, 3), 5, 1, 2)
    weight = ((snr - _ZERO_GAIN_SNR) / (_FULL_GAIN_SNR - _ZERO_GAIN_SNR)).clamp(0, 1)
    # If even the highlights are noisy, the shadows contain too little signal to amplify.
    highlight_snr = (measurements.shot_gain + measurements.read_variance + 1e-12).detach().rsqrt()
    weight = weight * (highlight_snr / _MIN_HIGHLIGHT_SNR - 1).clamp(0, 1)[..., None, None]
    base, step, threshold = coefficients.split(1, 1)
    limits = torch.cat([base, base + step], 1)
    limits = torch.minimum(limits, limits * resize_bilinear(weight, TONE_GRID_SIZE // 2))
    return torch.cat([limits[:, :1], limits[:, 1:] - limits[:, :1], threshold], 1)
