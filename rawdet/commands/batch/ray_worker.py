"""The actor that runs a detector on a Ray cluster, and its tasks. Does not import Ray."""

from __future__ import annotations

import os
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from rawdet.commands.batch.content_sample import ContentSample, read_content_sample
from rawdet.detectors.base import Detector
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.utils.errors import RawError, prefix_errors, wrap_import_errors
from rawdet.utils.iterables import iterate_batches
from rawdet.utils.journal import compute_code_fingerprint

PAYLOAD_COLUMN = "payload"
MAX_FRAMES_PER_TASK = 32

_MIN_TASKS_PER_ACTOR = 4

type FrameFunction[Item, Result] = Callable[[Detector, Sequence[Item]], Iterable[Result]]
"""Yields the results of items, in an order that is the same on every call. It must be picklable."""


class Task(NamedTuple):
    """Frames that one actor processes in order.

    Attributes:
        items: The argument of the `FrameFunction`.
        file_samples: Each file of `items` that the driver can see, with the sample of its content
            if it is the first of its directory.
    """

    items: list[Any]
    file_samples: dict[str, ContentSample | None]


@dataclass(frozen=True)
class DriverContext:
    """What an actor needs to compute the results that the driver itself would.

    Attributes:
        load_detector: Loads the model. It must be picklable.
        model_identity: The result of `identify_model` on the driver.
        temporal_merge: As in `Detector`.
    """

    load_detector: Callable[[], Detector]
    model_identity: tuple[str, str]
    temporal_merge: bool = True
    code_fingerprint: str = field(default_factory=compute_code_fingerprint)
    working_directory: str = field(default_factory=os.getcwd)
    plugin_paths: str = field(default_factory=lambda: os.environ.get("RAWDET_PLUGINS", ""))


def identify_model(detector: Detector) -> tuple[str, str]:
    """Return the type of the model's device, and its result fingerprint on that type."""
    device_type = str(getattr(detector, "device", "")).partition(":")[0]
    return device_type, detector.compute_result_fingerprint()


def iterate_tasks[Item](
    groups: Sequence[Sequence[Item]], get_path: Callable[[Item], Path], actor_count: int
) -> Iterator[Task]:
    """Pack consecutive groups into tasks of a few frames, without splitting a group.

    Args:
        groups: Items that one actor must process in order, such as the frames of a sequence.
        get_path: Returns the frame path of an item.
        actor_count: The number of actors to keep busy.
    """
    frame_count = sum(map(len, groups))
    max_size = min(MAX_FRAMES_PER_TASK, frame_count // (actor_count * _MIN_TASKS_PER_ACTOR))
    sampled_directories = set()

    def build_task(items: list[Item]) -> Task:
        samples = {}
        for file in dict.fromkeys(str(split_frame_path(get_path(item))[0]) for item in items):
            if os.path.exists(file):  # otherwise reading the frame reports the error
                directory = os.path.dirname(file)
                is_first = directory not in sampled_directories
                samples[file] = read_content_sample(file) if is_first else None
                sampled_directories.add(directory)
        return Task(items, samples)

    items: list[Item] = []
    for group in groups:
        if items and len(items) + len(group) > max_size:
            yield build_task(items)
            items = []
        items += group
    if items:
        yield build_task(items)


class DetectorWorker:
    """A callable class for `ray.data.Dataset.flat_map`, which loads the model on its first call.

    Args:
        context: The driver's context.
        function: Processes the items of a task.
        thread_count: The number of CPU cores that are reserved for this actor.
    """

    def __init__(
        self, context: DriverContext, function: FrameFunction[Any, Any], thread_count: int
    ) -> None:
        self._context = context
        self._function = function
        self._thread_count = thread_count
        self._node_name = f"Ray node {socket.gethostname()}"
        os.environ["RAWDET_PLUGINS"] = context.plugin_paths
        with suppress(OSError):  # only relative paths need it, and those are validated
            os.chdir(context.working_directory)

    def __call__(self, row: Mapping[str, bytes]) -> Iterator[dict[str, bytes]]:
        """Yield pickled lists of the results of the pickled `Task` in `row`.

        The lists have a fixed length, since Ray discards by position the rows that a repeated
        task has already yielded.
        """
        task: Task = pickle.loads(row[PAYLOAD_COLUMN])
        self._validate_files(task.file_samples)
        with wrap_import_errors():
            results = self._function(self._detector, task.items)
            for batch in iterate_batches(results, MAX_FRAMES_PER_TASK):
                yield {PAYLOAD_COLUMN: pickle.dumps(batch)}

    @cached_property
    def _detector(self) -> Detector:
        context = self._context
        with prefix_errors(self._node_name):
            if compute_code_fingerprint() != context.code_fingerprint:
                raise RawError("has another version of rawdet than the driver; install the same")
            detector = context.load_detector()
            device_type, fingerprint = identify_model(detector)
            expected_device_type, expected_fingerprint = context.model_identity
            # The fingerprint includes the precision, which depends on the device.
            if device_type == expected_device_type and fingerprint != expected_fingerprint:
                raise RawError("--model is another model there than on the driver; copy it again")
        detector.temporal_merge = context.temporal_merge
        detector.decoder_thread_count = min(detector.decoder_thread_count, self._thread_count)
        return detector

    def _validate_files(self, file_samples: Mapping[str, ContentSample | None]) -> None:
        for file, expected in file_samples.items():
            if not os.path.exists(file):
                reason = "is not visible"
            elif expected and not expected.matches(read_content_sample(file), file):
                reason = "has other content"
            else:
                continue
            path = os.path.join(self._context.working_directory, file)
            raise RawError(
                f"{path}: {reason} on {self._node_name}; every node needs the inputs at the "
                "driver's paths, on a shared file system"
            )
