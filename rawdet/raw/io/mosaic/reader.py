"""Conversion of mosaic files and arrays to `RawFrame` objects, using a sensor config."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rawdet.raw.cfa import BROADBAND_PATTERNS, REMOSAIC_PATTERNS, RGB_LAYOUT, shift_layout
from rawdet.raw.frame import SITES, RawFrame, validate_frame_size
from rawdet.raw.io.camera.header import TIFF_SIGNATURES
from rawdet.raw.io.containers import HEADER_BYTE_COUNT, reject_unsupported_container
from rawdet.raw.io.mosaic.bmp import BMP_HEADER, open_bmp
from rawdet.raw.io.mosaic.dump import open_dump
from rawdet.raw.io.mosaic.dump_validation import validate_dump_file
from rawdet.raw.io.mosaic.frame_reader import FrameReader, StoredFrame
from rawdet.raw.io.mosaic.npy import extract_array_counts, open_npy, validate_counts_dtype
from rawdet.raw.io.mosaic.planes import get_mosaic_shape, interleave_planes
from rawdet.raw.io.mosaic.png_pgm import PGM_HEADER, PNG_SIGNATURE, read_pgm, read_png
from rawdet.raw.io.mosaic.tiff import open_tiff_reader
from rawdet.raw.orientation import ORIENTATION_TO_FLIP, build_upright_frame
from rawdet.raw.probe.byte_order import has_swapped_bytes
from rawdet.raw.remosaic import remosaic
from rawdet.raw.sensor.companding import decompand_counts
from rawdet.raw.sensor.config import Sensor
from rawdet.raw.sensor.packing import PACKINGS
from rawdet.utils.errors import RawError, wrap_errors

_Opener = Callable[[Path, Sensor], FrameReader]

_FRAME_LAYOUT_NAMES = REMOSAIC_PATTERNS | {RGB_LAYOUT: "linear"}


def open_mosaic_file(path: Path, sensor: Sensor, validate_size: bool = True) -> FrameReader:
    """Return a reader for a mosaic file.

    Args:
        path: the file.
        sensor: its sensor config.
        validate_size: raise `DumpSizeError` if a dump's pixels contradict the size in `sensor`.
    """
    with _wrap_decoder_errors(path):
        opener = _select_opener(path, sensor)
        reader = opener(path, sensor)
    if validate_size and opener is open_dump:
        validate_dump_file(path, reader, sensor)
    return reader


def is_headerless(path: Path) -> bool:
    """Return whether a mosaic file is a dump. Raise `RawError` for an unsupported container."""
    with wrap_errors(path):
        return _select_opener(path, None) is open_dump


def read_stored_frame(
    source: object, reader: FrameReader, index: int, sensor: Sensor
) -> StoredFrame:
    """Read one frame as it is stored, and validate its dtype and size.

    Args:
        source: the name to use in error messages.
        reader: the result of `open_mosaic_file`.
        index: the frame index, less than `reader.frame_count`.
        sensor: the sensor config.
    """
    with _wrap_decoder_errors(source):
        pixels, orientation = reader.read(index)
    validate_counts_dtype(source, pixels.dtype)
    validate_frame_size(source, *get_mosaic_shape(source, pixels.shape, sensor))
    return pixels, orientation


def read_mosaic_frame(source: object, reader: FrameReader, index: int, sensor: Sensor) -> RawFrame:
    """Read one frame, and convert it to an upright RGGB `RawFrame`.

    Args:
        source: the name to use in error messages.
        reader: the result of `open_mosaic_file`.
        index: the frame index, less than `reader.frame_count`.
        sensor: the sensor config. An orientation in the file replaces its default orientation.

    Raises:
        RawError: if the file is damaged, or `sensor` does not match it.
    """
    pixels, orientation = read_stored_frame(source, reader, index, sensor)
    if orientation != 1 and orientation in ORIENTATION_TO_FLIP:
        if sensor.orientation not in (1, orientation):
            raise RawError(
                f"{source}: has EXIF orientation {orientation}, but sensor `orientation` is "
                f"{sensor.orientation}; remove `orientation` from the sensor config"
            )
        sensor = replace(sensor, orientation=orientation)
    return _build_frame(source, pixels, sensor)


def _wrap_decoder_errors(source: object) -> AbstractContextManager[None]:
    """Convert any exception to `RawError`, since decoders raise many types for damaged files."""
    return wrap_errors(source, "damaged, or not in the format of its extension", Exception)


def _select_opener(path: Path, sensor: Sensor | None) -> _Opener:
    """Select by signature, as these are too long to start a dump by chance, else by extension."""
    with path.open("rb") as file:
        first_bytes = file.read(HEADER_BYTE_COUNT)
    suffix = path.suffix.lower()
    if first_bytes.startswith(PNG_SIGNATURE):
        suffix = ".png"
    elif first_bytes.startswith(TIFF_SIGNATURES):
        suffix = ".tif"
    elif first_bytes.startswith(np.lib.format.MAGIC_PREFIX):
        suffix = ".npy"
    elif PGM_HEADER.match(first_bytes):
        suffix = ".pgm"
    elif BMP_HEADER.match(first_bytes):
        suffix = ".bmp"
    else:
        reject_unsupported_container(path, first_bytes, sensor)
    return _OPENERS.get(suffix, open_dump)


def _make_single_frame_opener(read_file: Callable[[Path], StoredFrame]) -> _Opener:
    return lambda path, _sensor: FrameReader(1, lambda _index: read_file(path))


_OPENERS: dict[str, _Opener] = {
    ".png": _make_single_frame_opener(read_png),
    ".tif": open_tiff_reader,
    ".tiff": open_tiff_reader,
    ".pgm": _make_single_frame_opener(read_pgm),
    ".npy": open_npy,
    ".bmp": open_bmp,
}


def build_frame_from_array(
    pixels: np.ndarray, sensor: Sensor, source: object = "array"
) -> RawFrame:
    """Convert an array to an upright RGGB `RawFrame`.

    Args:
        pixels: (H, W) counts, four planes as (H/2, W/2, 4) or (4, H/2, W/2), the uint8 bytes
            of a camera buffer, or three channels if `sensor.layout` is RGB.
        sensor: the sensor config.
        source: the name to use in error messages.

    Raises:
        RawError: if `pixels` is not one frame, or `sensor` does not match it.
    """
    if sensor.override_camera:
        raise RawError(f"{source}: requires a sensor config without `override_camera`")
    return _build_frame(source, extract_array_counts(source, pixels, sensor), sensor)


def _build_frame(source: object, pixels: np.ndarray, sensor: Sensor) -> RawFrame:
    """Validate unpacked counts against `sensor`, then crop, linearize, remosaic and orient."""
    validate_frame_size(source, *get_mosaic_shape(source, pixels.shape, sensor))
    pixels = interleave_planes(source, pixels, sensor)
    height, width = pixels.shape
    if (sensor.width or width, sensor.height or height) != (width, height):
        raise RawError(
            f"{source}: is {width}×{height} pixels, but sensor `width` and `height` are "
            f"{sensor.width}×{sensor.height}"
        )
    left, top, right, bottom = sensor.crop or (0, 0, width, height)
    if right > width or bottom > height:
        raise RawError(
            f"{source}: is {width}×{height} pixels, which does not contain sensor `crop` "
            f"{[left, top, right, bottom]}"
        )
    pixels = pixels[top:bottom, left:right]
    validate_frame_size(source, *pixels.shape)
    _validate_value_range(source, pixels, sensor)
    _validate_byte_order(source, pixels, sensor)
    fits_uint16 = pixels.dtype.kind == "u" and pixels.itemsize <= 2
    pixels = np.asarray(pixels, np.uint16 if fits_uint16 else np.float32)
    black: Any = np.roll(np.reshape(sensor.black, (2, 2)), (top, left), (0, 1)).ravel().tolist()
    white = sensor.white
    layout = "RGGB" if sensor.layout == RGB_LAYOUT else sensor.layout
    color_filter, layout = BROADBAND_PATTERNS.get(layout, (None, layout))
    if layout != "mono":
        layout = shift_layout(layout, top, left)
    color_matrix = sensor.color_matrix
    if sensor.knees:
        pixels = decompand_counts(pixels, sensor.knees)
        *black, white = decompand_counts([*black, white], sensor.knees).tolist()
    if layout in REMOSAIC_PATTERNS:
        pixels, black_level = remosaic(source, pixels, layout, black)
        layout = "RGGB"
        black = [black_level] * 4
    elif color_filter:
        color_matrix = color_matrix or color_filter.color_matrix
        # White balance estimation covers only the range of gains that Bayer sensors have.
        if not sensor.white_balance:
            gains = [color_filter.gains["RGB".index(color)] for color in layout]
            pixels = _apply_site_gains(pixels, gains, black, white)
    frame = build_upright_frame(
        source,
        pixels,
        layout,
        black,
        white,
        ORIENTATION_TO_FLIP[sensor.orientation],
        white_balance=sensor.white_balance,
        color_matrix=color_matrix,
        noise=sensor.noise,
    )
    return replace(frame, layout=_FRAME_LAYOUT_NAMES.get(sensor.layout, sensor.layout))


def _apply_site_gains(
    pixels: np.ndarray, gains: list[float], black: list[float], white: float
) -> np.ndarray:
    """Return (H, W) float32 counts with each site's gain applied, clipped at `white`."""
    pixels = pixels.astype(np.float32)
    for (row, column), gain, black_level in zip(SITES, gains, black, strict=True):
        if gain != 1:
            plane = pixels[row::2, column::2]
            np.minimum((plane - black_level) * gain + black_level, white, out=plane)
    return pixels


def _validate_byte_order(source: object, pixels: np.ndarray, sensor: Sensor) -> None:
    bytes_per_pixel = 3 if sensor.packing == "uint24" else pixels.itemsize
    if pixels.dtype.kind == "u" and has_swapped_bytes(pixels, bytes_per_pixel):
        other_order = "big" if sensor.byte_order == "little" else "little"
        raise RawError(
            f"{source}: is a much smoother image with each pixel's bytes reversed; set "
            f"`byte_order: {other_order}` for a dump, or swap the bytes of an array or image file"
        )


def _validate_value_range(source: object, pixels: np.ndarray, sensor: Sensor) -> None:
    """Raise if the range of `pixels` is inconsistent with `sensor.black` or `sensor.white`."""
    min_value = float(pixels.min())
    max_value = float(pixels.max())
    if not (abs(min_value) < 1e12 and abs(max_value) < 1e12):
        raise RawError(f"{source}: contains NaN, infinity or values beyond ±1e12")
    is_float = pixels.dtype.kind == "f"
    full_range = 2 ** math.ceil(math.log2(max(sensor.white, 1) + 1))
    if max_value >= full_range * (4 if is_float else 1):
        max_white = 2 ** PACKINGS[sensor.packing].bits - 1 if sensor.packing else 0
        shift_hint = (
            f" ({max_white} for samples in the high bits)" if max_value <= max_white else ""
        )
        raise RawError(
            f"{source}: values reach {max_value:g}, but sensor `white` is {sensor.white:g}; "
            f"check `white`{shift_hint}, `packing` and `byte_order`"
        )
    if is_float and 0 < max_value <= 1 and sensor.white >= 255:
        raise RawError(
            f"{source}: values are in the range 0–1, but sensor `white` is {sensor.white:g}; "
            "set `black: 0` and `white: 1`"
        )
    # A dark frame's noise surrounds the black level. A constant frame is a dropped or blank one.
    if min_value < max_value < (black := float(np.min(sensor.black))) / 2:
        raise RawError(
            f"{source}: values reach only {max_value:g}, but sensor `black` is {black:g}; give "
            "`black` in stored counts, or 0 if it was already subtracted"
        )
    if not is_float and sensor.white > np.iinfo(pixels.dtype).max:
        raise RawError(
            f"{source}: {8 * pixels.itemsize}-bit data cannot reach the sensor's `white` of "
            f"{sensor.white:g}; check whether it was saved with too few bits"
        )
