"""The schedule and seed that `eval` states for a run."""

import json
import sys

import pytest
import torch

from rawdet.d2.config import load_config
from rawdet.d2.evaluation.training_summary import read_training_summary
from rawdet.d2.runs.portable import save_portable_model
from rawdet.d2.train import save_untrained_run, train
from tests.support.helpers import run_cli, write_toy_dataset
from tests.support.released_fixtures import FIXTURE_ROOT
from tests.support.tiny_models import save_tiny_model
from tests.support.training import TINY_HUB_OVERRIDES, make_tiny_config


@pytest.mark.slow
def test_eval_without_detectron2_states_selected_checkpoint_and_random_seed(tmp_path, monkeypatch):
    dataset = write_toy_dataset(categories=("car", "person"))
    run = tmp_path / "run"
    settings = ["MODEL.WEIGHTS", str(save_tiny_model(tmp_path / "model")), "OUTPUT_DIR", str(run)]
    settings += ["DATASETS.TRAIN", "toy_train", "DATASETS.TEST", "toy_val"]
    settings += [*TINY_HUB_OVERRIDES, "SEED", -1, "TEST.SELECTION_DATASET", "toy_val"]
    train(load_config("detr", settings))
    save_portable_model(run)
    seed = torch.load(run / "model_final.pth")["trainer"]["seed"]
    step_count = torch.load(run / "model_selected.pth")["selection"]["step_count"]

    monkeypatch.setitem(sys.modules, "detectron2", None)
    for name in ("plot_precision_recall", "plot_confusion_matrix"):
        monkeypatch.setattr(f"rawdet.report.evaluation.writer.{name}", lambda *_: None)
    run_cli("eval", dataset, "--model", run, "--output", tmp_path / "out")
    content = json.loads((tmp_path / "out/report.json").read_text())
    training = content["training"]
    assert (training["seed"], training["schedule"]["steps"]) == (seed, 2)
    assert (training["checkpoint_step"], training["selected_on"]) == (step_count, "toy_val")
    report = (tmp_path / "out/report.md").read_text()
    assert f"{seed} for training" in report
    assert "backbone frozen" in report
    assert "at 3e-05 (detector ×0.3; front-end frozen)" in report  # the model has both classes
    assert "trained on all of these frames" in report  # the toy splits have the same frames


@pytest.mark.parametrize("frontend", ["identity", "gamma"])
def test_training_summary_has_each_learning_rate_of_the_detector(tmp_path, frontend):
    write_toy_dataset()
    overrides = ["MODEL.FRONTEND.NAME", frontend, "MODEL.FRONTEND.LR_FACTOR", 1.0]
    overrides += ["SOLVER.BACKBONE_LR_FACTOR", 0.1, "SOLVER.MAX_ITER", 1]
    overrides += ["MODEL.RESNETS.NORM", "FrozenBN", "MODEL.FPN.NORM", ""]
    train(make_tiny_config(tmp_path / "run", *overrides), evaluate=False)
    summary = read_training_summary(tmp_path / "run/model_final.pth")
    assert summary.schedule.detector_lr_factors == (0.1, 1)


def test_adapted_run_has_no_training_summary():
    assert read_training_summary(FIXTURE_ROOT / "0.4.0/adapted_rcnn/model_final.pth") is None


def test_untrained_run_has_no_schedule(tmp_path):
    write_toy_dataset()
    weights_path = FIXTURE_ROOT / "0.2.0/rgb/model_final.pth"
    overrides = ["MODEL.WEIGHTS", str(weights_path), "MODEL.FRONTEND.FREEZE_DETECTOR", True]
    overrides += ["DATASETS.TRAIN", "toy_train", "OUTPUT_DIR", str(tmp_path / "run")]
    save_untrained_run(load_config(weights_path.with_name("config.yaml"), overrides))
    summary = read_training_summary(tmp_path / "run/model_final.pth")
    assert (summary.schedule, summary.seed, summary.frozen_detector) == (None, None, True)
