"""The file names in a run directory, and opening it for writing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rawdet.utils.errors import StrPath
from rawdet.utils.output_directory import OutputDirectory
from rawdet.utils.run_checkpoints import BEST_CHECKPOINT_NAME as BEST_CHECKPOINT_NAME
from rawdet.utils.run_checkpoints import CONFIG_FILE_NAME as CONFIG_FILE_NAME
from rawdet.utils.run_checkpoints import FINAL_CHECKPOINT_NAME as FINAL_CHECKPOINT_NAME
from rawdet.utils.run_checkpoints import LAST_CHECKPOINT_FILE_NAME as LAST_CHECKPOINT_FILE_NAME
from rawdet.utils.run_checkpoints import RECENT_CHECKPOINT_NAME as RECENT_CHECKPOINT_NAME
from rawdet.utils.run_checkpoints import find_inference_checkpoint as find_inference_checkpoint
from rawdet.utils.run_checkpoints import find_latest_checkpoint as find_latest_checkpoint

DIVERGENCE_FILE_NAME = "diverged.txt"
LOG_FILE_NAME = "log.txt"
METRICS_FILE_NAME = "metrics.json"
EVALUATION_DIRECTORY = "eval"
INFERENCE_DIRECTORY = "inference"
INSTANCES_FILE_NAME = "instances_predictions.pth"
COCO_RESULTS_FILE_NAME = "coco_instances_results.json"
PREDICTION_FILE_NAMES = (COCO_RESULTS_FILE_NAME, INSTANCES_FILE_NAME, "box_proposals.pkl")


def open_run_directory(run_directory: StrPath) -> OutputDirectory:
    """Return an `OutputDirectory` that writes with the owner tag of training."""
    return OutputDirectory(
        run_directory, "train", "move it away, or set OUTPUT_DIR to a new directory"
    )


def is_run_config_path(path: Path) -> bool:
    """Return whether `path` is the config.yaml of a run or its evaluation, rather than a copy."""
    directories = [path.parent]
    if path.absolute().parent.name == EVALUATION_DIRECTORY:
        directories.append(path.absolute().parents[1])
    return path.name == CONFIG_FILE_NAME and any(
        (directory / METRICS_FILE_NAME).exists() or any(directory.glob("model_*.pth"))
        for directory in directories
    )


@contextmanager
def unwrap_write_errors() -> Iterator[None]:
    """Re-raise the `OSError` that `torch.save` hides in a `RuntimeError` about file positions."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
