"""The result writers whose memory does not grow with the number of frames."""

from __future__ import annotations

import itertools
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rawdet.commands.detection.pipeline import FrameResult
from rawdet.commands.results_file import STREAM_TABLE
from rawdet.raw.io.frame_path import format_image_stem, parse_frame_name
from rawdet.report.drawing import encode_jpeg
from rawdet.report.video import VideoWriter
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.file_io import write_atomically
from rawdet.utils.journal import Journal
from rawdet.utils.output_directory import OutputDirectory

_LOG_NAME = "detections.jsonl"
# An MP4 file is unreadable until it is closed, and its index is in memory until then.
_FRAMES_PER_VIDEO = 9000


class JsonLinesWriter:
    """Writes each result as one line of JSON.

    Args:
        stdout: The binary standard output.
    """

    def __init__(self, stdout: BinaryIO) -> None:
        # Buffered bytes would block the interpreter's exit after Ctrl-C, or fail again in it.
        self._stdout = getattr(stdout, "raw", stdout)

    def write_result(self, result: FrameResult) -> None:
        """Write the line of `result`, unbuffered."""
        self._write_line(result.path, result.entry)

    def write_error(self, path: Path, message: str) -> None:
        """Write the line of a frame that failed, since a consumer may wait for one line a frame."""
        self._write_line(path, {"error": message, "detections": []})

    def _write_line(self, path: Path, entry: dict[str, Any]) -> None:
        data = (json.dumps({"file": str(path), **entry}) + "\n").encode()
        with wrap_errors("standard output"):
            try:
                while data:
                    data = data[self._stdout.write(data) :]
            except BrokenPipeError:
                raise RawError(
                    f"standard output: the reader closed the pipe before {path}"
                ) from None


class StreamDirectoryWriter:
    """Writes a pipe's results and images to a new subdirectory, which no later command modifies.

    Args:
        outputs: The output directory.
        journal: Receives one record, from which `write_results_files` finds the results.
        name: The subdirectory's name. It gets a number if an earlier stream had it.
        fps: If given, write videos at this frame rate instead of images.

    Attributes:
        directory_name: The subdirectory's name, or None before the first result.
    """

    def __init__(
        self, outputs: OutputDirectory, journal: Journal, name: str, fps: float | None
    ) -> None:
        self.directory_name: str | None = None
        self._outputs = outputs
        self._journal = journal
        self._name = name
        self._fps = fps
        self._video_writer: VideoWriter | None = None
        self._video_frame_count = 0

    def write_result(self, result: FrameResult) -> None:
        """Write the image of `result`, and then append its entry to the log."""
        self.directory_name = self.directory_name or self._create_directory()
        _, index = parse_frame_name(result.path.name) or ("", 0)
        entry = {"file": f"{self.directory_name}#{index}", **result.entry}
        if result.image is not None and self._fps:
            entry["picture"] = self._append_to_video(result.image, self._fps)
        elif result.image is not None:
            entry["picture"] = f"{self.directory_name}/{format_image_stem(self._name, index)}.jpg"
            # The manifest is bypassed, since it keeps a record of each file in memory.
            with write_atomically(self._outputs.directory / entry["picture"]) as temporary_path:
                temporary_path.write_bytes(encode_jpeg(result.image))
        self._outputs.append_to_log(f"{self.directory_name}/{_LOG_NAME}", json.dumps(entry) + "\n")

    def close(self) -> None:
        """Finish the open video, if there is one."""
        video_writer = self._video_writer
        self._video_writer = None
        if video_writer:
            video_writer.close()

    def _create_directory(self) -> str:
        earlier_names = {Path(name).parts[0] for name in self._outputs.list_recorded_names()}
        for number in itertools.count(1):
            name = self._name if number == 1 else f"{self._name}_{number}"
            if name not in earlier_names:
                with wrap_errors(self._outputs.directory / name), suppress(FileExistsError):
                    (self._outputs.directory / name).mkdir()
                    break
        self._journal.append(STREAM_TABLE, f"{name}/{_LOG_NAME}", name)
        return name

    def _append_to_video(self, image: np.ndarray, fps: float) -> str:
        video_index, frame_index = divmod(self._video_frame_count, _FRAMES_PER_VIDEO)
        name = f"{self.directory_name}/{self._name}_{video_index:04}.mp4"
        if self._video_writer is None:
            self._video_writer = VideoWriter(self._outputs, name, self._outputs.owner_tag, fps)
        self._video_writer.add(image)
        self._video_frame_count += 1
        if frame_index == _FRAMES_PER_VIDEO - 1:
            self.close()
        return name
