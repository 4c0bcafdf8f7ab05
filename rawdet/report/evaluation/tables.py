"""The tables of an evaluation: captioned ones for reading, and those of the CSV files."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from rawdet.evaluation.average_precision import METRICS, Estimate, format_metric_key
from rawdet.evaluation.breakdown import AREA_RANGES, UNTAGGED
from rawdet.evaluation.error_analysis import BACKGROUND
from rawdet.evaluation.score_record import PairedDifference, ScoreRecord, list_paired_differences
from rawdet.report.evaluation.results import EvaluationReport, EvaluationResult
from rawdet.report.tables import CaptionedTable, Table, format_estimate, format_exposure
from rawdet.report.writer import SIZE_NAMES, SIZE_NOTE, describe_intervals
from rawdet.simulation.exposure import Exposure

CSV_FILE_NAMES = ("results.csv", "classes.csv", "differences.csv", "confusion.csv")
TAG_FILE_NAMES = ("tags.csv", "tag-differences.csv")
MAX_LISTED_TAGS = 20

_Source = ScoreRecord | PairedDifference


def _compute_estimates(
    source: _Source, metrics: Sequence[str] = tuple(METRICS), class_name: str | None = None
) -> list[Estimate]:
    """Return the estimate of each of `metrics`, for one class or for all classes."""
    return [source.compute_estimate(format_metric_key(metric, class_name)) for metric in metrics]


def _get_source_name(source: _Source) -> str:
    if isinstance(source, PairedDifference):
        return f"{source.first.name} − {source.second.name}"
    return source.name


def _get_source_exposure(source: _Source) -> Exposure:
    return source.first.exposure if isinstance(source, PairedDifference) else source.exposure


def _format_source_estimate(source: _Source, estimate: Estimate) -> str:
    return format_estimate(estimate, "+" if isinstance(source, PairedDifference) else "")


def _build_metric_table(
    report: EvaluationReport,
    title: str,
    sources: Sequence[_Source],
    column_names: dict[str, str],
    note: str = "",
) -> CaptionedTable:
    """Return a row for each source, with a column for each metric in `column_names`."""
    rows = [["Front-end", "Exposure", *column_names.values()]]
    all_estimates = []
    for source in sources:
        estimates = _compute_estimates(source, list(column_names))
        all_estimates += estimates
        cells = [_format_source_estimate(source, estimate) for estimate in estimates]
        exposure = format_exposure(_get_source_exposure(source))
        rows.append([_get_source_name(source), exposure, *cells])
    intervals = describe_intervals(all_estimates, report.metadata.has_blocks)
    return CaptionedTable(f"{title}, {intervals}. {note}".strip(), rows, text_column_count=2)


def build_summary_tables(report: EvaluationReport) -> list[CaptionedTable]:
    """Return the table of scores, and that of paired differences if there are any."""
    columns = {metric: metric for metric in METRICS}
    is_simulated = any(record.exposure for record in report.records)
    note = "Exposures other than 0 EV are simulated." if is_simulated else ""
    tables = [_build_metric_table(report, "COCO protocol", report.records, columns, note)]
    if pairs := list_paired_differences(report.records):
        tables.append(_build_metric_table(report, "Paired differences", pairs, columns))
    return tables


def build_size_table(report: EvaluationReport) -> CaptionedTable:
    """Return the AP of each result, and each paired difference, by object size."""
    sources: list[_Source] = [*report.records, *list_paired_differences(report.records)]
    return _build_metric_table(report, "AP by object size", sources, SIZE_NAMES, SIZE_NOTE)


def build_tag_tables(report: EvaluationReport) -> list[CaptionedTable]:
    """Return the tables of the `MAX_LISTED_TAGS` most frequent tags, for each exposure.

    With several front-ends, one table has their AP, and one the first's lead over each other.
    """
    tables = []
    for exposure in dict.fromkeys(record.exposure for record in report.records):
        records = {
            tag: [record for record in report.list_tag_records(tag) if record.exposure == exposure]
            for tag in itertools.islice(report.frame_count_by_tag, MAX_LISTED_TAGS)
        }
        if not records:
            break
        suffix = f"by tag at {format_exposure(exposure)}"
        if len(next(iter(records.values()))) == 1:
            tables.append(_build_tag_table(report, f"Scores {suffix}", records, list(METRICS)))
            continue
        pairs = {
            tag: [PairedDifference(first, other) for other in others]
            for tag, (first, *others) in records.items()
        }
        tables += [
            _build_tag_table(report, f"AP {suffix}", records, ["AP"]),
            _build_tag_table(report, f"Paired differences in AP {suffix}", pairs, ["AP"]),
        ]
    return tables


def _build_tag_table(
    report: EvaluationReport,
    title: str,
    sources_by_tag: Mapping[str, Sequence[_Source]],
    metrics: Sequence[str],
) -> CaptionedTable:
    """Return a row for each tag. Its columns are one source's metrics, or one metric's sources."""
    source_names = map(_get_source_name, next(iter(sources_by_tag.values())))
    rows = [["Tag", "Frames", *(metrics if len(metrics) > 1 else source_names)]]
    all_estimates = []
    for tag, sources in sources_by_tag.items():
        row = ["(no tag)" if tag == UNTAGGED else tag, f"{report.frame_count_by_tag[tag]:,}"]
        for source in sources:
            estimates = _compute_estimates(source, metrics)
            all_estimates += estimates
            row += [_format_source_estimate(source, estimate) for estimate in estimates]
        rows.append(row)
    caption = f"{title}, {describe_intervals(all_estimates, report.metadata.has_blocks)}."
    if (tag_count := len(report.frame_count_by_tag)) > len(sources_by_tag):
        caption += f" These are the {len(sources_by_tag)} most frequent of {tag_count:,} tags."
    return CaptionedTable(caption, rows)


def build_class_table(report: EvaluationReport, result: EvaluationResult) -> CaptionedTable:
    """Return the AP and the operating point of each class in `result`, one of `report.results`."""
    rows = [["Class", "Boxes", "AP", "AP50", "Best threshold", "Precision", "Recall"]]
    all_estimates = []
    for index in report.scored_classes:
        name = report.classes.names[index]
        estimates = _compute_estimates(result.record, ("AP", "AP50"), name)
        all_estimates += estimates
        operating_point = _get_operating_point_cells(result, index)
        rows.append(
            [
                name,
                str(report.count_labels(index)),
                *map(format_estimate, estimates),
                *("–" if value is None else f"{value:.3f}" for value in operating_point),
            ]
        )
    intervals = describe_intervals(all_estimates, report.metadata.has_blocks)
    return CaptionedTable(f"Scores of {result.label} by class, {intervals}.", rows)


def _get_operating_point_cells(result: EvaluationResult, class_index: int) -> list[float | None]:
    """Return the threshold, precision and recall at the class's highest F1, or three Nones."""
    point = result.error_analysis.operating_points[class_index]
    if point is None:
        return [None] * 3
    # Round down, so that the printed threshold still includes the detection that determined it.
    return [math.floor(point.score * 1000) / 1000, point.precision, point.recall]


def _list_csv_columns(metrics: Sequence[str]) -> list[str]:
    return [metric + suffix for metric in metrics for suffix in ("", "_low", "_high")]


def _list_csv_cells(
    source: _Source, metrics: Sequence[str], class_name: str | None = None
) -> list[float]:
    return list(itertools.chain(*_compute_estimates(source, metrics, class_name)))


def build_csv_tables(report: EvaluationReport) -> dict[str, Table]:
    """Return each of `CSV_FILE_NAMES`, and of `TAG_FILE_NAMES` if there are tags, by file name."""
    class_names = report.classes.names
    class_indices = report.scored_classes
    metrics = [*METRICS, *AREA_RANGES]
    results: Table = [["frontend", "ev", *_list_csv_columns(metrics)]]
    class_results: Table = [["frontend", "ev", "class", "boxes", *_list_csv_columns(list(METRICS))]]
    class_results[0] += ["threshold", "precision", "recall", *_list_csv_columns(list(AREA_RANGES))]
    confusions: Table = [["frontend", "ev", "labelled", "detected", "count"]]
    for result in report.results:
        record = result.record
        prefix = [record.name, record.exposure]
        results.append([*prefix, *_list_csv_cells(record, metrics)])
        for index in class_indices:
            class_results.append(
                [
                    *prefix,
                    class_names[index],
                    report.count_labels(index),
                    *_list_csv_cells(record, list(METRICS), class_names[index]),
                    *_get_operating_point_cells(result, index),
                    *_list_csv_cells(record, list(AREA_RANGES), class_names[index]),
                ]
            )
        for indices, count in sorted(result.error_analysis.confusion_counts.items()):
            confusions.append(
                [*prefix, *("" if i == BACKGROUND else class_names[i] for i in indices), count]
            )
    differences: Table = [["frontend", "minus", "ev", "class", *_list_csv_columns(metrics)]]
    for pair in list_paired_differences(report.records):
        prefix = [pair.first.name, pair.second.name, pair.first.exposure]
        for class_name in [None, *(class_names[index] for index in class_indices)]:
            differences.append([*prefix, class_name, *_list_csv_cells(pair, metrics, class_name)])
    tables = dict(
        zip(CSV_FILE_NAMES, (results, class_results, differences, confusions), strict=True)
    )
    return tables | _build_tag_csv_tables(report) if report.frame_count_by_tag else tables


def _build_tag_csv_tables(report: EvaluationReport) -> dict[str, Table]:
    metrics = list(METRICS)
    columns = ["ev", "tag", "frames", *_list_csv_columns(metrics)]
    results: Table = [["frontend", *columns]]
    differences: Table = [["frontend", "minus", *columns]]
    for tag, frame_count in report.frame_count_by_tag.items():
        records = report.list_tag_records(tag)
        for record in records:
            cells = _list_csv_cells(record, metrics)
            results.append([record.name, record.exposure, tag, frame_count, *cells])
        for pair in list_paired_differences(records):
            prefix = [pair.first.name, pair.second.name, pair.first.exposure, tag, frame_count]
            differences.append([*prefix, *_list_csv_cells(pair, metrics)])
    return dict(zip(TAG_FILE_NAMES, (results, differences), strict=True))
