"""Read LabelMe labels: one JSON file for each image, with a list of shapes."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rawdet.labels.formats.attributes import find_absence_flag, is_ignored, validate_pixel_box
from rawdet.labels.formats.per_image import ImageLabels, LabeledObject, read_per_image_labels
from rawdet.labels.label_set import LabelSet, parse_number
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_json

_SIGNATURE_PATTERN = re.compile(rb'"(shapes|imagePath|imageData)"\s*:')
_SIGNATURE_BYTE_COUNT = 65_536
_BOUNDED_SHAPE_TYPES = ("rectangle", "polygon", "mask", "rotation", "oriented_rectangle")


def is_labelme_directory(directory: Path) -> bool:
    """Return whether the first JSON file in `directory` or a subdirectory has LabelMe's keys.

    Only the start of the file is read, because it may be a large COCO file.
    """
    paths = sorted(directory.glob("[!.]*.json", case_sensitive=False)) or sorted(
        directory.glob("[!.]*/[!.]*.json", case_sensitive=False)
    )
    try:
        with paths[0].open("rb") as file:
            return bool(_SIGNATURE_PATTERN.search(file.read(_SIGNATURE_BYTE_COUNT)))
    except (IndexError, OSError):
        return False


def read_labelme(
    directory: Path,
    split_path: Path | None,
    class_names: Sequence[str] | None = None,
    match_folders: bool = True,
) -> LabelSet:
    """Read LabelMe JSON files. The arguments and errors are those of `read_per_image_labels`."""
    return read_per_image_labels(
        read_labelme_file, "JSON", directory, split_path, class_names, match_folders
    )


def read_labelme_file(path: Path) -> ImageLabels:
    """Read one JSON file, whose entries are its `shapes`."""
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        raise RawError(f"{path}: not LabelMe JSON; it has no `shapes` list")
    return ImageLabels(
        content.get("imageWidth"), content.get("imageHeight"), content["shapes"], _parse_shape
    )


def _parse_shape(shape: Any) -> LabeledObject | str:
    """Return the object, or the name of the flag that marks it as absent."""
    if not isinstance(shape, dict):
        raise ValueError("expected a mapping with `label` and `points`")
    flags = shape["flags"] if isinstance(shape.get("flags"), dict) else {}
    if flag_name := find_absence_flag(shape, flags):
        return flag_name
    points = shape.get("points")
    if not isinstance(points, list) or not all(
        isinstance(point, list) and len(point) == 2 for point in points
    ):
        raise ValueError(f"`points` must be a list of [x, y], got {points!r:.40}")
    shape_type = shape.get("shape_type") or "polygon"
    if shape_type not in (*_BOUNDED_SHAPE_TYPES, "circle"):
        raise ValueError(
            f"`shape_type` {shape_type!r:.40} has no box; use a rectangle or a polygon"
        )
    if len(points) < 2:
        raise ValueError(f"a {shape_type} requires at least 2 `points`, got {len(points)}")
    xs = [parse_number(x, "a coordinate") for x, _ in points]
    ys = [parse_number(y, "a coordinate") for _, y in points]
    box = [min(xs), min(ys), max(xs), max(ys)]
    if shape_type == "circle":  # its center, and a point on its circumference
        radius = math.hypot(xs[1] - xs[0], ys[1] - ys[0])
        box = [xs[0] - radius, ys[0] - radius, xs[0] + radius, ys[0] + radius]
    validate_pixel_box(box)
    label = shape.get("label")
    return LabeledObject("" if label is None else str(label), box, is_ignored(shape, flags))
