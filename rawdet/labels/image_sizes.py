"""Set the size of records whose labels have none, from the image or else from the RAW file."""

from __future__ import annotations

from pathlib import Path

from PIL import ExifTags, Image

from rawdet.labels.label_frame import LabelImageSize, infer_label_image_size
from rawdet.labels.label_set import UNSIZED_KEY, LabelSet, Record
from rawdet.raw.frame import Box
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.raw.io.reader import open_raw, resolve_sensor
from rawdet.utils.concurrency import map_with_progress
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.hashing import compute_fingerprint

_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

# The sensor box and camera crops by file fingerprint. Reading them decodes the file, and a
# training run reads its labels many times.
_WINDOW_CACHE: dict[str, tuple[Box, list[Box]]] = {}


def read_image_size(path: Path) -> LabelImageSize:
    """Return an image's size after EXIF rotation, as a labeling tool shows it, from its header."""
    with wrap_errors(path, "", Image.DecompressionBombError), Image.open(path) as image:
        width, height = image.size
        # For a PNG, `getexif` would decode the pixels.
        exif = image.getexif() if "exif" in image.info else {}
        is_transposed = exif.get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        return (height, width) if is_transposed else image.size


def set_record_size(record: Record, size: LabelImageSize) -> None:
    """Set the size of an unsized record, and scale its normalized boxes to pixels.

    Args:
        record: a record that has `UNSIZED_KEY`. It is modified in place.
        size: the labeled image's (width, height).
    """
    del record[UNSIZED_KEY]
    record["width"], record["height"] = size
    for annotation in record["annotations"]:
        annotation["bbox"] = [
            fraction * length for fraction, length in zip(annotation["bbox"], size * 2, strict=True)
        ]


def set_sizes_from_raw_files(labels: LabelSet) -> None:
    """Set each unsized record's size to that of the labeled window of its RAW file.

    If that fails, the record is marked `unresolved` and the error is added to `labels.errors`.
    """
    unsized_records = [
        record
        for record in labels.records
        if UNSIZED_KEY in record and not record.get("unresolved")
    ]
    for record, result in map_with_progress(_read_record_size, unsized_records, "sizes"):
        if isinstance(result, RawError):
            labels.errors.append(str(result))
            record["unresolved"] = True
        else:
            set_record_size(record, result)


def _read_record_size(record: Record) -> LabelImageSize:
    path = Path(record["file_name"])
    with wrap_errors(path):
        stat = split_frame_path(path)[0].stat()
    sensor = resolve_sensor(path, record.get("sensor"))
    key = compute_fingerprint(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, sensor)
    if key not in _WINDOW_CACHE:
        with open_raw(path, sensor) as frame:
            _WINDOW_CACHE[key] = (frame.sensor_box, list(frame.camera_crops))
    return infer_label_image_size(record, *_WINDOW_CACHE[key])
