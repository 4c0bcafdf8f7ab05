"""Storing a frozen hub detector once for all checkpoints, and once for all runs on a file system.

The weights are the model.safetensors of the run's transformers directory. A checkpoint has the
front-end's weights, and a reference: the file's digest, and the model from which the run started.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from rawdet.d2.runs.paths import open_run_directory
from rawdet.detectors.huggingface.portable import PORTABLE_CONFIG_NAME, PORTABLE_WEIGHTS_NAME
from rawdet.raw.cache import get_default_cache_directory
from rawdet.utils.errors import RawError, StrPath, wrap_errors
from rawdet.utils.hard_links import deduplicate_file, has_digest, list_indexed_paths
from rawdet.utils.hashing import compute_file_digest

REFERENCE_KEY = "frozen_detector"
"""The key in a checkpoint's "rawdet" entry for {"digest": ..., "source": ...}."""


def store_frozen_detector(run_directory: StrPath, detector: Any) -> str:
    """Write the weights of a transformers model to the run unless it has them. Return the digest.

    Raises:
        RawError: if the write fails, or would replace a file that rawdet did not write.
    """
    output_directory = open_run_directory(run_directory)
    path = output_directory.directory / PORTABLE_WEIGHTS_NAME
    with _serialize_weights(detector, path.parent) as temporary_path:
        digest = compute_file_digest(temporary_path)
        if has_digest(path, digest):
            return digest
        if output_directory.owns_file(PORTABLE_WEIGHTS_NAME):
            # Earlier checkpoints refer to this file. An upgrade of transformers can rename keys.
            output_directory.remove_owned_file(PORTABLE_CONFIG_NAME)
            superseded_name = _get_superseded_name(compute_file_digest(path))
            with wrap_errors(path):
                path.rename(output_directory.directory / superseded_name)
        with output_directory.write_atomically(PORTABLE_WEIGHTS_NAME) as target_path:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.rename(target_path)
    deduplicate_file(path, digest, _get_index_directory())
    return digest


def load_frozen_detector(
    checkpoint_path: str, reference: dict[str, str], load_source: Callable[[str], Any]
) -> dict[str, Tensor]:
    """Return the weights that a checkpoint refers to, from the first source with their digest.

    The sources are the checkpoint's run, the other runs on this machine, and the initial model.

    Args:
        checkpoint_path: the checkpoint's file.
        reference: its `REFERENCE_KEY` entry.
        load_source: returns the transformers model of the reference's source, or raises `RawError`.

    Raises:
        RawError: if no source has those weights.
    """
    digest = reference["digest"]
    source = reference["source"]
    run_directories = (Path(checkpoint_path).parent, Path(checkpoint_path).resolve().parent)
    candidates = [
        directory / name
        for directory in run_directories
        for name in (PORTABLE_WEIGHTS_NAME, _get_superseded_name(digest))
    ]
    for path in [*candidates, *list_indexed_paths(_get_index_directory(), digest)]:
        if has_digest(path, digest):
            return load_file(path)
    source_status = "is unavailable"
    with suppress(RawError):
        detector = load_source(source)
        with _serialize_weights(detector, Path(tempfile.gettempdir())) as path:
            if has_digest(path, digest):
                return detector.state_dict()
        source_status = "has other weights"
    status = "has changed" if os.path.exists(candidates[0]) else "is missing"
    raise RawError(
        f"{checkpoint_path}: its frozen detector {candidates[0]} {status}, and the initial model "
        f"{source} {source_status}; copy that file from the original run directory"
    )


@contextmanager
def _serialize_weights(detector: Any, parent_directory: Path) -> Iterator[Path]:
    """Yield a temporary model.safetensors whose bytes depend only on the state dict."""
    from rawdet.detectors.huggingface.serialization import save_to_temporary_directory

    with save_to_temporary_directory(detector, parent_directory, original_keys=False) as directory:
        yield directory / Path(PORTABLE_WEIGHTS_NAME).name


def _get_superseded_name(digest: str) -> str:
    return f"detector_{digest}.safetensors"


def _get_index_directory() -> Path:
    return get_default_cache_directory() / "detectors"
