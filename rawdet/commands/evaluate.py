"""`rawdet eval`: score a model on a dataset, across front-ends and exposures."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from rawdet.commands.frame_writer import FrameWriter
from rawdet.commands.input_files import find_frames
from rawdet.detectors.base import Detector
from rawdet.detectors.huggingface.portable import PORTABLE_SOURCE_NAME
from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.breakdown import (
    compute_size_samples,
    compute_subset_samples,
    group_frames_by_tag,
)
from rawdet.evaluation.class_map import ClassMap
from rawdet.evaluation.error_analysis import ErrorAnalysis
from rawdet.evaluation.matching import MatchResult
from rawdet.evaluation.runner import Cluster, EvaluationConfig, evaluate_dataset, render_record
from rawdet.evaluation.score_record import ScoreRecord
from rawdet.evaluation.sequences import FrameSequence, assign_bootstrap_blocks, find_sequences
from rawdet.evaluation.training_summary import TrainingSummary
from rawdet.labels.label_set import LabelSet, Record, raise_if_errors
from rawdet.labels.splits import find_evaluation_split
from rawdet.raw.frame import map_box
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.report.evaluation.figures import WORST_FRAME_COUNT, draw_frame_errors, make_error_grid
from rawdet.report.evaluation.results import EvaluationReport, EvaluationResult
from rawdet.report.evaluation.tables import TAG_FILE_NAMES
from rawdet.report.evaluation.writer import (
    EVALUATION_FILE_NAMES,
    get_result_file_names,
    write_evaluation_report,
)
from rawdet.report.metadata import ReportMetadata
from rawdet.simulation.defects import TYPICAL_DEFECTS
from rawdet.simulation.exposure import Exposure
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_json
from rawdet.utils.output_directory import OutputDirectory, lock_output_directory
from rawdet.utils.redaction import redact_credentials, redact_distinct_names
from rawdet.utils.signals import defer_stop_signals


def read_dataset(name: str) -> LabelSet:
    """Read the labels of a dataset's evaluation split.

    Args:
        name: A dataset directory, one of its label files, or a dataset name.

    Raises:
        RawError: A label is invalid, or a labeled file is missing.
    """
    labels = find_evaluation_split(name).read()
    raise_if_errors(labels.errors + labels.missing_file_errors)
    return labels


def run_evaluation(
    labels: LabelSet,
    detector: Detector,
    model_name: str,
    output_directory: Path,
    frontends: Sequence[str] = (),
    exposures: Sequence[Exposure] = (0.0,),
    renames: Mapping[str, str] | None = None,
    selected_classes: Sequence[str] = (),
    add_defects: bool = False,
    group_by_directory: bool = False,
    cluster: Cluster | None = None,
    command_arguments: Sequence[str] = (),
    split_note: str = "",
) -> EvaluationReport:
    """Score each combination of front-end and exposure, then write and return the report.

    Args:
        labels: The ground truth, from `read_dataset`.
        detector: The model.
        model_name: The model's name in the report. If it is the path of a run, the report also
            states that run's training.
        output_directory: Receives the report's files, and the journals from which a rerun resumes.
        frontends: Front-end specifications, or empty for the detector's front-end.
        exposures: Exposures in EV, or names of illumination patterns.
        renames: As in `ClassMap`.
        selected_classes: As in `ClassMap`.
        add_defects: Whether to add `TYPICAL_DEFECTS` to the darkened frames.
        group_by_directory: Whether the files of each directory form a sequence. Multi-frame files
            and the videos that the labels declare always do.
        cluster: If given, it runs the model, except for the report's figures.
        command_arguments: The command line after the program's name, for the report.
        split_note: Sentences for the report on how the model's training used these frames.
    """
    if add_defects and not any(exposures):
        raise RawError("--defects applies only to darkened frames; give --ev, such as -7 or shade")
    class_map = ClassMap(labels.class_names, detector.class_names, renames, selected_classes)
    if all(
        annotation.get("iscrowd") or class_map.label_to_index[annotation["category_id"]] < 0
        for record in labels.records
        for annotation in record["annotations"]
    ):
        raise RawError(f"{labels.source_path}: has no box to score against")
    variants = [detector.with_frontend(spec) for spec in dict.fromkeys(frontends)] or [detector]
    for variant in variants:
        variant.temporal_merge = detector.temporal_merge
    sequences = find_sequences(labels, _list_directory_frames if group_by_directory else None)
    defects = TYPICAL_DEFECTS if add_defects else None
    configs = [
        EvaluationConfig(variant, exposure, defects)
        for exposure in dict.fromkeys(exposures)
        for variant in variants
    ]
    names = redact_distinct_names([variant.frontend_name for variant in variants])
    config_names = names * (len(configs) // len(variants))
    indices_by_tag = group_frames_by_tag(labels.records)
    training = _read_training_summary(detector, Path(model_name))
    file_names = [*EVALUATION_FILE_NAMES, *(TAG_FILE_NAMES if indices_by_tag else ())]
    for name, config in zip(config_names, configs, strict=True):
        file_names += get_result_file_names(name, config.exposure)
    with lock_output_directory(output_directory, "eval"):
        outputs = OutputDirectory(output_directory, "eval")
        outputs.prepare_outputs(file_names)
        with defer_stop_signals():
            matches_by_config = evaluate_dataset(
                labels.records,
                configs,
                class_map,
                journal_directory=output_directory,
                sequences=sequences,
                cluster=cluster,
            )
        results = [
            _analyze_matches(
                name, labels.records, sequences, config, matches, class_map, indices_by_tag
            )
            for name, config, matches in zip(config_names, configs, matches_by_config, strict=True)
        ]
        metadata = ReportMetadata.create(
            str(labels.source_path),
            len(labels.records),
            command_arguments,
            results[0].scores.has_blocks,
        )
        frame_counts = {tag: len(indices) for tag, indices in indices_by_tag.items()}
        report = EvaluationReport(
            redact_credentials(model_name),
            metadata,
            class_map,
            results,
            training,
            frame_counts,
            redact_credentials(split_note),
        )
        write_evaluation_report(outputs, report)
    return report


def _read_training_summary(detector: Detector, model_path: Path) -> TrainingSummary | None:
    """Return how `detector`, which was loaded from `model_path`, was trained, if that is known."""
    if cfg := getattr(detector, "cfg", None):
        from rawdet.d2.evaluation.training_summary import read_training_summary  # needs Detectron2

        return read_training_summary(Path(cfg.MODEL.WEIGHTS))
    if not hasattr(detector, "preprocessing_config"):  # not a hub model
        return None
    # The model is a run's transformers directory, or else the run or a checkpoint that it replaces.
    source_path = model_path / Path(PORTABLE_SOURCE_NAME).name
    if not os.path.isfile(model_path / "config.json"):
        run_directory = model_path.parent if os.path.isfile(model_path) else model_path
        source_path = run_directory / PORTABLE_SOURCE_NAME
    with suppress(RawError, KeyError, TypeError):  # absent, or another program's file
        return TrainingSummary.from_json(read_json(source_path)["training"])
    return None


def _list_directory_frames(records: list[Record]) -> list[Path]:
    """Return the sequence that `detect --sequence` makes of the directory of `records`."""
    labeled_paths = [Path(record["file_name"]) for record in records]
    directory = labeled_paths[0].parent
    paths = [
        path
        for path in find_frames([directory], records[0].get("sensor"))[0]
        if path.parent == directory and split_frame_path(path)[1] is None
    ]
    return FrameWriter(list(dict.fromkeys(labeled_paths + paths)), group_by_directory=True).frames


def _analyze_matches(
    name: str,
    records: list[Record],
    sequences: list[FrameSequence],
    config: EvaluationConfig,
    matches: list[MatchResult],
    class_map: ClassMap,
    indices_by_tag: Mapping[str, Sequence[int]],
) -> EvaluationResult:
    blocks = assign_bootstrap_blocks(len(records), sequences)
    scores = BootstrapAP(matches, class_map.scored_class_count, block_indices=blocks)
    analysis = ErrorAnalysis(scores, len(class_map.names))
    error_grid = _draw_worst_frames(records, sequences, config, scores, analysis, class_map.names)
    score_record = ScoreRecord.from_scores(name, config.exposure, scores, class_map.names)
    score_record = score_record.with_samples(compute_size_samples(scores, class_map.names))
    empty_record = ScoreRecord(name, config.exposure, {})
    tag_records = {
        tag: empty_record.with_samples(compute_subset_samples(scores, indices))
        for tag, indices in indices_by_tag.items()
    }
    return EvaluationResult(score_record, scores, analysis, error_grid, tag_records)


def _draw_worst_frames(
    records: list[Record],
    sequences: list[FrameSequence],
    config: EvaluationConfig,
    scores: BootstrapAP,
    analysis: ErrorAnalysis,
    class_names: list[str],
) -> np.ndarray | None:
    """Draw a grid of the frames with the most errors. Return None if no frame has any."""
    cells = []
    for index in analysis.find_worst_frames(WORST_FRAME_COUNT):
        record = records[index]
        errors = analysis.frame_errors[index]
        label_window, network_input = render_record(index, records, sequences, config)
        label_box = (0, 0, record["width"], record["height"])
        visible_box = map_box(network_input.window, label_window, label_box)
        image = draw_frame_errors(
            network_input.pixels, visible_box, scores.frames[index], errors, class_names
        )
        cells.append((Path(record["file_name"]).name, errors, image))
    return make_error_grid(cells) if cells else None
