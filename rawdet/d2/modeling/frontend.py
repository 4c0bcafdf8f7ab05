"""Construction of a front-end from a config, and its application to a batch of model inputs."""

from __future__ import annotations

from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from rawdet.d2.config.accessors import get_frontend_options
from rawdet.frontends import apply_frontend, build_frontend
from rawdet.utils.errors import RawError

BatchedInputs = list[dict[str, Any]]


def build_frontend_from_config(cfg: CfgNode) -> nn.Module:
    """Build the front-end that `MODEL.FRONTEND` specifies."""
    # Restore the random state, so that later random numbers do not depend on the front-end.
    with torch.random.fork_rng(devices=[]):
        return build_frontend(cfg.MODEL.FRONTEND.NAME, **get_frontend_options(cfg))


def apply_frontend_to_batch(
    frontend: nn.Module, batched_inputs: BatchedInputs, device: torch.device
) -> list[Tensor]:
    """Convert the mosaics of a batch, which may differ in shape, to RGB images.

    Args:
        frontend: The front-end, on `device`.
        batched_inputs: Outputs of `RawMapper`, each with a (1, H, W) "image".
        device: The device to compute on.

    Returns:
        One (3, H, W) RGB image for each input, in order.

    Raises:
        RawError: If an "image" has more than one channel.
    """
    indices_by_shape: dict[tuple[int, ...], list[int]] = {}
    for index, sample in enumerate(batched_inputs):
        shape = tuple(sample["image"].shape)
        if shape[0] != 1:
            raise RawError(
                f"a model with a front-end expects (1, H, W) mosaics, got {shape}; use RawMapper"
            )
        indices_by_shape.setdefault((*shape, "color" in sample), []).append(index)
    images: dict[int, Tensor] = {}
    # Group by shape, because padding would be transformed and would bias the image statistics.
    for indices in indices_by_shape.values():
        samples = [batched_inputs[index] for index in indices]
        mosaics = _stack_field(samples, "image", device)
        colors = _stack_field(samples, "color", device) if "color" in samples[0] else None
        images.update(zip(indices, apply_frontend(frontend, mosaics, colors), strict=True))
    return [images[index] for index in range(len(batched_inputs))]


def _stack_field(samples: BatchedInputs, key: str, device: torch.device) -> Tensor:
    return torch.stack([sample[key].to(device, non_blocking=True) for sample in samples])
