"""`rawdet detect`: write detections.json and annotated images for RAW files and ROS bags."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import cache
from pathlib import Path

from rawdet.commands.batch.object_files import ObjectFiles
from rawdet.commands.batch.ray_cluster import RayCluster
from rawdet.commands.batch.remote_detection import detect_on_cluster
from rawdet.commands.batch.volumes import VolumeRegistry, add_volume_to_key, split_volume_key
from rawdet.commands.detection.inputs import FrameLoader
from rawdet.commands.detection.pipeline import DetectOptions, FrameResult, ResultPipeline
from rawdet.commands.frame_journal import FRAME_TABLE, FrameJournal
from rawdet.commands.frame_writer import FrameWriter
from rawdet.commands.results_file import list_results_file_names, write_results_files
from rawdet.commands.video_spool import VideoSpool
from rawdet.detectors.base import Detector, PreprocessedFrame
from rawdet.labels.class_groups import list_class_groups, select_class_indices
from rawdet.report.drawing import encode_jpeg
from rawdet.utils.errors import RawError
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.journal import Journal
from rawdet.utils.output_directory import OutputDirectory, lock_output_directory
from rawdet.utils.signals import defer_stop_signals, raise_if_stop_requested


@contextmanager
def open_detect_journal(
    detector: Detector, options: DetectOptions, directory: Path, topic: str | None = None
) -> Iterator[Journal]:
    """Lock the output `directory`, and yield the journal of this model, `options` and `topic`."""
    settings: list[object] = [
        detector.compute_result_fingerprint(),
        options.min_score,
        sorted(options.class_indices),
    ]
    # Unset options are omitted, so that the journals of earlier versions keep their names.
    if options.track:
        settings.append("track")
    if topic:
        settings.append(("topic", topic.strip("/")))
    with (
        lock_output_directory(directory, "detect"),
        Journal(directory, "detect", *settings) as journal,
    ):
        yield journal


def detect_files(
    detector: Detector,
    frame_writer: FrameWriter,
    output_directory: Path,
    pipeline: ResultPipeline | None = None,
    loader: FrameLoader | None = None,
    roots: Sequence[Path] = (),
    cluster: RayCluster | None = None,
) -> list[str]:
    """Detect objects in each frame that has no current result yet, and write all results.

    Args:
        detector: The model.
        frame_writer: Lists the frames, and writes their annotated images or videos.
        output_directory: Receives detections.json and the other outputs.
        pipeline: Has the options, and receives each frame's new or stored result in order. Without
            `write_images`, earlier images of these frames that show other results are deleted.
        loader: Reads the frames. By default they are files, each with its nearest sensor.yaml.
        roots: The directories that were searched, whose layout the sidecars follow.
        cluster: If given, its actors process the frames.

    Returns:
        An error message for each frame that could not be processed.
    """
    pipeline = pipeline or ResultPipeline(DetectOptions())
    loader = loader or FrameLoader()
    options = pipeline.options
    sequence_by_frame = frame_writer.sequence_by_frame
    with (
        open_detect_journal(detector, options, output_directory, loader.topic) as journal,
        Journal(output_directory, "volumes") as volume_journal,
    ):
        outputs = OutputDirectory(output_directory, "detect")
        frames = FrameJournal(
            journal, outputs, detector, frame_writer.frames, loader.sensor, sequence_by_frame
        )
        volumes = frames.register_volumes(volume_journal)
        for directory in volumes.replaced_directories:
            logging.getLogger(__name__).warning(
                f"{directory}: has none of the files that it had before, so its entries have "
                f"`volume` {volumes.volume_by_directory[directory]}; the earlier results are kept"
            )
        _extend_fingerprints(frames, loader, sequence_by_frame if options.track else {})
        # Naming the images is slow, so a directory without any skips it.
        has_images = options.write_images or any(
            name.endswith(".jpg") and "/" not in name for name in outputs.list_recorded_names()
        )
        owner_tags = _plan_images(frames, frame_writer) if has_images else {}
        videos = (
            VideoSpool(frames, frame_writer) if frame_writer.fps and options.write_images else None
        )
        pending_paths, pending_names = _plan_work(
            frames, frame_writer, videos, options.write_images
        )
        outputs.prepare_outputs(
            dict.fromkeys(list_results_file_names(options), outputs.owner_tag)
            | {name: owner_tags[name] for name in pending_names}
        )
        object_files = ObjectFiles(frames, volumes, roots, options.min_drawn_score)
        job = _DetectJob(frames, frame_writer, videos, pipeline, loader)
        with defer_stop_signals():
            try:
                with videos.finish_videos_on_exit() if videos else nullcontext():
                    if cluster:
                        job.run_on_cluster(cluster, pending_paths)
                    else:
                        job.run_locally(detector, pending_paths)
                if _has_results(frames):
                    _remove_outdated_results(frames, volumes, object_files.remove_files)
                    if has_images and not options.write_images:
                        _remove_outdated_images(frames, frame_writer)
            finally:
                if _has_results(frames):  # otherwise any earlier detections.json is kept
                    write_results_files(frames, options)
            object_files.update_files(options.object_file_types, detector, loader, cluster)
    return frames.error_messages + object_files.error_messages


class _DetectJob:
    """Processes the pending frames, and passes the result of every frame to the pipeline."""

    def __init__(
        self,
        frames: FrameJournal,
        frame_writer: FrameWriter,
        videos: VideoSpool | None,
        pipeline: ResultPipeline,
        loader: FrameLoader,
    ) -> None:
        self._frames = frames
        self._videos = videos
        self._pipeline = pipeline
        self._loader = loader
        self._sequence_by_frame = frame_writer.sequence_by_frame
        self._image_writer = videos or frame_writer
        self._unvisited_paths = iter(frame_writer.frames)

    def run_locally(self, detector: Detector, pending_paths: Sequence[Path]) -> None:
        def load_frame(path: Path) -> tuple[PreprocessedFrame, float | None]:
            frame = self._loader.load_frame(detector, path)
            return frame, frame.timestamp

        pipeline = self._pipeline
        self._loader.select_frames(pending_paths)
        predictions = self._frames.predict_frames(
            pending_paths, load_frame, detector.decoder_thread_count, pipeline.options.write_images
        )
        with closing(predictions):
            for path, timestamp, detections in predictions:
                self._restore_frames_before(path)
                sequence = self._sequence_by_frame.get(path)
                try:
                    result = pipeline.build_result(path, sequence, detections, timestamp)
                except RawError as error:
                    self._frames.error_messages.append(str(error))
                    continue
                jpeg = None if result.image is None else encode_jpeg(result.image)
                self._frames.append_result(path, result.entry, self._save_image(path, jpeg))
                pipeline.write_result(result)
                if self._videos:
                    self._videos.encode_through(path)
        self._restore_frames_before(None)

    def run_on_cluster(self, cluster: RayCluster, pending_paths: Sequence[Path]) -> None:
        """Results arrive in any order, so the pipeline and the videos get them at the end."""
        frames = self._frames
        results = detect_on_cluster(
            cluster,
            frames,
            pending_paths,
            self._sequence_by_frame,
            self._loader,
            self._pipeline.options,
        )
        with closing(results):
            for path, entry, jpeg in results:
                frames.append_result(path, entry, self._save_image(path, jpeg))
        self._restore_frames_before(None)

    def _save_image(self, path: Path, jpeg: bytes | memoryview | None) -> str | None:
        return None if jpeg is None else self._image_writer.save_jpeg(path, jpeg)

    def _restore_frames_before(self, next_path: Path | None) -> None:
        """Pass on the stored results up to `next_path`, or all remaining ones for None."""
        for path in self._unvisited_paths:
            if path == next_path:
                return
            if record := self._frames.find_record(path):
                entry = self._frames.journal.read_result(record)
                sequence = self._sequence_by_frame.get(path)
                result = FrameResult(path, sequence, entry)
                if next_path:  # the tracker is needed only for a later frame
                    result = self._pipeline.restore_result(path, sequence, entry)
                self._pipeline.write_result(result)
                raise_if_stop_requested()


def _plan_images(frames: FrameJournal, frame_writer: FrameWriter) -> dict[str, str]:
    """Choose the name of each image or video, and return the owner tags by name."""
    volume_by_frame = {
        path: volume
        for path, identity in frames.identities.items()
        if (volume := split_volume_key(identity.key)[1]) > 1
    }
    return frame_writer.plan_outputs(
        frames.outputs, ".jpg", avoid_earlier_names=True, volume_by_frame=volume_by_frame
    )


def _extend_fingerprints(
    frames: FrameJournal, loader: FrameLoader, tracked_sequence_by_frame: dict[Path, Path]
) -> None:
    """Make each frame depend on its bag's files, and a tracked frame on the frame before it."""
    if not (loader.bag_by_frame or tracked_sequence_by_frame):
        return
    last_fingerprints: dict[Path, str] = {}
    for path, identity in frames.identities.items():
        fingerprint = identity.fingerprint
        if bag := loader.bag_by_frame.get(path):
            fingerprint = compute_fingerprint(fingerprint, bag.fingerprint)
        if sequence := tracked_sequence_by_frame.get(path):
            fingerprint = compute_fingerprint(fingerprint, last_fingerprints.get(sequence))
            last_fingerprints[sequence] = fingerprint
        frames.identities[path] = identity._replace(fingerprint=fingerprint)


def _plan_work(
    frames: FrameJournal, frame_writer: FrameWriter, videos: VideoSpool | None, write_images: bool
) -> tuple[list[Path], list[str]]:
    """Return the frames to process, and the names of the images or videos to write."""
    if videos:
        return frames.list_pending_frames(videos.is_finished), sorted(videos.pending_names)
    if not write_images:
        return frames.list_pending_frames(frames.is_finished), []
    names = frame_writer.output_names
    paths = frames.list_pending_frames(lambda path: frames.is_finished(path, names[path]))
    return paths, [names[path] for path in paths]


def _has_results(frames: FrameJournal) -> bool:
    return any(map(frames.is_finished, frames.identities))


def _remove_outdated_results(
    frames: FrameJournal, volumes: VolumeRegistry, remove_files: Callable[[str], None]
) -> None:
    """Delete the results of changed, moved and deleted files. `remove_files` takes each key."""
    # An empty signature keeps a file's results, which apply again once its error is corrected.
    signatures = {
        identity.file_key: (
            ""
            if identity.has_invalid_sensor and not frames.is_finished(path)
            else identity.file_signature
        )
        for path, identity in frames.identities.items()
    }
    identity_by_key = {identity.key: identity for identity in frames.identities.values()}
    holds_volume = cache(volumes.holds_volume)

    def is_outdated(metadata: dict[str, str]) -> bool:
        if metadata["file_key"] in signatures:
            return signatures[metadata["file_key"]] not in ("", metadata["file_signature"])
        file, volume = split_volume_key(metadata["file_key"])
        directory = os.path.dirname(file)
        if os.path.lexists(file):
            return False
        if directory in volumes.volume_by_directory:
            return volume == volumes.volume_by_directory[directory]
        # Unless it has moved to an input directory, the file may be on an unmounted card.
        new_path = frames.identifier.get_key(Path(metadata["path"]))
        new_directory = os.path.dirname(new_path)
        new_volume = volumes.volume_by_directory.get(new_directory, 1)
        return add_volume_to_key(new_path, new_volume) in identity_by_key and holds_volume(
            new_directory, add_volume_to_key(directory, volume)
        )

    outdated_keys = [
        key
        for key, record in frames.journal.get_records(FRAME_TABLE).items()
        if not (key in identity_by_key and identity_by_key[key].fingerprint == record.fingerprint)
        and is_outdated(record.metadata)
    ]
    for key in outdated_keys:
        remove_files(key)
        frames.journal.append(FRAME_TABLE, key, None)


def _remove_outdated_images(frames: FrameJournal, frame_writer: FrameWriter) -> None:
    for path, name in frame_writer.output_names.items():
        if frames.is_finished(path) and not frames.is_finished(path, name):
            frame_writer.remove_image(path)


def resolve_class_indices(detector: Detector, class_names: Sequence[str]) -> list[int]:
    """Return the distinct indices in `detector.class_names` of classes, synonyms or COCO groups.

    Raises:
        RawError: One of `class_names` selects none of the model's classes.
    """
    selections = [select_class_indices(name, detector.class_names) for name in class_names]
    if [] in selections:
        groups = ", ".join(list_class_groups(detector.class_names))
        raise RawError(
            f"--classes: the model has no class {class_names[selections.index([])]!r}; "
            f"it has {', '.join(detector.class_names):.1000}"
            + (f"; and the groups {groups}" if groups else "")
        )
    return list(dict.fromkeys(index for indices in selections for index in indices))
