"""PyTorch utilities for device selection and optimizer state."""

from __future__ import annotations

import torch

from rawdet.utils.errors import RawError


def match_optimizer_state_strides(optimizer: torch.optim.Optimizer) -> None:
    """Give each loaded optimizer state tensor the strides of its parameter.

    A fused optimizer step pairs elements by memory offset, and a checkpoint from another device
    can have another memory format.
    """
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if torch.is_tensor(value) and value.ndim > 1:
                state[key] = torch.empty_like(parameter).copy_(value)


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name`. The default is CUDA if it is available, and otherwise the CPU.

    Raises:
        RawError: if `name` is invalid or not available.
    """
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RawError(
            f"device {name!r} is not available on this machine; omit it, or use cpu"
        ) from error
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # PyTorch has no public API for this CPU feature.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
