"""The denoising network of the `adaptive` front-end, trained to preserve a detector's features."""

from __future__ import annotations

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from rawdet.frontends.demosaic import pack_bayer_planes

DENOISER_WEIGHTS_PATH = Path(__file__).with_name("denoiser.safetensors")
"""The pretrained weights, which tools/train_adaptive.py writes."""

RELEASE_0_4_WEIGHTS_PATH = Path(__file__).with_name("denoiser_0_4.safetensors")
"""The weights that release 0.4.0 bundled. The fingerprints of stored runs include them."""

_IN_CHANNELS = 12
_OUT_CHANNELS = 7
_FINE_CHANNELS = 40
_COARSE_CHANNELS = 56
DENOISER_LAYER_SHAPES = {
    "stem": (_FINE_CHANNELS, _IN_CHANNELS, 2, 2),
    "fine_in": (_FINE_CHANNELS, _FINE_CHANNELS, 3, 3),
    "down": (_COARSE_CHANNELS, _FINE_CHANNELS, 2, 2),
    "coarse_1": (_COARSE_CHANNELS, _COARSE_CHANNELS, 3, 3),
    "coarse_2": (_COARSE_CHANNELS, _COARSE_CHANNELS, 3, 3),
    "coarse_3": (_COARSE_CHANNELS, _COARSE_CHANNELS, 3, 3),
    "up": (4 * _FINE_CHANNELS, _COARSE_CHANNELS, 1, 1),
    "fine_out": (_FINE_CHANNELS, _FINE_CHANNELS, 3, 3),
    "head": (4 * _OUT_CHANNELS, _FINE_CHANNELS, 1, 1),
}
"""The shape of each convolution's weight."""


class LearnedDenoiser(nn.Module):
    """A two-level U-Net over Bayer cells.

    Its weights are buffers, so checkpoints store them but training a detector does not update them.

    Attributes:
        amount: a scalar buffer that is 1 if the denoiser is enabled, and 0 otherwise.
        is_enabled: `amount` as a bool, as of construction or the last `load_state_dict`. Reading
            it does not synchronize with the device.
    """

    amount: Tensor

    def __init__(self, is_enabled: bool) -> None:
        super().__init__()
        self.register_buffer("amount", torch.tensor(float(is_enabled)))
        self.is_enabled = is_enabled
        self.register_load_state_dict_post_hook(_update_is_enabled)
        for name, tensor in load_file(DENOISER_WEIGHTS_PATH).items():
            self.register_buffer(name, tensor.float())

    def _apply_conv(self, name: str, x: Tensor, dilation: int = 1) -> Tensor:
        weight = self.get_buffer(f"{name}_weight")
        bias = self.get_buffer(f"{name}_bias")
        kernel_size = DENOISER_LAYER_SHAPES[name][-1]
        if kernel_size == 2:  # halves the size, rounding up
            return F.conv2d(F.pad(x, (0, 1, 0, 1)), weight, bias, stride=2)
        return F.conv2d(x, weight, bias, padding=kernel_size // 2 * dilation, dilation=dilation)

    def forward(self, mosaic: Tensor, luma: Tensor, rgb: Tensor, noise_std: Tensor) -> Tensor:
        """Predict the residuals that denoise `luma` and `rgb`.

        Args:
            mosaic: (N, 1, H, W), linear and white-balanced, with white at 1. Values below black
                are not clipped.
            luma: (N, 4, H/2, W/2), each cell's four pixels after the tone curve, in [0, 1].
            rgb: (N, 3, H/2, W/2) after the tone curve, in [0, 1].
            noise_std: (N, 1, H/2, W/2), the standard deviation of the noise in `mosaic`.

        Returns:
            (N, 7, H/2, W/2): the residuals of the luma of each cell's four pixels, then of its RGB.
        """
        noise_scale = noise_std.sqrt()
        compressed_mosaic = mosaic * (mosaic.abs() + 0.05).rsqrt()  # a soft, signed square root
        x = torch.cat([pack_bayer_planes(compressed_mosaic), luma, rgb, 2 * noise_scale], 1) - 0.4
        x = self._apply_conv("stem", x.contiguous(memory_format=torch.channels_last))
        skip = x + self._apply_conv("fine_in", x).relu()
        x = self._apply_conv("down", skip).relu()
        for name, dilation in (("coarse_1", 1), ("coarse_2", 2), ("coarse_3", 1)):
            x = x + self._apply_conv(name, x, dilation).relu()
        x = skip + _pixel_shuffle_and_crop(self._apply_conv("up", x), skip)
        x = x + self._apply_conv("fine_out", x).relu()
        return _pixel_shuffle_and_crop(self._apply_conv("head", x), rgb) * noise_scale


def _update_is_enabled(module: LearnedDenoiser, _: object) -> None:
    module.is_enabled = bool(module.amount)


def _pixel_shuffle_and_crop(x: Tensor, reference: Tensor) -> Tensor:
    return F.pixel_shuffle(x, 2)[..., : reference.shape[-2], : reference.shape[-1]]
