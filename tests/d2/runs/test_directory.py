"""Training and evaluation overwrite only rawdet's unedited files, even when the disk is full."""

import contextlib
import io
import re
import resource
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from rawdet import RawError
from rawdet.d2.runs.directory import lock_run_directory, record_training_start
from rawdet.d2.runs.paths import open_run_directory
from rawdet.utils.output_directory import MANIFEST_FILE_NAME
from tests.support.helpers import (
    TINY_MODEL_OVERRIDES,
    build_cli_command,
    read_metrics_json,
    run_cli,
    run_cli_expecting_error,
    run_subprocess,
    write_dng,
    write_toy_dataset,
)
from tests.support.training import make_tiny_config


def build_train_arguments(run_directory, *overrides):
    options = ["--config-file", "quick"]
    return [*options, *TINY_MODEL_OVERRIDES, "OUTPUT_DIR", run_directory, *overrides]


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk. Standard output is redirected, since pytest captures it in a file."""
    initial_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, initial_limits[1]))
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, initial_limits)


@pytest.fixture(scope="module")
def run_template(tmp_path_factory):
    """A run that was trained for 3 iterations and then evaluated with --eval-only."""
    root = tmp_path_factory.mktemp("run_template")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAWDET_CACHE", str(root / "cache"))
        monkeypatch.setenv("DETECTRON2_DATASETS", str(root / "datasets"))
        write_toy_dataset()
        run_cli("train", *build_train_arguments(root / "run"))
        run_cli("train", "--eval-only", "--resume", *build_train_arguments(root / "run"))
    return root / "run"


@pytest.fixture
def run(run_template, tmp_path):
    write_toy_dataset()
    return shutil.copytree(run_template, tmp_path / "run")


@pytest.mark.parametrize(
    "name",
    "config.yaml metrics.json log.txt last_checkpoint diverged.txt model_final.pth "
    "model_0000001.pth inference/coco_instances_results.json "
    "inference/instances_predictions.pth".split(),
)
def test_train_does_not_overwrite_user_file(tmp_path, name):
    write_toy_dataset()
    user_path = tmp_path / "run" / name
    user_path.parent.mkdir(parents=True)
    user_path.write_text("user data\n")
    for flags in ([], ["--resume"]):
        message = run_cli_expecting_error("train", *flags, *build_train_arguments(tmp_path / "run"))
        assert str(tmp_path / "run") in message
        assert user_path.read_text() == "user data\n"


def test_edited_run_files_are_not_overwritten(run):
    evaluate_arguments = ["train", "--eval-only", "--resume", *build_train_arguments(run)]
    extend_arguments = ["train", "--resume", *build_train_arguments(run, "SOLVER.MAX_ITER", 4)]
    for name, arguments in (
        ("eval/config.yaml", evaluate_arguments),
        ("eval/log.txt", evaluate_arguments),
        ("inference/coco_instances_results.json", evaluate_arguments),
        ("config.yaml", extend_arguments),
        ("metrics.json", extend_arguments),
    ):
        original_text = (run / name).read_text()
        (run / name).write_text("# edited\n" + original_text)
        message = run_cli_expecting_error(*arguments)
        assert f"{name}: would be overwritten, but has changed" in message
        assert (run / name).read_text() == "# edited\n" + original_text
        (run / name).write_text(original_text)

    saved_text = (run / "config.yaml").read_text()
    edited_text = "# edited\n" + saved_text.replace("MAX_ITER: 3", "MAX_ITER: 4")
    (run / "config.yaml").write_text(edited_text)
    run_cli("train", "--resume", "--config-file", run / "config.yaml")
    assert (run / "config.yaml").read_text() == edited_text
    assert torch.load(run / "model_final.pth")["iteration"] == 3


def test_run_without_manifest_is_recognized_by_content(run):
    evaluate_arguments = ["train", "--eval-only", "--resume", *build_train_arguments(run)]
    (run / MANIFEST_FILE_NAME).unlink()
    logs = {name: (run / name).read_text() for name in ("log.txt", "eval/log.txt", "metrics.json")}
    run_cli(*evaluate_arguments)
    run_cli("train", "--resume", *build_train_arguments(run, "SOLVER.MAX_ITER", 4))
    for name, original_text in logs.items():
        assert (run / name).read_text().startswith(original_text)
        assert (run / name).read_text() != original_text

    # As if the run had been killed before its final checkpoint.
    for name in (MANIFEST_FILE_NAME, "model_final.pth", "last_checkpoint"):
        (run / name).unlink()
    run_cli("train", *build_train_arguments(run))


def test_full_disk_error_names_file_and_preserves_run(run):
    extend_arguments = ["train", "--resume", *build_train_arguments(run, "SOLVER.MAX_ITER", 4)]
    checkpoint_bytes = (run / "model_final.pth").read_bytes()
    original_metrics = read_metrics_json(run)
    for name, max_bytes in (
        ("log.txt", (run / "log.txt").stat().st_size + 10),
        ("model_final.pth", len(checkpoint_bytes) // 2),
    ):
        with limit_file_size(max_bytes):
            message = run_cli_expecting_error(*extend_arguments)
        assert message.startswith(f"rawdet: {run / name}: File too large; free some space")
        assert (run / "model_final.pth").read_bytes() == checkpoint_bytes
        assert not list(run.glob(".*partial"))
    run_cli(*extend_arguments)
    assert read_metrics_json(run)[: len(original_metrics)] == original_metrics
    assert torch.load(run / "model_final.pth")["iteration"] == 3


def test_full_disk_in_tensorboard_thread_prints_one_line(tmp_path):
    dataset_directory = write_toy_dataset()
    for index in range(4):  # noise, so that the logged images compress poorly
        pixels = np.random.default_rng(index).integers(0, 4096, (64, 96 - 8 * (index % 2)))
        write_dng(dataset_directory / f"raw/{index}.dng", pixels)
    arguments = build_train_arguments(tmp_path / "run", "VIS_PERIOD", 1, "SOLVER.MAX_ITER", 999)
    set_size_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    # In a subprocess, to capture what the writer thread and the interpreter's exit print.
    result = run_subprocess(build_cli_command("train", *arguments), preexec_fn=set_size_limit)
    # On a slow machine, the progress bar appears before the error.
    errors = re.sub(r"\A(\ntrain: .*)+\n", "", result.stderr)
    assert errors.startswith(f"rawdet: {tmp_path / 'run'}: File too large; free some space")
    assert errors.count("\n") == 1
    assert "Traceback" not in result.stdout


@pytest.mark.parametrize(
    ("iteration", "has_deleted_checkpoint", "is_protected"),
    [(4, True, True), (4, False, False), (-1, True, False)],
)
def test_selected_checkpoint_alone_is_kept_unless_the_run_had_only_started(
    tmp_path, iteration, has_deleted_checkpoint, is_protected
):
    output_directory = open_run_directory(tmp_path)
    with output_directory.write_atomically("model_selected.pth") as path:
        torch.save({"model": {}, "iteration": iteration}, path)
    if has_deleted_checkpoint:
        output_directory.write_text("last_checkpoint", "model_final.pth")
        (tmp_path / "last_checkpoint").unlink()
    expectation = pytest.raises(RawError, match="already holds a run")
    cfg = make_tiny_config(tmp_path)
    with (
        expectation if is_protected else contextlib.nullcontext(),
        lock_run_directory(cfg, resume=False, evaluate=False),
    ):
        record_training_start(cfg, 0)
    assert (tmp_path / "model_selected.pth").exists() == is_protected
