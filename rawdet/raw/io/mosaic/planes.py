"""Frames that are stored as three or four color planes, and how an array divides into frames."""

from __future__ import annotations

import numpy as np

from rawdet.raw.cfa import BROADBAND_PATTERNS, REMOSAIC_PATTERNS, RGB_LAYOUT, get_cell_size
from rawdet.raw.frame import SITE_CHANNEL, SITES, subsample_to_mosaic, validate_frame_size
from rawdet.raw.io.mosaic.frame_reader import FrameReader
from rawdet.raw.probe.planes import are_color_planes, has_cfa_pattern, is_uniform_noise
from rawdet.raw.sensor.config import Sensor
from rawdet.utils.errors import RawError

_RGB_HINT = "set `layout: RGB` in the sensor config if it is a demosaiced linear image"


class ThreeChannelError(RawError):
    """Raised for an image with three channels whose sensor config describes a mosaic."""


def has_three_channels(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is (3, H, W) or (H, W, 3), ignoring axes of length 1."""
    sizes = [size for size in shape if size != 1]
    return len(sizes) == 3 and 3 in (sizes[0], sizes[2])


def get_mosaic_shape(source: object, shape: tuple[int, ...], sensor: Sensor) -> tuple[int, int]:
    """Return the (height, width) of the mosaic in a single-frame array.

    Args:
        source: the name to use in error messages.
        shape: (H, W), (4, H/2, W/2) or (H/2, W/2, 4). Axes of length 1 are ignored.
        sensor: if its layout is RGB, `shape` must be (3, H, W) or (H, W, 3) instead.

    Raises:
        RawError: for any other shape.
    """
    sizes = [size for size in shape if size != 1]
    if sensor.layout == RGB_LAYOUT:
        if not has_three_channels(shape):
            raise RawError(
                f"{source}: has shape {shape}, but `layout: RGB` requires (H, W, 3) or (3, H, W)"
            )
        return (sizes[1], sizes[2]) if sizes[0] == 3 else (sizes[0], sizes[1])
    if has_three_channels(shape):
        raise ThreeChannelError(
            f"{source}: has the shape of a color image, {shape}, but a mosaic is one plane, or "
            f"four packed planes; {_RGB_HINT}"
        )
    if len(sizes) == 2:
        return sizes[0], sizes[1]
    if len(sizes) == 3 and (sizes[0] == 4) != (sizes[2] == 4):
        height, width = sizes[1:] if sizes[0] == 4 else sizes[:2]
        return 2 * height, 2 * width
    is_batch = len(sizes) == 3 and sizes[0] < min(sizes[1:])
    batch_note = f" ({sizes[0]} frames)" if is_batch else ""
    raise RawError(
        f"{source}: has shape {shape}{batch_note}; a mosaic is one plane, or four packed planes"
    )


def infer_frame_count_and_shape(
    source: object, shape: tuple[int, ...], sensor: Sensor, has_page_axis: bool = False
) -> tuple[int, tuple[int, ...], str | None]:
    """Determine how an array divides into frames.

    Args:
        source: the name to use in error messages.
        shape: the array's shape.
        sensor: its `planes`, `first_axis`, `layout`, `width` and `height` resolve ambiguous shapes.
        has_page_axis: whether the first axis indexes a file's pages, and so cannot index rows.

    Returns:
        The number of frames, the shape of one frame, and the `FrameReader.ambiguity_message`.
    """
    sizes = tuple(size for size in shape if size != 1)
    frame_count = 1
    frame_shape = shape
    ambiguity_message = None
    if len(sizes) == 4:
        frame_count = sizes[0]
        frame_shape = sizes[1:]
    elif len(sizes) == 3 and sensor.layout != RGB_LAYOUT and (has_page_axis or sizes[2] > 4):
        if sensor.planes and sizes[0] % 4 == 0:
            frame_count = sizes[0] // 4
            frame_shape = (4, *sizes[1:])
        elif sensor.planes:
            raise RawError(
                f"{source}: has shape {shape}, but sensor `planes` requires a first axis whose "
                "length is a multiple of 4"
            )
        elif sizes[0] != 4 or _implies_four_frames(shape, sensor):
            frame_count = sizes[0]
            frame_shape = sizes[1:]
        elif not (sensor.width or sensor.height):
            ambiguity_message = (
                f"{source}: could contain 4 frames or the four planes of one frame; "
                + _format_disambiguation_hint(sizes)
            )
        is_frame_axis_known = has_page_axis or sensor.first_axis or sensor.width or sensor.height
        if not is_frame_axis_known and sizes[2] < min(sizes[:2]):
            raise RawError(
                f"{source}: has shape {shape}, which suggests frames along the last axis; frames "
                "must be along the first axis, so set `width` and `height` to confirm that they are"
            )
    validate_frame_size(source, *get_mosaic_shape(source, frame_shape, sensor))
    return frame_count, frame_shape, ambiguity_message


def reject_channels_as_frames(
    source: object, shape: tuple[int, ...], reader: FrameReader, sensor: Sensor
) -> None:
    """Raise if a (3, H, W) stack could be the channels of one image, rather than three frames.

    Args:
        source: the name to use in error messages.
        shape: the stack's shape. An extra channel axis, as in (3, 1, H, W), implies frames.
        reader: the reader that divides the stack into frames.
        sensor: `first_axis` or a monochrome layout implies frames.
    """
    sizes = [size for size in shape if size != 1]
    has_channel_axis = shape[0] == 3 and len(shape) > 3
    if len(sizes) != 3 or sizes[0] != 3 or has_channel_axis:
        return
    if sensor.first_axis or sensor.layout in ("mono", RGB_LAYOUT):
        return
    frames = []
    for index in range(reader.frame_count):
        frames.append(reader.read(index)[0].squeeze())
        if has_cfa_pattern(frames[-1], get_cell_size(sensor.layout)):
            return
    if not is_uniform_noise(frames):  # dark frames show no pattern, and no scene to misread
        raise ThreeChannelError(
            f"{source}: has shape {shape} and shows no color filter pattern, so it could be three "
            f"channels; {_RGB_HINT}, or `first_axis: frames` if it is three frames"
        )


def _implies_four_frames(shape: tuple[int, ...], sensor: Sensor) -> bool:
    """Return whether `sensor` or an extra channel axis rules out that (4, H, W) is four planes."""
    _, height, width = (size for size in shape if size != 1)
    if sensor.first_axis or sensor.width == width or sensor.height == height:
        return True
    has_channel_axis = shape[0] == 4 and len(shape) > 3
    return has_channel_axis or sensor.layout == "mono" or sensor.layout in REMOSAIC_PATTERNS


def _format_disambiguation_hint(shape: tuple[int, ...]) -> str:
    return (
        "in the sensor config, set `planes` to the order of the planes, or for frames set "
        f"`first_axis: frames`, or `width: {shape[2]}` and `height: {shape[1]}`"
    )


def _has_opaque_alpha(planes: np.ndarray, white: float) -> bool:
    """Return whether only the last of the (4, H, W) `planes` is constant at or above `white`."""
    alpha = planes[3, 0, 0]
    return bool(alpha >= white and (planes[3] == alpha).all() and planes[:3].min() < white)


def interleave_planes(source: object, pixels: np.ndarray, sensor: Sensor) -> np.ndarray:
    """Return the (H, W) mosaic of a single-frame array. For the RGB layout, it is RGGB.

    Args:
        source: the name to use in error messages.
        pixels: counts in any shape that `get_mosaic_shape` accepts.
        sensor: specifies the layout and the order of the planes.

    Raises:
        RawError: if `pixels` could be four frames or RGBA, or the layout cannot have four planes.
    """
    planes = pixels.squeeze()
    if planes.ndim == 2:
        return planes
    if sensor.layout == RGB_LAYOUT:
        image = planes.transpose(1, 2, 0) if planes.shape[0] == 3 else planes
        return subsample_to_mosaic(image, np.reshape(SITE_CHANNEL, (2, 2)))
    is_channels_first = planes.shape[0] == 4
    if not is_channels_first:
        planes = planes.transpose(2, 0, 1)
    if not sensor.planes and _has_opaque_alpha(planes, sensor.white):
        raise RawError(
            f"{source}: its fourth channel is constant, like the alpha of an RGBA image; save it "
            "without alpha, or set `planes` if it has four color planes"
        )
    layout = sensor.layout
    if layout in BROADBAND_PATTERNS:
        layout = BROADBAND_PATTERNS[layout][1]
    if is_channels_first and not sensor.planes:
        if _implies_four_frames(pixels.shape, sensor):
            raise RawError(
                f"{source}: contains 4 frames, expected one; pass them separately, or set `planes`"
            )
        if not (sensor.width or sensor.height) and not are_color_planes(planes, layout):
            raise RawError(
                f"{source}: could contain 4 frames rather than the color planes of one frame; "
                + _format_disambiguation_hint(planes.shape)
            )
    if layout in REMOSAIC_PATTERNS:
        raise RawError(
            f"{source}: has four planes, but {REMOSAIC_PATTERNS[layout]} requires a single mosaic"
        )
    unassigned = list(enumerate(sensor.planes or layout))  # (plane index, color)
    mosaic = np.empty((2 * planes.shape[1], 2 * planes.shape[2]), planes.dtype)
    for (row, column), color in zip(SITES, layout, strict=True):
        match = next((entry for entry in unassigned if entry[1] == color), unassigned[0])
        unassigned.remove(match)
        mosaic[row::2, column::2] = planes[match[0]]
    return mosaic
