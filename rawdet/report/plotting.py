"""The Matplotlib style and figure layout that all plots share."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from rawdet.report.drawing import PALETTE
from rawdet.report.fonts import find_font, get_default_font, make_drawable
from rawdet.utils.output_directory import OutputDirectory

# The palette's yellow is too faint for lines on white.
LINE_COLORS = ("#000000", *(color for color in PALETTE if color != "#F0E442"))
LINE_STYLES = ("-", "--", ":", "-.")
_RC_PARAMS: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a "$" in a user's name must not start math mode
    "pdf.fonttype": 42,
}


def wrap_label(label: str) -> str:
    """Wrap `label`, so that a long one neither overlaps the next subplot nor shrinks its own."""
    return textwrap.fill(make_drawable(label), 30, max_lines=5, placeholder="…")


def shorten_label(label: str) -> str:
    """Return `label` as one short line, without its middle if necessary."""
    label = make_drawable(label)
    return label if len(label) <= 24 else f"{label[:12]}…{label[-12:]}"


def _add_fallback_fonts(figure: Figure) -> None:
    """Give each text the fonts of the characters that the default font lacks."""
    for text in figure.findobj(Text):
        fonts = dict.fromkeys([get_default_font(), *filter(None, map(find_font, text.get_text()))])
        if len(fonts) > 1:
            text.set_fontfamily([font.family for font in fonts])


@contextmanager
def create_subplots(
    output_directory: OutputDirectory,
    file_names: Sequence[str],
    subplot_count: int,
    subplot_size: tuple[float, float] = (3.6, 2.9),
) -> Iterator[list[Axes]]:
    """Yield the axes of a grid of subplots, and save the figure when the context exits.

    Pass each name that a user chose through `wrap_label`, `shorten_label` or `make_drawable`.

    Args:
        output_directory: the directory to write to.
        file_names: the files to save the figure as. Each extension selects the format.
        subplot_count: the number of subplots.
        subplot_size: the (width, height) of each subplot, in inches.
    """
    column_count = 2 if subplot_count == 4 else min(subplot_count, 3)
    row_count = math.ceil(subplot_count / column_count)
    figure_size = (subplot_size[0] * column_count, subplot_size[1] * row_count)
    with matplotlib.rc_context(_RC_PARAMS):
        figure = Figure(figure_size, layout="constrained")
        yield [
            figure.add_subplot(row_count, column_count, index + 1) for index in range(subplot_count)
        ]
        _add_fallback_fonts(figure)
        for name in file_names:
            with output_directory.write_atomically(name) as temporary_path:
                figure.savefig(temporary_path, format=name.rpartition(".")[2], dpi=150)
