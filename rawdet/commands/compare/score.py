"""Scoring a run at several exposures, and caching the scores."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import cast

import numpy as np
from detectron2.data import DatasetCatalog

from rawdet import __version__
from rawdet.commands.compare.plan import Job
from rawdet.d2.data.catalog import HOLDOUT_SUFFIX, get_dataset_sources, read_dataset_labels
from rawdet.d2.data.dataset_mapper import convert_records_to_xyxy
from rawdet.d2.data.fingerprint import compute_dataset_fingerprint
from rawdet.d2.engine.predictor import load_run_detector
from rawdet.d2.evaluation.training_summary import read_training_summary
from rawdet.d2.runs.directory import load_saved_config
from rawdet.d2.runs.logs import FRONTEND_SCALAR_PREFIX, read_metrics
from rawdet.d2.runs.paths import FINAL_CHECKPOINT_NAME
from rawdet.d2.runs.provenance import compute_plugin_fingerprint, get_result_settings
from rawdet.detectors.tiling.detector import apply_tiling
from rawdet.detectors.torch_detector import TorchDetector
from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.breakdown import compute_size_samples
from rawdet.evaluation.class_map import ClassMap
from rawdet.evaluation.holdout import compute_frame_keys, read_model_split
from rawdet.evaluation.runner import EvaluationConfig, evaluate_dataset
from rawdet.evaluation.score_record import ScoreRecord
from rawdet.evaluation.sequences import assign_bootstrap_blocks, find_sequences
from rawdet.evaluation.training_summary import TrainingSummary
from rawdet.labels.formats.yolo_config import get_label_file
from rawdet.labels.label_set import LabelSet, raise_if_errors
from rawdet.raw.cache import compute_decoder_fingerprint
from rawdet.report.comparison.results import RunResult
from rawdet.simulation.exposure import Exposure
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.file_io import read_json
from rawdet.utils.hashing import compute_file_digest, compute_fingerprint
from rawdet.utils.output_directory import OutputDirectory
from rawdet.utils.redaction import redact_credentials

_PACKAGE_DIRECTORY = Path(str(resources.files("rawdet")))
_NON_SCORING_PACKAGES = {"cli", "report"}


@cache
def is_dataset_available(name: str) -> bool:
    """Return whether the dataset is on this machine.

    Raises:
        RawError: The dataset is present but invalid.
    """
    try:
        labels = read_dataset_labels(name)
    except RawError as error:
        if source := get_dataset_sources().get(name):
            is_absent = not get_label_file(source.label_path).exists()
        else:
            is_absent = name not in DatasetCatalog or isinstance(error.__cause__, FileNotFoundError)
        if is_absent:
            return False
        raise
    raise_if_errors(labels.errors + labels.missing_file_errors)
    return True


def validate_scorable(job: Job) -> None:
    """Check that the job's scores can be computed and stored, or else read from its log.

    Raises:
        RawError: The scores would overwrite another file, the run was trained on the held-out
            frames, or the dataset is unavailable and the logged scores are for other settings.
    """
    if is_dataset_available(job.dataset):
        _validate_holdout(job)
        output_directory = _open_scores_directory(job)
        name = job.scores_path.name
        if job.scores_path.is_file() and name not in output_directory.list_recorded_names():
            with suppress(RawError, TypeError):  # version 0.2.0 wrote no manifest
                if list(read_json(job.scores_path)) == ["fingerprint", "scores"]:
                    output_directory.register_file(name)
        if job.scores_path.parent.exists():
            output_directory.prepare_outputs([name])
        return
    saved_settings = get_result_settings(load_saved_config(job.run_directory))
    for key, value in get_result_settings(job.cfg).items():
        if saved_settings.get(key) != value:
            raise RawError(
                f"{job.run_directory}: logged its scores with {key} {saved_settings.get(key)!r}, "
                f"and dataset {job.dataset!r} is not available to score it with {value!r}; "
                "check the name and DETECTRON2_DATASETS"
            )


def _validate_holdout(job: Job) -> None:
    """Reject held-out frames that the run was trained on. They change if the dataset does."""
    if not job.dataset.endswith(HOLDOUT_SUFFIX):
        return
    keys = compute_frame_keys(read_dataset_labels(job.dataset).records)
    if shared_keys := read_model_split(job.run_directory).training_keys.intersection(keys):
        raise RawError(
            f"{job.run_directory}: was trained on {len(shared_keys)} of the {len(keys)} frames of "
            f"{job.dataset}; set DATASETS.TEST to another split, or use `rawdet eval`"
        )


def _open_scores_directory(job: Job) -> OutputDirectory:
    return OutputDirectory(job.scores_path.parent, "scores", "move it away to score the run again")


@cache
def _compute_code_fingerprint() -> str:
    """Hash the code and bundled weights that affect scores, which can change within a version."""
    paths = [
        path
        for path in sorted(_PACKAGE_DIRECTORY.rglob("*"))
        if path.suffix in (".py", ".safetensors")
        and path.relative_to(_PACKAGE_DIRECTORY).parts[0] not in _NON_SCORING_PACKAGES
    ]
    return compute_fingerprint([compute_file_digest(path) for path in paths])


def _compute_scores_fingerprint(job: Job) -> str:
    return compute_fingerprint(
        __version__,
        compute_decoder_fingerprint(),
        _compute_code_fingerprint(),
        compute_file_digest(job.run_directory / FINAL_CHECKPOINT_NAME),
        get_result_settings(job.cfg) | {"MODEL.WEIGHTS": None},  # the path of the initial weights
        job.bfloat16,
        job.scoring_frontend,
        compute_plugin_fingerprint(job.cfg),
        compute_dataset_fingerprint(job.cfg, job.dataset),
    )


def load_cached_scores(job: Job) -> dict[Exposure, ScoreRecord]:
    """Return the cached scores by exposure; none if the weights, config, data or code changed."""
    if not _open_scores_directory(job).owns_file(job.scores_path.name):
        return {}
    content = read_json(job.scores_path)
    if content["fingerprint"] != _compute_scores_fingerprint(job):
        return {}
    return {
        entry["ev"]: ScoreRecord.from_json(job.experiment_name, entry)
        for entry in content["exposures"]
    }


def load_job_detector(job: Job, bfloat16: bool | None = None) -> TorchDetector:
    """Load the final checkpoint of `job`, with the front-end that it is scored with.

    Args:
        job: A trained job.
        bfloat16: As in `load_detector`.
    """
    cfg = job.cfg.clone()
    cfg.MODEL.WEIGHTS = str(job.run_directory / FINAL_CHECKPOINT_NAME)
    detector = load_run_detector(cfg, bfloat16=bfloat16)
    if job.scoring_frontend is None:
        return detector
    return cast(TorchDetector, detector.with_frontend(job.scoring_frontend))


def assign_dataset_blocks(labels: LabelSet) -> np.ndarray:
    """Return the (frames,) bootstrap block of each frame. Those of a video share blocks."""
    return assign_bootstrap_blocks(len(labels.records), find_sequences(labels))


def score_job(job: Job, exposures: Sequence[Exposure]) -> None:
    """Score a trained job at those of `exposures` that are not cached, and update the cache.

    Until then, a journal keeps each frame's detections, so that an interrupted call resumes.
    """
    records = load_cached_scores(job)
    fingerprint = _compute_scores_fingerprint(job)
    detector = apply_tiling(load_job_detector(job, job.bfloat16))
    labels = read_dataset_labels(job.dataset)
    class_map = ClassMap(labels.class_names, detector.class_names)
    configs = [
        EvaluationConfig(detector, exposure)
        for exposure in dict.fromkeys(exposures)
        if exposure not in records
    ]
    if not configs:
        return
    journal_directory = job.scores_path.with_name(f".rawdet-journals-{job.scores_path.stem}")
    with wrap_errors(journal_directory):
        journal_directory.mkdir(parents=True, exist_ok=True)
    matches_by_config = evaluate_dataset(
        convert_records_to_xyxy(labels.records),
        configs,
        class_map,
        show_progress=False,
        journal_directory=journal_directory,
    )
    block_indices = assign_dataset_blocks(labels)
    for config, matches in zip(configs, matches_by_config, strict=True):
        scores = BootstrapAP(matches, class_map.scored_class_count, block_indices=block_indices)
        records[config.exposure] = ScoreRecord.from_scores(
            job.experiment_name, config.exposure, scores, class_map.names, sampled_metrics=["AP"]
        ).with_samples(compute_size_samples(scores, class_map.names))
    entries = [record.to_json() for record in records.values()]
    content = {"fingerprint": fingerprint, "exposures": entries}
    _open_scores_directory(job).write_json(job.scores_path.name, content)
    with wrap_errors(journal_directory):
        shutil.rmtree(journal_directory)


@cache
def count_dataset_frames(name: str) -> int:
    """Return the number of frames in the dataset `name`, which must be available."""
    return len(read_dataset_labels(name).records)


def _summarize_training(job: Job) -> TrainingSummary:
    """Summarize the run of `job`, or the requested training if it has not finished."""
    summary = None
    if job.is_trained:
        summary = read_training_summary(job.run_directory / FINAL_CHECKPOINT_NAME)
    summary = summary or TrainingSummary.from_run(job.cfg, {})
    if not job.is_trainable:  # a dataset of the same name here may differ from the run's
        return summary
    return replace(summary, frames=sum(map(count_dataset_frames, job.cfg.DATASETS.TRAIN)))


def collect_run_result(
    job: Job, exposures: Sequence[Exposure], error_message: str | None
) -> RunResult:
    """Gather a job's status, scores and front-end parameter history for the report.

    Args:
        job: A job that has been run. If its dataset is unavailable, its logged scores are used.
        exposures: The exposures to include from the cached scores.
        error_message: Why the job failed, or None if it did not.
    """
    result = RunResult(job.cfg.SEED, training=_summarize_training(job))
    metrics = read_metrics(job.run_directory)
    for key, values in metrics.items():
        if key.startswith(FRONTEND_SCALAR_PREFIX):
            result.parameter_history[key.removeprefix(FRONTEND_SCALAR_PREFIX)] = sorted(
                values.items()
            )
    # `lmbda`, the paper's parameter, comes first.
    result.parameter_history = dict(
        sorted(result.parameter_history.items(), key=lambda item: item[0] != "lmbda")
    )

    if job.has_diverged:
        result.status = "diverged"
    elif error_message or not job.is_trained:
        result.status = redact_credentials(error_message or "unfinished")
    elif is_dataset_available(job.dataset):
        records = load_cached_scores(job)
        result.records = {
            exposure: record for exposure, record in records.items() if exposure in exposures
        }
        if not result.records:
            result.status = "its weights or data changed while it was scored; compare again"
    else:
        final_scores = {
            key.removeprefix("bbox/"): values[max(values)]
            for key, values in metrics.items()
            if key.startswith("bbox/") and max(values) >= job.cfg.SOLVER.MAX_ITER - 1
        }
        if final_scores:
            exposure = job.cfg.INPUT.RAW.TEST_EV
            result.records = {exposure: ScoreRecord(job.experiment_name, exposure, final_scores)}
            result.status = "scored where it was trained, as the dataset is not here"
        else:
            result.status = "never evaluated, and the dataset is not here"
    return result
