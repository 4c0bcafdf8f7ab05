"""Adam on whitened layer inputs, which converges in few steps without batch statistics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Learning rates are relative to a parameter's RMS, which differs tenfold between detectors.
_WHITENED_LEARNING_RATE = 3e-3
_PLAIN_LEARNING_RATE = 6e-4
_MIN_PARAMETER_RMS = 0.02
_BETAS = (0.9, 0.99)
_EPSILON = 1e-12
_DAMPING = 0.03  # relative to the mean eigenvalue
_MAX_WHITENED_INPUT_SIZE = 1024  # the cost of a step is quadratic in it
_PATCH_GRID_SIZE = 20  # a convolution's input is sampled at about this many rows and columns


@torch.no_grad()
def compute_whitening_matrices(
    model: nn.Module, run_forward: Callable[[], object]
) -> dict[Tensor, Tensor]:
    """Measure the inputs of the dense convolutions and linear layers of `model`.

    Args:
        model: the layers to measure. Those with over 1,024 inputs for each output are skipped.
        run_forward: runs `model` on sample data, any number of times.

    Returns:
        For the weight of each layer that ran, a (D, D) matrix whose columns are the eigenvectors of
        the second moment of its D inputs. Each is divided by the square root of its damped
        eigenvalue, and their mean squared norm is 1.
    """
    moments: dict[Tensor, Any] = defaultdict(float)

    def accumulate_moment(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        samples = inputs[0].float()
        if isinstance(layer, nn.Conv2d):
            padding = max(layer.kernel_size) // 2 * max(layer.dilation)
            stride = max(min(samples.shape[2:]) // _PATCH_GRID_SIZE, 1)
            samples = F.unfold(samples, layer.kernel_size, layer.dilation, padding, stride).mT
        samples = samples.reshape(-1, samples.shape[-1])
        moments[layer.weight] += samples.T @ samples / len(samples)

    with ExitStack() as hooks:
        for layer in model.modules():
            is_dense = isinstance(layer, nn.Linear | nn.Conv2d) and getattr(layer, "groups", 1) == 1
            if is_dense and layer.get_parameter("weight")[0].numel() <= _MAX_WHITENED_INPUT_SIZE:
                hooks.enter_context(layer.register_forward_pre_hook(accumulate_moment))
        run_forward()

    matrices = {}
    for weight, moment in moments.items():
        if moment.isfinite().all() and moment.trace() > 0:
            eigenvalues, eigenvectors = torch.linalg.eigh((moment / moment.trace()).cpu().double())
            scales = (eigenvalues.clamp(min=0) + _DAMPING * eigenvalues.mean()).rsqrt()
            matrices[weight] = (eigenvectors * scales / scales.square().mean().sqrt()).to(weight)
    return matrices


class WhitenedAdam:
    """Adam in the coordinates in which each layer's input is white.

    A few directions, such as the mean of a ReLU's output, dominate the input of a layer whose batch
    norms are frozen. They limit Adam's learning rate, at which the other directions barely move.

    Args:
        parameters: the parameters to train, at their initial values.
        whitening_matrices: the result of `compute_whitening_matrices`. A parameter without an entry
            gets a plain Adam update.
    """

    def __init__(
        self, parameters: Sequence[Tensor], whitening_matrices: dict[Tensor, Tensor]
    ) -> None:
        self._parameters = parameters
        self._matrices = [whitening_matrices.get(parameter) for parameter in parameters]
        self._step_sizes = [
            max(parameter.detach().square().mean().sqrt().item(), _MIN_PARAMETER_RMS)
            * (_PLAIN_LEARNING_RATE if matrix is None else _WHITENED_LEARNING_RATE)
            for parameter, matrix in zip(parameters, self._matrices, strict=True)
        ]
        # Adam writes each step into these zeroed tensors, in whitened coordinates.
        self._updates = [parameter.new_zeros(parameter.shape) for parameter in parameters]
        self._adam = torch.optim.Adam(self._updates, 1.0, _BETAS, _EPSILON, fused=True)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """As in `torch.optim.Optimizer`. The learning rate is a multiplier, initially 1."""
        return self._adam.param_groups

    @torch.no_grad()
    def step(self) -> None:
        """Update each parameter that has a gradient."""
        entries = list(zip(self._parameters, self._updates, self._matrices, strict=True))
        for parameter, update, matrix in entries:
            gradient = parameter.grad
            if gradient is not None and matrix is not None:
                gradient = (gradient.flatten(1) @ matrix).view(update.shape)
            update.zero_().grad = None if gradient is None else gradient.contiguous()
        self._adam.step()
        for (parameter, update, matrix), step_size in zip(entries, self._step_sizes, strict=True):
            if matrix is not None:
                update = (update.flatten(1) @ matrix.T).view(update.shape)
            parameter.add_(update, alpha=step_size)

    def state_dict(self) -> dict[str, Any]:
        """Return Adam's state, and the matrices and step sizes that define its coordinates."""
        return {
            "adam": self._adam.state_dict(),
            "matrices": self._matrices,
            "step_sizes": self._step_sizes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a result of `state_dict`, whose tensors are on the parameters' device."""
        self._adam.load_state_dict(state["adam"])
        self._matrices = state["matrices"]
        self._step_sizes = state["step_sizes"]
