"""Saving a hub model's run as a transformers directory, which opens without Detectron2."""

from __future__ import annotations

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rawdet.d2.checkpoint.frozen_detector import store_frozen_detector
from rawdet.d2.config.accessors import is_hub_model
from rawdet.d2.engine.predictor import load_run_detector
from rawdet.d2.evaluation.training_summary import read_training_summary
from rawdet.d2.runs.directory import load_inference_config
from rawdet.d2.runs.paths import open_run_directory
from rawdet.detectors.huggingface.portable import (
    PORTABLE_CONFIG_NAME,
    PORTABLE_DIRECTORY,
    PORTABLE_SOURCE_NAME,
    PORTABLE_WEIGHTS_NAME,
    describe_source,
    find_source_mismatch,
)
from rawdet.utils.errors import StrPath, wrap_errors
from rawdet.utils.hashing import compute_file_digest
from rawdet.utils.output_directory import OutputDirectory


def save_portable_model(run_directory: StrPath) -> None:
    """Save the model that a run opens as a transformers directory in the run, with its front-end.

    Nothing is written if the model is not a hub model, or if the directory is up to date.

    Raises:
        RawError: if the write fails, or would replace a file that rawdet did not write.
    """
    run_directory = Path(run_directory)
    cfg = load_inference_config(run_directory, ["MODEL.DEVICE", "cpu"])
    checkpoint_path = Path(cfg.MODEL.WEIGHTS)
    if not is_hub_model(cfg) or not find_source_mismatch(run_directory, checkpoint_path):
        return
    detector: Any = load_run_detector(cfg).load_trainable_copy()  # with unfused batch norms
    output_directory = open_run_directory(run_directory)
    # config.json marks the directory as a model, so it is removed first and written last.
    output_directory.remove_owned_file(PORTABLE_CONFIG_NAME)
    with (
        wrap_errors(run_directory / PORTABLE_DIRECTORY),
        tempfile.TemporaryDirectory(prefix=".", dir=run_directory) as staging_directory,
    ):
        detector.save_run(OutputDirectory(staging_directory, "train"))
        paths = {
            f"{PORTABLE_DIRECTORY}/{name}": Path(staging_directory, name)
            for name in detector.run_file_names
        }
        digests = {path.name: compute_file_digest(path) for path in paths.values()}
        if cfg.MODEL.FRONTEND.FREEZE_DETECTOR:  # the checkpoints share this file
            weights_name = paths.pop(PORTABLE_WEIGHTS_NAME).name
            digests[weights_name] = store_frozen_detector(run_directory, detector.model)
        source = describe_source(checkpoint_path, run_directory)
        summary = read_training_summary(checkpoint_path)  # for `eval` without Detectron2
        training = asdict(summary) if summary else None
        output_directory.write_json(
            PORTABLE_SOURCE_NAME, {**source, "files": digests, "training": training}
        )
        for name in sorted(paths, key=PORTABLE_CONFIG_NAME.__eq__):
            with output_directory.write_atomically(name) as target_path:
                paths[name].rename(target_path)
