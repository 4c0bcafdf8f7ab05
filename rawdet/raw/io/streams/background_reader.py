"""Iterating over a blocking source without blocking Ctrl-C, and dropping its stale items."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator

from rawdet.utils.signals import raise_if_stop_requested

_SIGNAL_POLL_SECONDS = 0.1


class BackgroundReader[Item]:
    """Advances an iterator in a daemon thread. It buffers at most one item.

    Args:
        items: the source. Its `__next__` may block indefinitely. It must not yield None.
        drop_stale: if True, the source is read continuously, and each item replaces the buffered
            one. Otherwise an item is read only when the consumer requests it.
    """

    def __init__(self, items: Iterator[Item], drop_stale: bool = False) -> None:
        self._items = items
        self._drop_stale = drop_stale
        self._condition = threading.Condition()
        self._buffered_item: Item | None = None
        self._error: BaseException | None = None
        self._is_requested = False
        self._is_finished = False

    def __iter__(self) -> Generator[Item]:
        """Yield the items, and then raise the source's exception, if it had one."""
        threading.Thread(target=self._read_items, daemon=True).start()
        try:
            while (item := self._wait_for_item()) is not None:
                yield item
        finally:
            self._finish()
        if self._error:
            raise self._error

    def _wait_for_item(self) -> Item | None:
        with self._condition:
            self._is_requested = True
            self._condition.notify_all()
            while self._buffered_item is None and not self._is_finished:
                raise_if_stop_requested()
                self._condition.wait(_SIGNAL_POLL_SECONDS)
            raise_if_stop_requested()
            item = self._buffered_item
            self._buffered_item = None
            return item

    def _read_items(self) -> None:
        try:
            while self._wait_for_request() and (item := next(self._items, None)) is not None:
                with self._condition:
                    self._buffered_item = item
                    self._is_requested = False
                    self._condition.notify_all()
        except BaseException as error:  # re-raised in the consumer's thread
            self._error = error
        finally:
            self._finish()

    def _wait_for_request(self) -> bool:
        """Block until another item should be read. Return False if the consumer has stopped."""
        with self._condition:
            self._condition.wait_for(
                lambda: self._drop_stale or self._is_requested or self._is_finished
            )
            return not self._is_finished

    def _finish(self) -> None:
        with self._condition:
            self._is_finished = True
            self._condition.notify_all()
