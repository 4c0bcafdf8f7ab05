"""Pretraining of a randomly initialized front-end to reproduce LibRaw's RGB output."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn
from torch.utils.data import default_collate

from rawdet.d2.data.augmentation import RandomRelight
from rawdet.d2.data.dataset_mapper import RawMapper
from rawdet.d2.data.loader import load_training_records, seed_cpu_generators
from rawdet.frontends import apply_frontend
from rawdet.frontends.base import OUTPUT_WHITE
from rawdet.raw.bayer import crop

_CROP_SIZE = 192
_BATCH_SIZE = 4
_LEARNING_RATE = 0.02
_LOG_PERIOD = 50
_GRADIENT_LOSS_WEIGHT = 2.0
# The target is multiplied by the relative exposure, raised to this power.
_TARGET_EXPOSURE_EXPONENT = 0.3
# Batch norms update their statistics in this fraction of the steps. The remaining steps adapt the
# weights to the frozen statistics.
_NORM_UPDATE_FRACTION = 0.7


def freeze_batch_norm_statistics(frontend: nn.Module) -> None:
    """Keep the batch norms of `frontend` in evaluation mode, even after a call to `train()`.

    Frames of different shapes pass through a front-end individually. Batch statistics would then
    normalize the exposure of each frame in training, but not in evaluation.
    """
    for module in frontend.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.register_forward_pre_hook(_set_eval_mode)


def _set_eval_mode(module: nn.Module, _inputs: tuple[Any, ...]) -> None:
    module.eval()


def pretrain_frontend(frontend: nn.Module, cfg: CfgNode, seed: int) -> None:
    """Fit `frontend` in place to LibRaw's output on random crops of the training frames.

    The loss is the L1 distance between the two images, plus that between their spatial gradients.
    The main process trains, and the other processes receive its weights.

    Args:
        frontend: The module to train, on `MODEL.DEVICE`.
        cfg: The training config. `MODEL.FRONTEND.FIT_STEPS` is the number of steps.
        seed: The seed for sampling and relighting the crops.
    """
    if comm.is_main_process():
        seed_cpu_generators(seed)
        _run_pretraining_loop(frontend, cfg)
    state_dict = {key: tensor.cpu() for key, tensor in frontend.state_dict().items()}
    frontend.load_state_dict(comm.all_gather(state_dict)[0])


def _run_pretraining_loop(frontend: nn.Module, cfg: CfgNode) -> None:
    """Train with Adam and a cosine learning rate schedule."""
    step_count = cfg.MODEL.FRONTEND.FIT_STEPS
    samples = _generate_samples(cfg)
    optimizer = torch.optim.Adam(frontend.parameters(), _LEARNING_RATE)
    for step in range(step_count):
        frontend.train(step < _NORM_UPDATE_FRACTION * step_count)
        learning_rate = _LEARNING_RATE * (1 + math.cos(math.pi * step / step_count)) / 2
        optimizer.param_groups[0]["lr"] = learning_rate
        batch = default_collate(list(itertools.islice(samples, _BATCH_SIZE)))
        mosaics, colors, targets = (tensor.to(cfg.MODEL.DEVICE) for tensor in batch)
        residuals = apply_frontend(frontend, mosaics, colors) - targets
        gradient_loss = sum(residuals.diff(dim=axis).abs().mean() for axis in (2, 3))
        pixel_loss = residuals.abs().mean()
        loss = (pixel_loss + _GRADIENT_LOSS_WEIGHT * gradient_loss).div(OUTPUT_WHITE)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % _LOG_PERIOD == 0 or step + 1 == step_count:
            logging.getLogger(__name__).info(
                "Front-end pretraining step %d: L1 error %.1f of 255", step + 1, pixel_loss.item()
            )
    frontend.train()


def _generate_samples(cfg: CfgNode) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield a relit (1, S, S) mosaic, its (4, 3) color data and a (3, S, S) target, endlessly."""
    records = load_training_records(cfg)
    mapper = RawMapper(cfg, True)
    relight = replace(mapper.relight or RandomRelight(), uneven=0.0, color_ev=0.0)
    while True:
        record = records[np.random.randint(len(records))]
        path = record["file_name"]
        sensor = record.get("sensor")
        frame = mapper.cache.get_frame(path, sensor)
        top, left = (
            np.random.randint(max(1, length - _CROP_SIZE)) // 2 * 2 for length in frame.mosaic.shape
        )
        cropped_frame = crop(frame, left, top, _CROP_SIZE, _CROP_SIZE)

        rgb_image = mapper.cache.get_isp_image(path, sensor, mapper.as_shot_balance)
        target = rgb_image[top : top + _CROP_SIZE, left : left + _CROP_SIZE]
        padding = [(0, _CROP_SIZE - length) for length in target.shape[:2]]
        target = np.pad(target, [*padding, (0, 0)], "reflect")  # matches the padding of `crop`

        relit_frame = relight(cropped_frame)
        mosaic = relit_frame.linear()
        # Darken the target too. Otherwise a front-end that cannot estimate the exposure would
        # learn to output gray.
        exposure = np.clip(mosaic.mean() / max(cropped_frame.linear().mean(), 1e-6), 0, 1)
        target = target.transpose(2, 0, 1) * np.float32(exposure**_TARGET_EXPOSURE_EXPONENT)
        yield mosaic[None], relit_frame.color(), target
