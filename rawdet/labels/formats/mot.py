"""Read the ground truth of one video in the MOTChallenge text format.

A line is `frame, track id, left, top, width, height[, confidence, ...]`. Frames and pixels count
from 1, and a confidence of 0 marks a box to ignore. Of nine values, the eighth is a class.
"""

from __future__ import annotations

import re
from pathlib import Path

from rawdet.labels.label_set import LabelSet, VideoFrame, make_record, parse_number
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_text

_CLASS_FILE_NAME = "labels.txt"  # as CVAT exports it
_MAX_FRAME_NUMBER = 1_000_000
_PEDESTRIAN_CLASSES = (1, -1)
# MOT16's classes for a rider, a static person, a distractor, a reflection and a crowd.
_DISTRACTOR_CLASSES = (2, 7, 8, 12, 13)


def read_mot(
    path: Path, video_name: str, height: int, width: int, frame_numbers: range | None = None
) -> LabelSet:
    """Read a MOT file. Errors in single lines are collected in the result's `errors`.

    The only class is person, unless a labels.txt beside the file names the classes.

    Args:
        path: the file.
        video_name: the `video_id` of every frame.
        height: the video's height, in pixels.
        width: the video's width, in pixels.
        frame_numbers: the frames to return, from 1. Default: through the last labeled one.

    Returns:
        A record for each frame, whose `image_id` is the frame's number.
    """
    class_path = path.with_name(_CLASS_FILE_NAME)
    has_class_file = class_path.is_file() and class_path != path
    class_names = ["person"]
    if has_class_file:
        class_names = [name.strip() for name in read_text(class_path).strip().splitlines()]
    labels = LabelSet(path, class_names, list(range(1, len(class_names) + 1)))
    rows = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            if line.strip():
                rows[f"{path}:{line_number}"] = _parse_line(line, class_names, has_class_file)
        except ValueError as error:
            labels.errors.append(f"{path}:{line_number}: {error}")
    if not rows and not labels.errors:
        raise RawError(f"{path}: has no boxes; expected MOT lines")
    last_number = max((row[0] for row in rows.values()), default=0)
    records = {
        number: make_record(f"{number:06}", number, width, height)
        for number in frame_numbers or range(1, last_number + 1)
    }
    labels.records = list(records.values())
    labels.video_frames = {number: VideoFrame(video_name, number - 1) for number in records}
    for location, (number, box, annotation) in rows.items():
        # A track is labeled until it has left the frame entirely.
        is_visible = box[0] < width and box[1] < height and min(box[2:]) > 0
        if annotation and is_visible and number in records:
            labels.add_box(records[number], location, box, **annotation)
    return labels


def _parse_line(
    line: str, class_names: list[str], has_class_file: bool
) -> tuple[int, list[float], dict[str, int]]:
    """Return the frame number, the x0, y0, x1, y1 box and the annotation (empty to skip it)."""
    fields = re.split(r"\s*[,;]\s*|\s+", line.strip().rstrip(",;").rstrip())
    if len(fields) < 6:
        raise ValueError(
            f"expected frame, id, left, top, width and height, got {line.strip()!r:.60}"
        )
    names = ("frame", "id", "left", "top", "width", "height", "confidence", "class")
    values = [parse_number(field, name) for field, name in zip(fields, names, strict=False)]
    number, track_id, left, top, width, height = values[:6]
    if not 1 <= number <= _MAX_FRAME_NUMBER or not number.is_integer():
        raise ValueError(f"frame must be an integer from 1 to {_MAX_FRAME_NUMBER}, got {fields[0]}")
    if min(width, height) < 0:
        raise ValueError(f"the box has a negative width or height: {width:g}×{height:g}")
    box = [left - 1, top - 1, left - 1 + width, top - 1 + height]
    is_ignored = len(values) > 6 and values[6] == 0
    class_id = int(values[7]) if len(fields) in (8, 9) else 1
    if has_class_file:
        if not 1 <= class_id <= len(class_names):
            raise ValueError(f"class must be a line number of {_CLASS_FILE_NAME}, got {class_id}")
    elif class_id not in _PEDESTRIAN_CLASSES:
        if not is_ignored:
            raise ValueError(
                f"class {class_id} has no name; list the classes in a {_CLASS_FILE_NAME} beside it"
            )
        if class_id not in _DISTRACTOR_CLASSES:  # a vehicle or an occluder
            return int(number), box, {}
    class_index = class_id - 1 if has_class_file else 0
    annotation = {"category_id": class_index, "iscrowd": int(is_ignored), "track_id": int(track_id)}
    return int(number), box, annotation
