"""`rawdet adapt`: adapt a detector to low light, using unlabeled daylight frames."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rawdet.adaptation.dataset import AdaptationDataset
from rawdet.adaptation.distillation import Distillation
from rawdet.adaptation.legacy import LEGACY_STEP_COUNT, LegacyDistillation, apply_legacy_split
from rawdet.adaptation.pseudo_label_evaluation import (
    MIN_DAYLIGHT_AP,
    MIN_PSEUDO_LABEL_COUNT,
    MIN_PSEUDO_LABEL_SCORE,
    PseudoLabelEvaluator,
    PseudoLabelMetrics,
)
from rawdet.adaptation.schedule import Schedule, compute_default_step_count
from rawdet.adaptation.selection import ScoredCheckpoint, StudentSelector
from rawdet.adaptation.training import STATE_FILE_NAME, train_student
from rawdet.detectors.torch_detector import Architecture, TorchDetector
from rawdet.evaluation.holdout import (
    SPLIT_FILE_NAME,
    RunSplit,
    compute_frame_keys,
    read_model_split,
)
from rawdet.factory import DEFAULT_MODEL, load_detector
from rawdet.frontends.adaptive.model import AdaptiveFrontend
from rawdet.raw.sensor.config import SensorLike
from rawdet.report.tables import format_estimate, format_exposure, format_text_table
from rawdet.utils.errors import RawError
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.output_directory import OutputDirectory

SUMMARY_FILE_NAME = "adapted.txt"
_IMPROVEMENT_MESSAGE = "The adapted model is better in low light."  # matched in stored summaries
_RECIPE_VERSION = 2  # part of the owner tag, so that a run is resumed with the recipe that began it


def adapt_detector(
    frame_paths: Sequence[Path],
    output_directory: Path,
    *,
    ev: float,
    steps: int | None = None,
    seed: int = 0,
    keep_last: bool = False,
    model: str | None = None,
    size: int | None = None,
    device: str | None = None,
    sensor: SensorLike | None = None,
    log_message: Callable[[str], None] = print,
    config: str | None = None,
) -> bool:
    """Write the best checkpoint of an adaptation as a run. Repeating the call resumes it.

    Args:
        frame_paths: The daylight frames. Some are held out for validation.
        output_directory: The run directory. It must be empty, or contain a run of the same inputs.
        ev: The exposure to adapt to, in stops relative to the frames.
        steps: The number of optimizer steps. By default it follows the number of frames.
        seed: The seed of frame sampling, cropping and simulated noise.
        keep_last: Whether to write the last checkpoint. By default the best one is written, which
            may be `model` itself.
        model: The teacher, as in `load_detector`.
        size: As in `load_detector`.
        device: As in `load_detector`.
        sensor: The sensor config for mosaic files.
        log_message: Receives the progress messages and the final summary.
        config: As in `load_detector`.

    Returns:
        Whether the held-out frames show that the written model improves on `model`.
    """
    # In float32, so that rounding does not count as a difference between teacher and student.
    teacher = load_detector(model, None, size, device, bfloat16=False, config=config, tile=False)
    if not isinstance(teacher, TorchDetector):
        raise RawError(
            f"{model}: an exported model cannot be trained; give the run that it was exported from"
        )
    dataset = AdaptationDataset(frame_paths, teacher.size, sensor)
    schedule = Schedule(ev, steps or compute_default_step_count(len(dataset.training_files)), seed)
    legacy_schedule = replace(schedule, steps=steps or LEGACY_STEP_COUNT)
    open_outputs = partial(
        _open_output_directory,
        output_directory,
        dataset=dataset,
        settings=(size, schedule, keep_last, _RECIPE_VERSION),
        legacy_settings=(size, legacy_schedule),
    )
    outputs, is_legacy_run = open_outputs(teacher)
    is_unmatched = output_directory.exists() and not outputs.list_recorded_names()
    if is_unmatched and isinstance(teacher.frontend, AdaptiveFrontend):
        # A run that began with the front-end of release 0.4.0 continues with it.
        earlier_teacher = copy.copy(teacher)
        earlier_teacher.frontend = copy.deepcopy(teacher.frontend)
        earlier_teacher.frontend.load_release_0_4_weights()
        earlier_outputs, is_earlier_run_legacy = open_outputs(earlier_teacher)
        if earlier_outputs.list_recorded_names():
            teacher = earlier_teacher
            outputs = earlier_outputs
            is_legacy_run = is_earlier_run_legacy
    outputs.prepare_outputs(
        [*teacher.run_file_names, SPLIT_FILE_NAME, STATE_FILE_NAME, SUMMARY_FILE_NAME]
    )
    for name in sorted(os.listdir(output_directory)):
        if not name.startswith(".") and name not in outputs.list_recorded_names():
            raise RawError(
                f"{output_directory}: contains {name}, which is not part of this run; "
                "give a new directory as --output"
            )
    if all(map(outputs.owns_file, (*teacher.run_file_names, SUMMARY_FILE_NAME))):
        summary = (output_directory / SUMMARY_FILE_NAME).read_text(encoding="utf-8")
    else:
        student = teacher.load_trainable_copy()
        if is_legacy_run:
            distillation: Distillation = LegacyDistillation(
                teacher, student, apply_legacy_split(dataset), legacy_schedule
            )
        else:
            distillation = Distillation(teacher, student, dataset, schedule)
        log_message(_format_plan(model or DEFAULT_MODEL, distillation))
        keep_last = keep_last or is_legacy_run
        summary = _train_and_select(distillation, outputs, keep_last, log_message)
        split = read_model_split(model)
        if keep_last or _IMPROVEMENT_MESSAGE in summary:  # otherwise the weights are unchanged
            split = _add_adaptation_frames(split, distillation.dataset, keep_last)
        outputs.write_json(SPLIT_FILE_NAME, split.to_dict())
        student.save_run(outputs)
        outputs.write_text(SUMMARY_FILE_NAME, summary)
    outputs.remove_owned_file(STATE_FILE_NAME)
    log_message(summary)
    return _IMPROVEMENT_MESSAGE in summary


def _add_adaptation_frames(
    split: RunSplit, dataset: AdaptationDataset, keep_last: bool
) -> RunSplit:
    """Return the original model's `split`, with the frames of `dataset` that the result used."""

    def compute_keys(files: Sequence[Path]) -> list[str]:
        return compute_frame_keys({"file_name": str(file)} for file in files)

    return RunSplit(
        split.training_keys.union(compute_keys(dataset.training_files)),
        split.validation_keys.union(compute_keys(() if keep_last else dataset.validation_files)),
    )


def _train_and_select(
    distillation: Distillation,
    outputs: OutputDirectory,
    keep_last: bool,
    log_message: Callable[[str], None],
) -> str:
    """Leave the selected weights in `distillation.student`, and return the summary."""
    schedule = distillation.schedule
    dataset = distillation.dataset
    evaluator = PseudoLabelEvaluator(distillation.teacher, dataset, schedule.ev)
    validation_label = f"{len(dataset.validation_files)} held-out frames"
    has_labels = evaluator.pseudo_label_count > 0
    no_labels_message = (
        f"No AP to report: in daylight, the original model detects nothing above "
        f"{MIN_PSEUDO_LABEL_SCORE} in the {validation_label}."
    )
    if not (has_labels or keep_last):
        return (
            f"{no_labels_message} No checkpoint can be selected, so this run has the original "
            "weights. Use frames that show objects, or --keep-last.\n"
        )

    def log_scores(name: str, dark_ap: float, daylight_ap: float) -> None:
        if has_labels:
            exposure = format_exposure(schedule.ev)
            log_message(f"{name}: AP {dark_ap:.1f} at {exposure}, {daylight_ap:.1f} in daylight")

    def log_checkpoint(checkpoint: ScoredCheckpoint) -> None:
        metrics = checkpoint.metrics
        name = _format_checkpoint_name(checkpoint).capitalize()
        log_scores(name, metrics.dark_ap_after.value, metrics.daylight_ap_after.value)

    log_scores("Original", evaluator.original_dark_ap.compute_estimate("AP").value, 100)
    selector = StudentSelector(
        distillation.stages,
        lambda: evaluator.evaluate_detector(distillation.student),
        log_checkpoint,
        keep_last,
    )
    train_student(distillation, selector, outputs)
    selector.load_selected_weights()
    if not has_labels:
        return (
            f"{no_labels_message} "
            "Compare both models with `rawdet eval` before using the adapted one.\n"
        )
    selected = selector.selected_checkpoint
    checkpoint = selected or selector.checkpoints[-1]
    weights_name = "the original model"
    if selected:
        weights_name = _format_checkpoint_name(selected)
    return (
        f"AP against the {evaluator.pseudo_label_count} objects that the original model detects in "
        f"daylight in the {validation_label}, before and after "
        f"{_format_checkpoint_name(checkpoint)}:\n\n"
        f"{_format_score_table(checkpoint.metrics, schedule.ev)}\n\n"
        f"{_format_verdict(checkpoint.metrics)} This run has the weights of {weights_name}.\n"
    )


def _open_output_directory(
    directory: Path,
    teacher: TorchDetector,
    dataset: AdaptationDataset,
    settings: tuple[object, ...],
    legacy_settings: tuple[object, ...],
) -> tuple[OutputDirectory, bool]:
    """Open `directory` with the owner tag that its run has, or else with that of `settings`.

    Returns:
        The directory, and whether its tag is that of `legacy_settings`.
    """

    def open_with_tag(teacher_fingerprint: str, values: tuple[object, ...]) -> OutputDirectory:
        fingerprint = compute_fingerprint(dataset.fingerprint, teacher_fingerprint, *values)
        return OutputDirectory(
            directory, f"adapt {fingerprint}", input_fingerprint=dataset.fingerprint
        )

    outputs = open_with_tag(next(_iterate_teacher_fingerprints(teacher, directory)), settings)
    if directory.exists() and not outputs.list_recorded_names():
        for teacher_fingerprint in _iterate_teacher_fingerprints(teacher, directory):
            legacy_outputs = open_with_tag(teacher_fingerprint, legacy_settings)
            if legacy_outputs.list_recorded_names():
                return legacy_outputs, True
    return outputs, False


def _iterate_teacher_fingerprints(teacher: TorchDetector, directory: Path) -> Iterator[str]:
    """Yield the fingerprint for a new run, then those that 0.4.0 may have stored in `directory`."""
    if teacher.architecture is not Architecture.HUB:
        yield teacher.compute_fingerprint()
        return
    # These modules import transformers, which is optional.
    from rawdet.detectors.huggingface.detector import HubDetector
    from rawdet.detectors.huggingface.serialization import list_transformers_versions

    assert isinstance(teacher, HubDetector)
    yield teacher.compute_portable_fingerprint()
    yield from map(teacher.compute_versioned_fingerprint, list_transformers_versions(directory))


def _format_plan(model_name: str, distillation: Distillation) -> str:
    dataset = distillation.dataset
    schedule = distillation.schedule
    shot_noise, read_noise = dataset.noise
    return (
        f"Adapting {model_name} to {format_exposure(schedule.ev)} for {schedule.steps} steps "
        f"on {len(dataset.training_files)} frames, whose noise variance is "
        f"{shot_noise:.2g}·x + {read_noise:.2g}."
    )


def _format_checkpoint_name(checkpoint: ScoredCheckpoint) -> str:
    if checkpoint.update_fraction == 1:
        return f"step {checkpoint.step}"
    return f"step {checkpoint.step} with {checkpoint.update_fraction:.0%} of its update"


def _format_verdict(metrics: PseudoLabelMetrics) -> str:
    if metrics.is_improvement:
        return _IMPROVEMENT_MESSAGE
    if not metrics.has_enough_labels:
        reason = f"a comparison requires at least {MIN_PSEUDO_LABEL_COUNT} objects"
    elif metrics.gains_in_low_light:
        reason = f"the daylight AP is under {MIN_DAYLIGHT_AP:g}"
    else:
        reason = "the gain in low light is too small"
    return (
        f"Adaptation produced nothing measurably better: {reason}. Keep the original model, "
        "or adapt on more frames."
    )


def _format_score_table(metrics: PseudoLabelMetrics, ev: float) -> str:
    dark_cells = [
        format_estimate(metrics.dark_ap_before),
        format_estimate(metrics.dark_ap_after),
        format_estimate(metrics.dark_ap_gain, "+"),
    ]
    table = [
        ["", "Before", "After", "Gain"],
        [f"{format_exposure(ev)}, simulated", *dark_cells],
        ["Daylight", "100.0", format_estimate(metrics.daylight_ap_after), ""],
    ]
    return format_text_table(table)
