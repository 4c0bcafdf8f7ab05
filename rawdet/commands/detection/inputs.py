"""Loading the frames of files and ROS bags by their frame paths."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rawdet.detectors.base import Detector, PreprocessedFrame
from rawdet.raw.frame import RawFrame
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.raw.io.reader import read_raw
from rawdet.raw.io.streams.rosbag import BagReader
from rawdet.raw.sensor.config import SensorLike


class LoaderSpec(NamedTuple):
    """The picklable arguments of a `FrameLoader`, with the paths of its bags."""

    sensor: SensorLike | None
    bag_paths: frozenset[Path]
    topic: str | None
    sensor_path: Path | None

    @contextmanager
    def open_loader(self, frame_paths: Sequence[Path]) -> Iterator[FrameLoader]:
        """Yield a loader of `frame_paths`, which opens only their bags."""
        files = {split_frame_path(path)[0] for path in frame_paths} if self.bag_paths else set()
        with ExitStack() as stack:
            bags = [
                stack.enter_context(BagReader(path, self.topic, self.sensor_path))
                for path in self.bag_paths & files
            ]
            loader = FrameLoader(self.sensor, bags, self.topic, self.sensor_path)
            loader.select_frames(frame_paths)
            yield loader


class FrameLoader:
    """Loads a frame from its file, or from the open bag that contains it.

    Args:
        sensor: The sensor config for mosaic files.
        bags: The open bags.
        topic: The topic that the user selected in them, if any.
        sensor_path: The sensor config with which they were opened, if any.

    Attributes:
        bag_by_frame: The bag of each frame path that is in one.
        spec: Opens an equivalent loader, in any process.
    """

    def __init__(
        self,
        sensor: SensorLike | None = None,
        bags: Sequence[BagReader] = (),
        topic: str | None = None,
        sensor_path: Path | None = None,
    ) -> None:
        self.sensor = sensor
        self.topic = topic
        self.bag_by_frame = {path: bag for bag in bags for path in bag.frame_paths}
        bag_paths = frozenset(split_frame_path(bag.frame_paths[0])[0] for bag in bags)
        self.spec = LoaderSpec(sensor, bag_paths, topic, sensor_path)
        self._bags = bags

    def select_frames(self, paths: Sequence[Path]) -> None:
        """Declare that only `paths` will be loaded, so that a bag does not buffer the others."""
        selected_paths = set(paths) if self._bags else set()
        for bag in self._bags:
            bag.select_frames(selected_paths.intersection(bag.frame_paths))

    def read_frame(self, path: Path) -> RawFrame:
        """Return the frame `path` at full resolution. Thread-safe."""
        bag = self.bag_by_frame.get(path)
        return bag.read_frame(path).decode() if bag else read_raw(path, self.sensor)

    def load_frame(self, detector: Detector, path: Path) -> PreprocessedFrame:
        """Return `detector.preprocess` of the frame `path`, with its timestamp. Thread-safe."""
        if path not in self.bag_by_frame:
            return detector.preprocess(path, self.sensor)
        frame = self.bag_by_frame[path].read_frame(path)
        return replace(detector.preprocess(frame.decode()), timestamp=frame.timestamp)
