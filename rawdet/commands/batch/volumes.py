"""Distinguishing the memory cards that were mounted at one path, one after the other.

A *volume* is one set of files that an input directory has held. The directory still holds that
volume if one of a sample of its files is there with the same content. Neither a device number nor a
timestamp would do: the former is the same for every card in a reader, and a copy alters the latter.
"""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path

from rawdet.commands.batch.content_sample import ContentSample, read_content_sample
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.utils.errors import RawError
from rawdet.utils.journal import Journal
from rawdet.utils.output_directory import lock_output_directory

_VOLUME_TABLE = "volumes"
_MIRROR_TABLE = "mirror directories"
_RECORD_FINGERPRINT = "1"
_MAX_SAMPLED_FILES = 128


def add_volume_to_key(key: str, volume: int) -> str:
    """Return the journal key of the path `key` on `volume`. Volume 1 leaves it unchanged."""
    return key if volume == 1 else f"{key}\0{volume}"


def split_volume_key(key: str) -> tuple[str, int]:
    """Invert `add_volume_to_key`."""
    path, _, volume = key.partition("\0")
    return path, int(volume or 1)


def reject_second_volume(frame_paths: Sequence[Path], output_directory: Path) -> None:
    """Raise `RawError` if pre-labels of `frame_paths` would replace those of another volume."""
    file_names = defaultdict(list)
    resolve_directory = cache(os.path.realpath)
    for file in dict.fromkeys(split_frame_path(path)[0] for path in frame_paths):
        file_names[resolve_directory(file.parent)].append(file.name)
    has_images = any(output_directory.glob("images/*"))
    with (
        lock_output_directory(output_directory, "detect"),
        Journal(output_directory, "prelabel volumes") as journal,
    ):
        if not has_images:
            for key in list(journal.get_records(_VOLUME_TABLE)):
                journal.append(_VOLUME_TABLE, key, None)
        volumes = VolumeRegistry(journal, file_names)
    for directory, volume in volumes.volume_by_directory.items():
        if volume > 1:
            raise RawError(
                f"{directory}: has none of the files that the pre-labels in {output_directory} "
                "were made from; choose another output directory"
            )


class VolumeRegistry:
    """Identifies the volume in each input directory, and records it for later commands.

    Args:
        journal: A journal that all models and settings of an output directory share.
        file_names_by_directory: The input files, by the real path of their directory.

    Attributes:
        volume_by_directory: The number, from 1, of the volume that each input directory holds.
        replaced_directories: The directories whose volume is new, and is not their first.
    """

    def __init__(
        self, journal: Journal, file_names_by_directory: Mapping[str, Sequence[str]]
    ) -> None:
        self._journal = journal
        self._read_sample = lru_cache(8 * _MAX_SAMPLED_FILES)(read_content_sample)
        self.replaced_directories: list[str] = []
        self.volume_by_directory = {
            directory: self._register_directory(directory, file_names)
            for directory, file_names in file_names_by_directory.items()
        }

    def holds_volume(self, directory: str, volume_key: str) -> bool:
        """Return whether `directory` has the files of the volume that was seen as `volume_key`.

        Args:
            directory: The real path of a directory.
            volume_key: A result of `add_volume_to_key` for that directory or another one.
        """
        samples = self._read_stored_samples(volume_key)
        return any(self._is_same_file(directory, *item) for item in samples.items())

    def assign_mirror_directories(self, roots: Sequence[Path]) -> dict[str, str]:
        """Return a relative path for each input directory, which no other volume has had.

        Args:
            roots: The directories that were searched for the inputs.

        Returns:
            By real path: the name of the directory's root, numbered if that is needed, followed by
            the path below the root. A volume keeps the result of its first call.
        """
        records = self._journal.get_records(_MIRROR_TABLE)
        used_paths = {record.metadata["path"].casefold() for record in records.values()}
        real_roots = {root.resolve() for root in roots}
        directories_by_root = defaultdict(list)
        for directory in self.volume_by_directory:
            parents = reversed(Path(directory).parents)
            root = next((path for path in parents if path in real_roots), Path(directory))
            directories_by_root[root].append(directory)
        mirror_paths = {}
        numbers_by_name: dict[str, itertools.count[int]] = defaultdict(lambda: itertools.count(2))
        for root, directories in directories_by_root.items():
            name = root.name or "root"
            top_name = name
            new_parts = {}
            for directory in directories:
                parts = Path(directory).relative_to(root).parts
                if record := records.get(self._get_volume_key(directory)):
                    mirror_paths[directory] = record.metadata["path"]
                    # An earlier command may have had another root, above or below this one.
                    suffix = "".join(f"/{part}" for part in parts)
                    if mirror_paths[directory].endswith(suffix):
                        top_name = mirror_paths[directory].removesuffix(suffix)
                else:
                    new_parts[directory] = parts
            while any(
                "/".join([top_name, *parts]).casefold() in used_paths
                for parts in new_parts.values()
            ):
                top_name = f"{name}_{next(numbers_by_name[name])}"
            for directory, parts in new_parts.items():
                path = "/".join([top_name, *parts])
                mirror_paths[directory] = path
                used_paths.add(path.casefold())
                key = self._get_volume_key(directory)
                self._journal.append(_MIRROR_TABLE, key, _RECORD_FINGERPRINT, path=path)
        return mirror_paths

    def _get_volume_key(self, directory: str) -> str:
        return add_volume_to_key(directory, self.volume_by_directory[directory])

    def _register_directory(self, directory: str, file_names: Sequence[str]) -> int:
        """Return the number of the volume in `directory`, and update the sample of its files."""
        records = self._journal.get_records(_VOLUME_TABLE)
        new_volume = next(
            volume
            for volume in itertools.count(1)
            if add_volume_to_key(directory, volume) not in records
        )
        matches = (
            volume
            for volume in range(new_volume - 1, 0, -1)
            if self.holds_volume(directory, add_volume_to_key(directory, volume))
        )
        volume = next(matches, new_volume)
        key = add_volume_to_key(directory, volume)
        stored_samples = self._read_stored_samples(key)
        samples = {
            name: sample
            for name, sample in stored_samples.items()
            if os.path.lexists(os.path.join(directory, name))
        }
        if free_count := _MAX_SAMPLED_FILES - len(samples):
            new_names = [name for name in file_names if name not in samples]
            for name in new_names[:: -(-len(new_names) // free_count) or 1]:
                if sample := self._read_sample(os.path.join(directory, name)):
                    samples[name] = sample
        if samples != stored_samples:
            self._journal.append(_VOLUME_TABLE, key, _RECORD_FINGERPRINT, samples)
            if volume == new_volume > 1:
                self.replaced_directories.append(directory)
        return volume

    def _read_stored_samples(self, volume_key: str) -> dict[str, ContentSample]:
        record = self._journal.get_records(_VOLUME_TABLE).get(volume_key)
        samples = self._journal.read_result(record) if record else {}
        return {name: ContentSample(*values) for name, values in samples.items()}

    def _is_same_file(self, directory: str, name: str, expected: ContentSample) -> bool:
        return expected.matches(self._read_sample(os.path.join(directory, name)), name)
