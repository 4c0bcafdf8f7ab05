"""Wrappers that isolate the calling process from the side effects of third-party decoders."""

from __future__ import annotations

import logging
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import tifffile

_DECODER_MESSAGE_PATTERN = re.compile(
    rb"[^\r\n]*: (Unexpected end of file|data corrupted at \d+)\r?\n"  # LibRaw
    rb"|(libpng (error|warning)|\[( WARN|ERROR):\d+@).*\n+"  # OpenCV
)

_is_reading_tiff = ContextVar("is_reading_tiff", default=False)


def run_in_new_thread[T](function: Callable[[], T]) -> T:
    """Call `function` in a new thread and return its result.

    Use this for LibRaw calls that may use OpenMP. A forked worker inherits the calling thread's
    OpenMP pool without the pool's threads, and deadlocks on it. A new thread creates a new pool.
    """
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def _should_emit_record(record: logging.LogRecord) -> bool:
    return not _is_reading_tiff.get()


@contextmanager
def open_tiff(path: Path) -> Iterator[tifffile.TiffFile]:
    """Open a TIFF file, and suppress tifffile's log messages in this thread while it is open."""
    log_filters = logging.getLogger("tifffile").filters
    token = _is_reading_tiff.set(True)
    # `addFilter` skips duplicates, but each concurrent reader must add and remove one entry.
    log_filters.append(_should_emit_record)
    try:
        with tifffile.TiffFile(path) as tiff:
            yield tiff
    finally:
        log_filters.remove(_should_emit_record)
        _is_reading_tiff.reset(token)


class _StderrFilter:
    """Suppresses the messages that LibRaw and OpenCV print about a damaged file.

    This redirects file descriptor 2, which all threads and new child processes share. The filter
    is therefore disabled by default, and only the command line, which owns its process, enables it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_call_count = 0
        self._is_enabled = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_after_fork)

    def _reset_after_fork(self) -> None:
        if self._active_call_count:
            os.dup2(self._original_stderr, 2)
        self._lock = threading.Lock()
        self._active_call_count = 0

    @contextmanager
    def enable_filter(self) -> Iterator[None]:
        """Enable the filter inside the block, so that a damaged file gives only a `RawError`."""
        was_enabled = self._is_enabled
        self._is_enabled = True
        try:
            yield
        finally:
            self._is_enabled = was_enabled

    @contextmanager
    def filter_stderr(self) -> Iterator[None]:
        """Remove decoder messages from stderr inside the block, if the filter is enabled."""
        if not self._is_enabled:
            yield
            return
        with self._lock:
            if not self._active_call_count:
                self._capture_file = tempfile.TemporaryFile()  # noqa: SIM115
                self._forwarded_byte_count = 0
                self._original_stderr = os.dup(2)
                os.dup2(self._capture_file.fileno(), 2)
            self._active_call_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._active_call_count -= 1
                if not self._active_call_count:
                    os.dup2(self._original_stderr, 2)
                self._forward_other_output()
                if not self._active_call_count:
                    self._capture_file.close()
                    os.close(self._original_stderr)

    def _forward_other_output(self) -> None:
        """Write the newly captured output, except decoder messages, to the original stderr."""
        descriptor = self._capture_file.fileno()
        offset = self._forwarded_byte_count
        output = os.pread(descriptor, os.fstat(descriptor).st_size - offset, offset)
        self._forwarded_byte_count += len(output)
        with open(self._original_stderr, "wb", closefd=False) as stderr:
            stderr.write(_DECODER_MESSAGE_PATTERN.sub(b"", output))


_stderr_filter = _StderrFilter()
enable_decoder_stderr_filter = _stderr_filter.enable_filter
filter_decoder_stderr = _stderr_filter.filter_stderr
