"""Text, JSON and YAML readers that raise `RawError`, and atomic writers."""

from __future__ import annotations

import json
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rawdet.utils.errors import RawError, StrPath, prefix_errors, wrap_errors
from rawdet.utils.yaml_parser import CoreSchemaLoader, StringLoader, parse_yaml

TEMPORARY_SUFFIX = ".partial"
_TEMPORARY_NAME_PATTERN = re.compile(rf"\.[0-9a-f]{{32}}\{TEMPORARY_SUFFIX}")
_STALE_AGE_SECONDS = 3600
# Whitespace where YAML's syntax needs ASCII spaces: indentation, after `:` or `,`, and before `#`.
_SEPARATOR_PATTERN = re.compile(r"^(?:[^\S\n]|-)+|[:,][^\S\n]+|[^\S\n]#", re.MULTILINE)
_UNICODE_SPACE_PATTERN = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")


def read_text(path: StrPath) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    with wrap_errors(path, "not UTF-8 text; save it as UTF-8", ValueError):
        return Path(path).read_text(encoding="utf-8-sig")


def read_json(path: StrPath, *, unique_keys: bool = False) -> Any:
    """Parse a JSON file in UTF-8, UTF-16 or UTF-32.

    Args:
        path: the file.
        unique_keys: whether a duplicate key is an error, as it should be in a hand-written file.
    """
    with wrap_errors(path, "malformed JSON", ValueError, RecursionError):
        pairs_hook = _make_unique_dict if unique_keys else None
        return json.loads(Path(path).read_bytes(), object_pairs_hook=pairs_hook)


def _make_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"duplicate key {key!r:.60}")
        values[key] = value
    return values


def read_yaml(path: StrPath, *, as_strings: bool = False) -> Any:
    """Parse a hand-written YAML file, whose scalars have the types of YAML 1.2.

    `0256` is 256, `1e-5` is a float, and `no` and `1:30` are strings. Tabs, and the non-breaking
    spaces of text copied from a web page, are accepted as separators.

    Args:
        path: the file.
        as_strings: whether to return every scalar as a string, such as "010" or "true". An empty
            value is then "".

    Returns:
        The document's value, or None if the file is empty.

    Raises:
        RawError: if the file is unreadable or malformed, has a duplicate key, or has aliases that
            expand to many times its size.
    """
    text = _SEPARATOR_PATTERN.sub(
        lambda match: _UNICODE_SPACE_PATTERN.sub(" ", match[0]),
        read_text(path).replace("\t", "  "),
    )
    with prefix_errors(path):
        return parse_yaml(text, StringLoader if as_strings else CoreSchemaLoader)


@contextmanager
def write_atomically(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` on success, and deleted on failure.

    Readers never see a partial file. Missing parent directories are created.
    """
    path = Path(path)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    with wrap_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            os.replace(temporary_path, path)
        except RawError as error:  # the writer's message names the temporary path
            raise type(error)(str(error).replace(str(temporary_path), str(path))) from error
        finally:
            temporary_path.unlink(missing_ok=True)


def remove_stale_temporary_files(directory: Path) -> None:
    """Delete the temporary files over an hour old that killed processes left in `directory`."""
    for temporary_path in directory.glob(f".*{TEMPORARY_SUFFIX}"):
        with suppress(OSError):
            age_seconds = time.time() - temporary_path.stat().st_mtime
            if (
                _TEMPORARY_NAME_PATTERN.fullmatch(temporary_path.name)
                and age_seconds > _STALE_AGE_SECONDS
            ):
                temporary_path.unlink()


def write_text(path: StrPath, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without newline translation."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: StrPath, content: Any) -> None:
    """Write `content` to `path` atomically, as one line of JSON."""
    write_text(path, json.dumps(content) + "\n")
