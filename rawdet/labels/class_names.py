"""Match class names between datasets and models."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence

from rawdet.utils.errors import RawError

# The names that VOC, LOD, ROD, KITTI and other datasets use for COCO's classes.
_SYNONYMS = {
    "aeroplane": "airplane",
    "bike": "bicycle",
    "handbagsatchel": "handbag",
    "mobilephone": "cellphone",
    "motorbike": "motorcycle",
    "pedestrian": "person",
    "people": "person",
    "sofa": "couch",
    "television": "tv",
    "tvmonitor": "tv",
}


def resolve_synonym(name: str) -> str:
    """Return a key that is equal for synonyms, such as "sofa" and "couch".

    Case and separators are ignored, so "diningtable" and "Dining_Table" match "dining table".
    """
    joined_name = re.sub(r"[ _/-]", "", normalize_class_name(name))
    return _SYNONYMS.get(joined_name, joined_name)


def map_class_indices(source: Sequence[str], target: Sequence[str]) -> list[int]:
    """Map each class to the class of the same name in another list, or else to a synonym.

    Args:
        source: the class names to look up.
        target: the class names to search. If several match, the first is used.

    Returns:
        For each class in `source`, its index in `target`, or -1 if it has no match.
    """
    reversed_target = list(enumerate(target))[::-1]  # so that the first duplicate is written last
    index_by_name = {normalize_class_name(name): index for index, name in reversed_target}
    # If `source` has both a target name and its synonym, the synonym is a different class.
    source_names = set(map(normalize_class_name, source))
    index_by_synonym = {
        resolve_synonym(name): index
        for index, name in reversed_target
        if normalize_class_name(name) not in source_names
    }
    return [
        index_by_name.get(
            normalize_class_name(name), index_by_synonym.get(resolve_synonym(name), -1)
        )
        for name in source
    ]


def normalize_class_name(name: str) -> str:
    """Return `name` case-folded, in Unicode NFC form, and with its whitespace collapsed."""
    return _normalize_spelling(name).casefold()


def _normalize_spelling(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))


def differ_only_in_case(first_name: str, second_name: str) -> bool:
    """Return whether two class names, such as "K" and "k", are equal except for letter case."""
    first = _normalize_spelling(first_name)
    second = _normalize_spelling(second_name)
    return first != second and first.casefold() == second.casefold()


def validate_distinct_class_names(names: Iterable[str], source: object) -> None:
    """Reject a class list that case-insensitive matching would shorten.

    Args:
        names: the class names that a dataset declares.
        source: the prefix of the error message, usually a file's path.

    Raises:
        RawError: if two names differ only in letter case.
    """
    name_by_key: dict[str, str] = {}
    for name in names:
        first_name = name_by_key.setdefault(normalize_class_name(name), name)
        if differ_only_in_case(first_name, name):
            raise RawError(
                f"{source}: the classes {first_name!r} and {name!r} differ only in letter case, "
                "which class matching ignores; rename one, or give both one name to merge them"
            )
