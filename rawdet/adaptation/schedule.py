"""The length and the learning-rate schedule of an adaptation."""

from __future__ import annotations

from dataclasses import dataclass

_STEPS_PER_TRAINING_FRAME = 2.5
_MIN_STEP_COUNT = 60
_WARMUP_FRACTION = 0.05
_DECAY_FRACTION = 2 / 3
_STEPS_PER_CHECKPOINT = 250
_MAX_CHECKPOINT_COUNT = 8


def compute_default_step_count(training_frame_count: int) -> int:
    """Return the number of optimizer steps for a dataset of `training_frame_count` frames."""
    return max(round(_STEPS_PER_TRAINING_FRAME * training_frame_count), _MIN_STEP_COUNT)


@dataclass(frozen=True)
class Schedule:
    """The training settings of an adaptation. Its `repr` is part of a stored owner tag.

    Attributes:
        ev: the exposure to adapt to, in stops relative to the daylight frames.
        steps: the number of optimizer steps.
        seed: the seed of frame sampling, cropping and simulated noise.
    """

    ev: float
    steps: int
    seed: int

    @property
    def warmup_steps(self) -> int:
        """The number of steps over which the learning rate rises to its peak."""
        return max(round(_WARMUP_FRACTION * self.steps), 1)

    @property
    def checkpoint_steps(self) -> list[int]:
        """The evenly spaced step counts after which the model is scored. The last is `steps`."""
        count = min(max(self.steps // _STEPS_PER_CHECKPOINT, 1), _MAX_CHECKPOINT_COUNT)
        return [self.steps * index // count for index in range(1, count + 1)]

    def get_learning_rate_factor(self, step: int) -> float:
        """Return the multiplier at `step`: a linear warm-up, a plateau, then a linear decay."""
        decay_factor = (self.steps - step) / (_DECAY_FRACTION * self.steps)
        return min((step + 1) / self.warmup_steps, 1.0, decay_factor)
