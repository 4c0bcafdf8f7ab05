"""Ordered, thread-based parallel maps with bounded memory, and progress bars."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from tqdm import tqdm

from rawdet.utils.errors import RawError


def count_available_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_compute_threads() -> int:
    """Return the thread count for inference: the available cores, limited by OMP_NUM_THREADS."""
    core_count = count_available_cores()
    # The variable may list one count for each nesting level.
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(core_count, int(limit) or core_count) if limit.isdecimal() else core_count


def make_progress_bar(
    item_count: int, label: str, unit: str, enabled: bool = True, completed_count: int = 0
) -> tqdm[Any]:
    """Create a progress bar that appears only after half a second.

    Args:
        item_count: the number of items.
        label: the text before the bar.
        unit: the name of one item, such as "file".
        enabled: False hides the bar.
        completed_count: the number of items already done.
    """
    # Each update adds a line if stderr is redirected to a file.
    min_interval_seconds = 0.1 if sys.stderr.isatty() else 10
    return tqdm(
        total=item_count,
        initial=completed_count,
        desc=label,
        unit=unit,
        delay=0.5,
        mininterval=min_interval_seconds,
        disable=not enabled,
    )


def prefetch_results[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    worker_count: int,
    buffer_size: int = 0,
) -> Generator[Result]:
    """Yield `function(item)` for each item in order, computing later results in threads.

    Threads suffice, since LibRaw, OpenCV and NumPy release the GIL. Each item has its own thread,
    which ends without being told to, so neither an abandoned generator nor Ctrl-C leaves a thread
    that blocks the interpreter's exit.

    Args:
        function: called once for each item.
        items: the inputs. If iterating over them raises, the earlier results are yielded first.
        worker_count: the maximum number of concurrent calls.
        buffer_size: the number of items to prefetch in addition to `worker_count`.
    """
    worker_semaphore = threading.Semaphore(worker_count)
    stop_event = threading.Event()
    pending: deque[tuple[threading.Thread, Future[Result]]] = deque()

    def run_item(item: Item, future: Future[Result]) -> None:
        with worker_semaphore:
            try:
                if not stop_event.is_set():
                    future.set_result(function(item))
            except BaseException as error:  # re-raised in the caller's thread
                future.set_exception(error)

    iteration_errors: list[Exception] = []

    def iterate_until_error() -> Iterator[Item]:
        try:
            yield from items
        except Exception as error:  # re-raised after the earlier results are yielded
            iteration_errors.append(error)

    try:
        for item in iterate_until_error():
            future: Future[Result] = Future()
            thread = threading.Thread(target=run_item, args=(item, future))
            thread.start()
            pending.append((thread, future))
            if len(pending) > worker_count + buffer_size:
                yield _wait_for_result(*pending.popleft())
        while pending:
            yield _wait_for_result(*pending.popleft())
        if iteration_errors:
            raise iteration_errors[0]
    finally:
        stop_event.set()
        for thread, _ in pending:
            thread.join()


def _wait_for_result[Result](thread: threading.Thread, future: Future[Result]) -> Result:
    thread.join()
    return future.result()


def consume_in_background[Item](function: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `function` on each of `items` in order, in one thread, while the next is produced."""
    with ThreadPoolExecutor(1) as executor:
        previous_future = executor.submit(lambda: None)
        for item in items:
            previous_future.result()
            previous_future = executor.submit(function, item)  # type: ignore[arg-type]
        previous_future.result()


def map_with_progress[Item, Result](
    function: Callable[[Item], Result], items: Collection[Item], label: str, worker_count: int = 0
) -> Generator[tuple[Item, Result | RawError]]:
    """Yield each item in order with its result or its `RawError`, and show a progress bar.

    Args:
        function: called once for each item, in a thread. Other exceptions propagate.
        items: the inputs, usually files.
        label: the text before the progress bar.
        worker_count: the number of threads, or 0 for one per core, up to 16.
    """
    worker_count = worker_count or min(count_available_cores(), 16)

    def run_item(item: Item) -> tuple[Item, Result | RawError]:
        try:
            return item, function(item)
        except RawError as error:
            # A copy has no traceback, which would keep arrays alive.
            return item, type(error)(str(error), error.position)

    results = prefetch_results(run_item, items, worker_count, worker_count)
    with make_progress_bar(len(items), label, "file") as progress_bar, closing(results):
        for result in results:
            yield result
            progress_bar.update()


def skip_errors[Item, Result](
    results: Iterable[tuple[Item, Result | RawError]], error_messages: list[str]
) -> Iterator[tuple[Item, Result]]:
    """Yield the successful `results`, and append each error's message to `error_messages`."""
    for item, result in results:
        if isinstance(result, RawError):
            error_messages.append(str(result))
        else:
            yield item, result
