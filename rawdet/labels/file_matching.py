"""Match each labeled image to its RAW file, and report the images that have none."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from rawdet.labels.file_index import (
    FileIndex,
    get_identifying_directories,
    have_matching_directories,
)
from rawdet.labels.formats.roboflow import AUGMENTATION_HINT
from rawdet.labels.label_set import LabelSet
from rawdet.labels.renamed_files import OriginalName, is_roboflow_name, recover_original_names
from rawdet.labels.settings import LABEL_SETTINGS_FILE
from rawdet.raw.io.frame_path import make_frame_path, parse_frame_name
from rawdet.raw.io.reader import CAMERA_SUFFIXES
from rawdet.utils.errors import RawError

_NON_RAW_SUFFIXES = frozenset(
    ".jpg .jpeg .heic .heif .webp .bmp .gif .thm .xmp .pp3 .dop .json .xml .txt .csv .md .yaml "
    ".yml .db .ini .zip .wav .mov .mp4".split()
)
_CVAT_DIRECTORY_PATTERN = re.compile(r"default|obj_\w+_data|jpegimages|train|val\w*|test", re.I)
_VIDEO_FRAME_PATTERN = re.compile(r"(?:(.*)[/\\])?frame_([0-9]{6,18})(?:\.\w+)?", re.DOTALL)
_IGNORE_DIRECTORIES_HINT = f"put `match_folders: false` in {LABEL_SETTINGS_FILE} beside the labels"


def _is_possible_raw_suffix(suffix: str) -> bool:
    return suffix not in _NON_RAW_SUFFIXES


def match_record_files(
    labels: LabelSet,
    directory: Path,
    match_folders: bool = True,
    suffix_filter: Callable[[str], bool] = _is_possible_raw_suffix,
    file_type: str = "RAW",
) -> None:
    """Replace each record's `file_name` with the path of its file, or mark it `unresolved`.

    Args:
        labels: modified in place. Errors are appended to its `errors` and `missing_file_errors`.
        directory: the directory to search recursively.
        match_folders: whether the directories in a `file_name` must agree with the file's.
        suffix_filter: returns whether a file is a candidate, given its lowercase suffix.
        file_type: the word for these files in error messages.
    """
    file_index = FileIndex(directory, suffix_filter, match_folders)
    if not file_index.paths:  # BMP files are mosaics here, but previews next to other RAW files
        file_index = FileIndex(directory, ".bmp".__eq__, match_folders)
    label_names = [record["file_name"] for record in labels.records]
    originals = recover_original_names(label_names, file_index)
    record_index_by_path: dict[str, int] = {}
    missing_names = []
    for index, (record, name) in enumerate(zip(labels.records, label_names, strict=True)):
        uploaded_name = record.pop("uploaded_as", None)
        if uploaded_name and originals[index].sanitizer:
            originals[index] = OriginalName(uploaded_name)
        path = None
        try:
            path = _find_file_or_frame(file_index, originals[index])
            if not path:
                missing_names.append(originals[index].name)
        except RawError as error:
            labels.errors.append(f"{labels.source_path}: {error}")
        if path in record_index_by_path:
            other_name = label_names[record_index_by_path[path]]
            hint = f"add the missing {file_type} file, or remove one image from the labels"
            if is_roboflow_name(os.path.basename(name)):
                hint = AUGMENTATION_HINT
            labels.errors.append(
                f"{labels.source_path}: {other_name!r} and {name!r} both resolve to {path}; {hint}"
            )
        if path:
            record_index_by_path[path] = index
        else:
            record["unresolved"] = True
        record["file_name"] = path or os.path.join(directory, name)
    names = [original.name for original in originals]
    labels.image_names_by_path = (
        {path: names[index] for path, index in record_index_by_path.items()}
        if match_folders
        else {}
    )
    if missing_names and not file_index.paths:
        labels.missing_file_errors.append(format_no_files_error(directory, file_type))
    else:
        labels.missing_file_errors += _format_missing_file_errors(
            labels.source_path, directory, file_index, names, missing_names, file_type
        )


def _find_file_or_frame(file_index: FileIndex, original: OriginalName) -> str | None:
    """Return the path of the matching file, or else a frame path (`FILE#N`), or else None."""
    name, sanitizer = original
    find_file = (
        partial(file_index.find_by_sanitized_name, sanitizer=sanitizer)
        if sanitizer
        else file_index.find
    )
    if path := find_file(name):
        return path
    parsed_name = parse_frame_name(name)
    if video_match := _VIDEO_FRAME_PATTERN.fullmatch(name):
        path = _find_sequence_file(file_index, video_match[1])
        frame_index = int(video_match[2])
    elif parsed_name:
        file_name, frame_index = parsed_name
        path = find_file(file_name)
    else:
        return None
    if not path or Path(path).suffix.lower() in CAMERA_SUFFIXES:  # a camera file has one frame
        return None
    return str(make_frame_path(path, frame_index))


def _find_sequence_file(file_index: FileIndex, directory_name: str | None) -> str | None:
    """Return the file of a video frame that CVAT named `frame_000012`, or None.

    It is the file with the name of the frame's directory, or else the only file, unless that
    directory names another video.
    """
    if directory_name and (path := file_index.find(directory_name)):
        return path
    directories = get_identifying_directories(f"{directory_name or ''}/frame")
    if directories and not _CVAT_DIRECTORY_PATTERN.fullmatch(directories[-1]):
        return None
    if len(file_index.paths) == 1 and not _VIDEO_FRAME_PATTERN.fullmatch(file_index.paths[0]):
        return file_index.paths[0]
    return None


def format_no_files_error(directory: Path, file_type: str) -> str:
    """Return an error message that says why a search found no files.

    Args:
        directory: the directory that was searched.
        file_type: the word for the files in the message, such as "RAW".
    """
    if directory.is_symlink() and not directory.exists():
        cause = f"is a link to {directory.readlink()}, which does not exist"
    elif not directory.is_dir():
        cause = "is not a directory" if directory.exists() else "no such directory"
    elif not os.access(directory, os.R_OK | os.X_OK):
        return f"{directory}: permission denied; make the directory readable"
    else:
        cause = f"contains no {file_type} files"
    return f"{directory}: {cause}; put the {file_type} files there, or make it a link to them"


def _format_missing_file_errors(
    label_path: Path,
    directory: Path,
    file_index: FileIndex,
    all_names: list[str],
    missing_names: list[str],
    file_type: str,
) -> Iterable[str]:
    """Yield an error for each missing file, or one for a directory whose files are all missing."""
    image_counts = Counter(map(get_identifying_directories, all_names))
    missing_by_parents = defaultdict(list)
    for name in missing_names:
        missing_by_parents[get_identifying_directories(name)].append(name)
    for parents, group in missing_by_parents.items():
        are_all_missing = len(group) == image_counts[parents] > 1
        others = f" or the other {len(group) - 1} of its directory" if are_all_missing else ""
        for name in group[:1] if are_all_missing else group:
            if same_stem_path := file_index.find_by_stem(name):
                hint = (
                    f"{same_stem_path} is in another directory; add the correct file, "
                    f"or to use this one, {_IGNORE_DIRECTORIES_HINT}"
                )
            elif _VIDEO_FRAME_PATTERN.fullmatch(name):
                hint = "if it is a video frame, keep only that video's file in the directory"
            elif are_all_missing:
                example = os.path.relpath(file_index.paths[0], directory)
                hint = f"add them, or correct their names (an existing file is {example!r})"
            else:
                hint = "add the file or remove it from the labels"
            yield f"{label_path}: no {file_type} file for {name!r}{others} in {directory}; {hint}"


def find_shared_file_errors(label_sets: Iterable[LabelSet]) -> list[str]:
    """Return an error for each file that two splits match to images in different directories."""
    first_use_by_path: dict[str, tuple[Path, str]] = {}
    errors = []
    for labels in label_sets:
        for path, name in labels.image_names_by_path.items():
            other_source, other_name = first_use_by_path.setdefault(
                path, (labels.source_path, name)
            )
            if not have_matching_directories(name, other_name):
                errors.append(
                    f"{labels.source_path}: {name!r} and {other_name!r} of {other_source.name} "
                    f"both resolve to {path}; put the files in directories that match the labels, "
                    f"or if both are the same image, {_IGNORE_DIRECTORIES_HINT}"
                )
    return errors
