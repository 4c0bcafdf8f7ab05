"""Recognizing the files of a run without a manifest: one from 0.2.0, or an incomplete copy."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml
from detectron2.data import DatasetCatalog, MetadataCatalog

from rawdet.d2.checkpoint.frozen_detector import REFERENCE_KEY
from rawdet.d2.checkpoint.loading import read_checkpoint
from rawdet.d2.checkpoint.safe_pickle import read_torch_file
from rawdet.d2.config.yaml_loader import is_dumped_config, read_yaml_config
from rawdet.d2.data.catalog import read_dataset_labels
from rawdet.d2.runs.paths import (
    BEST_CHECKPOINT_NAME,
    COCO_RESULTS_FILE_NAME,
    CONFIG_FILE_NAME,
    DIVERGENCE_FILE_NAME,
    EVALUATION_DIRECTORY,
    INFERENCE_DIRECTORY,
    INSTANCES_FILE_NAME,
    LAST_CHECKPOINT_FILE_NAME,
    LOG_FILE_NAME,
    METRICS_FILE_NAME,
    find_latest_checkpoint,
    open_run_directory,
)
from rawdet.detectors.huggingface.portable import (
    PORTABLE_SOURCE_NAME,
    PORTABLE_WEIGHTS_NAME,
    read_file_digests,
)
from rawdet.utils.errors import RawError, StrPath, wrap_errors
from rawdet.utils.file_io import read_text
from rawdet.utils.hard_links import has_digest

# Each pattern matches the start of a file that rawdet wrote.
_LOG_PATTERN = rb"\[[\d/ :,-]+\] (detectron2|fvcore|rawdet)\b"
_METRICS_PATTERN = rb'\{.*"iteration": \d+'
_DIVERGENCE_PATTERN = rb".*: training diverged at iteration \d+"


def migrate_run_directory(run_directory: StrPath) -> None:
    """Add to the manifest each unrecorded file whose content shows that a rawdet run wrote it.

    A directory counts as a run if its latest checkpoint is rawdet's, or if both its config and a
    log are. The `eval` subdirectory is examined separately, by its config and logs.
    """
    output_directory = open_run_directory(run_directory)
    run_directory = Path(run_directory)
    recorded_paths = {run_directory / name for name in output_directory.list_recorded_names()}
    log_paths: list[Path] = []
    file_paths: list[Path] = []
    marker_paths: list[Path] = []  # the checkpoint and the configs that identify the run
    for directory in (run_directory, run_directory / EVALUATION_DIRECTORY):
        config_path = directory / CONFIG_FILE_NAME
        latest_path = find_latest_checkpoint(directory) if directory == run_directory else None
        if config_path in recorded_paths or latest_path in recorded_paths:
            continue
        rawdet_log_paths = [
            path
            for path in directory.glob(f"{LOG_FILE_NAME}*")
            if _matches_file_start(path, _LOG_PATTERN)
        ]
        has_rawdet_config = _is_rawdet_config(config_path)
        if latest_path and _is_rawdet_checkpoint(latest_path):
            other_paths = (path for path in directory.glob("model_*.pth") if path != latest_path)
            file_paths += filter(_is_rawdet_checkpoint, other_paths)
            file_paths.append(directory / LAST_CHECKPOINT_FILE_NAME)
            file_paths += _find_unedited_portable_files(directory, latest_path)
            marker_paths.append(latest_path)
        elif not (rawdet_log_paths and has_rawdet_config):
            continue
        if has_rawdet_config:
            marker_paths.append(config_path)
        log_paths += rawdet_log_paths
        metrics_path = directory / METRICS_FILE_NAME
        if _matches_file_start(metrics_path, _METRICS_PATTERN):
            log_paths.append(metrics_path)
        elif metrics_path.is_file() and not metrics_path.stat().st_size:
            file_paths.append(metrics_path)  # the run was killed before its first entry
        if _matches_file_start(directory / DIVERGENCE_FILE_NAME, _DIVERGENCE_PATTERN):
            file_paths.append(directory / DIVERGENCE_FILE_NAME)
    if marker_paths:
        for json_path in (run_directory / INFERENCE_DIRECTORY).rglob(COCO_RESULTS_FILE_NAME):
            if json_path not in recorded_paths and _are_predictions_unedited(
                json_path, run_directory
            ):
                file_paths += [json_path.with_name(INSTANCES_FILE_NAME), json_path]
    # The markers are registered last, so that an interrupted migration is repeated.
    for register_path, paths in (
        (output_directory.register_log, log_paths),
        (output_directory.register_file, file_paths + marker_paths),
    ):
        for path in paths:
            if path not in recorded_paths and path.is_file():
                register_path(path.relative_to(run_directory).as_posix())


def _find_unedited_portable_files(run_directory: Path, checkpoint_path: Path) -> list[Path]:
    """Return the files of the run's transformers directory that have their recorded digests."""
    digests = read_file_digests(run_directory)
    paths = [run_directory / PORTABLE_SOURCE_NAME] if digests else []
    if reference := read_checkpoint(str(checkpoint_path))["rawdet"].get(REFERENCE_KEY):
        digests.setdefault(PORTABLE_WEIGHTS_NAME, reference["digest"])
    for name, digest in digests.items():
        if has_digest(run_directory / name, digest):
            paths.append(run_directory / name)
    return paths


def _are_predictions_unedited(json_path: Path, run_directory: Path) -> bool:
    """Return whether the COCO results can be rebuilt exactly from the `.pth` file next to them."""
    with suppress(RawError), wrap_errors(json_path, "", Exception):
        predictions = read_torch_file(str(json_path.with_name(INSTANCES_FILE_NAME)))
        boxes = [box for prediction in predictions for box in prediction["instances"]]
        actual_text = read_text(json_path)
        # If the dataset is unavailable, assume the usual category IDs, which start at 1.
        default_id_map = {box["category_id"]: box["category_id"] + 1 for box in boxes}
        for id_map in list(_iterate_category_id_maps(run_directory)) or [default_id_map]:
            expected_boxes = [
                box | {"category_id": id_map.get(box["category_id"], box["category_id"])}
                for box in boxes
            ]
            if json.dumps(expected_boxes) == actual_text:
                return True
    return False


def _iterate_category_id_maps(run_directory: Path) -> Iterator[dict[int, int]]:
    """Yield {class index: category ID} for each of the run's test datasets that is available."""
    dataset_names: set[str] = set()
    for directory in (run_directory, run_directory / EVALUATION_DIRECTORY):
        with suppress(RawError, KeyError):
            settings = read_yaml_config(str(directory / CONFIG_FILE_NAME))
            dataset_names.update(settings["DATASETS"]["TEST"])
    for name in dataset_names:
        with suppress(RawError):
            read_dataset_labels(name)  # registers a dataset that is specified by path
            DatasetCatalog.get(name)  # populates its metadata
            index_by_id = MetadataCatalog.get(name).get("thing_dataset_id_to_contiguous_id", {})
            yield {index: category_id for category_id, index in index_by_id.items()}


def _matches_file_start(path: Path, pattern: bytes) -> bool:
    if not path.is_file():
        return False
    with wrap_errors(path), path.open("rb") as file:
        return bool(re.match(pattern, file.read(2**16)))


def _is_rawdet_checkpoint(path: Path) -> bool:
    try:
        keys = read_checkpoint(str(path)).keys()
    except RawError:
        return False
    return "rawdet" in keys and ("trainer" in keys or path.name == BEST_CHECKPOINT_NAME)


def _is_rawdet_config(path: Path) -> bool:
    """Return whether `path` is a full rawdet config dump, with no added comment or reformatting."""
    try:
        settings = read_yaml_config(str(path))
        text = read_text(path)
    except RawError:
        return False
    return is_dumped_config(settings) and "FRONTEND:" in text and yaml.safe_dump(settings) == text
