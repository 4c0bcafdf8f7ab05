"""Running the jobs of a comparison, each in a separate process."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple, cast

import cv2
import torch

from rawdet.commands.compare.plan import Job, is_fully_frozen
from rawdet.commands.compare.score import is_dataset_available, load_cached_scores, score_job
from rawdet.d2.data.catalog import DatasetSource, get_dataset_sources, register_dataset_sources
from rawdet.d2.train import DivergenceError, save_untrained_run, train
from rawdet.simulation.exposure import Exposure
from rawdet.utils.concurrency import count_available_cores
from rawdet.utils.errors import RawError, extract_remote_error_message
from rawdet.utils.log_filters import install_log_filters


class _Worker(NamedTuple):
    """A running job. `slot`, which is below the number of parallel jobs, selects its GPU."""

    job: Job
    slot: int
    process: BaseProcess


def run_jobs(
    jobs: Sequence[Job],
    exposures: Sequence[Exposure],
    max_parallel_jobs: int,
    log_message: Callable[[str], None],
) -> dict[Path, str]:
    """Train and score the jobs that are not finished.

    Args:
        jobs: Started in this order, except that two jobs never use one run directory at once.
        exposures: The exposures to score at.
        max_parallel_jobs: The number of worker processes, which divide the cores and GPUs.
        log_message: Receives progress messages.

    Returns:
        The error message of each failed job, by its `scores_path`.
    """
    pending_jobs = [job for job in jobs if _has_remaining_work(job, exposures)]
    log_message(f"{len(jobs) - len(pending_jobs)} of {len(jobs)} runs need no more work")
    context = multiprocessing.get_context("spawn")
    workers: dict[Connection, _Worker] = {}
    free_slots = list(range(max_parallel_jobs))
    error_messages = {}
    thread_count = max(1, count_available_cores() // max_parallel_jobs)
    try:
        while pending_jobs or workers:
            while free_slots and (job := _pop_startable_job(pending_jobs, workers.values())):
                slot = free_slots.pop()
                receiver, sender = context.Pipe(duplex=False)
                arguments = (job, exposures, get_dataset_sources(), slot, thread_count, sender)
                process = context.Process(target=_run_worker, args=arguments)
                process.start()
                sender.close()
                workers[receiver] = _Worker(job, slot, process)
                log_message(f"{job.title}: started in {job.run_directory}")
            for ready_receiver in cast(list[Connection], wait(list(workers))):
                worker = workers.pop(ready_receiver)
                error_message = _join_worker(worker, ready_receiver)
                free_slots.append(worker.slot)
                if error_message:
                    error_messages[worker.job.scores_path] = error_message
                    status = "failed"
                else:
                    status = "diverged" if worker.job.has_diverged else "finished"
                log_message(f"{worker.job.title}: {status}")
    finally:
        for worker in workers.values():
            worker.process.kill()
    return error_messages


def _has_remaining_work(job: Job, exposures: Sequence[Exposure]) -> bool:
    if not job.is_trained:
        return job.is_trainable and not job.has_diverged
    if not is_dataset_available(job.dataset):
        return False
    return not set(exposures) <= load_cached_scores(job).keys()


def _pop_startable_job(pending_jobs: list[Job], workers: Iterable[_Worker]) -> Job | None:
    """Remove and return the first pending job whose run directory no worker uses."""
    busy_directories = {worker.job.run_directory for worker in workers}
    for index, job in enumerate(pending_jobs):
        if job.run_directory not in busy_directories:
            return pending_jobs.pop(index)
    return None


def _join_worker(worker: _Worker, receiver: Connection) -> str:
    """Wait for the worker to exit. Return its error message, which is empty on success."""
    error_message = None
    with suppress(EOFError):
        error_message = receiver.recv()
    worker.process.join()
    if error_message is not None:
        return error_message
    assert worker.process.exitcode is not None
    return f"{worker.job.run_directory}: {_describe_exit_code(worker.process.exitcode)}"


def _describe_exit_code(exit_code: int) -> str:
    if exit_code >= 0:
        return f"its process exited early, with status {exit_code}"
    if exit_code == -signal.SIGKILL:
        return "its process was killed; if the system ran out of memory, lower --jobs"
    return f"its process was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)})"


def _run_worker(
    job: Job,
    exposures: Sequence[Exposure],
    dataset_sources: dict[str, DatasetSource],
    slot: int,
    thread_count: int,
    sender: Connection,
) -> None:
    """Run `job` in a spawned process. Send its error message, which is empty on success."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent kills its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115  pycocotools prints its progress
    install_log_filters()
    register_dataset_sources(dataset_sources)
    torch.set_num_threads(thread_count)
    cv2.setNumThreads(thread_count)
    if torch.cuda.is_available():
        torch.cuda.set_device(slot % torch.cuda.device_count())
    try:
        with suppress(DivergenceError):
            _train_and_score(job, exposures)
    except RawError as error:
        message = str(error)
        if str(job.run_directory) not in message:
            message = f"{job.run_directory}: {message}"
        sender.send(message)
    except Exception as error:
        cause = extract_remote_error_message(str(error), Exception) or " ".join(str(error).split())
        sender.send(f"{job.run_directory}: {type(error).__name__}: {cause}")
    else:
        sender.send("")


def _train_and_score(job: Job, exposures: Sequence[Exposure]) -> None:
    if job.has_diverged:  # in an earlier job with the same run directory
        return
    if not job.is_trained and is_fully_frozen(job.cfg):
        save_untrained_run(job.cfg)
    elif not job.is_trained:
        train(job.cfg, resume=True, evaluate=job.cfg.TEST.EVAL_PERIOD > 0)
    score_job(job, exposures)


def _exit_with_parent() -> None:
    """Exit when the parent does. An orphaned worker would keep its run directory locked."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
