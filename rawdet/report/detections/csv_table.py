"""detections.csv, which has a row for each detection of detections.json."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rawdet.report.tables import format_csv
from rawdet.utils.iterables import iterate_batches

CSV_FILE_NAME = "detections.csv"

_DETECTION_COLUMNS = ("file", "class", "score", "x0", "y0", "x1", "y1", "track_id")
_FRAME_COLUMNS = ("width", "height", "picture", "volume", "timestamp")
_ROWS_PER_WRITE = 1000
# A spreadsheet whose list separator is ";" or a tab starts a cell there, even inside quotes.
_EMBEDDED_FORMULA_PATTERN = re.compile(r'(?<=[;\t\r\n])(?=[\s"]*[=+\-@])')


def write_detections_csv(
    path: Path, entries: Iterable[Mapping[str, Any]], min_score: float
) -> None:
    """Write a UTF-8 CSV file, in constant memory.

    Args:
        path: the file to write.
        entries: the entries of detections.json.
        min_score: the inclusive score threshold.
    """
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as csv_file:
        csv_file.write(format_csv([_DETECTION_COLUMNS + _FRAME_COLUMNS]))
        for rows in iterate_batches(_iterate_rows(entries, min_score), _ROWS_PER_WRITE):
            csv_file.write(format_csv(rows).removeprefix("\ufeff"))


def _iterate_rows(entries: Iterable[Mapping[str, Any]], min_score: float) -> Iterator[list[object]]:
    for entry in entries:
        frame_values = [entry.get(name, 1 if name == "volume" else None) for name in _FRAME_COLUMNS]
        for detection in entry["detections"]:
            if detection["score"] >= min_score:
                values = [entry["file"], detection["class"], detection["score"], *detection["box"]]
                yield list(map(_format_cell, [*values, detection.get("track_id"), *frame_values]))


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        return _EMBEDDED_FORMULA_PATTERN.sub("'", value)
    # `format_csv` would round a float to fewer digits than detections.json has.
    return f"{value:z}" if isinstance(value, float) else value
