"""Write small downloads of the public datasets, in the layouts that their authors document."""

import json

import numpy as np
import pytest

from rawdet import read_raw
from rawdet.labels.label_frame import resolve_label_window
from rawdet.raw.frame import map_box
from tests.support.helpers import find_red_patch_box
from tests.support.tool_exports import write_text_file


def write_coco_file(path, images, boxes, categories):
    """Write `images` as (name, width, height, tags), and `boxes` as (image, category id, box)."""
    content = {
        "images": [
            {"id": index, "file_name": name, "width": width, "height": height, "tag": tags}
            for index, (name, width, height, tags) in enumerate(images)
        ],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
        "annotations": [
            {"id": index, "image_id": image, "category_id": key, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for index, (image, key, (x0, y0, x1, y1)) in enumerate(boxes)
        ],
    }
    write_text_file(path, json.dumps(content))
    return path


def assert_first_box_is_red_patch(record, tolerance=1.5):
    """Decode a record's file, and compare its red patch with its first box, in label pixels.

    Returns:
        The decoded frame.
    """
    frame = read_raw(record["file_name"], record.get("sensor"))
    sensor_box = map_box(find_red_patch_box(frame.mosaic), frame.mosaic_box, frame.window)
    image_box = (0, 0, record["width"], record["height"])
    actual = map_box(sensor_box, resolve_label_window(record, frame), image_box)
    assert actual == pytest.approx(record["annotations"][0]["bbox"], abs=tolerance)
    assert np.ptp(frame.mosaic[::2, 1::2]) == 0  # the green of `make_red_patch_image` is uniform
    return frame


def get_box_classes(labels, record):
    return [labels.class_names[annotation["category_id"]] for annotation in record["annotations"]]
