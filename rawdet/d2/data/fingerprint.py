"""Fingerprints of a dataset's content, independent of its location."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from detectron2.config import CfgNode

from rawdet.d2.data.catalog import read_dataset_labels
from rawdet.labels.label_set import TAGS_KEY, raise_if_errors
from rawdet.raw.cache import get_default_cache_directory
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.raw.io.reader import resolve_sensor
from rawdet.utils.concurrency import map_with_progress
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.file_io import read_json, write_json
from rawdet.utils.hashing import compute_file_digest, compute_fingerprint

# The coarsest timestamp resolution of a file system. A file that changed more recently than this
# could change again without a new timestamp, so its digest is not cached.
_TIMESTAMP_RESOLUTION_SECONDS = 2


def compute_dataset_fingerprint(cfg: CfgNode, name: str) -> str:
    """Return a hash of a dataset's classes, labels, RAW files and sensor configs.

    Args:
        cfg: A config whose `INPUT.RAW.CACHE_DIR` locates the cache of file digests.
        name: The dataset name.

    Raises:
        RawError: If a label is invalid, or a RAW file is missing or unreadable.
    """
    labels = read_dataset_labels(name)
    raise_if_errors(labels.errors + labels.missing_file_errors)
    cache_directory = Path(cfg.INPUT.RAW.CACHE_DIR or get_default_cache_directory()).expanduser()
    cache_key = compute_fingerprint(name, os.path.realpath(labels.source_path))
    cache_path = cache_directory / "digests" / f"{cache_key}.json"
    frame_paths = [Path(record["file_name"]) for record in labels.records]
    file_paths = [split_frame_path(frame_path)[0] for frame_path in frame_paths]
    digests = _compute_file_digests(list(dict.fromkeys(file_paths)), cache_path)
    record_fingerprints = []
    for record, frame_path, file_path in zip(labels.records, frame_paths, file_paths, strict=True):
        portable_record = record | {
            "file_name": frame_path.name,
            "sensor": resolve_sensor(frame_path, record.get("sensor")),
        }
        portable_record.pop(TAGS_KEY, None)  # tags do not affect training
        record_fingerprints.append(compute_fingerprint(portable_record, digests[file_path]))
    return compute_fingerprint(labels.class_names, record_fingerprints)


def _compute_file_digests(paths: Sequence[Path], cache_path: Path) -> dict[Path, str]:
    """Return each file's digest. The JSON file `cache_path` avoids rereading unchanged files."""
    cached_digests: dict[str, str] = {}
    with suppress(RawError):
        cached_digests = read_json(cache_path)
    digests_to_cache: dict[str, str] = {}

    def get_digest(path: Path) -> str:
        with wrap_errors(path):
            file_stat = path.stat()
        timestamps = (file_stat.st_mtime_ns, file_stat.st_ctime_ns)
        cache_key = compute_fingerprint(os.path.realpath(path), file_stat.st_size, timestamps)
        is_cacheable = time.time() - file_stat.st_ctime > _TIMESTAMP_RESOLUTION_SECONDS
        digest = cached_digests.get(cache_key) or compute_file_digest(path)
        if is_cacheable:
            digests_to_cache[cache_key] = digest
        return digest

    digests = {}
    for path, result in map_with_progress(get_digest, paths, "checksums"):
        if isinstance(result, RawError):
            raise result
        digests[path] = result
    if digests_to_cache != cached_digests:
        with suppress(RawError):  # an unwritable cache affects only speed
            write_json(cache_path, digests_to_cache)
    return digests
