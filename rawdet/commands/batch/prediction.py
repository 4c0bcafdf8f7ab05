"""Running a detector on loaded frames in order, in this process or on an actor."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rawdet.commands.frame_writer import TemporalState
from rawdet.detectors.base import Detector, PreprocessedFrame
from rawdet.detectors.detections import Detections
from rawdet.utils.errors import RawError
from rawdet.utils.frame_errors import format_frame_error
from rawdet.utils.iterables import iterate_batches
from rawdet.utils.signals import raise_if_stop_requested

type LoadedFrame = tuple[Path, tuple[PreprocessedFrame, Any] | RawError]
"""A frame's path, and its result of `Detector.preprocess` with an extra value, or its error."""


class FrameOutcome(NamedTuple):
    """The detections of one frame, or its error.

    Attributes:
        path: The frame's path.
        extra: The extra value of its `LoadedFrame`.
        result: The detections, or an error message.
        state: The current temporal state of its sequence, unless a later frame has updated it.
        is_loaded: False if the frame could not be loaded, and so has not affected `state`.
    """

    path: Path
    extra: Any
    result: Detections | str
    state: TemporalState | None
    is_loaded: bool = True


def predict_loaded_frames(
    detector: Detector,
    loaded_frames: Iterable[LoadedFrame],
    states: Iterable[TemporalState | None],
    with_images: bool,
) -> Generator[FrameOutcome]:
    """Yield the outcome of each frame, in order.

    Args:
        detector: The model.
        loaded_frames: The input.
        states: The temporal state of each frame. The frames of a sequence share one dict.
        with_images: Whether the detections include the network input, as `picture`.
    """
    frames = zip(loaded_frames, states, strict=True)
    # A frame that cannot be loaded ends the batch, so that the state is the one before it.
    for has_failed, group in itertools.groupby(
        frames, lambda item: isinstance(item[0][1], RawError)
    ):
        for batch in iterate_batches(group, 1 if has_failed else detector.batch_size):
            raise_if_stop_requested()
            if has_failed:
                (((path, error), state),) = batch
                yield FrameOutcome(path, None, str(error), state, is_loaded=False)
            else:
                yield from _predict_batch(detector, batch, with_images)
            raise_if_stop_requested()


def _predict_batch(
    detector: Detector,
    batch: Sequence[tuple[tuple[Path, Any], TemporalState | None]],
    with_images: bool,
) -> Generator[FrameOutcome]:
    frames = [replace(frame, temporal_state=state) for (_, (frame, _)), state in batch]
    results = detector.predict_each(frames, with_images)
    last_paths = {id(state): path for (path, _), state in batch}
    for ((path, (_, extra)), state), result in zip(batch, results, strict=True):
        yield FrameOutcome(
            path,
            extra,
            format_frame_error(path, result) if isinstance(result, Exception) else result,
            state if last_paths[id(state)] == path else None,
        )
