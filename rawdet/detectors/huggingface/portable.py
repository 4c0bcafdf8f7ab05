"""The transformers directory inside a training run, which opens without Detectron2.

Its source.json records the checkpoint and the settings from which it was written, and the digest
of each file, so that an outdated or edited directory is never opened in place of the run.
"""

from __future__ import annotations

import json
from contextlib import suppress
from functools import cache
from pathlib import Path

from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.file_io import read_json, read_yaml
from rawdet.utils.hard_links import has_digest
from rawdet.utils.hashing import compute_file_digest, compute_fingerprint
from rawdet.utils.output_directory import OutputDirectory
from rawdet.utils.run_checkpoints import CONFIG_FILE_NAME, find_inference_checkpoint

PORTABLE_DIRECTORY = "transformers"
# Relative to the run directory.
PORTABLE_SOURCE_NAME = f"{PORTABLE_DIRECTORY}/source.json"
PORTABLE_CONFIG_NAME = f"{PORTABLE_DIRECTORY}/config.json"
PORTABLE_WEIGHTS_NAME = f"{PORTABLE_DIRECTORY}/model.safetensors"


def describe_source(checkpoint_path: Path, run_directory: Path) -> dict[str, str]:
    """Return the digests of the checkpoint, and of the run's settings for inference."""
    config_path = run_directory / CONFIG_FILE_NAME
    return {
        "checkpoint": compute_file_digest(checkpoint_path),
        "settings": _compute_settings_digest(config_path, compute_file_digest(config_path)),
    }


@cache
def _compute_settings_digest(config_path: Path, _cache_key: str) -> str:
    with wrap_errors(config_path, "not the config of a run", KeyError, TypeError, ValueError):
        settings = read_yaml(config_path)
        sections = [settings["INPUT"], settings["MODEL"]["FRONTEND"]]
        return compute_fingerprint(json.dumps(sections, sort_keys=True))


def read_file_digests(run_directory: Path) -> dict[str, str]:
    """Return the recorded digest of each file, by its name in the run. Empty if there is none."""
    with suppress(RawError, KeyError, TypeError, AttributeError):
        entries = read_json(run_directory / PORTABLE_SOURCE_NAME)["files"].items()
        return {f"{PORTABLE_DIRECTORY}/{Path(name).name}": digest for name, digest in entries}
    return {}


def find_source_mismatch(run_directory: Path, checkpoint_path: Path | None) -> str | None:
    """Return why the run's transformers directory differs from the checkpoint, or else None.

    Args:
        run_directory: a run that has a transformers directory.
        checkpoint_path: the checkpoint to compare with, or None to verify only the files.
    """
    file_digests = read_file_digests(run_directory)
    if not file_digests:
        return f"{PORTABLE_SOURCE_NAME} is missing or damaged"
    if checkpoint_path:
        recorded = read_json(run_directory / PORTABLE_SOURCE_NAME)
        actual = describe_source(checkpoint_path, run_directory)
        if recorded.get("checkpoint") != actual["checkpoint"]:
            return f"{PORTABLE_DIRECTORY}/ was not saved from {checkpoint_path.name}"
        if recorded.get("settings") != actual["settings"]:
            return f"{CONFIG_FILE_NAME} has changed since {PORTABLE_DIRECTORY}/ was saved"
    for name, digest in file_digests.items():
        if not has_digest(run_directory / name, digest):
            return f"{name} is missing or has changed"
    return None


def remove_outdated_model(output_directory: OutputDirectory, keep_weights: bool) -> None:
    """Delete the owned files of a run's transformers directory, if the run opens another model.

    Args:
        output_directory: the run directory.
        keep_weights: whether to keep model.safetensors, to which checkpoints may refer.
    """
    run_directory = output_directory.directory
    names = read_file_digests(run_directory).keys() - {PORTABLE_CONFIG_NAME}
    if names and find_source_mismatch(run_directory, find_inference_checkpoint(run_directory)):
        for name in (PORTABLE_CONFIG_NAME, *names, PORTABLE_SOURCE_NAME):
            if not (keep_weights and name == PORTABLE_WEIGHTS_NAME):
                output_directory.remove_owned_file(name)
