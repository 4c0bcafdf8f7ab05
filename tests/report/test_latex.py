"""LaTeX reports, compiled by pdfLaTeX and read back by Poppler."""

import shutil
import string
import subprocess

import pytest

from rawdet.report.latex import escape_latex, format_latex_document
from rawdet.report.tables import CaptionedTable


def test_escape_latex_neutralizes_commands_and_ligatures():
    assert escape_latex("\\input{a_b}\n\n5%") == r"\textbackslash{}input\{a\_b\} 5\%"
    assert escape_latex("--ev −7 cafe\u0301") == r"-\kern0pt{}-ev $-$7 café"
    assert escape_latex("夜\0") == (
        r"\unicodetext{夜}{\allowbreak\textbackslash u591c}\textbackslash{}x00"
    )


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and Poppler"
)
def test_latex_document_typesets_any_text_literally(tmp_path):
    literal_names = [r"\input{x}", "[1pt]", "*a", "50%&#$", "<b>|", "--ev", "a,,b", "!`", "it's"]
    other_names = [string.punctuation, "^^5c", "行人🌧\udce9\x1b", "x" * 400]
    other_names += ["".join(map(chr, range(0xA0, 0x190)))]
    rows = [["Name", "AP"], *([name, "−1.0 ± 2"] for name in literal_names + other_names)]
    long_table = CaptionedTable("Long.", [["Row"], *([f"row{index}"] for index in range(80))])
    tables = [CaptionedTable(" ".join(other_names[:3]), rows), long_table]
    tables += [CaptionedTable("Wide.", [["column"] * 60] * 2)] * 60
    fields = [("Command", "/long/path" * 40), ("Data", other_names[2])]
    text = format_latex_document(fields, tables, "Data: a_b.")
    (tmp_path / "report.tex").write_text(text, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "report.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True)
    log = process.stdout.decode(errors="replace")
    assert process.returncode == 0, log
    assert "Overfull" not in log and "too large" not in log
    output = subprocess.check_output(
        ["pdftotext", "-layout", tmp_path / "report.pdf", "-"]
    ).decode()
    for name in [*literal_names, r"\u884c\u4eba", "row79"]:
        assert name in output
