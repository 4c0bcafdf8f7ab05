"""The setup that a report states: data, training, seeds, versions and command."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from rawdet import __version__
from rawdet.evaluation.average_precision import BOOTSTRAP_SEED
from rawdet.evaluation.training_summary import TrainingSchedule, TrainingSummary
from rawdet.utils.redaction import format_redacted_command, redact_credentials

Fields = dict[str, str]
"""The text of each item of a setup, by its name."""

_LIBRARY_NAMES = ("detectron2", "onnxruntime", "openvino", "rawpy", "torch", "transformers")


def _list_library_versions() -> dict[str, str]:
    """Return the versions of those of `_LIBRARY_NAMES` that this process has imported."""
    versions = {name: getattr(sys.modules.get(name), "__version__", "") for name in _LIBRARY_NAMES}
    return {name: str(version) for name, version in versions.items() if version}


@dataclass(frozen=True)
class ReportMetadata:
    """What `eval` and `compare` both state. The field names are keys of report.json.

    Attributes:
        dataset: the name or path of the scored dataset.
        frames: the number of its frames, or None if the dataset is not on this machine.
        command: the command line, or None for a call from Python.
        bootstrap_unit: what the bootstrap resamples, "frames" or "blocks".
        bootstrap_seed: the seed of the bootstrap.
        version: rawdet's version.
        libraries: the version of each library in use, by name.
    """

    dataset: str
    frames: int | None = None
    command: str | None = None
    bootstrap_unit: str = "frames"
    bootstrap_seed: int = BOOTSTRAP_SEED
    version: str = __version__
    libraries: dict[str, str] = field(default_factory=_list_library_versions)

    @classmethod
    def create(
        cls, dataset: str, frame_count: int | None, arguments: Sequence[str], has_blocks: bool
    ) -> ReportMetadata:
        """Return the metadata of this process, without credentials.

        Args:
            dataset: the name or path of the scored dataset.
            frame_count: the number of its frames, if known.
            arguments: the command line after the program's name, or empty if there is none.
            has_blocks: whether blocks of consecutive frames are resampled.
        """
        command = format_redacted_command(["rawdet", *arguments]) if arguments else None
        unit = "blocks" if has_blocks else "frames"
        return cls(redact_credentials(dataset), frame_count, command, unit)

    @property
    def has_blocks(self) -> bool:
        """Whether the bootstrap resampled blocks of consecutive frames."""
        return self.bootstrap_unit == "blocks"

    def describe_data(self) -> str:
        """Return the dataset and its size, as in "500 frames of mine_val"."""
        if self.frames is None:
            return f"{self.dataset} (not available, so its frames were not counted)"
        return f"{format_count(self.frames, 'frame')} of {self.dataset}"

    def describe_version(self) -> str:
        """Return the versions of rawdet and of the libraries."""
        versions = {"rawdet": self.version, **self.libraries}
        return ", ".join(f"{name} {version}" for name, version in versions.items())


def format_count(count: int, noun: str, plural_suffix: str = "s") -> str:
    """Format `count` with its `noun`, as in "1 frame" or "1,000 frames"."""
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"


def describe_training(summary: TrainingSummary) -> Fields:
    """Return the detector, the training data and the schedule of a run."""
    weights = summary.initial_weights or "random weights"
    detector = f"{summary.architecture} from {weights}"
    if summary.architecture == "transformers":
        detector = weights
    if summary.frozen_detector:
        detector += ", frozen"
    elif summary.frozen_backbone:
        detector += ", backbone frozen"
    if summary.schedule is None:
        return {"Detector": detector, "Training data": "none", "Schedule": "nothing to train"}
    data = ", ".join(summary.datasets)
    if summary.frames is not None:
        data = f"{format_count(summary.frames, 'frame')} of {data}"
    return {
        "Detector": detector,
        "Training data": data,
        "Schedule": _describe_schedule(summary.schedule),
    }


def _describe_schedule(schedule: TrainingSchedule) -> str:
    clauses = [
        f"{format_count(schedule.steps, 'step')} of {format_count(schedule.batch_size, 'frame')}",
        f"{schedule.optimizer or 'the LazyConfig’s optimizer'} at {schedule.learning_rate:g}",
    ]
    factor_labels = []
    if schedule.detector_lr_factors not in ((), (1,)):
        factors = (f"×{factor:g}" for factor in schedule.detector_lr_factors)
        factor_labels.append(f"detector {' and '.join(factors)}")
    if schedule.frontend_lr_factor == 0:
        factor_labels.append("front-end frozen")
    elif schedule.frontend_lr_factor not in (None, 1):
        factor_labels.append(f"front-end ×{schedule.frontend_lr_factor:g}")
    if factor_labels:
        clauses[-1] += f" ({'; '.join(factor_labels)})"
    if schedule.scheduler:
        clauses.append(schedule.scheduler)
    if schedule.decay_steps:
        clauses[-1] += f" at {' and '.join(f'{step:,}' for step in schedule.decay_steps)}"
    if schedule.warmup_steps:
        clauses.append(format_count(schedule.warmup_steps, "warm-up step"))
    return ", ".join(clauses)
