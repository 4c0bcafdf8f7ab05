"""Locking a run directory for training, and loading the config and model of a run."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import filelock
import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.utils import comm
from torch import nn

from rawdet.d2.checkpoint.checkpointer import RawCheckpointer
from rawdet.d2.checkpoint.loading import (
    Checkpoint,
    count_head_classes,
    get_checkpoint_class_names,
    read_checkpoint,
)
from rawdet.d2.config.accessors import is_hub_model
from rawdet.d2.config.defaults import OMITTED_DEFAULTS
from rawdet.d2.config.loader import load_config, validate_device
from rawdet.d2.data.catalog import set_class_names, validate_datasets
from rawdet.d2.evaluation.predictions import get_prediction_file_names
from rawdet.d2.modeling.meta_arch import build_raw_model
from rawdet.d2.modeling.optimization import optimize_for_inference, optimize_for_training
from rawdet.d2.runs.logs import read_metrics, record_settings_change
from rawdet.d2.runs.migration import migrate_run_directory
from rawdet.d2.runs.paths import (
    BEST_CHECKPOINT_NAME,
    CONFIG_FILE_NAME,
    DIVERGENCE_FILE_NAME,
    FINAL_CHECKPOINT_NAME,
    LAST_CHECKPOINT_FILE_NAME,
    LOG_FILE_NAME,
    METRICS_FILE_NAME,
    RECENT_CHECKPOINT_NAME,
    find_inference_checkpoint,
    find_latest_checkpoint,
    open_run_directory,
)
from rawdet.d2.runs.provenance import get_result_settings, get_training_settings
from rawdet.detectors.huggingface.portable import (
    PORTABLE_CONFIG_NAME,
    PORTABLE_DIRECTORY,
    PORTABLE_SOURCE_NAME,
    PORTABLE_WEIGHTS_NAME,
    remove_outdated_model,
)
from rawdet.utils.errors import RawError, StrPath, wrap_errors

logger = logging.getLogger(__name__)

# The keys that may change on resuming: they affect neither the model nor the training data.
_ADJUSTABLE_KEY_PREFIXES = (
    "SOLVER.MAX_ITER",
    "SOLVER.STEPS",
    "LAZY.SCHEDULE",
    "MODEL.WEIGHTS",
    "TEST.",
    "SEED",
)


def load_inference_config(run_path: StrPath, overrides: Sequence[Any] = ()) -> CfgNode:
    """Load a run's config, with MODEL.WEIGHTS set to its checkpoint and an available device.

    Args:
        run_path: a checkpoint in a run directory, or the directory for its selected or else its
            latest checkpoint.
        overrides: alternating keys and values, as for `load_config`.

    Raises:
        RawError: if the directory has no config or no checkpoint.
    """
    run_path = Path(run_path)
    weights_path: Path | None
    if run_path.is_file():
        run_directory = run_path.parent
        weights_path = run_path
    else:
        run_directory = run_path
        weights_path = find_inference_checkpoint(run_path)
    if weights_path is None or not (run_directory / CONFIG_FILE_NAME).is_file():
        raise RawError(
            f"{run_path}: not a run directory; expected {CONFIG_FILE_NAME} and a checkpoint"
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cfg = load_config(run_directory / CONFIG_FILE_NAME, ["MODEL.DEVICE", device, *overrides])
    cfg.MODEL.WEIGHTS = str(weights_path)
    return cfg


def load_saved_config(run_directory: Path) -> CfgNode:
    """Load the config that a run was trained with, for comparison only: its device is the CPU."""
    if not (run_directory / CONFIG_FILE_NAME).is_file():
        raise RawError(
            f"{run_directory}: holds checkpoints but no {CONFIG_FILE_NAME}; "
            "choose another directory"
        )
    return load_config(run_directory / CONFIG_FILE_NAME, ["MODEL.DEVICE", "cpu"])


def validate_run_settings(
    run_directory: Path, cfg: CfgNode, ignored_prefixes: tuple[str, ...] = ()
) -> None:
    """Raise `RawError` if a run's training settings differ from those of `cfg`.

    Args:
        run_directory: the directory of the existing run.
        cfg: the requested config.
        ignored_prefixes: the prefixes of the keys that may differ.
    """
    saved = OMITTED_DEFAULTS | get_training_settings(load_saved_config(run_directory))
    requested = OMITTED_DEFAULTS | get_training_settings(cfg)
    for key in requested | saved:
        if saved.get(key) != requested.get(key) and not key.startswith(ignored_prefixes):
            difference = f"{key} {saved.get(key)!r}, not {requested.get(key)!r}"
            if key == "LAZY.MODEL":
                difference = "another `model` or `optimizer`"
            raise RawError(
                f"{run_directory}: holds a run with {difference}; choose another output directory"
            )


def is_training_complete(run_directory: Path, cfg: CfgNode) -> bool:
    """Return whether a run's latest checkpoint is the final one, and completes the schedule.

    Args:
        run_directory: the directory of the run.
        cfg: the requested config, whose SOLVER.MAX_ITER may exceed the run's.
    """
    final_path = run_directory / FINAL_CHECKPOINT_NAME
    if find_latest_checkpoint(run_directory) != final_path:
        return False
    with wrap_errors(final_path):
        stat = final_path.stat()
    iteration, process_count = _read_training_progress(
        final_path, (stat.st_ino, stat.st_size, stat.st_ctime_ns)
    )
    if iteration is None:  # the checkpoint was stripped to its weights
        iteration = max(read_metrics(run_directory).get("iteration", ()), default=-1)
    if not process_count:
        process_count = 1 + len(list(run_directory.glob(f"{LOG_FILE_NAME}.rank*")))
    return iteration + 1 >= DefaultTrainer.auto_scale_workers(cfg, process_count).SOLVER.MAX_ITER


@cache
def _read_training_progress(
    checkpoint_path: Path, _cache_key: tuple[int, ...]
) -> tuple[int | None, int | None]:
    """Return the last iteration, and the process count, which can scale the schedule."""
    checkpoint = read_checkpoint(str(checkpoint_path))
    return checkpoint.get("iteration"), checkpoint.get("rawdet", {}).get("processes")


def get_log_file_name(rank: int) -> str:
    """Return the name of the log file that the process with this global rank writes."""
    return f"{LOG_FILE_NAME}.rank{rank}" if rank else LOG_FILE_NAME


@contextmanager
def lock_run_directory(cfg: CfgNode, resume: bool, evaluate: bool) -> Iterator[None]:
    """Create and lock `cfg.OUTPUT_DIR`, and validate that training may write to it.

    Every process must enter this context. The main process holds the lock.

    Args:
        cfg: the run's config.
        resume: whether the directory may contain a run with the same settings.
        evaluate: whether training will also write predictions for DATASETS.TEST.

    Raises:
        RawError: if the directory is locked or has a run that cannot be resumed, or if training
            would overwrite a file that rawdet did not write.
    """
    run_directory = Path(cfg.OUTPUT_DIR)
    if not comm.is_main_process():
        comm.synchronize()
        yield
        return
    with wrap_errors(run_directory):
        run_directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(run_directory / ".rawdet-lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise RawError(
                f"{run_directory}: another run is training here; set a different OUTPUT_DIR"
            ) from error
    try:
        is_config_unchanged = False
        if _has_training_results(run_directory):
            _validate_resumable(run_directory, cfg, resume)
            is_config_unchanged = _matches_saved_config(run_directory, cfg)
        migrate_run_directory(run_directory)
        file_names = [
            BEST_CHECKPOINT_NAME,
            FINAL_CHECKPOINT_NAME,
            RECENT_CHECKPOINT_NAME,
            LAST_CHECKPOINT_FILE_NAME,
            DIVERGENCE_FILE_NAME,
        ]
        if not is_config_unchanged:
            file_names.append(CONFIG_FILE_NAME)
        if is_hub_model(cfg):
            from rawdet.detectors.huggingface.serialization import RUN_FILE_NAMES

            file_names += [f"{PORTABLE_DIRECTORY}/{name}" for name in RUN_FILE_NAMES]
            file_names.append(PORTABLE_SOURCE_NAME)
        if evaluate:
            for dataset_name in cfg.DATASETS.TEST:
                file_names += get_prediction_file_names(cfg, dataset_name)
        output_directory = open_run_directory(run_directory)
        output_directory.prepare_outputs(file_names)
        output_directory.prepare_logs(
            [METRICS_FILE_NAME, *map(get_log_file_name, range(comm.get_world_size()))]
        )
        comm.synchronize()
        yield
    finally:
        lock.release()


def _has_training_results(run_directory: Path) -> bool:
    """Return whether the directory has, or had, a checkpoint, and must not be trained anew."""
    marker_names = (LAST_CHECKPOINT_FILE_NAME, PORTABLE_CONFIG_NAME)
    checkpoint_names = {path.name for path in run_directory.glob("model_*.pth")}
    if checkpoint_names - {BEST_CHECKPOINT_NAME} or any(
        (run_directory / name).exists() for name in marker_names
    ):
        return True
    # The selected checkpoint is alone either before the first periodic one, or because the user
    # has deleted the others. The manifest records `last_checkpoint` only in the second case.
    return (
        bool(checkpoint_names)
        and LAST_CHECKPOINT_FILE_NAME in open_run_directory(run_directory).list_recorded_names()
        and read_checkpoint(str(run_directory / BEST_CHECKPOINT_NAME)).get("iteration", 0) >= 0
    )


def _validate_resumable(run_directory: Path, cfg: CfgNode, resume: bool) -> None:
    """Raise `RawError` unless `resume` is set and the existing run can continue with `cfg`."""
    if not resume:
        raise RawError(
            f"{run_directory}: already holds a run; pass --resume to continue it, "
            "or set OUTPUT_DIR (--output) to a new directory"
        )
    if find_latest_checkpoint(run_directory) is None:
        raise RawError(
            f"{run_directory}: its checkpoint is missing; set OUTPUT_DIR to a new directory"
        )
    ignored_prefixes: tuple[str, ...] = _ADJUSTABLE_KEY_PREFIXES
    # Datasets that are specified by path may have moved. The trainer compares their content.
    if all(Path(name).is_absolute() for name in cfg.DATASETS.TRAIN):
        ignored_prefixes += ("DATASETS.TRAIN",)
    validate_run_settings(run_directory, cfg, ignored_prefixes)


def record_training_start(cfg: CfgNode, start_iteration: int) -> None:
    """Write config.yaml to the locked run directory, and remove the files that it outdates.

    Call this after all other validation, so that a failed start leaves the saved config unchanged.

    Args:
        cfg: the run's config.
        start_iteration: the first iteration to train, which is 0 for a new run.

    Raises:
        RawError: if a periodic checkpoint would overwrite a file that rawdet did not write.
    """
    output_directory = open_run_directory(cfg.OUTPUT_DIR)
    period = cfg.SOLVER.CHECKPOINT_PERIOD
    output_directory.prepare_outputs(
        f"model_{iteration:07}.pth"
        for iteration in range(period - 1, cfg.SOLVER.MAX_ITER, period)
        if iteration >= start_iteration
    )
    is_unchanged = start_iteration > 0 and _matches_saved_config(output_directory.directory, cfg)
    if not is_unchanged:
        record_settings_change(output_directory, start_iteration)
    # Keep a config.yaml that the user has edited and is resuming from.
    if not is_unchanged or output_directory.owns_file(CONFIG_FILE_NAME):
        output_directory.write_text(CONFIG_FILE_NAME, cfg.dump())
    output_directory.remove_owned_file(DIVERGENCE_FILE_NAME)
    if find_latest_checkpoint(output_directory.directory) is None:
        for name in (BEST_CHECKPOINT_NAME, PORTABLE_WEIGHTS_NAME):  # left by an interrupted start
            output_directory.remove_owned_file(name)
    remove_outdated_model(output_directory, cfg.MODEL.FRONTEND.FREEZE_DETECTOR)


def _matches_saved_config(run_directory: Path, cfg: CfgNode) -> bool:
    return get_result_settings(load_saved_config(run_directory)) == get_result_settings(cfg)


def load_trained_model(cfg: CfgNode, trainable: bool = False) -> tuple[nn.Module, CfgNode]:
    """Build the model of `cfg` and load `cfg.MODEL.WEIGHTS` into it.

    Args:
        cfg: the config, which is not modified.
        trainable: whether to keep the model trainable, instead of optimizing it for inference.

    Returns:
        The model in evaluation mode, and a copy of `cfg` with the checkpoint's classes.

    Raises:
        RawError: if the weights are missing or do not match `cfg`, or the device is unavailable.
    """
    weights_path = cfg.MODEL.WEIGHTS
    if not weights_path:
        raise RawError("MODEL.WEIGHTS is empty; set it to a trained checkpoint to evaluate")
    validate_device(cfg)
    cfg = cfg.clone()
    cfg.defrost()
    if is_hub_model(cfg):
        cfg.MODEL.CLASS_NAMES = []  # so that the model keeps the classes of its weights
        model: Any = build_raw_model(cfg)
        set_class_names(cfg, model.class_names)
        checkpoint = RawCheckpointer(model, cfg).read_checkpoint(weights_path)
    else:
        checkpoint = read_checkpoint(weights_path)
        _set_classes_from_checkpoint(cfg, checkpoint)
        model = build_raw_model(cfg)
    RawCheckpointer(model, cfg).load_for_inference(weights_path, checkpoint)
    logger.info("Loaded %s", weights_path)
    if trainable:
        return optimize_for_training(model).eval(), cfg
    return optimize_for_inference(model), cfg


def _set_classes_from_checkpoint(cfg: CfgNode, checkpoint: Checkpoint) -> None:
    """Set the class names for the checkpoint's head, falling back to the first test dataset's."""
    class_count = count_head_classes(checkpoint["model"])
    if not class_count:
        return
    configured_names = cfg.MODEL.CLASS_NAMES if "rawdet" not in checkpoint else []
    class_names = (
        configured_names
        or get_checkpoint_class_names(checkpoint)
        or validate_datasets(cfg.DATASETS.TEST[:1])
    )
    if len(class_names) != class_count:
        raise RawError(
            f"{cfg.MODEL.WEIGHTS}: has {class_count} unnamed classes; "
            "list them in MODEL.CLASS_NAMES"
        )
    set_class_names(cfg, class_names)
