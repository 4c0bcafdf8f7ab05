"""`rawdet detect --ray`: what the driver sends for each frame, and what an actor does with it."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rawdet.commands.batch.prediction import predict_loaded_frames
from rawdet.commands.batch.ray_cluster import RayCluster
from rawdet.commands.batch.ray_worker import MAX_FRAMES_PER_TASK
from rawdet.commands.detection.inputs import FrameLoader, LoaderSpec
from rawdet.commands.detection.pipeline import DetectOptions, ResultPipeline
from rawdet.commands.frame_journal import FrameJournal
from rawdet.commands.frame_writer import TemporalState
from rawdet.detectors.base import Detector, PreprocessedFrame
from rawdet.report.drawing import encode_jpeg
from rawdet.utils.concurrency import make_progress_bar, prefetch_results
from rawdet.utils.errors import RawError
from rawdet.utils.frame_errors import wrap_frame_errors

type _Arrays = dict[str, np.ndarray]


class _FrameRequest(NamedTuple):
    """A frame of a task.

    Attributes:
        path: The frame's path.
        sequence: Its sequence, if it is in one.
        is_pending: Whether to run the detector on it.
        stored_entry: The entry of a finished frame, with which the tracker is advanced.
        initial_state: The serialized temporal state before it, if it starts a run of frames.
    """

    path: Path
    sequence: Path | None
    is_pending: bool = True
    stored_entry: dict[str, Any] | None = None
    initial_state: _Arrays | None = None


class _FrameResponse(NamedTuple):
    path: Path
    entry: dict[str, Any] | None = None
    jpeg: bytes | None = None
    error_message: str | None = None
    state: _Arrays | None = None


def detect_on_cluster(
    cluster: RayCluster,
    frames: FrameJournal,
    pending_paths: Sequence[Path],
    sequence_by_frame: dict[Path, Path],
    loader: FrameLoader,
    options: DetectOptions,
) -> Generator[tuple[Path, dict[str, Any], bytes | None]]:
    """Yield each new frame's path, entry and annotated JPEG, or add to `frames.error_messages`.

    Args:
        cluster: Runs the detector, the tracker and the drawing.
        frames: Provides and receives the temporal states.
        pending_paths: A result of `frames.list_pending_frames`.
        sequence_by_frame: The sequence of each frame that is in one.
        loader: The actors open one like it.
        options: The command's options.
    """
    groups = _build_request_groups(frames, pending_paths, sequence_by_frame, options.track)
    function = partial(_process_requests, loader.spec, options)
    responses = cluster.map_frames(function, groups, attrgetter("path"))
    with make_progress_bar(len(pending_paths), "detect", "file") as progress, closing(responses):
        for response in responses:
            if response.error_message:
                frames.error_messages.append(response.error_message)
            elif response.entry is not None:
                yield response.path, response.entry, response.jpeg
            if response.state is not None:
                frames.write_serialized_state(response.path, response.state)
            progress.update()


def _build_request_groups(
    frames: FrameJournal,
    pending_paths: Sequence[Path],
    sequence_by_frame: dict[Path, Path],
    is_tracked: bool,
) -> list[list[_FrameRequest]]:
    """Return a group for each sequence with a pending frame, and for each other pending frame."""
    initial_states = dict(frames.iterate_initial_states(pending_paths))
    pending_set = set(pending_paths)
    groups: dict[Path, list[_FrameRequest]] = {
        sequence_by_frame.get(path, path): [] for path in pending_paths
    }
    for path in frames.identities if is_tracked else pending_paths:
        sequence = sequence_by_frame.get(path)
        group = groups.get(sequence or path)
        if group is None:
            continue
        is_pending = path in pending_set
        record = frames.find_record(path) if frames.is_replayed(path) or not is_pending else None
        entry = frames.journal.read_result(record) if record else None
        state = initial_states.get(path)
        group.append(_FrameRequest(path, sequence, is_pending, entry, state))
    return list(groups.values())


def _process_requests(
    loader_spec: LoaderSpec,
    options: DetectOptions,
    detector: Detector,
    requests: Sequence[_FrameRequest],
) -> Generator[_FrameResponse]:
    """Yield a response for each pending request. This runs on an actor."""
    pipeline = ResultPipeline(options)
    pending_requests = [request for request in requests if request.is_pending]
    paths = [request.path for request in pending_requests]

    def load_frame(path: Path) -> tuple[Path, tuple[PreprocessedFrame, float | None] | RawError]:
        try:
            with wrap_frame_errors(path):
                frame = loader.load_frame(detector, path)
        except RawError as error:
            return path, RawError(str(error))
        return path, (frame, frame.timestamp)

    thread_count = detector.decoder_thread_count
    loaded_frames = prefetch_results(load_frame, paths, thread_count, thread_count)
    states = _iterate_states(detector, pending_requests)
    outcomes = predict_loaded_frames(detector, loaded_frames, states, options.write_images)
    unsaved_count = 0
    with loader_spec.open_loader(paths) as loader, closing(loaded_frames):
        for path, sequence, is_pending, stored_entry, _ in requests:
            if stored_entry is not None:
                pipeline.restore_result(path, sequence, stored_entry)
            if not is_pending:
                continue
            outcome = next(outcomes)
            response = _FrameResponse(path)
            if isinstance(outcome.result, str):
                response = response._replace(error_message=outcome.result)
            elif stored_entry is None:
                try:
                    result = pipeline.build_result(path, sequence, outcome.result, outcome.extra)
                    jpeg = None if result.image is None else bytes(encode_jpeg(result.image))
                    response = _FrameResponse(path, result.entry, jpeg)
                except RawError as error:
                    response = response._replace(error_message=str(error))
            unsaved_count += 1
            # A state can hold a merged frame, so the driver gets only an occasional checkpoint.
            if outcome.state is not None and unsaved_count >= MAX_FRAMES_PER_TASK:
                response = response._replace(state=detector.serialize_temporal_state(outcome.state))
                unsaved_count = 0
            yield response


def _iterate_states(
    detector: Detector, requests: Sequence[_FrameRequest]
) -> Iterator[TemporalState | None]:
    state: TemporalState = {}
    for request in requests:
        if request.initial_state is not None:
            arrays = request.initial_state
            state = detector.deserialize_temporal_state(arrays) if arrays else {}
        yield state if request.sequence and detector.depends_on_earlier_frames else None
