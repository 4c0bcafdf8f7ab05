"""Speed optimizations of a Detectron2 model, for training and for inference."""

from __future__ import annotations

import os
import shutil
from importlib.util import find_spec
from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import nn

from rawdet.detectors.conv_bn_fusion import compute_fused_parameters, convert_to_channels_last

_MIN_TRITON_CAPABILITY = (7, 0)  # below it, Inductor raises GPUTooOldForTriton


def optimize_for_training(model: nn.Module) -> nn.Module:
    """Convert a GPU model to channels-last, for tensor cores. That format is slower on a CPU."""
    return convert_to_channels_last(model) if next(model.parameters()).is_cuda else model


def can_compile_for_gpu(device: str) -> bool:
    """Return whether Triton supports the CUDA `device`, and has a C compiler for its launcher."""
    compilers = (os.environ.get("CC", "gcc"), "clang")
    return (
        bool(find_spec("triton"))
        and any(map(shutil.which, compilers))
        and torch.cuda.get_device_capability(device) >= _MIN_TRITON_CAPABILITY
    )


def compile_for_training(model: Any, has_fixed_input_size: bool = True, **options: Any) -> None:
    """Compile the backbone and the front-end in place, which keeps the checkpoint keys.

    The heads are not compiled, because their shapes depend on the data.

    Args:
        model: A model with a `backbone`, and optionally a `frontend`.
        has_fixed_input_size: If false, the front-end is not compiled, since each size would
            recompile it.
        **options: Keyword arguments for `torch.compile`.
    """
    model.backbone.compile(**options)
    if has_fixed_input_size and hasattr(model, "frontend"):
        model.frontend.compile(**options)


@torch.no_grad()
def optimize_for_inference(model: nn.Module) -> nn.Module:
    """Fuse batch norms into convolutions in place. The model then cannot be trained or saved."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        if type(module) is Conv2d and isinstance(module.norm, FrozenBatchNorm2d | nn.BatchNorm2d):
            weight, bias = compute_fused_parameters(module, module.norm)
            module.weight = nn.Parameter(weight)
            module.bias = nn.Parameter(bias)
            module.norm = None  # type: ignore[assignment]
    return convert_to_channels_last(model).eval().requires_grad_(False)
