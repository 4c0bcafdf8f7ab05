"""Distances between (N, 3, H, W) RGB images on the 0–255 scale."""

from __future__ import annotations

from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from rawdet import load_detector
from rawdet.detectors.conv_bn_fusion import convert_to_channels_last, fuse_batch_norms
from rawdet.detectors.features import compute_feature_distance
from rawdet.utils.torch_utils import has_fast_bfloat16

_PIXEL_MEAN = torch.tensor([123.675, 116.28, 103.53])[:, None, None]
_PIXEL_STD = torch.tensor([58.395, 57.12, 57.375])[:, None, None]


class FeatureLoss:
    """The feature distances in DETR's backbone and encoder, and in an ImageNet ResNet-18."""

    def __init__(self) -> None:
        detr: Any = load_detector(device="cpu")
        self._detr = detr
        self._resnet = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(2, 3, 4)
        )
        convert_to_channels_last(fuse_batch_norms(self._resnet.eval())).requires_grad_(False)
        self._dtype = torch.bfloat16 if has_fast_bfloat16(torch.device("cpu")) else torch.float32
        for network in (self._resnet, detr.model):
            network.to(self._dtype)

    def compute_detr_distance(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the mean distance between the features of `images` and `targets` in DETR."""
        with torch.no_grad():
            target_features = self._detr.extract_features(targets)
        return compute_feature_distance(self._detr.extract_features(images), target_features).mean()

    def compute_resnet_distance(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the mean distance between the features of `images` and `targets` in ResNet-18."""
        features, target_features = (
            self._resnet(((batch - _PIXEL_MEAN) / _PIXEL_STD).to(self._dtype))
            for batch in (images, targets.detach())
        )
        return compute_feature_distance(features, target_features).mean()


def compute_pixel_loss(images: Tensor, targets: Tensor) -> Tensor:
    """Return the mean absolute error, plus its four-pixel periodic part, which features ignore."""
    error = (images - targets) / 255
    by_phase = F.avg_pool2d(F.pixel_unshuffle(error, 4), 16).unflatten(1, (3, 16))
    return error.abs().mean() + 5 * (by_phase - by_phase.mean(2, keepdim=True)).abs().mean()


def compute_detail_loss(images: Tensor, targets: Tensor) -> Tensor:
    """Return the mean absolute error of the gradients, at two scales.

    Unlike the pixel error, it still responds to noise where the brightness is wrong.
    """
    error = (images - targets) / 255
    scales = (error, F.avg_pool2d(error, 4))
    return torch.stack([x.diff(dim=axis).abs().mean() for x in scales for axis in (2, 3)]).mean()
