"""Detection with one frame in flight, for pipes and for `--output -`."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rawdet.commands.detect import open_detect_journal
from rawdet.commands.detection.inputs import FrameLoader
from rawdet.commands.detection.pipeline import DetectOptions, ResultPipeline, ResultWriter
from rawdet.commands.detection.stream_writers import JsonLinesWriter, StreamDirectoryWriter
from rawdet.commands.detection.summary import Summary
from rawdet.commands.frame_journal import FrameJournal
from rawdet.commands.frame_writer import FrameWriter, TemporalState
from rawdet.commands.results_file import list_results_file_names, write_results_files
from rawdet.detectors.base import Detector, PreprocessedFrame
from rawdet.raw.io.streams.background_reader import BackgroundReader
from rawdet.raw.io.streams.pipe import PipeReader
from rawdet.raw.io.streams.stream_frame import StreamFrame
from rawdet.utils.errors import RawError
from rawdet.utils.frame_errors import format_frame_error, wrap_frame_errors
from rawdet.utils.output_directory import OutputDirectory
from rawdet.utils.signals import defer_stop_signals


class PendingFrame(NamedTuple):
    """A frame that has not been decoded yet.

    Attributes:
        path: The frame's path.
        sequence: The frame's sequence, if it is in one.
        load: Returns its result of `Detector.preprocess`.
        has_capture_time: Whether a timestamp of that result belongs in the frame's entry.
    """

    path: Path
    sequence: Path | None
    load: Callable[[], PreprocessedFrame]
    has_capture_time: bool = True


def iterate_file_frames(
    detector: Detector, frame_writer: FrameWriter, loader: FrameLoader
) -> Generator[PendingFrame]:
    """Yield the frames that `frame_writer` lists, which `loader` reads from files and bags."""
    for path in frame_writer.frames:
        sequence = frame_writer.sequence_by_frame.get(path)
        yield PendingFrame(path, sequence, partial(loader.load_frame, detector, path))


def iterate_pipe_frames(
    detector: Detector, pipe: PipeReader, drop_stale: bool, summary: Summary
) -> Generator[PendingFrame]:
    """Yield the frames of a pipe, as one sequence.

    Args:
        detector: The model.
        pipe: The source.
        drop_stale: Whether to yield the newest frame each time, instead of the next.
        summary: Receives the number of dropped frames. Its timer starts at the first frame.
    """

    def load_frame(frame: StreamFrame, arrival_time: float) -> PreprocessedFrame:
        # Temporal merging restarts at a gap in the timestamps. Without dropping there is no gap,
        # and arrival times would make the results depend on the machine's speed.
        timestamp = arrival_time if drop_stale else None
        return replace(detector.preprocess(frame.decode()), timestamp=timestamp)

    arrivals = ((index, frame, time.monotonic()) for index, frame in enumerate(pipe))
    reader = BackgroundReader(arrivals, drop_stale)
    with closing(iter(reader)) as frames:
        for yielded_count, (index, frame, arrival_time) in enumerate(frames):
            if not yielded_count:
                summary.restart_timer()
            if drop_stale:
                summary.dropped_count = index - yielded_count
            load = partial(load_frame, frame, arrival_time)
            yield PendingFrame(frame.path, pipe.name, load, has_capture_time=False)


def detect_stream(
    detector: Detector,
    frames: Iterable[PendingFrame],
    pipeline: ResultPipeline,
    writer: ResultWriter,
    summary: Summary,
) -> None:
    """Write each frame's result before requesting the next frame.

    A frame that fails is reported at once and skipped. Of consecutive frames that fail for the same
    reason, only the first is reported. A `JsonLinesWriter` writes a line for each of them.

    Args:
        detector: The model.
        frames: The input, which may be infinite.
        pipeline: Builds the results, and passes them to its own writers after `writer`.
        writer: The primary output.
        summary: Receives the number of failed frames.
    """
    current_sequence = None
    temporal_state: TemporalState | None = None
    previous_error_pattern = None
    for path, sequence, load, has_capture_time in frames:
        if sequence != current_sequence:
            current_sequence = sequence
            temporal_state = {} if sequence else None
            previous_error_pattern = None
        try:
            with wrap_frame_errors(path):
                frame = replace(load(), temporal_state=temporal_state)
            (detections,) = detector.predict_each([frame], pipeline.options.write_images)
            if isinstance(detections, Exception):
                raise RawError(format_frame_error(path, detections))
            timestamp = frame.timestamp if has_capture_time else None
            result = pipeline.build_result(path, sequence, detections, timestamp)
        except RawError as error:
            summary.failed_count += 1
            error_pattern = re.sub(r"\d+", "", str(error)) if "#" in path.name else str(error)
            if error_pattern != previous_error_pattern:
                print(f"rawdet: {error}", file=sys.stderr)
            previous_error_pattern = error_pattern
            if isinstance(writer, JsonLinesWriter):
                writer.write_error(path, str(error))
            continue
        previous_error_pattern = None
        writer.write_result(result)
        pipeline.write_result(result)


@contextmanager
def open_stream_directory(
    detector: Detector, options: DetectOptions, directory: Path, name: str, fps: float | None
) -> Generator[StreamDirectoryWriter]:
    """Yield the writer of a pipe's results. On exit, add them to detections.json.

    Ctrl-C and SIGTERM are deferred inside the block.

    Args:
        detector: The model.
        options: The command's options.
        directory: The output directory.
        name: The pipe's name.
        fps: If given, write videos at this frame rate instead of images.
    """
    with open_detect_journal(detector, options, directory) as journal:
        outputs = OutputDirectory(directory, "detect")
        outputs.prepare_outputs(list_results_file_names(options))
        writer = StreamDirectoryWriter(outputs, journal, name, fps)
        with defer_stop_signals():
            try:
                with closing(writer):
                    yield writer
            finally:
                if writer.directory_name:
                    write_results_files(FrameJournal(journal, outputs, detector, [], None), options)
