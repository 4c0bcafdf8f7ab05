"""Resolve a dataset directory, a label file or a dataset name to its splits."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from rawdet.labels.dataset_source import (
    DatasetSource,
    find_dataset_sources,
    find_directory_splits,
    get_datasets_root,
    get_pascalraw_sources,
    get_pascalraw_splits,
    make_public_source,
)
from rawdet.labels.directory_layouts import (
    ALL_IMAGES_SPLIT,
    find_yolo_class_files,
    validate_unique_splits,
)
from rawdet.labels.formats.yolo_config import YAML_SUFFIXES, find_yolo_yaml_files, get_label_file
from rawdet.labels.label_set import raise_if_errors
from rawdet.labels.split_names import (
    HELD_OUT_SPLITS,
    TRAINING_SPLITS,
    select_split_name,
    select_validation_split_name,
)
from rawdet.utils.errors import RawError

_MAX_LABEL_DEPTH = 4  # the number of path components from a dataset directory to its labels


def find_evaluation_split(name: str) -> DatasetSource:
    """Return the only split of a dataset, or else its held-out split.

    Args:
        name: a label file, a dataset directory, or a dataset name as in DATASETS.TEST.

    Raises:
        RawError: if `name` is not a dataset, or has several splits and none is held out.
    """
    splits = resolve_splits(name)
    split = next(iter(splits)) if len(splits) == 1 else select_split_name(splits, HELD_OUT_SPLITS)
    if split is None:
        raise _make_missing_split_error(name, "val or test", splits)
    splits[split].validate_download()
    return splits[split]


def find_training_splits(name: str) -> tuple[DatasetSource, DatasetSource | None]:
    """Return the training split of a dataset and its validation split.

    Args:
        name: a label file, a dataset directory, or a dataset name as in DATASETS.TRAIN.

    Returns:
        The two splits. The second is None if `name` has no held-out split, or is a single split
        that is not a public dataset's training split.

    Raises:
        RawError: if `name` is not a dataset, or has no training split.
    """
    splits = resolve_splits(name)
    for source in splits.values():
        source.validate_download()
    if len(splits) == 1 and (name in splits or not select_split_name(splits, HELD_OUT_SPLITS)):
        (source,) = splits.values()
        return source, source.validation_split if source.public_dataset else None
    training_name = select_split_name(splits, TRAINING_SPLITS)
    if not training_name:
        raise _make_missing_split_error(name, "train", splits)
    validation_name = select_validation_split_name(splits, training_name)
    return splits[training_name], splits[validation_name] if validation_name else None


def select_daylight_frames(paths: Sequence[Path]) -> list[Path]:
    """Replace each public dataset's directory in `paths` with its well-lit training frames.

    Raises:
        RawError: if the download lacks these frames or their labels.
    """
    selected_paths = []
    for path in paths:
        splits = find_directory_splits(path) if path.is_dir() else {}
        source = splits.get(select_split_name(splits, TRAINING_SPLITS) or ALL_IMAGES_SPLIT)
        has_labels = any(get_label_file(split.label_path).exists() for split in splits.values())
        if not source or not source.public_dataset or not has_labels:
            selected_paths.append(path)
            continue
        source.validate_download()
        labels = source.public_dataset.read_daylight_split(source.label_path)
        is_incomplete = any(record.get("unresolved") for record in labels.records)
        raise_if_errors(labels.errors + (labels.missing_file_errors if is_incomplete else []))
        if not labels.records:
            raise RawError(f"{labels.source_path}: has no daylight frames")
        selected_paths += [Path(record["file_name"]) for record in labels.records]
    return selected_paths


def _make_missing_split_error(
    name: str, expected_split: str, splits: dict[str, DatasetSource]
) -> RawError:
    example = next(iter(splits.values())).label_path
    return RawError(
        f"{name}: has no {expected_split} split; pass a split's path, such as {example}"
    )


def resolve_splits(name: str) -> dict[str, DatasetSource]:
    """Return a directory's splits by lowercase split name, or one split with the key `name`."""
    path = Path(name)
    root = get_datasets_root()
    if not get_label_file(path).exists():
        if source := (get_pascalraw_sources(root) | find_dataset_sources(root)).get(name):
            return {name: source}
        path = root / name
        if not path.is_dir():
            raise RawError(
                f"{name}: no such directory or label file, and no dataset named "
                f"<directory>_<split> in {root}"
            )
    path = Path(os.path.abspath(path))
    is_class_file = path.is_file() and path in find_yolo_class_files(path.parent)
    if path.suffix.lower() in YAML_SUFFIXES and path.is_file() and not is_class_file:
        config_paths = find_yolo_yaml_files(path.parent)
        raise RawError(
            f"{name}: {config_paths[0].name} declares this dataset's splits; pass it, or replace it"
            if config_paths
            else f"{name}: has no `names`, expected a YOLO dataset config"
        )
    dataset_directory = path.parent if is_class_file else path
    if splits := find_existing_splits(dataset_directory):
        if not any(source.public_dataset for source in splits.values()):
            validate_unique_splits(dataset_directory)
        # A declared split comes first, and the name of its directory is an alias of it.
        name_by_path = {source.label_path: split for split, source in reversed(splits.items())}
        all_splits = {
            split.lower(): source
            for split, source in splits.items()
            if name_by_path[source.label_path] == split
        }
        explicit_splits = {
            split: source
            for split, source in all_splits.items()
            if split != ALL_IMAGES_SPLIT or source.label_path.is_file()
        }
        return explicit_splits or all_splits
    for depth, directory in enumerate(path.parents[:_MAX_LABEL_DEPTH]):
        sources = list(find_existing_splits(directory).values())
        is_beside_raw_directory = path.suffix.lower() == ".json" and os.path.lexists(
            directory / "raw"
        )
        if is_beside_raw_directory:  # even in a MultiRAW camera's directory
            sources = [source for source in sources if not source.public_dataset]
        # An exact match has priority, because two splits may be symlinks to one file.
        matches = [source for source in sources if source.label_path == path]
        matches += [source for source in sources if _is_same_path(source.label_path, path)]
        children = [source for source in sources if source.label_path.parent == path]
        if not matches and sources and (dataset := sources[0].public_dataset):
            return {name: make_public_source(dataset, path)}
        if matches or len(children) == 1:
            return {name: (matches or children)[0]}
        raw_directory = sources[0].raw_directory if sources else directory / "raw"
        is_label_directory = path.is_dir() and "labels" in path.relative_to(directory).parts
        is_label_file = path.is_file() and (not depth or path.suffix.lower() in (".json", ".txt"))
        if (is_label_file or is_label_directory) and os.path.lexists(raw_directory):
            return {name: DatasetSource(path, raw_directory, dataset_directory=directory)}
    raise RawError(
        f"{name}: a dataset is a directory with raw/ and label files such as val.json, or a "
        "labeling tool's export; `rawdet simulate` creates one from photos"
    )


def _is_same_path(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def find_existing_splits(directory: Path) -> dict[str, DatasetSource]:
    """Return the splits whose labels exist, in any layout, or all splits of a public dataset."""
    splits = find_directory_splits(directory)
    if any(source.public_dataset for source in splits.values()):
        return splits
    splits |= {
        source.label_path.stem: source
        for source in get_pascalraw_splits(directory).values()
        if source.label_path.exists()
    }
    return {
        split: source
        for split, source in splits.items()
        if get_label_file(source.label_path).exists()
    }
