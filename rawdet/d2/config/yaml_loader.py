"""Reading YAML configs as data. Detectron2's loader executes any Python that they contain."""

from __future__ import annotations

import ast
import math
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from urllib.parse import urljoin

import yaml

from rawdet.d2.file_io import download_file
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_text
from rawdet.utils.yaml_parser import StrictLoader, parse_yaml

ConfigDict = dict[str, Any]

_PYTHON_TAG_PREFIX = "tag:yaml.org,2002:python/"
_BINARY_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}


def read_config_chain(
    source: str, including_sources: tuple[str, ...] = ()
) -> list[tuple[str, ConfigDict]]:
    """Read a YAML config and, recursively, its `_BASE_` files.

    Args:
        source: the config's path or URL.
        including_sources: the real paths or URLs of the configs that inherit from `source`, for
            detecting a cycle.

    Returns:
        (path or URL, settings) pairs in merge order: the bases first, and `source` last.

    Raises:
        RawError: if a file is missing or invalid, is a LazyConfig, or inherits from itself.
    """
    if source.endswith(".py"):
        raise RawError(f"{source}: a LazyConfig cannot be a _BASE_; give it as --config-file")
    is_url = "://" in source
    canonical_source = source if is_url else os.path.realpath(source)
    if canonical_source in including_sources:
        raise RawError(f"{source}: is its own _BASE_; remove that line")
    settings = read_yaml_config(download_file(source, "_BASE_") if is_url else source)
    bases = settings.pop("_BASE_", [])
    chain = []
    for base in map(str, bases if isinstance(bases, list) else [bases]):
        if is_url:
            base = urljoin(source, base)
        elif "://" not in base:
            base = os.path.join(os.path.dirname(source), os.path.expanduser(base))
            if not os.path.isfile(base):
                raise RawError(f"{source}: its _BASE_ {base} does not exist; copy that file too")
        chain += read_config_chain(base, (*including_sources, canonical_source))
    return [*chain, (source, settings)]


def read_yaml_config(path: str) -> ConfigDict:
    """Return the nested settings of one YAML file, without resolving `_BASE_`.

    Raises:
        RawError: if the file is unreadable, is not a YAML mapping, or contains a duplicate key,
            unbounded aliases or Python code.
    """
    text = read_text(path)
    try:
        settings = parse_yaml(text, _SafeConfigLoader)
    except RawError as error:
        raise RawError(f"{path}: not a usable config ({error})") from error
    if not isinstance(settings, dict):
        raise RawError(f"{path}: not a usable config; expected KEY: VALUE lines")
    return settings


def is_dumped_config(settings: ConfigDict) -> bool:
    """Return whether `settings` came from `CfgNode.dump`, which writes even the unused GLOBAL."""
    return "GLOBAL" in settings


def flatten_settings(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf.

    Args:
        node: nested settings.
        prefix: text to prepend to every key.
    """
    for key, value in node.items():
        if isinstance(value, dict):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class _SafeConfigLoader(StrictLoader):
    """Also accepts tuples, and the arithmetic in the anchor sizes of Detectron2's RetinaNet."""


def _reject_python_tag(_loader: _SafeConfigLoader, _tag_suffix: str, node: yaml.Node) -> NoReturn:
    raise RawError(
        f"line {node.start_mark.line + 1} holds Python code, which is never executed; "
        "replace it with a literal value"
    )


def _construct_arithmetic(loader: _SafeConfigLoader, node: Any) -> Any:
    """Construct the value of an `eval` tag, without calling `eval`."""
    try:
        (expression,) = loader.construct_sequence(node)
        return _evaluate_expression(ast.parse(expression, mode="eval").body, {})
    except (ValueError, TypeError, SyntaxError, ArithmeticError):
        _reject_python_tag(loader, "", node)


def _evaluate_expression(node: ast.expr, variables: dict[str, float]) -> Any:
    """Evaluate numbers, lists, arithmetic and list comprehensions that are not nested."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in variables:
            return variables[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_evaluate_expression(item, variables) for item in items]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate_number(operand, variables)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _BINARY_OPERATORS:
            return _BINARY_OPERATORS[type(op)](
                _evaluate_number(left, variables), _evaluate_number(right, variables)
            )
        case ast.ListComp(
            elt=body,
            generators=[ast.comprehension(ast.Name(id=name), ast.List(elts=items), ifs=[])],
        ) if not variables:
            return [
                _evaluate_expression(body, {name: _evaluate_number(item, variables)})
                for item in items
            ]
    raise ValueError("expected an arithmetic expression")


def _evaluate_number(node: ast.expr, variables: dict[str, float]) -> float:
    value = _evaluate_expression(node, variables)
    if isinstance(value, list):
        raise ValueError("expected a number, got a list")
    return value


_SafeConfigLoader.add_constructor(
    f"{_PYTHON_TAG_PREFIX}tuple", _SafeConfigLoader.construct_sequence
)
_SafeConfigLoader.add_constructor(f"{_PYTHON_TAG_PREFIX}object/apply:eval", _construct_arithmetic)
_SafeConfigLoader.add_multi_constructor(_PYTHON_TAG_PREFIX, _reject_python_tag)
