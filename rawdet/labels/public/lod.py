"""LOD (Hong et al., BMVC 2021): pairs of long and short exposures, as Canon CR2 files."""

from __future__ import annotations

import re
from pathlib import Path

from rawdet.labels.formats.coco import read_coco
from rawdet.labels.formats.per_image import read_lines, read_per_image_labels
from rawdet.labels.formats.voc import read_voc_file
from rawdet.labels.label_set import TAGS_KEY, LabelSet
from rawdet.labels.public.base import (
    SHORT_EXPOSURE_TAG,
    PublicDataset,
    get_image_id,
    has_voc_classes,
    set_camera_orientation,
    tag_exposures,
)

_CLASS_NAMES = tuple("bicycle chair diningtable bottle motorbike car tvmonitor bus".split())
_LABEL_DIRECTORY_PATTERN = re.compile(r"(?:RAW|RGB)[-_](dark|normal)[-_]Annotations.*", re.I)
_RAW_DIRECTORY_NAME = "all_raw"


class Lod(PublicDataset):
    """The short exposures by default. The authors publish no split lists."""

    name = "LOD"

    def is_present(self) -> bool:
        """Test for numbered XML files with LOD's classes, or for CR2 files without labels."""
        if directories := self._find_label_directories("dark", "normal"):
            return any(map(_has_lod_labels, directories))
        raw_paths = (self.directory / _RAW_DIRECTORY_NAME).glob("*.CR2")
        return any(path.stem.isdecimal() for path in raw_paths)

    def list_splits(self) -> dict[str, Path]:
        """Return the custom splits, or else `all`, which has one exposure of each scene."""
        return self._find_custom_splits() or {"all": self._get_label_directory("dark", "normal")}

    def read_split(self, label_path: Path) -> LabelSet:
        """Read a directory of XML files, a list of ids of one exposure, or a COCO file."""
        labels = self._read_labels(label_path)
        self._match_cr2_files(labels)
        return labels

    def read_daylight_split(self, label_path: Path) -> LabelSet:
        """Read the long exposures, whose ids precede those of the short ones."""
        labels = self._read_labels(label_path)
        tag_exposures(labels)
        for record in labels.records:
            if record.get(TAGS_KEY) == [SHORT_EXPOSURE_TAG]:
                record["file_name"] = str(int(get_image_id(record)) - 1)
        self._match_cr2_files(labels)
        return labels

    def _read_labels(self, label_path: Path) -> LabelSet:
        if label_path.suffix.lower() == ".json":
            return read_coco(label_path)
        label_directory = label_path
        if not label_path.is_dir():
            has_odd_ids = any(
                re.search(r"[13579](\.\w+)?$", line) for line in read_lines(label_path)
            )
            label_directory = self._get_label_directory("normal" if has_odd_ids else "dark")
        return read_per_image_labels(
            read_voc_file,
            "XML",
            label_directory,
            label_path,
            _CLASS_NAMES,
            skips_invalid_objects=True,
        )

    def _match_cr2_files(self, labels: LabelSet) -> None:
        tag_exposures(labels)
        raw_directory = self.directory / _RAW_DIRECTORY_NAME
        self._match_files(labels, [raw_directory, self.directory], (".cr2",))
        if all(record.get("unresolved") for record in labels.records):
            labels.missing_file_errors = [
                f"{raw_directory}: has none of the CR2 files of {labels.source_path.name}; "
                'download LOD\'s "original sensor raw data", since the encoding of its rendered '
                "RAW images is undocumented"
            ]
        for record in labels.records:
            set_camera_orientation(record, 1)  # the labeled images are never rotated

    def _get_label_directory(self, *exposures: str) -> Path:
        directories = self._find_label_directories(*exposures)
        return directories[0] if directories else self.directory / f"RAW-{exposures[0]}-Annotations"

    def _find_label_directories(self, *exposures: str) -> list[Path]:
        """Return the label directories in the order of `exposures`, RAW before RGB."""
        paths = sorted(self.directory.glob("R*Annotations*/", case_sensitive=False))
        return [
            path
            for exposure in exposures
            for path in paths
            if (match := _LABEL_DIRECTORY_PATTERN.fullmatch(path.name))
            and match[1].lower() == exposure
        ]


def _has_lod_labels(directory: Path) -> bool:
    paths = (path for path in directory.rglob("*.xml") if path.stem.isdecimal())
    return has_voc_classes(paths, _CLASS_NAMES)
