"""Writers of pipes and ROS bags for the tests of `rawdet detect`."""

import json
import os
import threading
from contextlib import suppress

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

IMAGE_TYPE = "sensor_msgs/msg/Image"
FIRST_STAMP_SECONDS = 1_700_000_000


def start_named_pipe(path, data):
    """Create the FIFO `path`, write `data` to it from a thread, and return `path`."""

    def write_data():
        with suppress(BrokenPipeError), open(path, "wb") as file:
            file.write(data)

    path.unlink(missing_ok=True)
    os.mkfifo(path)
    threading.Thread(target=write_data, daemon=True).start()
    return path


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def write_bag(path, mosaics, encoding="bayer_rggb16", topics=("/raw",), padding=0, storage="MCAP"):
    """Write `mosaics` to each topic, 0.25 s apart, in their dtype's byte order. Return `path`.

    A path that ends with `.bag` is a ROS 1 bag. `padding` is the number of extra pixels in a row.
    """
    is_ros1 = path.suffix == ".bag"
    typestore = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.LATEST)
    serialize = typestore.serialize_ros1 if is_ros1 else typestore.serialize_cdr
    types = typestore.types
    writer = (
        rosbag1.Writer(path)
        if is_ros1
        else rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    )
    with writer:
        connections = [
            writer.add_connection(topic, IMAGE_TYPE, typestore=typestore) for topic in topics
        ]
        for index, mosaic in enumerate(mosaics):
            seconds, quarters = divmod(index, 4)
            stamp = types["builtin_interfaces/msg/Time"](
                FIRST_STAMP_SECONDS + seconds, quarters * 250_000_000
            )
            header = types["std_msgs/msg/Header"](*([index] if is_ros1 else []), stamp, "camera")
            rows = np.pad(mosaic, ((0, 0), (0, padding))).astype(mosaic.dtype).view(np.uint8)
            is_big_endian = int(mosaic.dtype.byteorder == ">")
            message = types[IMAGE_TYPE](
                header, *mosaic.shape, encoding, is_big_endian, rows.shape[1], rows.ravel()
            )
            for connection in connections:
                writer.write(connection, (index + 1) * 10**9, serialize(message, IMAGE_TYPE))
    return path
