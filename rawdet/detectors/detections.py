"""The result types that every detector returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rawdet.raw.frame import Box

MIN_SCORE = 0.05
"""The score threshold for detections, which is Detectron2's default."""

NO_TRACK_ID = -1


@dataclass(frozen=True, eq=False)
class NetworkInputImage:
    """The front-end's output for one frame, which is the image that the network receives.

    Attributes:
        pixels: the image as (H, W, 3) uint8 RGB.
        window: the region that it covers, as x0, y0, x1, y1 in the upright, full-size frame.
    """

    pixels: np.ndarray
    window: Box


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects that were detected in one frame, in descending order of score.

    `len(detections)` is their number. Indexing with an integer, a slice, a boolean mask or an
    array of indices returns a new `Detections`, as in `detections[detections.scores > 0.5]`.

    Attributes:
        boxes: (N, 4) floats x0, y0, x1, y1, in pixels of the upright, full-size frame.
        scores: (N,) confidences from 0 to 1.
        classes: (N,) integer indices into `class_names`.
        class_names: the names of all of the model's classes. `names` has one name for each box.
        sensor_size: the (height, width) of the upright, full-size frame, in pixels.
        picture: the network's input image if `pictures=True` was passed, and otherwise None. Its
            `pixels` are (H, W, 3) uint8 RGB, and its `window` is the box that they cover.
        track_ids: (N,) integers from a `Tracker`, with -1 for a box that is in no track. None
            without tracking.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    class_names: Sequence[str] = field(repr=False)
    sensor_size: tuple[int, int]
    picture: NetworkInputImage | None = field(default=None, repr=False)
    track_ids: np.ndarray | None = None

    @property
    def names(self) -> list[str]:
        """The class name of each box."""
        return [self.class_names[index] for index in self.classes]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> Detections:
        indices = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self,
            boxes=self.boxes[indices],
            scores=self.scores[indices],
            classes=self.classes[indices],
            track_ids=None if self.track_ids is None else self.track_ids[indices],
        )
