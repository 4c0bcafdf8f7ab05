"""The interface of a traceable detection network."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from rawdet.detectors.resize_rule import ResizeRule


class NetworkOutput(NamedTuple):
    """The output of an `ExportNetwork` for one image.

    Attributes:
        boxes: (K, 4) x0, y0, x1, y1 in the input image's pixels.
        scores: (K,) confidences from 0 to 1.
        classes: (K,) class indices.
        raw_predictions: flattened predictions from before decoding, for validation.
    """

    boxes: Tensor
    scores: Tensor
    classes: Tensor
    raw_predictions: Tensor


class ExportNetwork(nn.Module):
    """A traceable module that maps a (1, 3, H, W) RGB image to a `NetworkOutput`.

    Attributes:
        has_padded_output: whether K is constant. Padding rows then have a score of 0.
        is_resizable: whether it runs at sizes other than the detector's input size.
        resize_rule: if set, `forward` also takes a `canvas` tensor, whose shape this rule gives.
    """

    has_padded_output = True
    is_resizable = True
    resize_rule: ResizeRule | None = None
