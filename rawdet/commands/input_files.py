"""Finding a command's input files, and choosing a unique output name for each."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from rawdet.commands.directory_search import DirectorySearch
from rawdet.labels.file_index import MAX_DIRECTORIES_IN_NAME, list_flattened_stems
from rawdet.raw.io.frame_path import format_image_stem, split_frame_path
from rawdet.raw.io.reader import CAMERA_SUFFIXES
from rawdet.raw.io.sequence import FrameList, list_frames
from rawdet.raw.sensor.config import SensorLike, load_sensor
from rawdet.utils.errors import RawError

_SINGLE_FRAME_SUFFIXES = CAMERA_SUFFIXES | {".png"}


def find_files(paths: Sequence[Path], sensor: SensorLike | None = None) -> list[Path]:
    """Return the input files without duplicates, and log those that a directory's search skips.

    Args:
        paths: Files, and directories to search recursively for RAW files.
        sensor: The sensor config for mosaic files.
    """
    has_mosaic_sensor = sensor is not None and not load_sensor(sensor).override_camera
    search = DirectorySearch(has_explicit_sensor=has_mosaic_sensor)
    file_by_path: dict[str, Path] = {}
    for path in paths:
        for file in _compact_paths(search.list_raw_files(path)) if path.is_dir() else [path]:
            file_by_path.setdefault(os.path.abspath(file), file)
    files = list(file_by_path.values())
    search.log_skipped_files(files)
    return files


def _compact_paths(paths: list[Path]) -> list[Path]:
    """Make the `paths` of a directory share its components, which saves about 1 kB for each."""
    for index in range(1, len(paths)):
        if os.path.dirname(paths[index]) == os.path.dirname(paths[index - 1]):
            paths[index] = paths[index - 1].with_name(paths[index].name)
    return paths


def find_frames(
    paths: Sequence[Path], sensor: SensorLike | None = None
) -> tuple[list[Path], list[str]]:
    """Call `find_files(paths, sensor)`, and expand multi-frame files into their frames.

    Returns:
        The frame paths (`FILE#N` for a frame of a multi-frame file), and an error message for
        each file whose last frame is partial.

    Raises:
        RawError: There is a partial frame, and no complete one.
    """
    frames = {}
    error_messages = []
    for frame_paths, error_message in _iterate_frame_lists(find_files(paths, sensor), sensor):
        for path in frame_paths:
            frames[os.path.abspath(path)] = path
        if error_message:
            error_messages.append(error_message)
    if error_messages and not frames:
        raise RawError(error_messages[0])
    return list(frames.values()), error_messages


def _iterate_frame_lists(files: Sequence[Path], sensor: SensorLike | None) -> Iterator[FrameList]:
    """Yield `list_frames` of each file, opening only one of the single-frame files of each type."""

    @cache
    def has_file_configs(directory: str) -> bool:
        return any(Path(directory).glob("*.sensor.*", case_sensitive=False))

    # Files with one sensor config, format and size have the same number of frames.
    single_frame_types = set()
    for file in files:
        directory = os.path.dirname(file)
        suffix = file.suffix.lower()
        if suffix in _SINGLE_FRAME_SUFFIXES:
            yield FrameList([file])
            continue
        file_type = None
        with suppress(OSError, ValueError):  # reading the frame reports the error
            if not has_file_configs(directory):
                file_type = (directory, suffix, os.path.getsize(file))
        if file_type in single_frame_types:
            yield FrameList([file])
            continue
        listing = list_frames(file, sensor)
        if file_type and listing == FrameList([file]):
            single_frame_types.add(file_type)
        yield listing


def make_output_stems(frame_paths: Sequence[Path]) -> dict[Path, str]:
    """Return a unique stem for each frame. Colliding stems gain their directory and extension."""
    return _make_frame_stems(frame_paths, _make_short_stems)


def make_label_stems(frame_paths: Sequence[Path]) -> dict[Path, str]:
    """Return a unique stem for each frame, from which a label reader can find the RAW file again.

    Unlike `make_output_stems`, a stem includes every directory that distinguishes its file.
    """
    return _make_frame_stems(frame_paths, _make_traceable_stems)


def _make_frame_stems(
    frame_paths: Sequence[Path], make_file_stems: Callable[[list[Path]], dict[Path, str]]
) -> dict[Path, str]:
    """Name the files with `make_file_stems`, then append each frame's index."""
    split_paths = {path: split_frame_path(path) for path in frame_paths}
    file_stems = make_file_stems(list(dict.fromkeys(file for file, _ in split_paths.values())))
    stems = {
        path: format_image_stem(file_stems[file], frame_index)
        for path, (file, frame_index) in split_paths.items()
    }
    path_by_stem: dict[str, Path] = {}
    for path, stem in stems.items():
        first_path = path_by_stem.setdefault(stem.casefold(), path)
        if first_path != path:
            raise RawError(
                f"{path}: its image would have the same name as that of {first_path}; rename one"
            )
    return stems


def _make_short_stems(files: Sequence[Path]) -> dict[Path, str]:
    stem_counts = Counter(file.stem.casefold() for file in files)
    used_stems = {stem for stem, count in stem_counts.items() if count == 1}
    stems = {}
    for file in files:
        stem = file.stem
        if stem_counts[stem.casefold()] > 1:
            base_stem = list_flattened_stems([file.absolute().parent.name], file.name)[0]
            stem = base_stem
            while stem.casefold() in used_stems:
                stem_counts[base_stem] += 1
                stem = f"{base_stem}_{stem_counts[base_stem] + 1}"
            used_stems.add(stem.casefold())
        stems[file] = stem
    return stems


def _make_traceable_stems(files: Sequence[Path]) -> dict[Path, str]:
    stem_counts = Counter(file.stem.casefold() for file in files)
    directories = {file: Path(os.path.abspath(file)).parent for file in files}
    common_root = os.path.commonpath(list(directories.values()))
    flattened_stems = {}
    for file, directory in directories.items():
        has_collision = stem_counts[file.stem.casefold()] > 1
        distinguishing_parts = directory.relative_to(common_root).parts if has_collision else ()
        # Another directory of the dataset, labeled in another batch, may use the same file names.
        dataset_parts = _get_parts_below_raw_directory(directory)
        if has_collision or dataset_parts:
            parts = max(distinguishing_parts, dataset_parts, key=len)
            flattened_stems[file] = list_flattened_stems(parts, file.name)
    stem_counts.update(stem.casefold() for stems in flattened_stems.values() for stem in stems)
    for file, (stem, *_) in flattened_stems.items():
        if stem_counts[stem.casefold()] > 1:
            raise RawError(
                f"{file}: its image name, {stem}.jpg, also matches another file; rename it"
            )
    return {
        file: flattened_stems[file][0] if file in flattened_stems else file.stem for file in files
    }


def _get_parts_below_raw_directory(directory: Path) -> tuple[str, ...]:
    """Return the last few path components below the innermost `raw/`, if there is one."""
    if "raw" not in directory.parts:
        return ()
    start = len(directory.parts) - directory.parts[::-1].index("raw")
    return directory.parts[start:][-MAX_DIRECTORIES_IN_NAME:]
