"""COCO's supercategories, such as "animal" and "vehicle"."""

from __future__ import annotations

from collections.abc import Sequence

from rawdet.labels.class_names import map_class_indices, resolve_synonym

# "person" is omitted, since that supercategory has only the class of the same name.
_CLASSES_BY_GROUP = {
    "vehicle": "bicycle, car, motorcycle, airplane, bus, train, truck, boat",
    "outdoor": "traffic light, fire hydrant, stop sign, parking meter, bench",
    "animal": "bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe",
    "accessory": "backpack, umbrella, handbag, tie, suitcase",
    "sports": "frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, "
    "skateboard, surfboard, tennis racket",
    "kitchen": "bottle, wine glass, cup, fork, knife, spoon, bowl",
    "food": "banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake",
    "furniture": "chair, couch, potted plant, bed, dining table, toilet",
    "electronic": "tv, laptop, mouse, remote, keyboard, cell phone",
    "appliance": "microwave, oven, toaster, sink, refrigerator",
    "indoor": "book, clock, vase, scissors, teddy bear, hair drier, toothbrush",
}
_GROUP_BY_CLASS = {
    resolve_synonym(class_name): group_name
    for group_name, class_names in _CLASSES_BY_GROUP.items()
    for class_name in class_names.split(", ")
}


def find_class_group(class_name: str) -> str | None:
    """Return the supercategory of a COCO class or its synonym, or None for another class."""
    return _GROUP_BY_CLASS.get(resolve_synonym(class_name))


def list_class_groups(class_names: Sequence[str]) -> list[str]:
    """Return the distinct supercategories of `class_names`."""
    return list(dict.fromkeys(filter(None, map(find_class_group, class_names))))


def select_class_indices(name: str, class_names: Sequence[str]) -> list[int]:
    """Return the index of the class `name`, or else those of the supercategory `name`.

    Args:
        name: a class, a synonym of one, or a supercategory.
        class_names: the classes to select from.

    Returns:
        Indices into `class_names`. Empty if `name` selects no class.
    """
    (index,) = map_class_indices([name], class_names)
    if index >= 0:
        return [index]
    group_name = resolve_synonym(name)
    return [
        index
        for index, class_name in enumerate(class_names)
        if find_class_group(class_name) == group_name
    ]
