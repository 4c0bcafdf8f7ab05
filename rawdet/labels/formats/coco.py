"""Read and write COCO JSON."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from rawdet.labels.class_names import normalize_class_name, validate_distinct_class_names
from rawdet.labels.formats.attributes import (
    compute_axis_aligned_box,
    drop_free_text_attributes,
    find_absence_flag,
    is_ignored,
    parse_rotation_attribute,
    validate_no_angle_fields,
    validate_pixel_box,
)
from rawdet.labels.formats.roboflow import drop_project_category
from rawdet.labels.image_sizes import read_image_size
from rawdet.labels.label_set import (
    TAGS_KEY,
    UNSIZED_KEY,
    LabelSet,
    Record,
    VideoFrame,
    make_record,
    make_unsized_record,
    parse_number,
)
from rawdet.labels.renamed_files import is_roboflow_name
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_json

# The values of Detectron2's `BoxMode`.
_XYXY_ABS = 0
_XYWH_ABS = 1
_BOX_MODES = {"XYXY_ABS": _XYXY_ABS, "XYWH_ABS": _XYWH_ABS}


def read_coco(path: Path) -> LabelSet:
    """Read a COCO JSON file. Errors in single entries are collected in the result's `errors`.

    Raises:
        RawError: if the file is unreadable or is not COCO JSON.
    """
    return parse_coco(path, read_json(path))


def parse_coco(path: Path, content: Any, skips_invalid_objects: bool = False) -> LabelSet:
    """Convert the parsed JSON of a COCO file, as `read_coco` does.

    Args:
        path: the file.
        content: its parsed JSON.
        skips_invalid_objects: as in `LabelSet`.
    """
    if isinstance(content, dict) and "annotations" not in content:
        if "shapes" in content:
            raise RawError(
                f"{path}: is the LabelMe file of one image; put these files in the dataset's "
                "annotations/ directory, and pass the dataset directory"
            )
        _validate_no_misplaced_boxes(path, content)
        content["annotations"] = []  # a test set has none
    for section in ("images", "categories", "annotations"):
        if not isinstance(content, dict) or not isinstance(content.get(section), list):
            raise RawError(f"{path}: not COCO JSON; it has no `{section}` list")
    labels = LabelSet(path, skips_invalid_objects=skips_invalid_objects)
    categories = drop_project_category(content["categories"], content["annotations"])
    class_index_by_id = _read_categories(labels, categories)
    info = content.get("info")
    is_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"

    records: dict[int | str, Record | None] = {}
    for index, image in enumerate(content["images"]):
        with _collect_errors(labels, f"{path}: images[{index}]"):
            image_id = _parse_id(image["id"])
            if image_id in records:
                raise ValueError(f"id {image_id!r} is used twice")
            records[image_id] = None  # so that an invalid image's boxes are not reported too
            records[image_id] = _parse_image(image, image_id, is_label_studio)
    labels.records = [record for record in records.values() if record]
    if is_label_studio:
        for record in labels.records:
            _apply_exif_orientation(record, path.parent / "images")
    if any(isinstance(image_id, str) for image_id in records):
        for record in labels.records:  # pycocotools sorts ids, so they must have one type
            record["image_id"] = str(record["image_id"])
    for image in content["images"]:
        # Other uses of these keys are not errors, since the frames can be scored separately.
        with suppress(KeyError, ValueError, TypeError, OverflowError):
            video_frame = VideoFrame(_parse_id(image["video_id"]), int(image["frame_id"]))
            if image_record := records[_parse_id(image["id"])]:
                labels.video_frames[image_record["image_id"]] = video_frame

    for index, annotation in enumerate(content["annotations"]):
        location = f"{path}: annotations[{index}]"
        with _collect_errors(labels, location):
            image_id = _parse_id(annotation["image_id"])
            category_id = _parse_id(annotation["category_id"])
            if image_id not in records:
                raise ValueError(f"image_id {image_id!r} is not among the images")
            if category_id not in class_index_by_id:
                raise ValueError(f"category_id {category_id!r} is not among the categories")
            if image_record := records[image_id]:
                class_index = class_index_by_id[category_id]
                _add_annotation(labels, image_record, location, annotation, class_index)
    return labels


def _parse_image(image: dict[str, Any], image_id: int | str, is_label_studio: bool) -> Record:
    name = image["file_name"].strip()
    size = (image.get("width"), image.get("height"))
    if is_label_studio and size == (None, None):  # it omits the size of an image without boxes
        return make_unsized_record(name, image_id)
    record = make_record(name, image_id, *size)
    if tags := _parse_tags(image):
        record[TAGS_KEY] = tags
    if is_roboflow_name(name) and (original_name := (image.get("extra") or {}).get("name")):
        record["uploaded_as"] = original_name.strip()
    return record


def _parse_tags(image: dict[str, Any]) -> list[str]:
    """Return the distinct values of `tag` and `tags`, each of which is one value or a list.

    COCO does not define these keys, so a value that is not a name or a number is not an error.
    """
    values: list[Any] = []
    for key in ("tag", "tags"):
        value = image.get(key)
        values += value if isinstance(value, list) else [value]
    names = (value.get("name") if isinstance(value, dict) else value for value in values)
    tags = (" ".join(str(name).split()) for name in names if type(name) in (str, int, float))
    return list(dict.fromkeys(filter(None, tags)))


def _apply_exif_orientation(record: Record, image_directory: Path) -> None:
    """Set the upright size, if the record has the stored size of an EXIF-rotated image.

    Label Studio states the stored size of an image that it exports, but its boxes are upright.
    """
    with suppress(RawError):  # the export need not include the images
        size = read_image_size(image_directory / PureWindowsPath(record["file_name"]).name)
        if size == (record["height"], record["width"]):
            record["width"], record["height"] = size


def _validate_no_misplaced_boxes(path: Path, content: dict[str, Any]) -> None:
    """Raise `RawError` if a file without `annotations` has boxes under another key."""
    for key, section in content.items():
        entry = section[0] if isinstance(section, list) and section else None
        if isinstance(entry, dict) and entry.keys() & {"bbox", "annotations", "objects"}:
            raise RawError(
                f"{path}: not COCO JSON; its boxes are under `{key}`, not in an `annotations` list"
            )


@contextmanager
def _collect_errors(labels: LabelSet, location: str) -> Iterator[None]:
    """Catch an error in parsing the entry at `location`, and append it to `labels.errors`."""
    try:
        yield
    except KeyError as error:
        labels.errors.append(f"{location}: has no {error}")
    except ValueError as error:
        labels.errors.append(f"{location}: {error}")
    except (TypeError, AttributeError):
        labels.errors.append(f"{location}: does not have the structure of a COCO JSON entry")


def _parse_id(value: Any) -> int | str:
    """Normalize an id, so that 7, 7.0 and "7" are equal. Keep it a string beyond int64."""
    if isinstance(value, str):
        text = value.strip()
        return int(text) if text.isdecimal() and len(text) < 19 and str(int(text)) == text else text
    if parse_number(value, "an id") != int(value) and not isinstance(value, int):
        raise ValueError(f"an id must be an integer or a string, got {value!r}")
    return int(value) if abs(value) < 2**63 else str(value)


def _read_categories(labels: LabelSet, categories: list[Any]) -> dict[int | str, int]:
    """Set the classes of `labels`, and return the class index of each category id."""
    names: dict[Any, str] = {}
    for index, category in enumerate(categories):
        with _collect_errors(labels, f"{labels.source_path}: categories[{index}]"):
            category_id = _parse_id(category["id"])
            if category_id in names:
                raise ValueError(f"id {category_id!r} is used twice")
            names[category_id] = str(category["name"]).strip()
            if category["name"] is None or not names[category_id]:
                raise ValueError(
                    f"has no name; expected a nonempty string, got {category['name']!r}"
                )
    validate_distinct_class_names(names.values(), labels.source_path)
    has_integer_ids = all(isinstance(category_id, int) for category_id in names)
    class_index_by_id = {}
    class_index_by_name: dict[str, int] = {}
    for category_id in sorted(names) if has_integer_ids else names:
        normalized_name = normalize_class_name(names[category_id])
        if normalized_name not in class_index_by_name:
            class_index_by_name[normalized_name] = len(labels.class_names)
            labels.class_names.append(names[category_id])
            labels.category_ids.append(category_id if has_integer_ids else len(labels.class_names))
        class_index_by_id[category_id] = class_index_by_name[normalized_name]
    return class_index_by_id


def _add_annotation(
    labels: LabelSet, record: Record, location: str, annotation: dict[str, Any], class_index: int
) -> None:
    if UNSIZED_KEY in record:
        raise ValueError("its image has no width and height")
    attributes = drop_free_text_attributes(_parse_attributes(annotation))
    if flag_name := find_absence_flag(annotation, attributes):
        labels.warnings.append(f"{location}: is marked `{flag_name}` and is skipped")
        return
    box = _parse_box(annotation)
    validate_no_angle_fields(annotation)
    if angle := parse_rotation_attribute(attributes):
        box = _apply_rotation(box, angle, annotation.get("segmentation"))
    optional_fields = {}
    if annotation.get("segmentation"):
        optional_fields["segmentation"] = annotation["segmentation"]
    if annotation.get("area"):
        optional_fields["area"] = parse_number(annotation["area"], "area")
    # Every ignore flag becomes `iscrowd`, the only one that COCO evaluation reads.
    iscrowd = int(is_ignored(annotation, attributes))
    labels.add_box(
        record, location, box, category_id=class_index, iscrowd=iscrowd, **optional_fields
    )


def _parse_attributes(annotation: dict[str, Any]) -> dict[str, Any]:
    """Return `attributes`, which is a mapping (CVAT) or a list of names and values, as a dict."""
    attributes = annotation.get("attributes")
    if isinstance(attributes, list):
        items = (item for item in attributes if isinstance(item, dict) and "name" in item)
        return {str(item["name"]): item.get("value") for item in items}
    return attributes if isinstance(attributes, dict) else {}


def _parse_box(annotation: dict[str, Any]) -> list[float]:
    """Return `bbox` as x0, y0, x1, y1 in the label frame, before any rotation."""
    values = annotation["bbox"]
    if isinstance(values, list) and len(values) in (5, 8):
        raise ValueError(
            f"bbox has {len(values)} values, like a rotated box; export axis-aligned boxes"
        )
    if not isinstance(values, list) or len(values) != 4:
        raise ValueError("bbox must be [x, y, width, height]")
    box = [parse_number(value, "a bbox value") for value in values]
    mode = annotation.get("bbox_mode")
    if isinstance(mode, str):
        mode_name = mode.strip().upper().removeprefix("BOXMODE.")
        mode = int(mode_name) if mode_name.isdecimal() else _BOX_MODES.get(mode_name, mode)
    if mode in (None, _XYWH_ABS):
        box[2] += box[0]
        box[3] += box[1]
    elif mode != _XYXY_ABS:
        raise ValueError(f"bbox_mode must be XYWH_ABS or XYXY_ABS, got {mode!r:.40}")
    validate_pixel_box(box)
    return box


def _apply_rotation(box: list[float], angle: float, segmentation: Any) -> list[float]:
    """Return the axis-aligned box around a shape that has a `rotation` attribute."""
    if not segmentation:
        return compute_axis_aligned_box(box, angle)
    # An exported mask or polygon is already rotated, although the attribute remains.
    if isinstance(segmentation, dict):
        return box
    coordinates = [
        parse_number(value, "a segmentation value") for polygon in segmentation for value in polygon
    ]
    xs = coordinates[::2]
    ys = coordinates[1::2]
    if len(set(xs)) <= 2 and len(set(ys)) <= 2:
        raise ValueError(
            "has a `rotation` and an axis-aligned `segmentation`; remove whichever is wrong"
        )
    return [min(xs), min(ys), max(xs), max(ys)]


def to_coco(labels: LabelSet) -> dict[str, Any]:
    """Convert `labels` to a COCO JSON dict that pycocotools evaluates correctly."""
    annotations: list[dict[str, Any]] = []
    for record in labels.records:
        for annotation in record["annotations"]:
            x0, y0, x1, y1 = annotation["bbox"]
            annotations.append(
                {
                    "area": (x1 - x0) * (y1 - y0),
                    **annotation,
                    "id": len(annotations) + 1,  # pycocotools treats a match to id 0 as no match
                    "image_id": record["image_id"],
                    "category_id": labels.category_ids[annotation["category_id"]],
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                }
            )
    image_keys = ("file_name", "width", "height", TAGS_KEY)
    video_fields = {image_id: frame._asdict() for image_id, frame in labels.video_frames.items()}
    return {
        "info": {},
        "images": [
            {"id": record["image_id"], **{key: record[key] for key in image_keys if key in record}}
            | video_fields.get(record["image_id"], {})
            for record in labels.records
        ],
        "categories": [
            {"id": category_id, "name": name}
            for category_id, name in zip(labels.category_ids, labels.class_names, strict=True)
        ],
        "annotations": annotations,
    }
