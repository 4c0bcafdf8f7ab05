"""Reading YOLO text labels."""

import re

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from rawdet import RawError
from rawdet.labels.formats.yolo import read_yolo, to_yolo
from rawdet.labels.label_set import LabelSet, make_record
from rawdet.labels.splits import find_training_splits
from tests.support.helpers import write_dng
from tests.support.label_files import read_valid_labels
from tests.support.tool_exports import write_blank_image, write_cvat_darknet, write_text_file

BOX_LINE = "0 0.5 0.5 0.5 0.25\n"


@pytest.fixture
def yolo_directory(tmp_path):
    for name in "ab":
        write_text_file(tmp_path / f"raw/{name}.dng", "")
        write_blank_image(tmp_path / f"images/{name}.jpg", 200, 100)
    write_text_file(tmp_path / "labels/a.txt", BOX_LINE)
    write_text_file(tmp_path / "data.yaml", "names: [car, no]\n")
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        BOX_LINE,
        "\ufeff\r\n0.0\t.5  5e-1 0.5 0.25 \r\n\r\n",
        "0 0.5 0.5 0.5 0.25 0.93",
        "0 0.25 0.5 0.5 0.375 0.75 0.5 0.5 0.625",
    ],
)
def test_read_yolo_accepts_formatting_variants(yolo_directory, text):
    write_text_file(yolo_directory / "labels/a.txt", text)
    labels = read_valid_labels(yolo_directory / "data.yaml")
    boxes = [[label["bbox"] for label in record["annotations"]] for record in labels.records]
    assert boxes == [[[50, 37.5, 150, 62.5]], []] and labels.class_names == ["car", "no"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "labels/a.txt",
            BOX_LINE + "0 100 50 20 20",
            "a.txt: line 2: coordinates must be fractions of the image size, got 100",
        ),
        ("labels/a.txt", "2 0.5 0.5 0.1 0.1", "class 2 is not among"),
        ("labels/a.txt", "0,0.5,0.5,0.1,0.1", "separated by spaces"),
        ("labels/a.txt", "0 0.5 nan 0.1 0.1", "a coordinate must be a finite number, got 'nan'"),
        ("labels/a.txt", "0 1.5 0.5 0.1 0.1", "outside its image"),
        ("classes.txt", "no\ncar\n", "class 0 is 'no', but 'car' in data.yaml"),
        ("classes.txt", "car\n\nbus\n", "class 1 has no name"),
        ("data.yaml", "nc: 2\nnames: [car]", "has 1 `names`, but `nc` is '2'"),
        ("data.yaml", "names: car", "must list the classes"),
        ("images/a.jpg", "corrupt", "a.jpg"),
    ],
)
def test_read_yolo_reports_invalid_file(yolo_directory, name, text, message):
    write_text_file(yolo_directory / name, text)
    with pytest.raises(RawError, match=message):
        read_valid_labels(yolo_directory)


ARBITRARY_TEXT = st.text("0123456789 .-e\n:[]{},", max_size=40)


def parse_yolo_boxes(text):
    """Return the non-empty boxes of `text`, in pixels of a 200×100 image."""
    boxes = []
    for tokens in filter(None, map(str.split, text.splitlines())):
        values = np.array(tokens[1:], float)
        if len(values) in (4, 5):
            points = np.array([values[:2] - values[2:4] / 2, values[:2] + values[2:4] / 2])
        else:
            points = values.reshape(-1, 2)
        if np.ptp(points, axis=0).all():
            boxes.append(np.clip([*points.min(0), *points.max(0)], 0, 1) * (200, 100, 200, 100))
    return np.reshape(boxes, (-1, 4))


def assert_yolo_boxes(labels, text):
    actual = [annotation["bbox"] for annotation in labels.records[0]["annotations"]]
    np.testing.assert_allclose(np.reshape(actual, (-1, 4)), parse_yolo_boxes(text), atol=1e-9)


@given(st.lists(st.lists(st.integers(1, 99), min_size=4, max_size=4), min_size=1, max_size=3))
def test_read_yolo_scales_boxes_to_pixels(yolo_directory, percentages):
    text = "".join(f"0 {' '.join(str(value / 100) for value in box)}\n" for box in percentages)
    write_text_file(yolo_directory / "labels/a.txt", text)
    labels = read_valid_labels(yolo_directory)
    assert len(labels.records[0]["annotations"]) == len(percentages)
    assert_yolo_boxes(labels, text)


@given(st.integers(0, len(BOX_LINE)), st.integers(0, len(BOX_LINE)), ARBITRARY_TEXT)
def test_read_yolo_parses_or_reports_corrupt_text(yolo_directory, start, length, insertion):
    text = BOX_LINE[:start] + insertion + BOX_LINE[start + length :]
    write_text_file(yolo_directory / "labels/a.txt", text)
    try:
        labels = read_valid_labels(yolo_directory)
    except RawError as error:
        assert text.split() != BOX_LINE.split()
        assert str(error).startswith(f"{yolo_directory / 'labels/a.txt'}: line ")
    else:
        assert_yolo_boxes(labels, text)


@given(ARBITRARY_TEXT | ARBITRARY_TEXT.map("[{}]".format))
def test_read_yolo_parses_or_reports_arbitrary_class_list(yolo_directory, text):
    write_text_file(yolo_directory / "data.yaml", f"names: {text}")
    try:
        labels = read_valid_labels(yolo_directory)
    except RawError as error:
        assert re.search(r"data\.yaml: |a\.txt: line 1: class 0 is not among", str(error))
    else:
        names = yaml.load(f"names: {text}", yaml.BaseLoader)["names"]
        assert labels.class_names[0] == (names[0] if isinstance(names, list) else names["0"])
        assert_yolo_boxes(labels, BOX_LINE)


def test_read_yolo_skips_keypoints_and_applies_exif_orientation(yolo_directory):
    write_text_file(yolo_directory / "data.yaml", "names: {0: car}\nkpt_shape: [2, 2]")
    write_text_file(yolo_directory / "labels/a.txt", "0 0.5 0.5 0.5 0.25 0.1 0.1 0.9 0.9")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("L", (100, 200)).save(yolo_directory / "images/a.jpg", exif=exif)
    assert read_valid_labels(yolo_directory).records[0]["annotations"][0]["bbox"] == [
        50,
        37.5,
        150,
        62.5,
    ]


def test_read_yolo_selects_images_by_split_list(yolo_directory):
    write_text_file(
        yolo_directory / "train.txt", "C:\\images\\job\\images\\a.jpg\n./images/b.jpg\n"
    )
    write_text_file(yolo_directory / "valid.txt", "elsewhere/a.jpg\n")
    training, validation = find_training_splits(str(yolo_directory))
    assert [len(record["annotations"]) for record in training.read().records] == [1, 0]
    with pytest.raises(RawError, match="none of its images has a .txt"):
        validation.read()


def test_read_yolo_without_images_requires_label_frame_for_cropped_raw(tmp_path):
    # DefaultCropOrigin and DefaultCropSize
    crop_tags = [(50719, "I", 2, (10, 10)), (50720, "I", 2, (180, 80))]
    write_dng(tmp_path / "raw/a.dng", np.full((100, 200), 99), tags=crop_tags)
    images = {"a.jpg": (200, 100, [("car", 50, 37.5, 150, 62.5)])}
    write_cvat_darknet(tmp_path, ["car"], {"train": images})
    with pytest.raises(RawError, match="label_frame: whole"):
        read_valid_labels(tmp_path)
    for label_frame, size in (("whole", (200, 100)), ("camera_crop", (180, 80))):
        write_text_file(tmp_path / "label_settings.yaml", f"label_frame: {label_frame}")
        (record,) = read_valid_labels(tmp_path).records
        assert (record["width"], record["height"]) == size


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 .5 .5 .5 .25 .4 .5 .6 .45", "could be a box with keypoints or a polygon"),
        ("0 .5 .5 .5 .25 .4 .5 1 0 0 0", "could be a box with keypoints or a polygon"),
        ("0 .5 .5 .5 .25 .4 .5 2", "could be a box with keypoints or a polygon"),
        ("0 .5 .5 .5 .25 -0.7", "appears to be an angle"),
    ],
)
def test_read_yolo_rejects_undeclared_keypoints_and_angles(yolo_directory, text, message):
    write_text_file(yolo_directory / "labels/a.txt", text)
    with pytest.raises(RawError, match=message):
        read_valid_labels(yolo_directory)


@pytest.mark.parametrize(
    ("declaration", "text"),
    [
        ("task: segment", "0 .5 .5 .4 .4 .6 .45"),
        ("", "0 .5 .4 .6 .45 .5 .5 .4 .45"),
        ("", "0 .5 .4 .6 .45 .5 .5 .4 .45 17"),
    ],
)
def test_read_yolo_encloses_polygons_and_oriented_boxes(yolo_directory, declaration, text):
    write_text_file(yolo_directory / "data.yaml", f"names: [car]\n{declaration}")
    write_text_file(yolo_directory / "labels/a.txt", text)
    (annotation,) = read_valid_labels(yolo_directory).records[0]["annotations"]
    assert annotation["bbox"] == pytest.approx([80, 40, 120, 50])


def test_read_yolo_rejects_classes_that_differ_only_in_case(yolo_directory):
    write_text_file(yolo_directory / "data.yaml", "names: [K, k]")
    with pytest.raises(RawError, match="'K' and 'k' differ only in letter case"):
        read_valid_labels(yolo_directory)


def test_read_yolo_takes_class_ids_from_label_studio_notes(yolo_directory):
    (yolo_directory / "data.yaml").unlink()
    write_text_file(yolo_directory / "classes.txt", "car\nbus\n")
    notes = '{"categories": [{"id": 5, "name": "car"}, {"id": 0, "name": "bus"}]}'
    write_text_file(yolo_directory / "notes.json", notes)
    labels = read_valid_labels(yolo_directory)
    assert labels.class_names[labels.records[0]["annotations"][0]["category_id"]] == "bus"


def test_written_labels_of_image_named_classes_are_read_back(tmp_path):
    labels = LabelSet(tmp_path, ["car"], [1], [make_record("classes.jpg", 0, 200, 100)])
    labels.add_box(labels.records[0], "", [50, 25, 150, 75], category_id=0, iscrowd=0)
    for name, text in to_yolo(labels):
        write_text_file(tmp_path / name, text)
    write_blank_image(tmp_path / "images/classes.jpg", 200, 100)
    write_text_file(tmp_path / "raw/classes.dng", "")
    assert read_valid_labels(tmp_path).records[0]["annotations"] == labels.records[0]["annotations"]
    assert yaml.safe_load((tmp_path / "data.yaml").read_text()).keys() == {"train", "val", "names"}


@pytest.mark.parametrize(
    ("file_name", "text", "expected"),
    [
        ("data.yaml", "names: [a]\nval: x\nvalid: y", "`val` and `valid` are the same key"),
        ("data.yaml", "names: [a]\nNames: [b]", "`names` and `Names` are the same key"),
        ("obj.data", "valid = a.txt\nvalid = b.txt", "`valid` and `valid` are the same key"),
        ("data.yaml", "names: {0: a, 1: b, 01: c}", "one class id in two spellings"),
    ],
)
def test_conflicting_spellings_of_a_config_key_raise(tmp_path, file_name, text, expected):
    (tmp_path / "labels").mkdir()
    (tmp_path / file_name).write_text(text)
    with pytest.raises(RawError, match=expected):
        read_yolo(tmp_path / "labels", tmp_path)
