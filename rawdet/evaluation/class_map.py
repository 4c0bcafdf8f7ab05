"""Map the classes of a dataset and of a model to one shared list."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from rawdet.labels.class_groups import find_class_group, list_class_groups, select_class_indices
from rawdet.labels.class_names import map_class_indices, normalize_class_name, resolve_synonym
from rawdet.utils.errors import RawError
from rawdet.utils.iterables import join_truncated


class ClassMap:
    """A list of the scored classes, followed by the model's remaining classes.

    Args:
        dataset_classes: the dataset's class names.
        model_classes: the model's class names.
        renames: maps a class of the dataset or the model to the class that it counts as.
        selected_classes: the classes or COCO groups, such as "vehicle", to score. The default is
            all of the dataset's classes.

    Attributes:
        names: the shared list of class names.
        scored_class_count: the number of scored classes at the start of `names`.
        label_to_index: the index in `names` of each dataset class, or -1 if it is not scored.
        detection_to_index: the index in `names` of each model class.
        synonyms: (model's name, dataset's name) for the matched classes whose names differ.

    Raises:
        RawError: if a renamed or selected class is unknown, or the model has no scored class.
    """

    def __init__(
        self,
        dataset_classes: Sequence[str],
        model_classes: Sequence[str],
        renames: Mapping[str, str] | None = None,
        selected_classes: Sequence[str] = (),
    ) -> None:
        renames = renames or {}
        _validate_class_names([*renames, *renames.values()], [*dataset_classes, *model_classes])
        new_names = {normalize_class_name(old): new for old, new in renames.items()}
        model_indices = map_class_indices(list(renames), model_classes)
        for new_name, index in zip(renames.values(), model_indices, strict=True):
            if index >= 0:  # the rename also applies to the model's synonym of the old name
                new_names.setdefault(normalize_class_name(model_classes[index]), new_name)

        def apply_renames(names: Sequence[str]) -> list[str]:
            return [new_names.get(normalize_class_name(name), name) for name in names]

        label_names = apply_renames(dataset_classes)
        unique_names = list({normalize_class_name(name): name for name in label_names}.values())
        selected_indices = sorted(
            {
                index
                for name in apply_renames(selected_classes)
                for index in _select_dataset_classes(name, unique_names, renames)
            }
            or range(len(unique_names))
        )
        new_indices = {index: new_index for new_index, index in enumerate(selected_indices)}

        def map_to_scored_indices(names: Sequence[str]) -> np.ndarray:
            indices = map_class_indices(names, unique_names)
            return np.array([new_indices.get(index, -1) for index in indices], int)

        self.scored_class_count = len(new_indices)
        self.names = [unique_names[index] for index in selected_indices]
        self.label_to_index = map_to_scored_indices(label_names)
        self.detection_to_index = map_to_scored_indices(apply_renames(model_classes))
        matched_indices = np.flatnonzero(self.detection_to_index >= 0).tolist()
        if not matched_indices:
            raise RawError(
                f"the dataset has the classes {join_truncated(self.names)} "
                f"and the model {join_truncated(model_classes)}; "
                "they share no name, so pair them with --map NAME=OTHER"
            )
        name_pairs = (
            (model_classes[index], self.names[self.detection_to_index[index]])
            for index in matched_indices
        )
        self.synonyms = [
            (model_name, dataset_name)
            for model_name, dataset_name in name_pairs
            if normalize_class_name(model_name) != normalize_class_name(dataset_name)
        ]
        for index in np.flatnonzero(self.detection_to_index < 0).tolist():
            self.detection_to_index[index] = len(self.names)
            self.names.append(model_classes[index])

    def find_unmatched_classes(self) -> list[int]:
        """Return the indices of the scored classes that the model cannot predict."""
        return sorted(set(range(self.scored_class_count)) - set(self.detection_to_index.tolist()))


def _select_dataset_classes(
    name: str, class_names: Sequence[str], renames: Mapping[str, str]
) -> list[int]:
    """Return the indices in `class_names` of the class or group `name`.

    A class keeps its group when it is renamed: with car=auto, "vehicle" selects "auto".
    """
    indices = select_class_indices(name, class_names)
    if map_class_indices([name], class_names)[0] < 0:
        group_name = resolve_synonym(name)
        new_names = [new for old, new in renames.items() if find_class_group(old) == group_name]
        indices += [index for index in map_class_indices(new_names, class_names) if index >= 0]
    if not indices:
        groups = ", ".join(list_class_groups(class_names))
        raise RawError(
            f"{name!r} is not a class of the dataset, which has {join_truncated(class_names)}"
            + (f"; and the groups {groups}" if groups else "")
        )
    return indices


def _validate_class_names(names: Sequence[str], known_names: Sequence[str]) -> None:
    """Raise `RawError` if one of `names` matches none of `known_names`."""
    for name in names:
        if map_class_indices([name], known_names)[0] < 0:
            raise RawError(
                f"{name!r} is not a class of the dataset or the model, "
                f"which has {join_truncated(known_names)}"
            )
