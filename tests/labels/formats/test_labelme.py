"""Reading LabelMe JSON."""

import json

import pytest

from rawdet import RawError
from rawdet.labels.splits import find_training_splits
from tests.support.label_files import read_valid_labels
from tests.support.tool_exports import write_text_file

RECTANGLE = {"label": "car", "shape_type": "rectangle", "points": [[40, 30], [20, 10]]}


def write_labelme_file(directory, name, shapes):
    content = {"shapes": shapes, "imagePath": "x.jpg", "imageWidth": 60, "imageHeight": 40}
    write_text_file(directory / f"{name}.json", json.dumps(content))
    write_text_file(directory / f"raw/{name.rpartition('/')[2]}.dng", "")


@pytest.mark.parametrize(
    "shape",
    [
        RECTANGLE,
        RECTANGLE | {"shape_type": "polygon", "points": [[20, 30], [30, 10], [40, 25]]},
        RECTANGLE | {"shape_type": "circle", "points": [[30, 20], [36, 28]]},
        {"label": "car", "points": [[20, 10], [40, 30]]},
    ],
)
@pytest.mark.parametrize("directory_name", ["annotations", "anno", "images"])
def test_labelme_shape_is_read_as_its_box(tmp_path, directory_name, shape):
    write_labelme_file(tmp_path, f"{directory_name}/a", [shape])
    labels = read_valid_labels(tmp_path)
    assert labels.class_names == ["car"]
    assert labels.records[0]["annotations"] == [
        {"bbox": [20, 10, 40, 30], "category_id": 0, "iscrowd": 0}
    ]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (RECTANGLE | {"shape_type": "line"}, "object 2: `shape_type` 'line' has no box"),
        (RECTANGLE | {"points": [1, 2]}, "`points` must be a list of"),
        (RECTANGLE | {"label": None}, "has no name"),
        (RECTANGLE | {"label": "Car"}, "differ only in letter case"),
    ],
)
def test_invalid_labelme_shape_is_reported(tmp_path, shape, message):
    write_labelme_file(tmp_path, "annotations/a", [RECTANGLE, shape])
    with pytest.raises(RawError, match=message):
        read_valid_labels(tmp_path)


def test_labelme_subdirectories_are_splits(tmp_path):
    write_labelme_file(tmp_path, "anno/00Train/a", [RECTANGLE])
    write_labelme_file(tmp_path, "anno/01Valid/b", [])
    splits = find_training_splits(str(tmp_path))
    paths = [[record["file_name"] for record in split.read().records] for split in splits]
    assert paths == [[str(tmp_path / "raw/a.dng")], [str(tmp_path / "raw/b.dng")]]
