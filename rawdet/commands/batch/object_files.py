"""`--crops` and `--xmp`: files that are derived from a frame's stored detections."""

from __future__ import annotations

import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from rawdet.commands.batch.ray_cluster import RayCluster
from rawdet.commands.batch.volumes import VolumeRegistry
from rawdet.commands.detection.inputs import FrameLoader, LoaderSpec
from rawdet.commands.frame_journal import FrameJournal
from rawdet.detectors.base import Detector, RegionRenderer
from rawdet.detectors.rgb_detector import RgbDetector
from rawdet.detectors.tiling.detector import TiledDetector
from rawdet.frontends.spec import LIBRAW_FRONTEND_NAMES
from rawdet.labels.file_index import list_flattened_stems
from rawdet.raw.frame import RawFrame
from rawdet.raw.io.frame_path import format_image_stem, split_frame_path
from rawdet.raw.io.reader import resolve_mosaic_sensor
from rawdet.raw.resampling import ResamplePlan
from rawdet.report.detections.crops import encode_crop, make_class_directory_names, render_crop
from rawdet.report.detections.xmp import format_sidecar, read_stored_image_geometry
from rawdet.utils.concurrency import make_progress_bar, prefetch_results
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import remove_stale_temporary_files
from rawdet.utils.frame_errors import format_frame_error, wrap_frame_errors
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.signals import raise_if_stop_requested

# Each is the name of a subdirectory, of a journal table and of an option.
CROPS = "crops"
XMP = "xmp"
FILE_TYPES = (CROPS, XMP)

_MAX_STEM_BYTES = 200


class _Request(NamedTuple):
    path: Path
    detections: list[dict[str, Any]]
    file_types: list[str]


type _Response = tuple[_Request, dict[str, list[bytes]] | str]
"""A request, and the content of its files by type, or an error message."""


class ObjectFiles:
    """The crops and sidecars in an output directory.

    Args:
        frames: The journal of the input frames.
        volumes: Identifies their directories.
        roots: The directories that were searched for the inputs.
        min_score: The inclusive score threshold.

    Attributes:
        error_messages: The error of each file that could not be written.
    """

    def __init__(
        self, frames: FrameJournal, volumes: VolumeRegistry, roots: Sequence[Path], min_score: float
    ) -> None:
        self.error_messages: list[str] = []
        self._frames = frames
        self._outputs = frames.outputs
        self._volumes = volumes
        self._roots = roots
        self._min_score = min_score
        self._names_by_tag: dict[str, list[str]] = defaultdict(list)
        self._tag_by_name: dict[str, str] = {}
        for name, tag in self._outputs.get_latest_owner_tags().items():
            if name.partition("/")[0] in FILE_TYPES:
                self._names_by_tag[tag].append(name)
                self._tag_by_name[name.casefold()] = tag

    def remove_files(self, key: str) -> None:
        """Delete the unchanged crops and sidecar of the frame with the journal key `key`."""
        for file_type in FILE_TYPES:
            self._remove_outdated_files(key, file_type)

    def update_files(
        self,
        file_types: Collection[str],
        detector: Detector,
        loader: FrameLoader,
        cluster: RayCluster | None = None,
    ) -> None:
        """Delete the outdated files of each finished frame, and write the missing ones.

        Args:
            file_types: The types to write. Outdated files of every type are deleted.
            detector: Renders the crops. Its network is not run.
            loader: Reads the frames.
            cluster: If given, its actors read the frames.
        """
        if not file_types and not self._names_by_tag:
            return
        recorded_names = itertools.chain.from_iterable(self._names_by_tag.values())
        for directory in {os.path.dirname(name) for name in recorded_names}:
            remove_stale_temporary_files(self._outputs.directory / directory)
        requests = list(filter(None, (self._plan_frame(p, file_types) for p in self._list_paths())))
        if cluster:
            groups = defaultdict(list)
            for request in requests:  # a bag is read from its start, so it stays on one actor
                groups[loader.bag_by_frame.get(request.path, request.path)].append(request)
            function = partial(_process_requests, loader.spec)
            responses = cluster.map_frames(function, list(groups.values()), attrgetter("path"))
        else:
            responses = _process_requests(loader.spec, detector, requests)
        class_directories = make_class_directory_names(detector.class_names)
        label = " and ".join(file_types)
        with make_progress_bar(len(requests), label, "file") as progress_bar, closing(responses):
            for request, contents in responses:
                if isinstance(contents, str):
                    self.error_messages.append(contents)
                else:
                    for file_type, file_contents in contents.items():
                        names = self._make_names(request, file_type, class_directories)
                        self._write_files(request, file_type, names, file_contents)
                progress_bar.update()
                raise_if_stop_requested()
        if XMP in file_types:
            self._log_relocated_sidecars()

    def _log_relocated_sidecars(self) -> None:
        """Name the sidecar directories that are not `xmp/ROOT`.

        That one may have the sidecars of other photos with the same file names.
        """
        roots = set(self._roots)
        logged_paths: set[Path] = set()
        for directory in dict.fromkeys(path.parent for path in self._frames.identities):
            root = next((path for path in reversed(directory.parents) if path in roots), directory)
            expected_path = Path(
                os.path.basename(os.path.abspath(root)), directory.relative_to(root)
            )
            mirror_path = Path(self._mirror_directories[os.path.realpath(directory)])
            if mirror_path == expected_path:
                continue
            while directory != root and str(mirror_path).endswith(f"/{directory.name}"):
                directory = directory.parent
                mirror_path = mirror_path.parent
            sidecar_directory = self._outputs.directory / XMP / mirror_path
            if directory not in logged_paths and sidecar_directory.exists():
                logged_paths.add(directory)
                logging.getLogger(__name__).warning(
                    f"{directory}: its sidecars are in {sidecar_directory}"
                )

    def _list_paths(self) -> list[Path]:
        """Return the input frames, DNG files last, since Lightroom ignores their sidecars."""
        return sorted(self._frames.identities, key=lambda path: path.suffix.lower() == ".dng")

    def _plan_frame(self, path: Path, file_types: Collection[str]) -> _Request | None:
        """Delete the outdated files of `path`, and return the request for its missing ones."""
        raise_if_stop_requested()
        frames = self._frames
        frame_record = frames.find_record(path)
        if frame_record is None:
            return None
        entry = frames.journal.read_result(frame_record)
        detections = [item for item in entry["detections"] if item["score"] >= self._min_score]
        request = _Request(path, detections, [])
        identity = frames.identities[path]
        for file_type in FILE_TYPES:
            record = frames.journal.find_record(file_type, identity.key, self._hash(request))
            files = record.metadata["files"] if record else []
            intact_names = set(filter(None, map(frames.find_unchanged_file, files)))
            self._remove_outdated_files(identity.key, file_type, intact_names)
            is_complete = record is not None and len(intact_names) == len(files)
            # No photo manager opens one frame of a multi-frame file.
            is_applicable = file_type == CROPS or identity.key == identity.file_key
            if file_type in file_types and detections and is_applicable and not is_complete:
                request.file_types.append(file_type)
        return request if request.file_types else None

    def _hash(self, request: _Request) -> str:
        signature = self._frames.identities[request.path].file_signature
        return compute_fingerprint(signature, request.detections)

    def _make_owner_tag(self, key: str, file_type: str) -> str:
        return f"{self._outputs.owner_tag} {compute_fingerprint(file_type, key)}"

    def _remove_outdated_files(
        self, key: str, file_type: str, current_names: Collection[str] = ()
    ) -> None:
        tag = self._make_owner_tag(key, file_type)
        for name in self._names_by_tag.get(tag, ()):
            if name not in current_names and self._outputs.owns_file(name, tag):
                self._outputs.remove_owned_file(name, tag)
                with suppress(OSError):  # it has other files
                    (self._outputs.directory / name).parent.rmdir()

    @cached_property
    def _mirror_directories(self) -> dict[str, str]:
        return self._volumes.assign_mirror_directories(self._roots)

    def _make_names(
        self, request: _Request, file_type: str, class_directories: Mapping[str, str]
    ) -> list[str]:
        """Return the name of the frame's sidecar, or of the crop of each detection."""
        file, frame_index = split_frame_path(request.path)
        directory = self._mirror_directories[os.path.realpath(file.parent)]
        key = self._frames.identities[request.path].key
        tag = self._make_owner_tag(key, file_type)
        if file_type == XMP:
            name = f"{XMP}/{directory}/{file.stem}.xmp"
            if not self._reserve_name(name, tag):
                name = f"{XMP}/{directory}/{file.name}.xmp"  # another file has this stem
            return [name]
        stem = list_flattened_stems(PurePosixPath(directory).parts, file.name)[0]
        if len(os.fsencode(stem)) > _MAX_STEM_BYTES:
            stem = f"{compute_fingerprint(stem)[:16]}_{stem[-_MAX_STEM_BYTES // 4 :]}"
        stem = format_image_stem(stem.lstrip("."), frame_index)
        names = []
        for number, detection in enumerate(request.detections, 1):
            prefix = f"{CROPS}/{class_directories[detection['class']]}/{stem}"
            name = f"{prefix}_{number}.jpg"
            if not self._reserve_name(name, tag):  # a/b_c.dng and a_b/c.dng have one stem
                name = f"{prefix}_{compute_fingerprint(key)[:8]}_{number}.jpg"
            names.append(name)
        return names

    def _reserve_name(self, name: str, tag: str) -> bool:
        """Reserve `name` for the owner `tag`, and return False if it has another owner."""
        return self._tag_by_name.setdefault(name.casefold(), tag) == tag

    def _write_files(
        self, request: _Request, file_type: str, names: list[str], contents: list[bytes]
    ) -> None:
        key = self._frames.identities[request.path].key
        files = []
        for name, content in zip(names, contents, strict=True):
            try:
                self._outputs.write_bytes(name, content, self._make_owner_tag(key, file_type))
                files.append(self._frames.describe_image(name))
            except RawError as error:
                if not os.path.lexists(self._outputs.directory / name):  # a full disk, for example
                    raise
                self.error_messages.append(str(error))
        if len(files) == len(names):
            self._frames.journal.append(file_type, key, self._hash(request), files=files)


def _process_requests(
    loader_spec: LoaderSpec, detector: Detector, requests: Sequence[_Request]
) -> Generator[_Response]:
    """Yield the response to each request, in order. This also runs on an actor."""

    def read_frame(request: _Request) -> RawFrame | str:
        try:
            with wrap_frame_errors(request.path):
                return loader.read_frame(request.path)
        except RawError as error:
            return str(error)

    with (
        loader_spec.open_loader([request.path for request in requests]) as loader,
        closing(prefetch_results(read_frame, requests, 1)) as frames,
    ):
        for request, frame in zip(requests, frames, strict=True):
            if isinstance(frame, str):
                yield request, frame
                continue
            try:
                with wrap_frame_errors(request.path):
                    response: _Response = request, _build_files(request, frame, detector, loader)
            except RawError as error:
                response = request, format_frame_error(request.path, error)
            yield response


def _build_files(
    request: _Request, frame: RawFrame, detector: Detector, loader: FrameLoader
) -> dict[str, list[bytes]]:
    contents = {}
    if CROPS in request.file_types:
        render_region = _make_display_renderer(detector, frame)
        contents[CROPS] = [
            encode_crop(render_crop(render_region, frame, detection["box"]))
            for detection in request.detections
        ]
    if XMP in request.file_types:
        is_camera_file = resolve_mosaic_sensor(request.path, loader.sensor) is None
        geometry = read_stored_image_geometry(request.path, frame) if is_camera_file else None
        contents[XMP] = [format_sidecar(request.detections, geometry).encode()]
    return contents


def _make_display_renderer(detector: Detector, frame: RawFrame) -> RegionRenderer:
    """Return a renderer of uint8 regions of the full-resolution `frame`.

    It runs the model's LibRaw front-end or else `adaptive`, since a trained curve's output need not
    look like a photo.
    """
    plan = ResamplePlan(frame, frame.window, (frame.mosaic.shape[0], frame.mosaic.shape[1]))

    def make_renderer(renderer: Detector) -> RegionRenderer:
        return renderer.make_region_renderer(renderer.preprocess_with_plan(frame, plan))

    if detector.frontend_name in LIBRAW_FRONTEND_NAMES:
        return make_renderer(RgbDetector([], detector.size, detector.frontend_name))
    if isinstance(detector, TiledDetector):
        detector = detector.untiled_detector
    try:
        render_region = make_renderer(detector.with_frontend("adaptive"))
    except (NotImplementedError, RawError):  # an export's front-end is part of its graph
        return make_renderer(RgbDetector([], detector.size))
    return lambda rows, columns: render_region(rows, columns).round().clip(0, 255).astype(np.uint8)
