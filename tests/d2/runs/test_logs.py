"""Importing rawdet and training leave the host program's logging unchanged."""

import logging
import sys

from rawdet.d2.config import load_config
from rawdet.d2.train import train
from tests.support.helpers import TINY_MODEL_OVERRIDES, run_subprocess, write_toy_dataset


def test_train_restores_logger_state(tmp_path, monkeypatch):
    write_toy_dataset()
    logger = logging.getLogger("detectron2")
    handlers = [logging.NullHandler()]
    monkeypatch.setattr(logger, "handlers", list(handlers))
    initial_state = logger.level, logger.propagate
    results = train(load_config("quick", [*TINY_MODEL_OVERRIDES, "OUTPUT_DIR", str(tmp_path)]))
    assert (logger.handlers, logger.level, logger.propagate) == (handlers, *initial_state)
    assert "AP" in results["bbox"]
    assert "Starting training" in (tmp_path / "log.txt").read_text()


def test_import_changes_no_warning_filter_or_logger():
    code = """
import logging, warnings, detectron2.engine
loggers = [logging.getLogger(name) for name in ("", "iopath", "detectron2.engine.train_loop")]
def get_state():
    logger_states = [(logger.level, logger.handlers, logger.filters) for logger in loggers]
    return repr([warnings.filters, logger_states])
initial_state = get_state()
import rawdet.d2.train
assert get_state() == initial_state
"""
    result = run_subprocess([sys.executable, "-c", code])
    assert result.returncode == 0, result.stderr
