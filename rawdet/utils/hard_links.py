"""Storing identical files once, as hard links.

Unlike a reference by path, a hard link survives the deletion of the other files, and a copy of its
directory is complete. An index in the cache lists the known paths for each digest. It is only a
hint: every candidate is verified by its content, and losing the index costs only disk space.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import filelock

from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_json, write_atomically, write_json
from rawdet.utils.hashing import compute_file_digest, compute_fingerprint

_WRITE_PERMISSIONS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def has_digest(path: Path, digest: str) -> bool:
    """Return whether `path` is a readable file whose `compute_file_digest` is `digest`."""
    with suppress(RawError):
        return os.path.isfile(path) and compute_file_digest(path) == digest
    return False


def list_indexed_paths(index_directory: Path, digest: str) -> list[Path]:
    """Return the existing paths that `deduplicate_file` recorded. Their content is not verified."""
    with suppress(RawError, TypeError):
        paths = map(Path, read_json(_get_index_path(index_directory, digest)))
        return list(filter(os.path.isfile, paths))
    return []


def deduplicate_file(path: Path, digest: str, index_directory: Path) -> None:
    """Make `path` read-only, and replace it with a hard link to an identical file, if one is known.

    `path` remains a separate copy if the index is not writable, or if no link can be made.

    Args:
        path: a file that the caller wrote.
        digest: its `compute_file_digest`.
        index_directory: holds the index, to which `path` is added.
    """
    path = path.absolute()
    index_path = _get_index_path(index_directory, digest)
    with suppress(OSError):  # writing in place would change every link
        path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_WRITE_PERMISSIONS)
    with suppress(OSError, RawError), filelock.FileLock(index_path.with_suffix(".lock")):
        other_paths = [
            other for other in list_indexed_paths(index_directory, digest) if other != path
        ]
        _link_to_first_match(path, digest, other_paths)
        write_json(index_path, list(map(str, [*other_paths, path])))


def _link_to_first_match(path: Path, digest: str, candidates: Iterable[Path]) -> None:
    status = path.stat()
    for candidate in candidates:
        with suppress(OSError, RawError):
            # A link shares its permissions, so the mode must match too.
            other = candidate.lstat()
            is_compatible = (other.st_dev, other.st_mode) == (status.st_dev, status.st_mode)
            if is_compatible and has_digest(candidate, digest):
                with write_atomically(path) as temporary_path:
                    temporary_path.hardlink_to(candidate)
                return


def _get_index_path(index_directory: Path, digest: str) -> Path:
    # Hashed again, because `digest` may come from a file and need not be a valid file name.
    return index_directory / f"{compute_fingerprint(digest)}.json"
