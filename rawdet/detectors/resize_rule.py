"""The resize rule of a hub model's image processor, usable without transformers."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from rawdet.raw.resampling import InputSize


class ResizeMode(StrEnum):
    """The type of a `ResizeRule`. The values are stored in ONNX metadata.

    Attributes:
        SHORT_EDGE: `sides` is (short edge, maximum long edge). Keeps the aspect ratio.
        MAX_SHAPE: `sides` is (maximum height, maximum width). Keeps the aspect ratio.
        FIXED_SHAPE: `sides` is (height, width).
        INPUT_SIZE: `sides` contains the fields of an `InputSize` that the user set.
        SQUARE: as `INPUT_SIZE`, with the short edge as both height and width.
        NO_RESIZE: `sides` is empty. The image keeps its shape.
    """

    SHORT_EDGE = "edges"
    MAX_SHAPE = "within"
    FIXED_SHAPE = "exact"
    INPUT_SIZE = "chosen"
    SQUARE = "square"
    NO_RESIZE = "own"


@dataclass(frozen=True)
class ResizeRule:
    """A rule that maps an image's shape to the shape of the network's input.

    The field names are stored in ONNX metadata.

    Attributes:
        rule: a `ResizeMode` value, which determines the meaning of `sides`.
        sides: the rule's parameters, with lengths in pixels.
        multiple: `SHORT_EDGE` rounds the height and width down to a multiple of this.
        step: `INPUT_SIZE` and `SQUARE` round them to the nearest multiple of this.
    """

    rule: str
    sides: tuple[Any, ...]
    multiple: int = 1
    step: int = 1

    def get_output_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the resized (height, width) of an image of `height` by `width` pixels."""
        if self.rule == ResizeMode.FIXED_SHAPE:
            height, width = self.sides
        elif self.rule == ResizeMode.MAX_SHAPE:
            scale = min(self.sides[0] / height, self.sides[1] / width)
            height = int(height * scale)
            width = int(width * scale)
        elif self.rule == ResizeMode.SHORT_EDGE:
            height, width = self._resize_short_edge(height, width)
            height -= height % self.multiple
            width -= width % self.multiple
        elif self.rule != ResizeMode.NO_RESIZE:
            height, width = InputSize(*self.sides).get_output_shape(height, width)
            if self.rule == ResizeMode.SQUARE:
                height = min(height, width)
                width = height
            height = self.step * max(1, round(height / self.step))
            width = self.step * max(1, round(width / self.step))
        return height, width

    def _resize_short_edge(self, height: int, width: int) -> tuple[int, int]:
        """Apply `ResizeMode.SHORT_EDGE`, with the same rounding as transformers."""
        target_short_edge, max_long_edge = self.sides
        short_edge, long_edge = sorted((height, width))
        if long_edge / short_edge * target_short_edge > max_long_edge:
            target_short_edge = max_long_edge * short_edge / long_edge
        is_portrait = width < height
        # Only YOLOS has a multiple, and it rescales a portrait image even at the target width.
        if round(target_short_edge) != short_edge or (is_portrait and self.multiple > 1):
            long_edge = int(target_short_edge * long_edge / short_edge)
            short_edge = round(target_short_edge)
        return (long_edge, short_edge) if is_portrait else (short_edge, long_edge)
