"""`RawError`, and context managers that convert other exceptions to it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

StrPath = str | PathLike[str]

_TRACEBACK_HEADER = "Traceback (most recent call last):\n"
# Stack frames are indented, so the first unindented line contains the exception.
_EXCEPTION_LINE = re.compile(r"^(?P<type_name>[^\s:]+):?(?P<message>.*)", re.MULTILINE | re.DOTALL)

_PACKAGES_BY_EXTRA = {
    "export": ("onnx", "onnxruntime", "openvino"),
    "openvino": ("openvino",),
    "runtime": ("onnxruntime",),
    "hub": ("huggingface_hub", "timm", "torch", "torchvision", "transformers"),
    "ray": ("ray",),
    "ros": ("rosbags",),
}
# A hint names packages, so that it works however rawdet was installed. The last extra has priority.
_INSTALL_HINTS = {
    **dict.fromkeys(("detectron2", "fvcore", "omegaconf"), "docs/install.md says how to get it"),
    **{
        package: f"run `pip install {' '.join(packages)}` (rawdet's [{extra}] extra)"
        for extra, packages in _PACKAGES_BY_EXTRA.items()
        for package in packages
    },
}


class RawError(Exception):
    """Raised for invalid input, such as an unreadable file, bad labels or a bad setting.

    The message is one line that names the file or setting and the cause. The command line prints
    it without a traceback.

    Args:
        message: the error message. Multiple lines are joined.
        position: see the attribute.

    Attributes:
        position: if `Detector.stream` raised the error, the zero-based index of the frame that
            failed. Otherwise None.
    """

    def __init__(self, message: str, position: int | None = None) -> None:
        # A DataLoader re-raises a worker's error as `type(error)(traceback_text)`.
        remote_message = extract_remote_error_message(message, type(self))
        super().__init__(remote_message or _join_lines(message))
        self.position = position


def extract_remote_error_message(text: str, error_type: type[BaseException]) -> str | None:
    """Recover an exception's message from the traceback text that another process sent.

    Args:
        text: such as `str(error)` of an error that a DataLoader re-raised from a worker, or of
            `torch.multiprocessing.ProcessRaisedException`.
        error_type: the expected exception class. Its subclasses match too.

    Returns:
        The message of the last exception in `text`, on one line. None if `text` holds no
        traceback, or if that exception is not an `error_type`.
    """
    _, header, traceback_body = text.rpartition(_TRACEBACK_HEADER)
    match = _EXCEPTION_LINE.search(traceback_body) if header else None
    if match is None or match["type_name"] not in _iterate_type_names(error_type):
        return None
    return _join_lines(match["message"].strip())


def _iterate_type_names(error_type: type[BaseException]) -> Iterator[str]:
    """Yield the names that a traceback prints for `error_type` and its subclasses."""
    if error_type.__module__ in ("builtins", "__main__"):
        yield error_type.__qualname__
    else:
        yield f"{error_type.__module__}.{error_type.__qualname__}"
    for subclass in error_type.__subclasses__():
        yield from _iterate_type_names(subclass)


def _join_lines(text: str) -> str:
    return " ".join(line.strip() for line in text.splitlines())


@contextmanager
def wrap_errors(
    source: object, description: str = "", *error_types: type[BaseException]
) -> Iterator[None]:
    """Convert an `OSError`, or any of `error_types`, to a `RawError`.

    Args:
        source: the prefix of the message, usually a file's path.
        description: what an exception of `error_types` means, such as "malformed JSON".
        *error_types: further exception classes to convert.
    """
    try:
        yield
    except RawError:
        raise
    except OSError as error:
        raise RawError(f"{source}: {error.strerror or error}") from error
    except error_types as error:
        reason = f"{description} ({error})" if description else error
        raise RawError(f"{source}: {reason}") from error


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prepend `source`, such as a file's path, to the message of a `RawError`."""
    try:
        yield
    except RawError as error:
        raise type(error)(f"{source}: {error}", error.position) from error


@contextmanager
def wrap_import_errors() -> Iterator[None]:
    """Convert a missing optional dependency to a `RawError` with installation instructions."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _INSTALL_HINTS:
            raise
        raise RawError(f"{error.name} is not installed; {_INSTALL_HINTS[error.name]}") from error
