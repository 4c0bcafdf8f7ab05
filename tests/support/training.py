"""Configs and helpers for tests that train with Detectron2."""

import runpy
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from detectron2.engine import TrainerBase

from rawdet.d2 import Trainer
from rawdet.d2.checkpoint.huggingface import load_hub_model
from rawdet.d2.config import load_config
from tests.support.helpers import REPOSITORY_ROOT, TINY_MODEL_OVERRIDES, write_toy_dataset
from tests.support.tiny_models import save_tiny_model, write_lazy_config

TINY_HUB_OVERRIDES = (
    "INPUT.MIN_SIZE_TRAIN 96 INPUT.MIN_SIZE_TEST 96 SOLVER.AMP.ENABLED False SEED 1 "
    "SOLVER.MAX_ITER 2 SOLVER.WARMUP_ITERS 0"
).split()
TOY_DATASET_OVERRIDES = "DATASETS.TRAIN toy_train DATASETS.TEST toy_val".split()
TINY_RCNN_ARGUMENTS = ["--config-file", "quick", *TINY_MODEL_OVERRIDES]


def make_tiny_config(run_directory, *overrides):
    """Return the `quick` config with a narrow network and the toy dataset."""
    overrides = [*TINY_MODEL_OVERRIDES, "OUTPUT_DIR", str(run_directory), *overrides]
    return load_config("quick", overrides)


def make_training_arguments(model_type, directory):
    """Write the toy dataset and a "hub" or "lazy" model, and return `rawdet train` arguments."""
    write_toy_dataset()
    if model_type == "lazy":
        return ["--config-file", write_lazy_config(directory)]
    overrides = ["MODEL.WEIGHTS", save_tiny_model(directory / "model"), *TINY_HUB_OVERRIDES]
    return ["--config-file", "detr", *overrides, *TOY_DATASET_OVERRIDES]


def load_final_checkpoint(run_directory):
    return torch.load(Path(run_directory, "model_final.pth"))


def load_final_weights(run_directory):
    """Return the final state dict, with the frozen detector that the checkpoint refers to."""
    checkpoint = load_final_checkpoint(run_directory)
    if "frozen_detector" in checkpoint["rawdet"]:
        detector = load_hub_model(str(Path(run_directory, "model_final.pth")))[0]
        checkpoint["model"].update(detector.state_dict(prefix="detector."))
    return checkpoint["model"]


@contextmanager
def interrupt_training_at(iteration):
    """Abort the training run inside the block, before the step with index `iteration`."""

    class TrainingInterrupt(BaseException):
        pass

    def before_step(self):
        if self.iter == iteration:
            raise TrainingInterrupt
        TrainerBase.before_step(self)

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(TrainingInterrupt):
        monkeypatch.setattr(Trainer, "before_step", before_step)
        yield


def run_train_net(*arguments):
    """Run tools/train_net.py as the main script of this process."""
    script_path = str(REPOSITORY_ROOT / "tools/train_net.py")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sys, "argv", [script_path, *map(str, arguments)])
        runpy.run_path(script_path, run_name="__main__")
