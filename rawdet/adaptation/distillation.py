"""Feature distillation: a student on dark frames matches its teacher on daylight frames."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rawdet.adaptation.crops import FramePair, sample_crops
from rawdet.adaptation.dataset import AdaptationDataset, simulate_training_exposure
from rawdet.adaptation.optimizer import WhitenedAdam, compute_whitening_matrices
from rawdet.adaptation.schedule import Schedule
from rawdet.detectors.features import capture_features, compute_feature_distance
from rawdet.detectors.torch_detector import TorchDetector
from rawdet.raw.bayer import flip
from rawdet.utils.torch_utils import has_fast_bfloat16

_DARK_CROP_COUNT = 3
_DAYLIGHT_CROP_COUNT = 1  # preserves the student's accuracy in daylight
_DAYLIGHT_LOSS_WEIGHT = 2.0
_CALIBRATION_BATCH_COUNT = 12


class Batch(NamedTuple):
    """The frames of one step, and the random generator that positions its crops."""

    pairs: list[FramePair]
    rng: np.random.Generator


class Distillation:
    """The data, loss and optimizer with which `train_student` trains a student.

    Args:
        teacher: the original detector, which computes the target features on daylight frames.
        student: a result of `teacher.load_trainable_copy`.
        dataset: the daylight frames.
        schedule: the target exposure, step count and seed.

    Attributes:
        stages: the student's feature stages, which are all that is trained.
    """

    def __init__(
        self,
        teacher: TorchDetector,
        student: TorchDetector,
        dataset: AdaptationDataset,
        schedule: Schedule,
    ) -> None:
        self.teacher = teacher
        self.student = student
        self.dataset = dataset
        self.schedule = schedule
        self.stages = nn.ModuleList(student.get_feature_stages())

    def build_optimizer(self, state: dict[str, Any] | None) -> WhitenedAdam | torch.optim.Adam:
        """Enable the gradients of the parameters to train, and return their optimizer.

        Args:
            state: the optimizer's `state_dict` from an interrupted run, or None.
        """
        # The gradient of a scalar, as in HGNetV2's affine blocks, is a slow sum over a feature map.
        parameters = [parameter for parameter in self.stages.parameters() if parameter.numel() > 1]
        for parameter in parameters:
            parameter.requires_grad_(True)
        if state is not None:
            optimizer = WhitenedAdam(parameters, {})
            optimizer.load_state_dict(state)
            return optimizer

        def run_calibration() -> None:
            for step in range(min(_CALIBRATION_BATCH_COUNT, self.schedule.steps)):
                self.student.extract_features(self._make_inputs(self.load_batch(step))[1])

        return WhitenedAdam(parameters, compute_whitening_matrices(self.stages, run_calibration))

    def get_learning_rate(self, step: int) -> float:
        """Return the optimizer's learning rate at `step`."""
        return self.schedule.get_learning_rate_factor(step)

    def load_batch(self, step: int) -> Batch:
        """Read, flip and darken the frames of `step`. Thread-safe."""
        rng = np.random.default_rng([self.schedule.seed, step])
        frames = []
        for index in range(step * _DARK_CROP_COUNT, (step + 1) * _DARK_CROP_COUNT):
            frame = self.dataset.read_frame(self._select_file(index, rng))
            frames.append(flip(frame) if rng.random() < 0.5 else frame)
        preprocess = self.teacher.preprocess_downsampled
        ev = self.schedule.ev
        pairs = [
            (preprocess(frame), preprocess(simulate_training_exposure(frame, ev, rng)))
            for frame in frames
        ]
        return Batch(pairs, rng)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the distance from the student's features to the teacher's daylight features."""
        teacher_inputs, student_inputs = self._make_inputs(batch)
        with self._enable_autocast():
            with torch.no_grad():
                targets = _extract_head_inputs(self.teacher, teacher_inputs)
            features = _extract_head_inputs(self.student, student_inputs)
        targets = [torch.cat([target, target[:_DAYLIGHT_CROP_COUNT]]) for target in targets]
        distances = compute_feature_distance(features, targets)
        daylight_loss = _DAYLIGHT_LOSS_WEIGHT * distances[_DARK_CROP_COUNT:].mean()
        return distances[:_DARK_CROP_COUNT].mean() + daylight_loss

    def _select_file(self, sample_index: int, rng: np.random.Generator) -> Path:
        """Return the frame at `sample_index` in a series of shuffled epochs."""
        files = self.dataset.training_files
        epoch, position = divmod(sample_index, len(files))
        order = np.random.default_rng([self.schedule.seed, epoch, 1]).permutation(len(files))
        return files[order[position]]

    def _make_inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the teacher's daylight crops, and the student's dark, then daylight, crops."""
        daylight_crops, dark_crops = sample_crops(self.teacher, *batch)
        return daylight_crops, torch.cat([dark_crops, daylight_crops[:_DAYLIGHT_CROP_COUNT]])

    def _enable_autocast(self) -> torch.autocast:
        device = self.student.device
        return torch.autocast(device.type, torch.bfloat16, has_fast_bfloat16(device))


def _extract_head_inputs(detector: TorchDetector, images: Tensor) -> list[Tensor]:
    """Return the feature maps of the last stage, which are all that the heads read."""
    *earlier_stages, last_stage = detector.get_feature_stages()
    if not earlier_stages:
        return detector.extract_features(images)
    return capture_features([last_stage], lambda: detector.extract_features(images))
