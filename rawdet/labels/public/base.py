"""The interface of a public dataset's reader, and the steps that all of them share."""

from __future__ import annotations

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import ClassVar, NoReturn

from rawdet.labels.file_index import FileIndex
from rawdet.labels.formats.voc import read_voc_file
from rawdet.labels.label_set import TAGS_KEY, LabelSet, Record
from rawdet.labels.split_names import is_standard_split
from rawdet.raw.sensor.config import Sensor, find_camera_overrides
from rawdet.utils.errors import RawError
from rawdet.utils.iterables import join_truncated

SHORT_EXPOSURE_TAG = "short_exposure"
LONG_EXPOSURE_TAG = "long_exposure"

_LOW_LIGHT_TAGS = frozenset({"low_light", "night", SHORT_EXPOSURE_TAG})
_MAX_SAMPLED_FILES = 20


@dataclass(frozen=True)
class PublicDataset(ABC):
    """The download of a public dataset, which may be partial.

    Attributes:
        directory: the download's root.
    """

    name: ClassVar[str]
    directory: Path

    @abstractmethod
    def is_present(self) -> bool:
        """Return whether `directory` contains this dataset. It never raises `RawError`."""

    @abstractmethod
    def list_splits(self) -> dict[str, Path]:
        """Return the label path of each default split, whether or not it exists."""

    @abstractmethod
    def read_split(self, label_path: Path) -> LabelSet:
        """Read the labels at `label_path`, which exists, and match them to their RAW files.

        Raises:
            RawError: if `label_path` is unreadable, or is not one of the supported label files.
        """

    def find_validation_labels(self, label_path: Path) -> Path | None:
        """Return the held-out counterpart of a training split's label path, or None."""
        if "train" not in label_path.name or "traintest" in label_path.name:
            return None
        names = (label_path.name.replace("train", split) for split in ("val", "test"))
        return next(filter(Path.exists, map(label_path.with_name, names)), None)

    def read_daylight_split(self, label_path: Path) -> LabelSet:
        """Read the well-lit frames of the scenes in the split `label_path`."""
        labels = self.read_split(label_path)
        labels.records = [
            record
            for record in labels.records
            if _LOW_LIGHT_TAGS.isdisjoint(record.get(TAGS_KEY, ()))
        ]
        return labels

    def describe_missing_labels(self, label_path: Path) -> str:
        """Return the error message for a download that lacks `label_path`."""
        return f"{label_path}: not found; download the annotations of {self.name}, and put it there"

    def _reject_label_path(self, label_path: Path, expected: str) -> NoReturn:
        raise RawError(
            f"{label_path}: is not a label file of {self.name} that rawdet reads; "
            f"pass {self.directory}, or {expected}"
        )

    def _find_custom_splits(self) -> dict[str, Path]:
        """Return the lists and COCO files, such as train.txt, that were added to the download."""
        return {
            path.stem: path
            for pattern in ("trainval/*.txt", "*.txt", "*.json")
            for path in sorted(self.directory.glob(pattern))
            # The authors' converter of ROD writes 00Train.json, for images of another shape.
            if path.stem.isalpha() and is_standard_split(path.stem)
        }

    def _match_files(
        self, labels: LabelSet, directories: Sequence[Path], suffixes: tuple[str, ...]
    ) -> None:
        """Replace each record's `file_name` with the path of the file that has its id.

        Args:
            labels: modified in place. Missing files add one message to `missing_file_errors`.
            directories: searched recursively. The first is named in the message.
            suffixes: the lowercase endings that follow the id in a RAW file's name.
        """
        path_by_id: dict[str, str] = {}
        extensions = {suffix[suffix.rindex(".") :] for suffix in suffixes}
        for directory in directories:
            for path in FileIndex(directory, extensions.__contains__).paths:
                name = os.path.basename(path)
                if suffix := next(filter(name.lower().endswith, suffixes), None):
                    path_by_id.setdefault(name[: -len(suffix)], path)
        missing_ids = []
        for record in labels.records:
            image_id = record["file_name"]
            if image_id not in path_by_id:
                image_id = get_image_id(record)
            if image_id not in path_by_id:
                missing_ids.append(image_id)
                record["unresolved"] = True
            missing_path = os.path.join(directories[0], image_id + suffixes[0])
            record["file_name"] = path_by_id.get(image_id, missing_path)
            # The authors use their boxes on the RAW pixels, without a lens correction.
            record["lens_corrected"] = False
            record.setdefault("label_frame", "whole")
        if missing_ids:
            labels.missing_file_errors.append(
                f"{directories[0]}: lacks the {' or '.join(suffixes)} files of {len(missing_ids)} "
                f"of the {len(labels.records)} images in {labels.source_path.name} "
                f"({join_truncated(missing_ids, 3)}); complete the download of {self.name}"
            )


@cache
def log_warning_once(message: str) -> None:
    """Log `message` once in this process, since a run reads its labels many times."""
    logging.getLogger(__name__).warning("rawdet: %s", message)


def get_image_id(record: Record) -> str:
    """Return the name of a record's file without its directories and extension."""
    return PurePosixPath(record["file_name"].replace("\\", "/")).stem


def has_voc_classes(paths: Iterable[Path], class_names: Collection[str]) -> bool:
    """Return whether at least half of the objects in the first XML files have `class_names`."""
    matches: list[bool] = []
    for path in islice(paths, _MAX_SAMPLED_FILES):
        with suppress(RawError):
            entries = read_voc_file(path).entries
            matches += [entry.findtext("name") in class_names for entry in entries]
    return any(matches) and 2 * sum(matches) >= len(matches)


def set_camera_orientation(record: Record, orientation: int) -> None:
    """Make a matched record's camera file decode with an EXIF `orientation` instead of its own.

    The `camera_orientation` of a sensor config takes precedence.
    """
    overrides = find_camera_overrides(Path(record["file_name"])) or Sensor(override_camera=True)
    orientation = overrides.camera_orientation or orientation
    record["sensor"] = replace(overrides, camera_orientation=orientation)


def tag_exposures(labels: LabelSet) -> None:
    """Tag each record of LOD or LIS, in which a long exposure has an odd id."""
    for record in labels.records:
        image_id = get_image_id(record)
        if image_id.isdecimal():
            record[TAGS_KEY] = [LONG_EXPOSURE_TAG if int(image_id) % 2 else SHORT_EXPOSURE_TAG]
