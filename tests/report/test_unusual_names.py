"""Names with any character, in captions, plots and video paths."""

import os
import warnings

import cv2
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from rawdet.report import fonts
from rawdet.report.drawing import draw_boxes, make_image_grid
from rawdet.report.plotting import create_subplots, shorten_label, wrap_label
from rawdet.report.video import VideoWriter
from rawdet.utils.output_directory import OutputDirectory

IMAGE = np.zeros((60, 200, 3), np.uint8)
NAMES = ("行人", "汽车", "사람", "รถ", "traffic\r\nsign\x1c\x85\u2029", "caf\udce9", "a\0b", "$^$")


@pytest.fixture(autouse=True)
def remove_system_fonts(monkeypatch):
    entries = [entry for entry in font_manager.fontManager.ttflist if "mpl-data" in entry.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", entries)
    yield
    fonts.find_font.cache_clear()
    fonts._list_system_fonts.cache_clear()


def install_font_with_square_glyph(path, character):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for point in ((0, 800), (1000, 800), (1000, 0)):
        pen.lineTo(point)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap({ord(character): "square"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Square Test", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    font_manager.fontManager.addfont(path)


def test_make_drawable_escapes_only_missing_glyphs():
    assert fonts.make_drawable("é\r\nж 行\udce9\0") == r"é ж \u884c\udce9\x00"


def test_captions_of_different_names_differ():
    boxes = np.array([[10.0, 30, 50, 50]])
    assert len({draw_boxes(IMAGE, boxes, [name], [0]).tobytes() for name in NAMES}) == len(NAMES)
    grids = {make_image_grid([[(name, IMAGE)]], IMAGE.shape[:2]).tobytes() for name in NAMES}
    assert len(grids) == len(NAMES)


@pytest.mark.slow
def test_captions_and_plots_use_installed_font(tmp_path):
    install_font_with_square_glyph(tmp_path / "square.ttf", "行")
    assert fonts.make_drawable("a行人") == r"a行\u4eba"
    is_black = make_image_grid([[("a行", IMAGE + 255)]], IMAGE.shape[:2]).max(2) == 0
    assert cv2.erode(is_black.astype(np.uint8), np.ones((9, 9))).any()

    outputs = OutputDirectory(tmp_path, "eval")
    with (
        warnings.catch_warnings(action="error"),  # Matplotlib warns about a missing glyph
        create_subplots(outputs, ["plot.png", "plot.pdf"], 1) as (axes,),
    ):
        axes.set_title(wrap_label(" ".join(NAMES) * 20))
        axes.set_yticks(range(len(NAMES)), map(shorten_label, NAMES))
    assert axes.get_yticklabels()[0].get_fontfamily() == ["DejaVu Sans", "Square Test"]


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "夜 100%d:a"], ids=["latin1", "utf8"])
def test_video_writer_accepts_any_path(tmp_path, name):
    (tmp_path / name).mkdir()
    writer = VideoWriter(OutputDirectory(tmp_path / name, "render"), f"{name}.mp4", "render", 10)
    for _ in range(3):
        writer.add(IMAGE)
    writer.close()
    (tmp_path / name / f"{name}.mp4").rename(tmp_path / "video.mp4")
    assert cv2.VideoCapture(tmp_path / "video.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 3
