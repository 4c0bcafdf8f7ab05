"""Data-dependent branching that is compatible with GPUs, `torch.compile` and tracing."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn


def can_branch_on_value(tensor: Tensor) -> bool:
    """Return whether reading `tensor` neither synchronizes a GPU nor breaks a compiled graph."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def is_untracked_cpu_float32(tensor: Tensor) -> bool:
    """Return whether `tensor` is CPU float32, and no autograd, tracer or compiler records it."""
    is_tracked = torch.jit.is_tracing() or (torch.is_grad_enabled() and tensor.requires_grad)
    return can_branch_on_value(tensor) and not is_tracked and tensor.dtype == torch.float32


class ConditionalBranch(nn.Module):
    """Skips a computation that would have no effect.

    It is a module so that its ONNX `Where` node has a predictable name. The exporter finds the
    node by that name and replaces it with an `If` node.
    """

    def run_if_nonzero(
        self, weight: Tensor, then_branch: Callable[[], Tensor], else_branch: Callable[[], Tensor]
    ) -> Tensor:
        """Return `then_branch()`, or `else_branch()` if `weight` is cheaply found to be all zeros.

        Args:
            weight: non-negative values of any shape.
            then_branch: the full computation.
            else_branch: a cheaper computation with the same result when `weight` is all zeros.
        """
        if torch.jit.is_tracing():
            return self(weight.max() > 0, then_branch(), else_branch())
        return else_branch() if can_branch_on_value(weight) and not weight.any() else then_branch()

    def forward(self, condition: Tensor, then_value: Tensor, else_value: Tensor) -> Tensor:
        """Return `then_value` where `condition` is true, else `else_value`, while tracing."""
        return torch.where(condition, then_value, else_value)
