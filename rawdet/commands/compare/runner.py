"""`rawdet compare`: train each experiment and seed, score them, and write the report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from rawdet.commands.compare.executor import run_jobs
from rawdet.commands.compare.figures import build_figure_data
from rawdet.commands.compare.plan import Job
from rawdet.commands.compare.score import (
    assign_dataset_blocks,
    collect_run_result,
    count_dataset_frames,
    is_dataset_available,
    validate_scorable,
)
from rawdet.d2.data.catalog import read_dataset_labels
from rawdet.labels.class_names import normalize_class_name
from rawdet.report.comparison.results import PUBLISHED_AP, Experiment
from rawdet.report.comparison.writer import (
    COMPARISON_FILE_NAMES,
    FigureData,
    write_comparison_report,
)
from rawdet.report.metadata import ReportMetadata
from rawdet.simulation.exposure import Exposure
from rawdet.utils.errors import RawError
from rawdet.utils.output_directory import OutputDirectory


def run_comparison(
    jobs: Sequence[Job],
    output_directory: Path,
    exposures: Sequence[Exposure],
    focus_class: str | None = None,
    max_parallel_jobs: int = 1,
    log_message: Callable[[str], None] = print,
    command_arguments: Sequence[str] = (),
) -> tuple[Path, list[str]]:
    """Finish the jobs' training and scoring, then write the report.

    Args:
        jobs: From `plan_training_jobs` and `plan_existing_runs`, all with one validation dataset.
        output_directory: Receives the report's files.
        exposures: Exposures in EV, or names of illumination patterns.
        focus_class: The class whose AP is compared, or None for the mean of all classes.
        max_parallel_jobs: The number of worker processes.
        log_message: Receives progress messages.
        command_arguments: The command line after the program's name, for the report.

    Returns:
        The report's path, and an error message for each job that failed.
    """
    datasets = {job.dataset for job in jobs}
    if len(datasets) > 1:
        raise RawError(
            f"the runs must have the same DATASETS.TEST, got {' and '.join(sorted(datasets))}"
        )
    (dataset,) = datasets
    if focus_class:
        focus_class = _resolve_focus_class(focus_class, jobs[0].cfg.MODEL.CLASS_NAMES)
    # A run from --runs must not be averaged with a trained experiment that has the same name.
    trainable_names = {job.experiment_name for job in jobs if job.is_trainable}
    jobs = [
        job
        if job.is_trainable or job.experiment_name not in trainable_names
        else replace(job, experiment_name=f"{job.experiment_name} (--runs)")
        for job in jobs
    ]
    is_dataset_available.cache_clear()
    count_dataset_frames.cache_clear()
    for job in jobs:
        validate_scorable(job)
    outputs = OutputDirectory(output_directory, "compare")
    outputs.prepare_outputs(COMPARISON_FILE_NAMES)

    error_messages = run_jobs(jobs, exposures, max_parallel_jobs, log_message)
    experiments_by_name: dict[str, Experiment] = {}
    for job in jobs:
        name = job.experiment_name
        published_ap = PUBLISHED_AP.get(name) if dataset == "pascalraw_val" else None
        experiment = experiments_by_name.setdefault(
            name, Experiment(name, published_ap=published_ap)
        )
        result = collect_run_result(job, exposures, error_messages.get(job.scores_path))
        experiment.runs.append(result)
    experiments = list(experiments_by_name.values())

    figure_data = FigureData()
    successful_jobs = [job for job in jobs if job.scores_path not in error_messages]
    if successful_jobs:
        darkest_ev = min(
            (exposure for exposure in exposures if not isinstance(exposure, str)),
            default=exposures[0],
        )
        figure_data = build_figure_data(experiments, successful_jobs, darkest_ev)
    metadata = _build_metadata(dataset, command_arguments)
    report_path = write_comparison_report(outputs, metadata, experiments, figure_data, focus_class)
    return report_path, list(error_messages.values())


def _build_metadata(dataset: str, command_arguments: Sequence[str]) -> ReportMetadata:
    if not is_dataset_available(dataset):
        return ReportMetadata.create(dataset, None, command_arguments, has_blocks=False)
    block_indices = assign_dataset_blocks(read_dataset_labels(dataset))
    has_blocks = len(set(block_indices.tolist())) < len(block_indices)
    return ReportMetadata.create(dataset, len(block_indices), command_arguments, has_blocks)


def _resolve_focus_class(name: str, class_names: Sequence[str]) -> str:
    """Return the entry of `class_names` that equals `name` after normalization."""
    names_by_key = {normalize_class_name(class_name): class_name for class_name in class_names}
    key = normalize_class_name(name)
    if key not in names_by_key:
        raise RawError(f"--focus {name!r} is not one of {', '.join(names_by_key.values())}")
    return names_by_key[key]
