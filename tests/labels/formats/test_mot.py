"""The MOTChallenge label reader."""

import numpy as np
import pytest

from rawdet.labels.formats.mot import read_mot
from rawdet.utils.errors import RawError


def read_lines(tmp_path, text):
    (tmp_path / "gt.txt").write_bytes(text.encode())
    return read_mot(tmp_path / "gt.txt", "video", 100, 200)


@pytest.mark.parametrize(
    "text",
    [
        "2,7,11,21,30,40",
        "2,7,11,21,30,40,1,-4.1,7.3,0\n",
        "\ufeff2, 7, 11.0, 21, 30, 40, 1, 1, 0.8\r\n\r\n",
        "2 7\t11 21 30 40 1",
    ],
)
def test_read_mot_accepts_each_variant(tmp_path, text):
    labels = read_lines(tmp_path, text)
    expected = {"bbox": [10, 20, 40, 60], "category_id": 0, "iscrowd": 0, "track_id": 7}
    assert [record["annotations"] for record in labels.records] == [[], [expected]]


def test_read_mot_ignores_distractors_and_skips_other_objects(tmp_path):
    lines = ["1,1,1,1,9,9,0,7,1", "1,2,1,1,9,9,0,3,1", "1,3,-50,1,9,9,1,1,0", "1,4,-4,1,9,9,1,1,1"]
    (record,) = read_lines(tmp_path, "\n".join(lines)).records
    actual = [(label["bbox"], label["iscrowd"]) for label in record["annotations"]]
    assert actual == [([0, 0, 9, 9], 1), ([0, 0, 4, 9], 0)]


def test_read_mot_uses_class_file(tmp_path):
    (tmp_path / "labels.txt").write_text("dog\ncar\n")
    labels = read_lines(tmp_path, "1,1,1,1,9,9,1,2,1")
    assert labels.class_names[labels.records[0]["annotations"][0]["category_id"]] == "car"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0,1,1,1,9,9", "frame must be an integer from 1"),
        ("1,1,1,1,9", "expected frame, id"),
        ("1,1,x,1,9,9", "left must be a finite number"),
        ("1,1,1,1,-9,9", "negative width"),
        ("1,1,1,1,9,9,1,3,1", "class 3 has no name"),
    ],
)
def test_read_mot_names_the_invalid_line(tmp_path, line, message):
    (error,) = read_lines(tmp_path, f"1,1,1,1,9,9\n{line}").errors
    assert "gt.txt:2: " in error
    assert message in error


def test_read_mot_rejects_empty_file(tmp_path):
    with pytest.raises(RawError, match="has no boxes"):
        read_lines(tmp_path, "\n")


def test_read_mot_keeps_every_box_of_real_labels(real_data):
    path = real_data / "video/pets09_s2l1_gt.txt"
    rows = np.loadtxt(path, delimiter=",")
    labels = read_mot(path, "pets", 576, 768)
    annotations = [label for record in labels.records for label in record["annotations"]]
    assert (len(labels.records), len(annotations), labels.errors) == (795, len(rows), [])
    assert sum(label["iscrowd"] for label in annotations) == (rows[:, 6] == 0).sum()
