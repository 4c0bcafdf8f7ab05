"""Replacement of a camera file's levels and white balance with those of a sensor config."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rawdet.raw.frame import RawFrame
from rawdet.raw.sensor.config import Sensor
from rawdet.utils.errors import RawError


def apply_camera_overrides(source: object, frame: RawFrame, sensor: Sensor) -> RawFrame:
    """Return `frame` with the values that a config with `override_camera` sets.

    Args:
        source: the name to use in error messages.
        frame: the decoded camera file.
        sensor: its levels are on the scale of `frame.mosaic`, with `black` in R, G, G, B order.

    Raises:
        RawError: if the resulting black level is not below the white level.
    """
    values: dict[str, Any] = {}
    if sensor.black is not None:
        values["black"] = sensor.black
    if sensor.white is not None:
        values |= {"white": sensor.white, "saturation": None}
    if sensor.white_balance and frame.layout != "mono":
        values["white_balance"] = sensor.white_balance
    frame = replace(frame, **values)
    if not max(frame.black) < frame.white:
        raise RawError(
            f"{source}: with `override_camera`, `black` is {max(frame.black):g}, which is not "
            f"below `white`, {frame.white:g}"
        )
    return frame
