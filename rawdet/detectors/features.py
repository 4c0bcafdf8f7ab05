"""Capturing and comparing intermediate feature maps, for feature distillation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

_MAPS_PER_STAGE = 3  # the deepest; earlier ones mostly encode texture


class _StopForward(Exception):
    """Raised to end a forward pass once the last stage has run."""


def capture_features(
    stages: Sequence[nn.Module], run_forward: Callable[[], object]
) -> list[Tensor]:
    """Return the deepest feature maps that each stage outputs during a forward pass.

    Args:
        stages: the modules to capture, in execution order.
        run_forward: runs the forward pass, which is aborted after the last stage.
    """
    features: list[Tensor] = []

    def record_output(stage: nn.Module, _: object, output: object) -> None:
        features.extend(_collect_feature_maps(output)[-_MAPS_PER_STAGE:])
        if stage is stages[-1]:
            raise _StopForward

    with ExitStack() as hooks, suppress(_StopForward):
        for stage in stages:
            hooks.enter_context(stage.register_forward_hook(record_output))
        run_forward()
    return features


def _collect_feature_maps(output: Any) -> list[Tensor]:
    """Return the float tensors with three or more dimensions in a nested module output."""
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() and output.ndim > 2 else []
    items = output.values() if isinstance(output, Mapping) else output or ()
    return [tensor for item in items for tensor in _collect_feature_maps(item)]


def compute_feature_distance(features: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """Return each image's normalized mean squared error, averaged over the feature maps.

    Args:
        features: feature maps whose first dimension is the batch of N images.
        targets: maps of the same shapes. Each error is divided by its target's variance.

    Returns:
        An (N,) float32 tensor.
    """
    errors = []
    for feature, target in zip(features, targets, strict=True):
        error = (feature.float() - target.float()).square().mean(tuple(range(1, feature.ndim)))
        errors.append(error / (target.float().var() + 1e-12))
    return torch.stack(errors).mean(0)
