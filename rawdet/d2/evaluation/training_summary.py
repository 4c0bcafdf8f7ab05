"""Reading of a run's `TrainingSummary` from its config and checkpoint."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from detectron2.engine import DefaultTrainer

from rawdet.d2.checkpoint.loading import read_checkpoint
from rawdet.d2.runs.directory import load_saved_config
from rawdet.d2.runs.logs import read_metrics
from rawdet.d2.runs.paths import CONFIG_FILE_NAME, METRICS_FILE_NAME, find_latest_checkpoint
from rawdet.evaluation.training_summary import TrainingSummary
from rawdet.utils.errors import RawError


def read_training_summary(checkpoint_path: Path) -> TrainingSummary | None:
    """Summarize the run that wrote `checkpoint_path`, or return None if no training run did.

    `rawdet adapt` also writes a config.yaml, but its schedule is not the adaptation's.
    """
    run_directory = checkpoint_path.parent
    if checkpoint_path.suffix == ".pkl" or not (run_directory / CONFIG_FILE_NAME).is_file():
        return None
    checkpoint = read_checkpoint(str(checkpoint_path))
    if "selection" in checkpoint and (latest_path := find_latest_checkpoint(run_directory)):
        # Only a resumable checkpoint has the seed and the learning rates.
        latest = read_checkpoint(str(latest_path))
        checkpoint |= {key: latest.get(key, {}) for key in ("trainer", "optimizer")}
    has_log = (run_directory / METRICS_FILE_NAME).is_file()
    if not ("iteration" in checkpoint or has_log):
        return None
    try:
        cfg = load_saved_config(run_directory)
    except RawError:  # another program's config.yaml, beside the checkpoint of a LazyConfig
        return None
    if process_count := checkpoint.get("rawdet", {}).get("processes"):
        cfg = DefaultTrainer.auto_scale_workers(cfg, process_count)
    summary = TrainingSummary.from_run(cfg, checkpoint)
    # `save_untrained_run` writes the last iteration, but no trainer state and an empty log.
    has_trainer_state = "trainer" in checkpoint or "selection" in checkpoint
    if (
        summary.frozen_detector
        and has_log
        and not (has_trainer_state or read_metrics(run_directory))
    ):
        return replace(summary, schedule=None, seed=None, checkpoint_step=None)
    return summary
