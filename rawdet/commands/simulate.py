"""`rawdet simulate`: convert labeled photos or video into a dataset of simulated RAW files."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import yaml

from rawdet.labels.file_matching import find_shared_file_errors, match_record_files
from rawdet.labels.formats.coco import read_coco, to_coco
from rawdet.labels.formats.mot import read_mot
from rawdet.labels.label_set import LabelSet, Record, VideoFrame, make_record, raise_if_errors
from rawdet.labels.settings import read_label_settings
from rawdet.raw.frame import validate_frame_size
from rawdet.raw.io.dng.writer import MIN_DNG_SIZE
from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.exposure import hash_name
from rawdet.simulation.motion import SyntheticMotion
from rawdet.simulation.video import PHOTO_SUFFIXES, read_video_frames
from rawdet.utils.concurrency import count_available_cores, make_progress_bar, prefetch_results
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.output_directory import OutputDirectory

_SENSOR_CONFIG_NAME = "raw/sensor.yaml"
_MAX_PIXELS_IN_MEMORY = 100_000_000  # limits the number of threads for large photos


class _Frame(NamedTuple):
    """A frame to simulate.

    Attributes:
        name: The name of its RAW file, relative to `raw/`.
        read_image: Returns its (H, W, 3) uint8 sRGB image. It is called in a worker thread.
        sequence_name: Identifies its sequence, or None.
    """

    name: str
    read_image: Callable[[], np.ndarray]
    sequence_name: str | None = None


@dataclass(frozen=True)
class DatasetSimulator:
    """Writes datasets of simulated RAW files.

    Attributes:
        output_directory: Receives the label files and `raw/`, which includes a sensor config if
            the camera writes mosaic files.
        camera: The camera to simulate.
        ev: The exposure in EV.
        seed: Seeds the noise, together with each file's name.
        illumination: The name of an illumination pattern to apply.
    """

    output_directory: Path
    camera: SimulatedCamera
    ev: float = 0.0
    seed: int = 0
    illumination: str | None = None

    def convert_photos(
        self, label_paths: Sequence[Path], image_directory: Path, motion_frame_count: int = 0
    ) -> int:
        """Write a RAW file for each labeled photo, and return the number of files.

        Args:
            label_paths: COCO JSON files. Each becomes a split that is named after its stem.
            image_directory: The directory of the photos.
            motion_frame_count: If not 0, each photo becomes a sequence of this many frames, with
                synthetic camera and subject motion.
        """
        splits = {path.stem: read_coco(path) for path in label_paths}
        if len(splits) < len(label_paths):
            raise RawError(
                "label files must have distinct stems, which name the splits, got "
                + ", ".join(map(str, label_paths))
            )
        photos = _find_photos(list(splits.values()), image_directory, self.camera.suffix)
        if motion_frame_count:
            return self._animate_photos(splits, photos, motion_frame_count)
        sequence_names = {
            record["file_name"]: str(labels.video_frames[record["image_id"]].video_id)
            for labels in splits.values()
            for record in labels.records
            if record["image_id"] in labels.video_frames
        }
        frames = [
            _Frame(name, partial(_read_photo, *photo), sequence_names.get(name))
            for name, photo in photos.items()
        ]
        return self._write_dataset(splits, {name: photos[name][0] for name in photos}, frames)

    def convert_video(
        self, label_path: Path, video_path: Path, frame_numbers: range | None = None
    ) -> int:
        """Write a RAW file for each frame of a video, and return the number of files.

        Args:
            label_path: A MOT text file. It becomes a split that is named after its stem.
            video_path: A video file, or a directory of its frames as images.
            frame_numbers: The frames to convert, from 1. Default: through the last labeled one.
        """
        with closing(read_video_frames(video_path)) as images:
            first_image = next(images)
            height, width = first_image.shape[:2]
            _validate_photo_size(video_path, height, width)
            video_name = video_path.resolve().stem
            labels = read_mot(label_path, video_name, height, width, frame_numbers)
            raise_if_errors(labels.errors)
            for record in labels.records:
                record["file_name"] = self._name_frame(video_name, record["image_id"])

            def iterate_frames() -> Iterator[_Frame]:
                numbered_images = enumerate(itertools.chain([first_image], images), 1)
                for record in labels.records:
                    image = next((i for n, i in numbered_images if n == record["image_id"]), None)
                    if image is None:
                        raise RawError(
                            f"{video_path}: ends before frame {record['image_id']}, expected "
                            f"{labels.records[-1]['image_id']} frames"
                        )
                    yield _Frame(record["file_name"], image.view, video_name)

            sources = {record["file_name"]: video_path for record in labels.records}
            return self._write_dataset({label_path.stem: labels}, sources, iterate_frames())

    def _name_frame(self, sequence_name: str, number: int) -> str:
        return f"{sequence_name}/{Path(sequence_name).name}_{number:06}{self.camera.suffix}"

    def _animate_photos(
        self, splits: dict[str, LabelSet], photos: dict[str, tuple[Path, Record]], frame_count: int
    ) -> int:
        """Replace each record of `splits` with the records of a sequence, and write them."""
        motions = {}
        sources = {}
        frames = []
        for name, (path, record) in photos.items():
            rng = np.random.default_rng([self.seed, hash_name(name), 2])
            boxes = np.reshape([label["bbox"] for label in record["annotations"]], (-1, 4))
            motions[name] = SyntheticMotion(record["height"], record["width"], boxes, rng)
            sequence_name = name.removesuffix(self.camera.suffix)
            for index in range(frame_count):
                frame_name = self._name_frame(sequence_name, index + 1)
                sources[frame_name] = path
                read_image = partial(_read_moved_photo, path, record, motions[name], index)
                frames.append(_Frame(frame_name, read_image, sequence_name))
        for labels in splits.values():
            records = labels.records
            labels.records = []
            labels.video_frames = {}
            for record, index in itertools.product(records, range(frame_count)):
                sequence_name = record["file_name"].removesuffix(self.camera.suffix)
                image_id = len(labels.records) + 1
                frame_name = self._name_frame(sequence_name, index + 1)
                frame_record = make_record(frame_name, image_id, record["width"], record["height"])
                motion = motions[record["file_name"]]
                frame_record["annotations"] = motion.move_annotations(record["annotations"], index)
                labels.records.append(frame_record)
                labels.video_frames[image_id] = VideoFrame(sequence_name, index)
        return self._write_dataset(splits, sources, frames, motion=True)

    def _write_dataset(
        self,
        splits: dict[str, LabelSet],
        source_paths: dict[str, Path],
        frames: Iterable[_Frame],
        **extra_settings: object,
    ) -> int:
        """Write `frames`, whose photos or video are `source_paths` by name, and then `splits`."""
        # These keys are hashed into stored owner tags, so they must not change.
        settings = {
            "camera": asdict(self.camera),
            "ev": self.ev,
            "seed": self.seed,
            "light": self.illumination,
            **extra_settings,
        }
        outputs = OutputDirectory(self.output_directory, "simulate")
        sources = {f"raw/{name}": path for name, path in source_paths.items()}
        sources |= {f"{split}.json": labels.source_path for split, labels in splits.items()}
        owner_tags = {
            name: outputs.make_owner_tag(path, settings) for name, path in sources.items()
        }
        sensor_config = self.camera.get_sensor_config()
        if sensor_config:
            fingerprint = compute_fingerprint(sensor_config)
            owner_tags[_SENSOR_CONFIG_NAME] = f"{outputs.owner_tag} {fingerprint}"
        outputs.prepare_outputs(owner_tags)
        if sensor_config:
            text = yaml.safe_dump(sensor_config, default_flow_style=None, sort_keys=False)
            outputs.write_text(_SENSOR_CONFIG_NAME, text, owner_tags[_SENSOR_CONFIG_NAME])

        def convert_frame(frame: _Frame) -> str | None:
            rng = np.random.default_rng([self.seed, hash_name(frame.name)])
            sequence_rng = None
            if frame.sequence_name is not None:
                sequence_rng = np.random.default_rng([self.seed, hash_name(frame.sequence_name), 1])
            name = f"raw/{frame.name}"
            try:
                with outputs.write_atomically(name, owner_tags[name]) as path:
                    self.camera.write_raw_file(
                        frame.read_image(), path, self.ev, rng, self.illumination, sequence_rng
                    )
            except RawError as error:
                return str(error)
            return None

        records = [record for labels in splits.values() for record in labels.records]
        max_pixel_count = max((record["width"] * record["height"] for record in records), default=1)
        thread_count = min(count_available_cores(), _MAX_PIXELS_IN_MEMORY // max_pixel_count) or 1
        error_messages = []
        with (
            make_progress_bar(len(source_paths), "simulate", "file") as progress_bar,
            closing(prefetch_results(convert_frame, frames, thread_count, 1)) as results,
        ):
            for error_message in results:
                if error_message:
                    error_messages.append(error_message)
                progress_bar.update()
        raise_if_errors(error_messages)
        for split, labels in splits.items():
            content = to_coco(labels)
            content["info"] = {"description": "Simulated RAW, made by rawdet", **settings}
            outputs.write_json(f"{split}.json", content, owner_tags[f"{split}.json"])
        return len(source_paths)


def _find_photos(
    splits: list[LabelSet], image_directory: Path, raw_suffix: str
) -> dict[str, tuple[Path, Record]]:
    """Return each photo's path and record, by the name of its RAW file relative to `raw/`.

    Also set each record's `file_name` to that name.
    """
    for labels in splits:
        match_folders = read_label_settings(labels.source_path.parent).match_folders
        match_record_files(
            labels,
            image_directory,
            match_folders,
            lambda suffix: suffix in PHOTO_SUFFIXES,
            "photo",
        )
        raise_if_errors(labels.errors + labels.missing_file_errors)
    raise_if_errors(find_shared_file_errors(splits))
    photos: dict[str, tuple[Path, Record]] = {}
    for labels in splits:
        for record in labels.records:
            path = Path(record["file_name"])
            name = path.relative_to(image_directory).with_suffix(raw_suffix).as_posix()
            record["file_name"] = name
            first_path, first_record = photos.setdefault(name, (path, record))
            if first_path != path:
                raise RawError(f"{path} and {first_path} would both become {name}; rename one")
            if any(first_record[key] != record[key] for key in ("width", "height")):
                raise RawError(
                    f"{labels.source_path}: gives the size of {path} as "
                    f"{record['width']}×{record['height']}, but an earlier split gives "
                    f"{first_record['width']}×{first_record['height']}; "
                    "correct its width and height"
                )
    return photos


def _validate_photo_size(path: Path, height: int, width: int) -> None:
    validate_frame_size(path, height, width)
    if min(height, width) < MIN_DNG_SIZE:
        raise RawError(
            f"{path}: a RAW file's width and height must be at least {MIN_DNG_SIZE} pixels, "
            f"got {width}×{height}"
        )


def _read_moved_photo(
    path: Path, record: Record, motion: SyntheticMotion, index: int
) -> np.ndarray:
    return motion.render_frame(_read_photo(path, record), index)


def _read_photo(path: Path, record: Record) -> np.ndarray:
    """Read (H, W, 3) uint8 RGB. The EXIF orientation is ignored if only that fits the labels."""
    height = record["height"]
    width = record["width"]
    _validate_photo_size(path, height, width)
    with wrap_errors(path, "not a readable photo", cv2.error):
        data = np.fromfile(path, np.uint8)
        for flags in (cv2.IMREAD_COLOR, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION):
            photo = cv2.imdecode(data, flags)
            if photo is None:
                raise RawError(f"{path}: not a readable photo")
            if photo.shape[:2] == (height, width):
                return cv2.cvtColor(photo, cv2.COLOR_BGR2RGB, photo)
    assert photo is not None
    raise RawError(
        f"{path}: is {photo.shape[1]}×{photo.shape[0]}, but its labels say {width}×{height}"
    )
