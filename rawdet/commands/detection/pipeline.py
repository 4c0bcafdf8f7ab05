"""What every source does with a frame's detections: filter, track, draw and write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from rawdet.detectors.detections import NO_TRACK_ID, Detections
from rawdet.detectors.tracking import Tracker
from rawdet.report.drawing import DEFAULT_SCORE_THRESHOLD, draw_detections
from rawdet.utils.frame_errors import wrap_frame_errors


@dataclass(frozen=True)
class DetectOptions:
    """The options of `rawdet detect` that apply to every source.

    Attributes:
        min_score: The score threshold. By default the JSON has every detection, and the images
            those from `DEFAULT_SCORE_THRESHOLD` up.
        class_indices: The classes to keep, or empty for all.
        track: Whether to assign track ids.
        write_images: Whether to draw each frame's annotated image.
        write_csv: Whether to write detections.csv.
        object_file_types: Which of "crops" and "xmp" to write.
    """

    min_score: float | None = None
    class_indices: Sequence[int] = ()
    track: bool = False
    write_images: bool = True
    write_csv: bool = False
    object_file_types: Sequence[str] = ()

    @property
    def min_drawn_score(self) -> float:
        """The score from which a detection is drawn and counted, and starts a track."""
        return DEFAULT_SCORE_THRESHOLD if self.min_score is None else self.min_score


class FrameResult(NamedTuple):
    """One frame's result.

    Attributes:
        path: The frame's path, such as `clip.raw#12` or `stdin#12`.
        sequence: The file, directory or pipe that is the frame's sequence, if it is in one.
        entry: The frame's entry of detections.json, without `file` and `picture`.
        detections: The detections of `entry`. None if an earlier command computed the result.
        image: The annotated (H, W, 3) uint8 RGB image, if one was drawn.
    """

    path: Path
    sequence: Path | None
    entry: dict[str, Any]
    detections: Detections | None = None
    image: np.ndarray | None = None


class ResultWriter(Protocol):
    """Receives the result of each input frame in order, from files, bags and pipes alike."""

    def write_result(self, result: FrameResult) -> None:
        """Write `result`. An exception ends the command."""


class ResultPipeline:
    """Converts detections to `FrameResult` objects. Pass it the frames in order.

    Args:
        options: The command's options.
        writers: They receive each result that `write_result` does.
    """

    def __init__(self, options: DetectOptions, writers: Sequence[ResultWriter] = ()) -> None:
        self.options = options
        self._writers = writers
        self._sequence: Path | None = None
        # Created now, so that a missing dependency is reported before any frame is read.
        self._tracker = Tracker(options.min_drawn_score) if options.track else None

    def build_result(
        self, path: Path, sequence: Path | None, detections: Detections, timestamp: float | None
    ) -> FrameResult:
        """Filter, track and draw the model's `detections` for the frame `path`.

        Raises:
            RawError: This frame cannot be drawn.
        """
        options = self.options
        detections = filter_detections(detections, options.min_score or 0, options.class_indices)
        entry = _build_entry(detections, timestamp)
        if options.track:
            track_ids = self._assign_track_ids(sequence, entry)
            detections = replace(detections, track_ids=track_ids)
            for detection, track_id in zip(entry["detections"], track_ids.tolist(), strict=True):
                detection["track_id"] = None if track_id == NO_TRACK_ID else track_id
        image = None
        if options.write_images:
            with wrap_frame_errors(path):
                image = draw_detections(filter_detections(detections, options.min_drawn_score, ()))
        return FrameResult(path, sequence, entry, detections, image)

    def restore_result(
        self, path: Path, sequence: Path | None, entry: dict[str, Any]
    ) -> FrameResult:
        """Return the result of a frame with a stored `entry`, and advance the tracker past it."""
        if self.options.track:
            self._assign_track_ids(sequence, entry)
        return FrameResult(path, sequence, entry)

    def write_result(self, result: FrameResult) -> None:
        """Pass `result` to each writer."""
        for writer in self._writers:
            writer.write_result(result)

    def _assign_track_ids(self, sequence: Path | None, entry: dict[str, Any]) -> np.ndarray:
        """Track the rounded values of `entry`, so that replaying stored entries is exact."""
        if self._tracker is None or sequence != self._sequence:
            self._sequence = sequence
            self._tracker = Tracker(self.options.min_drawn_score)
        boxes, scores, classes = (
            [detection[key] for detection in entry["detections"]]
            for key in ("box", "score", "class")
        )
        return self._tracker.assign_ids(boxes, scores, classes)


def _build_entry(detections: Detections, timestamp: float | None) -> dict[str, Any]:
    boxes = detections.boxes.round(2).tolist()
    height, width = detections.sensor_size
    return {
        **({} if timestamp is None else {"timestamp": timestamp}),
        "width": width,
        "height": height,
        "detections": [
            {"class": name, "score": round(score, 4), "box": box}
            for name, score, box in zip(
                detections.names, detections.scores.tolist(), boxes, strict=True
            )
        ],
    }


def filter_detections(
    detections: Detections, min_score: float, class_indices: Sequence[int]
) -> Detections:
    """Return the detections that pass a score threshold and a class filter.

    Args:
        detections: The detections of one frame.
        min_score: The inclusive score threshold.
        class_indices: The classes to keep, or empty for all.
    """
    keep_mask = detections.scores >= min_score
    if class_indices:
        keep_mask &= np.isin(detections.classes, class_indices)
    return detections[keep_mask]
