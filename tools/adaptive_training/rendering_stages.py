"""Training of the whole front-end toward the evenly lit, noise-free rendering of each frame."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from adaptive_training.frames import (
    CROP_SIZE,
    CaptureSettings,
    convert_to_tensors,
    simulate_frame_pair,
    simulate_merge,
)
from adaptive_training.illumination_stage import CORRECTED_FRACTION
from adaptive_training.losses import FeatureLoss, compute_detail_loss, compute_pixel_loss
from rawdet.frontends.adaptive.model import AdaptiveFrontend, ImageStatistics
from rawdet.simulation.random_illumination import sample_random_illumination

_EVEN_LIGHT = CaptureSettings((6, 600), max_read_noise=1.1, downscale_probability=0.4)
_MERGED_LIGHT = replace(_EVEN_LIGHT, photon_range=(6, 60))
_UNEVEN_LIGHT = replace(
    _EVEN_LIGHT,
    photon_range=(500, 20_000),
    max_read_noise=0.15,
    sample_illumination=sample_random_illumination,
    target_exponent=1 - CORRECTED_FRACTION,
)
_REPLAY_FRAME_COUNT = 200
_REPLAY_CROP_SIZE = 128
_FEATURE_CROP_SIZE = CROP_SIZE - 32
_RESNET_WEIGHT = 0.5
_PIXEL_WEIGHT = 3.0


@dataclass(frozen=True)
class _Example:
    """N noisy mosaics with their statistics and variance scales, and the target RGB."""

    mosaic: Tensor
    statistics: ImageStatistics
    variance_scale: Tensor
    target: Tensor

    def crop_randomly(self, size: int, rng: np.random.Generator) -> _Example:
        """Return a square of `size` pixels, a multiple of 4."""
        top, left = rng.integers(np.subtract(self.mosaic.shape[-2:], size) // 4 + 1) * 4

        def crop(image: Tensor, stride: int = 1) -> Tensor:
            rows, columns = (slice(x // stride, (x + size) // stride) for x in (top, left))
            return image[..., rows, columns]

        statistics = replace(self.statistics, local_maps=crop(self.statistics.local_maps, 4))
        return _Example(
            crop(self.mosaic), statistics, crop(self.variance_scale, 2), crop(self.target)
        )


def _concatenate_examples(examples: Sequence[_Example]) -> _Example:
    """Return one batch of `examples`, which have the same size, without their gradients."""

    def concatenate_field(items: Sequence[object], name: str) -> Tensor:
        return torch.cat([getattr(item, name).detach() for item in items])

    statistics = [example.statistics for example in examples]
    return _Example(
        concatenate_field(examples, "mosaic"),
        ImageStatistics(
            **{name: concatenate_field(statistics, name) for name in vars(statistics[0])}
        ),
        concatenate_field(examples, "variance_scale"),
        concatenate_field(examples, "target"),
    )


class RenderingTask:
    """Scores the images that `frontend` renders from simulated frames of `photos`."""

    def __init__(
        self, frontend: AdaptiveFrontend, photos: Sequence[np.ndarray], rng: np.random.Generator
    ) -> None:
        self._frontend = frontend
        self._target_frontend = AdaptiveFrontend(denoise=False).requires_grad_(False)
        self._target_frontend.tone.strength.zero_()
        self._photos = photos
        self._rng = rng
        # Simulating a frame takes longer than training on it, so its crops are used again.
        self._replay_buffer: deque[_Example] = deque(maxlen=_REPLAY_FRAME_COUNT)

    def _sample_example(self, uneven_probability: float) -> _Example:
        rng = self._rng
        settings = _MERGED_LIGHT if rng.random() < 0.2 else _EVEN_LIGHT
        if rng.random() < uneven_probability:
            settings = _UNEVEN_LIGHT
        photo = self._photos[int(rng.integers(len(self._photos)))]
        frames = simulate_frame_pair(photo, settings, rng)
        (mosaic, color), (clean_mosaic, _) = map(convert_to_tensors, frames)
        variance_scale = torch.ones_like(mosaic[..., ::2, ::2])
        if settings is _MERGED_LIGHT:
            mosaic, variance_scale = simulate_merge(mosaic, clean_mosaic, rng)
        statistics = self._frontend.compute_statistics(mosaic, color)
        target_statistics = self._target_frontend.compute_statistics(clean_mosaic, color)
        if settings is not _UNEVEN_LIGHT:
            # Noise lowers the exposure, by an amount that the denoiser cannot infer locally.
            target_statistics = replace(target_statistics, gains=statistics.gains.detach())
        target = self._target_frontend.render_region(clean_mosaic, target_statistics)
        example = _Example(mosaic, statistics, variance_scale, target)
        self._replay_buffer.append(_concatenate_examples([example]))
        return example

    def _render_example(self, example: _Example) -> Tensor:
        return self._frontend.render_region(
            example.mosaic, example.statistics, variance_scale=example.variance_scale
        )

    def _compute_replay_loss(self, batch_size: int) -> Tensor:
        indices = self._rng.integers(len(self._replay_buffer), size=batch_size)
        batch = _concatenate_examples(
            [self._replay_buffer[i].crop_randomly(_REPLAY_CROP_SIZE, self._rng) for i in indices]
        )
        # The denoiser always runs, so that a batch of clean crops has a gradient too.
        statistics = replace(batch.statistics, snr=torch.zeros_like(batch.statistics.snr))
        images = self._render_example(replace(batch, statistics=statistics))
        return compute_pixel_loss(images, batch.target) + compute_detail_loss(images, batch.target)

    def compute_denoising_loss(self) -> Tensor:
        """Return the pixel loss of a batch of crops, for the denoiser alone."""
        self._sample_example(uneven_probability=0.1)
        return self._compute_replay_loss(batch_size=6)

    def compute_joint_loss(self, feature_loss: FeatureLoss) -> Tensor:
        """Return the feature loss of a new frame, plus the pixel loss of earlier ones."""
        example = self._sample_example(uneven_probability=0.3)
        example = example.crop_randomly(_FEATURE_CROP_SIZE, self._rng)
        image = self._render_example(example)
        if self._rng.random() < 0.5:
            loss = feature_loss.compute_detr_distance(image, example.target)
        else:
            loss = _RESNET_WEIGHT * feature_loss.compute_resnet_distance(image, example.target)
        return loss + _PIXEL_WEIGHT * self._compute_replay_loss(batch_size=3)
