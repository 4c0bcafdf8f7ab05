"""Interpret the flags and rotation that labeling tools attach to a box, in any label format."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from rawdet.labels.label_set import parse_flag, parse_number

AnnotationFields = Mapping[str, Any]
"""The fields of one annotation, or its user-defined attributes, by name."""

_IGNORE_KEYS = ("iscrowd", "crowd", "ignore", "ignored", "difficult", "groupof", "isgroupof")
_ABSENCE_KEYS = ("outside", "deleted")
_ANGLE_KEYS = ("rotation", "rotated", "angle", "theta")
_MAX_NORMALIZED_COORDINATE = 1.001  # allows for rounding


def _find_fields(keys: tuple[str, ...], *field_mappings: AnnotationFields) -> list[tuple[str, Any]]:
    """Return the items that match `keys`, ignoring case and separators: `Is_Crowd` is `iscrowd`."""
    return [
        (key, value)
        for fields in field_mappings
        for key, value in fields.items()
        if key.lower().replace("_", "").replace("-", "").replace(" ", "") in keys
    ]


def drop_free_text_attributes(attributes: AnnotationFields) -> dict[str, Any]:
    """Return `attributes` without those whose value is free text.

    Users choose the attribute names, so `crowd: dense` is a comment and not the crowd flag.
    """
    return {key: value for key, value in attributes.items() if not _is_free_text(value)}


def _is_free_text(value: object) -> bool:
    try:
        parse_flag(value, "")
    except ValueError:
        return isinstance(value, str | list | dict)
    return False


def is_ignored(*field_mappings: AnnotationFields) -> bool:
    """Return whether a field marks the box as a region to ignore rather than as one object.

    Args:
        *field_mappings: the annotation's fields and its user-defined attributes.
    """
    return any(parse_flag(value, key) for key, value in _find_fields(_IGNORE_KEYS, *field_mappings))


def find_absence_flag(*field_mappings: AnnotationFields) -> str | None:
    """Return the name of a field that marks the object as absent from the image, or None.

    Args:
        *field_mappings: as in `is_ignored`.
    """
    fields = _find_fields(_ABSENCE_KEYS, *field_mappings)
    return next((key for key, value in fields if parse_flag(value, key)), None)


def validate_no_angle_fields(*field_mappings: AnnotationFields) -> None:
    """Raise `ValueError` if a field contains a nonzero angle, whose convention is unknown.

    Args:
        *field_mappings: as in `is_ignored`.
    """
    for key, value in _find_fields(_ANGLE_KEYS, *field_mappings):
        is_rotated = parse_flag(value, key)  # True for a nonzero number
        if is_rotated:
            raise ValueError(
                f"`{key}` must be 0, got {str(value).strip()}: its unit and center of rotation are "
                "unknown; export axis-aligned boxes, or remove the field if these are not rotated"
            )


def parse_rotation_attribute(attributes: AnnotationFields) -> float:
    """Return CVAT's `rotation` about the box's center, in radians in [0, π)."""
    degrees = attributes.get("rotation")
    is_rotated = parse_flag(degrees, "rotation")  # True for a nonzero number
    if not is_rotated:
        return 0.0
    return math.radians(parse_number(degrees, "rotation") % 180)


def compute_axis_aligned_box(box: list[float], angle: float) -> list[float]:
    """Return the x0, y0, x1, y1 box that encloses a rotated box.

    Args:
        box: x0, y0, x1, y1 before the rotation.
        angle: the rotation about the box's center, in radians.
    """
    x0, y0, x1, y1 = box
    if not angle or x1 <= x0 or y1 <= y0:  # an invalid box must stay invalid, to be reported
        return box
    cos = abs(math.cos(angle))
    sin = abs(math.sin(angle))
    half_width = ((x1 - x0) * cos + (y1 - y0) * sin) / 2
    half_height = ((x1 - x0) * sin + (y1 - y0) * cos) / 2
    center_x = (x0 + x1) / 2
    center_y = (y0 + y1) / 2
    return [
        center_x - half_width,
        center_y - half_height,
        center_x + half_width,
        center_y + half_height,
    ]


def validate_pixel_box(box: list[float]) -> None:
    """Raise `ValueError` if an x0, y0, x1, y1 `box` appears to be normalized to [0, 1]."""
    x0, y0, x1, y1 = box
    if max(x1, y1) <= _MAX_NORMALIZED_COORDINATE and 0 < x1 - x0 < 1 and 0 < y1 - y0 < 1:
        raise ValueError(
            f"box {box} appears to be normalized to [0, 1]; expected pixel coordinates"
        )
