"""Matching class names between datasets and models."""

from rawdet.labels.class_names import map_class_indices


def test_map_class_indices_prefers_exact_names_to_synonyms():
    coco_names = ["person", "motorcycle", "dining table", "tv", "car"]
    other_names = ["Pedestrian", "motorbike", "diningtable", "tvmonitor", "tram"]
    assert map_class_indices(other_names, coco_names) == [0, 1, 2, 3, -1]
    assert map_class_indices(["person"], ["pedestrian", "Person"]) == [1]
    assert map_class_indices(["pedestrian", "people"], ["pedestrian"]) == [0, -1]
