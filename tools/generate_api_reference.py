#!/usr/bin/env python
"""Print the API reference as Markdown. `make docs` writes it to docs/api.md.

The source is parsed and not imported, so this needs neither torch nor Detectron2.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]

# The public names of each module. None selects the module's `__all__`.
PUBLIC_NAMES = {
    "rawdet": None,
    "rawdet.raw.bayer": ("crop", "flip", "resize"),
    "rawdet.raw.resampling": ("InputSize",),
    "rawdet.detectors.base": ("PreprocessedFrame", "InferenceOutput"),
    "rawdet.detectors.torch_detector": ("TorchDetector",),
    "rawdet.d2": None,
    "rawdet.d2.config": ("load_config",),
    "rawdet.d2.train": ("train",),
}

# The public members of each class. Its other members are internal, or inherited from Detectron2.
PUBLIC_METHODS = {
    "Detector": ("detect", "stream", "infer"),
    "TorchDetector": ("network",),
    "RawFrame": ("linear", "color"),
    "RawPredictor": ("__call__",),
}


def format_signature(name: str, definition: Any) -> str:
    """Return `name` and the parameters of a function or constructor, as a Python code block."""
    prefixes = {"variadic positional": "*", "variadic keyword": "**"}
    parameters = []
    for parameter in definition.parameters:
        if prefix := prefixes.get(parameter.kind.value):
            parameters.append(prefix + parameter.name)
        elif parameter.name != "self":
            if parameter.kind.value == "keyword-only" and not any("*" in p for p in parameters):
                parameters.append("*")
            default = "" if parameter.default is None else f"={parameter.default}"
            parameters.append(parameter.name + default)
    signature = textwrap.fill(f"{name}({', '.join(parameters)})", 100, subsequent_indent="    ")
    return f"```python\n{signature}\n```"


def format_docstring(definition: Any) -> Iterator[str]:
    """Yield the Markdown paragraphs of a Google-style docstring."""
    if not definition.docstring:
        return
    for section in definition.docstring.parse("google", warnings=False, returns_named_value=False,
                                              returns_multiple_items=False):  # fmt: skip
        title = section.kind.value
        if title == "text":
            yield section.value
            continue
        if title == "admonition":  # griffe's type for an "Example:" section
            yield f"**{section.title}**"
            yield section.value.contents
            continue
        items = []
        for entry in section.value:
            label = entry.annotation if title == "raises" else entry.name
            description = " ".join(entry.description.split())
            items.append(f"- `{label}`: {description}" if label else f"- {description}")
        yield f"**{title.capitalize()}**"
        yield "\n".join(items)


def format_definition(name: str, definition: Any) -> Iterator[str]:
    """Yield the Markdown paragraphs of a function, or of a class and its public methods."""
    yield f"### `{name}`"
    if definition.parameters:
        yield format_signature(name, definition)
    yield from format_docstring(definition)
    if definition.is_class and "__init__" in definition.members:
        yield from format_docstring(definition.members["__init__"])
    for method in PUBLIC_METHODS.get(name, ()):
        yield from format_definition(f"{name}.{method}", definition[method])


def generate_reference() -> str:
    """Return the text of docs/api.md."""
    package: Any = griffe.load("rawdet", search_paths=[REPOSITORY_ROOT], allow_inspection=False)
    paragraphs = ["# API reference", "Generated from the docstrings by `make docs`."]
    for module_name, names in PUBLIC_NAMES.items():
        module = package.modules_collection[module_name]
        paragraphs.append(f"## `{module_name}`")
        for name in names or module.exports:
            paragraphs.extend(format_definition(name, module[name]))
    return "\n\n".join(paragraphs)


if __name__ == "__main__":
    print(generate_reference())
