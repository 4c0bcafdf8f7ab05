"""Read label_settings.yaml, which describes how labeled images relate to their RAW files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from rawdet.labels.label_set import parse_flag, parse_number
from rawdet.utils.errors import RawError, prefix_errors
from rawdet.utils.file_io import read_yaml
from rawdet.utils.validation import normalize_keys

LABEL_SETTINGS_FILE = "label_settings.yaml"

LabelFrame = str | Sequence[float]
"""One of `_NAMED_FRAMES`, or x0, y0, x1, y1 in the sensor frame."""

_NAMED_FRAMES = ("whole", "camera_crop", "centred_crop")
_EXPECTED_FRAME = f"{', '.join(_NAMED_FRAMES)}, or [x0, y0, x1, y1] in sensor pixels"


@dataclass(frozen=True)
class LabelSettings:
    """The label settings of one dataset.

    Attributes:
        label_frame: the window of the sensor that the labeled images show, or None to infer it.
        match_folders: whether the directories in an image's name must agree with its RAW file's.
        lens_corrected: whether the images have the distortion correction that a RAW file records.
        stretched: whether the images were resized to another aspect ratio, such as a square.
    """

    label_frame: LabelFrame | None = None
    match_folders: bool = True
    lens_corrected: bool = True
    stretched: bool = False


def read_label_settings(directory: Path, **overrides: object) -> LabelSettings:
    """Return the label settings of a dataset.

    Args:
        directory: the directory that contains label_settings.yaml. The file is optional.
        **overrides: fields of `LabelSettings`. Those that are not None override the file.

    Raises:
        RawError: if a key is unknown or a value is invalid.
    """
    path = directory / LABEL_SETTINGS_FILE
    content = read_yaml(path) if path.is_file() else None
    with prefix_errors(path):
        file_values = _parse_settings({} if content is None else content)
    with prefix_errors(f"the labels in {directory}"):
        return LabelSettings(**file_values | _parse_settings(overrides))


def _parse_settings(content: Any) -> dict[str, Any]:
    """Return the validated values of `content`, without those that are None."""
    known_keys = [field.name for field in fields(LabelSettings)]
    values = {}
    for key, value in normalize_keys(content, known_keys, "label").items():
        if value is None:
            continue
        is_frame = key == "label_frame"
        try:
            values[key] = _parse_label_frame(value) if is_frame else _parse_boolean(value, key)
        except ValueError as error:
            expected = _EXPECTED_FRAME if is_frame else "true or false"
            raise RawError(f"`{key}` must be {expected}, got {value!r:.60}") from error
    return values


def _parse_boolean(value: object, key: str) -> bool:
    return parse_flag({"on": True, "off": False}.get(str(value).lower(), value), key)


def _parse_label_frame(value: object) -> LabelFrame:
    if isinstance(value, str) and value.strip().lower() in _NAMED_FRAMES:
        return value.strip().lower()
    if isinstance(value, list | tuple):
        x0, y0, x1, y1 = (parse_number(edge, "an edge") for edge in value)
        if 0 <= x0 <= x1 - 1 and 0 <= y0 <= y1 - 1:
            return (x0, y0, x1, y1)
    raise ValueError(f"expected {_EXPECTED_FRAME}")
