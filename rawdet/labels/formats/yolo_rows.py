"""Parse the shape in a YOLO row: a box, an oriented box, a polygon or a pose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rawdet.labels.label_set import parse_number

_CORNER_TOLERANCE = 1e-3  # as a fraction of the image size
_KEYPOINT_MARGIN = 0.05  # likewise; a keypoint may be slightly outside its box
_MIN_POSE_FRACTION = 0.8


@dataclass(frozen=True)
class RowFormat:
    """What data.yaml declares about the rows.

    Attributes:
        keypoint_value_count: the product of `kpt_shape`, or None if the key is absent.
        task: the value of `task`, such as "segment" or "obb", or an empty string.
    """

    keypoint_value_count: int | None = None
    task: str = ""


def parse_row_box(tokens: list[str], row_format: RowFormat) -> list[float]:
    """Return the normalized x0, y0, x1, y1 of the axis-aligned box around a row's shape.

    Args:
        tokens: the row's values after the class id.
        row_format: the dataset's declarations.

    Raises:
        ValueError: if the values are not a supported shape.
    """
    if (keypoint_value_count := row_format.keypoint_value_count) is not None:
        if len(tokens) != 4 and len(tokens) - 4 - keypoint_value_count not in (0, 1):
            raise ValueError(
                f"`kpt_shape` requires {4 + keypoint_value_count} values after the class id, "
                f"got {len(tokens)}"
            )
        tokens = tokens[:4]
    values = [parse_number(token, "a coordinate") for token in tokens]
    if len(values) == 5:
        _validate_no_angle(values.pop(), row_format)
    elif len(values) == 9 and _is_oriented_box(values):
        values.pop()  # a score or a track id
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            "expected `class x y width height`, or a class and a polygon, separated by spaces"
        )
    if max(map(abs, values)) >= 2:
        raise ValueError(
            f"coordinates must be fractions of the image size, got {max(values, key=abs):g}"
        )
    if len(values) > 4:
        return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    x, y, width, height = values
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _validate_no_angle(value: float, row_format: RowFormat) -> None:
    """Raise `ValueError` unless the value after a box can be a score or a track id."""
    is_score_or_id = 0 <= value <= 1 or (value >= -1 and value.is_integer())
    if value and (row_format.task == "obb" or not is_score_or_id):
        raise ValueError(
            f"the value after the box, {value:g}, appears to be an angle, whose unit is "
            "unknown; export oriented boxes as four corners"
        )


def _is_oriented_box(values: Sequence[float]) -> bool:
    """Return whether `values` are the corners of a parallelogram, as a normalized rectangle is."""
    return len(values) in (8, 9) and all(
        abs(values[axis] + values[axis + 4] - values[axis + 2] - values[axis + 6])
        < _CORNER_TOLERANCE
        for axis in (0, 1)
    )


def are_pose_rows(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether rows are consistent with a box followed by keypoints.

    One polygon can have that form by chance, so the rows of a split are tested together.

    Args:
        rows: the values after the class id, of each row that has more than five.
    """
    if len(set(map(len, rows))) != 1:
        return False
    return sum(map(_is_pose_row, rows)) >= _MIN_POSE_FRACTION * len(rows)


def _is_pose_row(tokens: Sequence[str]) -> bool:
    try:
        values = [parse_number(token, "a coordinate") for token in tokens]
    except ValueError:
        return False
    x, y, width, height, *keypoints = values
    half_width = width / 2
    half_height = height / 2
    overhang = max(abs(x - 0.5) + half_width, abs(y - 0.5) + half_height) - 0.5
    if overhang > _KEYPOINT_MARGIN or _is_oriented_box(values):
        return False
    # A keypoint is `x y` or `x y visibility`, and is at the origin if it is not labeled.
    return any(
        all(
            point == (0, 0)
            or max(abs(point[0] - x) - half_width, abs(point[1] - y) - half_height)
            <= _KEYPOINT_MARGIN
            for point in zip(keypoints[::stride], keypoints[1::stride], strict=True)
        )
        for stride in (2, 3)
        if len(keypoints) % stride == 0
    )
