"""Loading timm's ImageNet ResNets from the Hugging Face hub as Detectron2 backbones."""

from __future__ import annotations

import os
import re

from detectron2.config import CfgNode, get_cfg
from safetensors.torch import load_file
from torch import Tensor

from rawdet.utils.errors import RawError
from rawdet.utils.huggingface import HUB_PREFIX, download_hub_files, parse_hub_name

_WEIGHTS_FILE_NAME = "model.safetensors"
# Matches timm's equivalents of HUB_PREFIX: "hf-hub:", "hf_hub:", or nothing before "timm/NAME".
_TIMM_PREFIX_PATTERN = re.compile(r"^hf[-_]hub:|^(?=timm/[^/]+$)")
_IMAGENET_MEAN = [123.675, 116.28, 103.53]
_IMAGENET_STD = [58.395, 57.12, 57.375]
_KEY_SUBSTITUTIONS = (
    (r"^(conv|bn)1\.", r"stem.\g<0>"),
    (r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}"),
    (r"bn(\d)\.", r"conv\1.norm."),
    (r"downsample\.0\.", "shortcut."),
    (r"downsample\.1\.", "shortcut.norm."),
)


def parse_timm_repository(weights: str) -> str | None:
    """Return the repository in "hf://OWNER/NAME" or "timm/NAME", or None for other weights."""
    if os.path.exists(weights):
        return None
    return parse_hub_name(_TIMM_PREFIX_PATTERN.sub(HUB_PREFIX, weights))


def configure_for_timm_weights(cfg: CfgNode) -> None:
    """Set torchvision's stride and normalization in `cfg`, if MODEL.WEIGHTS is a timm ResNet.

    With Detectron2's Caffe defaults, those weights would load but produce wrong features. The
    normalization is left unchanged if the config sets its own PIXEL_MEAN.
    """
    if not parse_timm_repository(cfg.MODEL.WEIGHTS):
        return
    cfg.MODEL.RESNETS.STRIDE_IN_1X1 = False
    if cfg.MODEL.PIXEL_MEAN == get_cfg().MODEL.PIXEL_MEAN:
        cfg.INPUT.FORMAT = "RGB"
        cfg.MODEL.PIXEL_MEAN = _IMAGENET_MEAN
        cfg.MODEL.PIXEL_STD = _IMAGENET_STD


def download_timm_weights(repository: str) -> str:
    """Download the weights of the repository "OWNER/NAME", and return their local path."""
    path = download_hub_files(repository, [_WEIGHTS_FILE_NAME]) / _WEIGHTS_FILE_NAME
    if not path.is_file():
        raise RawError(
            f"hf://{repository}: has no {_WEIGHTS_FILE_NAME}; choose a ResNet that has one"
        )
    return str(path)


def read_timm_resnet(path: str) -> dict[str, Tensor]:
    """Read a timm ResNet's weights with Detectron2's keys, such as "res2.0.conv1.norm.bias"."""
    state_dict = {}
    for key, tensor in load_file(path).items():
        if not key.startswith("fc.") and not key.endswith("num_batches_tracked"):
            for pattern, replacement in _KEY_SUBSTITUTIONS:
                key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
            state_dict[key] = tensor
    return state_dict
