"""Reading the `sensor_msgs/Image` messages of ROS 1 and ROS 2 bags, through rosbags."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from rawdet.raw.frame import RawFrame
from rawdet.raw.io.frame_path import make_frame_path
from rawdet.raw.io.streams.ros_image import build_message_sensor, read_bag_sensor_config
from rawdet.raw.io.streams.stream_frame import StreamFrame, decode_buffer
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.hashing import compute_fingerprint

_IMAGE_TYPE = "sensor_msgs/msg/Image"
_ROS1_SIGNATURE = b"#ROSBAG V"
_BAG_SIGNATURE = re.compile(_ROS1_SIGNATURE + rb"\d|\x89MCAP.\r\n|SQLite format 3\0")
_METADATA_NAME = "metadata.yaml"
_STORAGE_NAME = re.compile(r".+\.(mcap|db3)(-wal|-shm|-journal)?")
_REPAIR_COMMANDS = {_ROS1_SIGNATURE: "rosbag reindex", b"\x89MCAP": "mcap recover"}


def is_bag(path: Path) -> bool:
    """Return whether `path` is a ROS 1 bag, or a ROS 2 bag's directory or one of its files."""
    with suppress(OSError, ValueError):  # reading it as a frame reports the error
        if path.is_dir():
            return _is_bag_metadata(path / _METADATA_NAME) or _is_unfinished_bag(path)
        return _is_bag_metadata(path) or bool(_BAG_SIGNATURE.match(_read_header(path)))
    return False


def _is_bag_metadata(path: Path) -> bool:
    return path.name == _METADATA_NAME and b"rosbag2_bagfile_information" in _read_header(path)


def _is_unfinished_bag(directory: Path) -> bool:
    """Return whether `directory` has only storage files. The recorder writes the metadata last."""
    has_storage_file = False
    with os.scandir(directory) as entries:
        for entry in entries:
            if _STORAGE_NAME.fullmatch(entry.name):
                has_storage_file = True
            elif entry.name != "sensor.yaml" and not entry.name.startswith("."):
                return False
    return has_storage_file


def _read_header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(1024)


class BagReader:
    """A context manager for the frames of one image topic, in the order of their recording.

    Args:
        path: a path for which `is_bag` is true.
        topic: the topic's name, or None for the bag's only image topic.
        sensor_path: the sensor config, or None to search for a sensor.yaml.

    Attributes:
        frame_paths: `BAG#N` for each message.
        fingerprint: a hash of the topic, the sensor config, and the files' sizes and timestamps.

    Raises:
        RawError: if the bag is damaged, the topic is missing or ambiguous, or its first message has
            an unsupported encoding or contradicts the sensor config.
    """

    def __init__(self, path: Path, topic: str | None, sensor_path: Path | None) -> None:
        from rosbags import rosbag1, rosbag2
        from rosbags.typesys import Stores, get_typestore

        if _is_bag_metadata(path):
            path = path.parent
        elif path.is_dir() and _is_unfinished_bag(path):
            raise RawError(
                f"{path}: is a ROS 2 bag without {_METADATA_NAME}; give the path of a file in it, "
                "or run `ros2 bag reindex` on it if its recording was interrupted"
            )
        self._path = Path(os.path.abspath(path)) if path.name in ("", "..") else path
        self._sensor_config = read_bag_sensor_config(self._path, sensor_path)
        self._lock = threading.Lock()
        self._reader: Any
        with ExitStack() as stack, self._wrap_library_errors():
            header = _read_header(path)
            try:
                if header.startswith(_ROS1_SIGNATURE):
                    self._reader = stack.enter_context(rosbag1.Reader(path))
                    self._deserialize = get_typestore(Stores.ROS1_NOETIC).deserialize_ros1
                else:
                    self._reader = stack.enter_context(rosbag2.Reader(path))
                    self._deserialize = get_typestore(Stores.LATEST).deserialize_cdr
            except (rosbag1.ReaderError, rosbag2.ReaderError) as error:
                for signature, command in _REPAIR_COMMANDS.items():
                    if header.startswith(signature):
                        raise RawError(
                            f"{path}: cannot be read as a ROS bag ({error}); if its recording was "
                            f"interrupted, repair it with `{command}`"
                        ) from error
                raise
            self._connections = _select_connections(path, self._reader.connections, topic)
            topic = self._connections[0].topic
            message_count = sum(connection.msgcount for connection in self._connections)
            self.frame_paths = [make_frame_path(self._path, i) for i in range(message_count)]
            self.select_frames(self.frame_paths[:1])
            first_message, _ = self._read_message(self.frame_paths[0])
            self._source = f"{path}: topic {topic}"
            build_message_sensor(self._source, first_message, self._sensor_config, is_first=True)
            self.select_frames(self.frame_paths)
            stats = map(os.stat, sorted(path.iterdir()) if path.is_dir() else [path])
            self.fingerprint = compute_fingerprint(
                topic,
                repr(self._sensor_config),
                [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats],
            )
            self._exit_stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    def select_frames(self, paths: Iterable[Path]) -> None:
        """Rewind, and declare the frames for which `read_frame` will be called, once each."""
        self._selected_paths = set(paths)
        self._buffered_records: dict[Path, tuple[Any, int, bytes]] = {}
        self._records: Iterator[tuple[Path, Any]] = zip(
            self.frame_paths, self._reader.messages(self._connections), strict=False
        )
        self._error_message = f"{self._path}: has fewer messages than its index lists"

    def read_frame(self, path: Path) -> StreamFrame:
        """Return the selected frame `path`. Thread-safe; earlier unread frames are buffered."""
        message, timestamp = self._read_message(path)
        return StreamFrame(path, partial(self._decode_message, path, message), timestamp)

    def _read_message(self, path: Path) -> tuple[Any, float]:
        """Return the message of `path`, and its timestamp in seconds."""
        with self._lock:
            while path not in self._buffered_records:
                self._read_next_record()
            _, record_nanoseconds, data = self._buffered_records.pop(path)
            with wrap_errors(path, "damaged image message", Exception):
                message: Any = self._deserialize(data, _IMAGE_TYPE)
        stamp = message.header.stamp
        # Some drivers leave the header's stamp at zero.
        return message, (stamp.sec * 10**9 + stamp.nanosec or record_nanoseconds) / 10**9

    def _read_next_record(self) -> None:
        try:
            with self._wrap_library_errors():
                item = next(self._records, None)
        except RawError as error:  # the iterator has ended, so every later frame has this error
            self._error_message = str(error)
            raise
        if item is None:
            raise RawError(self._error_message)
        if item[0] in self._selected_paths:
            self._buffered_records[item[0]] = item[1]

    def _decode_message(self, path: Path, message: Any) -> RawFrame:
        sensor = build_message_sensor(self._source, message, self._sensor_config)
        return decode_buffer(path, message.data, sensor)

    def _wrap_library_errors(self) -> AbstractContextManager[None]:
        """Convert any exception, since the storage and compression libraries raise many types."""
        return wrap_errors(self._path, "cannot be read as a ROS bag", Exception)


def _select_connections(path: Path, connections: list[Any], topic: str | None) -> list[Any]:
    """Return the connections of the image topic `topic`, or of the only one if it is None."""
    image_connections = [
        connection
        for connection in connections
        if connection.msgtype == _IMAGE_TYPE and connection.msgcount
    ]
    image_topics = sorted({connection.topic for connection in image_connections})
    available = f"its {_IMAGE_TYPE} topics are {', '.join(image_topics):.1000}"
    if not image_topics:
        types = ", ".join(sorted({connection.msgtype for connection in connections}))
        available = f"it has no {_IMAGE_TYPE} messages (its types: {types or 'none':.500})"
    if topic is None:
        if len(image_topics) == 1:
            return image_connections
        raise RawError(f"{path}: {available}{'; select one with --topic' if image_topics else ''}")
    matches = [
        connection for connection in connections if connection.topic.strip("/") == topic.strip("/")
    ]
    if selected := [connection for connection in matches if connection.topic in image_topics]:
        return selected
    if not matches:
        reason = f"has no topic {topic}"
    elif matches[0].msgtype == _IMAGE_TYPE:
        reason = f"topic {topic} has no messages"
    else:
        reason = f"topic {topic} has the unsupported type {matches[0].msgtype}"
    raise RawError(f"{path}: {reason}; {available}")
