"""Grouping input frames into sequences, and writing their images or videos."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from rawdet.commands.input_files import make_output_stems
from rawdet.labels.file_index import list_flattened_stems
from rawdet.raw.io.frame_path import format_image_stem, split_frame_path
from rawdet.report.drawing import save_image
from rawdet.report.video import VideoWriter
from rawdet.utils.errors import RawError
from rawdet.utils.output_directory import OutputDirectory

TemporalState = dict[str, Any]
"""The state that a front-end carries from one frame of a sequence to the next."""


class FrameWriter:
    """Orders frames by sequence, and writes an image for each frame or a video for each sequence.

    Call `plan_outputs` first, and then `save` inside `close_video_on_exit`.

    Args:
        frame_paths: The input frames. The frames of a multi-frame file always form a sequence.
        group_by_directory: Whether the single-frame files of each directory form a sequence too.
        fps: If given, write videos at this frame rate. Implies `group_by_directory`.

    Attributes:
        frames: The frame paths, grouped by sequence and in natural sort order within each.
        sequence_by_frame: The absolute path of the file or directory that is each frame's sequence.
        output_names: The name of each frame's image or video, after `plan_outputs`.
    """

    def __init__(
        self,
        frame_paths: Sequence[Path],
        group_by_directory: bool = False,
        fps: float | None = None,
    ) -> None:
        self.fps = fps
        self.sequence_by_frame: dict[Path, Path] = {}
        groups = defaultdict(list)
        resolve_sequence = cache(lambda path: Path(os.path.abspath(path)))  # one object for each
        for path in frame_paths:
            file_path, frame_index = split_frame_path(path) if "#" in path.name else (path, None)
            if frame_index is not None:
                self.sequence_by_frame[path] = resolve_sequence(file_path)
            elif group_by_directory or fps:
                self.sequence_by_frame[path] = resolve_sequence(path.parent)
            groups[self.sequence_by_frame.get(path, path)].append(path)
        self.frames = [
            path
            for group in groups.values()
            for path in (sorted(group, key=_get_natural_sort_key) if len(group) > 1 else group)
        ]
        self._current_sequence: Path | None = None
        self._temporal_state: TemporalState = {}
        self._video_name = ""
        self._video_writer: VideoWriter | None = None

    def get_temporal_state(self, frame_path: Path) -> TemporalState | None:
        """Return the state of the frame's sequence, or None if it is in none. Call in order."""
        sequence = self.sequence_by_frame.get(frame_path)
        if sequence != self._current_sequence:
            self._current_sequence = sequence
            self._temporal_state = {}
        return self._temporal_state if sequence else None

    def plan_outputs(
        self,
        outputs: OutputDirectory,
        image_suffix: str,
        avoid_earlier_names: bool = False,
        volume_by_frame: Mapping[Path, int] | None = None,
    ) -> dict[str, str]:
        """Choose the names of the files that `save` will write.

        Args:
            outputs: The output directory.
            image_suffix: Selects the image format, as in ".png". Videos are always MP4.
            avoid_earlier_names: Whether each input keeps the name that an earlier command gave it,
                and gets a longer name if its own belongs to another input.
            volume_by_frame: The volume of each frame that is not on the first; see `volumes`.

        Returns:
            The owner tag of each file, by name.
        """
        sources = self.sequence_by_frame if self.fps else {path: path for path in self.frames}
        suffix = ".mp4" if self.fps else image_suffix
        stems = make_output_stems(list(dict.fromkeys(sources.values())))
        names = {source: stem + suffix for source, stem in stems.items()}
        tags = {source: outputs.make_owner_tag(source) for source in names}
        for path, volume in (volume_by_frame or {}).items():
            tags[sources[path]] = outputs.make_owner_tag(sources[path], volume)
        if avoid_earlier_names:
            names = _reconcile_names(names, tags, outputs.get_latest_owner_tags(), suffix)
        self._output_directory = outputs
        self.output_names = {path: names[source] for path, source in sources.items()}
        self._owner_tags = {name: tags[source] for source, name in names.items()}
        return self._owner_tags

    @contextmanager
    def close_video_on_exit(self) -> Iterator[None]:
        """Call `close_video` on exit, so that a video keeps the frames saved before an error."""
        try:
            yield
            self.close_video()
        finally:
            self.close_video(is_interrupted=True)

    def save(self, frame_path: Path, image: np.ndarray) -> str:
        """Write a frame's image, or append it to its sequence's video.

        Args:
            frame_path: One of `frames`. For videos, save them in that order.
            image: (H, W, 3) uint8 RGB.

        Returns:
            The name of the image or video file.
        """
        name = self.output_names[frame_path]
        if not self.fps:
            save_image(self._output_directory, name, image, self._owner_tags[name])
            return name
        if self._video_writer is None or self._video_name != name:
            self.close_video()
            # The video is staged, since an interrupted one may have to be discarded.
            self._staging_directory = tempfile.TemporaryDirectory(
                prefix=self._get_staging_prefix(), dir=self._output_directory.directory
            )
            staging_output_directory = OutputDirectory(self._staging_directory.name, "staging")
            self._video_writer = VideoWriter(staging_output_directory, name, "staging", self.fps)
            self._video_name = name
        self._video_writer.add(image)
        return name

    def save_jpeg(self, frame_path: Path, jpeg: bytes | memoryview) -> str:
        """Write a frame's encoded image, and return its name. Not for videos."""
        name = self.output_names[frame_path]
        self._output_directory.write_bytes(name, jpeg, self._owner_tags[name])
        return name

    def remove_image(self, frame_path: Path) -> None:
        """Delete the image that an earlier call wrote for this frame, if there is one."""
        name = self.output_names[frame_path]
        self._output_directory.remove_owned_file(name, self._owner_tags[name])

    def close_video(self, is_interrupted: bool = False) -> bool:
        """Finish the open video, if there is one, and return whether a file was written.

        Args:
            is_interrupted: If True, the video does not replace an earlier one with more frames.
        """
        video_writer = self._video_writer
        self._video_writer = None  # first, so that a failing `close` is not called twice
        if video_writer is None:
            return False
        name = self._video_name
        path = self._output_directory.directory / name
        with self._staging_directory as staging_directory:
            staged_path = Path(staging_directory, name)
            try:
                video_writer.close()
            except RawError as error:
                raise RawError(str(error).replace(str(staged_path), str(path))) from error
            if is_interrupted and _count_video_frames(staged_path) < _count_video_frames(path):
                return False
            with self._output_directory.write_atomically(
                name, self._owner_tags[name]
            ) as temporary_path:
                staged_path.rename(temporary_path)
        return True

    def remove_abandoned_videos(self) -> None:
        """Delete the unfinished videos of killed processes. Requires `lock_output_directory`."""
        for directory in self._output_directory.directory.glob(f"{self._get_staging_prefix()}*"):
            shutil.rmtree(directory, ignore_errors=True)

    def _get_staging_prefix(self) -> str:
        return f".rawdet-video-{self._output_directory.owner_tag}-"


def _count_video_frames(path: Path) -> int:
    if not path.is_file():
        return 0
    with path.open("rb") as video_file:  # OpenCV cannot open every path
        reader = cv2.VideoCapture(video_file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
        frame_count = int(reader.get(cv2.CAP_PROP_FRAME_COUNT))
        reader.release()
    return frame_count


def _reconcile_names(
    default_names: dict[Path, str], tags: dict[Path, str], earlier_tags: dict[str, str], suffix: str
) -> dict[Path, str]:
    """Return each source's earlier name, or else a name that no other source has had.

    Args:
        default_names: The name of each source in an empty directory.
        tags: The owner tag of each source. Links to one file have the same tag.
        earlier_tags: The owner tag of each name that earlier commands wrote.
        suffix: The suffix of every name.
    """
    names = {
        source: name
        for source, name in default_names.items()
        if earlier_tags.get(name) == tags[source]
    }
    reserved_names = set(names.values())
    unclaimed_names = defaultdict(list)
    for name, tag in reversed(earlier_tags.items()):
        if name.endswith(suffix) and name not in reserved_names:
            unclaimed_names[tag].append(name)
    used_names = {name.casefold() for name in earlier_tags}
    collision_counts: Counter[str] = Counter()
    for source, name in default_names.items():
        if source in names:
            continue
        if unclaimed_names.get(tags[source]):
            name = unclaimed_names[tags[source]].pop()
        elif name.casefold() in used_names:
            file_path, frame_index = split_frame_path(source)
            stem = list_flattened_stems([file_path.absolute().parent.name], file_path.name)[0]
            first_name = format_image_stem(stem, frame_index) + suffix
            name = first_name
            while name.casefold() in used_names:
                collision_counts[first_name] += 1
                numbered_stem = f"{stem}_{collision_counts[first_name] + 1}"
                name = format_image_stem(numbered_stem, frame_index) + suffix
        used_names.add(name.casefold())
        names[source] = name
    return names


def _get_natural_sort_key(path: Path) -> list[int | str]:
    """Return a key that sorts frame2 before frame10."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
