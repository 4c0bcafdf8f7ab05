"""On-disk cache of decoded frames.

Entries are written atomically and checksummed. An entry is rebuilt when its source file, the
sensor config or the decoder changes.
"""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rawpy
import tifffile
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from rawdet.raw.frame import RawFrame
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.raw.io.reader import resolve_sensor
from rawdet.raw.isp import run_isp
from rawdet.raw.resampling import InputSize
from rawdet.raw.sensor.config import SensorLike
from rawdet.utils.errors import RawError, StrPath, wrap_errors
from rawdet.utils.file_io import write_atomically

FORMAT_VERSION = 1

_TIMESTAMP_RESOLUTION_NS = 20_000_000

CacheEntry = tuple[np.ndarray, dict[str, Any]]


def get_default_cache_directory() -> Path:
    """Return `$RAWDET_CACHE` if it is set, and otherwise `rawdet` in the XDG cache directory."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("RAWDET_CACHE") or Path(cache_home, "rawdet"))


@cache
def compute_decoder_fingerprint() -> str:
    """Hash the source of `rawdet.raw`, with its sub-packages, and the decoding libraries' versions.

    Any change to a decoder thus invalidates the cache, without a manual version bump.
    """
    library_versions = (
        rawpy.__version__,
        rawpy.libraw_version,
        tifffile.__version__,
        cv2.__version__,
    )
    digest = xxhash.xxh3_64(repr(library_versions).encode())
    for module_path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(module_path.read_bytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class FrameCache:
    """A cache of the frames that `InputSize.read_downsampled` returns, and of their RGB images.

    Attributes:
        directory: where the entries are stored.
        size: determines the downsampling factor.
        raise_on_write_error: raise `CacheError` if an entry cannot be written. By default a warning
            is logged once, and the frame is decoded on every access.
    """

    directory: Path
    size: InputSize
    raise_on_write_error: bool = False

    def get_frame(self, path: StrPath, sensor: SensorLike | None = None) -> RawFrame:
        """Return the downsampled frame of a file, decoding it on a cache miss.

        Args:
            path: a RAW file or a frame path (`FILE#N`).
            sensor: the sensor config of a mosaic file. By default it is searched for near the file.
        """

        def decode_frame() -> CacheEntry:
            frame = self.size.read_downsampled(path, sensor)
            names = [field.name for field in fields(frame) if field.name != "mosaic"]
            return frame.mosaic, {name: getattr(frame, name) for name in names}

        mosaic, attributes = self._get_or_create_entry(Path(path), sensor, "mosaic", decode_frame)
        return RawFrame(
            mosaic, **{name: _convert_lists_to_tuples(value) for name, value in attributes.items()}
        )

    def get_isp_image(self, path: StrPath, sensor: SensorLike | None, as_shot: bool) -> np.ndarray:
        """Return `run_isp` of `get_frame(path, sensor)`, as (H, W, 3) uint8 RGB.

        Args:
            path: a RAW file or a frame path (`FILE#N`).
            sensor: the sensor config of a mosaic file, or None to search for it.
            as_shot: use the as-shot white balance instead of the daylight one.
        """

        def render_image() -> CacheEntry:
            return run_isp(self.get_frame(path, sensor), as_shot), {}

        return self._get_or_create_entry(Path(path), sensor, f"rgb {as_shot}", render_image)[0]

    def _get_or_create_entry(
        self,
        path: Path,
        sensor: SensorLike | None,
        entry_type: str,
        create_entry: Callable[[], CacheEntry],
    ) -> CacheEntry:
        """Return the stored entry if it is valid, or else call `create_entry` and store it."""
        path, index = split_frame_path(path)
        if index is not None:
            entry_type = f"{entry_type} #{index}"
        # With a fixed downsampling factor, the entry does not depend on the other size fields.
        file_name_key = (
            FORMAT_VERSION,
            os.path.realpath(path),
            entry_type,
            self.size.downsample or self.size,
        )
        entry_path = (
            self.directory / f"{xxhash.xxh3_128_hexdigest(ascii(file_name_key).encode())}.frame"
        )
        with wrap_errors(path):
            file_stat = path.stat()
        # ctime detects an edit that preserves the size and restores mtime.
        file_signature = (file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns)
        invalidation_key = repr(
            (file_signature, resolve_sensor(path, sensor), compute_decoder_fingerprint())
        )
        if entry := _read_entry(entry_path, invalidation_key):
            return entry
        if 0 <= time.time_ns() - file_stat.st_ctime_ns < _TIMESTAMP_RESOLUTION_NS:
            # A second edit within the timestamp resolution would not change ctime.
            time.sleep(_TIMESTAMP_RESOLUTION_NS / 1e9)
        entry = create_entry()
        try:
            _write_entry(entry_path, invalidation_key, entry)
        except RawError as error:
            message = (
                f"{self.directory}: cannot write the cache ({str(error).rpartition(': ')[2]}); "
                "free some space or set RAWDET_CACHE to another directory"
            )
            if self.raise_on_write_error:
                raise CacheError(message) from error
            _warn_once(message)
        return entry


class CacheError(RawError):
    """A failure to write the cache, as opposed to an error in the input file."""


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _convert_lists_to_tuples(value: Any) -> Any:
    """Restore, recursively, the tuples that JSON serialized as lists."""
    if isinstance(value, list):
        return tuple(map(_convert_lists_to_tuples, value))
    return value


def _compute_checksum(invalidation_key: str, attributes_json: str, array: np.ndarray) -> str:
    """Hash an entry with `invalidation_key`, so one check rejects stale and corrupt entries."""
    header = (invalidation_key, attributes_json, array.dtype.str, array.shape)
    checksum = xxhash.xxh3_64(ascii(header).encode())
    checksum.update(array.data)
    return checksum.hexdigest()


def _write_entry(path: Path, invalidation_key: str, entry: CacheEntry) -> None:
    array, attributes = entry
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))  # as safetensors stores it
    attributes_json = json.dumps(attributes)
    checksum = _compute_checksum(invalidation_key, attributes_json, array)
    data = save({"pixels": array}, {"attributes": attributes_json, "checksum": checksum})
    # Not `save_file`: it ignores the umask, and leaves a temporary file if the process is killed.
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def _read_entry(path: Path, invalidation_key: str) -> CacheEntry | None:
    """Return None if the entry is missing, corrupt or stale."""
    try:
        # "pread" reads straight into the array; the default maps the file and then copies it.
        with safe_open(path, "numpy", backend="pread") as file:
            metadata = file.metadata() or {}
            array = file.get_tensor("pixels")
    except (OSError, SafetensorError):
        return None
    attributes_json = metadata.get("attributes", "")
    if metadata.get("checksum") != _compute_checksum(invalidation_key, attributes_json, array):
        return None
    return array, json.loads(attributes_json)
