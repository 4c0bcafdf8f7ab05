"""AODRaw (Li et al., CVPR 2025): Sony ARW files in nine light and weather conditions."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from rawdet.labels.directory_layouts import find_label_paths
from rawdet.labels.formats.coco import parse_coco
from rawdet.labels.label_set import TAGS_KEY, LabelSet
from rawdet.labels.public.base import PublicDataset, log_warning_once, set_camera_orientation
from rawdet.raw.sensor.public_datasets import (
    AODRAW_DOWNSAMPLED_DIRECTORIES,
    AODRAW_LABEL_GLOB,
    AODRAW_SLICE_DIRECTORY,
    read_aodraw_summary,
)
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_json


class _Variant(NamedTuple):
    """One form of the images. Its labels are `annotations/SPLIT_annotations{label_suffix}.json`."""

    label_suffix: str
    directory_names: tuple[str, ...]
    file_glob: str


_ORIGINAL = _Variant("", ("images",), "0000[0-7][0-9][0-9][0-9].ARW")
_DOWNSAMPLED = _Variant(
    "_downsample_scale3_bbox_min_size32", AODRAW_DOWNSAMPLED_DIRECTORIES, "0000*.npy"
)
_SLICED = _Variant("_slice_1280_300", (AODRAW_SLICE_DIRECTORY,), "0000*.npy")
_VARIANTS = (_ORIGINAL, _DOWNSAMPLED, _SLICED)
_IGNORE_CLASS = "ignore"
_CORRECTED_CLASS_NAMES = {"bicyle": "bicycle"}
_PORTRAIT_ORIENTATION = 8


class Aodraw(PublicDataset):
    """The original ARW files by default, or else the downsampled or the sliced arrays."""

    name = "AODRaw"

    def is_present(self) -> bool:
        """Test for AODRaw's classes in a label file, or for its images if there are no labels."""
        label_paths = sorted(self.directory.glob(AODRAW_LABEL_GLOB))
        if not label_paths:
            has_images = any(self._has_images(variant, "") for variant in _VARIANTS)
            return has_images and not any(
                path.is_file() or any(path.iterdir())
                for path in find_label_paths(self.directory).values()
            )
        try:
            return any(read_aodraw_summary(path).has_aodraw_classes for path in label_paths)
        except RawError:
            return True  # reading the split reports the damaged file

    def list_splits(self) -> dict[str, Path]:
        """Return `train` and `test` of the first variant that has images."""
        variants = (variant for variant in _VARIANTS if self._has_images(variant, "**/"))
        label_suffix = next(variants, _ORIGINAL).label_suffix
        return {
            split: self.directory / "annotations" / f"{split}_annotations{label_suffix}.json"
            for split in ("train", "test")
        }

    def read_split(self, label_path: Path) -> LabelSet:
        """Read a label file of any variant, which its name identifies."""
        if label_path.suffix.lower() != ".json":
            self._reject_label_path(label_path, "a JSON file in its annotations/")
        is_sliced = "slice" in label_path.name
        is_downsampled = "downsample" in label_path.name
        variant = _SLICED if is_sliced else _DOWNSAMPLED if is_downsampled else _ORIGINAL
        labels = parse_coco(label_path, read_json(label_path), skips_invalid_objects=True)
        labels.class_names = [_CORRECTED_CLASS_NAMES.get(name, name) for name in labels.class_names]
        _expand_ignore_regions(labels)
        directories = [self.directory / name for name in variant.directory_names]
        self._match_files(labels, directories, (".arw",) if variant is _ORIGINAL else (".npy",))
        portrait_count = 0
        for record in labels.records:
            is_portrait = record["height"] > record["width"]
            portrait_count += is_portrait
            if len(tags := record.get(TAGS_KEY, [])) > 1:  # the authors score combinations too
                tags.append("_".join(tags))
            if variant is _ORIGINAL:
                # The authors rotate by the JPEG, whose shape the labels have, not by the ARW's tag.
                set_camera_orientation(record, _PORTRAIT_ORIENTATION if is_portrait else 1)
                record["label_frame"] = "centred_crop"
        if variant is _DOWNSAMPLED and portrait_count:
            log_warning_once(
                f"{label_path}: has {portrait_count} portrait images, whose colors the authors' "
                "downsampling script mixes up; for correct colors, use the ARW files in images/"
            )
        return labels

    def _has_images(self, variant: _Variant, prefix: str) -> bool:
        return any(
            any((self.directory / name).glob(prefix + variant.file_glob, case_sensitive=False))
            for name in variant.directory_names
        )


def _expand_ignore_regions(labels: LabelSet) -> None:
    """Replace each box of the class `ignore` with a crowd box of every other class."""
    if _IGNORE_CLASS not in labels.class_names:
        return
    ignore_index = labels.class_names.index(_IGNORE_CLASS)
    del labels.class_names[ignore_index]
    del labels.category_ids[ignore_index]
    for record in labels.records:
        objects = []
        regions = []
        for annotation in record["annotations"]:
            class_index = annotation["category_id"]
            if class_index == ignore_index:
                regions += [
                    {"bbox": annotation["bbox"], "category_id": index, "iscrowd": 1}
                    for index in range(len(labels.class_names))
                ]
            else:
                annotation["category_id"] -= class_index > ignore_index
                objects.append(annotation)
        record["annotations"] = objects + regions
