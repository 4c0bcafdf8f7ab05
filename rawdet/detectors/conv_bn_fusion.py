"""Conv-BN fusion and a memory layout that speed up convolutions without changing outputs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The names that timm and transformers give a convolution and the norm that is its only consumer.
_CONV_NORM_NAMES = re.compile(r"conv(\d?) bn\1|conv norm|convolution normalization")
_FROZEN_EPSILON = 1e-5  # hard-coded in transformers' frozen norms, which have no `eps`


def compute_fused_parameters(conv: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that is equivalent to `norm(conv(x))`.

    Args:
        conv: a 2D convolution, with or without a bias.
        norm: an affine batch norm, whose running statistics are used.
    """
    scale = norm.weight * (norm.running_var + getattr(norm, "eps", _FROZEN_EPSILON)).rsqrt()
    shift = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
    return conv.weight * scale[:, None, None, None], norm.bias + shift * scale


def _iterate_conv_norm_pairs(model: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
    """Yield (parent, convolution name, norm name) for each pair that can be fused."""
    for parent in list(model.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            is_pair = type(parent) is nn.Sequential or _CONV_NORM_NAMES.fullmatch(
                f"{conv_name} {norm_name}"
            )
            if is_pair and type(conv) is nn.Conv2d and _is_plain_norm(norm):
                yield parent, conv_name, norm_name


@torch.no_grad()
def fuse_batch_norms(model: nn.Module) -> nn.Module:
    """Fuse each batch norm into the preceding convolution, in place and irreversibly."""
    for parent, conv_name, norm_name in _iterate_conv_norm_pairs(model):
        conv = getattr(parent, conv_name)
        conv.weight, conv.bias = map(
            nn.Parameter, compute_fused_parameters(conv, getattr(parent, norm_name))
        )
        setattr(parent, norm_name, nn.Identity())
    return model


def fuse_batch_norms_on_forward(model: nn.Module) -> nn.Module:
    """Make each convolution fuse the fixed batch norm after it into its weights on every call.

    Scaling the weights is cheaper than scaling the far larger feature map. `model` is modified in
    place and keeps its modules and state-dict keys, so it can still be trained, moved and saved.
    """
    for parent, conv_name, norm_name in _iterate_conv_norm_pairs(model):
        conv = getattr(parent, conv_name)
        norm = getattr(parent, norm_name)
        if conv.padding_mode == "zeros":
            conv.forward = partial(_run_fused_convolution, conv, norm)
            norm.forward = _return_input
    return model


def _run_fused_convolution(conv: nn.Conv2d, norm: nn.Module, features: Tensor) -> Tensor:
    weight, bias = compute_fused_parameters(conv, norm)
    return F.conv2d(features, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def _return_input(features: Tensor) -> Tensor:
    return features


def _is_plain_norm(module: nn.Module) -> bool:
    """Return whether `module` is only a batch norm. A subclass may include an activation."""
    if type(module) is nn.BatchNorm2d:
        return module.affine and module.track_running_stats
    return type(module).__name__.endswith("FrozenBatchNorm2d")


def convert_to_channels_last(model: nn.Module) -> nn.Module:
    """Convert the convolution weights of `model` to the channels-last format, in place."""
    # A convolution's output has its weight's memory format, so the feature maps are converted too.
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    return model
