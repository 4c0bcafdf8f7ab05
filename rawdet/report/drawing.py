"""Drawing of boxes, captions and image grids. All images are (H, W, 3) uint8 RGB."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rawdet.detectors.detections import NO_TRACK_ID, Detections
from rawdet.raw.bayer import crop_and_resize
from rawdet.raw.frame import SITE_CHANNEL, SITES, Box, RawFrame, map_points
from rawdet.report.fonts import Font, find_font, get_default_font, make_drawable
from rawdet.report.png import encode_png
from rawdet.utils.output_directory import OutputDirectory

PALETTE = ("#E69F00", "#56B4E9", "#009E73", "#CC79A7", "#0072B2", "#D55E00", "#F0E442", "#999999")
"""The Okabe-Ito palette, whose colors are distinguishable with color blindness."""

DEFAULT_SCORE_THRESHOLD = 0.5
"""The default minimum score of the detections that are drawn."""

_MIN_LONG_EDGE = 640  # in pixels; smaller images are enlarged to make room for captions


@cache
def _load_font(font: Font | None, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype((font or get_default_font()).path, size)


def _split_into_runs(text: str, size: int) -> list[tuple[str, ImageFont.FreeTypeFont]]:
    """Split `text` into substrings that are each drawn in one font, of `size` pixels."""
    return [
        ("".join(characters), _load_font(font, size))
        for font, characters in itertools.groupby(make_drawable(text), find_font)
    ]


def _draw_text(
    draw: ImageDraw.ImageDraw, position: tuple[int, int], text: str, color: str, size: int
) -> None:
    """Draw `text` on one line, with its top-left corner at the (x, y) `position`."""
    x: float = position[0]
    baseline = position[1] + _load_font(None, size).getmetrics()[0]
    for run, font in _split_into_runs(text, size):
        draw.text((x, baseline), run, color, font, anchor="ls")
        x += font.getlength(run)


def draw_boxes(
    image: np.ndarray, boxes: np.ndarray, captions: Sequence[str], classes: Sequence[int]
) -> np.ndarray:
    """Return a copy of `image` with captioned boxes.

    Captions never overlap. Earlier ones have priority, and one that does not fit is omitted.

    Args:
        image: (H, W, 3) uint8 RGB.
        boxes: (N, 4) x0, y0, x1, y1, in pixels of `image`.
        captions: the caption of each box. An empty one is not drawn.
        classes: the class index of each box, which selects its color from `PALETTE`.
    """
    canvas = Image.fromarray(image)
    draw = ImageDraw.Draw(canvas)
    font_size = max(12, max(canvas.size) // 70)
    colors = [PALETTE[index % len(PALETTE)] for index in classes]
    for box, color in reversed(list(zip(boxes.tolist(), colors, strict=True))):
        draw.rectangle(box, outline=color, width=max(2, max(canvas.size) // 500))
    occupied = np.zeros(image.shape[:2], bool)
    for box, caption, color in zip(boxes.tolist(), captions, colors, strict=True):
        runs = _split_into_runs(caption, font_size)
        if not runs:
            continue
        width = int(sum(font.getlength(run) for run, font in runs)) + 5
        height = sum(_load_font(None, font_size).getmetrics()) + 1
        if position := _find_caption_position(occupied, box, width, height):
            x, y = position
            occupied[y : y + height, x : x + width] = True
            draw.rectangle((x, y, x + width - 1, y + height - 1), fill=color)
            text_color = "white" if color == "#0072B2" else "black"
            _draw_text(draw, (x + 2, y), caption, text_color, font_size)
    return np.asarray(canvas)


def _find_caption_position(
    occupied: np.ndarray, box: list[float], width: int, height: int
) -> list[int] | None:
    """Return the top-left [x, y] of an unoccupied rectangle at a corner of `box`, or None."""
    x0, y0, x1, y1 = box
    max_position = (max(0, occupied.shape[1] - width), max(0, occupied.shape[0] - height))
    for top in (y0 - height, y1, y0, y1 - height):
        for left in (x0, x1 - width):
            x, y = np.clip((round(left), round(top)), 0, max_position).tolist()
            if not occupied[y : y + height, x : x + width].any():
                return [x, y]
    return None


def draw_detections(detections: Detections, max_shape: tuple[int, int] | None = None) -> np.ndarray:
    """Draw `detections` on the network's input image. Tracked boxes are colored by id.

    Args:
        detections: detections whose `picture` is set.
        max_shape: the (height, width) to fit the image to. If None, the image keeps its size,
            except that a small one is enlarged by an integer factor to make room for captions.
    """
    assert detections.picture is not None
    image = detections.picture.pixels
    window = detections.picture.window
    if max_shape:
        image = resize_to_fit(image, window, window, max_shape)
    elif (factor := math.ceil(_MIN_LONG_EDGE / max(image.shape))) > 1:
        image = cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_LANCZOS4)
    boxes = map_points(detections.boxes, window, (0, 0, image.shape[1], image.shape[0]))
    captions = [
        f"{name} {score:.2f}"
        for name, score in zip(detections.names, detections.scores, strict=True)
    ]
    color_indices = detections.classes.tolist()
    if detections.track_ids is not None:
        for index, track_id in enumerate(detections.track_ids.tolist()):
            if track_id != NO_TRACK_ID:
                captions[index] = f"#{track_id} {captions[index]}"
                color_indices[index] = track_id
    return draw_boxes(image, boxes, captions, color_indices)


def make_image_grid(
    rows: Sequence[Sequence[tuple[str, np.ndarray]]], cell_shape: tuple[int, int]
) -> np.ndarray:
    """Arrange captioned images in a grid on a white background.

    Args:
        rows: the (caption, image) pairs of each row.
        cell_shape: the (height, width) of a cell, without its caption. Larger images are cropped.
    """
    gap = 6
    caption_height = 22
    cell_height, cell_width = cell_shape
    stride_x = cell_width + gap
    stride_y = cell_height + caption_height + gap
    grid_size = (max(map(len, rows)) * stride_x + gap, len(rows) * stride_y + gap)
    grid = Image.new("RGB", grid_size, "white")
    for row_index, row in enumerate(rows):
        for column_index, (caption, image) in enumerate(row):
            tile = Image.new("RGB", (cell_width, cell_height + caption_height), "white")
            _draw_text(ImageDraw.Draw(tile), (0, 2), caption, "black", 14)
            tile.paste(Image.fromarray(image), (0, caption_height))
            grid.paste(tile, (gap + column_index * stride_x, gap + row_index * stride_y))
    return np.asarray(grid)


def resize_to_fit(
    image: np.ndarray, image_box: Box, crop_box: Box, max_shape: tuple[int, int]
) -> np.ndarray:
    """Crop `image` to `crop_box`, and resize it to fit `max_shape` at the same aspect ratio.

    Args:
        image: (H, W, 3) uint8 RGB.
        image_box: the x0, y0, x1, y1 region that `image` covers.
        crop_box: the region to return, in the same coordinates as `image_box`.
        max_shape: the maximum (height, width) of the result.
    """
    width = crop_box[2] - crop_box[0]
    height = crop_box[3] - crop_box[1]
    scale = min(max_shape[0] / height, max_shape[1] / width)
    shape = (max(1, round(height * scale)), max(1, round(width * scale)))
    return crop_and_resize(image, image_box, crop_box, shape)


def colorize_mosaic(frame: RawFrame) -> np.ndarray:
    """Return the mosaic as an image with each pixel in its filter's color, gamma-brightened."""
    values = np.sqrt(frame.linear().clip(0, 1))
    image = np.zeros((*values.shape, 3), np.float32)
    for (row, column), channel in zip(SITES, SITE_CHANNEL, strict=True):
        image[row::2, column::2, channel] = values[row::2, column::2]
    return cv2.convertScaleAbs(image, alpha=255 / max(values.max(), 1e-6))


def save_image(
    output_directory: OutputDirectory, name: str, image: np.ndarray, owner_tag: str | None = None
) -> None:
    """Encode and write `image`.

    Args:
        output_directory: the directory to write to.
        name: the file name. The format is PNG if it ends with ".png", and JPEG otherwise.
        image: (H, W, 3) uint8 RGB.
        owner_tag: the file's owner tag in the manifest; by default, that of `output_directory`.
    """
    data = encode_png(image) if name.endswith(".png") else encode_jpeg(image)
    output_directory.write_bytes(name, data, owner_tag)


def encode_jpeg(image: np.ndarray) -> memoryview:
    """Return the JPEG file of the (H, W, 3) uint8 RGB `image`."""
    return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].data
