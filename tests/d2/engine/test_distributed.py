"""Training and evaluation in two CPU processes."""

import json

import pytest

from tests.support.helpers import (
    build_cli_command,
    run_cli,
    run_cli_expecting_error,
    run_subprocess,
    write_toy_dataset,
)
from tests.support.training import TINY_RCNN_ARGUMENTS, make_training_arguments, run_train_net

# A front-end with a random initial gain, which each process logs at each call.
PLUGIN_SOURCE = """
from pathlib import Path

import torch

import rawdet


@rawdet.register_frontend("logged_gain")
class LoggedGain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(200 + torch.rand(()))

    def forward(self, mosaic):
        with Path(__file__).with_name(f"rank{torch.distributed.get_rank()}").open("a") as log:
            print(self.training, self.gain.item(), file=log)
        return self.gain * mosaic.expand(-1, 3, -1, -1)
"""


def test_plugin_frontend_is_synchronized_across_processes(tmp_path, monkeypatch, capfd):
    write_toy_dataset()
    (tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    arguments = ["train", "--num-gpus", 2, *TINY_RCNN_ARGUMENTS, "OUTPUT_DIR", tmp_path / "run"]
    with monkeypatch.context() as plugin_environment:
        plugin_environment.setenv("RAWDET_PLUGINS", str(tmp_path / "plugin.py"))
        result = run_subprocess(build_cli_command(*arguments, "MODEL.FRONTEND.NAME", "logged_gain"))
    assert (result.returncode, result.stderr) == (0, "")
    first_log, second_log = ((tmp_path / f"rank{rank}").read_text().splitlines() for rank in (0, 1))
    assert first_log == second_log
    assert len(set(first_log)) == 4  # three training steps and the evaluation
    assert len(list((tmp_path / "cache").glob("*.frame"))) == 4

    assert "pass --resume" in run_cli_expecting_error(*arguments)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("model_type", ["hub", "lazy"])
def test_distributed_evaluation_matches_single_process(tmp_path, capfd, model_type):
    arguments = make_training_arguments(model_type, tmp_path)
    arguments += ["SOLVER.MAX_ITER", 2, "OUTPUT_DIR", tmp_path / "run"]
    results_path = tmp_path / "run/inference/coco_instances_results.json"
    run_train_net("--num-gpus", 2, *arguments)
    assert "total_loss" in capfd.readouterr().out
    actual = json.loads(results_path.read_text())
    run_cli("train", "--eval-only", "--resume", *arguments)
    expected = json.loads(results_path.read_text())

    for detections in (actual, expected):
        assert {detection["image_id"] for detection in detections} == {0, 1, 2, 3}
    expected_score = max(detection["score"] for detection in expected)
    actual_score = max(detection["score"] for detection in actual)
    assert actual_score == pytest.approx(expected_score, abs=1e-4)
