"""The counts and the frame rate that `rawdet detect` prints at the end."""

from __future__ import annotations

import time
from collections import Counter
from pathlib import Path

from rawdet.commands.detection.pipeline import FrameResult
from rawdet.detectors.base import Detector
from rawdet.detectors.tiling.detector import TiledDetector
from rawdet.detectors.tiling.network_input import compute_shrink_factor

_MAX_UNREPORTED_SHRINK_FACTOR = 3


class Summary:
    """A `ResultWriter` that counts frames, detections and tracks in constant memory.

    Args:
        min_score: The score from which a detection is counted.
        detector: The model, whose input size determines how far the frames are shrunk.

    Attributes:
        result_count: The number of frames with a result, including resumed ones.
        failed_count: The number of failed frames that have already been reported.
        dropped_count: The number of stale frames that were dropped, or None if none can be.
    """

    def __init__(self, min_score: float, detector: Detector) -> None:
        self.result_count = 0
        self.failed_count = 0
        self.dropped_count: int | None = None
        self._min_score = min_score
        self._detector = detector
        self._largest_shape = (0, 0)
        self._detection_counts: Counter[str] = Counter()
        self._track_counts: Counter[str] = Counter()
        self._sequence: Path | None = None
        self._max_track_id = 0
        self._processed_count = 0
        self.restart_timer()

    def restart_timer(self) -> None:
        """Start the interval over which the frame rate is measured."""
        self._start_time = time.perf_counter()
        self._elapsed_seconds = 0.0

    def write_result(self, result: FrameResult) -> None:
        """Count `result`."""
        self.result_count += 1
        shape = (result.entry["height"], result.entry["width"])
        self._largest_shape = max(self._largest_shape, shape, key=max)
        if result.detections is not None:
            self._processed_count += 1
            self._elapsed_seconds = time.perf_counter() - self._start_time
        elif not self._processed_count:
            self.restart_timer()
        if result.sequence != self._sequence:
            self._sequence = result.sequence
            self._max_track_id = 0
        for detection in result.entry["detections"]:
            if detection["score"] >= self._min_score:
                self._detection_counts[detection["class"]] += 1
            if (detection.get("track_id") or 0) > self._max_track_id:  # new ids are increasing
                self._max_track_id = detection["track_id"]
                self._track_counts[detection["class"]] += 1

    def format_lines(self) -> list[str]:
        """Return the counts by class, and the frame rate if any frame was processed."""
        counts = _format_counts(self._detection_counts)
        lines = [f"detections with score >= {self._min_score:g}: {counts}"]
        if self._track_counts:
            lines.append(f"tracks: {_format_counts(self._track_counts)}")
        if self.dropped_count is not None:
            lines.append(f"stale frames dropped: {self.dropped_count}")
        if self._processed_count:
            frame_rate = self._processed_count / self._elapsed_seconds
            lines.append(f"frames per second: {frame_rate:.{1 if frame_rate >= 1 else 2}f}")
        if self.result_count and not isinstance(self._detector, TiledDetector):
            factor = compute_shrink_factor(self._detector, self._largest_shape)
            if round(factor, 1) > _MAX_UNREPORTED_SHRINK_FACTOR:
                lines.append(
                    f"frames were shrunk up to {factor:.1f} times; add --tile to find small objects"
                )
        return lines


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.most_common()) or "none"
