"""Resolve an image name in a label file, often a JPEG's path on another machine, to a file."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rawdet.raw.io.reader import CAMERA_SUFFIXES, MOSAIC_SUFFIXES
from rawdet.utils.errors import RawError

PathParts = tuple[str, ...]

IMAGE_SUFFIXES = frozenset(".jpg .jpeg .jpe .jfif .png .tif .tiff .bmp .gif .webp".split())
_KNOWN_SUFFIXES = IMAGE_SUFFIXES.union(
    ".heic .heif .hif .avif .jxl .jp2 .ppm .pgm .pnm .exr .psd .npz .xml .json .txt".split(),
    MOSAIC_SUFFIXES,
    CAMERA_SUFFIXES,
)
# These names describe the type of a directory's files, so they do not identify an image.
_GENERIC_DIRECTORY_NAMES = frozenset(
    ".. images image imgs img jpegimages jpegs jpgs pngs raws rgb srgb pictures photos frames "
    "export exports render renders rendered original originals data dataset datasets default "
    "annotations labels desktop documents downloads dcim "
    "jpg jpeg png tif tiff bmp webp heic heif pgm npy xml json "
    "raw bayer dng nef nrw cr2 cr3 arw raf orf rw2 pef".split()
)
SPLIT_DIRECTORY_NAMES = frozenset(
    "train training trainval val valid validation test testing".split()
)
_HOME_PREFIX_PATTERN = re.compile(r"^([a-z]:(?=/))?(/(users|home)/[^/]+(?=/)|~(?=/))?")
MAX_DIRECTORIES_IN_NAME = 2
"""The maximum number of directories above a dataset's `raw/` that an image's name may include."""

_MAX_CANDIDATES = 100  # no more are compared, so that a lookup takes constant time


def _split_path(name: str) -> PathParts:
    """Return the case-folded parts of a POSIX or Windows path, without its drive and home."""
    normalized_name = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    parts = _HOME_PREFIX_PATTERN.sub("", normalized_name).split("/")
    return tuple(part for part in parts if part not in ("", "."))


def list_flattened_stems(directory_names: Sequence[str], file_name: str) -> list[str]:
    """Return the possible stems for the output image of a file whose stem is not unique.

    Args:
        directory_names: the file's parent directories, outermost first.
        file_name: the file's name or path.

    Returns:
        The stems, longest first: "a_b_x_dng" and "b_x_dng" for ["a", "b"] and "x.dng".
    """
    stem, suffix = os.path.splitext(os.path.basename(file_name))
    return [
        "_".join([*directory_names[start:], stem, suffix[1:]])
        for start in range(len(directory_names) or 1)
    ]


def get_identifying_directories(name: str) -> PathParts:
    """Return the directories of the path `name`, without generic ones such as `images`."""
    return tuple(part for part in _split_path(name)[:-1] if part not in _GENERIC_DIRECTORY_NAMES)


def have_matching_directories(first_name: str, second_name: str) -> bool:
    """Return whether the identifying directories of one path are a suffix of the other's.

    Args:
        first_name: a file's path, as `get_identifying_directories` takes it.
        second_name: the path to compare it with.
    """
    pairs = zip(
        get_identifying_directories(first_name)[::-1],
        get_identifying_directories(second_name)[::-1],
        strict=False,
    )
    return all(first == second for first, second in pairs)


class FileIndex:
    """An index of the files under a directory, by stem and parent directories.

    The tree is walked once. Symlinks are followed, and hidden files are skipped.

    Args:
        root: the directory to index.
        suffix_filter: returns whether to index a file, given its lowercase suffix.
        match_folders: if true, a name never matches a file whose directories conflict with it.

    Attributes:
        paths: the paths of all indexed files.
    """

    def __init__(
        self, root: Path, suffix_filter: Callable[[str], bool], match_folders: bool = True
    ) -> None:
        self.paths: list[str] = []
        self._match_folders = match_folders
        # A file's key is its identifying directories and its stem. A tail is a suffix of a tuple.
        self._paths_by_key_tail: dict[PathParts, list[str]] = defaultdict(list)
        self._paths_by_key: dict[PathParts, list[str]] = defaultdict(list)
        self._paths_by_output_stem: dict[str, list[str]] = defaultdict(list)
        self._tables_by_sanitizer: dict[Callable[[str], str], list[dict[str, set[str]]]] = {}
        self._directory_tails: set[PathParts] = set()
        self._suffixes = set(_KNOWN_SUFFIXES)
        visited_paths = set()
        for directory, subdirectories, file_names in os.walk(root, followlinks=True):
            real_path = os.path.realpath(directory)
            if real_path in visited_paths:
                subdirectories.clear()
                continue
            visited_paths.add(real_path)
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
            relative_path = Path(directory).relative_to(root)
            parents = get_identifying_directories(os.path.join(relative_path, "file"))
            self._directory_tails.update(parents[start:] for start in range(len(parents)))
            absolute_tails = {
                Path(path).absolute().parts[-MAX_DIRECTORIES_IN_NAME:]
                for path in (directory, real_path)
            }
            output_prefixes = (relative_path.parts, *absolute_tails)
            for name in sorted(file_names):
                if not name.startswith(".") and suffix_filter(os.path.splitext(name)[1].lower()):
                    self._add_file(os.path.join(directory, name), parents, output_prefixes)
        self._has_split_directories = any(
            (name,) in self._directory_tails for name in SPLIT_DIRECTORY_NAMES
        )

    def _add_file(
        self, path: str, parents: PathParts, output_prefixes: Sequence[PathParts]
    ) -> None:
        """Index `path` by its identifying `parents` and stem, and by its output images' stems."""
        self.paths.append(path)
        stem, suffix = os.path.splitext(_split_path(path)[-1])
        self._suffixes.add(suffix)
        key = (*parents, stem)
        self._paths_by_key[key].append(path)
        for start in range(len(key)):
            self._paths_by_key_tail[key[start:]].append(path)
        # `render` and `detect` use these names for the images of files that share a stem.
        flattened_stems = [
            name for prefix in output_prefixes for name in list_flattened_stems(prefix, path)
        ]
        for output_stem in {_split_path(name)[-1] for name in flattened_stems}:
            self._paths_by_output_stem[output_stem].append(path)

    def find(self, name: str) -> str | None:
        """Return the file with the stem of `name` and the most directories in common, or None.

        The file may have any extension.

        Raises:
            RawError: if `name` is ambiguous.
        """
        stems = self._get_candidate_stems(name)
        for candidates in self._iterate_candidate_groups(name, stems):
            if candidates:
                return _select_best_match(name, candidates)
        for stem in stems:
            if candidates := self._paths_by_output_stem.get(stem):
                return _select_best_match(name, candidates)
            base_stem, _, number = stem.rpartition("_")
            if number.isdecimal() and (candidates := self._paths_by_output_stem.get(base_stem)):
                raise RawError(
                    f"{name!r} is one of several images that `render` numbered, for files such as "
                    f"{candidates[0]}; give the path of its RAW file in the labels"
                )
        return None

    def find_by_sanitized_name(self, name: str, sanitizer: Callable[[str], str]) -> str | None:
        """Return the file for an image that a labeling tool has renamed, or None.

        Args:
            name: the image's name in the labels.
            sanitizer: the tool's replacement of special characters, applied to both stems.

        Raises:
            RawError: if several files match.
        """
        if sanitizer not in self._tables_by_sanitizer:
            self._tables_by_sanitizer[sanitizer] = self._build_sanitized_tables(sanitizer)
        for table in self._tables_by_sanitizer[sanitizer]:
            if candidates := table.get(sanitizer(self._get_candidate_stems(name)[-1])):
                if len(candidates) > 1:
                    first, second = sorted(itertools.islice(candidates, _MAX_CANDIDATES))[:2]
                    raise RawError(
                        f"{name!r}, as the labeling tool renamed it, could be {first} or "
                        f"{second}; remove the one that was not labeled"
                    )
                return next(iter(candidates))
        return None

    def find_by_stem(self, name: str) -> str | None:
        """Return any file with the stem of `name`, in any directory, or None."""
        groups = (self._paths_by_key_tail.get((stem,)) for stem in self._get_candidate_stems(name))
        return next((paths[0] for paths in groups if paths), None)

    def _build_sanitized_tables(self, sanitizer: Callable[[str], str]) -> list[dict[str, set[str]]]:
        """Return the paths by sanitized file stem, and the paths by sanitized output stem."""
        paths_by_stem = {
            tail[0]: paths for tail, paths in self._paths_by_key_tail.items() if len(tail) == 1
        }
        tables = []
        for unsanitized_table in (paths_by_stem, self._paths_by_output_stem):
            table: dict[str, set[str]] = defaultdict(set)
            for stem, paths in unsanitized_table.items():
                table[sanitizer(stem)].update(paths)
            tables.append(table)
        return tables

    def _get_candidate_stems(self, name: str) -> PathParts:
        """Return the base name, and its stem if the suffix is known: `shot.2` is not `shot`."""
        last_part = _split_path(name)[-1:]
        stem, suffix = os.path.splitext("".join(last_part))
        return (*last_part, stem) if last_part and suffix in self._suffixes else last_part

    def _iterate_candidate_groups(self, name: str, stems: PathParts) -> Iterator[list[str] | None]:
        """Yield the groups of files that match `name`, the most directories in common first."""
        parents = get_identifying_directories(name)
        if not self._has_split_directories:
            parents = tuple(part for part in parents if part not in SPLIT_DIRECTORY_NAMES)
        for start in range(len(parents) + 1):
            # Leading directories of `name` may be dropped only if the file has no others there.
            table = self._paths_by_key if start and self._match_folders else self._paths_by_key_tail
            for stem in stems:
                yield table.get((*parents[start:], stem))
            if self._match_folders and parents[start:] in self._directory_tails:
                return  # the directory of `name` exists and does not contain the file


def _select_best_match(name: str, candidates: list[str]) -> str:
    """Select by common directories, generic ones included, then by exact name. Raise on a tie."""
    if len(candidates) == 1:
        return candidates[0]
    reversed_parents = _split_path(name)[-2::-1]
    exact_ending = os.sep + name.replace("\\", "/").rpartition("/")[2]

    def compute_similarity(path: str) -> tuple[int, bool]:
        common_parents = os.path.commonprefix([reversed_parents, _split_path(path)[-2::-1]])
        return len(common_parents), path.endswith(exact_ending)

    first, second = sorted(candidates[:_MAX_CANDIDATES], key=compute_similarity, reverse=True)[:2]
    is_unique = compute_similarity(first) > compute_similarity(second)
    if is_unique and len(candidates) <= _MAX_CANDIDATES:
        return first
    raise RawError(f"{name!r} could be {first} or {second}; remove one, or give the full path")
