"""ROD (Xu et al., CVPR 2023): 24-bit HDR dumps of day and night driving scenes."""

from __future__ import annotations

from pathlib import Path

from rawdet.labels.formats.coco import read_coco
from rawdet.labels.formats.labelme import read_labelme_file
from rawdet.labels.formats.per_image import ImageLabels, read_per_image_labels
from rawdet.labels.label_set import TAGS_KEY, LabelSet
from rawdet.labels.public.base import PublicDataset, get_image_id
from rawdet.raw.sensor.public_datasets import ROD_SIZE, ROD_SPLIT_DIRECTORIES, ROD_STEM_PATTERN
from rawdet.utils.errors import RawError

_CLASS_NAMES = ("Pedestrian", "Car", "Cyclist", "Tram", "Truck")


class Rod(PublicDataset):
    """The directories `*/00Train` and `*/01Valid`, whose parents' names vary by archive."""

    name = "ROD"

    def is_present(self) -> bool:
        """Test for a split directory with files named like ROD's."""
        return any(
            self._find_directories(split, suffix)
            for split in ROD_SPLIT_DIRECTORIES
            for suffix in (".json", ".raw")
        )

    def list_splits(self) -> dict[str, Path]:
        """Return the custom splits, or else `train`, and `val` if it has labels."""
        splits = {"train": self.directory / "anno" / ROD_SPLIT_DIRECTORIES["train"]}
        for split in ROD_SPLIT_DIRECTORIES:
            if directories := self._find_directories(split, ".json"):
                splits[split] = directories[0]
        return self._find_custom_splits() or splits

    def read_split(self, label_path: Path) -> LabelSet:
        """Read a directory of JSON files, a list of `00Train`'s ids, or a COCO file."""
        if label_path.suffix.lower() == ".json":
            labels = read_coco(label_path)
        else:
            label_directory = label_path if label_path.is_dir() else self._find_training_labels()
            labels = read_per_image_labels(
                _read_label_file,
                "JSON",
                label_directory,
                label_path,
                _CLASS_NAMES,
                skips_invalid_objects=True,
            )
        for record in labels.records:
            if match := ROD_STEM_PATTERN.fullmatch(get_image_id(record)):
                record[TAGS_KEY] = [match[1]]
        split = "val" if label_path.name == ROD_SPLIT_DIRECTORIES["val"] else "train"
        default_directory = self.directory / "raws" / ROD_SPLIT_DIRECTORIES[split]
        directories = self._find_directories(split, ".raw") or [default_directory]
        self._match_files(labels, directories, (".raw",))
        return labels

    def _find_training_labels(self) -> Path:
        if directories := self._find_directories("train", ".json"):
            return directories[0]
        raise RawError(self.describe_missing_labels(self.directory / "anno" / "00Train"))

    def _find_directories(self, split: str, suffix: str) -> list[Path]:
        """Return the directories of `split` that contain ROD's files with `suffix`."""
        return [
            directory
            for directory in sorted(self.directory.glob(f"[!.]*/{ROD_SPLIT_DIRECTORIES[split]}/"))
            if any(ROD_STEM_PATTERN.fullmatch(path.stem) for path in directory.glob(f"*{suffix}"))
        ]


def _read_label_file(path: Path) -> ImageLabels:
    """Read a LabelMe file in sensor coordinates, as the authors do whatever size it states."""
    width, height = ROD_SIZE
    return read_labelme_file(path)._replace(width=width, height=height)
