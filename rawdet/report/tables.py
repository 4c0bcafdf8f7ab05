"""Formatting of tables as Markdown, CSV or plain text. The first row of a table is its header."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rawdet.evaluation.average_precision import Estimate

Table = list[list[Any]]
"""Rows of cells, the header first."""


class CaptionedTable(NamedTuple):
    """A table for readers. Its caption and cells are plain text.

    Attributes:
        caption: sentences that say what the cells are.
        rows: the header, then the other rows.
        text_column_count: the number of leading columns that are left-aligned.
    """

    caption: str
    rows: list[list[str]]
    text_column_count: int = 1


def format_estimate(estimate: Estimate, sign: str = "") -> str:
    """Format `estimate` as "value (low to high)", or as "value" if it has no interval.

    An estimate without a value is a dash.

    Args:
        estimate: a value and its confidence interval.
        sign: the sign option of the format specification; "+" also marks positive numbers.
    """
    if math.isnan(estimate.value):
        return "–"
    value, low, high = (f"{number:{sign}z.1f}".replace("-", "−") for number in estimate)
    return value if math.isnan(estimate.low) else f"{value} ({low} to {high})"


def format_exposure(exposure: float | str) -> str:
    """Format a number as, for example, "−7 EV". The name of an illumination is left unchanged."""
    return exposure if isinstance(exposure, str) else f"{exposure + 0.0:g} EV".replace("-", "−")


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown renders it literally, and collapse its whitespace."""
    special_characters = r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special_characters, r"\\\g<0>", " ".join(text.split()))


def format_markdown_table(table: Sequence[Sequence[str]], text_column_count: int = 1) -> str:
    """Format `table` as Markdown, with escaped cells.

    The columns after the first `text_column_count` are right-aligned.
    """
    header, *body = ([escape_markdown(cell) for cell in row] for row in table)
    separator = ["---"] * text_column_count + ["---:"] * (len(header) - text_column_count)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, separator, *body))


def format_captioned_markdown(table: CaptionedTable) -> str:
    """Format `table` as a Markdown paragraph and table."""
    body = format_markdown_table(table.rows, table.text_column_count)
    return f"{escape_markdown(table.caption)}\n\n{body}"


def format_text_table(table: Sequence[Sequence[str]]) -> str:
    """Format `table` as plain text with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def format_csv(table: Sequence[Sequence[object]]) -> str:
    """Format `table` as CSV, escaping text that a spreadsheet would evaluate as a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_format_csv_cell, row) for row in table)
    return "\ufeff" + buffer.getvalue()  # Excel needs the byte order mark to detect UTF-8


def _format_csv_cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else round(value, 3)
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
