"""Writing of an evaluation's reports, CSV files and figures to one directory."""

from __future__ import annotations

import re
from dataclasses import asdict

from rawdet.report.drawing import save_image
from rawdet.report.evaluation.figures import (
    ERROR_LEGEND,
    MAX_PLOTTED_CLASSES,
    plot_confusion_matrix,
    plot_precision_recall,
)
from rawdet.report.evaluation.results import EvaluationReport
from rawdet.report.evaluation.tables import (
    CSV_FILE_NAMES,
    build_class_table,
    build_csv_tables,
    build_size_table,
    build_summary_tables,
    build_tag_tables,
)
from rawdet.report.tables import escape_markdown, format_captioned_markdown, format_csv
from rawdet.report.writer import (
    JSON_REPORT_NAME,
    LATEX_REPORT_NAME,
    REPORT_FILE_NAMES,
    format_markdown_setup,
    write_json_report,
    write_latex_report,
    write_markdown_report,
)
from rawdet.utils.output_directory import OutputDirectory

_PRECISION_RECALL_NAME = "precision-recall.png"
EVALUATION_FILE_NAMES = (*REPORT_FILE_NAMES, _PRECISION_RECALL_NAME, *CSV_FILE_NAMES)


def get_result_file_names(frontend: str, exposure: float | str) -> tuple[str, str]:
    """Return the file names of one result's confusion matrix and of its worst-frames image.

    Args:
        frontend: the front-end specification.
        exposure: the exposure in stops, or the name of an illumination.
    """
    # Adding 0.0 turns -0.0 into 0.0.
    suffix = exposure if isinstance(exposure, str) else f"{exposure + 0.0:g}ev"
    stem = re.sub(r"[^\w.-]", "_", f"{frontend}_{suffix}")
    return f"confusion-{stem}.png", f"worst-{stem}.jpg"


def write_evaluation_report(output_directory: OutputDirectory, report: EvaluationReport) -> None:
    """Write `EVALUATION_FILE_NAMES`, the tags and figures of `report` to `output_directory`."""
    csv_tables = build_csv_tables(report)
    for name, table in csv_tables.items():
        output_directory.write_text(name, format_csv(table))
    setup = {
        "model": report.model,
        "training": asdict(report.training) if report.training else None,
        "split_note": report.split_note,
    }
    write_json_report(output_directory, report.metadata, setup, csv_tables["results.csv"])
    fields = report.describe_setup()
    summary_tables = build_summary_tables(report)
    size_table = build_size_table(report)
    tag_tables = build_tag_tables(report)
    class_tables = [build_class_table(report, result) for result in report.results]
    write_latex_report(
        output_directory,
        fields,
        report.metadata,
        [*summary_tables, size_table, *tag_tables, *class_tables],
        f"Model: {report.model}. Data: {report.metadata.describe_data()}. {report.split_note}",
    )
    plot_precision_recall(output_directory, _PRECISION_RECALL_NAME, report)
    threshold_note = (
        "The curves are at IoU 0.5. A dot marks the best threshold: the score that gives the "
        "highest F1 on these frames. The errors below are counted at that threshold."
    )
    if len(report.scored_classes) > MAX_PLOTTED_CLASSES:
        threshold_note += f" Figures show the {MAX_PLOTTED_CLASSES} most frequent classes."
    links = ", ".join(f"[{name}]({name})" for name in (*csv_tables, JSON_REPORT_NAME))
    blocks = [
        f"# {escape_markdown(report.model)} on {escape_markdown(report.metadata.dataset)}",
        *format_markdown_setup(fields, report.metadata),
        *map(format_captioned_markdown, summary_tables),
        *map(escape_markdown, report.describe_class_matching()),
        f"The full results are in {links}. "
        f"[{LATEX_REPORT_NAME}]({LATEX_REPORT_NAME}) has the tables in LaTeX.",
        "## Object size",
        format_captioned_markdown(size_table),
    ]
    if tag_tables:
        blocks += ["## Tags", *map(format_captioned_markdown, tag_tables)]
    blocks += [
        "## Precision and recall",
        threshold_note,
        f"![Precision against recall]({_PRECISION_RECALL_NAME})",
    ]
    for result, class_table in zip(report.results, class_tables, strict=True):
        confusion_name, worst_name = get_result_file_names(
            result.record.name, result.record.exposure
        )
        plot_confusion_matrix(output_directory, confusion_name, report, result)
        blocks += [
            f"## {escape_markdown(result.label)}",
            format_captioned_markdown(class_table),
            f"![Confusion matrix]({confusion_name})",
        ]
        if result.worst_frames_image is not None:
            save_image(output_directory, worst_name, result.worst_frames_image)
            blocks += [
                f"The frames with the most errors. {ERROR_LEGEND}",
                f"![The frames with the most errors]({worst_name})",
            ]
    write_markdown_report(output_directory, blocks)
