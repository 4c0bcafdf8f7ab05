"""Detectron2 runs of released versions open, resume and are reused. Never rewrite the fixtures."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from detectron2.config import get_cfg
from torch.optim.optimizer import register_optimizer_step_post_hook

from rawdet.cli import main
from rawdet.d2 import register_raw_dataset
from tests.support.helpers import RELEASE_0_2_DIRECTORY, run_cli, write_toy_dataset
from tests.support.released_fixtures import (
    FIXTURE_ROOT,
    assert_adapt_reuses_output,
    assert_released_boxes,
    assert_rerun_replaces_output,
    enter_fixture_copy,
    get_released_arguments,
    read_json,
)

# Relative to the norm of the weight update. A lost optimizer state or another batch gives far more.
UPDATE_TOLERANCE = 0.02

requires_released_detectron2 = pytest.mark.skipif(
    get_cfg().keys() - yaml.safe_load((FIXTURE_ROOT / "0.4.0/rcnn/config.yaml").read_text()).keys()
    != set(),
    reason="the fingerprint hashes every config key, and this Detectron2 has more keys than 0.6",
)


@pytest.fixture
def fixture_copy(tmp_path, monkeypatch):
    enter_fixture_copy(tmp_path, monkeypatch)


def restore_unfinished_run(name):
    """Replace the finished run `name` with its state at the interruption."""
    shutil.rmtree(name)
    Path(f"unfinished_{name}").rename(name)


def build_resume_arguments():
    command, *options = get_released_arguments("rcnn")
    return [command, "--resume", *options]


def assert_same_update(actual_path, expected_path, initial_path):
    """Assert that two checkpoints differ by a small fraction of the update since `initial_path`."""
    actual, expected, initial = (
        torch.load(path)["model"] for path in (actual_path, expected_path, initial_path)
    )
    assert list(actual) == list(expected)
    # Without batch-norm statistics, which change far more than the parameters and would mask them.
    keys = [key for key in initial if not re.search("running_(mean|var)|num_batches_tracked", key)]
    error = torch.cat([(actual[key] - expected[key]).flatten() for key in keys]).norm()
    update = torch.cat([(expected[key] - initial[key]).flatten() for key in keys]).norm()
    assert error < UPDATE_TOLERANCE * update


@pytest.mark.parametrize(
    ("version", "model"),
    [
        ("0.2.0", "adaptive"),
        ("0.2.0", "denoise_luma"),
        ("0.2.0", "yeo_johnson"),
        ("0.2.0", "rgb"),
        ("0.2.0", "rgb/model_final.pth"),
        ("0.4.0", "rcnn"),
        ("0.4.0", "hub"),
        ("0.4.0", "adapted_rcnn"),
        ("0.7.0", "frozen_hub"),
    ],
)
def test_run_gives_released_boxes(tmp_path, version, model):
    assert_released_boxes(FIXTURE_ROOT / version / model, version, Path(model).parts[0], tmp_path)


def test_0_2_0_run_resumes(tmp_path):
    dataset_directory = write_toy_dataset()
    for split in ("train", "val"):
        register_raw_dataset(
            f"scenes_{split}", dataset_directory / f"{split}.json", dataset_directory / "raw"
        )
    run = shutil.copytree(RELEASE_0_2_DIRECTORY / "adaptive", tmp_path / "run")
    original_metrics = (run / "metrics.json").read_text()
    overrides = ["OUTPUT_DIR", run, "SOLVER.MAX_ITER", 202]
    run_cli("train", "--resume", "--config-file", run / "config.yaml", *overrides)
    checkpoint = torch.load(run / "model_final.pth")
    assert checkpoint["iteration"] == 201
    step_counts = [int(state["step"]) for state in checkpoint["optimizer"]["state"].values()]
    assert set(step_counts[:-1]) == {202}
    assert step_counts[-1] == 2  # the local tone mapping parameter, which 0.2.0 lacks
    assert (run / "metrics.json").read_text().startswith(original_metrics)


def test_unfinished_run_resumes_to_released_weights(fixture_copy):
    restore_unfinished_run("rcnn")
    main(build_resume_arguments())
    expected_path = FIXTURE_ROOT / "0.4.0/rcnn/model_final.pth"
    assert_same_update("rcnn/model_final.pth", expected_path, "rcnn/model_0000003.pth")
    actual = torch.load("rcnn/model_final.pth")
    expected = torch.load(expected_path)
    assert actual["iteration"] == expected["iteration"] == 5
    for key in ("data", "start"):
        assert actual["rawdet"]["training"][key] == expected["rawdet"]["training"][key]


def test_unfinished_run_rejects_changed_sensor_config(fixture_copy):
    restore_unfinished_run("rcnn")
    path = Path("datasets/bare/raw/sensor.yaml")
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"black": 100}))
    with pytest.raises(SystemExit, match="bare_train"):
        main(build_resume_arguments())


def test_hub_run_resumes(fixture_copy):
    command, *options = get_released_arguments("hub")
    main([command, "--resume", *options, "SOLVER.MAX_ITER", "3"])
    checkpoint = torch.load("hub/model_final.pth")
    assert checkpoint["iteration"] == 2
    assert {int(state["step"]) for state in checkpoint["optimizer"]["state"].values()} == {3}


@requires_released_detectron2
def test_adapt_reuses_released_run(fixture_copy):
    assert_adapt_reuses_output("adapted_rcnn")


@requires_released_detectron2
def test_unfinished_adapt_run_resumes_to_released_weights(fixture_copy):
    restore_unfinished_run("adapted_rcnn")
    step_calls = []
    with register_optimizer_step_post_hook(lambda *_: step_calls.append(None)):
        main(get_released_arguments("adapted_rcnn"))
    assert len(step_calls) == 2  # of 4
    assert_same_update(
        "adapted_rcnn/model_final.pth",
        FIXTURE_ROOT / "0.4.0/adapted_rcnn/model_final.pth",
        RELEASE_0_2_DIRECTORY / "adaptive/model_final.pth",
    )


@requires_released_detectron2
def test_compare_reuses_released_run(fixture_copy):
    checkpoint_path = Path("comparison/yeo_johnson/seed0/model_final.pth")
    modification_time = checkpoint_path.stat().st_mtime_ns
    released_paths = set(Path("comparison").rglob("*"))
    (expected,) = read_json(checkpoint_path.with_name("scores.json"))["exposures"]
    assert_rerun_replaces_output("comparison")
    assert checkpoint_path.stat().st_mtime_ns == modification_time
    assert released_paths <= set(Path("comparison").rglob("*"))
    (actual,) = read_json(checkpoint_path.with_name("scores.json"))["exposures"]
    size_prefixes = ("APs", "APm", "APl")  # 0.4.0 stored no AP by size
    scores = {key: ap for key, ap in actual["scores"].items() if not key.startswith(size_prefixes)}
    assert scores == pytest.approx(expected["scores"], abs=0.01, nan_ok=True)


@pytest.mark.parametrize("file_name", ["float16.onnx", "curve.csv"])
def test_export_replaces_released_file(fixture_copy, file_name):
    assert_rerun_replaces_output(file_name)
