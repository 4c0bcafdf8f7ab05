"""Find each split's labels in a dataset directory, in rawdet's or a labeling tool's layout."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rawdet.labels.formats.labelme import is_labelme_directory
from rawdet.labels.formats.yolo_config import (
    find_declared_splits,
    find_yolo_yaml_files,
    is_linked_subset,
)
from rawdet.labels.split_names import (
    HELD_OUT_SPLITS,
    is_standard_split,
    normalize_split_name,
    strip_split_number,
)
from rawdet.utils.errors import RawError, wrap_errors

ALL_IMAGES_SPLIT = "all"
"""The name of the split that contains every label file of a directory."""

_YOLO_CLASS_LISTS = ("obj.names", "classes.txt")
_ROBOFLOW_COCO_FILE = "_annotations.coco.json"
_VOC_LIST_DIRECTORIES = ("ImageSets/Main", "ImageSets", "splits")
_YOLO_ROW_PATTERN = re.compile(rb"\s*\d+(\s+[-+.\deE]+){4,}\s*")
_NON_SPLIT_FILE_PATTERN = re.compile(
    r"(?i)(classes|labelmap|licen[cs]e|notes)\.txt|(.*\.)?sensor\.json|readme.*"
)


def find_label_paths(directory: Path) -> dict[str, Path]:
    """Return the label path of each split. An invalid file is reported when its split is read."""
    paths = [
        path
        for path in sorted(directory.glob("[!.]*"))
        if not _NON_SPLIT_FILE_PATTERN.fullmatch(path.name)
    ]
    splits = _find_yolo_splits(directory)
    coco_splits = dict(_find_coco_splits(directory))
    annotation_directory = find_annotation_directory(directory)
    if _has_per_image_labels(annotation_directory):
        splits |= _find_per_image_splits(directory, annotation_directory)
    elif annotation_directory in paths and not any(annotation_directory.glob("*.json")):
        splits[ALL_IMAGES_SPLIT] = annotation_directory
    if splits or not coco_splits:  # a dataset with only COCO labels has no split lists
        lists = {path.stem: path for path in paths if path.suffix.lower() == ".txt"}
        listed_names = set(map(normalize_split_name, lists))
        splits = {
            name: path
            for name, path in splits.items()
            if normalize_split_name(name) not in listed_names or name in lists
        } | lists
    return _apply_declared_splits(directory, splits) | coco_splits


def _apply_declared_splits(directory: Path, splits: dict[str, Path]) -> dict[str, Path]:
    """Return the splits that data.yaml declares, then those of `splits` that agree with them."""
    declared_splits: dict[str, Path] = {}
    if is_yolo_dataset(directory):
        with suppress(RawError):
            declared_splits = find_declared_splits(directory)
    return declared_splits | {
        name: path
        for name, path in splits.items()
        if declared_splits.get(normalize_split_name(name), path) == path
        and not (
            path == declared_splits.get("train") and strip_split_number(name) in HELD_OUT_SPLITS
        )
    }


def _find_per_image_splits(directory: Path, annotation_directory: Path) -> dict[str, Path]:
    """Return the splits of VOC or LabelMe labels: by list files, or else by subdirectory."""
    list_groups = [_find_voc_lists(directory, name) for name in _VOC_LIST_DIRECTORIES]
    subdirectories = {path.name: path for path in sorted(annotation_directory.glob("[!.]*/"))}
    groups = (*list_groups, subdirectories)
    # A name such as `val_list` selects no split by itself, but rules out training on every file.
    matches = (
        group
        for predicate in (is_standard_split, _has_held_out_word)
        for group in groups
        if any(map(predicate, group))
    )
    splits = next(matches, {})
    return {ALL_IMAGES_SPLIT: annotation_directory} | splits


def _has_held_out_word(name: str) -> bool:
    return any(strip_split_number(word) in HELD_OUT_SPLITS for word in re.split(r"[\W_]+", name))


def _find_voc_lists(directory: Path, list_directory_name: str) -> dict[str, Path]:
    paths = sorted(directory.glob(f"{list_directory_name}/[!.]*.txt", case_sensitive=False))
    # `CLASS_SPLIT.txt` lists the image-level labels of one class, and is not a split.
    class_list_suffixes = tuple(f"_{path.name}" for path in paths)
    return {path.stem: path for path in paths if not path.name.endswith(class_list_suffixes)}


def _find_coco_splits(directory: Path) -> list[tuple[str, Path]]:
    """Return the split name and the path of each COCO JSON file."""
    splits = list(_find_conventional_coco_splits(directory))
    annotation_directory = find_annotation_directory(directory)
    if splits or is_yolo_dataset(directory) or _has_per_image_labels(annotation_directory):
        return splits
    for path in sorted(annotation_directory.glob("[!.]*.json")):
        words = list(filter(is_standard_split, re.split(r"[\W_]+", path.stem)))
        splits.append((words[0] if len(words) == 1 else path.stem, path))
    return splits


def _find_conventional_coco_splits(directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the splits whose files have the names that CVAT, Roboflow or rawdet use."""
    for path in sorted(directory.glob("annotations/instances_*.json")):
        yield path.stem.removeprefix("instances_"), path
    for path in sorted(directory.glob(f"*/{_ROBOFLOW_COCO_FILE}")):
        yield path.parent.name, path
    for path in sorted(directory.glob("[!.]*")):
        is_label_studio_notes = path.name == "notes.json" and is_yolo_dataset(directory)
        if path.suffix.lower() == ".json" and not (
            is_label_studio_notes or _NON_SPLIT_FILE_PATTERN.fullmatch(path.name)
        ):
            yield path.stem, path


def validate_unique_splits(directory: Path) -> None:
    """Raise `RawError` if a split occurs twice, as when two exports share `directory`."""
    path_by_split: dict[str, Path] = {}
    yolo_splits = _apply_declared_splits(directory, _find_yolo_splits(directory))
    for split, path in (*yolo_splits.items(), *_find_coco_splits(directory)):
        first_path = path_by_split.setdefault(re.sub("^valid.*", "val", split.lower()), path)
        if first_path != path:
            raise RawError(
                f"{directory}: {first_path} and {path} are the same split; "
                "remove one, or pass the path of the one to use"
            )


def find_dataset_directory(label_path: Path) -> Path:
    """Return the directory for which `find_label_paths` returns `label_path`, else its parent."""
    for name in _VOC_LIST_DIRECTORIES:
        if label_path.absolute().parent.match(name, case_sensitive=False):
            directory = label_path.absolute().parents[len(Path(name).parts)]
            if (
                label_path.suffix.lower() == ".txt"
                and find_annotation_directory(directory).is_dir()
            ):
                return directory
    parent_name = label_path.absolute().parent.name
    name = label_path.name
    is_nested = name in (_ROBOFLOW_COCO_FILE, "labels") or parent_name in ("annotations", "labels")
    is_parent_dataset = os.path.lexists(label_path.parent / "raw") or (
        name == "labels" and find_yolo_class_files(label_path.parent)
    )
    if is_nested and not is_parent_dataset:
        grandparent = label_path.absolute().parent.parent
        splits = (*find_label_paths(grandparent).values(), *_find_yolo_splits(grandparent).values())
        if label_path.absolute() in splits:
            return grandparent
    return label_path.parent


def find_annotation_directory(directory: Path) -> Path:
    """Return the directory for the VOC or LabelMe files of a dataset. The path may not exist.

    It is `annotations` in any letter case, or else another directory that has such files.
    """
    matches = (path for path in directory.glob("*") if path.name.lower() == "annotations")
    if path := next(matches, None):
        return path
    alternatives = (directory / name for name in ("anno", "labels", "images"))
    has_yolo_labels = any(directory.glob("labels/**/*.txt")) or any(directory.glob("obj_*_data/"))
    default = directory / "annotations"
    return (
        default if has_yolo_labels else next(filter(_has_per_image_labels, alternatives), default)
    )


def has_xml_files(directory: Path) -> bool:
    """Return whether `directory` contains an XML file at any depth."""
    return any(directory.rglob("*.[xX][mM][lL]"))


def _has_per_image_labels(directory: Path) -> bool:
    return has_xml_files(directory) or is_labelme_directory(directory)


def is_yolo_class_list(path: Path) -> bool:
    """Return whether a classes.txt lists names, and not the boxes of an image named `classes`."""
    with wrap_errors(path):
        lines = path.read_bytes().strip().splitlines()
    return not all(map(_YOLO_ROW_PATTERN.fullmatch, lines))


def find_yolo_class_files(directory: Path) -> list[Path]:
    """Return the files of the dataset in `directory` that list YOLO class names."""
    paths = find_yolo_yaml_files(directory)
    paths += [path for name in _YOLO_CLASS_LISTS if (path := directory / name).is_file()]
    nested_path = directory / "labels/classes.txt"
    if nested_path.is_file() and is_yolo_class_list(nested_path):
        paths.append(nested_path)
    return paths


def find_yolo_directories(directory: Path) -> list[Path]:
    """Return the subdirectories that contain YOLO text files or their images, at any depth."""
    candidates = [path.parent for path in directory.glob("[!.]*/labels/")]
    has_config = bool(candidates and find_yolo_yaml_files(directory))
    directories = {
        path
        for path in candidates
        if (has_config or _is_split_directory(path)) and not is_linked_subset(path)
    }
    if (directory / "labels").is_dir():
        directories |= {directory / "labels", directory / "images"}
    return sorted({*directories, *directory.glob("obj_*_data/")})


def is_yolo_dataset(directory: Path) -> bool:
    """Return whether `directory` has one of the YOLO layouts."""
    return bool(find_yolo_directories(directory))


def _is_split_directory(directory: Path) -> bool:
    return directory.name.lower().startswith(("train", "val", "test"))


def _find_yolo_splits(directory: Path) -> dict[str, Path]:
    """Return the directory of YOLO text files of each split."""
    splits = {
        path.name.removeprefix("obj_").removesuffix("_data"): path
        for path in sorted(directory.glob("obj_*_data/"))
    }
    splits |= {
        path.name: path / "labels"
        for path in filter(_is_split_directory, find_yolo_directories(directory))
    }
    label_subdirectories = sorted(directory.glob("labels/[!.]*/"))
    if any(map(_is_split_directory, label_subdirectories)):
        splits |= {path.name: path for path in label_subdirectories}
    elif (directory / "labels").is_dir():
        splits[ALL_IMAGES_SPLIT] = directory / "labels"
    return splits
