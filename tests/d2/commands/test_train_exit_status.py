"""Tests of the exit status of `rawdet train` after bad input."""

from tests.support.helpers import TINY_MODEL_OVERRIDES, run_cli_expecting_error, write_toy_dataset


def test_train_fails_on_unreadable_frame(tmp_path):
    (write_toy_dataset(2) / "raw/1.dng").write_bytes(b"")
    overrides = [*TINY_MODEL_OVERRIDES, "SOLVER.MAX_ITER", 4, "OUTPUT_DIR", tmp_path / "out"]
    message = run_cli_expecting_error("train", "--config-file", "quick", *overrides)
    assert "1.dng: the file is empty" in message


def test_train_rejects_machine_rank_out_of_range():
    message = run_cli_expecting_error("train", "--config-file", "demo", "--machine-rank", 1)
    assert "--machine-rank must be less than --num-machines (1), got 1" in message
