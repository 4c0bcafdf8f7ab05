"""Time a baseline and rawdet side by side, each in its own process. Linux only."""

from __future__ import annotations

import multiprocessing
import os
import re
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

MIN_REPEATS = 3
MIN_SECONDS = 1.5
MAX_SECONDS = 10

type Case = tuple[Any, ...]
"""A set-up function of cases.py, followed by its arguments."""


class Comparison(NamedTuple):
    """One row of a table. `baseline` is None if `candidate` measures its own baseline."""

    title: str
    baseline_name: str
    baseline: Case | None
    candidate: Case


class Measurement(NamedTuple):
    """A case's median time, its peak host memory, and the baseline time that it reports, if any."""

    seconds: float
    peak_gigabytes: float
    baseline_seconds: float | None = None


class Seconds(float):
    """A duration that a timed function returns to replace its wall-clock time."""


def _measure_in_process(set_up: Callable[..., Any], *arguments: Any) -> Measurement:
    """Set up a case with an empty cache and no console output, and time it."""
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    multiprocessing.set_start_method("fork", force=True)  # for data loaders, as in a user's script
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["RAWDET_CACHE"] = cache_directory
        function = set_up(*arguments)
        for _ in range(getattr(function, "warm_up_count", 1)):
            function()
        durations: list[float] = []
        total_seconds = 0.0
        while total_seconds < (MAX_SECONDS if len(durations) < MIN_REPEATS else MIN_SECONDS):
            start = time.perf_counter()
            result = function()
            elapsed = time.perf_counter() - start
            total_seconds += elapsed
            durations.append(result if isinstance(result, Seconds) else elapsed)
    process_peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    peak_kilobytes = max(process_peak, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    baseline_seconds = getattr(function, "baseline_seconds", None)
    return Measurement(statistics.median(durations), peak_kilobytes / 2**20, baseline_seconds)


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, computed in a new interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@cache
def measure_case(case: Case) -> Measurement:
    """Time `case` in a new interpreter. Rows that share a baseline share its measurement."""
    return run_in_subprocess(_measure_in_process, *case)


def _format_measurement(measurement: Measurement) -> str:
    seconds = measurement.seconds
    duration = f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
    if not measurement.peak_gigabytes:
        return duration
    return f"{duration}, {measurement.peak_gigabytes:.2f} GB"


def prepare_work_directory(path: Path) -> Path:
    """Create `path`, point the dataset root and the cache into it, and return it resolved."""
    path = path.resolve()
    path.mkdir(parents=True, exist_ok=True)
    os.environ["DETECTRON2_DATASETS"] = str(path / "datasets")
    os.environ["RAWDET_CACHE"] = str(path / "cache")
    return path


def print_table(comparisons: Iterable[Comparison]) -> None:
    """Measure each comparison, and print it as a row of a Markdown table."""
    print("| Work | Baseline | Its time, RAM | rawdet | Speed-up |\n|---|---|--:|--:|--:|")
    for title, baseline_name, baseline_case, candidate_case in comparisons:
        try:
            candidate = measure_case(candidate_case)
            if baseline_case:
                baseline = measure_case(baseline_case)
            else:
                baseline = Measurement(candidate.baseline_seconds or 0.0, 0.0)
            speed_up = f"{baseline.seconds / candidate.seconds:.2f}×"
            cells = [_format_measurement(baseline), _format_measurement(candidate), speed_up]
        except RuntimeError as error:  # for example, a GPU that is out of memory
            cells = [f"failed: {str(error).splitlines()[0]:.100}", "", ""]
        print(f"| {' | '.join([title, baseline_name, *cells])} |", flush=True)
