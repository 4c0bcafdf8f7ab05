"""Identifying input frames and detecting their changes, without reading them."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rawdet.raw.cache import compute_decoder_fingerprint
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.raw.io.reader import CAMERA_SUFFIXES, resolve_sensor
from rawdet.raw.sensor.config import SensorLike, find_camera_overrides
from rawdet.raw.sensor.public_datasets import find_public_sensor_fields
from rawdet.utils.errors import RawError
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.journal import compute_code_fingerprint

_INVALID_SENSOR_DESCRIPTION = "invalid"


class FrameIdentity(NamedTuple):
    """What a journal records of an input frame.

    Attributes:
        key: the frame's absolute path, with the links in its directory resolved.
        file_key: `key` without `#N`.
        file_signature: a hash of the file's size, timestamps and sensor config, or "" if the file
            is inaccessible.
        fingerprint: a hash of `key`, `file_signature` and rawdet's code.
        has_invalid_sensor: whether a sensor config that applies to the file cannot be loaded.
    """

    key: str
    file_key: str
    file_signature: str
    fingerprint: str
    has_invalid_sensor: bool


class FrameIdentifier:
    """Computes each frame's `FrameIdentity`, parsing a directory's sensor config only once."""

    def __init__(self) -> None:
        self._resolve_directory = cache(os.path.realpath)
        self._list_configured_stems = cache(_list_configured_stems)
        self._sensor_descriptions: dict[object, str] = {}
        self._depends_on_content: dict[object, bool] = {}
        self._last_sensor: SensorLike | None = None
        self._last_sensor_repr = repr(None)

    def get_key(self, path: Path) -> str:
        """Return `FrameIdentity.key` for the file or frame `path`."""
        return os.path.join(self._resolve_directory(os.path.dirname(path)), path.name)

    def identify_frame(self, frame_path: Path, sensor: SensorLike | None) -> FrameIdentity:
        """Return the identity of `frame_path`, as `read_raw` would read it with `sensor`."""
        file_path, frame_index = split_frame_path(frame_path)
        sensor_description = None
        try:
            file_stat = file_path.stat()
            sensor_description = self._describe_sensor(file_path, sensor)
            # ctime detects an edit that preserves the size and restores mtime.
            signature = compute_fingerprint(
                file_stat.st_size,
                file_stat.st_mtime_ns,
                file_stat.st_ctime_ns,
                sensor_description,
            )
        except OSError:  # reading the frame reports the error
            signature = ""
        key = self.get_key(frame_path)
        fingerprint = compute_fingerprint(
            key,
            signature,
            compute_decoder_fingerprint(),
            compute_code_fingerprint(),
        )
        file_key = key if frame_index is None else self.get_key(file_path)
        has_invalid_sensor = sensor_description == _INVALID_SENSOR_DESCRIPTION
        return FrameIdentity(key, file_key, signature, fingerprint, has_invalid_sensor)

    def _describe_sensor(self, file_path: Path, sensor: SensorLike | None) -> str:
        if sensor is not self._last_sensor:
            self._last_sensor = sensor
            self._last_sensor_repr = repr(sensor)
        directory = os.path.dirname(file_path)
        has_file_config = file_path.stem.casefold() in self._list_configured_stems(directory)
        name = file_path.name if has_file_config else file_path.suffix
        cache_key = (directory, name, self._last_sensor_repr)
        if cache_key not in self._depends_on_content:
            self._depends_on_content[cache_key] = _is_sensor_selected_by_content(file_path, sensor)
        if self._depends_on_content[cache_key]:
            cache_key = (directory, file_path.name, self._last_sensor_repr)
        if cache_key not in self._sensor_descriptions:
            try:
                description = repr(resolve_sensor(file_path, sensor))
            except RawError:  # reading the frame reports the error
                description = _INVALID_SENSOR_DESCRIPTION
            self._sensor_descriptions[cache_key] = description
        return self._sensor_descriptions[cache_key]


def _is_sensor_selected_by_content(file_path: Path, sensor: SensorLike | None) -> bool:
    """Return whether the files of this directory and suffix may differ in their sensor config.

    They may be either mosaics or overridden camera files, or belong to a public dataset.
    """
    if file_path.suffix.lower() in CAMERA_SUFFIXES:
        return False
    try:
        return bool(
            find_camera_overrides(file_path, sensor) or find_public_sensor_fields(file_path)
        )
    except RawError:  # reading the frame reports the error
        return False


def _list_configured_stems(directory: str) -> set[str]:
    """Return the case-folded STEM of each `STEM.sensor.*` file in `directory`."""
    paths = Path(directory).glob("*.sensor.*", case_sensitive=False)
    return {path.name.casefold().rpartition(".sensor.")[0] for path in paths}
