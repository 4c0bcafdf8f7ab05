"""Read Pascal VOC labels: one XML file for each image, and a list of image ids for each split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from rawdet.labels.formats.attributes import (
    compute_axis_aligned_box,
    drop_free_text_attributes,
    find_absence_flag,
    is_ignored,
    parse_rotation_attribute,
    validate_no_angle_fields,
    validate_pixel_box,
)
from rawdet.labels.formats.per_image import (
    ImageLabels,
    LabeledObject,
    read_lines,
    read_per_image_labels,
)
from rawdet.labels.label_set import LabelSet, parse_number
from rawdet.utils.errors import RawError, wrap_errors

_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_NON_BOX_TAGS = ("polygon", "rotated_bndbox", "points", "point", "segm", "mask", "line", "circle")


def read_voc(
    xml_directory: Path,
    split_path: Path | None,
    class_names: Sequence[str] | None = None,
    match_folders: bool = True,
) -> LabelSet:
    """Read VOC XML files. The arguments and errors are those of `read_per_image_labels`."""
    empty_image_ids = _read_empty_image_ids(xml_directory, split_path)
    return read_per_image_labels(
        read_voc_file, "XML", xml_directory, split_path, class_names, match_folders, empty_image_ids
    )


def _read_empty_image_ids(xml_directory: Path, split_path: Path | None) -> list[str]:
    """Return the ids that a Datumaro export lists for the split as having no annotations.

    Such an image has no XML file, and is listed for every task, including Action. An image whose
    shapes VOC cannot store has no XML file either, but is not listed for that task.
    """
    directory = xml_directory.parent
    if not (directory / "labelmap.txt").is_file():
        return []
    return [
        image_id
        for path in sorted(directory.glob("ImageSets/Action/[!.]*.txt"))
        # `ACTION_SPLIT.txt` is a list of image-level labels, and has no counterpart in Main.
        if (directory / "ImageSets/Main" / path.name).is_file()
        and (not split_path or path.name == split_path.name)
        for image_id in read_lines(path)
    ]


def read_voc_file(path: Path) -> ImageLabels:
    """Read one XML file, whose entries are its <object> elements."""
    with wrap_errors(path, "malformed XML", ElementTree.ParseError, ValueError, LookupError):
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    for element in root.iter():  # so that <Object> and tags in a namespace are found too
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.find("size") is None:
        raise RawError(f"{path}: has no <size>, so it is not Pascal VOC XML; export VOC or COCO")
    return ImageLabels(
        root.findtext("size/width"),
        root.findtext("size/height"),
        list(root.iter("object")),
        partial(_parse_object, origin=_detect_origin(root)),
    )


def _detect_origin(root: ElementTree.Element) -> int:
    """Return the `xmin` of a box at the left edge: 1 in VOC, but 0 in Label Studio and CVAT."""
    is_label_studio = root.findtext("owner/name") == "Label Studio"
    # CVAT exports through Datumaro. labelImg writes only the first of these tags.
    is_datumaro = all(
        root.findtext(f"source/{tag}") == "Unknown" for tag in ("database", "annotation", "image")
    )
    return 0 if is_label_studio or is_datumaro else 1


def _parse_object(element: ElementTree.Element, origin: int) -> LabeledObject | str:
    """Return the object, or the name of the flag that marks it as absent."""
    fields = _parse_fields(element)
    attributes = drop_free_text_attributes(_parse_attributes(element))
    if flag_name := find_absence_flag(fields, attributes):
        return flag_name
    validate_no_angle_fields(fields)
    angle = parse_rotation_attribute(attributes)
    box = compute_axis_aligned_box(_parse_box(element, origin), angle)
    return LabeledObject(element.findtext("name", ""), box, is_ignored(fields, attributes))


def _parse_fields(element: ElementTree.Element) -> dict[str, str | None]:
    """Return the XML attributes and child elements of an <object> and its <bndbox>, by name."""
    parents = (element, *element.findall("bndbox"))
    fields: dict[str, str | None] = {
        key: value for parent in parents for key, value in parent.items()
    }
    return fields | {child.tag: child.text for parent in parents for child in parent}


def _parse_attributes(element: ElementTree.Element) -> dict[str, str | None]:
    """Return CVAT's <attributes> of an <object>, by name."""
    items = element.findall("attributes/attribute")
    return {item.findtext("name", "").strip(): item.findtext("value") for item in items}


def _parse_box(element: ElementTree.Element, origin: int) -> list[float]:
    """Return an <object>'s x0, y0, x1, y1 in the label frame, ignoring its <part> boxes."""
    box_count = max(len(element.findall(tag)) for tag in ("bndbox", "robndbox"))
    if box_count > 1:
        raise ValueError(f"has {box_count} boxes; expected one box per <object>")
    rotated_box = element.find("robndbox")  # written by roLabelImg
    if rotated_box is not None:
        x, y, width, height, angle = (
            parse_number(rotated_box.findtext(tag), tag) for tag in ("cx", "cy", "w", "h", "angle")
        )
        if abs(angle) > 2 * math.pi + 1e-3:
            raise ValueError(f"the angle of <robndbox> must be in radians, got {angle:g}")
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        return compute_axis_aligned_box(box, angle)
    if not box_count:
        shapes = (f"a <{child.tag}> and " for child in element if child.tag in _NON_BOX_TAGS)
        raise ValueError(f"has {next(shapes, '')}no <bndbox>; export boxes, or COCO JSON")
    x0, y0, x1, y1 = (parse_number(element.findtext(f"bndbox/{tag}"), tag) for tag in _CORNER_TAGS)
    validate_pixel_box([x0, y0, x1, y1])
    return [x0 - origin, y0 - origin, x1, y1]  # one-based maxima are inclusive
