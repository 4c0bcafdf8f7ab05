"""Scores that compare the models of a run, and leave its prediction files unchanged."""

from __future__ import annotations

import math
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

from detectron2.config import CfgNode
from torch import nn

EvaluationResults = dict[str, Any]


def evaluate_without_output(
    test: Callable[[CfgNode, nn.Module], EvaluationResults], cfg: CfgNode, model: nn.Module
) -> EvaluationResults:
    """Return `test(cfg, model)`, with its files written to a temporary directory.

    Args:
        test: the `test` method of a `Trainer`.
        cfg: the config of `model`, which is not modified.
        model: the model to evaluate on `DATASETS.TEST`.
    """
    cfg = cfg.clone()
    cfg.defrost()
    with tempfile.TemporaryDirectory() as directory:
        cfg.OUTPUT_DIR = directory
        return test(cfg, model)


def compute_mean_box_ap(results: EvaluationResults) -> float | None:
    """Return the box AP in a result of `Trainer.test`, averaged over its datasets, or None."""
    results_by_dataset = [results] if "bbox" in results else results.values()
    scores = [metrics["bbox"]["AP"] for metrics in results_by_dataset if "bbox" in metrics]
    scores = [float(score) for score in scores if not math.isnan(score)]
    return statistics.fmean(scores) if scores else None
