"""Deriving the sensor config of a `sensor_msgs/Image` from its fields and the user's config."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from rawdet.raw.io.streams.stream_frame import decode_buffer
from rawdet.raw.orientation import BAYER_PATTERNS
from rawdet.raw.sensor.config import Sensor, list_sensor_config_paths, load_sensor
from rawdet.utils.errors import RawError, prefix_errors
from rawdet.utils.file_io import read_json, read_yaml

# The layout (None if the encoding does not declare it) and the bits per pixel.
_ENCODINGS = {
    name: (layout, bits)
    for bits in (8, 16)
    for name, layout in (
        *((f"bayer_{pattern.lower()}{bits}", pattern) for pattern in BAYER_PATTERNS),
        (f"mono{bits}", "mono"),
        (f"{bits}uc1", None),
    )
}
_MAX_14_BIT_VALUE = 2**14 - 1


def read_bag_sensor_config(bag_path: Path, sensor_path: Path | None) -> dict[str, Any]:
    """Return the keys of a bag's sensor config, which may be incomplete, or {} if it has none.

    Args:
        bag_path: the bag. The config is searched for inside its directory, and then next to it.
        sensor_path: a config that replaces the search.
    """
    candidates = [bag_path / "sensor.yaml", *list_sensor_config_paths(bag_path)]
    path = sensor_path or next(filter(os.path.isfile, candidates), None)
    if path is None:
        return {}
    is_json = path.suffix.lower() == ".json"
    content = read_json(path, unique_keys=True) if is_json else read_yaml(path)
    if not isinstance(content, dict):
        raise RawError(f"{path}: expected sensor config keys such as `white`, got {content!r:.60}")
    return {str(key).strip().lower(): value for key, value in content.items()}


def build_message_sensor(
    source: str, message: Any, config: dict[str, Any], is_first: bool = False
) -> Sensor:
    """Return the sensor config with which `message.data` is a dump of one frame.

    Args:
        source: the name to use in error messages.
        message: a `sensor_msgs/Image`.
        config: the result of `read_bag_sensor_config`. The defaults are the encoding's layout and
            its full range.
        is_first: whether to validate the default range against the pixels too.

    Raises:
        RawError: if the encoding is unsupported, or if `config` is invalid or contradicts it.
    """
    encoding = message.encoding
    if encoding.lower() not in _ENCODINGS:
        raise RawError(
            f"{source} has the unsupported encoding {encoding!r}; expected RAW frames: "
            "bayer_rggb8, bayer_rggb16 or another Bayer layout, mono8, mono16, 8UC1 or 16UC1"
        )
    layout, bits = _ENCODINGS[encoding.lower()]
    if layout is None and not config.keys() & {"layout", "format"}:
        raise RawError(f"{source} has the encoding {encoding}, which requires sensor `layout`")
    has_white = bool(config.keys() & {"white", "format", "knees"})
    defaults: dict[str, Any] = {"black": 0, "width": message.width, "height": message.height}
    if "format" not in config:
        defaults["layout"] = layout
    if not has_white:
        defaults["white"] = 2**bits - 1
    with prefix_errors(source):
        sensor = load_sensor(defaults | config)
        if (sensor.width, sensor.height) != (message.width, message.height):
            raise RawError(
                f"is {message.width}×{message.height} pixels, but sensor `width` and `height` are "
                f"{sensor.width}×{sensor.height}"
            )
        # Drivers also publish mosaics as mono, and other CFAs as Bayer.
        if layout in BAYER_PATTERNS and sensor.layout in BAYER_PATTERNS and layout != sensor.layout:
            raise RawError(f"has the encoding {encoding}, but sensor `layout` is {sensor.layout}")
        sensor = replace(
            sensor,
            format=None,
            packing=f"uint{bits}",
            byte_order="big" if message.is_bigendian else "little",
            offset=0,
            stride=message.step,
            frame_stride=max(len(message.data), message.step * message.height),
        )
    if is_first and bits == 16 and not has_white:
        max_value = decode_buffer(source, message.data, sensor).mosaic.max()
        if max_value <= _MAX_14_BIT_VALUE:
            raise RawError(
                f"{source} has the encoding {encoding}, but its first frame reaches only "
                f"{max_value:g}, so the bit depth is unknown; pass --sensor FILE with `black` and "
                "`white`, such as `white: 4095` for 12 bits"
            )
    return sensor
