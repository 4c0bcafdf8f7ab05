"""Read a split of a format that has one label file for each image and names its classes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rawdet.labels.class_names import (
    differ_only_in_case,
    normalize_class_name,
    validate_distinct_class_names,
)
from rawdet.labels.file_index import FileIndex, have_matching_directories
from rawdet.labels.file_matching import format_no_files_error
from rawdet.labels.label_set import LabelSet, Record, make_record, make_unsized_record
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.file_io import read_text


class LabeledObject(NamedTuple):
    """One object, whose `box` is x0, y0, x1, y1 in the label frame."""

    class_name: str
    box: list[float]
    is_ignored: bool


class ImageLabels(NamedTuple):
    """The unvalidated content of one label file.

    Attributes:
        width: the labeled image's width in pixels.
        height: its height.
        entries: one entry for each object, in the format's own representation.
        parse_entry: returns an entry's object, or the name of the flag that marks it as absent.
            It raises `ValueError` for an invalid entry.
    """

    width: object
    height: object
    entries: Sequence[Any]
    parse_entry: Callable[[Any], LabeledObject | str]


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of a text file, stripped of whitespace."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_per_image_labels(
    read_file: Callable[[Path], ImageLabels],
    file_type: str,
    directory: Path,
    split_path: Path | None,
    class_names: Sequence[str] | None = None,
    match_folders: bool = True,
    empty_image_ids: Sequence[str] = (),
    skips_invalid_objects: bool = False,
) -> LabelSet:
    """Read a split's label files. Errors in single files are collected in the result's `errors`.

    Args:
        read_file: reads one label file.
        file_type: the files' extension in uppercase, such as "XML".
        directory: the directory of label files, which is searched recursively.
        split_path: a text file with one image id per line, a subdirectory of `directory`, or None
            to read every label file.
        class_names: the class names in order. The default is the names that occur, sorted.
        match_folders: whether the directories in an id must agree with its label file's.
        empty_image_ids: the split's images that have no objects if they have no label file.
        skips_invalid_objects: as in `LabelSet`.

    Raises:
        RawError: if `directory` contains no label files.
    """
    labels = LabelSet(split_path or directory, skips_invalid_objects=skips_invalid_objects)
    file_index = FileIndex(directory, f".{file_type.lower()}".__eq__, match_folders)
    if not file_index.paths:
        raise RawError(format_no_files_error(directory, file_type))
    unlabeled_ids = dict.fromkeys(
        image_id
        for image_id in empty_image_ids
        if not (directory / f"{image_id}.{file_type.lower()}").exists()
        and not file_index.find(image_id)
    )
    if split_path and not split_path.is_dir():
        listed_ids = dict.fromkeys(read_lines(split_path))
        lines = [line for line in listed_ids if line not in unlabeled_ids]
        unlabeled_ids = dict.fromkeys(line for line in unlabeled_ids if line in listed_ids)
        listed_id_by_path = _read_split_list(labels, lines, file_index, directory, file_type)
    else:
        paths = (path for path in file_index.paths if Path(path).is_relative_to(labels.source_path))
        listed_id_by_path = dict.fromkeys(sorted(paths), "")

    validate_distinct_class_names(class_names or (), f"the class list of {directory}")
    class_name_by_key = {normalize_class_name(name): name for name in class_names or ()}
    for path, listed_id in listed_id_by_path.items():
        # The image name in a label file is often wrong, so the file's own name is used instead.
        name = Path(path).relative_to(directory).with_suffix("").as_posix()
        try:
            content = read_file(Path(path))
            with wrap_errors(path, "", ValueError):
                record = make_record(name, name, content.width, content.height)
        except RawError as error:
            labels.errors.append(str(error))
            continue
        _add_objects(labels, record, path, content, class_name_by_key, bool(class_names))
        listed_directory = listed_id.replace("\\", "/").rpartition("/")[0]
        if listed_directory and "/" not in name:  # only the list has the directory
            record["file_name"] = f"{listed_directory}/{name}"
        labels.records.append(record)
    labels.records += [make_unsized_record(image_id, image_id) for image_id in unlabeled_ids]
    class_keys = list(class_name_by_key) if class_names else sorted(class_name_by_key)
    labels.class_names = [class_name_by_key[key] for key in class_keys]
    labels.category_ids = list(range(1, len(class_keys) + 1))
    class_index_by_key = {key: index for index, key in enumerate(class_keys)}
    for record in labels.records:
        for annotation in record["annotations"]:
            annotation["category_id"] = class_index_by_key[annotation["category_id"]]
    return labels


def _add_objects(
    labels: LabelSet,
    record: Record,
    path: str,
    content: ImageLabels,
    class_name_by_key: dict[str, str],
    has_fixed_classes: bool,
) -> None:
    """Add annotations whose `category_id`s are keys of `class_name_by_key`, adding new classes."""
    for object_number, entry in enumerate(content.entries, 1):
        location = f"{path}: object {object_number}"
        try:
            parsed = content.parse_entry(entry)
            if isinstance(parsed, str):
                labels.warnings.append(f"{location}: is marked `{parsed}` and is skipped")
                continue
            class_name = parsed.class_name.strip()
            class_key = normalize_class_name(class_name)
            if not class_key:
                raise ValueError("has no name")
            if has_fixed_classes and class_key not in class_name_by_key:
                expected_names = ", ".join(class_name_by_key.values())
                labels.reject_object(
                    location, f"class {class_name!r} is not one of {expected_names}"
                )
                continue
            first_name = class_name_by_key.setdefault(class_key, class_name)
            if not has_fixed_classes and differ_only_in_case(first_name, class_name):
                raise ValueError(
                    f"the classes {first_name!r} and {class_name!r} differ only in letter case; "
                    "rename one, or to merge them, list each class once in classes.txt"
                )
            iscrowd = int(parsed.is_ignored)
            labels.add_box(record, location, parsed.box, category_id=class_key, iscrowd=iscrowd)
        except ValueError as error:
            labels.errors.append(f"{location}: {error}")


def _read_split_list(
    labels: LabelSet, lines: list[str], file_index: FileIndex, directory: Path, file_type: str
) -> dict[str, str]:
    """Return the path of each label file that a split list's `lines` name, with its line."""
    split_path = labels.source_path
    line_by_path: dict[str, str] = {}
    for line in lines:
        try:
            path = file_index.find(line)
        except RawError as error:
            labels.errors.append(f"{split_path}: {error}")
            continue
        if not path:
            cause = _describe_missing_file(line, file_index, directory, file_type)
            labels.errors.append(f"{split_path}: lists {line!r}, {cause}")
            continue
        first_line = line_by_path.setdefault(path, line)
        if not have_matching_directories(first_line, line):
            labels.errors.append(
                f"{split_path}: {first_line!r} and {line!r} both resolve to {path}"
            )
    return line_by_path


def _describe_missing_file(
    line: str, file_index: FileIndex, directory: Path, file_type: str
) -> str:
    """Return the end of an error message that says why `line` matches no label file."""
    if path := file_index.find_by_stem(line):
        return f"but {path} is in another directory; correct the line, or add its {file_type} file"
    first_word = re.split(r"[\s,;]", line)[0].strip("\"'")
    if file_index.find_by_stem(first_word):
        return "which has extra text after the id; expected one id per line"
    return f"which has no {file_type} file in {directory}; add the file or remove the line"
