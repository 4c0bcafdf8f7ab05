"""`rawdet prepare`: validate a config's datasets, and fill the frame cache."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from rawdet.commands.levels import compute_clipped_fraction, format_levels
from rawdet.d2.data.catalog import get_dataset_slug, read_dataset_labels
from rawdet.d2.data.dataset_mapper import RawMapper, get_xyxy_boxes
from rawdet.labels.error_summary import summarize_messages
from rawdet.labels.file_matching import find_shared_file_errors
from rawdet.labels.label_frame import describe_window, resolve_label_window
from rawdet.labels.label_set import LabelSet, Record
from rawdet.raw.cache import CacheError, FrameCache
from rawdet.raw.frame import RawFrame, map_points
from rawdet.raw.preview import render_preview
from rawdet.report.drawing import draw_boxes, make_image_grid, resize_to_fit, save_image
from rawdet.utils.concurrency import map_with_progress
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import remove_stale_temporary_files
from rawdet.utils.iterables import sample_evenly
from rawdet.utils.output_directory import OutputDirectory

_CONTACT_SHEET_COLUMNS = 4
_CONTACT_SHEET_ROWS = 4
_CELL_SIZE = (260, 390)  # (height, width) of a thumbnail


@dataclass
class DatasetReport:
    """The statistics and errors of one dataset.

    Attributes:
        name: The dataset's registered name.
        image_count: The number of images in the labels.
        usable_count: The number of readable frames that the config will use.
        empty_count: The number of readable frames that training drops for having no object.
        box_counts: By class, the boxes of readable frames that are trained on or scored.
        ignored_box_counts: By class, the crowd and other ignored boxes.
        sensor_counts: The number of frames, by description of their size, layout and levels.
        label_frame_counts: The number of frames, by description of their label frame.
        clipped_fraction_sum: The fraction of clipped pixels, summed over the readable frames.
        mean_level_sum: The mean level (black is 0, white 1), summed over the readable frames.
        errors: The error messages. Many with one cause are merged into one.
        warnings: The warnings, merged likewise.
        contact_sheet_path: An image of sample frames with their boxes, if any frame is readable.
        details_path: A text file with every error and warning, if some were merged.
    """

    name: str
    image_count: int = 0
    usable_count: int = 0
    empty_count: int = 0
    box_counts: Counter[str] = field(default_factory=Counter)
    ignored_box_counts: Counter[str] = field(default_factory=Counter)
    sensor_counts: Counter[str] = field(default_factory=Counter)
    label_frame_counts: Counter[str] = field(default_factory=Counter)
    clipped_fraction_sum: float = 0.0
    mean_level_sum: float = 0.0
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    contact_sheet_path: Path | None = None
    details_path: Path | None = None


@dataclass(frozen=True)
class _FrameSummary:
    """One frame's contribution to a `DatasetReport`."""

    sensor_description: str
    label_frame_description: str
    clipped_fraction: float
    mean_level: float
    thumbnail: np.ndarray | None


def prepare_datasets(cfg: CfgNode, worker_count: int = 0) -> list[DatasetReport]:
    """Read every frame of the config's datasets into the cache, and return a report on each.

    Args:
        cfg: Names the datasets. Contact sheets and error lists go to `OUTPUT_DIR/prepare`.
        worker_count: The number of decoding threads, or 0 for one for each core.
    """
    mappers: dict[str, list[RawMapper]] = {}
    for is_train, names in ((True, cfg.DATASETS.TRAIN), (False, cfg.DATASETS.TEST)):
        for name in names:
            mappers.setdefault(name, []).append(RawMapper(cfg, is_train))
    reports = {name: DatasetReport(name) for name in mappers}
    label_sets = {}
    for name, report in reports.items():
        try:
            label_sets[name] = read_dataset_labels(name)
        except RawError as error:
            report.errors.append(str(error))
    output_directory = Path(cfg.OUTPUT_DIR, "prepare")
    for index, (name, labels) in enumerate(label_sets.items()):
        report = reports[name]
        report.errors += labels.errors + labels.missing_file_errors
        for earlier_labels in list(label_sets.values())[:index]:
            report.errors += find_shared_file_errors([earlier_labels, labels])
        filter_empty = name in cfg.DATASETS.TRAIN and cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
        report.image_count = len(labels.records)
        report.warnings = labels.warnings
        report.box_counts.update(dict.fromkeys(labels.class_names, 0))
        _scan_frames(report, labels, mappers[name], filter_empty, output_directory, worker_count)
        _merge_messages(report, output_directory)
    return list(reports.values())


def _get_non_crowd_annotations(record: Record) -> list[dict[str, Any]]:
    annotations = record.get("annotations", ())
    return [annotation for annotation in annotations if not annotation.get("iscrowd")]


def _count_boxes(report: DatasetReport, record: Record, class_names: list[str]) -> None:
    for annotation in record.get("annotations", ()):
        counts = report.ignored_box_counts if annotation.get("iscrowd") else report.box_counts
        counts[class_names[annotation["category_id"]]] += 1


def _open_output_directory(directory: Path) -> OutputDirectory:
    return OutputDirectory(directory, "prepare", "move it, or set OUTPUT_DIR")


def _get_file_stem(report: DatasetReport) -> str:
    return get_dataset_slug(report.name).replace("/", "_")


def _merge_messages(report: DatasetReport, output_directory: Path) -> None:
    """Merge the report's similar messages, and write the full list to a file if any merged."""
    all_messages = report.errors + report.warnings
    report.errors = summarize_messages(report.errors)
    report.warnings = summarize_messages(report.warnings)
    file_name = f"{_get_file_stem(report)}.txt"
    outputs = _open_output_directory(output_directory)
    if len(report.errors + report.warnings) < len(all_messages):
        outputs.write_text(file_name, "".join(f"{message}\n" for message in all_messages))
        report.details_path = output_directory / file_name
    else:
        outputs.remove_owned_file(file_name)  # a list from an earlier run is stale


def _scan_frames(
    report: DatasetReport,
    labels: LabelSet,
    mappers: list[RawMapper],
    filter_empty: bool,
    output_directory: Path,
    worker_count: int,
) -> None:
    """Cache each frame, add its statistics to `report`, and write the contact sheet."""
    records = [record for record in labels.records if not record.get("unresolved")]
    indices = range(len(records))
    thumbnail_indices = set(sample_evenly(indices, _CONTACT_SHEET_COLUMNS * _CONTACT_SHEET_ROWS))
    caches = {replace(mapper.cache, raise_on_write_error=True) for mapper in mappers}
    remove_stale_temporary_files(mappers[0].cache.directory)

    def scan_frame(index: int) -> _FrameSummary:
        record = records[index]
        for cache in caches:
            frame = _cache_frame(cache, record, mappers[0])
        return _summarize_frame(record, frame, labels.class_names, index in thumbnail_indices)

    cells = []
    for index, summary in map_with_progress(scan_frame, indices, report.name, worker_count):
        if isinstance(summary, CacheError):
            raise summary
        if isinstance(summary, RawError):
            report.errors.append(str(summary))
            continue
        _count_boxes(report, records[index], labels.class_names)
        if filter_empty and not _get_non_crowd_annotations(records[index]):
            report.empty_count += 1
        else:
            report.usable_count += 1
        report.sensor_counts[summary.sensor_description] += 1
        report.label_frame_counts[summary.label_frame_description] += 1
        report.clipped_fraction_sum += summary.clipped_fraction
        report.mean_level_sum += summary.mean_level
        if summary.thumbnail is not None:
            cells.append((Path(records[index]["file_name"]).name, summary.thumbnail))
    if cells:
        report.contact_sheet_path = output_directory / f"{_get_file_stem(report)}.jpg"
        rows = [
            cells[start : start + _CONTACT_SHEET_COLUMNS]
            for start in range(0, len(cells), _CONTACT_SHEET_COLUMNS)
        ]
        outputs = _open_output_directory(output_directory)
        save_image(outputs, report.contact_sheet_path.name, make_image_grid(rows, _CELL_SIZE))


def _cache_frame(cache: FrameCache, record: Record, mapper: RawMapper) -> RawFrame:
    """Cache and return the record's frame. Also cache LibRaw's image if `mapper` uses it."""
    frame = cache.get_frame(record["file_name"], record.get("sensor"))
    if mapper.rgb_format:
        cache.get_isp_image(record["file_name"], record.get("sensor"), mapper.as_shot_balance)
    return frame


def _summarize_frame(
    record: Record, frame: RawFrame, class_names: list[str], with_thumbnail: bool
) -> _FrameSummary:
    label_window = resolve_label_window(record, frame)
    label_box = (0, 0, record["width"], record["height"])
    window_description = describe_window(label_window, label_box[2:], frame)
    thumbnail = None
    if with_thumbnail:
        image = resize_to_fit(render_preview(frame), frame.window, label_window, _CELL_SIZE)
        annotations = _get_non_crowd_annotations(record)
        image_box = (0, 0, image.shape[1], image.shape[0])
        boxes = map_points(get_xyxy_boxes(annotations), label_box, image_box)
        class_indices = [annotation["category_id"] for annotation in annotations]
        captions = [class_names[index] for index in class_indices]
        thumbnail = draw_boxes(image, boxes, captions, class_indices)
    sample = frame.mosaic[::3, ::3]  # an odd step samples every color
    black = np.mean(frame.black)
    height, width = frame.sensor_size
    return _FrameSummary(
        sensor_description=f"{width}×{height} {frame.layout}, {format_levels(frame)}",
        label_frame_description=f"{record['width']}×{record['height']}, {window_description}",
        clipped_fraction=compute_clipped_fraction(frame, sample),
        mean_level=float((sample.mean() - black) / (frame.white - black)),
        thumbnail=thumbnail,
    )
