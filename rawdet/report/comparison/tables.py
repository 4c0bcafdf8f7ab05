"""The tables of a comparison: captioned ones for reading, and those of the CSV files."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rawdet.evaluation.average_precision import METRICS, Estimate, format_metric_key
from rawdet.evaluation.breakdown import AREA_RANGES
from rawdet.evaluation.score_record import PairedDifference, ScoreRecord, list_paired_differences
from rawdet.report.comparison.results import (
    Experiment,
    get_primary_exposure,
    list_exposures,
    list_scored_classes,
)
from rawdet.report.metadata import ReportMetadata
from rawdet.report.tables import CaptionedTable, Table, format_estimate, format_exposure
from rawdet.report.writer import SIZE_NAMES, SIZE_NOTE, describe_intervals
from rawdet.simulation.exposure import Exposure


def format_metric_label(focus_class: str | None) -> str:
    """Return the name of the compared metric, such as "AP" or "AP of person"."""
    return f"AP of {focus_class}" if focus_class else "AP"


def _format_score(experiment: Experiment, exposure: Exposure, metric_key: str) -> str:
    mean, std = experiment.compute_mean_and_std(exposure, metric_key)
    if math.isnan(mean):
        return "diverged" if all(run.status == "diverged" for run in experiment.runs) else "–"
    return f"{mean:.1f}" if math.isnan(std) else f"{mean:.1f} ± {std:.1f}"


def _format_run_count(experiment: Experiment) -> str:
    diverged_count = sum(run.status == "diverged" for run in experiment.runs)
    scored_count = experiment.scored_run_count
    return f"{scored_count} ({diverged_count} diverged)" if diverged_count else str(scored_count)


def _describe_spread(experiments: Sequence[Experiment]) -> str:
    """Return the sentence that explains "±", which only an experiment with several runs has."""
    run_counts = [experiment.scored_run_count for experiment in experiments]
    if max(run_counts) < 2:
        return "Each score is from one run."
    return (
        f"Mean ± standard deviation over seeds{', or one run’s score' if 1 in run_counts else ''}."
    )


def _describe_mean_intervals(estimates: Sequence[Estimate], metadata: ReportMetadata) -> str:
    if metadata.frames is None:
        return "without intervals, because the scores are from the runs’ logs."
    text = f"{describe_intervals(estimates, metadata.has_blocks)}."
    if any(not math.isnan(estimate.low) for estimate in estimates):
        text += " The intervals do not include the variation over seeds."
    return text


def build_accuracy_table(experiments: list[Experiment], timing_note: str) -> CaptionedTable:
    """Return the scores at the primary exposure, the parameter counts and the times.

    Args:
        experiments: the experiments, one row for each.
        timing_note: a sentence that describes how the front-ends were timed.
    """
    exposure = get_primary_exposure(experiments)
    other_metrics = [metric for metric in METRICS if metric != "AP"]
    has_published_ap = any(experiment.published_ap for experiment in experiments)
    header = ["Input", "Runs", "AP"]
    if has_published_ap:
        header.append("Published AP")
    rows = [[*header, *other_metrics, "Parameters", "Time (ms)"]]
    for experiment in experiments:
        row = [
            experiment.name,
            _format_run_count(experiment),
            _format_score(experiment, exposure, "AP"),
        ]
        if has_published_ap:
            row.append(experiment.published_ap or "–")
        row += [
            *(_format_score(experiment, exposure, metric) for metric in other_metrics),
            "–" if experiment.parameter_count is None else f"{experiment.parameter_count:,}",
            "–" if experiment.latency_ms is None else f"{experiment.latency_ms:.1f}",
        ]
        rows.append(row)
    sentences = ["No run has scores."]
    if list_exposures(experiments):
        sentences = [
            f"COCO protocol at {format_exposure(exposure)}.",
            _describe_spread(experiments),
        ]
    if has_published_ap:
        sentences.append("Published AP is from Ljungbergh et al., SCIA 2023, Table 1.")
    return CaptionedTable(" ".join([*sentences, timing_note]).strip(), rows)


def build_class_table(experiments: list[Experiment]) -> CaptionedTable:
    """Return the AP at the primary exposure, with a row for each class."""
    exposure = get_primary_exposure(experiments)
    rows = [["Class", *(experiment.label for experiment in experiments)]]
    for name in list_scored_classes(experiments):
        key = format_metric_key("AP", name)
        rows.append([name, *(_format_score(item, exposure, key) for item in experiments)])
    caption = f"AP by class at {format_exposure(exposure)}. {_describe_spread(experiments)}"
    return CaptionedTable(caption, rows)


def build_size_table(
    experiments: list[Experiment], focus_class: str | None, metadata: ReportMetadata
) -> CaptionedTable | None:
    """Return the mean AP by object size at each exposure, or None if no run has one.

    Args:
        experiments: the experiments, with one row for each exposure that they were scored at.
        focus_class: the class whose AP is shown, or None for the mean over classes.
        metadata: the dataset, and how it was resampled.
    """
    keys = [format_metric_key(metric, focus_class) for metric in ("AP", *AREA_RANGES)]
    rows = [["Input", "Exposure", "All", *SIZE_NAMES.values()]]
    all_estimates = []
    for exposure in list_exposures(experiments):
        for experiment in experiments:
            estimates = [experiment.compute_mean_estimate(exposure, key) for key in keys]
            if any(math.isfinite(estimate.value) for estimate in estimates[1:]):
                all_estimates += estimates
                cells = map(format_estimate, estimates)
                rows.append([experiment.name, format_exposure(exposure), *cells])
    if not all_estimates:
        return None
    title = f"{format_metric_label(focus_class)} by object size"
    if any(experiment.scored_run_count > 1 for experiment in experiments):
        title += ", averaged over seeds"
    caption = f"{title}, {_describe_mean_intervals(all_estimates, metadata)} {SIZE_NOTE}"
    return CaptionedTable(caption, rows, text_column_count=2)


def build_exposure_table(experiments: list[Experiment], focus_class: str | None) -> CaptionedTable:
    """Return the AP of each experiment, with a column for each exposure.

    Args:
        experiments: the experiments, one row for each.
        focus_class: the class whose AP is shown, or None for the mean over classes.
    """
    metric_key = format_metric_key("AP", focus_class)
    exposures = list_exposures(experiments)
    rows = [["Input", *map(format_exposure, exposures)]]
    for experiment in experiments:
        cells = [_format_score(experiment, exposure, metric_key) for exposure in exposures]
        rows.append([experiment.name, *cells])
    caption = (
        f"{format_metric_label(focus_class)} by exposure. Exposures other than 0 EV are simulated. "
        f"{_describe_spread(experiments)}"
    )
    return CaptionedTable(caption, rows)


def build_difference_table(
    experiments: list[Experiment],
    mean_records: list[ScoreRecord],
    focus_class: str | None,
    metadata: ReportMetadata,
) -> CaptionedTable:
    """Return the scores and their paired differences from the best score.

    Args:
        experiments: the experiments, one row for each. The columns are the exposures.
        mean_records: the result of `compute_mean_records` for the AP of `focus_class`.
        focus_class: the class whose AP is shown, or None for the mean over classes.
        metadata: the dataset, and how it was resampled.
    """
    metric_key = format_metric_key("AP", focus_class)
    exposures = list_exposures(experiments)
    rows = [[experiment.name] for experiment in experiments]
    estimates = []
    for exposure in exposures:
        records = {record.name: record for record in mean_records if record.exposure == exposure}
        best_record = max(
            records.values(), key=lambda record: record.values[metric_key], default=None
        )
        for row, experiment in zip(rows, experiments, strict=True):
            row.append(_format_score(experiment, exposure, metric_key))
            if best_record is None or experiment.name not in records:
                continue
            if experiment.name == best_record.name:
                row[-1] += ", best"
            else:
                pair = PairedDifference(records[experiment.name], best_record)
                estimates.append(pair.compute_estimate(metric_key))
                row[-1] += f", {format_estimate(estimates[-1], '+')}"
    caption = (
        f"{format_metric_label(focus_class)}, then the paired difference from the best experiment, "
        f"{_describe_mean_intervals(estimates, metadata)} {_describe_spread(experiments)}"
    )
    return CaptionedTable(caption, [["Input", *map(format_exposure, exposures)], *rows])


def build_differences_csv_table(mean_records: list[ScoreRecord], metric_key: str) -> Table:
    """Return leads.csv: the difference in `metric_key` of each experiment pair at each exposure.

    Args:
        mean_records: the result of `compute_mean_records` for `metric_key`.
        metric_key: the score to compare, such as "AP" or "AP-person".
    """
    table: Table = [["input", "over", "ev", "metric", "lead", "low", "high"]]
    for pair in list_paired_differences(mean_records):
        difference = pair.compute_estimate(metric_key)
        table.append(
            [pair.first.name, pair.second.name, pair.first.exposure, metric_key, *difference]
        )
    return table


def build_runs_csv_table(experiments: list[Experiment]) -> Table:
    """Return results.csv: a row for each run and exposure, or one without `ev` if it has none."""
    class_metric_keys = [
        format_metric_key(metric, name)
        for name in list_scored_classes(experiments)
        for metric in ("AP", "AP50")
    ]
    metric_keys = [*METRICS, *class_metric_keys]
    table: Table = [["input", "seed", "status", "ev", *metric_keys, "parameters", "milliseconds"]]
    table[0] += AREA_RANGES
    for experiment in experiments:
        for run in experiment.runs:
            values_by_exposure: dict[Exposure | None, dict[str, float]] = {
                exposure: record.values for exposure, record in run.records.items()
            }
            for exposure, values in (values_by_exposure or {None: {}}).items():
                row = [
                    experiment.name,
                    run.seed,
                    run.status,
                    exposure,
                    *map(values.get, metric_keys),
                ]
                row += [experiment.parameter_count, experiment.latency_ms]
                table.append([*row, *map(values.get, AREA_RANGES)])
    return table
