"""Reading COCO JSON."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rawdet import RawError
from rawdet.labels.dataset_source import DatasetSource
from rawdet.labels.formats.coco import read_coco, to_coco
from tests.support.helpers import (
    make_coco_labels,
)

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(st.text(max_size=2), values),
    max_leaves=5,
)


def test_read_coco_accepts_formatting_variants(tmp_path):
    content = make_coco_labels([("a.jpg", 60, 40)], [(0, 2, [1, 2, 30, 20])])
    (tmp_path / "clean.json").write_text(json.dumps(content))
    content["images"][0].update(id="0", width="60", height=40.0, file_name=" a.jpg ")
    content["annotations"][0].update(category_id="3", bbox=["1", 2.0, 30, 20], iscrowd=False)
    content["categories"][2]["name"] = "car "
    text = "\ufeff\n" + json.dumps(content, indent=1).replace("\n", " \r\n")
    (tmp_path / "variant.json").write_bytes(text.encode())
    expected = to_coco(read_coco(tmp_path / "clean.json"))
    assert to_coco(read_coco(tmp_path / "variant.json")) == expected


@pytest.mark.parametrize(
    "text", ["", '{"images": [', "[]", '{"images": []}', pytest.param("[" * 100_000, id="deep")]
)
def test_read_coco_names_malformed_file(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(RawError, match=r"a\.json: (malformed|not COCO) JSON"):
        read_coco(tmp_path / "a.json")


@pytest.mark.slow
@settings(max_examples=400)
@given(st.sampled_from(["images", "annotations", "categories"]), st.integers(0, 7), JSON_VALUES)
def test_read_coco_parses_or_reports_arbitrary_value(tmp_path, section, index, value):
    content = make_coco_labels([("a.jpg", 60, 40)], [(0, 2, [1, 2, 30, 20])])
    keys = [*content[section][0], "iscrowd", "area"]
    if index < len(keys):
        content[section][0][keys[index]] = value
    else:
        content[section][0] = value
    (tmp_path / "a.json").write_text(json.dumps(content))
    labels = DatasetSource(tmp_path / "a.json", tmp_path / "raw").read()
    if labels.errors:
        assert content != make_coco_labels([("a.jpg", 60, 40)], [(0, 2, [1, 2, 30, 20])])
        assert all("a.json: " in message and "\n" not in message for message in labels.errors)
        return
    (image,) = content["images"]
    (annotation,) = content["annotations"]
    (record,) = labels.records
    width, height = (round(float(image[key])) for key in ("width", "height"))
    assert (record["width"], record["height"]) == (width, height)
    x, y, box_width, box_height = map(float, annotation["bbox"])
    box = [max(x, 0), max(y, 0), min(x + box_width, width), min(y + box_height, height)]
    class_name = str(content["categories"][int(annotation["category_id"]) - 1]["name"]).strip()
    actual = [
        (labels.class_names[label["category_id"]], label["bbox"]) for label in record["annotations"]
    ]
    assert actual == ([(class_name, box)] if box_width and box_height else [])


def test_read_coco_rejects_boxes_under_another_key(tmp_path):
    text = json.dumps(make_coco_labels([("a.jpg", 60, 40)], [(0, 0, [1, 1, 9, 9])]))
    (tmp_path / "a.json").write_text(text.replace("annotations", "Annotations"))
    with pytest.raises(RawError, match="under `Annotations`"):
        read_coco(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tag": ["low_light", "rain"]}, ["low_light", "rain"]),
        ({"tags": " low  light "}, ["low light"]),
        (
            {"tag": "fog", "tags": ["fog", {"name": "night"}, 3, None, "", ["a"]]},
            ["fog", "night", "3"],
        ),
        ({"tag": [], "tags": None}, None),
    ],
)
def test_read_coco_reads_tags_and_to_coco_keeps_them(tmp_path, fields, expected):
    content = make_coco_labels([("a.jpg", 60, 40)], [])
    content["images"][0].update(fields)
    (tmp_path / "a.json").write_text(json.dumps(content))
    labels = read_coco(tmp_path / "a.json")
    assert labels.records[0].get("tags") == expected
    assert to_coco(labels)["images"][0].get("tags") == expected
