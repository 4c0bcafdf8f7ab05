"""Stopping a command between two frames on Ctrl-C or SIGTERM."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_received_signals: list[int] = []


@contextmanager
def defer_stop_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until `raise_if_stop_requested` is called or the block ends.

    An exception at an arbitrary point could separate an image from its journal record, or leave a
    lock of the `threading` module held. A second Ctrl-C kills the process at once. A second
    SIGTERM does not, since `timeout` sends two. Use this in the main thread only.
    """

    def record_signal(signal_number: int, frame: object) -> None:
        _received_signals.append(signal_number)
        if signal_number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    original_handlers = {
        signal_number: signal.signal(signal_number, record_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(signal_number) != signal.SIG_IGN
    }
    try:
        yield
        raise_if_stop_requested()
    finally:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler)
        _received_signals.clear()


def raise_if_stop_requested() -> None:
    """Raise `KeyboardInterrupt` after a deferred SIGINT, or `SystemExit(143)` after a SIGTERM."""
    if signal.SIGINT in _received_signals:
        raise KeyboardInterrupt
    if _received_signals:
        raise SystemExit(128 + signal.SIGTERM)
