"""Writing of a comparison's reports, CSV files and figures to one directory."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rawdet.evaluation.average_precision import format_metric_key
from rawdet.report.comparison.figures import CurvePlot, plot_curves, plot_exposure, plot_parameters
from rawdet.report.comparison.metadata import describe_setup, list_run_entries
from rawdet.report.comparison.results import (
    Experiment,
    compute_mean_records,
    list_exposures,
    list_scored_classes,
)
from rawdet.report.comparison.tables import (
    build_accuracy_table,
    build_class_table,
    build_difference_table,
    build_differences_csv_table,
    build_exposure_table,
    build_runs_csv_table,
    build_size_table,
    format_metric_label,
)
from rawdet.report.drawing import save_image
from rawdet.report.metadata import ReportMetadata
from rawdet.report.tables import (
    CaptionedTable,
    escape_markdown,
    format_captioned_markdown,
    format_csv,
)
from rawdet.report.writer import (
    REPORT_FILE_NAMES,
    format_markdown_setup,
    write_json_report,
    write_latex_report,
    write_markdown_report,
)
from rawdet.utils.output_directory import OutputDirectory

COMPARISON_FILE_NAMES = (
    *REPORT_FILE_NAMES,
    "results.csv",
    "leads.csv",
    "detections.jpg",
    *(
        f"{stem}.{extension}"
        for stem in ("exposure", "curves", "parameters")
        for extension in ("png", "pdf")
    ),
)


@dataclass
class FigureData:
    """The parts of a report that are computed from the models and frames, not from the scores.

    Attributes:
        curves: the tone curves to plot.
        raw_values: a sample of linear pixel values, for the histogram behind the curves.
        detections_image: an (H, W, 3) uint8 RGB grid of example detections.
        timing_note: a sentence that describes how the front-ends were timed.
    """

    curves: list[CurvePlot] = field(default_factory=list)
    raw_values: np.ndarray | None = None
    detections_image: np.ndarray | None = None
    timing_note: str = ""


def write_comparison_report(
    output_directory: OutputDirectory,
    metadata: ReportMetadata,
    experiments: list[Experiment],
    figure_data: FigureData,
    focus_class: str | None = None,
) -> Path:
    """Write those of `COMPARISON_FILE_NAMES` for which there is data.

    Args:
        output_directory: the directory to write to.
        metadata: the validation dataset, the versions and the command.
        experiments: the results to report.
        figure_data: the tone curves and example detections.
        focus_class: the class whose AP the difference, exposure and size sections show. If
            None, they show the mean over all classes.

    Returns:
        The path of the Markdown report.
    """
    run_table = build_runs_csv_table(experiments)
    output_directory.write_text("results.csv", format_csv(run_table))
    write_json_report(
        output_directory, metadata, {"runs": list_run_entries(experiments)}, run_table
    )
    fields, training_table = describe_setup(experiments, metadata)
    blocks = [
        f"# Comparison on {escape_markdown(metadata.dataset)}",
        *format_markdown_setup(fields, metadata),
    ]
    tables = []

    def add_table(table: CaptionedTable | None, heading: str = "") -> None:
        if table:
            tables.append(table)
            blocks.extend(filter(None, [heading, format_captioned_markdown(table)]))

    add_table(training_table)
    add_table(build_accuracy_table(experiments, figure_data.timing_note), "## Accuracy")
    blocks.append(
        "[results.csv](results.csv) and [report.json](report.json) list every run. "
        "[report.tex](report.tex) has the tables in LaTeX."
    )
    unfinished_runs = [
        f"{experiment.name}, {run.seed_label}: {run.status}"
        for experiment in experiments
        for run in experiment.runs
        if run.status != "finished"
    ]
    if unfinished_runs:
        blocks.append("\n".join(f"- {escape_markdown(line)}" for line in unfinished_runs))
    metric_key = format_metric_key("AP", focus_class)
    mean_records = compute_mean_records(experiments, metric_key)
    if len({record.name for record in mean_records}) > 1:
        differences = build_differences_csv_table(mean_records, metric_key)
        output_directory.write_text("leads.csv", format_csv(differences))
        add_table(
            build_difference_table(experiments, mean_records, focus_class, metadata),
            "## Paired differences",
        )
        blocks.append("[leads.csv](leads.csv) lists every pair.")
    exposures = list_exposures(experiments)
    if len(exposures) > 1:
        add_table(build_exposure_table(experiments, focus_class), "## Exposure")
    if sum(not isinstance(exposure, str) for exposure in exposures) > 1:
        metric_label = format_metric_label(focus_class)
        plot_exposure(output_directory, "exposure", experiments, metric_key, metric_label)
        blocks.append("![Accuracy against exposure](exposure.png)")
    add_table(build_size_table(experiments, focus_class, metadata), "## Object size")
    if list_scored_classes(experiments):
        add_table(build_class_table(experiments), "## Classes")
    subject = " ".join(
        f"{name}: {fields[name]}." for name in ("Detector", "Data") if name in fields
    )
    write_latex_report(output_directory, fields, metadata, tables, subject)
    if figure_data.curves and figure_data.raw_values is not None:
        plot_curves(output_directory, "curves", figure_data.curves, figure_data.raw_values)
        blocks += [
            "## Curves",
            "The tone curve of each experiment's first seed.",
            "![Curves](curves.png)",
        ]
    if any(run.parameter_history for experiment in experiments for run in experiment.runs):
        plot_parameters(output_directory, "parameters", experiments)
        blocks += ["## Parameters", "![Parameters against iteration](parameters.png)"]
    if figure_data.detections_image is not None:
        save_image(output_directory, "detections.jpg", figure_data.detections_image)
        blocks += [
            "## Detections",
            "Detections of the dataset's classes with a score of at least 0.5.",
            "![Detections](detections.jpg)",
        ]
    return write_markdown_report(output_directory, blocks)
