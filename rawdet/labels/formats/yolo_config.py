"""Read a YOLO dataset's data.yaml or obj.data, and resolve the splits that it declares."""

from __future__ import annotations

import filecmp
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from rawdet.labels.file_index import IMAGE_SUFFIXES
from rawdet.labels.formats.yolo_rows import RowFormat
from rawdet.labels.split_names import is_standard_split, normalize_split_name
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.file_io import read_text, read_yaml

YAML_SUFFIXES = (".yaml", ".yml")

LINKED_SUBSET = "all-frames"
"""The subdirectory of pre-labels whose `images` and `labels` are links to the top-level ones."""

_DEFAULT_YAML_FILES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
# Matched on bytes, so that a malformed config is reported instead of ignored.
_CLASS_KEY_PATTERN = re.compile(
    rb"""(?im)(^|\xef\xbb\xbf|\xff\xfe|[{,\r])\s*["']?(names|nc)["']?\s*:"""
)
_SPLIT_PATH_PATTERN = re.compile(r"(?is)(.+\.ya?ml|obj\.data)#(train|val|test)")
_SPLIT_KEYS = ("train", "val", "test")
_NULL_VALUES = ("", "~", "null", "Null", "NULL")


def find_yolo_yaml_files(directory: Path) -> list[Path]:
    """Return the Ultralytics configs in `directory`, in order of precedence.

    A YAML file of any name is one if it has `names` or `nc`, unless a file with a default name,
    such as data.yaml, declares a validation split.
    """
    default_paths = [path for name in _DEFAULT_YAML_FILES if (path := directory / name).is_file()]
    other_paths = [
        path
        for path in sorted(directory.glob("[!.]*.y*ml", case_sensitive=False))
        if path.suffix.lower() in YAML_SUFFIXES and path not in default_paths and _has_classes(path)
    ]
    if other_paths and any(map(_has_validation_entry, default_paths)):
        return default_paths
    return other_paths + default_paths


def _has_classes(path: Path) -> bool:
    with suppress(OSError):
        # Removing null bytes converts the ASCII characters of UTF-16 text.
        return bool(_CLASS_KEY_PATTERN.search(path.read_bytes().replace(b"\0", b"")))
    return False


def _has_validation_entry(config_path: Path) -> bool:
    with suppress(RawError):  # reported when a split is read
        entries_by_split = _read_split_entries(config_path)
        return entries_by_split.get("val") not in (None, entries_by_split.get("train"))
    return False


def read_yolo_config(path: Path) -> dict[str, Any]:
    """Return the values of a data.yaml or a Darknet obj.data by lowercase key.

    Scalars stay strings, so the class names `no` and `010` are not False and 8.
    """
    if path.suffix == ".data":
        pairs = (line.partition("=") for line in read_text(path).splitlines())
        return _make_unique_settings(
            path,
            (
                (key.strip(), value.strip())
                for key, _, value in pairs
                if not key.lstrip().startswith(("#", ";"))
            ),
        )
    content = read_yaml(path, as_strings=True)
    items = content.items() if isinstance(content, dict) else ()
    return _make_unique_settings(path, items)


def _make_unique_settings(path: Path, items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Return `items` by lowercase key. Raise if two spellings of a key have different values."""
    values: dict[str, Any] = {}
    first_items: dict[str, tuple[Any, Any]] = {}
    for key, value in items:
        if value in _NULL_VALUES:
            values.setdefault(str(key).lower(), value)
            continue
        first_key, first_value = first_items.setdefault(
            normalize_split_name(str(key)), (key, value)
        )
        if value != first_value:
            raise RawError(
                f"{path}: `{first_key}` and `{key}` are the same key, with different values; "
                "remove one of the two"
            )
        values[str(key).lower()] = value
    return values


def read_row_format(directory: Path) -> RowFormat:
    """Return the `kpt_shape` and `task` that the data.yaml in `directory` declares, if any."""
    for path in find_yolo_yaml_files(directory):
        config = read_yolo_config(path)
        match config.get("kpt_shape"):
            case None:
                task = config.get("task")
                return RowFormat(task=task if isinstance(task, str) else "")
            case [str(count), "2" | "3" as dimension] if count.isdecimal() and len(count) < 10:
                return RowFormat(int(count) * int(dimension))
            case _:
                raise RawError(f"{path}: `kpt_shape` must be [keypoint count, 2 or 3]")
    return RowFormat()


def get_label_file(label_path: Path) -> Path:
    """Return `data.yaml` for `data.yaml#train`, `DIR` for `DIR/#train`, or else `label_path`."""
    if label_path.name in ("#train", "#test"):
        return label_path.parent
    match = _SPLIT_PATH_PATTERN.fullmatch(label_path.name)
    return label_path.with_name(match[1]) if match else label_path


def find_declared_splits(directory: Path) -> dict[str, Path]:
    """Return the label path of each split that the config file in `directory` declares.

    The path is the split's label directory or list file. A split that has several entries, or an
    invalid one, has the path `CONFIG#SPLIT`, which `resolve_split_entries` expands or rejects.

    Raises:
        RawError: if the config file is unreadable, or two of equal precedence disagree.
    """
    config_paths = find_yolo_yaml_files(directory)
    _validate_consistent_splits(
        [path for path in config_paths if path.name not in _DEFAULT_YAML_FILES]
    )
    for config_path in filter(Path.is_file, (*config_paths, directory / "obj.data")):
        splits = {}
        entries_by_split = _read_split_entries(config_path)
        for split, entries in entries_by_split.items():
            paths = [_resolve_entry(directory, entry) for entry in entries]
            # Roboflow declares all three splits, whether or not it exports them.
            is_optional = split == "test" or [
                PureWindowsPath(entry).parts[-2:] for entry in entries
            ] == [("valid", "images")]
            # Ultralytics requires `val`, so a dataset without a held-out split repeats `train`.
            repeats_training = split != "train" and entries == entries_by_split.get("train")
            # The pre-labels' `val: images` selects every file, so a list file is more specific.
            has_list_file = (
                split != "train"
                and paths == [directory / "labels"]
                and (directory / f"{split}.txt").is_file()
            )
            if repeats_training or has_list_file or (is_optional and not any(paths)):
                continue
            if len(paths) == 1 and paths[0] and paths[0].suffix.lower() not in IMAGE_SUFFIXES:
                splits[split] = paths[0]
            else:
                splits[split] = config_path.with_name(f"{config_path.name}#{split}")
        if entries_by_split:
            # `train: images` alone selects every file, so it does not override any split.
            return {} if splits == {"train": directory / "labels"} else splits
    return {}


def _validate_consistent_splits(config_paths: list[Path]) -> None:
    declarations = [
        (path, entries) for path in config_paths if (entries := _read_split_entries(path))
    ]
    for path, entries in declarations[1:]:
        if entries != declarations[0][1]:
            raise RawError(
                f"{path}: declares other splits than {declarations[0][0].name}; rename the one to "
                "use to data.yaml"
            )


def validate_linked_subset(directory: Path) -> None:
    """Raise `RawError` if a copy has dereferenced `LINKED_SUBSET`, and its labels have diverged."""
    copy_directory = directory / LINKED_SUBSET / "labels"
    config_path = directory / "data.yaml"
    if copy_directory.is_symlink() or not (
        is_linked_subset(copy_directory.parent) and config_path.is_file()
    ):
        return
    if _read_split_entries(config_path).get("train") != [f"{LINKED_SUBSET}/images"]:
        return
    for copy_path in sorted(copy_directory.glob("[!.]*.txt")):
        path = directory / "labels" / copy_path.name
        with wrap_errors(path):
            if path.is_file() and not filecmp.cmp(path, copy_path, shallow=False):
                raise RawError(
                    f"{copy_path}: differs from {path}; keep the correct labels in "
                    f"{path.parent}, and delete {copy_directory.parent}"
                )


def is_linked_subset(path: Path) -> bool:
    """Return whether `path`, which need not exist, is an alias of its parent's YOLO files."""
    return path.name == LINKED_SUBSET and path.with_name("labels").is_dir()


def resolve_split_entries(label_path: Path) -> list[Path]:
    """Return the label directories, list files and images that `label_path` consists of.

    Raises:
        RawError: if a declared entry does not exist.
    """
    config_path = get_label_file(label_path)
    if config_path == label_path:
        return [label_path]
    split = label_path.name.rpartition("#")[2]
    paths = []
    for entry in _read_split_entries(config_path).get(split, ()):
        if not (path := _resolve_entry(config_path.parent, entry)):
            raise RawError(
                f"{config_path}: `{split}` names {entry!r}, which is neither a list file nor an "
                f"image directory with labels in {config_path.parent}; correct or remove `{split}`"
            )
        paths.append(path)
    return paths


def _read_split_entries(config_path: Path) -> dict[str, list[str]]:
    """Return the non-empty entries of the keys `train`, `val` and `test`."""
    entries_by_split = {}
    for key, value in read_yolo_config(config_path).items():
        entries = value if isinstance(value, list) else [value]
        split = normalize_split_name(key)
        if split in _SPLIT_KEYS and entries and value not in _NULL_VALUES:
            if not all(isinstance(entry, str) for entry in entries):
                raise RawError(f"{config_path}: `{key}` must be a path or a list of paths")
            entries_by_split[split] = entries
    return entries_by_split


def _resolve_entry(directory: Path, entry: str) -> Path | None:
    """Return the label directory, list file or image for a declared path, or None.

    The path may be absolute on another machine, so its longest existing suffix is used.
    """
    path = PureWindowsPath(entry.strip())  # which accepts both kinds of slash
    parts = [part for part in path.parts if part not in (path.anchor, "..")]
    if parts and is_linked_subset(directory / parts[0]):
        del parts[0]
    is_file = path.suffix.lower() in IMAGE_SUFFIXES | {".txt"}
    if "images" in parts and not is_file:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    for start in range(len(parts)):
        candidate = directory.joinpath(*parts[start:])
        # `valid/images` must not resolve to the top-level `labels`, which contains every split.
        if candidate == directory / "labels" and start and _has_split_parent(parts):
            break
        if candidate.is_file() if is_file else candidate.is_dir():
            has_labels_directory = not is_file and (candidate / "labels").is_dir()
            return candidate / "labels" if has_labels_directory else candidate
    # The files may have moved to another layout, in which the split has the same name.
    name = path.parent.name if path.name == "images" else path.stem
    if not is_standard_split(name):
        return None
    candidates = (directory / "labels" / name, directory / name / "labels")
    return next(filter(Path.is_dir, candidates), None)


def _has_split_parent(parts: list[str]) -> bool:
    return normalize_split_name(parts[-2]) in _SPLIT_KEYS
