"""The base class of front-ends, and functions that run any front-end."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

OUTPUT_WHITE = 255.0
"""The output value of white, as detectors that were trained on 8-bit images expect it."""


class Frontend(nn.Module):
    """The base class of the built-in front-ends. Subclasses implement `process_mosaic`."""

    works_untrained = False
    """Whether a detector that was trained on RGB images can use the output without fine-tuning."""

    has_random_init = False
    """Whether the weights are initialized randomly, so that the output is noise until training."""

    outputs_mosaic = False
    """Whether the output is still a mosaic, repeated in three channels."""

    temporal_state: dict[str, Tensor] | None = None
    """The image statistics that carry over between frames; see `with_temporal_state`."""

    variance_scale: Tensor | None = None
    """The relative noise variance of each Bayer cell; see `with_variance_scale`."""

    def forward(self, mosaic: Tensor, color: Tensor | None = None) -> Tensor:
        """Convert a linear RGGB mosaic to a detector's input image.

        Args:
            mosaic: (N, 1, H, W), with black at 0 and white at 1.
            color: (N, 4, 3) white balance and color matrix, from `RawFrame.color`.

        Returns:
            (N, 3, H′, W′) RGB that covers the same area as `mosaic`, at full or half size.
        """
        height, width = mosaic.shape[-2:]
        # Half precision overflows on 16-bit counts and merges 12-bit levels.
        with torch.autocast(mosaic.device.type, enabled=False):
            if mosaic.dtype != torch.float64:
                mosaic = mosaic.float()
            if torch.jit.is_tracing() or not (height % 2 or width % 2):
                return self.process_mosaic(mosaic, color)
            # Reflection preserves the Bayer phase, but is undefined for a single row or column.
            mode = "reflect" if min(height, width) > 1 else "replicate"
            padded = F.pad(mosaic, (0, width % 2, 0, height % 2), mode=mode)
            image = self.process_mosaic(padded, color)
            return image[..., :height, :width] if image.shape[-2:] == padded.shape[-2:] else image

    def process_mosaic(self, mosaic: Tensor, color: Tensor | None) -> Tensor:
        """Implement `forward` for a float32 or float64 `mosaic` of even height and width."""
        raise NotImplementedError

    def make_tile_renderer(
        self, mosaic: Tensor, color: Tensor | None
    ) -> Callable[[slice, slice], Tensor]:
        """Return a function that computes the output for one tile of `mosaic`.

        A front-end that uses statistics of the full frame overrides this method to compute them
        once. Pixels near the edges of a tile may differ from the output for the full frame.

        Args:
            mosaic: (N, 1, H, W), as for `process_mosaic`.
            color: (N, 4, 3), as for `forward`.

        Returns:
            A function of the tile's row slice and column slice, which start at multiples of 16.
        """
        return lambda rows, columns: self(mosaic[..., rows, columns], color)


def convert_to_uint8(frontend: Any, image: Tensor) -> Tensor:
    """Quantize a front-end's output to uint8, with black at 0 and white at 255.

    Args:
        frontend: the module that produced `image`. If its `rescale` option is off, its `curve`
            gives the output values of black and white.
        image: a float tensor of any shape.
    """
    if not getattr(frontend, "rescale", True):
        black, white = frontend.curve(image.new_tensor([0.0, 1.0])).unbind()
        image = (image - black) * (OUTPUT_WHITE / (white - black))
    return image.round().clamp_(0, OUTPUT_WHITE).to(torch.uint8)


def apply_frontend(frontend: nn.Module, mosaic: Tensor, color: Tensor | None) -> Tensor:
    """Run a built-in or plugin front-end with autocast disabled.

    Args:
        frontend: a module whose `forward` takes `mosaic`, and optionally `color`.
        mosaic: (N, 1, H, W) linear RGGB, with black at 0 and white at 1.
        color: (N, 4, 3), from `RawFrame.color`.

    Returns:
        (N, 3, H, W) RGB, resized to the size of `mosaic` if necessary.
    """
    accepts_color = len(inspect.signature(frontend.forward).parameters) > 1
    with torch.autocast(mosaic.device.type, enabled=False):
        image: Tensor = frontend(mosaic, color) if accepts_color else frontend(mosaic)
        return resize_to_mosaic(mosaic, image)


def with_temporal_state(frontend: nn.Module, temporal_state: dict[str, Tensor] | None) -> nn.Module:
    """Return a shallow copy of `frontend` that smooths its statistics over a frame sequence.

    Args:
        frontend: the front-end. It is returned unchanged unless it is a `Frontend`.
        temporal_state: the dict that all frames of the sequence share, initially empty. The copy
            updates it in place. If None, `frontend` is returned unchanged.
    """
    if temporal_state is None or not isinstance(frontend, Frontend):
        return frontend
    stateful_frontend = copy.copy(frontend)
    stateful_frontend.temporal_state = temporal_state
    return stateful_frontend


def with_variance_scale(frontend: nn.Module, variance_scale: Tensor | None) -> nn.Module:
    """Return a shallow copy of `frontend` for one frame whose noise level is not uniform.

    Args:
        frontend: the front-end. It is returned unchanged unless it is a `Frontend`.
        variance_scale: (1, 1, H/2, W/2), as in `PreprocessedFrame`. If None, `frontend` is
            returned unchanged.
    """
    if variance_scale is None or not isinstance(frontend, Frontend):
        return frontend
    frontend = copy.copy(frontend)
    frontend.variance_scale = variance_scale
    return frontend


def resize_to_mosaic(mosaic: Tensor, image: Tensor) -> Tensor:
    """Resize the (N, C, H′, W′) `image` bilinearly to the height and width of `mosaic`."""
    if image.shape[-2:] == mosaic.shape[-2:]:
        return image
    return F.interpolate(image, mosaic.shape[-2:], mode="bilinear", align_corners=False)
