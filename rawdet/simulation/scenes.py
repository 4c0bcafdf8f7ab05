"""Synthetic street scenes with exact labels, so that the demo needs no dataset."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from rawdet.raw.frame import Box, RawFrame
from rawdet.raw.io.reader import read_raw
from rawdet.simulation.camera import SimulatedCamera

SCENE_CLASSES = ("person", "bicycle", "car")
SCENE_HEIGHT = 192
SCENE_WIDTH = 288

_OVERSAMPLING = 2
_SKIN_COLORS = ((250, 215, 185), (215, 165, 125), (160, 110, 75), (100, 70, 50))
_TIRE_COLOR = (25, 25, 28)
_GLASS_COLOR = (150, 185, 205)

Color = tuple[float, ...]
Point = tuple[float, float]


@dataclass
class _ObjectPainter:
    """Draws one object into an image and a mask, in units of the object's height, with y up.

    Attributes:
        image: the (H, W, 3) uint8 image to draw into.
        mask: an (H, W) uint8 mask, set to 1 wherever the object is drawn.
        origin: the (x, y) pixel at the bottom center of the object.
        scale: the object's height, in pixels.
        direction: 1 if the object faces right, -1 if it faces left.
    """

    image: np.ndarray
    mask: np.ndarray
    origin: Point
    scale: float
    direction: int

    def _map_to_pixel(self, x: float, y: float) -> tuple[int, int]:
        column = round(self.origin[0] + self.direction * x * self.scale)
        row = round(self.origin[1] - y * self.scale)
        return column, row

    def _scale_length(self, length: float) -> int:
        return max(1, round(length * self.scale))

    def draw_line(self, points: list[Point], width: float, color: Color) -> None:
        path = [np.array([self._map_to_pixel(*point) for point in points])]
        for target, value in ((self.image, color), (self.mask, (1,))):
            cv2.polylines(target, path, False, value, self._scale_length(width))

    def draw_polygon(self, points: list[Point], color: Color) -> None:
        for target, value in ((self.image, color), (self.mask, (1,))):
            cv2.fillPoly(
                target, [np.array([self._map_to_pixel(*point) for point in points])], value
            )

    def draw_circle(
        self, center: Point, radius: float, color: Color, ring_width: float = 0
    ) -> None:
        thickness = self._scale_length(ring_width) if ring_width else cv2.FILLED
        for target, value in ((self.image, color), (self.mask, (1,))):
            cv2.circle(
                target, self._map_to_pixel(*center), self._scale_length(radius), value, thickness
            )


def _sample_color(rng: np.random.Generator, low: int = 20, high: int = 235) -> Color:
    return tuple(rng.integers(low, high, 3).tolist())


def _draw_person(painter: _ObjectPainter, rng: np.random.Generator) -> None:
    skin_color = _SKIN_COLORS[rng.integers(len(_SKIN_COLORS))]
    shirt_color = _sample_color(rng)
    pants_color = _sample_color(rng, 10, 120)
    stride = rng.uniform(0.05, 0.2)
    swing = rng.uniform(0.12, 0.22)
    for sign in (-1, 1):
        painter.draw_line(
            [(0, 0.5), (sign * stride * 0.7, 0.26), (sign * stride, 0.04)], 0.09, pants_color
        )
        painter.draw_line(
            [(0, 0.78), (sign * swing * 0.8, 0.63), (sign * swing, 0.5)], 0.06, shirt_color
        )
        painter.draw_circle((sign * swing, 0.47), 0.035, skin_color)
    painter.draw_line([(0, 0.53), (0, 0.73)], rng.uniform(0.17, 0.24), shirt_color)
    painter.draw_circle((-0.01, 0.92), 0.08, _sample_color(rng, 10, 90))
    painter.draw_circle((0.01, 0.9), 0.07, skin_color)


def _draw_bicycle(painter: _ObjectPainter, rng: np.random.Generator) -> None:
    color = _sample_color(rng)
    half_wheelbase = rng.uniform(0.48, 0.58)
    rear = (-half_wheelbase, 0.34)
    front = (half_wheelbase, 0.34)
    crank = (-0.08, 0.3)
    seat = (-0.22, 0.8)
    head = (0.36, 0.8)
    for hub in (rear, front):
        painter.draw_circle(hub, 0.31, _TIRE_COLOR, ring_width=0.06)
    painter.draw_line([crank, rear, seat, crank, head, seat], 0.06, color)
    painter.draw_line([front, head, (0.33, 0.97), (0.47, 0.97)], 0.05, color)
    painter.draw_line([(-0.34, 0.88), (-0.12, 0.88)], 0.07, _TIRE_COLOR)


def _draw_car(painter: _ObjectPainter, rng: np.random.Generator) -> None:
    color = _sample_color(rng)
    half_length = rng.uniform(1.1, 1.45)
    cabin_rear = -half_length * rng.uniform(0.55, 0.95)
    cabin_front = half_length * rng.uniform(0.4, 0.6)
    painter.draw_polygon(
        [
            (-half_length, 0.17),
            (-half_length, 0.6),
            (half_length - 0.15, 0.58),
            (half_length, 0.45),
            (half_length, 0.17),
        ],
        color,
    )
    painter.draw_polygon(
        [(cabin_rear, 0.58), (cabin_rear + 0.25, 1), (cabin_front - 0.35, 1), (cabin_front, 0.58)],
        color,
    )
    windows = [
        (cabin_rear + 0.15, 0.62),
        (cabin_rear + 0.32, 0.92),
        (cabin_front - 0.4, 0.92),
        (cabin_front - 0.15, 0.62),
    ]
    painter.draw_polygon(windows, _GLASS_COLOR)
    painter.draw_line(
        [((cabin_rear + cabin_front) / 2, 0.6), ((cabin_rear + cabin_front) / 2, 0.94)], 0.07, color
    )
    painter.draw_circle((half_length - 0.1, 0.43), 0.06, (255, 240, 170))
    for x in (-0.62 * half_length, 0.62 * half_length):
        painter.draw_circle((x, 0.21), 0.21, _TIRE_COLOR)
        painter.draw_circle((x, 0.21), 0.1, (170, 170, 175))


def _draw_tree(painter: _ObjectPainter, rng: np.random.Generator) -> None:
    painter.draw_line([(0, 0), (0, 0.6)], 0.07, (90, 65, 40))
    for x, y in rng.uniform((-0.17, 0.55), (0.17, 0.85), (5, 2)):
        painter.draw_circle((x, y), 0.17, (rng.uniform(30, 90), rng.uniform(90, 160), 45))


def _draw_lamp(painter: _ObjectPainter, rng: np.random.Generator) -> None:
    painter.draw_line([(0, 0), (0, 1), (0.12, 1)], 0.025, _sample_color(rng, 50, 80))
    painter.draw_circle((0.12, 0.96), 0.04, (255, 245, 200))


_DrawFunction = Callable[[_ObjectPainter, np.random.Generator], None]
# In the order of SCENE_CLASSES. Heights are relative to a person's.
_DRAW_FUNCTIONS_AND_HEIGHTS: tuple[tuple[_DrawFunction, float], ...] = (
    (_draw_person, 1.0),
    (_draw_bicycle, 0.62),
    (_draw_car, 0.7),
)


def _draw_street(rng: np.random.Generator, height: int, width: int, curb_y: int) -> np.ndarray:
    """Return an (H, W, 3) uint8 background of sky, buildings, sidewalk and road."""
    sky = np.linspace(rng.uniform((70, 110, 160), (170, 190, 250)), (235, 225, 215), height)
    image = np.repeat(sky[:, None], width, axis=1).astype(np.uint8)
    left = -int(rng.integers(width // 8))
    while left < width:
        right = left + int(rng.integers(width // 9, width // 4))
        top = int(rng.integers(int(curb_y * 0.7)))
        wall_color = rng.uniform(90, 200) + rng.uniform(-30, 30, 3)
        cv2.rectangle(image, (left, top), (right, curb_y), wall_color.tolist(), cv2.FILLED)
        window_pitch = int(rng.integers(18, 30))
        window_color = _sample_color(rng, 40, 90)
        for x in range(left + 8, right - 14, window_pitch):
            for y in range(top + 8, curb_y - 20, window_pitch + 6):
                cv2.rectangle(
                    image, (x, y), (x + window_pitch // 2, y + 14), window_color, cv2.FILLED
                )
        left = right + int(rng.integers(width // 20))
    road_y = curb_y + (height - curb_y) // 4
    image[curb_y:road_y] = rng.integers(140, 190)
    image[road_y:] = rng.integers(70, 125)
    for x in range(-int(rng.integers(80)), width, 90):
        y = (road_y + height) // 2
        cv2.line(image, (x, y), (x + 45, y), (225, 225, 215), 4)
    return image


def draw_scene(rng: np.random.Generator) -> tuple[np.ndarray, list[tuple[int, Box]]]:
    """Draw a random street scene.

    Returns:
        A (SCENE_HEIGHT, SCENE_WIDTH, 3) uint8 sRGB image, and for each object its index in
        `SCENE_CLASSES` and its box in image pixels.
    """
    height = SCENE_HEIGHT * _OVERSAMPLING
    width = SCENE_WIDTH * _OVERSAMPLING
    curb_y = int(height * rng.uniform(0.4, 0.55))
    image = _draw_street(rng, height, width, curb_y)
    for _ in range(rng.integers(1, 5)):
        origin = (rng.uniform(0, width), curb_y + 8)
        scale = height * rng.uniform(0.25, 0.4)
        painter = _ObjectPainter(image, np.zeros((height, width), np.uint8), origin, scale, 1)
        (_draw_tree, _draw_lamp)[rng.integers(2)](painter, rng)

    objects = []
    occupancy = np.zeros((height, width), np.uint8)
    for proximity in np.sort(rng.uniform(0.15, 0.97, rng.integers(4, 8))):
        class_index = int(rng.integers(len(SCENE_CLASSES)))
        draw_object, relative_height = _DRAW_FUNCTIONS_AND_HEIGHTS[class_index]
        origin = (rng.uniform(0.06, 0.94) * width, curb_y + proximity * (height - curb_y))
        scale = relative_height * height * (0.2 + 0.2 * proximity) * rng.uniform(0.9, 1.1)
        painter = _ObjectPainter(
            image.copy(), np.zeros_like(occupancy), origin, scale, int(rng.choice((-1, 1)))
        )
        draw_object(painter, rng)
        x, y, box_width, box_height = cv2.boundingRect(painter.mask)
        box_occupancy = occupancy[y : y + box_height, x : x + box_width]
        if box_occupancy.mean() < 0.1:  # skip an object that would occlude earlier ones
            image = painter.image
            box_occupancy[:] = 1
            x0, y0, x1, y1 = (
                value / _OVERSAMPLING for value in (x, y, x + box_width, y + box_height)
            )
            objects.append((class_index, (x0, y0, x1, y1)))
    return cv2.resize(image, (SCENE_WIDTH, SCENE_HEIGHT), interpolation=cv2.INTER_AREA), objects


def generate_scene_frame(seed: int) -> RawFrame:
    """Return one synthetic scene as a simulated RAW frame, for checks that need objects."""
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as directory:
        SimulatedCamera().write_raw_file(draw_scene(rng)[0], Path(directory, "scene.dng"), 0, rng)
        return read_raw(Path(directory, "scene.dng"))
