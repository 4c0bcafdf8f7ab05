"""Formatting of a report as a LaTeX document with booktabs tables."""

from __future__ import annotations

import itertools
import math
import re
import unicodedata
from collections.abc import Sequence

from rawdet.report.tables import CaptionedTable
from rawdet.utils.iterables import iterate_batches

_MAX_TABLE_LINES = 35  # fit on a page, below a caption
_MAX_CELL_LENGTH = 40  # characters; a longer cell is wrapped
_MAX_WORD_LENGTH = 24  # characters; a longer word gets break points
_FLOATS_PER_FLUSH = 12  # LaTeX fails if it holds too many unplaced floats

_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # `\\` and booktabs' rules would take a leading bracket or star as an argument.
    **{character: f"{{{character}}}" for character in "[]*"},
    # The default font encoding, OT1, lacks these.
    **{c: rf"{{\fontencoding{{T1}}\selectfont {c}}}" for c in "ÐÞðþĄąĐđĘęĮįŊŋŲų«»"},
    '"': r"{\fontencoding{T1}\selectfont\textquotedbl}",
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "−": "$-$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "²": r"\textsuperscript{2}",
    "°": r"\textdegree{}",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "’": r"\textquoteright{}",
}
# The other Latin letters that pdfLaTeX typesets without a package.
_LATIN_LETTER = re.compile("(?![÷ĦħĸĿŀŉŦŧ])[À-ž]")
_UNICODE_MACRO = r"\providecommand{\unicodetext}[2]{#2}"
_PREAMBLE = r"""% Each table can be copied into a document that loads booktabs and graphicx.
% Characters that pdfLaTeX lacks are printed as escapes. With an engine and a font that have them,
% add \newcommand{\unicodetext}[2]{#1} to the preamble.
\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs}
\usepackage{graphicx}
\begin{document}"""


def escape_latex(text: str) -> str:
    r"""Escape `text` so that LaTeX typesets it literally, and collapse its whitespace.

    Characters that pdfLaTeX lacks become `\unicodetext{CHARACTERS}{ESCAPES}`.
    """
    words = unicodedata.normalize("NFC", text).split()
    return " ".join(map(_escape_word, words))


def _escape_word(word: str) -> str:
    # A control character or a surrogate cannot be in the source at all.
    word = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in word)
    separator = r"\allowbreak{}" if len(word) > _MAX_WORD_LENGTH else ""
    pieces = re.findall(r"[^/,=_.]{1,16}[/,=_.]?|.", word) if separator else [word]
    escaped = separator.join(map(_escape_characters, pieces))
    return re.sub(r"([-,])(?=\1)", r"\1\\kern0pt{}", escaped)  # "--" and ",," are ligatures


def _is_supported(character: str) -> bool:
    return bool(character.isascii() or character in _REPLACEMENTS or _LATIN_LETTER.match(character))


def _count_lines(cell: str) -> int:
    """Estimate the number of lines that `cell` is wrapped to."""
    length = sum(1 if _is_supported(c) else len(ascii(c)[1:-1]) for c in cell)
    return max(1, math.ceil(length / _MAX_CELL_LENGTH))


def _split_into_pages(rows: Sequence[Sequence[str]]) -> list[list[Sequence[str]]]:
    pages: list[list[Sequence[str]]] = []
    free_line_count = 0
    for row in rows:
        line_count = max(map(_count_lines, row))
        if line_count > free_line_count:
            pages.append([])
            free_line_count = _MAX_TABLE_LINES
        pages[-1].append(row)
        free_line_count -= line_count
    return pages


def _escape_characters(text: str) -> str:
    pieces = []
    for supported, characters in itertools.groupby(text, _is_supported):
        if supported:
            pieces += [_REPLACEMENTS.get(character, character) for character in characters]
        else:
            run = "".join(characters)
            escapes = ascii(run)[1:-1].replace("\\", r"\allowbreak\textbackslash ")
            pieces.append(rf"\unicodetext{{{run}}}{{{escapes}}}")
    return "".join(pieces)


def _format_row(cells: Sequence[str]) -> str:
    escaped_cells = [
        rf"\parbox[t]{{18em}}{{\raggedright {escape_latex(cell)}\strut}}"
        if _count_lines(cell) > 1
        else escape_latex(cell)
        for cell in cells
    ]
    return rf"    {' & '.join(escaped_cells)} \\"


def _format_floats(table: CaptionedTable, subject: str) -> list[str]:
    """Return `table` as one `table` environment for each page."""
    header, *body = table.rows
    alignment = "l" * table.text_column_count + "r" * (len(header) - table.text_column_count)
    floats = []
    for index, rows in enumerate(_split_into_pages(body)):
        caption = f"{table.caption} {subject}" + (" Continued." if index else "")
        lines = [
            r"  \centering",
            rf"  \caption{{{escape_latex(caption)}}}",
            r"  \smallskip",
            r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"  \begin{{tabular}}{{{alignment}}}",
            r"    \toprule",
            _format_row(header),
            r"    \midrule",
            *map(_format_row, rows),
            r"    \bottomrule",
            r"  \end{tabular}}",
        ]
        floats.append(_format_environment("table", lines, "[htbp]"))
    return floats


def _format_environment(name: str, lines: Sequence[str], options: str = "") -> str:
    if any(r"\unicodetext" in line for line in lines):
        lines = [f"  {_UNICODE_MACRO}", *lines]
    return "\n".join([rf"\begin{{{name}}}{options}", *lines, rf"\end{{{name}}}"])


def format_latex_document(
    fields: Sequence[tuple[str, str]], tables: Sequence[CaptionedTable], subject: str
) -> str:
    """Return a document that pdfLaTeX compiles. All arguments are plain text.

    Args:
        fields: the name and the value of each item of the setup, which precedes the tables.
        tables: the tables, each of which is self-contained.
        subject: a sentence that ends every caption, such as the model and the dataset.
    """
    items = [rf"  \item[{escape_latex(name)}] {escape_latex(value)}" for name, value in fields]
    blocks = [_PREAMBLE, _format_environment("description", [r"  \raggedright", *items])]
    floats = (text for table in tables for text in _format_floats(table, subject))
    for batch in iterate_batches(floats, _FLOATS_PER_FLUSH):
        blocks += [*batch, r"\clearpage"]
    return "\n\n".join([*blocks, r"\end{document}"]) + "\n"
