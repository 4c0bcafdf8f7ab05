"""Atomic output files that overwrite only what rawdet itself wrote.

A file is *owned* if rawdet wrote it with the same owner tag and its content has not changed since.
Each output directory has a manifest with one JSON line `[name, owner tag, digest]` per write. Names
are relative, so the directory can be moved. A line `[owner tag, input fingerprint]` precedes the
first write with a tag that includes settings, so that a conflict can be attributed to either.
"""

from __future__ import annotations

import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from rawdet.utils.errors import RawError, StrPath, wrap_errors
from rawdet.utils.file_io import remove_stale_temporary_files, write_atomically
from rawdet.utils.hashing import compute_file_digest, compute_fingerprint

MANIFEST_FILE_NAME = ".rawdet-written"

_MAX_FIRST_LINE_BYTES = 2**16


@contextmanager
def lock_output_directory(directory: Path, command: str) -> Iterator[None]:
    """Create `directory`, and exclude other processes that lock it for the same `command`.

    Raises:
        RawError: if another process holds the lock.
    """
    with wrap_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(directory / f".rawdet-lock-{command}")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise RawError(
                f"{directory}: another `rawdet {command}` is writing here; wait for it to finish, "
                "or choose another output directory"
            ) from error
    try:
        yield
    finally:
        lock.release()


class OutputDirectory:
    """The files that one command writes under a directory.

    Methods take a `name` relative to the directory. Most also take an `owner_tag` from
    `make_owner_tag`, which defaults to the directory's tag. Those that write raise `RawError`
    instead of overwriting a file that is not owned.

    Args:
        directory: the output directory. It need not exist yet.
        owner_tag: identifies the writer, such as "detect".
        conflict_hint: the remedy that ends the error message about a conflicting file.
        input_fingerprint: the input's part of `owner_tag`, if that also includes settings.
    """

    def __init__(
        self,
        directory: StrPath,
        owner_tag: str,
        conflict_hint: str = "choose another output directory",
        input_fingerprint: str | None = None,
    ) -> None:
        self.directory = Path(directory)
        self.owner_tag = owner_tag
        self.conflict_hint = conflict_hint
        self._lock = threading.Lock()
        self._written_names: set[str] = set()  # by this instance
        # Maps each name to the (owner tag, digest) of every recorded write.
        self._manifest: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._manifest_offset = 0
        self._tags_include_settings = " " in owner_tag
        self._input_by_tag = {owner_tag: input_fingerprint} if input_fingerprint else {}
        self._recorded_input_by_tag: dict[str, str] = {}
        self._read_new_manifest_lines()

    def _read_new_manifest_lines(self) -> None:
        manifest_path = self.directory / MANIFEST_FILE_NAME
        with wrap_errors(self.directory), self._lock:
            if manifest_path.is_symlink():
                raise RawError(
                    f"{manifest_path}: expected a regular file, got a symbolic link; delete it"
                )
            if not manifest_path.exists():
                return
            with manifest_path.open("rb") as manifest_file:
                manifest_file.seek(self._manifest_offset)
                data = manifest_file.read()
            self._manifest_offset += max(data.rfind(b"\n"), 0)  # the last line may be incomplete
            for line in data.splitlines():
                with suppress(ValueError, TypeError):  # a full disk can truncate a line
                    match json.loads(line):
                        case [str(recorded_tag), str(input_fingerprint)]:
                            self._recorded_input_by_tag[recorded_tag] = input_fingerprint
                        case [name, recorded_tag, digest]:
                            if not os.path.isabs(name) and ".." not in Path(name).parts:
                                self._manifest[name].append((recorded_tag, digest))

    def get_latest_owner_tags(self) -> dict[str, str]:
        """Return the tag of the latest recorded write of each name in `list_recorded_names`."""
        return {name: self._manifest[name][-1][0] for name in self.list_recorded_names()}

    def list_recorded_names(self) -> list[str]:
        """Return every name recorded with this directory's tag, or a tag from `make_owner_tag`.

        The files may have been changed or deleted since.
        """
        return [
            name
            for name, records in self._manifest.items()
            if any(
                recorded_tag == self.owner_tag or str(recorded_tag).startswith(f"{self.owner_tag} ")
                for recorded_tag, _ in records
            )
        ]

    def make_owner_tag(self, source: StrPath, *settings: object) -> str:
        """Return an owner tag derived from the real path of `source` and from `settings`.

        A file is overwritten only by a write with the same tag.
        """
        real_path = os.path.realpath(source)
        owner_tag = f"{self.owner_tag} {compute_fingerprint(real_path, *settings)}"
        if settings:
            self._tags_include_settings = True
            self._input_by_tag[owner_tag] = compute_fingerprint(real_path)
        return owner_tag

    def owns_file(self, name: str, owner_tag: str | None = None) -> bool:
        """Return whether `name` is a regular file written with `owner_tag` and unchanged since."""
        path = self.directory / name
        owner_tag = owner_tag or self.owner_tag
        digests = {
            digest
            for recorded_tag, digest in self._manifest.get(name, ())
            if recorded_tag == owner_tag
        }
        if not digests or path.is_symlink() or not path.is_file():
            return False
        return compute_file_digest(path) in digests

    def prepare_outputs(self, names: Iterable[str], owner_tag: str | None = None) -> None:
        """Check for conflicts before any work is done, and create the directory.

        Case is ignored, since DSC_1.jpg and the camera's DSC_1.JPG are the same file on many file
        systems. Stale temporary files next to the names are deleted.

        Args:
            names: the files that will be written, or a mapping from each to its owner tag.
            owner_tag: the tag of all `names`, unless they are a mapping.

        Raises:
            RawError: if one of the files exists and is not owned.
        """
        entries_by_directory: dict[Path, dict[str, str]] = {}
        for name in names:
            path = self.directory / name
            if path.parent not in entries_by_directory:
                with wrap_errors(path.parent):
                    entries = os.listdir(path.parent) if path.parent.exists() else []
                entries_by_directory[path.parent] = {entry.casefold(): entry for entry in entries}
                remove_stale_temporary_files(path.parent)
            if existing_name := entries_by_directory[path.parent].get(path.name.casefold()):
                expected_tag = names[name] if isinstance(names, Mapping) else owner_tag
                for case_variant in {path.name, existing_name}:
                    self._validate_overwrite(
                        Path(name).with_name(case_variant).as_posix(), expected_tag
                    )
        with wrap_errors(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def write_atomically(self, name: str, owner_tag: str | None = None) -> Iterator[Path]:
        """Yield a temporary path that, on success, is recorded with `owner_tag` as `name`."""
        with write_atomically(self.directory / name) as temporary_path:
            yield temporary_path
            # Check just before the rename, since producing the file may have taken hours.
            self._validate_overwrite(name, owner_tag)
            # Record the digest before the rename, so that both the old and the new file are owned
            # if the process is killed.
            self._append_to_manifest(name, owner_tag, compute_file_digest(temporary_path))
        self._written_names.add(name)

    def write_bytes(
        self, name: str, data: bytes | memoryview, owner_tag: str | None = None
    ) -> None:
        """Write `data` with `write_atomically(name, owner_tag)`."""
        with self.write_atomically(name, owner_tag) as temporary_path:
            temporary_path.write_bytes(data)

    def write_text(self, name: str, text: str, owner_tag: str | None = None) -> None:
        """Write `text` as UTF-8, with `write_atomically(name, owner_tag)`."""
        self.write_bytes(name, text.encode(errors="backslashreplace"), owner_tag)

    def write_json(self, name: str, content: Any, owner_tag: str | None = None) -> None:
        """Write `content` as one line of JSON, with `write_atomically(name, owner_tag)`."""
        self.write_text(name, json.dumps(content) + "\n", owner_tag)

    def register_file(self, name: str) -> None:
        """Record an existing file as owned. The caller must have verified that rawdet wrote it."""
        with wrap_errors(self.directory / name):
            self._append_to_manifest(name, None, compute_file_digest(self.directory / name))

    def remove_owned_file(self, name: str, owner_tag: str | None = None) -> None:
        """Delete `name` if `owns_file(name, owner_tag)` is true."""
        if self.owns_file(name, owner_tag):
            with wrap_errors(self.directory / name):
                (self.directory / name).unlink()

    def owns_log(self, name: str) -> bool:
        """Return whether `name` is an owned log.

        Only the first line is hashed: a log grows, and is truncated if the process is killed.
        """
        path = self.directory / name
        if path.is_symlink() or not path.is_file():
            return False
        return (self.owner_tag, _compute_log_digest(path)) in self._manifest.get(name, ())

    def prepare_logs(self, names: Iterable[str]) -> None:
        """Like `prepare_outputs`, for the logs that `append_to_log` writes."""
        self.prepare_outputs(name for name in names if not self.owns_log(name))

    def append_to_log(self, name: str, lines: str) -> None:
        """Append newline-terminated `lines` to the owned log `name`, creating it if needed."""
        path = self.directory / name
        data = lines.encode(errors="backslashreplace")
        is_owned = self.owns_log(name)
        if not is_owned or not path.stat().st_size:  # a new first line changes the log's digest
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(data)
                if not is_owned:
                    self._validate_overwrite(name, None)
                self._append_to_manifest(name, None, _compute_log_digest(temporary_path))
            return
        with wrap_errors(path), path.open("ab+") as log_file:
            log_file.seek(-1, os.SEEK_END)
            if log_file.read(1) != b"\n":  # the last line was truncated
                data = b"\n" + data
            log_file.write(data)

    def register_log(self, name: str) -> None:
        """Like `register_file`, for a log that `append_to_log` writes."""
        with wrap_errors(self.directory / name):
            self._append_to_manifest(name, None, _compute_log_digest(self.directory / name))

    def remove_stale_files(self) -> None:
        """Delete the owned files with `self.owner_tag` that this instance did not write.

        Logs, and files with a tag from `make_owner_tag`, are kept.
        """
        for name in set(self.list_recorded_names()) - self._written_names:
            self.remove_owned_file(name)

    def _validate_overwrite(self, name: str, owner_tag: str | None) -> None:
        """Raise `RawError` if `name` exists and is not owned."""
        if not os.path.lexists(self.directory / name) or self.owns_file(name, owner_tag):
            return
        self._read_new_manifest_lines()  # an overlapping command may have written the file
        if self.owns_file(name, owner_tag):
            return
        owner_tag = owner_tag or self.owner_tag
        recorded_tags = [str(recorded_tag) for recorded_tag, _ in self._manifest.get(name, ())]
        if not recorded_tags:
            reason = f"has no entry in {MANIFEST_FILE_NAME}"
        elif owner_tag in recorded_tags:
            reason = "has changed since rawdet wrote it"
        elif (writer := recorded_tags[-1].partition(" ")[0]) != owner_tag.partition(" ")[0]:
            reason = f"was written by another command ({writer})"
        elif owner_tag in self._input_by_tag and (
            recorded_input := self._recorded_input_by_tag.get(recorded_tags[-1])
        ):
            is_same_input = recorded_input == self._input_by_tag[owner_tag]
            reason = f"was written {'with other settings' if is_same_input else 'from other input'}"
        elif self._tags_include_settings:  # only one hash of both causes is recorded
            reason = "was written from other input or with other settings"
        else:
            reason = "was written from other input"
        raise RawError(
            f"{self.directory / name}: would be overwritten, but {reason}; {self.conflict_hint}"
        )

    def _append_to_manifest(self, name: str, owner_tag: str | None, digest: str) -> None:
        owner_tag = owner_tag or self.owner_tag
        record = (owner_tag, digest)
        with self._lock:
            if record not in self._manifest[name]:
                lines = [[name, *record]]
                if owner_tag in self._input_by_tag and owner_tag not in self._recorded_input_by_tag:
                    self._recorded_input_by_tag[owner_tag] = self._input_by_tag[owner_tag]
                    lines.insert(0, [owner_tag, self._input_by_tag[owner_tag]])
                with (self.directory / MANIFEST_FILE_NAME).open("a") as manifest_file:
                    manifest_file.write("".join(f"\n{json.dumps(line)}" for line in lines))
                self._manifest[name].append(record)


def _compute_log_digest(path: Path) -> str:
    with wrap_errors(path), path.open("rb") as log_file:
        return compute_fingerprint("log", log_file.readline(_MAX_FIRST_LINE_BYTES).rstrip(b"\n"))
