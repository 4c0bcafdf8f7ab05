"""Synthetic camera and subject motion, which turns a labeled photo into a sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

_ZOOM = 1.12  # leaves a margin, so that the camera never sees beyond the photo
_MAX_PAN = 0.035  # as a fraction of the photo's size
_MAX_ROLL = 0.015  # in radians, for a square photo
_MAX_SUBJECT_SHIFT = (0.2, 0.05)  # x and y, as fractions of the short edge of the subject's box
_FALLOFF_WIDTH = 0.6  # in the same unit; the surroundings follow the subject over this distance
_MAX_SUBJECT_SIZE = 0.3  # as a fraction of the photo's short edge; a larger one moves no farther
_EDGE_MARGIN = 0.15  # as a fraction of the photo's size
_PERIOD_RANGE = (30, 60)  # in frames
_FIELD_SIZE = 128  # the resolution of the displacement field
_OUTLINE_POINT_COUNT = 9
_INVERSION_STEP_COUNT = 20
_MIN_VISIBLE_FRACTION = 0.25


class SyntheticMotion:
    """Periodic panning and rolling of the camera, and a periodic shift of each subject.

    A subject moves by a smooth deformation of the photo, so nothing is occluded or revealed.

    Args:
        height: the height of the photo and of each frame, in pixels.
        width: their width.
        boxes: (N, 4) x0, y0, x1, y1 of the subjects in the photo.
        rng: the source of the periods and phases.
    """

    def __init__(
        self, height: int, width: int, boxes: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._size = np.array([width, height])
        self._boxes = boxes
        # Row 0 is the pan, row 1 the roll, and the other rows are the subjects.
        self._frequencies = 2 * np.pi / rng.uniform(*_PERIOD_RANGE, (2 + len(boxes), 2))
        self._phases = rng.uniform(0, 2 * np.pi, self._frequencies.shape)

    def render_frame(self, photo: np.ndarray, index: int) -> np.ndarray:
        """Return frame `index` of the (H, W, 3) `photo`, with the same shape and dtype."""
        width, height = self._size.tolist()
        # The grid has a ring of points outside the frame, so resizing it never extrapolates.
        step = -(-max(width, height) // _FIELD_SIZE)
        x, y = ((np.arange(-1, length // step + 2) + 0.5) * step for length in (width, height))
        grid = np.stack(np.meshgrid(x, y), -1)
        positions = (self._map_to_photo(grid, index) - 0.5).astype(np.float32)
        positions = cv2.resize(positions, None, fx=step, fy=step)[step:, step:][:height, :width]
        return cv2.remap(photo, positions, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload, no-any-return]

    def move_annotations(
        self, annotations: Sequence[dict[str, Any]], index: int
    ) -> list[dict[str, Any]]:
        """Return the photo's `annotations` for frame `index`, without masks.

        A box that leaves the frame is dropped, and one that is mostly outside becomes a crowd.
        """
        steps = np.linspace(0, 1, _OUTLINE_POINT_COUNT)
        fractions = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
        boxes = np.reshape([annotation["bbox"] for annotation in annotations], (-1, 2, 2))
        targets = boxes[:, :1] + fractions * (boxes[:, 1:] - boxes[:, :1])
        points = targets.copy()
        for _ in range(_INVERSION_STEP_COUNT):  # the map is close to the identity
            points += targets - self._map_to_photo(points, index)
        moved_annotations = []
        for annotation, box_points in zip(annotations, points, strict=True):
            corners = np.stack([box_points.min(0), box_points.max(0)])
            visible_corners = corners.clip(0, self._size).round(2)
            visible_fraction = (
                np.ptp(visible_corners, axis=0).prod() / np.ptp(corners, axis=0).prod()
            )
            if visible_fraction > 0:
                is_crowd = annotation.get("iscrowd") or visible_fraction < _MIN_VISIBLE_FRACTION
                moved_annotations.append(
                    {
                        "bbox": visible_corners.ravel().tolist(),
                        "category_id": annotation["category_id"],
                        "iscrowd": int(is_crowd),
                    }
                )
        return moved_annotations

    def _map_to_photo(self, points: np.ndarray, index: int) -> np.ndarray:
        """Map (..., 2) x, y `points` of frame `index` to the photo."""
        pan, (roll, _), *shifts = np.sin(self._frequencies * index + self._phases)
        angle = roll * _MAX_ROLL * self._size.min() / self._size.max()
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        points = (points - self._size / 2) @ rotation / _ZOOM + self._size * (0.5 + _MAX_PAN * pan)
        displacement = np.zeros_like(points)
        total_weight = np.zeros_like(points[..., :1])
        for box, shift in zip(self._boxes, shifts, strict=True):
            short_edge = min(*(box[2:] - box[:2]), _MAX_SUBJECT_SIZE * self._size.min())
            distance = np.maximum(box[:2] - points, points - box[2:]).clip(min=0)
            weight = (1 - distance / (_FALLOFF_WIDTH * short_edge)).clip(min=0)
            weight = weight[..., :1] * weight[..., 1:]
            displacement += weight * shift * _MAX_SUBJECT_SHIFT * short_edge
            total_weight += weight
        # The displacement fades toward the photo's edges, beyond which there is nothing to show.
        edge_distance = np.minimum(points, self._size - points) / self._size
        edge_weight = (edge_distance / _EDGE_MARGIN).clip(0, 1)
        return points + edge_weight * displacement / np.maximum(total_weight, 1)  # type: ignore[no-any-return]
