"""Determine which window of the sensor frame a labeled image shows.

A window is an (x0, y0, x1, y1) box in sensor pixels. The label frame is the pixel coordinate
system of the labeled image, which may be a cropped or resized rendering of the RAW file.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rawdet.labels.label_set import Record
from rawdet.labels.settings import LABEL_SETTINGS_FILE, LabelFrame
from rawdet.raw.frame import Box, RawFrame
from rawdet.raw.io.camera.preview_distortion import measure_file_lens_warp
from rawdet.utils.errors import RawError

LabelImageSize = tuple[int, int]
"""The width and height of the labeled image, in label pixels."""

# A camera's JPEG omits a border: a few percent of a large sensor, or a few dozen pixels of any.
_MAX_BORDER_FRACTION = 0.05
_MAX_BORDER_PIXELS = 64
_MAX_SMALL_SENSOR_BORDER_FRACTION = 0.3
_ASPECT_RATIO_TOLERANCE = 0.015
_MAX_SIGNIFICANT_FACTOR = 4  # a larger downscale factor can divide a size by chance
# A crop below this fraction of the width or height is a digital zoom, which a phone may upscale.
_ZOOM_FRACTION = 0.7
_SHIFT_TOLERANCE = 3  # in label pixels; about the accuracy of a hand-drawn box edge

_SETTINGS_LOCATION = f"in {LABEL_SETTINGS_FILE} beside the labels"


def resolve_label_window(record: Record, frame: RawFrame) -> Box:
    """Return the window of the sensor frame that a record's labeled image covers.

    Args:
        record: its `label_frame` selects the window. Without that key, the window is inferred
            from its `width` and `height`.
        frame: the record's RAW frame.

    Raises:
        RawError: if no window or several different windows fit, or if the camera's rotated crop
            or lens correction prevents mapping the boxes.
    """
    size = (record["width"], record["height"])
    label_frame = record.get("label_frame")
    stretched = record.get("stretched", False)
    known_windows = [frame.sensor_box, *frame.camera_crops]
    has_exact_size = not stretched and any(_has_size(window, size) for window in known_windows)
    if frame.has_turned_crop and label_frame in (None, "camera_crop") and not has_exact_size:
        raise RawError(
            f"{record['file_name']}: records a straightened or unreadable crop, whose boxes cannot "
            "be mapped to the sensor; label the images from `rawdet render`, or if yours are not "
            f"cropped that way, put `label_frame: whole` or their window {_SETTINGS_LOCATION}"
        )
    if label_frame:
        windows = _get_configured_windows(label_frame, size, frame, stretched)
    elif stretched:  # the size of a stretched image does not identify its window
        windows = known_windows
    else:
        windows = _infer_windows(size, frame)
    if windows and _are_equivalent(windows, size):
        _validate_lens_correction(record, frame, windows[0], size)
        return windows[0]
    if windows:
        cause = _describe_ambiguity(windows, size, frame, stretched)
    else:
        cause = _describe_mismatch(label_frame, size, frame)
    raise RawError(
        f"{record['file_name']}: its labels are for a {size[0]}×{size[1]} image, {cause}"
    )


def infer_label_image_size(
    record: Record, sensor_box: Box, camera_crops: Sequence[Box]
) -> LabelImageSize:
    """Return the size of the labeled window, for normalized labels whose image is unavailable.

    Args:
        record: an unsized record.
        sensor_box: the full sensor frame of its RAW file.
        camera_crops: the crops that the RAW file records, in sensor pixels.

    Raises:
        RawError: if the labeled window is ambiguous.
    """
    label_frame = record.get("label_frame")
    windows = [sensor_box, *camera_crops] if record["annotations"] else [sensor_box]
    if label_frame:
        by_name = {"whole": [sensor_box], "camera_crop": list(camera_crops), "centred_crop": []}
        windows = by_name[label_frame] if isinstance(label_frame, str) else [label_frame]
    if windows:
        width, height = map(round, _get_window_size(windows[0]))
        if _are_equivalent(windows, (width, height)):
            return width, height
    raise RawError(
        f"{record['file_name']}: its labels have no image size, so they could be for the full "
        "frame or a crop; export the images too, or if rawdet rendered them, put "
        f"`label_frame: whole` {_SETTINGS_LOCATION}"
    )


def describe_window(window: Box, size: LabelImageSize, frame: RawFrame) -> str:
    """Return a phrase, such as "a reduction of the frame", that relates an image to its frame.

    Args:
        window: the window of `frame` that the image shows, in sensor pixels.
        size: the image's (width, height).
        frame: the RAW frame.
    """
    window_size = _get_window_size(window)
    if not _has_aspect_ratio(window, size):
        scaling = "a stretched copy"
    elif size[0] < window_size[0]:
        scaling = "a reduction"
    else:
        scaling = "an enlargement"
    if window == frame.sensor_box:
        return "the sensor's own frame" if size == window_size else f"{scaling} of the frame"
    edges = "[" + ", ".join(f"{edge:.0f}" for edge in window) + "]"
    return f"a crop at {edges}" if _has_size(window, size) else f"{scaling} of the crop {edges}"


def _validate_lens_correction(
    record: Record, frame: RawFrame, window: Box, size: LabelImageSize
) -> None:
    """Raise `RawError` if the camera's distortion correction displaces the boxes noticeably."""
    if not record.get("lens_corrected", True):
        return
    lens_warp = frame.lens_warp
    evidence = "records"
    if not lens_warp and not _is_full_frame_rendering(record, frame, window, size):
        lens_warp = measure_file_lens_warp(Path(record["file_name"]), frame) or 0.0
        evidence = "its embedded preview shows"
    shift = lens_warp * size[0] / _get_window_size(window)[0]
    if shift > _SHIFT_TOLERANCE:
        amount = f"up to {shift:.0f} label pixels" if shift < max(size) else "an unknown amount"
        raise RawError(
            f"{record['file_name']}: {evidence} a lens distortion correction, which moves boxes "
            f"drawn on the camera's JPEG by {amount}; label the images from `rawdet render`, or "
            f"to accept the shift, put `lens_corrected: false` {_SETTINGS_LOCATION}"
        )


def _is_full_frame_rendering(
    record: Record, frame: RawFrame, window: Box, size: LabelImageSize
) -> bool:
    """Return whether the labeled image includes the border that the camera's JPEG omits."""
    if window != frame.sensor_box or window in frame.camera_crops:
        return False
    if record.get("label_frame") == "whole" or _has_size(window, size):
        return True
    return bool(frame.camera_crops) and not any(
        _has_aspect_ratio(crop, size) for crop in frame.camera_crops
    )


def _infer_windows(size: LabelImageSize, frame: RawFrame) -> list[Box]:
    """Return the most plausible windows for an image of `size`, the preferred one first."""
    same_aspect_windows = [
        window
        for window in (frame.sensor_box, *frame.camera_crops)
        if _has_aspect_ratio(window, size)
    ]
    zoom_windows = [window for window in same_aspect_windows if _is_digital_zoom(window, frame)]
    if same_size_windows := [window for window in zoom_windows if _has_size(window, size)]:
        return same_size_windows[:1]
    windows = _infer_windows_without_upscaling(size, frame)
    if not zoom_windows:
        return windows
    # A zoomed image may have been resized to any size, so its size does not identify the window.
    unzoomed_windows = [
        window for window in windows[:1] + same_aspect_windows if window not in zoom_windows
    ]
    return unzoomed_windows[:1] + zoom_windows + windows


def _is_digital_zoom(window: Box, frame: RawFrame) -> bool:
    pairs = zip(_get_window_size(window), _get_window_size(frame.sensor_box), strict=True)
    return any(length < _ZOOM_FRACTION * full_length for length, full_length in pairs)


def _infer_windows_without_upscaling(size: LabelImageSize, frame: RawFrame) -> list[Box]:
    """Return the most plausible windows for an image that was only cropped or downscaled."""
    known_windows = (frame.sensor_box, *frame.camera_crops)
    if same_size_windows := [window for window in known_windows if _has_size(window, size)]:
        return same_size_windows[:1]
    larger_windows = [window for window in known_windows if _can_contain(window, size)]
    full_width, full_height = _get_window_size(frame.sensor_box)
    border_pixels = max(full_width - size[0], full_height - size[1]) if larger_windows else 0
    border_fraction = max(1 - size[0] / full_width, 1 - size[1] / full_height)
    center_crop = _compute_center_crop(frame.sensor_box, size)
    is_slight_crop = bool(larger_windows) and border_fraction <= _MAX_BORDER_FRACTION
    has_thin_border = (
        0 < border_pixels <= _MAX_BORDER_PIXELS
        and border_fraction < _MAX_SMALL_SENSOR_BORDER_FRACTION
    )

    if scaled_windows := [window for window in larger_windows if _is_scaled_copy(window, size)]:
        if not frame.camera_crops:  # so the camera's JPEG may have any slight crop
            return [*scaled_windows, center_crop] if is_slight_crop else scaled_windows
        # If only the JPEG's crop is a small integer multiple of `size`, that is no coincidence.
        jpeg_crop = frame.camera_crops[0]
        multiples = {window for window in scaled_windows if _is_integer_multiple(window, size)}
        factor = round(_get_window_size(jpeg_crop)[0] / size[0])
        if multiples == {jpeg_crop} and factor <= _MAX_SIGNIFICANT_FACTOR:
            return [jpeg_crop]
        return scaled_windows
    if is_slight_crop and has_thin_border:
        return [center_crop]
    # An image whose aspect ratio is slightly different was either stretched or cropped.
    similar_windows = [window for window in larger_windows if _has_aspect_ratio(window, size)]
    center_crops = [center_crop] if is_slight_crop or has_thin_border else []
    cropped_windows = [_crop_to_aspect_ratio(window, size) for window in similar_windows]
    return similar_windows + center_crops + cropped_windows


def _get_configured_windows(
    label_frame: LabelFrame, size: LabelImageSize, frame: RawFrame, stretched: bool
) -> list[Box]:
    """Return the one window that `label_frame` selects, or none if `size` contradicts it."""
    sensor_box = frame.sensor_box
    if label_frame == "centred_crop":
        return [_compute_center_crop(sensor_box, size)] if _can_contain(sensor_box, size) else []
    if isinstance(label_frame, str):
        windows = list(frame.camera_crops) if label_frame == "camera_crop" else [sensor_box]
    else:
        x0, y0, x1, y1 = label_frame
        windows = [(x0, y0, x1, y1)] if x1 <= sensor_box[2] and y1 <= sensor_box[3] else []
    windows.sort(
        key=lambda window: (not _is_digital_zoom(window, frame), not _has_size(window, size))
    )
    return [window for window in windows if stretched or _has_aspect_ratio(window, size)][:1]


def _describe_ambiguity(
    windows: list[Box], size: LabelImageSize, frame: RawFrame, stretched: bool
) -> str:
    """Return the end of an error message that names two conflicting `windows`."""
    first = windows[0]
    second = next(
        window for window in windows if _compute_max_shift(first, window, size) > _SHIFT_TOLERANCE
    )
    alternatives = " or ".join(
        f"{describe_window(window, size, frame)} "
        f"(`label_frame: {_format_label_frame(window, size, frame, stretched)}`)"
        for window in (first, second)
    )
    height, width = frame.sensor_size
    return (
        f"which on its {width}×{height} frame could be {alternatives}, up to "
        f"{_compute_max_shift(first, second, size):.0f} label pixels apart; "
        f"put the correct setting {_SETTINGS_LOCATION}"
    )


def _format_label_frame(window: Box, size: LabelImageSize, frame: RawFrame, stretched: bool) -> str:
    """Return the value of the `label_frame` setting that selects `window`."""
    for name in ("whole", "camera_crop", "centred_crop"):
        if _get_configured_windows(name, size, frame, stretched) == [window]:
            return name
    return str([round(edge) for edge in window])


def _describe_mismatch(
    label_frame: LabelFrame | None, size: LabelImageSize, frame: RawFrame
) -> str:
    """Return the end of an error message that says why no window fits `size`."""
    height, width = frame.sensor_size
    crop_sizes = " or ".join(
        "{:.0f}×{:.0f}".format(*_get_window_size(crop)) for crop in frame.camera_crops
    )
    frame_text = f"its {width}×{height} frame (recorded crop: {crop_sizes or 'none'})"
    is_square = size[0] == size[1]
    if is_square and _get_configured_windows(label_frame or "whole", size, frame, stretched=True):
        frame_text += " unless it was stretched to a square (`stretched: true`)"
    if label_frame:
        value = label_frame if isinstance(label_frame, str) else list(map(round, label_frame))
        return f"which does not fit `label_frame: {value}` on {frame_text}; correct that setting"
    if width != height and _infer_windows(size[::-1], frame):
        return f"which is rotated relative to {frame_text}; label the upright image"
    return (
        f"which is neither a slight crop nor a reduction of {frame_text}; check the labels' width "
        f"and height, or put `label_frame: [x0, y0, x1, y1]` {_SETTINGS_LOCATION}"
    )


def _get_window_size(window: Box) -> tuple[float, float]:
    return window[2] - window[0], window[3] - window[1]


def _has_size(window: Box, size: LabelImageSize) -> bool:
    """Compare sizes to within a pixel, because a recorded crop may have fractional edges."""
    pairs = zip(_get_window_size(window), size, strict=True)
    return all(abs(window_length - image_length) < 1 for window_length, image_length in pairs)


def _can_contain(window: Box, size: LabelImageSize) -> bool:
    pairs = zip(_get_window_size(window), size, strict=True)
    return all(window_length >= image_length for window_length, image_length in pairs)


def _is_scaled_copy(window: Box, size: LabelImageSize) -> bool:
    """Return whether `size` is `window` scaled uniformly, then rounded to an (even) integer."""
    width, height = _get_window_size(window)
    return abs(size[0] * height - size[1] * width) <= max(width, height)


def _is_integer_multiple(window: Box, size: LabelImageSize) -> bool:
    width, height = _get_window_size(window)
    factor = round(width / size[0])
    return _has_size((0, 0, width / factor, height / factor), size)


def _has_aspect_ratio(window: Box, size: LabelImageSize) -> bool:
    width, height = _get_window_size(window)
    stretch = size[1] * width / (size[0] * height)
    return abs(stretch - 1) <= _ASPECT_RATIO_TOLERANCE or _is_scaled_copy(window, size)


def _compute_center_crop(window: Box, crop_size: tuple[float, float]) -> Box:
    width, height = _get_window_size(window)
    left = window[0] + (width - crop_size[0]) // 2
    top = window[1] + (height - crop_size[1]) // 2
    return (left, top, left + crop_size[0], top + crop_size[1])


def _crop_to_aspect_ratio(window: Box, size: LabelImageSize) -> Box:
    """Return the largest center crop of `window` that has the aspect ratio of `size`."""
    width, height = _get_window_size(window)
    scale = min(width / size[0], height / size[1])
    return _compute_center_crop(window, (round(size[0] * scale), round(size[1] * scale)))


def _are_equivalent(windows: Sequence[Box], size: LabelImageSize) -> bool:
    """Return whether all `windows` are within `_SHIFT_TOLERANCE` of the first."""
    return all(
        _compute_max_shift(windows[0], window, size) <= _SHIFT_TOLERANCE for window in windows
    )


def _compute_max_shift(first: Box, second: Box, size: LabelImageSize) -> float:
    """Return the largest displacement of a box edge between two windows, in label pixels."""
    width, height = _get_window_size(first)
    scales = (size[0] / width, size[1] / height) * 2
    return max(
        abs(first_edge - second_edge) * scale
        for first_edge, second_edge, scale in zip(first, second, scales, strict=True)
    )
