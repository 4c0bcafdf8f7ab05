"""The local tone mapping of checkpoints that have no tone network."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawdet.frontends.adaptive.statistics import FrameMeasurements, compute_luma
from rawdet.frontends.adaptive.tone_mapping import ToneMap
from rawdet.frontends.scaling import resize_bilinear

# Illumination is estimated on grids of fixed size, so the result does not depend on the resolution.
_FINE_GRID_SIZE = 192
_COARSE_GRID_SIZE = 48
_MAX_DARK_OBJECT_SIZE = 13  # in coarse cells; a wider dark area is treated as a shadow
_UNCORRECTED_STOPS = 3.0  # the range of an evenly lit scene below its highlights; it gets no gain
# A fraction of the shadow depth beyond that range is retained, to preserve the brightness order.
_RETAINED_FRACTION = 0.1
_MAX_RETAINED_STOPS = 0.5
_MAX_GAIN_STOPS = 14.0
# The gain of an area rises from none to full between these local SNRs.
_ZERO_GAIN_SNR = 0.4
_FULL_GAIN_SNR = 1.2
_MIN_HIGHLIGHT_SNR = 7.0  # a frame with noisier highlights gets no gain


def _dilate(image: Tensor, kernel_size: int) -> Tensor:
    vertical_max = F.max_pool2d(image, (kernel_size, 1), 1, (kernel_size // 2, 0))
    return F.max_pool2d(vertical_max, (1, kernel_size), 1, (0, kernel_size // 2))


def _erode(image: Tensor, kernel_size: int) -> Tensor:
    return -_dilate(-image, kernel_size)


def _apply_closing(image: Tensor, kernel_size: int) -> Tensor:
    """Fill dark regions narrower than `kernel_size`, and preserve the edges of wider ones."""
    # Without padding, the gap between a bright region and the image border would be filled.
    margin = kernel_size // 2
    padded = F.pad(image, (margin,) * 4, mode="replicate")
    return _erode(_dilate(padded, kernel_size), kernel_size)[..., margin:-margin, margin:-margin]


class MorphologicalToneMapper(nn.Module):
    """Brightens wide shadows by fixed rules, which stored checkpoints depend on.

    Args:
        strength: the learned exponent of the gain. At 0, the gain is 1 everywhere.
    """

    def __init__(self, strength: nn.Parameter) -> None:
        super().__init__()
        self.strength = strength

    def forward(self, measurements: FrameMeasurements, *_: object) -> ToneMap:
        """Compute the gain map of a frame, as `LearnedToneMapper` does, but no other correction."""
        with torch.no_grad():
            brightness = compute_luma(measurements.cell_colors)
            gain_stops = self._compute_gain_stops(
                brightness.clamp(2.0 ** -(_MAX_GAIN_STOPS + 6), 1),
                measurements.block_mean,
                measurements.block_variance,
            )
            # If even the highlights are noisy, the shadows contain too little signal to amplify.
            highlight_snr = (measurements.shot_gain + measurements.read_variance + 1e-12).rsqrt()
            frame_weight = (highlight_snr / _MIN_HIGHLIGHT_SNR - 1).clamp(0, 1)
            gain_stops = gain_stops * frame_weight[..., None, None]
        log_gain = gain_stops * (self.strength * 0.6931472)  # ln 2
        offset = torch.zeros_like(measurements.cell_colors[..., 0, 0])
        return ToneMap(
            gain=resize_bilinear(log_gain, brightness.shape[2:]).exp(),
            offset=offset,
            offset_profile=torch.ones_like(brightness),
            shadow_balance=torch.ones_like(offset),
        )

    def _compute_gain_stops(
        self, brightness: Tensor, block_mean: Tensor, block_variance: Tensor
    ) -> Tensor:
        """Return the base-2 logarithm of the gain, on the fine grid."""
        fine = resize_bilinear(brightness.log2(), _FINE_GRID_SIZE)
        # The opening removes small bright spots, such as hot pixels and specks of sunlight.
        coarse = _dilate(_erode(F.avg_pool2d(fine, _FINE_GRID_SIZE // _COARSE_GRID_SIZE), 3), 3)
        coarse = _apply_closing(coarse, _MAX_DARK_OBJECT_SIZE)
        # Near a shadow edge, a pixel's brightness selects between the illuminations on either side.
        lower_bound = resize_bilinear(_erode(coarse, 5), _FINE_GRID_SIZE)
        upper_bound = resize_bilinear(_dilate(coarse, 5), _FINE_GRID_SIZE)
        log_illumination = torch.minimum(
            torch.maximum(_apply_closing(fine, 5), lower_bound), upper_bound
        )
        shadow_stops = (-log_illumination - _UNCORRECTED_STOPS).clamp(min=0)
        retained_stops = (_RETAINED_FRACTION * shadow_stops).clamp(max=_MAX_RETAINED_STOPS)
        gain_stops = (shadow_stops - retained_stops).clamp(max=_MAX_GAIN_STOPS)

        snr = (block_mean / (block_variance + 1e-20).sqrt()).clamp(0, 4 * _FULL_GAIN_SNR)
        snr = resize_bilinear(snr, _COARSE_GRID_SIZE)
        snr = F.avg_pool2d(snr, 3, 1, 1, count_include_pad=False)
        snr = _dilate(_apply_closing(snr, _MAX_DARK_OBJECT_SIZE), 3)
        snr_weight = ((snr - _ZERO_GAIN_SNR) / (_FULL_GAIN_SNR - _ZERO_GAIN_SNR)).clamp(0, 1)
        return gain_stops * resize_bilinear(snr_weight, _FINE_GRID_SIZE)
