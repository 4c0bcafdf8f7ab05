"""Output of an evaluation's prediction files to the run directory."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator

from rawdet.d2.data.catalog import get_dataset_slug, get_temporary_directory
from rawdet.d2.evaluation.evaluator import ClassMappingEvaluator
from rawdet.d2.runs.paths import (
    INFERENCE_DIRECTORY,
    PREDICTION_FILE_NAMES,
    open_run_directory,
    unwrap_write_errors,
)
from rawdet.utils.errors import wrap_errors


def get_prediction_file_names(cfg: CfgNode, dataset_name: str) -> list[str]:
    """Return the files that evaluating `dataset_name` may write, relative to `cfg.OUTPUT_DIR`."""
    directory = INFERENCE_DIRECTORY
    if len(cfg.DATASETS.TEST) > 1:
        directory += f"/{get_dataset_slug(dataset_name)}"
    return [f"{directory}/{name}" for name in PREDICTION_FILE_NAMES]


class RunDirectoryEvaluator(DatasetEvaluator):
    """Wraps a `ClassMappingEvaluator`, and moves its files to the run directory atomically.

    `COCOEvaluator` overwrites files in place and bypasses the manifest, so it writes to a temporary
    directory.

    Args:
        cfg: A config, for `OUTPUT_DIR`, `MODEL.CLASS_NAMES` and `DATASETS.TEST`.
        dataset_name: The name of a registered dataset.
    """

    def __init__(self, cfg: CfgNode, dataset_name: str) -> None:
        self._run_directory = cfg.OUTPUT_DIR
        self._file_names = get_prediction_file_names(cfg, dataset_name)
        with wrap_errors(tempfile.gettempdir()):
            self._temporary_directory = Path(tempfile.mkdtemp(dir=get_temporary_directory().name))
            self._evaluator = ClassMappingEvaluator(
                dataset_name, cfg.MODEL.CLASS_NAMES, str(self._temporary_directory)
            )

    def reset(self) -> None:
        """Discard the accumulated predictions."""
        self._evaluator.reset()

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        """Accumulate the model's `outputs` for one batch of `inputs`."""
        self._evaluator.process(inputs, outputs)

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Write the prediction files, and return the metrics of each task."""
        with wrap_errors(self._temporary_directory), unwrap_write_errors():
            results = self._evaluator.evaluate()
        run_directory = open_run_directory(self._run_directory)
        for name in self._file_names:
            source_path = self._temporary_directory / Path(name).name
            if source_path.exists():
                with run_directory.write_atomically(name) as temporary_path:
                    shutil.move(source_path, temporary_path)
        return results
