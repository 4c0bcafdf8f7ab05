"""The functions that the report writers of `eval` and `compare` share."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rawdet.evaluation.average_precision import (
    BOOTSTRAP_SAMPLE_COUNT,
    MIN_BOOTSTRAP_FRAMES,
    Estimate,
)
from rawdet.report.latex import format_latex_document
from rawdet.report.metadata import Fields, ReportMetadata
from rawdet.report.tables import CaptionedTable, Table, escape_markdown
from rawdet.utils.output_directory import OutputDirectory

REPORT_NAME = "report.md"
LATEX_REPORT_NAME = "report.tex"
JSON_REPORT_NAME = "report.json"
REPORT_FILE_NAMES = (REPORT_NAME, LATEX_REPORT_NAME, JSON_REPORT_NAME)

SIZE_NAMES = {"APs": "Small", "APm": "Medium", "APl": "Large"}
SIZE_NOTE = "Small is up to 32² and large is from 96² pixels of the labeled image."


def describe_intervals(estimates: Iterable[Estimate], has_blocks: bool = False) -> str:
    """Return the clause that says which confidence intervals a table shows, or why it has none.

    Args:
        estimates: the table's cells. Those without a value are ignored.
        has_blocks: whether blocks of consecutive frames were resampled.
    """
    unit = "blocks of consecutive frames" if has_blocks else "frames"
    has_intervals = [not math.isnan(low) for value, low, _ in estimates if not math.isnan(value)]
    condition = f"labels in fewer than {MIN_BOOTSTRAP_FRAMES} {unit}"
    if not any(has_intervals):
        return f"without intervals, because each score has {condition}"
    text = f"with 95% intervals from {BOOTSTRAP_SAMPLE_COUNT:,} bootstrap samples of the {unit}"
    return text if all(has_intervals) else f"{text}, except for scores with {condition}"


def format_markdown_setup(fields: Fields, metadata: ReportMetadata) -> list[str]:
    """Return the Markdown blocks of `fields`, then the version and the command of `metadata`."""
    fields = fields | {"Version": metadata.describe_version()}
    blocks = ["\n".join(f"- **{name}:** {escape_markdown(text)}" for name, text in fields.items())]
    if metadata.command:
        fence = "```" + max(re.findall("`+", metadata.command), key=len, default="")
        blocks.append(f"{fence}sh\n{metadata.command}\n{fence}")
    return blocks


def write_latex_report(
    output_directory: OutputDirectory,
    fields: Fields,
    metadata: ReportMetadata,
    tables: Sequence[CaptionedTable],
    subject: str,
) -> None:
    """Write `LATEX_REPORT_NAME`.

    Args:
        output_directory: the report's directory.
        fields: the setup, without the version and the command.
        metadata: provides the version and the command.
        tables: the tables.
        subject: a sentence that ends every caption.
    """
    fields = fields | {"Version": metadata.describe_version()}
    if metadata.command:
        fields["Command"] = metadata.command
    text = format_latex_document(list(fields.items()), tables, subject)
    output_directory.write_text(LATEX_REPORT_NAME, text)


def write_json_report(
    output_directory: OutputDirectory,
    metadata: ReportMetadata,
    setup: Mapping[str, Any],
    results: Table,
) -> None:
    """Write `JSON_REPORT_NAME`.

    Args:
        output_directory: the report's directory.
        metadata: its fields are the first keys.
        setup: the command's own keys.
        results: the table of results.csv, whose rows become objects under "results".
    """
    header, *rows = results
    entries = [
        {
            key: None if isinstance(cell, float) and math.isnan(cell) else cell
            for key, cell in zip(header, row, strict=True)
        }
        for row in rows
    ]
    content = {**asdict(metadata), **setup, "results": entries}
    output_directory.write_text(JSON_REPORT_NAME, json.dumps(content, indent=2) + "\n")


def write_markdown_report(output_directory: OutputDirectory, blocks: Sequence[str]) -> Path:
    """Write `REPORT_NAME`, and delete the files of an earlier report that were not rewritten.

    Args:
        output_directory: the report's directory, to which every other file has been written.
        blocks: Markdown headings, paragraphs and tables.

    Returns:
        The path of the report.
    """
    output_directory.write_text(REPORT_NAME, "\n\n".join(blocks) + "\n")
    output_directory.remove_stale_files()
    return output_directory.directory / REPORT_NAME
