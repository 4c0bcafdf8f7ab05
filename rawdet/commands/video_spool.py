"""Resumable videos for `rawdet detect --video`.

An MP4 file cannot be continued, so each annotated frame is also kept as a hidden JPEG until its
video is complete. The video is always encoded from those, so that resuming does not change it.
"""

from __future__ import annotations

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np

from rawdet.commands.frame_journal import FrameJournal
from rawdet.commands.frame_writer import FrameWriter
from rawdet.utils.file_io import write_atomically
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.signals import raise_if_stop_requested

VIDEO_TABLE = "videos"
SPOOL_PREFIX = ".rawdet-frames-"

_INCOMPLETE_FINGERPRINT = "incomplete"


def get_spooled_video_name(image_name: str) -> str | None:
    """Return the name of the video that the image `image_name` is a frame of, if any."""
    parts = image_name.split("/")
    return parts[1] if parts[0].startswith(SPOOL_PREFIX) and len(parts) == 3 else None


class VideoSpool:
    """Writes the videos of `frame_writer` from new frames and from those of earlier calls.

    Args:
        frames: The journal of the frames of `frame_writer`.
        frame_writer: A writer of videos, after `plan_outputs`.

    Attributes:
        pending_names: The names of the videos that are missing, incomplete or outdated.
    """

    def __init__(self, frames: FrameJournal, frame_writer: FrameWriter) -> None:
        self._frames = frames
        self._frame_writer = frame_writer
        self._spool_name = SPOOL_PREFIX + compute_fingerprint(frames.journal.path.name)
        self._paths_by_video: dict[str, list[Path]] = defaultdict(list)
        for path in frame_writer.frames:
            self._paths_by_video[frame_writer.output_names[path]].append(path)
        self.pending_names = {name for name in self._paths_by_video if not self._is_complete(name)}
        self._unencoded_paths = (
            path
            for path in frame_writer.frames
            if frame_writer.output_names[path] in self.pending_names
        )
        self._open_name: str | None = None
        self._encoded_count = 0

    def is_finished(self, path: Path) -> bool:
        """Return whether the frame `path` is in a complete video or in the spool."""
        if self._frame_writer.output_names[path] not in self.pending_names:
            return True
        return self._frames.is_finished(path, self._get_image_name(path))

    def save_jpeg(self, path: Path, jpeg: bytes | memoryview) -> str:
        """Spool the encoded image of the frame `path`, and return its name."""
        name = self._get_image_name(path)
        with write_atomically(self._frames.outputs.directory / name) as temporary_path:
            temporary_path.write_bytes(jpeg)
        return name

    def encode_through(self, last_path: Path | None) -> None:
        """Encode the spooled frames up to and including `last_path`, or all of them for None."""
        for path in self._unencoded_paths:
            name = self._frame_writer.output_names[path]
            self._open_name = name
            if self.is_finished(path):
                data = np.fromfile(self._frames.outputs.directory / self._get_image_name(path), "B")
                image = cv2.imdecode(data, cv2.IMREAD_COLOR_RGB)
                assert image is not None  # `is_finished` has verified the file's digest
                self._frame_writer.save(path, image)
                self._encoded_count += 1
            if path == self._paths_by_video[name][-1]:
                self._close_video(is_interrupted=False)
            if path == last_path:
                return
            raise_if_stop_requested()

    @contextmanager
    def finish_videos_on_exit(self) -> Iterator[None]:
        """Encode the remaining frames on success, or else close the open video as it is."""
        self._frame_writer.remove_abandoned_videos()
        for name in self._paths_by_video.keys() - self.pending_names:
            self._remove_spooled_frames(name)  # a kill may have interrupted this
        try:
            yield
            self.encode_through(None)
        finally:
            self._close_video(is_interrupted=True)

    def _close_video(self, is_interrupted: bool) -> None:
        name = self._open_name
        encoded_count = self._encoded_count
        self._open_name = None
        self._encoded_count = 0
        if name is None or not self._frame_writer.close_video(is_interrupted):
            return
        # After a failed frame the spool is kept, so that a rerun processes only that frame.
        is_complete = encoded_count == len(self._paths_by_video[name])
        fingerprint = self._compute_fingerprint(name) if is_complete else _INCOMPLETE_FINGERPRINT
        image = self._frames.describe_image(name)
        self._frames.journal.append(VIDEO_TABLE, name, fingerprint, image=image)
        if is_complete:
            self._remove_spooled_frames(name)

    def _remove_spooled_frames(self, name: str) -> None:
        spool_directory = self._frames.outputs.directory / self._spool_name
        shutil.rmtree(spool_directory / name, ignore_errors=True)
        with suppress(OSError):  # it is missing, or holds another video's frames
            spool_directory.rmdir()

    def _is_complete(self, name: str) -> bool:
        frames = self._frames
        record = frames.journal.find_record(VIDEO_TABLE, name, self._compute_fingerprint(name))
        if record is None or frames.find_image_name(record) is None:
            return False
        return all(
            (frame_record := frames.find_record(path))
            and (frame_record.metadata["image"] or [None])[0] == self._get_image_name(path)
            for path in self._paths_by_video[name]
        )

    def _compute_fingerprint(self, name: str) -> str:
        identities = self._frames.identities
        fingerprints = [identities[path].fingerprint for path in self._paths_by_video[name]]
        return compute_fingerprint(self._frame_writer.fps, fingerprints)

    def _get_image_name(self, path: Path) -> str:
        stem = compute_fingerprint(self._frames.identities[path].key)
        return f"{self._spool_name}/{self._frame_writer.output_names[path]}/{stem}.jpg"
