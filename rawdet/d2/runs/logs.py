"""A run's log, metrics and TensorBoard events."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from detectron2.utils.events import EventWriter, TensorboardXWriter, get_event_storage

from rawdet.d2.runs.paths import METRICS_FILE_NAME, open_run_directory
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.output_directory import OutputDirectory

FRONTEND_SCALAR_PREFIX = "frontend/"
_SETTINGS_CHANGE_KEY = "new_settings"
_SMOOTHING_WINDOW_SIZE = 20
_MAX_PRINTED_SCALARS = 16


@contextmanager
def redirect_logging(
    output_directory: OutputDirectory, file_name: str, log_to_stdout: bool
) -> Iterator[None]:
    """Redirect the loggers of Detectron2, fvcore and rawdet to a file, and restore them on exit.

    Args:
        output_directory: the run directory.
        file_name: the log file's path, relative to the directory. Lines are appended to it.
        log_to_stdout: whether to print the log too.
    """
    handlers: list[logging.Handler] = [_LogFileHandler(output_directory, file_name)]
    if log_to_stdout:
        handlers.append(logging.StreamHandler(sys.stdout))
    for handler in handlers:
        handler.setFormatter(
            logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s", "%m/%d %H:%M:%S")
        )
    loggers = [logging.getLogger(library) for library in ("detectron2", "fvcore", "rawdet")]
    saved_states = [(logger.handlers, logger.propagate, logger.level) for logger in loggers]
    for logger in loggers:
        logger.handlers = list(handlers)
        logger.propagate = False
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger, (saved_handlers, propagate, level) in zip(loggers, saved_states, strict=True):
            logger.handlers = saved_handlers
            logger.propagate = propagate
            logger.setLevel(level)


class _LogFileHandler(logging.Handler):
    """Raises if a write fails, whereas `FileHandler` prints a traceback for every record."""

    def __init__(self, output_directory: OutputDirectory, file_name: str) -> None:
        super().__init__()
        self._output_directory = output_directory
        self._file_name = file_name

    def emit(self, record: logging.LogRecord) -> None:
        is_handling_exception = sys.exception() is not None
        try:
            self._output_directory.append_to_log(self._file_name, self.format(record) + "\n")
        except RawError:
            if not is_handling_exception:  # do not mask the original exception
                raise


class MetricsWriter(EventWriter):
    """Writes metrics.json in the format of Detectron2's `JSONWriter`, through the manifest."""

    def __init__(self, run_directory: str) -> None:
        self._run_directory = run_directory
        self._last_iteration = -1

    def write(self) -> None:
        """Append one JSON line for each iteration that has new scalars."""
        scalars = get_event_storage().latest_with_smoothing_hint(_SMOOTHING_WINDOW_SIZE)
        entries: dict[int, dict[str, float]] = {}
        for name, (value, iteration) in scalars.items():
            if iteration > self._last_iteration:
                entries.setdefault(iteration, {"iteration": iteration})[name] = value
        if entries:
            self._last_iteration = max(entries)
            text = "".join(
                json.dumps(entries[iteration], sort_keys=True) + "\n"
                for iteration in sorted(entries)
            )
            open_run_directory(self._run_directory).append_to_log(METRICS_FILE_NAME, text)


def record_settings_change(output_directory: OutputDirectory, iteration: int) -> None:
    """Mark the scores in an existing metrics.json as belonging to a previous config.

    Args:
        output_directory: the run directory.
        iteration: the first iteration that uses the new config.
    """
    if output_directory.owns_log(METRICS_FILE_NAME):
        marker = json.dumps({"iteration": iteration, _SETTINGS_CHANGE_KEY: 1})
        output_directory.append_to_log(METRICS_FILE_NAME, marker + "\n")


def read_metrics(run_directory: Path) -> dict[str, dict[int, float]]:
    """Read metrics.json as {name: {iteration: value}}, without what a config change invalidated."""
    path = run_directory / METRICS_FILE_NAME
    with wrap_errors(path):
        lines = path.read_bytes().splitlines() if path.exists() else []
    metrics: dict[str, dict[int, float]] = {}
    for line in lines:
        with suppress(ValueError, KeyError, TypeError):  # a killed process can truncate a line
            entry = json.loads(line)
            iteration = entry["iteration"]
            if _SETTINGS_CHANGE_KEY in entry:
                metrics = _drop_stale_metrics(metrics, iteration)
                continue
            for name, value in entry.items():
                # A resumed run repeats some iterations. The last value wins.
                metrics.setdefault(name, {})[iteration] = value
    return metrics


def _drop_stale_metrics(
    metrics: dict[str, dict[int, float]], start_iteration: int
) -> dict[str, dict[int, float]]:
    """Return `metrics` without box scores, and without values from `start_iteration` on."""
    valid_metrics = {}
    for name, history in metrics.items():
        if "bbox/" in name:
            continue
        valid_history = {
            iteration: value for iteration, value in history.items() if iteration < start_iteration
        }
        if valid_history:
            valid_metrics[name] = valid_history
    return valid_metrics


class TensorboardWriter(EventWriter):
    """Wraps Detectron2's `TensorboardXWriter`, and reports a failed write as a `RawError`.

    Each start of a run creates a new event file, so no file is overwritten.
    """

    def __init__(self, run_directory: str) -> None:
        self._run_directory = run_directory

    @cached_property
    def _writer(self) -> EventWriter:
        return TensorboardXWriter(self._run_directory)

    def write(self) -> None:
        """Write the new scalars, images and histograms."""
        with wrap_errors(self._run_directory):
            self._writer.write()

    def close(self) -> None:
        """Flush and close the event file."""
        with wrap_errors(self._run_directory):
            self._writer.close()


class FrontendMetricPrinter(EventWriter):
    """Logs the front-end's scalars, which Detectron2's `CommonMetricPrinter` omits."""

    def write(self) -> None:
        """Log the latest values on one line."""
        fields = [
            f"{name}: {value:.5g}"
            for name, (value, _) in get_event_storage().latest().items()
            if FRONTEND_SCALAR_PREFIX in name
        ]
        if fields:
            logging.getLogger(__name__).info("  ".join(fields[:_MAX_PRINTED_SCALARS]))
