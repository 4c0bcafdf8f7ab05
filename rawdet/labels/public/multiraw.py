"""MultiRAW (Li et al., TPAMI 2024): street scenes from four cameras, each with its own splits."""

from __future__ import annotations

from pathlib import Path

from rawdet.labels.directory_layouts import find_label_paths
from rawdet.labels.formats.per_image import read_per_image_labels
from rawdet.labels.formats.voc import read_voc_file
from rawdet.labels.label_set import TAGS_KEY, LabelSet
from rawdet.labels.public.base import (
    PublicDataset,
    has_voc_classes,
    log_warning_once,
    set_camera_orientation,
)
from rawdet.raw.sensor.public_datasets import (
    MULTIRAW_CAMERAS,
    MULTIRAW_LABEL_DIRECTORY,
    MULTIRAW_TIFF_SUFFIX,
)
from rawdet.utils.errors import RawError

_CLASS_NAMES = ("car", "person", "traffic sign", "traffic light")
_SPLITS = ("train", "test")


class MultirawCamera(PublicDataset):
    """The directory of one camera."""

    name = "MultiRAW"

    def is_present(self) -> bool:
        """Test for the authors' labels, and for none that would make it the user's own dataset."""
        return (
            self.has_published_labels()
            and not (self.directory / "annotations").exists()
            and not (self.directory / "classes.txt").exists()
            and all(path.suffix.lower() != ".json" for path in self.list_splits().values())
        )

    def has_published_labels(self) -> bool:
        """Test for a camera's name, and for XML files with MultiRAW's classes."""
        return self.directory.absolute().name in MULTIRAW_CAMERAS and has_voc_classes(
            sorted((self.directory / MULTIRAW_LABEL_DIRECTORY).glob("*.xml")), _CLASS_NAMES
        )

    def list_splits(self) -> dict[str, Path]:
        """Return the same splits as for any other directory that has `raw/`."""
        return find_label_paths(self.directory)

    def read_split(self, label_path: Path) -> LabelSet:
        """Read the images whose ids `label_path` lists, or all of them if it is a directory."""
        if label_path.suffix.lower() != ".txt" and not label_path.is_dir():
            self._reject_label_path(label_path, "a list of ids such as its test.txt")
        labels = read_per_image_labels(
            read_voc_file,
            "XML",
            self.directory / MULTIRAW_LABEL_DIRECTORY,
            label_path,
            _CLASS_NAMES,
            skips_invalid_objects=True,
        )
        self._match_files(labels, [self.directory / "raw"], (".dng", MULTIRAW_TIFF_SUFFIX))
        for record in labels.records:
            record[TAGS_KEY] = [self.directory.absolute().name]
            if record["file_name"].lower().endswith(".dng"):
                set_camera_orientation(record, 1)  # the boxes are on the stored pixels
        return labels


class Multiraw(PublicDataset):
    """The parent of the cameras' directories. `DIRECTORY/#SPLIT` combines their splits."""

    name = "MultiRAW"

    def is_present(self) -> bool:
        """Test for at least one camera."""
        cameras = (MultirawCamera(self.directory / name) for name in MULTIRAW_CAMERAS)
        return any(camera.has_published_labels() for camera in cameras)

    def list_splits(self) -> dict[str, Path]:
        """Return `train` and `test`."""
        return {split: self.directory / f"#{split}" for split in _SPLITS}

    def find_validation_labels(self, label_path: Path) -> Path | None:
        """Return `#test` for `#train`."""
        return self.list_splits()["test"] if label_path.name == "#train" else None

    def read_split(self, label_path: Path) -> LabelSet:
        """Read one split of every camera whose directory exists."""
        if label_path not in self.list_splits().values():
            self._reject_label_path(label_path, "the directory of one camera")
        names = [name for name in MULTIRAW_CAMERAS if (self.directory / name).is_dir()]
        if missing_names := ", ".join(name for name in MULTIRAW_CAMERAS if name not in names):
            log_warning_once(
                f"{self.directory} lacks MultiRAW's {missing_names}, so only the other cameras "
                "are used"
            )
        combined = LabelSet(label_path)
        for name in names:
            camera = MultirawCamera(self.directory / name)
            list_path = camera.directory / f"{label_path.name.removeprefix('#')}.txt"
            for path in (list_path, camera.directory / MULTIRAW_LABEL_DIRECTORY):
                if not path.exists():
                    raise RawError(self.describe_missing_labels(path))
            labels = camera.read_split(list_path)
            for record in labels.records:
                record["image_id"] = f"{name}/{record['image_id']}"
            combined.class_names = labels.class_names
            combined.category_ids = labels.category_ids
            combined.records += labels.records
            combined.errors += labels.errors
            combined.missing_file_errors += labels.missing_file_errors
            combined.warnings += labels.warnings
        return combined
