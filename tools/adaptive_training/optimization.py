"""The weight initialization and the training loop that all stages share."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rawdet.utils.concurrency import make_progress_bar

type Weights = dict[str, Tensor]

_SAVE_INTERVAL = 250  # in steps
_WARMUP_FRACTION = 0.03
_DECAY_FRACTION = 0.6


def initialize_weights(
    layer_shapes: Mapping[str, Sequence[int]], output_layers: Sequence[str]
) -> Weights:
    """Return random convolution weights and zero biases. `output_layers` start near zero."""
    weights = {}
    for name, shape in layer_shapes.items():
        scale = 0.01 if name in output_layers else 1.0
        weights[f"{name}_weight"] = torch.randn(*shape) * scale / math.sqrt(math.prod(shape[1:]))
        weights[f"{name}_bias"] = torch.zeros(shape[0])
    return weights


def train_networks(
    stage_name: str,
    learning_rates: Mapping[nn.Module, float],
    step_count: int,
    compute_loss: Callable[[], Tensor],
    save_weights: Callable[[], None],
) -> None:
    """Minimize `compute_loss` over the weights and biases, which are buffers of the networks.

    Weight matrices use Muon, which needs fewer steps than Adam. Biases use Adam.

    Args:
        stage_name: the label of the progress bar.
        learning_rates: the peak learning rate of each network to train.
        step_count: the number of optimizer steps.
        compute_loss: returns the scalar loss of a new random batch.
        save_weights: called periodically, and after the last step.
    """
    tensors = []
    matrix_pairs = []
    optimizers: list[torch.optim.Optimizer] = []
    for network, learning_rate in learning_rates.items():
        buffers = [buffer.requires_grad_() for buffer in network.buffers() if buffer.ndim]
        # Muon takes only 2-D tensors, so it updates views of the kernels.
        pairs = [(item, item.detach().view(len(item), -1)) for item in buffers if item.ndim == 4]
        matrices = [matrix for _, matrix in pairs]
        optimizers += [
            torch.optim.Muon(matrices, learning_rate, 0.02, 0.9, adjust_lr_fn="match_rms_adamw"),
            torch.optim.Adam([item for item in buffers if item.ndim == 1], learning_rate),
        ]
        tensors.append(buffers)
        matrix_pairs += pairs

    def compute_rate_factor(step: int) -> float:
        progress = (step + 0.5) / step_count
        return min(progress / _WARMUP_FRACTION, 1, (1 - progress) / _DECAY_FRACTION)

    schedulers = [torch.optim.lr_scheduler.LambdaLR(o, compute_rate_factor) for o in optimizers]
    losses = []
    start_time = time.process_time()
    with make_progress_bar(step_count, stage_name, "step") as bar:
        for step in range(1, step_count + 1):
            loss = compute_loss()
            loss.backward()
            for buffers in tensors:
                nn.utils.clip_grad_norm_(buffers, 1.0, error_if_nonfinite=True)
            for kernel, matrix in matrix_pairs:
                matrix.grad = None if kernel.grad is None else kernel.grad.flatten(1)
                kernel.grad = None
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            losses.append(loss.item())
            bar.update()
            if step % _SAVE_INTERVAL == 0 or step == step_count:
                save_weights()
                minutes = (time.process_time() - start_time) / 60
                mean_loss = np.mean(losses[-_SAVE_INTERVAL:])
                bar.write(f"{stage_name} {step}: loss {mean_loss:.4f}, {minutes:.1f} CPU-minutes")
    for network in learning_rates:
        for buffer in network.buffers():
            buffer.requires_grad_(False)
