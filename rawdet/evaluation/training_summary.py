"""How a scored model was trained, for a report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rawdet.utils.redaction import redact_credentials

Settings = Mapping[str, Any]
"""A run's config, as a `CfgNode` or as nested dicts."""


@dataclass(frozen=True)
class TrainingSchedule:
    """The optimization settings of a run. The field names are keys of report.json.

    Attributes:
        steps: the length of the schedule.
        batch_size: the frames in one step, over all processes.
        learning_rate: SOLVER.BASE_LR.
        optimizer: the optimizer's name. It and the next two are None if a LazyConfig sets them.
        scheduler: the name of the learning rate scheduler.
        warmup_steps: the length of the warm-up.
        decay_steps: the steps at which a multi-step scheduler lowers the learning rate.
        frontend_lr_factor: the front-end's learning rate, as a multiple of `learning_rate`, or
            None for LibRaw.
        detector_lr_factors: the distinct learning rates of the detector's parameters, ascending, as
            multiples of `learning_rate`. It is empty if they are frozen or not recorded.
    """

    steps: int
    batch_size: int
    learning_rate: float
    optimizer: str | None
    scheduler: str | None
    warmup_steps: int | None
    decay_steps: tuple[int, ...]
    frontend_lr_factor: float | None
    detector_lr_factors: tuple[float, ...] = ()

    @classmethod
    def from_run(cls, settings: Settings, checkpoint: Mapping[str, Any]) -> TrainingSchedule:
        """Return the schedule of a run. The arguments are those of `TrainingSummary.from_run`."""
        solver = settings["SOLVER"]
        frontend = settings["MODEL"]["FRONTEND"]
        is_lazy = bool(settings["LAZY"]["FILE"])
        has_decay_steps = not is_lazy and "MultiStep" in solver["LR_SCHEDULER_NAME"]
        return cls(
            solver["MAX_ITER"],
            solver["IMS_PER_BATCH"],
            solver["BASE_LR"],
            None if is_lazy else solver["OPTIMIZER"],
            None if is_lazy else solver["LR_SCHEDULER_NAME"],
            None if is_lazy else solver["WARMUP_ITERS"],
            tuple(
                step for step in solver["STEPS"] if has_decay_steps and step < solver["MAX_ITER"]
            ),
            frontend["LR_FACTOR"] if frontend["NAME"] else None,
            _read_detector_lr_factors(settings, checkpoint),
        )


def _read_detector_lr_factors(
    settings: Settings, checkpoint: Mapping[str, Any]
) -> tuple[float, ...]:
    """Read the optimizer's state, since a hub model's factors also depend on its classes."""
    groups = checkpoint.get("optimizer", {}).get("param_groups", [])
    base_rate = settings["SOLVER"]["BASE_LR"]
    rates = [group.get("initial_lr", group["lr"]) for group in groups]
    frontend = settings["MODEL"]["FRONTEND"]
    # A front-end with parameters has the last group, which has no weight decay.
    has_frontend_rate = frontend["NAME"] and rates[-1:] == [base_rate * frontend["LR_FACTOR"]]
    if has_frontend_rate and not groups[-1].get("weight_decay"):
        rates.pop()
    return tuple(sorted({round(rate / base_rate, 9) for rate in rates if base_rate}))


@dataclass(frozen=True)
class TrainingSummary:
    """The training of one run. It holds no credentials. The field names are keys of report.json.

    Attributes:
        architecture: the meta-architecture and backbone, "transformers", or a LazyConfig's file.
        initial_weights: MODEL.WEIGHTS, or "" for a random initialization.
        frozen_detector: whether only the front-end was trained.
        datasets: DATASETS.TRAIN.
        schedule: None if the run had nothing to train.
        seed: the seed that was used, or None if it is not recorded.
        checkpoint_step: the number of steps that the scored weights had, if that is recorded.
        selected_on: the dataset on which that checkpoint was selected as the best, if it was.
        frames: the number of frames in `datasets`, if they were counted.
        frozen_backbone: whether a hub model was trained without its backbone.
    """

    architecture: str
    initial_weights: str
    frozen_detector: bool
    datasets: tuple[str, ...]
    schedule: TrainingSchedule | None
    seed: int | None
    checkpoint_step: int | None = None
    selected_on: str | None = None
    frames: int | None = None
    frozen_backbone: bool = False

    @classmethod
    def from_run(cls, settings: Settings, checkpoint: Mapping[str, Any]) -> TrainingSummary:
        """Summarize a run.

        Args:
            settings: the config that it was trained with.
            checkpoint: the scored checkpoint, or an empty dict if that is unavailable.
        """
        model = settings["MODEL"]
        architecture = f"{model['META_ARCHITECTURE']} ({model['BACKBONE']['NAME']})"
        if settings["LAZY"]["FILE"]:
            architecture = f"LazyConfig {settings['LAZY']['FILE']}"
        elif model["META_ARCHITECTURE"] == "HubModel":
            architecture = "transformers"
        elif "resnet" in model["BACKBONE"]["NAME"]:
            architecture = f"{architecture[:-1]}, depth {model['RESNETS']['DEPTH']})"
        # A negative SEED requests a random one, which only the trainer's state records.
        seed = settings["SEED"]
        if seed < 0:
            seed = checkpoint.get("trainer", {}).get("seed")
        selection_dataset = settings["TEST"].get("SELECTION_DATASET") or "validation frames"
        iteration = checkpoint.get("iteration")
        return cls(
            redact_credentials(architecture),
            redact_credentials(model["WEIGHTS"]),
            model["FRONTEND"]["FREEZE_DETECTOR"],
            tuple(map(redact_credentials, settings["DATASETS"]["TRAIN"])),
            TrainingSchedule.from_run(settings, checkpoint),
            seed,
            None if iteration is None else iteration + 1,
            redact_credentials(selection_dataset) if "selection" in checkpoint else None,
            frozen_backbone=architecture == "transformers" and model["HUB"]["FREEZE_BACKBONE"],
        )

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> TrainingSummary:
        """Build a summary from `entry`, the JSON form of its `dataclasses.asdict`."""
        schedule = entry["schedule"]
        if schedule:
            tuples = {key: tuple(value) for key, value in schedule.items() if type(value) is list}
            schedule = TrainingSchedule(**schedule | tuples)
        converted: dict[str, Any] = {"datasets": tuple(entry["datasets"]), "schedule": schedule}
        return cls(**entry | converted)
