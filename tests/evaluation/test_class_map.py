"""Mapping a dataset's and a model's classes to one list."""

import pytest

from rawdet import RawError
from rawdet.evaluation.class_map import ClassMap

DATASET_CLASSES = ["Car", "van", "human", "tram"]
MODEL_CLASSES = ["person", "car", "truck", "dog"]


def test_class_map_applies_renames_to_dataset_and_model():
    renames = {"truck": "car", "van": "car", "human": "person"}
    class_map = ClassMap(DATASET_CLASSES, MODEL_CLASSES, renames)
    label_names = [class_map.names[index].lower() for index in class_map.label_to_index]
    detection_names = [class_map.names[index].lower() for index in class_map.detection_to_index]
    assert label_names == ["car", "car", "person", "tram"]
    assert detection_names == ["person", "car", "car", "dog"]
    assert [class_map.names[index] for index in class_map.find_unmatched_classes()] == ["tram"]


def test_class_map_scores_only_selected_classes():
    class_map = ClassMap(DATASET_CLASSES, MODEL_CLASSES, selected_classes=["car"])
    assert class_map.label_to_index.tolist() == [0, -1, -1, -1]


@pytest.mark.parametrize(
    ("dataset_classes", "renames", "expected"),
    [
        (["person", "Car", "dog", "motorbike"], {}, ["Car", "motorbike"]),
        (["person", "auto"], {"car": "auto"}, ["auto"]),
        (["truck", "vehicle"], {"car": "vehicle"}, ["vehicle"]),
    ],
)
def test_class_map_selects_a_group_unless_a_class_has_its_name(dataset_classes, renames, expected):
    class_map = ClassMap(dataset_classes, MODEL_CLASSES, renames, ["Vehicle"])
    assert class_map.names[: class_map.scored_class_count] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"renames": {"lorry": "car"}}, "'lorry' is not a class"),
        ({"selected_classes": ["dog"]}, "'dog' is not a class of the dataset"),
        ({"selected_classes": ["animal"]}, "'animal' is not a class .* the groups vehicle"),
        ({"selected_classes": ["tram"]}, "share no name"),
    ],
)
def test_class_map_rejects_unknown_or_unmatched_classes(options, message):
    with pytest.raises(RawError, match=message):
        ClassMap(DATASET_CLASSES, MODEL_CLASSES, **options)
