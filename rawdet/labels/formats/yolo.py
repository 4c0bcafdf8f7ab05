"""Read and write YOLO labels: a text file for each image, with one normalized box per line."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import yaml

from rawdet.labels.class_names import normalize_class_name
from rawdet.labels.directory_layouts import find_yolo_directories, is_yolo_class_list
from rawdet.labels.file_index import IMAGE_SUFFIXES, SPLIT_DIRECTORY_NAMES, FileIndex
from rawdet.labels.formats.per_image import read_lines
from rawdet.labels.formats.yolo_classes import read_yolo_class_names
from rawdet.labels.formats.yolo_config import (
    LINKED_SUBSET,
    find_declared_splits,
    read_row_format,
    resolve_split_entries,
    validate_linked_subset,
)
from rawdet.labels.formats.yolo_rows import RowFormat, are_pose_rows, parse_row_box
from rawdet.labels.image_sizes import read_image_size, set_record_size
from rawdet.labels.label_set import LabelSet, Record, make_unsized_record, parse_number
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_text

PathKey = tuple[str, ...]
"""The parts of a path in the dataset directory that an image and its text file have in common."""

_DATASET_SUFFIXES = IMAGE_SUFFIXES | {".txt"}


def read_yolo(
    label_path: Path, directory: Path, class_names: Sequence[str] | None = None
) -> LabelSet:
    """Read one split of a YOLO dataset.

    An image without a text file has no objects. A record whose image is missing stays unsized.

    Args:
        label_path: a directory of text files, a text file that lists the split's images, or
            `data.yaml#SPLIT` for a split that is declared with several entries.
        directory: the dataset directory.
        class_names: the class names in order. By default they are read from `directory`.

    Raises:
        RawError: if the class names are invalid, or no image of the split has a text file.
    """
    labels = LabelSet(label_path)
    find_declared_splits(directory)  # raises the errors that split discovery suppresses
    validate_linked_subset(directory)
    class_name_by_id = (
        dict(enumerate(class_names)) if class_names else read_yolo_class_names(directory)
    )
    row_format = read_row_format(directory)
    class_index_by_id = _set_classes(labels, class_name_by_id)
    text_paths, image_paths = _find_text_and_image_files(directory)
    name_by_key: dict[PathKey, str] = {}
    for entry in resolve_split_entries(label_path):
        parts_by_key = _select_images(entry, directory, text_paths | image_paths)
        name_by_key |= {key: _make_image_name(parts, entry) for key, parts in parts_by_key.items()}
    if name_by_key and not name_by_key.keys() & text_paths.keys():
        raise RawError(f"{label_path}: none of its images has a .txt label file in {directory}")
    labels.errors += _find_misplaced_entries(label_path, name_by_key, text_paths, image_paths)

    long_rows: dict[str, list[str]] = {}
    for key, name in name_by_key.items():
        record = make_unsized_record(name, len(labels.records))
        try:
            rows = _read_rows(text_paths[key]) if key in text_paths else {}
            long_rows |= {location: row[1:] for location, row in rows.items() if len(row) > 6}
            _add_boxes(labels, record, rows, class_index_by_id, row_format)
            if key in image_paths:
                set_record_size(record, read_image_size(image_paths[key]))
        except RawError as error:
            labels.errors.append(str(error))
        else:
            labels.records.append(record)
    is_declared = row_format.keypoint_value_count is not None or row_format.task == "segment"
    if not is_declared and are_pose_rows(list(long_rows.values())):
        raise RawError(
            f"{next(iter(long_rows))}: could be a box with keypoints or a polygon; in data.yaml, "
            "put `kpt_shape: [count, 2 or 3]` for keypoints or `task: segment` for polygons"
        )
    return labels


def _select_images(
    entry: Path, directory: Path, file_paths: dict[PathKey, Path]
) -> dict[PathKey, tuple[str, ...]]:
    """Return the path parts, relative to `directory`, of each image that `entry` selects."""
    if entry.is_dir():
        text_prefix = entry.absolute().relative_to(directory.absolute()).parts
        image_prefix = tuple("images" if part == "labels" else part for part in text_prefix)
        files = sorted(file_paths.items())
        relative_paths = ((key, path.relative_to(directory).parts) for key, path in files)
        return {
            key: parts
            for key, parts in relative_paths
            if parts[: len(text_prefix)] in (text_prefix, image_prefix)
        }
    if entry.suffix.lower() in IMAGE_SUFFIXES:
        parts = entry.relative_to(directory).parts
        return {_make_path_key(parts): parts}
    top_level_names = {path.name for path in find_yolo_directories(directory)}
    list_directory = Path(os.path.relpath(entry.parent, directory))
    parts_by_key = {}
    for line in read_lines(entry):
        parts = _parse_listed_path(line, top_level_names)
        # Ultralytics resolves `./` against the directory of the list file.
        local_parts = (*list_directory.parts, *PureWindowsPath(line).parts)
        if line.startswith("./") and local_parts and _make_path_key(local_parts) in file_paths:
            parts = local_parts
        parts_by_key[_make_path_key(parts)] = parts
    return parts_by_key


def _find_misplaced_entries(
    label_path: Path,
    name_by_key: dict[PathKey, str],
    text_paths: dict[PathKey, Path],
    image_paths: dict[PathKey, Path],
) -> list[str]:
    """Return an error for each listed image that would lose its boxes to a wrong directory."""
    known_directories = {key[:-1] for key in text_paths | image_paths}
    text_path_by_stem = {key[-1]: path for key, path in text_paths.items()}
    return [
        f"{label_path}: lists {name!r}, but {text_path_by_stem[key[-1]]} is in another directory; "
        "correct the line"
        for key, name in name_by_key.items()
        if key[:-1] not in known_directories and key[-1] in text_path_by_stem
    ]


def _set_classes(labels: LabelSet, class_names: dict[int, str]) -> dict[float, int]:
    """Set the classes of `labels`, and return the class index of each YOLO class id."""
    index_by_name: dict[str, int] = {}
    for class_id, name in class_names.items():
        normalized_name = normalize_class_name(name)
        if normalized_name not in index_by_name:
            index_by_name[normalized_name] = len(labels.class_names)
            labels.class_names.append(name)
            labels.category_ids.append(class_id + 1)
    return {
        class_id: index_by_name[normalize_class_name(name)]
        for class_id, name in class_names.items()
    }


def _find_text_and_image_files(directory: Path) -> tuple[dict[PathKey, Path], dict[PathKey, Path]]:
    text_paths = {}
    image_paths = {}
    for subdirectory in find_yolo_directories(directory):
        file_index = FileIndex(subdirectory, lambda suffix: suffix in _DATASET_SUFFIXES)
        for path in map(Path, file_index.paths):
            key = _make_path_key(path.relative_to(directory).parts)
            if path.suffix.lower() != ".txt":
                image_paths[key] = path
            elif path.name != "classes.txt" or not is_yolo_class_list(path):
                text_paths[key] = path
    return text_paths, image_paths


def _make_path_key(parts: Sequence[str]) -> PathKey:
    stem, suffix = os.path.splitext(parts[-1])
    name = stem if suffix.lower() in _DATASET_SUFFIXES else parts[-1]
    parents = (part for part in parts[:-1] if part not in ("images", "labels"))
    return tuple(map(normalize_class_name, (*parents, name)))


def _parse_listed_path(line: str, top_level_names: set[str]) -> tuple[str, ...]:
    """Return the parts of a listed path, relative to the dataset directory."""
    path = PureWindowsPath(line)  # which accepts both kinds of slash
    parts = path.parts or (line,)
    # A listed path may start with `data/`, or be an absolute path on another machine.
    starts = [index for index, part in enumerate(parts[:-1]) if part in top_level_names] or [0]
    return parts[starts[-1 if path.root else 0] :]


def _make_image_name(parts: Sequence[str], label_path: Path) -> str:
    """Join `parts` without the directories that belong only to the YOLO layout."""
    split = label_path.parent.name if label_path.name == "labels" else label_path.stem
    layout_names = {"images", "labels", label_path.name, f"obj_{split}_data"}
    if split.lower() not in SPLIT_DIRECTORY_NAMES:
        layout_names.add(split)
    layout_names -= SPLIT_DIRECTORY_NAMES
    return "/".join([*(part for part in parts[:-1] if part not in layout_names), parts[-1]])


def _read_rows(path: Path) -> dict[str, list[str]]:
    """Return the tokens of each non-empty line of a text file, by its location for messages."""
    lines = enumerate(read_text(path).splitlines(), 1)
    return {f"{path}: line {number}": line.split() for number, line in lines if line.strip()}


def _add_boxes(
    labels: LabelSet,
    record: Record,
    rows: dict[str, list[str]],
    class_index_by_id: dict[float, int],
    row_format: RowFormat,
) -> None:
    """Add the boxes in `rows` to `record`, and any errors to `labels`."""
    for location, tokens in rows.items():
        try:
            box = parse_row_box(tokens[1:], row_format)
            class_index = class_index_by_id.get(parse_number(tokens[0], "the class id"))
            if class_index is None:
                raise ValueError(
                    f"class {tokens[0]} is not among the {len(class_index_by_id)} named classes "
                    "(ids start at 0)"
                )
            labels.add_box(record, location, box, category_id=class_index, iscrowd=0)
        except ValueError as error:
            labels.errors.append(f"{location}: {error}")


def link_yolo_subset(directory: Path) -> str:
    """Create `LINKED_SUBSET` in `directory`, and return the `image_directory` for `to_yolo`.

    Label Studio reads only a flat `images/`, and CVAT only image paths with a subset directory.
    Directory links satisfy both with one copy of each file. If they cannot be created, as on exFAT,
    the result is "images".
    """
    for name in ("images", "labels"):
        link = directory / LINKED_SUBSET / name
        target = Path("..", name)
        try:
            link.parent.mkdir(exist_ok=True)
            if not (link.is_symlink() and link.readlink() == target):
                link.symlink_to(target, target_is_directory=True)
        except OSError:
            with suppress(OSError):
                link.parent.rmdir()  # fails unless it is empty
            return "images"
    return f"{LINKED_SUBSET}/images"


def get_yolo_label_name(image_name: str) -> str:
    """Return the path of an image's text file, relative to the dataset directory."""
    return f"labels/{Path(image_name).stem}.txt"


def to_yolo(labels: LabelSet, image_directory: str = "images") -> Iterator[tuple[str, str]]:
    """Yield the relative path and content of each YOLO file, for images stored in `images/`.

    Args:
        labels: the labels to write.
        image_directory: the path by which data.yaml refers to `images/`.
    """
    for record in labels.records:
        width = record["width"]
        height = record["height"]
        lines = []
        for annotation in record["annotations"]:
            x0, y0, x1, y1 = annotation["bbox"]
            center = ((x0 + x1) / 2 / width, (y0 + y1) / 2 / height)
            size = ((x1 - x0) / width, (y1 - y0) / height)
            values = " ".join(f"{value:.6f}" for value in (*center, *size))
            lines.append(f"{annotation['category_id']} {values}\n")
        yield get_yolo_label_name(record["file_name"]), "".join(lines)
    names = [" ".join(name.split()) for name in labels.class_names]
    yield "classes.txt", "".join(f"{name}\n" for name in names)
    # Ultralytics requires `val`. CVAT treats any other key, such as `nc`, as a split.
    config = {"train": image_directory, "val": image_directory, "names": names}
    yield "data.yaml", yaml.safe_dump(config, allow_unicode=True)
