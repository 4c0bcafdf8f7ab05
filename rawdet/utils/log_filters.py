"""Filters for third-party warnings and logs. They are process-wide, so only commands use them."""

from __future__ import annotations

import logging
import threading
import warnings

from rawdet.utils.errors import RawError


def _should_log_record(record: logging.LogRecord) -> bool:
    """Return False for tracebacks of errors that the command reports as a one-line message."""
    return not (record.exc_info and isinstance(record.exc_info[1], RawError | FloatingPointError))


def _report_thread_error(hook_arguments: threading.ExceptHookArgs) -> None:
    # TensorBoard's writer re-raises its error in the main thread, which reports it.
    if not type(hook_arguments.thread).__module__.startswith("tensorboard."):
        threading.__excepthook__(hook_arguments)


def install_log_filters() -> None:
    """Hide warnings that a user cannot act on, and tracebacks of errors reported elsewhere."""
    for message in (
        "pkg_resources is deprecated",
        "torch.meshgrid: in an upcoming release",
        r"`torch\.cuda\.amp\.",
        "TypedStorage is deprecated",
        "This DataLoader will create",
        r"Seems like `optimizer\.step\(\)` has been overridden",
        r"Detected call of `lr_scheduler\.step\(\)` before",
    ):
        warnings.filterwarnings("ignore", message)
    logging.getLogger("iopath").setLevel(logging.CRITICAL)
    # Detectron2's main branch triggers a warning from this logger.
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    logging.getLogger("detectron2.engine.train_loop").addFilter(_should_log_record)
    threading.excepthook = _report_thread_error
