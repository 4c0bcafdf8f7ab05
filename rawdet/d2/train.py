"""Training a model from a config, into a run directory."""

from __future__ import annotations

import errno
import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.collect_env import collect_env_info
from detectron2.utils.env import seed_all_rng

from rawdet.d2.checkpoint.checkpointer import RawCheckpointer
from rawdet.d2.compat import set_float32_precision
from rawdet.d2.config.validation import validate_training_settings
from rawdet.d2.data.catalog import clone_with_dataset_classes
from rawdet.d2.engine.progress import ProgressBarTrainer
from rawdet.d2.engine.scoring import EvaluationResults
from rawdet.d2.engine.trainer import Trainer
from rawdet.d2.modeling.meta_arch import build_raw_model
from rawdet.d2.runs.dataset_readers import restore_dataset_readers
from rawdet.d2.runs.directory import get_log_file_name, lock_run_directory, record_training_start
from rawdet.d2.runs.logs import redirect_logging
from rawdet.d2.runs.paths import (
    DIVERGENCE_FILE_NAME,
    FINAL_CHECKPOINT_NAME,
    METRICS_FILE_NAME,
    open_run_directory,
)
from rawdet.d2.runs.portable import save_portable_model
from rawdet.d2.runs.provenance import Provenance
from rawdet.utils.errors import RawError

logger = logging.getLogger(__name__)


class DivergenceError(RawError):
    """The training loss became infinite or NaN."""


def train(
    cfg: CfgNode,
    resume: bool = False,
    args: Namespace | None = None,
    evaluate: bool = True,
    progress: bool = False,
) -> EvaluationResults:
    """Train a model, and write its config, logs and checkpoints to `cfg.OUTPUT_DIR`.

    A file that rawdet did not write, or that was edited since, is never overwritten.

    Args:
        cfg: a config from `load_config`. It is not modified. The classes are taken from its
            datasets.
        resume: whether to continue from the latest checkpoint in `cfg.OUTPUT_DIR`, if there is one.
            If False, the directory must not hold a checkpoint.
        args: the parsed command line of `rawdet train`, or None when called as a library. With it,
            the environment and the config are logged, CUDNN_BENCHMARK is applied, and
            `args.verbose` copies the log from log.txt to stdout.
        evaluate: whether to evaluate on DATASETS.TEST, every TEST.EVAL_PERIOD iterations and at
            the end. With TEST.SELECTION_DATASET, the periodic evaluations use that dataset, and
            the last is of the checkpoint that scored best on it.
        progress: whether to show a progress bar.

    Returns:
        The last evaluation's results in Detectron2's format, such as `{"bbox": {"AP": ...}}`, keyed
        first by dataset name if there are several. Empty if nothing was evaluated.

    Raises:
        DivergenceError: if the loss becomes infinite or NaN. It is a `RawError`.
        RawError: if the config, a dataset or the weights are invalid, or if `cfg.OUTPUT_DIR` is in
            use or holds a run that cannot be resumed with `cfg`.
    """
    validate_training_settings(cfg)
    restore_dataset_readers(cfg)
    cfg = clone_with_dataset_classes(cfg)
    if not cfg.OUTPUT_DIR:
        raise RawError("OUTPUT_DIR is empty; set it to a directory for the run")
    with (
        explain_disk_full_errors("resume the run"),
        lock_run_directory(cfg, resume, evaluate),
        set_up_process(cfg, get_log_file_name(comm.get_rank()), args),
    ):
        trainer_class = ProgressBarTrainer if progress else Trainer
        trainer = trainer_class(cfg, evaluate, resume)
        trainer.resume_or_load(resume)
        if comm.is_main_process():
            record_training_start(cfg, trainer.start_iter)
        try:
            results = trainer.train()
        except FloatingPointError as error:
            message = (
                f"{cfg.OUTPUT_DIR}: training diverged at iteration {trainer.iter}; "
                "lower SOLVER.BASE_LR or MODEL.FRONTEND.LR_FACTOR"
            )
            if trainer.provenance:
                text = f"{message}\ntraining fingerprint: {trainer.provenance.fingerprint}\n"
                open_run_directory(cfg.OUTPUT_DIR).write_text(DIVERGENCE_FILE_NAME, text)
            raise DivergenceError(message) from error
        if comm.is_main_process():
            save_portable_model(cfg.OUTPUT_DIR)
        return results


def save_untrained_run(cfg: CfgNode) -> None:
    """Save the initial weights as a finished run, for a config with nothing to train."""
    with lock_run_directory(cfg, resume=True, evaluate=False):
        checkpointer = RawCheckpointer(build_raw_model(cfg), cfg)
        checkpointer.load(cfg.MODEL.WEIGHTS)
        checkpointer.metadata["training"] = Provenance.from_config(cfg).to_dict()
        record_training_start(cfg, 0)
        open_run_directory(cfg.OUTPUT_DIR).append_to_log(METRICS_FILE_NAME, "")
        checkpointer.save(Path(FINAL_CHECKPOINT_NAME).stem, iteration=cfg.SOLVER.MAX_ITER - 1)
        save_portable_model(cfg.OUTPUT_DIR)


@contextmanager
def set_up_process(cfg: CfgNode, log_name: str, args: Namespace | None) -> Iterator[None]:
    """Set up logging and seeds. Unlike `default_setup`, overwrite no file and restore loggers.

    Args:
        cfg: the run's config.
        log_name: the log file's path, relative to `cfg.OUTPUT_DIR`.
        args: the command line, or None when called as a library.
    """
    log_to_stdout = args is not None and args.verbose and comm.is_main_process()
    with redirect_logging(open_run_directory(cfg.OUTPUT_DIR), log_name, log_to_stdout):
        logger.info("Process %d of %d", comm.get_rank() + 1, comm.get_world_size())
        if args:
            logger.info("Environment:\n%s", collect_env_info())
            logger.info("Command line: %s", args)
            logger.info("Config:\n%s", cfg.dump())
            torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK and not args.eval_only
            set_float32_precision(cfg)
        seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + comm.get_rank())
        yield


@contextmanager
def explain_disk_full_errors(next_step: str) -> Iterator[None]:
    """Append advice that ends in `next_step` to a `RawError` caused by a full disk."""
    try:
        yield
    except RawError as error:
        if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise RawError(f"{error}; free some space and {next_step}") from error
        raise
