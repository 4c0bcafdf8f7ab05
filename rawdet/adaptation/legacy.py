"""The fixed recipe of rawdet 0.3 to 0.6, with which their unfinished runs are completed."""

from __future__ import annotations

import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rawdet.adaptation.dataset import AdaptationDataset
from rawdet.adaptation.distillation import Batch, Distillation
from rawdet.detectors.features import compute_feature_distance
from rawdet.utils.torch_utils import match_optimizer_state_strides

LEGACY_STEP_COUNT = 600
"""The default number of steps."""

_LEARNING_RATE = 4e-5
_WARMUP_STEPS = 20
_MAX_CROP_SIZE = 256
_MIN_CROP_SIZE = 128
_CROP_SIZE_DIVISOR = 32


def apply_legacy_split(dataset: AdaptationDataset) -> AdaptationDataset:
    """Return a copy of `dataset` that holds out the last tenth of its frames, from 2 to 30."""
    dataset = copy.copy(dataset)
    validation_count = min(max(len(dataset.files) // 10, 2), 30)
    dataset.training_files = dataset.files[:-validation_count]
    dataset.validation_files = dataset.files[-validation_count:]
    return dataset


class LegacyDistillation(Distillation):
    """Plain Adam with a cosine decay, on the features of every stage and independent samples."""

    def build_optimizer(self, state: dict[str, Any] | None) -> torch.optim.Adam:
        parameters = self.stages.requires_grad_(True).parameters()
        optimizer = torch.optim.Adam(parameters, _LEARNING_RATE, fused=True)
        if state is not None:
            optimizer.load_state_dict(state)
            match_optimizer_state_strides(optimizer)
        return optimizer

    def get_learning_rate(self, step: int) -> float:
        decay_factor = (1 + math.cos(math.pi * step / self.schedule.steps)) / 2
        return _LEARNING_RATE * min(1.0, (step + 1) / _WARMUP_STEPS) * decay_factor

    def compute_loss(self, batch: Batch) -> Tensor:
        teacher_inputs, student_inputs = self._make_inputs(batch)
        with self._enable_autocast():
            with torch.no_grad():
                targets = self.teacher.extract_features(teacher_inputs)
            features = self.student.extract_features(student_inputs)
        distances = compute_feature_distance(features, targets)
        return distances[:-1].mean() + distances[-1]

    def _select_file(self, sample_index: int, rng: np.random.Generator) -> Path:
        return self.dataset.training_files[rng.integers(len(self.dataset.training_files))]

    @torch.no_grad()
    def _make_inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return aligned crops for the teacher and the student, whose last one is in daylight."""
        image_pairs = []
        for pair in batch.pairs:
            images = self.teacher.compute_network_inputs(pair)
            shape = self.teacher.compute_network_shape(*pair[0].resample_plan.shape)
            images = F.interpolate(images, shape, mode="bilinear", antialias=True)
            pad_right, pad_bottom = (max(0, _MIN_CROP_SIZE - length) for length in shape[::-1])
            image_pairs.append(F.pad(images, (0, pad_right, 0, pad_bottom), mode="replicate"))
        image_pairs.append(image_pairs[0][[0, 0]])
        min_length = min(length for images in image_pairs for length in images.shape[2:])
        crop_size = min(_MAX_CROP_SIZE, min_length // _CROP_SIZE_DIVISOR * _CROP_SIZE_DIVISOR)
        crops = []
        for images in image_pairs:
            top, left = batch.rng.integers(np.subtract(images.shape[2:], crop_size) + 1).tolist()
            crops.append(images[..., top : top + crop_size, left : left + crop_size])
        teacher_inputs, student_inputs = torch.stack(crops, 1)
        return teacher_inputs, student_inputs
