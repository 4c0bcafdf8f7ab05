"""PyYAML loaders that reject duplicate keys and unbounded aliases, and have no octal numbers."""

from __future__ import annotations

import math
import re
from typing import Any, ClassVar

import yaml

from rawdet.utils.errors import RawError

_TAG_PREFIX = "tag:yaml.org,2002:"
# With its aliases expanded, a document may have this many characters, plus a multiple of its own.
_BASE_EXPANDED_SIZE = 10_000
_MAX_EXPANSION_FACTOR = 10

# The core schema of YAML 1.2, with the merge key, binary integers and digit separators of 1.1.
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?([0-9][0-9_]*|0x[0-9a-fA-F_]+|0o[0-7_]+|0b[01_]+)",
    "float": (
        r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?"
        r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"
    ),
    "merge": r"<<",
}


class StrictLoader(yaml.SafeLoader):
    """A safe loader that rejects duplicate keys and unbounded aliases, and reads `010` as 10."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Validate the node graph, in which aliases are still shared, and construct its value."""
        max_size = _BASE_EXPANDED_SIZE + _MAX_EXPANSION_FACTOR * node.end_mark.index
        _validate_node(node, {}, max_size)
        return super().construct_document(node)


class CoreSchemaLoader(StrictLoader):
    """Types scalars as YAML 1.2 does: `1e-5` is a float, and `no` and `1:30` are strings."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}


class StringLoader(StrictLoader):
    """Reads every scalar as a string, and ignores tags."""

    yaml_constructors: ClassVar[dict[Any, Any]] = {}


def parse_yaml(text: str, loader_class: type[StrictLoader]) -> Any:
    """Parse one YAML document.

    Args:
        text: the document.
        loader_class: the loader, which determines the types of scalars.

    Raises:
        RawError: if the document is invalid. The message gives the line, but no file name.
    """
    try:
        return yaml.load(text, loader_class)
    except yaml.MarkedYAMLError as error:
        causes = [
            f"{cause} at line {mark.line + 1}" if mark else cause
            for cause, mark in (
                (error.context, error.context_mark),
                (error.problem, error.problem_mark),
            )
            if cause
        ]
        raise RawError(f"malformed YAML ({', '.join(causes)})") from error
    except yaml.reader.ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise RawError(
            f"malformed YAML (control character U+{error.character:04X} at line {line_number})"
        ) from error
    # PyYAML's constructors raise built-in errors for a scalar that does not match its tag.
    except (ValueError, LookupError, AttributeError, RecursionError) as error:
        raise RawError(f"malformed YAML ({error})") from error


def _validate_node(node: yaml.Node, sizes: dict[yaml.Node, float], max_size: int) -> float:
    """Validate `node` and its descendants, and return its expanded size in characters."""
    if isinstance(node, yaml.ScalarNode):
        return len(node.value) + 1
    if node not in sizes:
        sizes[node] = math.inf  # the size of a node that contains an alias of itself
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _reject_duplicate_keys(node)
            children = [child for pair in node.value for child in pair]
        sizes[node] = 1 + sum(_validate_node(child, sizes, max_size) for child in children)
    if sizes[node] > max_size:
        raise RawError(
            f"line {node.start_mark.line + 1}: aliases expand to more than {max_size:,} "
            "characters; replace them with their values"
        )
    return sizes[node]


def _reject_duplicate_keys(node: yaml.MappingNode) -> None:
    line_number_by_key: dict[str, int] = {}
    for key_node, _ in node.value:
        if not isinstance(key_node, yaml.ScalarNode):
            continue
        key = key_node.value
        line_number = key_node.start_mark.line + 1
        if key in line_number_by_key:
            raise RawError(
                f"line {line_number}: duplicate key {key!r:.60}, first given at line "
                f"{line_number_by_key[key]}; remove one of the two"
            )
        line_number_by_key[key] = line_number


def _construct_integer(loader: StrictLoader, node: yaml.ScalarNode) -> int:
    digits = loader.construct_scalar(node).replace("_", "")
    return int(digits, 10 if digits.lstrip("+-").isdecimal() else 0)


StrictLoader.add_constructor(f"{_TAG_PREFIX}int", _construct_integer)
for _type_name, _pattern in _SCALAR_PATTERNS.items():
    CoreSchemaLoader.add_implicit_resolver(
        f"{_TAG_PREFIX}{_type_name}", re.compile(rf"(?:{_pattern})\Z"), None
    )
