"""Font selection for names that users chose, which may contain any character."""

from __future__ import annotations

import unicodedata
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple


class Font(NamedTuple):
    """A font's family name, by which Matplotlib selects it, and its file, which Pillow opens."""

    family: str
    path: str


@cache
def get_default_font() -> Font:
    """Return Matplotlib's default font, which has far more glyphs than Pillow's."""
    package = find_spec("matplotlib")  # avoids a slow import
    assert package and package.origin
    path = Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return Font("DejaVu Sans", str(path))


@cache
def find_font(character: str) -> Font | None:
    """Return the default font if it has a glyph for `character`, else an installed one, or None."""
    if unicodedata.category(character) in ("Cc", "Cs"):  # control characters and surrogates
        return None
    if character.isascii() or _has_glyph(get_default_font(), character):
        return get_default_font()
    return next((font for font in _list_system_fonts() if _has_glyph(font, character)), None)


def make_drawable(text: str) -> str:
    r"""Collapse whitespace, and escape each character that no font has, as in `\u884c`."""
    return "".join(
        character if find_font(character) else character.encode("unicode_escape").decode()
        for character in " ".join(text.split())
    )


def _has_glyph(font: Font, character: str) -> bool:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):  # Matplotlib's cache may list an uninstalled font
        return FT2Font(font.path).get_char_index(ord(character)) != 0
    return False


@cache
def _list_system_fonts() -> list[Font]:
    """Return the installed upright fonts, those of regular weight first."""
    from matplotlib import font_manager, get_data_path

    # Matplotlib's own fonts map characters to mathematical symbols or to placeholders.
    entries = [
        entry
        for entry in font_manager.fontManager.ttflist
        if entry.style == "normal" and not Path(entry.fname).is_relative_to(get_data_path())
    ]
    entries.sort(key=lambda entry: (entry.weight not in (400, "normal"), entry.fname))
    # Pillow opens the first face of a collection, which is also the first in Matplotlib's list.
    font_by_path: dict[str, Font] = {}
    for entry in entries:
        font_by_path.setdefault(entry.fname, Font(entry.name, entry.fname))
    return list(font_by_path.values())
