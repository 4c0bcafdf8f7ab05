"""The labels of one split with their errors, and the parsers that all label formats share."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rawdet.utils.errors import RawError

Record = dict[str, Any]
"""A Detectron2 dataset dict, with each `bbox` as x0, y0, x1, y1 in the label frame."""

UNSIZED_KEY = "unsized"
"""The key that marks a record whose size is 1×1 until `set_record_size` sets the real one."""

TAGS_KEY = "tags"
"""The optional key of a record's conditions, such as ["low_light", "rain"]. No detection depends on
them, so fingerprints exclude them."""

_MAX_IMAGE_LENGTH = 1_000_000
_FALSE_STRINGS = ("false", "no", "none", "", "unspecified", "__undefined__")


class VideoFrame(NamedTuple):
    """The position of an image in a video. The fields are keys of a COCO image entry."""

    video_id: int | str
    frame_id: int


@dataclass
class LabelSet:
    """The labels of one split. Readers collect errors here, so that one pass reports them all.

    Attributes:
        source_path: the label file or directory that was read.
        class_names: the class names. An annotation's `category_id` is an index into this list.
        category_ids: the label file's id for each class, in ascending order.
        records: one record for each image.
        errors: messages for errors that make the labels unusable.
        missing_file_errors: a message for each RAW file, or directory of them, that is missing.
        warnings: messages for boxes that were skipped because they describe no object.
        image_names_by_path: the name in the labels of each RAW file. It is empty if
            `match_folders` is false.
        video_frames: the position of each image that is a frame of a video, by `image_id`.
        skips_invalid_objects: whether an unknown class or a box outside its image is a warning
            instead of an error, as in the loaders of public datasets, whose labels are fixed.
    """

    source_path: Path
    class_names: list[str] = field(default_factory=list)
    category_ids: list[int] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    missing_file_errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    image_names_by_path: dict[str, str] = field(default_factory=dict)
    video_frames: dict[int | str, VideoFrame] = field(default_factory=dict)
    skips_invalid_objects: bool = False

    def reject_object(self, location: str, reason: str) -> None:
        """Raise `ValueError(reason)`, or with `skips_invalid_objects`, add a warning instead."""
        if not self.skips_invalid_objects:
            raise ValueError(reason)
        self.warnings.append(f"{location}: {reason}; it is skipped")

    def add_box(self, record: Record, location: str, box: list[float], **annotation: Any) -> None:
        """Append an annotation, clipped to the image as predictions are. Skip an empty box.

        Args:
            record: the record of the image.
            location: the box's position in the label file, for the warning about an empty box.
            box: x0, y0, x1, y1 in the label frame.
            **annotation: the annotation's other keys, such as `category_id` and `iscrowd`.

        Raises:
            ValueError: if `box` has a negative size or is entirely outside the image.
        """
        x0, y0, x1, y1 = box
        width = record["width"]
        height = record["height"]
        if x1 < x0 or y1 < y0:
            size_text = f"{x1 - x0:g}×{y1 - y0:g}"
            self.reject_object(location, f"the box has a negative width or height: {size_text}")
        elif x1 == x0 or y1 == y0:
            self.warnings.append(f"{location}: the box has no area and is skipped")
        elif x0 >= width or y0 >= height or x1 <= 0 or y1 <= 0:
            size_text = "" if UNSIZED_KEY in record else f"{width}×{height} "
            self.reject_object(location, f"the box is outside its {size_text}image")
        else:
            clipped_box = [max(x0, 0.0), max(y0, 0.0), min(x1, width), min(y1, height)]
            record["annotations"].append({"bbox": clipped_box, **annotation})


def raise_if_errors(errors: list[str]) -> None:
    """Raise `RawError` with the first of `errors` and the number of others, if there are any."""
    if len(errors) > 1:
        raise RawError(f"{errors[0]} (and {len(errors) - 1} more after this one)")
    if errors:
        raise RawError(errors[0])


def make_record(name: str, image_id: int | str, width: object, height: object) -> Record:
    """Return a record without annotations.

    Args:
        name: the record's `file_name`.
        image_id: an id that is unique in the split.
        width: the labeled image's width in pixels, as a number or a string.
        height: the labeled image's height, likewise.

    Raises:
        ValueError: if `width` or `height` is not a number or is out of range.
    """
    size = {"width": parse_number(width, "width"), "height": parse_number(height, "height")}
    if not all(1 <= length <= _MAX_IMAGE_LENGTH for length in size.values()):
        raise ValueError(
            f"width and height must be the labeled image's, from 1 to {_MAX_IMAGE_LENGTH}, "
            f"got {width}×{height}"
        )
    rounded_size = {key: round(length) for key, length in size.items()}
    return {"file_name": name, "image_id": image_id, **rounded_size, "annotations": []}


def make_unsized_record(name: str, image_id: int | str) -> Record:
    """Return a 1×1 record, for normalized boxes. The arguments are those of `make_record`."""
    return make_record(name, image_id, 1, 1) | {UNSIZED_KEY: True}


def parse_number(value: Any, field_name: str) -> float:
    """Convert a value from a label file to a float.

    Args:
        value: a number or a string, or None if the field is absent.
        field_name: the name of the value in the error message.

    Raises:
        ValueError: if `value` is not a finite number.
    """
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if value is None:
        raise ValueError(f"{field_name} is missing")
    if not math.isfinite(number):
        raise ValueError(f"{field_name} must be a finite number, got {value!r:.40}")
    return number


def parse_flag(value: object, field_name: str) -> bool:
    """Convert a value from a label file to a bool.

    Args:
        value: a number, "true", "false", "yes" or "no". None and an empty string are false.
        field_name: the name of the value in the error message.

    Raises:
        ValueError: if `value` is none of these.
    """
    text = str(value).strip().lower()
    if text in ("true", "yes"):
        return True
    return text not in _FALSE_STRINGS and bool(parse_number(text, field_name))
