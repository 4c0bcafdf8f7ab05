"""LIS (Chen et al., IJCV 2023): pairs of long and short exposures, as linear RGB PNG files."""

from __future__ import annotations

import re
from pathlib import Path

from rawdet.labels.formats.coco import parse_coco
from rawdet.labels.label_set import LabelSet
from rawdet.labels.public.base import PublicDataset, tag_exposures
from rawdet.raw.sensor.public_datasets import LIS_DIRECTORY_PATTERN, LIS_LABEL_GLOB
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_json

# By category id, as the authors' README gives them. The names in the label files are wrong.
_CLASS_NAMES = tuple("bicycle car motorbike bus bottle chair diningtable tvmonitor".split())
_LABEL_NAME_PATTERN = re.compile(r"lis_coco_png_(train|test|traintest)(\+1)?\.json")


class Lis(PublicDataset):
    """The short exposures by default. Their label files have `+1` in their names."""

    name = "LIS"

    def is_present(self) -> bool:
        """Test for LIS's label files, or for its first image if there are no labels."""
        if (self.directory / "annotations").is_dir():
            return any(self.directory.glob(LIS_LABEL_GLOB))
        return any(
            any(path.glob("JPEGImages/[0-9]*.png")) for path in self._find_directories("dark")
        )

    def list_splits(self) -> dict[str, Path]:
        """Return `train` and `test`: of the long exposures only if they alone were downloaded."""
        is_long = self._find_directories("normal") and not self._find_directories("dark")
        suffix = "" if is_long else "+1"
        return {
            split: self.directory / "annotations" / f"lis_coco_png_{split}{suffix}.json"
            for split in ("train", "test")
        }

    def read_split(self, label_path: Path) -> LabelSet:
        """Read a label file whose category ids the authors have documented."""
        match = _LABEL_NAME_PATTERN.fullmatch(label_path.name)
        if not match:  # the others are for the JPEGs, or number the classes differently
            self._reject_label_path(label_path, "one such as annotations/lis_coco_png_test+1.json")
        content = read_json(label_path)
        if isinstance(content, dict):
            category_ids = sorted(
                parse_coco(label_path, content | {"annotations": []}).category_ids
            )
            if category_ids != list(range(len(_CLASS_NAMES))):
                raise RawError(
                    f"{label_path}: has the category ids {category_ids}, expected 0 to 7; the "
                    "classes of LIS 1.1's ids are undocumented, so use the original annotations"
                )
            content["categories"] = [
                {"id": index, "name": name} for index, name in enumerate(_CLASS_NAMES)
            ]
        labels = parse_coco(label_path, content, skips_invalid_objects=True)
        tag_exposures(labels)
        exposure = "dark" if match[2] else "normal"
        default_directory = self.directory / f"RAW_{exposure.title()}"
        self._match_files(
            labels, self._find_directories(exposure) or [default_directory], (".png",)
        )
        return labels

    def read_daylight_split(self, label_path: Path) -> LabelSet:
        """Read the long exposures of the same scenes."""
        path = label_path.with_name(label_path.name.replace("+1", ""))
        if not path.exists():
            raise RawError(self.describe_missing_labels(path))
        return self.read_split(path)

    def _find_directories(self, exposure: str) -> list[Path]:
        return [
            path
            for path in sorted(self.directory.glob("RAW*/", case_sensitive=False))
            if (match := LIS_DIRECTORY_PATTERN.fullmatch(path.name))
            and match[1].lower() == exposure
        ]
