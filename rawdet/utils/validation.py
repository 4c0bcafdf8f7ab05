"""Validation shared by the hand-written settings files."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from rawdet.utils.errors import RawError


def normalize_keys(content: Any, known_keys: Collection[str], subject: str) -> dict[str, Any]:
    """Return the mapping `content` with stripped, lowercase keys.

    Args:
        content: parsed YAML or JSON, or a caller's mapping.
        known_keys: the valid keys, in lowercase.
        subject: what error messages call the settings, such as "sensor".

    Raises:
        RawError: if `content` is not a mapping, has a key outside `known_keys`, or has two keys
            that differ only in case.
    """
    if not isinstance(content, Mapping):
        raise RawError(f"expected {subject} settings as `key: value` lines, got {content!r:.60}")
    values = {}
    for key, value in content.items():
        normalized_key = str(key).strip().lower()
        if normalized_key in values:
            raise RawError(f"duplicate {subject} key {normalized_key!r}; remove one of the two")
        values[normalized_key] = value
    if unknown_keys := sorted(values.keys() - known_keys):
        expected = ", ".join(known_keys)
        raise RawError(f"unknown {subject} key {unknown_keys[0]!r}; expected one of {expected}")
    return values
