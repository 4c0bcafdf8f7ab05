"""Assigning track ids to the detections of a sequence, with trackforge's ByteTrack."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rawdet.detectors.detections import NO_TRACK_ID, Detections

_MAX_LOST_FRAMES = 30
_MIN_ASSOCIATION_SCORE = 0.1
# Boxes are matched after each edge is moved out by this fraction of the box's size, so that an
# object that moves by its own width between two frames still overlaps its track.
_BOX_MARGIN = 0.5


class Tracker:
    """Tracks the objects of one sequence. Ids start at 1, and each belongs to one class.

    Args:
        min_score: the score from which a detection starts a track. One with a lower score can
            only continue a track.
    """

    def __init__(self, min_score: float = 0.5) -> None:
        from trackforge import BYTETRACK

        self._min_score = min_score
        self._class_trackers: dict[Hashable, Any] = defaultdict(
            lambda: BYTETRACK(
                track_thresh=min_score, det_thresh=min_score, track_buffer=_MAX_LOST_FRAMES
            )
        )
        # Maps (class, id within the class) to (track id, index of the last frame with the track).
        self._tracks: dict[tuple[Hashable, int], tuple[int, int]] = {}
        self._unused_ids = itertools.count(1)
        self._frame_index = 0

    def update(self, detections: Detections) -> Detections:
        """Return `detections`, those of the sequence's next frame, with `track_ids` set."""
        track_ids = self.assign_ids(
            detections.boxes.tolist(), detections.scores.tolist(), detections.names
        )
        return replace(detections, track_ids=track_ids)

    def assign_ids(
        self, boxes: Sequence[Sequence[float]], scores: Sequence[float], classes: Sequence[Hashable]
    ) -> np.ndarray:
        """Advance by one frame, and return each box's track id, or -1 if it is in no track.

        Args:
            boxes: x0, y0, x1, y1 in pixels.
            scores: the confidence of each box.
            classes: the class name or index of each box.
        """
        self._frame_index += 1
        # A class without detections is updated too, so that its tracks age.
        indices_by_class: dict[Hashable, list[int]] = {name: [] for name in self._class_trackers}
        for index, (name, score) in enumerate(zip(classes, scores, strict=True)):
            x0, y0, x1, y1 = boxes[index]
            if score >= min(_MIN_ASSOCIATION_SCORE, self._min_score) and x0 < x1 and y0 < y1:
                indices_by_class.setdefault(name, []).append(index)
        key_by_index = {}
        for name, indices in indices_by_class.items():
            inputs = [(_expand_box(boxes[index]), scores[index], 0) for index in indices]
            for local_id, *_, input_index in self._class_trackers[name].update(inputs):
                key_by_index[indices[input_index]] = (name, local_id)
        track_ids = np.full(len(scores), NO_TRACK_ID)
        for index, key in sorted(key_by_index.items()):
            track_id = self._tracks[key][0] if key in self._tracks else next(self._unused_ids)
            self._tracks[key] = (track_id, self._frame_index)
            track_ids[index] = track_id
        oldest_frame_index = self._frame_index - 2 * _MAX_LOST_FRAMES
        self._tracks = {
            key: track for key, track in self._tracks.items() if track[1] >= oldest_frame_index
        }
        return track_ids


def _expand_box(box: Sequence[float]) -> list[float]:
    """Convert x0, y0, x1, y1 to x, y, width, height with `_BOX_MARGIN` added."""
    x0, y0, x1, y1 = box
    width = x1 - x0
    height = y1 - y0
    scale = 1 + 2 * _BOX_MARGIN
    return [x0 - _BOX_MARGIN * width, y0 - _BOX_MARGIN * height, scale * width, scale * height]
