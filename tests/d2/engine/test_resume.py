"""Resumption of interrupted training runs."""

import json
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
import torch

from rawdet import RawError
from rawdet.d2 import Trainer
from rawdet.d2.checkpoint.migration import complete_trainer_state
from rawdet.d2.data.catalog import clone_with_dataset_classes
from rawdet.d2.runs.provenance import Provenance
from rawdet.d2.train import train
from tests.support.helpers import (
    build_cli_command,
    make_coco_labels,
    read_metrics_json,
    run_cli,
    run_cli_expecting_error,
    write_dng,
    write_toy_dataset,
)
from tests.support.training import (
    interrupt_training_at,
    load_final_checkpoint,
    load_final_weights,
    make_tiny_config,
    make_training_arguments,
)


def compute_training_fingerprint(cfg):
    return Provenance.from_config(clone_with_dataset_classes(cfg)).fingerprint


def assert_equal_final_weights(actual_run, expected_run):
    actual = load_final_weights(actual_run)
    expected = load_final_weights(expected_run)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def write_mixed_orientation_dataset():
    """Write the toy dataset, with portrait and landscape frames in its training split."""
    dataset_directory = write_toy_dataset()
    rng = np.random.default_rng(0)
    sizes = [(64, 96), (96, 64), (64, 96), (96, 64), (64, 96)]
    for index, (width, height) in enumerate(sizes):
        write_dng(dataset_directory / f"raw/t{index}.dng", rng.integers(0, 4096, (height, width)))
    images = [(f"t{index}.dng", *size) for index, size in enumerate(sizes)]
    boxes = [(index, index % 3, [8, 9, 40, 41]) for index in (0, 0, 1, 2, 3, 4)]
    (dataset_directory / "train.json").write_text(json.dumps(make_coco_labels(images, boxes)))


def assert_moved_run_resumes_exactly(run_directory, arguments):
    """Move and resume an unfinished run, and compare it with an uninterrupted one."""
    assert not (run_directory / "model_final.pth").exists()
    moved_run = run_directory.rename(run_directory.with_name("moved"))
    reference_run = run_directory.with_name("reference")
    assert "pass --resume" in run_cli_expecting_error("train", "--output", moved_run, *arguments)
    run_cli("train", "--output", moved_run, "--resume", *arguments)
    run_cli("train", "--output", reference_run, *arguments)
    assert_equal_final_weights(moved_run, reference_run)


@pytest.mark.parametrize(
    "case_overrides",
    [
        "INPUT.RAW.PATCH_SIZE 48 INPUT.RAW.RELIGHT.PROBABILITY 0.7 TEST.EVAL_PERIOD 3",
        "INPUT.RAW.PATCH_SIZE 0 SOLVER.OPTIMIZER SGD DATALOADER.NUM_WORKERS 2",
        "MODEL.RESNETS.NORM BN TEST.PRECISE_BN.ENABLED True TEST.PRECISE_BN.NUM_ITER 1 "
        "TEST.EVAL_PERIOD 2",
    ],
    ids=["patches", "workers", "precise_bn"],
)
def test_resumed_run_equals_uninterrupted_run(tmp_path, case_overrides):
    write_mixed_orientation_dataset()
    overrides = "DATALOADER.ASPECT_RATIO_GROUPING True SOLVER.MAX_ITER 6".split()
    overrides += ["SOLVER.CHECKPOINT_PERIOD", 3, *case_overrides.split()]
    reference_run = tmp_path / "reference"
    resumed_run = tmp_path / "resumed"
    train(make_tiny_config(reference_run, *overrides, "DATALOADER.NUM_WORKERS", 0))
    with interrupt_training_at(4):
        train(make_tiny_config(resumed_run, *overrides))
    train(make_tiny_config(resumed_run, *overrides), resume=True)

    assert_equal_final_weights(resumed_run, reference_run)
    expected = compute_training_fingerprint(make_tiny_config(tmp_path / "unused", *overrides))
    assert load_final_checkpoint(resumed_run)["rawdet"]["training"]["fingerprint"] == expected


def test_killed_hub_run_resumes_exactly(tmp_path):
    arguments = make_training_arguments("hub", tmp_path)
    arguments += "SOLVER.MAX_ITER 16 SOLVER.CHECKPOINT_PERIOD 4".split()
    run_directory = tmp_path / "run"
    command = build_cli_command("train", "--output", run_directory, *arguments)
    with subprocess.Popen(command) as process:
        try:
            while not (run_directory / "last_checkpoint").exists():
                assert process.poll() is None
                time.sleep(0.01)
            process.send_signal(signal.SIGSTOP)  # holds the lock without finishing the run
            message = run_cli_expecting_error(
                "train", "--output", run_directory, "--resume", *arguments
            )
        finally:
            process.kill()
    assert "another run is training here" in message
    assert_moved_run_resumes_exactly(run_directory, arguments)


def test_interrupted_lazy_config_run_resumes_exactly(tmp_path):
    arguments = make_training_arguments("lazy", tmp_path)
    arguments += "SOLVER.MAX_ITER 6 SOLVER.CHECKPOINT_PERIOD 2".split()
    with interrupt_training_at(3):
        run_cli("train", "--output", tmp_path / "run", *arguments)
    assert_moved_run_resumes_exactly(tmp_path / "run", arguments)


def test_resume_restores_momentum_and_learning_rate(tmp_path):
    write_toy_dataset()
    run_directory = tmp_path / "run"
    overrides = "SOLVER.OPTIMIZER SGD SOLVER.MAX_ITER 9999 SOLVER.WARMUP_ITERS 500".split()
    cfg = make_tiny_config(run_directory, *overrides, "SOLVER.CHECKPOINT_PERIOD", 3)
    with interrupt_training_at(3):
        train(cfg)
    checkpoint = torch.load(run_directory / (run_directory / "last_checkpoint").read_text())
    resumed = Trainer(cfg)
    resumed.resume_or_load(True)
    assert resumed.start_iter == checkpoint["iteration"] + 1

    reference_scheduler = Trainer(cfg).scheduler
    for _ in range(resumed.start_iter):
        reference_scheduler.step()
    for _ in range(2):
        learning_rates = [group["lr"] for group in resumed.optimizer.param_groups]
        assert learning_rates == reference_scheduler.get_last_lr()
        reference_scheduler.step()
        resumed.scheduler.step()
    momentum = resumed.optimizer.state[resumed.model.frontend.lmbda]["momentum_buffer"]
    assert momentum == list(checkpoint["optimizer"]["state"].values())[-1]["momentum_buffer"] != 0


def test_recent_checkpoint_restores_random_seed(tmp_path):
    write_toy_dataset()
    overrides = "SOLVER.MAX_ITER 12 SEED -1".split()
    original_run = tmp_path / "original"
    with interrupt_training_at(11):
        train(make_tiny_config(original_run, *overrides))
    assert torch.load(original_run / "model_recent.pth")["iteration"] == 9
    copied_run = shutil.copytree(original_run, tmp_path / "copy")
    for run_directory in (original_run, copied_run):
        train(make_tiny_config(run_directory, *overrides), resume=True, evaluate=False)
    assert_equal_final_weights(copied_run, original_run)
    assert [path.name for path in original_run.glob("*.pth")] == ["model_final.pth"]


def test_resume_applies_longer_schedule_immediately(tmp_path):
    write_toy_dataset()
    short_cfg = make_tiny_config(tmp_path)
    long_cfg = make_tiny_config(tmp_path, "SOLVER.MAX_ITER", 4)
    train(short_cfg, evaluate=False)
    before = load_final_checkpoint(tmp_path)
    train(long_cfg, resume=True, evaluate=False)
    after = load_final_checkpoint(tmp_path)
    assert after["model"]["frontend.lmbda"] != before["model"]["frontend.lmbda"]
    assert read_metrics_json(tmp_path)[-1]["lr"] > 0
    assert after["rawdet"]["training"]["fingerprint"] != compute_training_fingerprint(long_cfg)
    with pytest.raises(RawError, match="has completed 4 steps, but SOLVER.MAX_ITER is 3"):
        train(short_cfg, resume=True)


def test_resume_accepts_moved_data_but_rejects_changed_data(tmp_path, monkeypatch):
    write_toy_dataset()
    run_directory = tmp_path / "run"
    train(make_tiny_config(run_directory), evaluate=False)
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path / "moved"))
    shutil.move(tmp_path / "datasets", tmp_path / "moved")
    train(make_tiny_config(run_directory, "SOLVER.MAX_ITER", 4), resume=True, evaluate=False)

    saved_config = (run_directory / "config.yaml").read_text()
    write_dng(tmp_path / "moved/toy/raw/0.dng", np.ones((64, 96)))
    with pytest.raises(RawError, match="labels or frames of toy_train have changed"):
        train(make_tiny_config(run_directory, "SOLVER.MAX_ITER", 5), resume=True)
    assert (run_directory / "config.yaml").read_text() == saved_config


def test_training_fingerprint_depends_on_settings_labels_and_weights(tmp_path):
    label_path = write_toy_dataset() / "train.json"
    weights_path = tmp_path / "initial.pth"
    weights_path.write_text("one")

    def compute_fingerprint(*overrides):
        cfg = make_tiny_config(tmp_path, "MODEL.WEIGHTS", str(weights_path), *overrides)
        return compute_training_fingerprint(cfg)

    fingerprints = [compute_fingerprint()]
    irrelevant_overrides = "OUTPUT_DIR x INPUT.MIN_SIZE_TEST 9 DATALOADER.NUM_WORKERS 3".split()
    irrelevant_overrides += ["MODEL.WEIGHTS", shutil.copy(weights_path, tmp_path / "copy")]
    assert compute_fingerprint(*irrelevant_overrides) == fingerprints[0]
    for override in (
        ("SEED", 2),
        ("MODEL.RPN.NMS_THRESH", 0.1),
        ("TEST.PRECISE_BN.ENABLED", True),
        ("DATALOADER.FILTER_EMPTY_ANNOTATIONS", False),
        ("MODEL.FRONTEND.OPTIONS.lmbda", 0.1),
    ):
        fingerprints.append(compute_fingerprint(*override))
    weights_path.write_text("two")
    fingerprints.append(compute_fingerprint())
    label_path.write_text(label_path.read_text().replace("40]", "39]"))
    fingerprints.append(compute_fingerprint())
    assert len(set(fingerprints)) == len(fingerprints)


def test_complete_trainer_state_fills_only_missing_entries():
    initial = {"iteration": 0, "seed": 5, "loop": {"optimizer": {"step": 0}, "scale": 8}}
    saved = {"iteration": 3, "loop": {"optimizer": {"step": 4}}}
    expected = {"iteration": 3, "seed": 5, "loop": {"optimizer": {"step": 4}, "scale": 8}}
    assert complete_trainer_state(saved, initial) == expected
