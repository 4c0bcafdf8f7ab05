"""Handle the preprocessing, augmentation and extra category of Roboflow exports."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_text

AUGMENTATION_HINT = (
    "boxes on flipped or rotated copies cannot be mapped to a RAW file, so export a version "
    "with no augmentations"
)

_PAD_OR_CROP_PATTERN = re.compile(
    r"^\* (Resize to \S+ \((?!Stretch|Fit within).*\)|(Static|Dynamic) Crop|Tile|Isolate)",
    re.MULTILINE,
)
_AUGMENTATION_PATTERN = re.compile(
    r"^The following (augmentation was|transformations were) ", re.MULTILINE
)


def validate_roboflow_export(directory: Path, label_path: Path) -> None:
    """Check the processing steps that README.roboflow.txt lists, if that file exists.

    Args:
        directory: the dataset directory.
        label_path: the labels of the split. Roboflow augments only the `train` split.

    Raises:
        RawError: if the split's images were padded, cropped or augmented.
    """
    path = directory / "README.roboflow.txt"
    readme = read_text(path) if path.is_file() else ""
    if match := _PAD_OR_CROP_PATTERN.search(readme):
        raise RawError(
            f"{path}: `{match[1]}` padded or cropped the images; export a version without that step"
        )
    is_training_split = "train" in (label_path.parent.name, label_path.stem)
    if is_training_split and _AUGMENTATION_PATTERN.search(readme):
        raise RawError(f"{path}: lists augmentations; {AUGMENTATION_HINT}")


def drop_project_category(categories: list[Any], annotations: list[Any]) -> list[Any]:
    """Return `categories` without the unused parent category that Roboflow puts first.

    Args:
        categories: the unvalidated `categories` list of a COCO file.
        annotations: its unvalidated `annotations` list. A category that has boxes is kept.
    """
    if len(categories) < 2 or not all(isinstance(category, dict) for category in categories):
        return categories
    first, *others = categories
    is_parent = (first.get("id"), first.get("supercategory")) == (0, "none") and all(
        other.get("supercategory") == first.get("name") for other in others
    )
    used_ids = (entry.get("category_id") for entry in annotations if isinstance(entry, dict))
    if is_parent and not any(category_id in (0, "0") for category_id in used_ids):
        return others
    return categories
