"""Classify split names, such as `train2017` and `Validation`, as training or held-out."""

from __future__ import annotations

from collections.abc import Collection

TRAINING_SPLITS = ("train", "training", "trainval")
HELD_OUT_SPLITS = ("val", "valid", "validation", "test")

_ALIASES = {"training": "train", "valid": "val", "validation": "val"}


def strip_split_number(name: str) -> str:
    """Return `name` in lowercase without its number: "val" for "val2017", "train" for "00Train"."""
    return name.lower().strip("0123456789_-")


def is_standard_split(name: str) -> bool:
    """Return whether `name` identifies a training or a held-out split."""
    return strip_split_number(name) in TRAINING_SPLITS + HELD_OUT_SPLITS


def normalize_split_name(name: str) -> str:
    """Return a key that is equal for the spellings of one split, such as "Valid" and "val"."""
    return _ALIASES.get(name.lower(), name.lower())


def select_split_name(names: Collection[str], preferred_names: Collection[str]) -> str | None:
    """Return the first of `preferred_names` in `names`, or else the only numbered one, or None.

    Args:
        names: the split names of a dataset, in any letter case.
        preferred_names: lowercase split names, the most preferred first.
    """
    name_by_key = {name.lower(): name for name in names}
    numbered_names = [name for name in names if strip_split_number(name) in preferred_names]
    fallback = numbered_names[0] if len(numbered_names) == 1 else None
    return next((name_by_key[key] for key in preferred_names if key in name_by_key), fallback)


def select_validation_split_name(names: Collection[str], training_name: str) -> str | None:
    """Return the held-out split that belongs to a training split, or None.

    Args:
        names: the split names of a dataset.
        training_name: the training split. `trainval` includes `val`, so it pairs with `test`,
            and with `val` only if there is no `test` and no `train`.
    """
    if strip_split_number(training_name) != "trainval":
        return select_split_name(names, HELD_OUT_SPLITS)
    test_name = select_split_name(names, ("test",))
    if test_name or select_split_name(names, ("train", "training")):
        return test_name
    return select_split_name(names, HELD_OUT_SPLITS)
