"""The first training of the denoiser, from random weights, in moderately low light."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from adaptive_training.frames import (
    CROP_SIZE,
    CaptureSettings,
    convert_to_tensors,
    simulate_frame_pair,
)
from adaptive_training.losses import FeatureLoss, compute_pixel_loss
from rawdet.frontends.adaptive.model import AdaptiveFrontend
from rawdet.frontends.adaptive.morphological_tone_mapper import MorphologicalToneMapper
from rawdet.simulation.illumination import sample_illumination
from rawdet.utils.concurrency import make_progress_bar

_BATCH_SIZE = 2
_EVEN_LIGHT = CaptureSettings((20, 500), max_read_noise=0.9, downscale_probability=0.25)
_UNEVEN_LIGHT = replace(
    _EVEN_LIGHT,
    photon_range=(800, 20_000),
    sample_illumination=lambda shape, rng: sample_illumination(None, shape, rng),
)


def _render_image_pair(
    frontend: AdaptiveFrontend, photo: np.ndarray, rng: np.random.Generator
) -> list[Tensor]:
    """Return the denoised and the noise-free (1, 3, CROP_SIZE, CROP_SIZE) crop of `photo`."""
    frames = simulate_frame_pair(photo, _UNEVEN_LIGHT if rng.random() < 0.15 else _EVEN_LIGHT, rng)
    top, left = (rng.integers(np.subtract(frames[0].mosaic.shape, CROP_SIZE) // 4 + 1) * 4).tolist()
    images = []
    for frame, snr in zip(frames, (0.0, torch.inf), strict=True):
        mosaic, color = convert_to_tensors(frame)
        statistics = frontend.compute_statistics(mosaic, color)
        statistics = replace(statistics, snr=torch.full_like(statistics.snr, snr))
        crop = mosaic[..., top : top + CROP_SIZE, left : left + CROP_SIZE]
        images.append(frontend.render_region(crop, statistics, top, left))
    return images


def pretrain_denoiser(
    frontend: AdaptiveFrontend,
    photos: Sequence[np.ndarray],
    rng: np.random.Generator,
    step_count: int,
    feature_loss: FeatureLoss | None,
) -> None:
    """Train the denoiser of `frontend` in place, on the pixel error and any `feature_loss`."""
    learned_tone_mapper = frontend.tone  # its network is trained later
    frontend.tone = MorphologicalToneMapper(frontend.tone.strength)
    weights = [item.requires_grad_() for item in frontend.learned_denoiser.buffers() if item.ndim]
    learning_rate, max_gradient_norm = (1e-3, 0.5) if feature_loss else (2e-3, 0.1)
    optimizer = torch.optim.Adam(weights, learning_rate, betas=(0.9, 0.99))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, step_count, pct_start=0.05, cycle_momentum=False
    )
    with make_progress_bar(step_count, "features" if feature_loss else "pixels", "step") as bar:
        for _ in range(step_count):
            indices = rng.choice(len(photos), _BATCH_SIZE)
            pairs = [_render_image_pair(frontend, photos[index], rng) for index in indices]
            images, targets = map(torch.cat, zip(*pairs, strict=True))
            loss = compute_pixel_loss(images, targets)
            if feature_loss:
                loss = loss + feature_loss.compute_detr_distance(images, targets)
                loss = loss + 0.3 * feature_loss.compute_resnet_distance(images, targets)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, max_gradient_norm)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            bar.update()
    for tensor in weights:
        tensor.requires_grad_(False)
    frontend.tone = learned_tone_mapper
