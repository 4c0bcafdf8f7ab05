"""Reading Pascal VOC XML."""

from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rawdet.labels.dataset_source import DatasetSource
from rawdet.labels.formats.voc import read_voc
from tests.support.helpers import make_voc_xml


def read_voc_dataset(directory, xml, split):
    for name in ("annotations", "raw"):
        (directory / name).mkdir(parents=True)
    (directory / "annotations/a.1.xml").write_bytes(xml.encode())
    (directory / "raw/A.1.NEF").touch()
    (directory / "train.txt").write_bytes(split.encode())
    return DatasetSource(directory / "train.txt", directory / "raw").read()


CLEAN_XML = make_voc_xml([("car", 1, 11, 100, 50, 0), ("bus", 590, 1, 620, 9, 1)])


@pytest.mark.parametrize(
    ("xml", "split"),
    [
        (CLEAN_XML, "a.1\n"),
        ("\ufeff" + CLEAN_XML.replace("\n", "\r\n\r\n"), "\ufeff\r\n  a.1 \r\n\r\n"),
        ('\n<?xml version="1.0"?>' + CLEAN_XML.replace(">car<", ">\n car <"), "a.1.jpg"),
        (
            CLEAN_XML.replace(">100<", "> 100.0 <").replace(">600<", ">600.0<"),
            "C:\\x\\A.1.JPG\na.1",
        ),
    ],
)
def test_read_voc_accepts_formatting_variants(tmp_path, xml, split):
    labels = read_voc_dataset(tmp_path, xml, split)
    assert labels.class_names == ["bus", "car"] and not labels.errors + labels.missing_file_errors
    (record,) = labels.records
    assert record["file_name"] == str(tmp_path / "raw/A.1.NEF")
    assert record["annotations"] == [
        {"bbox": [0, 10, 100, 50], "category_id": 1, "iscrowd": 0},
        {"bbox": [589, 0, 600, 9], "category_id": 0, "iscrowd": 1},
    ]


def parse_voc_objects(xml):
    """Return each object's class name and box, or None if `xml` does not define them."""
    try:
        root = ElementTree.fromstring(xml)
        width, height = (round(float(root.findtext(f"size/{tag}"))) for tag in ("width", "height"))
        objects = []
        for element in root.iter("object"):
            x0, y0, x1, y1 = (
                float(element.findtext(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")
            )
            box = [max(x0 - 1, 0), max(y0 - 1, 0), min(x1, width), min(y1, height)]
            if box[0] != box[2] and box[1] != box[3]:
                objects.append((element.findtext("name").strip(), box))
    except (ElementTree.ParseError, AttributeError, TypeError, ValueError):
        return None
    return objects


XML_POSITIONS = st.integers(0, len(CLEAN_XML)) | st.sampled_from(
    [index for index, character in enumerate(CLEAN_XML) if character.isdigit()]
)


@pytest.mark.slow
@settings(max_examples=200)
@given(XML_POSITIONS, st.integers(0, 12), st.text("<>/&-.e9 ", max_size=3))
def test_read_voc_parses_or_reports_corrupt_xml(tmp_path_factory, start, length, text):
    xml = CLEAN_XML[:start] + text + CLEAN_XML[start + length :]
    labels = read_voc_dataset(tmp_path_factory.mktemp("voc"), xml, "a.1")
    expected = parse_voc_objects(xml)
    if labels.errors:
        assert expected != parse_voc_objects(CLEAN_XML) or "difficult" in labels.errors[0]
        assert all("a.1.xml" in message and "\n" not in message for message in labels.errors)
    else:
        (record,) = labels.records
        actual = [
            (labels.class_names[label["category_id"]], label["bbox"])
            for label in record["annotations"]
        ]
        assert actual == expected


def test_read_voc_merges_unicode_forms_of_class_name(tmp_path):
    xml = make_voc_xml([("v\u00e9lo", 1, 1, 9, 9, 0), ("ve\u0301lo", 1, 1, 9, 9, 0)])
    assert read_voc_dataset(tmp_path, xml, "a.1").class_names == ["v\u00e9lo"]


def test_read_voc_finds_nested_capitalized_namespaced_objects(tmp_path):
    xml = make_voc_xml([("car", 201, 151, 300, 190, 0)])
    xml = xml.replace("<object>", "<objects><Object>").replace("</object>", "</Object></objects>")
    (tmp_path / "a.xml").write_text(xml.replace("<annotation>", '<annotation xmlns="urn:x">'))
    assert read_voc(tmp_path, None).records[0]["annotations"][0]["bbox"] == [200, 150, 300, 190]


@pytest.mark.parametrize(
    ("header", "expected_x0"),
    [
        ("<source><database>Unknown</database></source>", 9),
        ("<owner><name>Label Studio</name></owner>", 10),
        (
            "<source><database>Unknown</database><annotation>Unknown</annotation>"
            "<image>Unknown</image></source>",
            10,
        ),
    ],
)
def test_read_voc_uses_origin_of_exporting_tool(tmp_path, header, expected_x0):
    xml = make_voc_xml([("car", 10, 10, 20, 20, 0)]).replace("<size>", f"{header}<size>")
    (record,) = read_voc_dataset(tmp_path, xml, "a.1").records
    assert record["annotations"][0]["bbox"] == [expected_x0, expected_x0, 20, 20]


@pytest.mark.parametrize("split", ["train", "default"])
def test_datumaro_image_without_annotations_is_a_negative_example(tmp_path, split):
    size = "<size><width>8</width><height>8</height></size>"
    files = {
        "labelmap.txt": "background:::\ncar:::\n",
        "Annotations/a.xml": f"<annotation>{size}</annotation>",
        f"ImageSets/Main/{split}.txt": "a\nempty\npolygon\n",
        f"ImageSets/Action/{split}.txt": "empty\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    split_path = tmp_path / "ImageSets/Main/train.txt" if split == "train" else None
    labels = read_voc(tmp_path / "Annotations", split_path)
    assert [record["file_name"] for record in labels.records] == ["a", "empty"]
    assert ["'polygon'" in error for error in labels.errors] == ([True] if split_path else [])
    (tmp_path / "labelmap.txt").unlink()
    assert len(read_voc(tmp_path / "Annotations", split_path).records) == 1
