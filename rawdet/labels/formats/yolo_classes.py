"""Read the class names of a YOLO dataset, whose text files contain only class ids."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rawdet.labels.class_names import normalize_class_name, validate_distinct_class_names
from rawdet.labels.directory_layouts import find_yolo_class_files
from rawdet.labels.formats.yolo_config import YAML_SUFFIXES, read_yolo_config
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_json, read_text


def read_yolo_class_names(directory: Path) -> dict[int, str]:
    """Return the name of each class id, from all class lists of the dataset in `directory`.

    Raises:
        RawError: if there is no class list, one is invalid, or two disagree.
    """
    names: dict[int, str] = {}
    class_lists = _read_class_lists(directory)
    for path, listed_names in class_lists.items():
        for class_id, listed_name in listed_names.items():
            name = listed_name.strip()
            if not name:
                raise RawError(f"{path}: class {class_id} has no name; remove the gap, or name it")
            first_name = names.setdefault(class_id, name)
            if normalize_class_name(first_name) != normalize_class_name(name):
                raise RawError(
                    f"{path}: class {class_id} is {name!r}, but {first_name!r} in "
                    f"{next(iter(class_lists)).name}; correct or remove one of the two"
                )
        validate_distinct_class_names(listed_names.values(), path)
    return dict(sorted(names.items()))


def _read_class_lists(directory: Path) -> dict[Path, dict[int, str]]:
    """Return the name of each class id, by the file that declares it."""
    class_lists = {}
    paths = find_yolo_class_files(directory)
    for path in paths:
        if path.suffix.lower() not in YAML_SUFFIXES:
            class_lists[path] = dict(enumerate(read_text(path).rstrip().splitlines()))
        # A config may declare only splits, if another file names the classes.
        elif "names" in (config := read_yolo_config(path)) or len(paths) == 1:
            class_lists[path] = _parse_names(path, config)
    if not class_lists:
        raise RawError(
            f"{directory}: has no data.yaml, classes.txt or obj.names to name the classes"
        )
    # Label Studio's classes.txt omits the ids. They are its line indices only by default.
    notes_path = directory / "notes.json"
    noted_names = _read_label_studio_notes(notes_path) if notes_path.is_file() else {}
    if list(noted_names) != list(range(len(noted_names))):
        listed_names = class_lists.get(directory / "classes.txt", {})
        if sorted(listed_names.values()) == sorted(noted_names.values()):
            del class_lists[directory / "classes.txt"]
        class_lists[notes_path] = noted_names
    return class_lists


def _read_label_studio_notes(path: Path) -> dict[int, str]:
    """Return the name of each class id in notes.json, in the file's order."""
    content = read_json(path)
    categories = content.get("categories", []) if isinstance(content, dict) else []
    try:
        names = {int(category["id"]): str(category["name"]) for category in categories}
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise RawError(f"{path}: each of `categories` must have an `id` and a `name`") from error
    if len(names) < len(categories):
        raise RawError(f"{path}: two `categories` have the same `id`; expected unique ids")
    return names


def _parse_names(path: Path, settings: dict[str, Any]) -> dict[int, str]:
    """Return the name of each class id, given the content of the data.yaml at `path`."""
    names = settings.get("names")
    if isinstance(names, list):
        names = {str(class_id): name for class_id, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        class_id.isdecimal() and len(class_id) < 10 and isinstance(name, str)
        for class_id, name in names.items()
    ):
        raise RawError(f"{path}: must list the classes, as in `names: [person, car]`")
    if len(set(map(int, names))) < len(names):
        raise RawError(f"{path}: `names` has one class id in two spellings, such as 1 and 01")
    if settings.get("nc", "") not in ("", str(len(names))):
        raise RawError(
            f"{path}: has {len(names)} `names`, but `nc` is {settings['nc']!r:.40}; correct one"
        )
    return {int(class_id): name for class_id, name in names.items()}
