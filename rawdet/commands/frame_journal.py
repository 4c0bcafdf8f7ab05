"""Running a detector on the frames whose results are not in the journal yet."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from rawdet.commands.batch.prediction import predict_loaded_frames
from rawdet.commands.batch.volumes import VolumeRegistry, add_volume_to_key
from rawdet.commands.frame_writer import TemporalState
from rawdet.detectors.base import Detector, PreprocessedFrame
from rawdet.detectors.detections import Detections
from rawdet.detectors.state_store import TemporalStateStore
from rawdet.raw.io.fingerprint import FrameIdentifier
from rawdet.raw.sensor.config import SensorLike
from rawdet.utils.concurrency import map_with_progress
from rawdet.utils.errors import RawError
from rawdet.utils.frame_errors import wrap_frame_errors
from rawdet.utils.hashing import compute_file_digest, compute_fingerprint
from rawdet.utils.journal import Journal, JournalRecord
from rawdet.utils.output_directory import OutputDirectory

FRAME_TABLE = "frames"


class FrameJournal:
    """The journal records of one command's input frames.

    Args:
        journal: The journal of `detector` and the command's settings.
        outputs: The directory of the journal and of the frames' images.
        detector: The model.
        frame_paths: The input frames, in processing order.
        sensor: The sensor config for mosaic files.
        sequence_by_frame: The sequence of each frame that is in one. Its frames are consecutive.

    Attributes:
        identities: The identity of each input frame. In a sequence, its fingerprint includes
            that of the previous frame.
        error_messages: The error of each frame that has failed.
    """

    def __init__(
        self,
        journal: Journal,
        outputs: OutputDirectory,
        detector: Detector,
        frame_paths: Sequence[Path],
        sensor: SensorLike | None,
        sequence_by_frame: Mapping[Path, Path] | None = None,
    ) -> None:
        self.journal = journal
        self.outputs = outputs
        self.identifier = FrameIdentifier()
        self.identities = {
            path: self.identifier.identify_frame(path, sensor) for path in frame_paths
        }
        self.error_messages: list[str] = []
        self._detector = detector
        self._replayed_paths: set[Path] = set()
        self._states = TemporalStateStore(journal, detector)
        self._sequence_by_frame = (detector.depends_on_earlier_frames and sequence_by_frame) or {}
        self._previous_frames: dict[Path, Path] = {}
        for previous_path, path in zip([None, *frame_paths], frame_paths, strict=False):
            if sequence := self._sequence_by_frame.get(path):
                fingerprints = [self.identities[path].fingerprint]
                if previous_path and sequence == self._sequence_by_frame.get(previous_path):
                    self._previous_frames[path] = previous_path
                    fingerprints.append(self.identities[previous_path].fingerprint)
                fingerprint = compute_fingerprint(*fingerprints, detector.temporal_merge)
                self.identities[path] = self.identities[path]._replace(fingerprint=fingerprint)

    def register_volumes(self, volume_journal: Journal) -> VolumeRegistry:
        """Identify the volume of each frame, and add it to the frame's keys. Call this first."""
        file_names = defaultdict(list)
        for file_key in dict.fromkeys(identity.file_key for identity in self.identities.values()):
            directory, name = os.path.split(file_key)
            file_names[directory].append(name)
        volumes = VolumeRegistry(volume_journal, file_names)
        if any(volume > 1 for volume in volumes.volume_by_directory.values()):
            for path, identity in self.identities.items():
                volume = volumes.volume_by_directory[os.path.dirname(identity.file_key)]
                self.identities[path] = identity._replace(
                    key=add_volume_to_key(identity.key, volume),
                    file_key=add_volume_to_key(identity.file_key, volume),
                )
        return volumes

    def find_record(self, path: Path, table: str = FRAME_TABLE) -> JournalRecord | None:
        """Return the record of the input frame `path`, or None if it is missing or outdated."""
        identity = self.identities[path]
        return self.journal.find_record(table, identity.key, identity.fingerprint)

    def is_finished(self, path: Path, image_name: str | None = None) -> bool:
        """Return whether `path` has a current record, and if given, the image `image_name`."""
        record = self.find_record(path)
        if record is None or image_name is None:
            return record is not None
        return self.find_image_name(record) == image_name

    def find_image_name(self, record: JournalRecord) -> str | None:
        """Return the name of the image of `record`, or None unless the file is unchanged."""
        return self.find_unchanged_file(record.metadata.get("image"))

    def find_unchanged_file(self, description: Sequence[Any] | None) -> str | None:
        """Return the name in a result of `describe_image`, or None unless the file is unchanged."""
        if not description:
            return None
        name, size, modification_time, digest = description
        path = self.outputs.directory / name
        with suppress(OSError, RawError):
            file_stat = path.stat()
            # Hashing is needed only after a copy, which changes the modification time.
            if file_stat.st_size == size and (
                file_stat.st_mtime_ns == modification_time or compute_file_digest(path) == digest
            ):
                return str(name)
        return None

    def describe_image(self, name: str) -> list[str | int]:
        """Return the `image` metadata from which `find_image_name` recognizes the file `name`."""
        path = self.outputs.directory / name
        file_stat = path.stat()
        return [name, file_stat.st_size, file_stat.st_mtime_ns, compute_file_digest(path)]

    def list_pending_frames(self, is_finished: Callable[[Path], bool]) -> list[Path]:
        """Return the frames to process, in order.

        Args:
            is_finished: Returns whether a frame's outputs are complete. A finished frame is
                included if the next one needs a temporal state that was not stored.
                `predict_frames` then processes it again, but does not yield it.
        """
        pending_paths = {path for path in self.identities if not is_finished(path)}
        self._replayed_paths = set()
        for path, previous_path in reversed(self._previous_frames.items()):
            if (
                path in pending_paths
                and previous_path not in pending_paths
                and not self._states.has_state(*self._get_journal_id(previous_path))
            ):
                pending_paths.add(previous_path)
                self._replayed_paths.add(previous_path)
        return [path for path in self.identities if path in pending_paths]

    def is_replayed(self, path: Path) -> bool:
        """Return whether `list_pending_frames` included `path` only for its temporal state."""
        return path in self._replayed_paths

    def predict_frames[Extra](
        self,
        paths: Sequence[Path],
        load_frame: Callable[[Path], tuple[PreprocessedFrame, Extra]],
        thread_count: int,
        with_images: bool = False,
    ) -> Generator[tuple[Path, Extra, Detections]]:
        """Yield each frame's path, extra value and detections, or add to `error_messages`.

        Args:
            paths: A result of `list_pending_frames`.
            load_frame: Returns a frame's result of `Detector.preprocess`, and any extra value.
            thread_count: The number of threads that call `load_frame`.
            with_images: Whether the detections include the network input, as `picture`.
        """

        def load_frame_or_raise(path: Path) -> tuple[PreprocessedFrame, Extra]:
            with wrap_frame_errors(path):
                return load_frame(path)

        loaded_frames = map_with_progress(load_frame_or_raise, paths, "detect", thread_count)
        states = self._iterate_temporal_states(paths)
        outcomes = predict_loaded_frames(self._detector, loaded_frames, states, with_images)
        with closing(loaded_frames):
            for path, extra, result, state, is_loaded in outcomes:
                if state is not None and is_loaded:
                    self._states.write_state(*self._get_journal_id(path), state)
                elif state is not None and (previous_path := self._previous_frames.get(path)):
                    # Every rerun retries this frame, and then needs the state before it.
                    self._states.retain_state(*self._get_journal_id(previous_path), state)
                if isinstance(result, str):
                    self.error_messages.append(result)
                elif not self.is_replayed(path):
                    yield path, extra, result

    def append_result(self, path: Path, result: Any, image_name: str | None) -> None:
        """Record the JSON `result` of the input frame `path`, and the image written for it."""
        identity = self.identities[path]
        self.journal.append(
            FRAME_TABLE,
            identity.key,
            identity.fingerprint,
            result,
            path=str(path),
            file_key=identity.file_key,
            file_signature=identity.file_signature,
            image=image_name and self.describe_image(image_name),
        )

    def _iterate_temporal_states(self, paths: Sequence[Path]) -> Generator[TemporalState | None]:
        """Yield each frame's state: one dict for each run of consecutive frames of a sequence."""
        state: TemporalState | None = None
        last_path = None
        for path in paths:
            previous_path = self._previous_frames.get(path)
            if previous_path is None:
                state = {} if path in self._sequence_by_frame else None
            elif previous_path != last_path:
                # `list_pending_frames` ensures that it is stored.
                state = self._states.read_state(*self._get_journal_id(previous_path))
            last_path = path
            yield state

    def iterate_initial_states(
        self, paths: Sequence[Path]
    ) -> Generator[tuple[Path, dict[str, np.ndarray]]]:
        """Yield the first of each run of consecutive `paths`, and the stored state before it."""
        last_state = None
        for path, state in zip(paths, self._iterate_temporal_states(paths), strict=True):
            if state is not None and state is not last_state:
                yield path, self._detector.serialize_temporal_state(state) if state else {}
            last_state = state

    def write_serialized_state(self, path: Path, arrays: dict[str, np.ndarray]) -> None:
        """Store the temporal state after the frame `path`, which another process computed."""
        state = self._detector.deserialize_temporal_state(arrays)
        self._states.write_state(*self._get_journal_id(path), state)

    def _get_journal_id(self, path: Path) -> tuple[str, str]:
        identity = self.identities[path]
        return identity.key, identity.fingerprint
