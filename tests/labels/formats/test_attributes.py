"""The flags and rotation that labeling tools attach to a COCO or VOC box."""

import json
import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rawdet.labels.formats.coco import read_coco
from rawdet.labels.formats.voc import read_voc
from tests.support.helpers import (
    make_coco_labels,
    make_voc_xml,
)

BOX = [200, 150, 300, 190]


BNDBOX = "<bndbox><xmin>201</xmin><ymin>151</ymin><xmax>300</xmax><ymax>190</ymax></bndbox>"


def read_one_box(directory, fields):
    """Read one box, given as a dict of extra COCO fields or as the XML inside its <object>."""
    if isinstance(fields, dict):
        content = make_coco_labels([("a.jpg", 600, 400)], [(0, 2, [200, 150, 100, 40])])
        content["annotations"][0] |= {"segmentation": [], **fields}
        (directory / "a.json").write_text(json.dumps(content))
        return read_coco(directory / "a.json")
    closing_xml = f"<object><name>car</name>{fields}</object></annotation>"
    (directory / "a.xml").write_text(make_voc_xml([]).replace("</annotation>", closing_xml))
    return read_voc(directory, None)


def make_cvat_xml(name, value):
    pair = f"<name>{name}</name><value>{value}</value>"
    return f"{BNDBOX}<attributes><attribute>{pair}</attribute></attributes>"


def make_robndbox(angle):
    return f"<robndbox><cx>250</cx><cy>170</cy><w>100</w><h>40</h><angle>{angle}</angle></robndbox>"


@pytest.mark.slow
@given(st.floats(-360, 360))
def test_rotated_box_becomes_its_axis_aligned_box(tmp_path, degrees):
    corners = cv2.boxPoints(((250, 170), (100, 40), degrees))
    for fields in (
        {"attributes": {"occluded": False, "rotation": degrees}},
        make_cvat_xml("rotation", degrees),
        make_robndbox(math.radians(degrees)),
    ):
        (annotation,) = read_one_box(tmp_path, fields).records[0]["annotations"]
        expected = [*corners.min(0), *corners.max(0)]
        np.testing.assert_allclose(annotation["bbox"], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("fields", "crowd_flags"),
    [
        ({"attributes": {"occluded": True, "rotation": 0.0, "outside": False}, "angle": 0}, [0]),
        ({"bbox": BOX, "bbox_mode": 0}, [0]),
        ({"attributes": {"rotation": 30}, "segmentation": [[200, 170, 250, 150, 300, 190]]}, [0]),
        ({"attributes": {"rotation": 30}, "segmentation": {"counts": "0"}, "iscrowd": 1}, [1]),
        ({"attributes": {"difficult": "true"}}, [1]),
        ({"attributes": [{"name": "is_crowd", "value": True}]}, [1]),
        ({"attributes": {"difficult": "hard", "crowd": "dense", "outside": "partly"}}, [0]),
        ({"attributes": {"rotation": "left", "crowd": ["dense"], "ignore": "yes"}}, [1]),
        (make_cvat_xml("difficult", "hard"), [0]),
        ({"bbox_mode": "XYWH_ABS"}, [0]),
        ({"bbox": BOX, "bbox_mode": "BoxMode.XYXY_ABS"}, [0]),
        ({"IsGroupOf": 1}, [1]),
        ({"attributes": {"outside": True}}, []),
        (f"<part><name>wheel</name>{BNDBOX.replace('300', '220')}</part>{BNDBOX}", [0]),
        (f"{BNDBOX}<polygon><x1>201</x1></polygon><rotated>0</rotated>", [0]),
        (f"{BNDBOX}<Difficult>1</Difficult>", [1]),
        (f"{BNDBOX}<group_of>1</group_of>", [1]),
        (make_cvat_xml("ignore", "True"), [1]),
        (make_cvat_xml("outside", "True"), []),
        (f"{BNDBOX}<deleted>1</deleted>", []),
    ],
)
def test_supported_fields_are_applied(tmp_path, fields, crowd_flags):
    labels = read_one_box(tmp_path, fields)
    actual = [(label["bbox"], label["iscrowd"]) for label in labels.records[0]["annotations"]]
    assert actual == [(BOX, crowd) for crowd in crowd_flags]
    assert not labels.errors and len(labels.warnings) == 1 - len(crowd_flags)


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"rotation": 30}, "`rotation`"),
        ({"bbox": [200, 150, 100, 40, 0.5]}, "rotated"),
        ({"bbox_mode": "XYWH_REL"}, "XYWH_REL"),
        ({"iscrowd": "dense"}, "iscrowd"),
        ({"bbox_mode": 4}, "bbox_mode"),
        ({"attributes": {"rotation": 9}, "segmentation": [[0, 0, 9, 0, 9, 9, 0, 9]]}, "rotation"),
        ({"attributes": {"rotation": 90}, "bbox": [200, 150, -100, 40]}, "negative"),
        (f"{BNDBOX}<rotated>1</rotated>", "`rotated`"),
        (BNDBOX.replace("</bndbox>", "<angle>12</angle></bndbox>"), "`angle`"),
        (make_robndbox(45), "radians"),
        ("<polygon><x1>201</x1></polygon>", "<polygon>"),
        (BNDBOX * 2, "2 boxes"),
        (BNDBOX.replace(">2", ">.2").replace(">1", ">.1").replace(">3", ">.3"), "normalized"),
    ],
)
def test_invalid_field_is_named_in_error(tmp_path, fields, expected_text):
    (message,) = read_one_box(tmp_path, fields).errors
    assert expected_text in message.removeprefix(str(tmp_path))
