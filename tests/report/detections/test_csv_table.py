import csv

import pytest

from rawdet.report.detections.csv_table import write_detections_csv
from tests.support.helpers import read_csv_rows


def make_entry(file, class_name, scores=(0.9876,)):
    box = [0.0, 1.25, 30.5, 4012.0]
    detections = [{"class": class_name, "score": score, "box": box} for score in scores]
    return {"file": file, "width": 60, "height": 40, "detections": detections}


def test_csv_keeps_values_and_text(tmp_path):
    file = 'Café/夜, "1"\n2.NEF'
    entries = [make_entry(file, "car", [0.9876, 0.5, 0.4999])] * 600 + [make_entry("b", "c", [])]
    write_detections_csv(tmp_path / "a.csv", entries, 0.5)
    rows = read_csv_rows(tmp_path / "a.csv")
    assert [(row["file"], row["score"]) for row in rows] == [(file, "0.9876"), (file, "0.5")] * 600
    assert [float(rows[0][name]) for name in ("x0", "y0", "x1", "y1")] == [0, 1.25, 30.5, 4012]
    assert (tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbffile,")


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "text", ["=1+1", " +1", "-1", "@SUM(1)", "\t=1", "a;=1;", "a\t-1", 'a;"=1', "a\n=1", "\udce9"]
)
def test_csv_has_no_formula_cell_with_any_list_separator(tmp_path, text, delimiter):
    write_detections_csv(tmp_path / "a.csv", [make_entry(text, text)], 0)
    with open(tmp_path / "a.csv", encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
