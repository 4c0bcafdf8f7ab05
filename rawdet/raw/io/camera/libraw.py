"""Decoding of camera files with LibRaw."""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import rawpy

from rawdet.raw.cfa import REMOSAIC_PATTERNS, get_cell_channels
from rawdet.raw.color import compute_srgb_from_camera, parse_color_matrix, parse_white_balance
from rawdet.raw.frame import MAX_FRAME_PIXELS, SITES, Box, RawFrame, validate_frame_size
from rawdet.raw.io.camera.header import CameraHeader, read_camera_header
from rawdet.raw.io.decoder_isolation import filter_decoder_stderr, run_in_new_thread
from rawdet.raw.io.dng.corrections import StoredImage, apply_dng_corrections
from rawdet.raw.io.dng.opcodes import UnsupportedOpcodeError
from rawdet.raw.io.dng.writer import MIN_DNG_SIZE
from rawdet.raw.orientation import (
    BAYER_PATTERNS,
    ORIENTATION_TO_FLIP,
    build_upright_frame,
    correct_pixel_aspect,
)
from rawdet.utils.errors import RawError, wrap_errors

_PANASONIC_BLOCK_BYTES = 0x4000
_SAMPLES_PER_AXIS = 32
_PARSE_ERRORS = (ValueError, IndexError, ArithmeticError, struct.error, zlib.error)
_LINEAR_DNG_HINT = "convert it to a linear (demosaiced) DNG with Adobe DNG Converter"


@contextmanager
def open_camera_file(path: Path, orientation: int | None = None) -> Iterator[RawFrame]:
    """Decode a camera file, and yield it as an upright RGGB frame.

    The mosaic may be a view of LibRaw's buffer, so it is valid only inside the block.

    Args:
        path: the file.
        orientation: an EXIF orientation that replaces the file's.

    Raises:
        RawError: if the file is damaged or unsupported.
    """
    with rawpy.RawPy() as raw:
        with (
            wrap_errors(path, "unsupported RAW file", RuntimeError, rawpy.LibRawError),
            wrap_errors(
                path, "damaged header; copy the file again from its source", *_PARSE_ERRORS
            ),
        ):
            header = read_camera_header(path)
            _validate_header(path, header)
            _unpack_file(raw, path, header)
            flip = ORIENTATION_TO_FLIP[orientation] if orientation else raw.sizes.flip
            frame = _build_frame(raw, path, header, flip)
        yield frame


def _validate_header(path: Path, header: CameraHeader) -> None:
    if header.pixel_count > MAX_FRAME_PIXELS:
        raise RawError(
            f"{path}: its header declares {header.pixel_count // 10**6} MP, "
            f"above the limit of {MAX_FRAME_PIXELS // 10**6} MP"
        )
    if header.unsupported_codec:
        codec, converter = header.unsupported_codec
        raise RawError(
            f"{path}: is compressed with {codec}, which LibRaw cannot decode; "
            f"convert it to a standard DNG with {converter}"
        )
    if header.frame_count > 1:
        raise RawError(
            f"{path}: contains {header.frame_count} frames, expected one; save each frame as a "
            "separate file"
        )
    if not header.dng_tags:
        return
    if feature := header.dng_tags.find_unsupported_feature():
        raise RawError(f"{path}: {feature} is not supported; {_LINEAR_DNG_HINT}")
    height, width = header.dng_tags.shape[:2]
    if 0 < min(height, width) < MIN_DNG_SIZE:
        raise RawError(
            f"{path}: {width}×{height} pixels is too small for LibRaw, which requires at least "
            f"{MIN_DNG_SIZE}×{MIN_DNG_SIZE}"
        )


def _unpack_file(raw: rawpy.RawPy, path: Path, header: CameraHeader) -> None:
    """Open the file in `raw`, and decode its pixel data."""
    truncation_error = RawError(
        f"{path}: truncated or damaged RAW file; copy it again from its source"
    )
    file_size = path.stat().st_size
    if header.data_end_offset > file_size:
        raise truncation_error
    try:
        with filter_decoder_stderr():
            open_libraw_file(raw, path)
            sizes = raw.sizes
            validate_frame_size(path, sizes.raw_height, sizes.raw_width)
            if header.has_panasonic_blocks:
                # LibRaw reports no error for a short last block, and fills it with stale bytes.
                pixel_count = sizes.raw_height * sizes.raw_width
                block_count = -(-pixel_count * 8 // 7 // _PANASONIC_BLOCK_BYTES)
                if header.data_end_offset + block_count * _PANASONIC_BLOCK_BYTES > file_size:
                    raise truncation_error
            run_in_new_thread(raw.unpack)
    except (rawpy.LibRawIOError, rawpy.LibRawDataError) as error:
        raise truncation_error from error
    except (rawpy.LibRawFileUnsupportedError, rawpy.LibRawTooBigError) as error:
        raise RawError(
            f"{path}: not a RAW format that this LibRaw version reads, or its header is damaged; "
            "for a new camera, upgrade rawpy or convert the file with Adobe DNG Converter"
        ) from error


def open_libraw_file(raw: rawpy.RawPy, path: Path) -> None:
    if os.fsencode(path) == str(path).encode(errors="replace"):
        raw.open_file(str(path))
    else:  # rawpy accepts only UTF-8 file names
        with path.open("rb") as file:
            raw.open_buffer(file)


def _build_frame(raw: rawpy.RawPy, path: Path, header: CameraHeader, flip: int) -> RawFrame:
    sizes = raw.sizes
    tags = header.dng_tags
    if raw.raw_image_visible.shape[:2] != (sizes.height, sizes.width):
        raise RawError(
            f"{path}: diagonal (Super CCD) sensors are not supported; {_LINEAR_DNG_HINT}"
        )
    image, filter_name = _extract_visible_image(raw, path, header)
    image.black = image.convert_to_bayer(path, image.black)
    black = max(image.black)
    white = image.white
    saturation = min(raw.camera_white_level_per_channel or [0])
    noise = tags.get_noise_profile() if tags and not image.is_rescaled else None
    if noise and image.pixels.dtype.kind == "u" and white > black:
        quantization_variance = 1 / 12 / (white - black) ** 2
        noise = (noise[0], noise[1] + quantization_variance)
    frame = build_upright_frame(
        path,
        image.pixels if image.pixels.shape[2] > 1 else image.pixels[..., 0],
        image.layout,
        image.black,
        white,
        flip,
        _compute_camera_crops(sizes, header, *image.pixels.shape[:2]),
        saturation=float(saturation) if (white + black) / 2 < saturation < white else None,
        noise=noise,
        lens_warp=image.lens_warp,
        has_turned_crop=tags is not None and tags.xmp_crop == (),
        **_compute_color_metadata(raw, header, image.layout),
    )
    frame = replace(frame, layout=filter_name or frame.layout)
    _validate_white_level(path, frame)
    is_transposed = flip & 4
    pixel_aspect = 1 / sizes.pixel_aspect if is_transposed else sizes.pixel_aspect
    return correct_pixel_aspect(path, frame, pixel_aspect)


def _extract_visible_image(
    raw: rawpy.RawPy, path: Path, header: CameraHeader
) -> tuple[StoredImage, str | None]:
    """Return the corrected visible area, and its filter's name if Quad Bayer or X-Trans."""
    sizes = raw.sizes
    tags = header.dng_tags
    top = sizes.top_margin
    left = sizes.left_margin
    bottom = top + sizes.height
    right = left + sizes.width
    if tags:
        # LibRaw rounds odd margins up, but DNG tags are relative to the exact ActiveArea.
        active_top, active_left = tags.get("ActiveArea", (0, 0))[:2].tolist()
        if top == active_top + 1:
            top -= 1
        if left == active_left + 1:
            left -= 1
    visible_area = (slice(top, bottom), slice(left, right))
    quad_layout = tags.get_quad_bayer_layout() if tags else None
    if quad_layout:
        layout = quad_layout
        color_indices = get_cell_channels(quad_layout).ravel().tolist()
    else:
        layout, color_indices = _read_layout(raw, path, top, left)
    channel_black = raw.black_level_per_channel
    site_black = [channel_black[index] for index in color_indices]
    pixels = np.atleast_3d(raw.raw_image)[..., : 3 if layout == "linear" else 1]
    image = StoredImage(pixels, layout, site_black, raw.white_level)
    if tags:
        try:
            apply_dng_corrections(image, path, tags, visible_area)
        except UnsupportedOpcodeError as error:
            raise RawError(
                f"{path}: requires {error}, which is not supported; {_LINEAR_DNG_HINT}"
            ) from error
        if tags.is_float:
            # `run_isp` recognizes non-integer data by a white level of 1.
            image.pixels /= np.float32(image.white)
            image.black = [level / image.white for level in image.black]
            image.white = 1.0
    elif header.is_phase_one:
        image.pixels = _calibrate_phase_one(raw, layout)
        image.black = [0.0] * 4
    else:
        image.pixels = pixels[visible_area]
        # LibRaw scales an 8-bit scan to 16 bits, but does not scale its white level.
        if image.white == 0xFF and image.pixels.max() > 0xFF:
            image.white = 0xFFFF
    return image, REMOSAIC_PATTERNS.get(layout)


def _calibrate_phase_one(raw: rawpy.RawPy, layout: str) -> np.ndarray:
    """Return (H, W, 1) counts with black subtracted and the flat field applied.

    LibRaw applies Phase One calibration only in `postprocess`, so the result is mosaicked again.
    """
    identity_params = rawpy.Params(
        demosaic_algorithm=rawpy.DemosaicAlgorithm.LINEAR,
        output_color=rawpy.ColorSpace.raw,
        output_bps=16,
        gamma=(1, 1),
        no_auto_scale=True,
        no_auto_bright=True,
        user_flip=0,
    )
    image = run_in_new_thread(lambda: raw.postprocess(identity_params))
    if layout == "mono":
        return image[..., :1]
    for (row, column), color in zip(SITES, layout, strict=True):
        site_pixels = image[row::2, column::2]
        site_pixels[..., 0] = site_pixels[..., "RGB".index(color)]
    return image[..., :1]


def _read_layout(raw: rawpy.RawPy, path: Path, top: int, left: int) -> tuple[str, list[int]]:
    """Return the layout of the cell at (`top`, `left`), and LibRaw's color index of each site."""
    if raw.num_colors == 1:
        return "mono", [0] * 4
    pattern = raw.raw_pattern
    color_letters = raw.color_desc.decode("latin-1")
    if color_letters.startswith("RYB"):  # RYYB: the file's color matrix converts yellow to green
        color_letters = "RGBG"
    if pattern is None and color_letters.startswith("RGB"):
        return "linear", [0, 1, 1, 2]
    if pattern is not None and pattern.shape == (6, 6):
        # `pattern` is unreliable here: LibRaw reads out of bounds if a margin exceeds six.
        indices = [raw.raw_color(top + y, left + x) for y, x in np.ndindex(6, 6)]
        layout = "".join(color_letters[index : index + 1] for index in indices)
        if layout in REMOSAIC_PATTERNS:
            return layout, indices
    if pattern is not None and pattern.shape == (2, 2):
        indices = np.roll(pattern, (top, left), axis=(0, 1)).ravel().tolist()
        layout = "".join(color_letters[index : index + 1] for index in indices)
        if layout in BAYER_PATTERNS:
            return layout, indices
    raise RawError(f"{path}: its {color_letters} color filter is not Bayer, Quad Bayer or X-Trans")


def _validate_white_level(path: Path, frame: RawFrame) -> None:
    # Odd steps sample every site of the cell.
    row_step, column_step = (size // _SAMPLES_PER_AXIS | 1 for size in frame.mosaic.shape)
    median = np.median(frame.mosaic[::row_step, ::column_step])
    if median > 2 * frame.white:
        raise RawError(
            f"{path}: its white level of {frame.white:g} is wrong, since the median pixel value is "
            f"{median:g}; correct a DNG's WhiteLevel with exiftool, or convert other formats to DNG"
        )


def _compute_color_metadata(raw: rawpy.RawPy, header: CameraHeader, layout: str) -> dict[str, Any]:
    """Return the `white_balance`, `daylight_balance` and `color_matrix` fields of the frame."""
    tags = header.dng_tags
    as_shot_gains = tags.compute_white_balance() if tags else None
    as_shot_gains = as_shot_gains or parse_white_balance(raw.camera_whitebalance)
    daylight_gains = parse_white_balance(raw.daylight_whitebalance)
    if daylight_gains == (1, 1, 1) and layout != "linear":  # LibRaw's value for "unknown"
        daylight_gains = None
    if tags and layout == "linear" and daylight_gains:
        # LibRaw's gains compensate for the planes' unequal ranges, which the frame has equalized.
        black = tags.get("BlackLevel")
        white = np.resize(tags.get("WhiteLevel", (raw.white_level,)), 3)
        plane_ranges = white - (black if len(black) == 3 else 0)
        daylight_gains = parse_white_balance((plane_ranges * daylight_gains).tolist())
    if header.is_white_balanced or (header.is_linear_data_white_balanced and layout == "linear"):
        if as_shot_gains and daylight_gains:
            relative_gains = np.divide(daylight_gains, as_shot_gains)
            daylight_gains = parse_white_balance(relative_gains.tolist())
        else:
            daylight_gains = None
        as_shot_gains = (1.0, 1.0, 1.0)
    matrix = parse_color_matrix(raw.color_matrix[:, :3].astype(np.float64))
    matrix = matrix or compute_srgb_from_camera(raw.rgb_xyz_matrix[:3].astype(np.float64))
    return {
        "white_balance": as_shot_gains,
        "daylight_balance": daylight_gains,
        "color_matrix": matrix,
    }


def _compute_camera_crops(
    sizes: rawpy.ImageSizes, header: CameraHeader, height: int, width: int
) -> list[Box]:
    """Return the valid crops in stored pixels of the visible area, with the user's crop first."""
    crops = header.dng_tags.compute_crops(height, width) if header.dng_tags else []
    if not crops and sizes.crop_width:
        x = sizes.crop_left_margin - sizes.left_margin
        y = sizes.crop_top_margin - sizes.top_margin
        crops = [(x, y, x + sizes.crop_width, y + sizes.crop_height)]
    return [
        box for box in crops if 0 <= box[0] < box[2] <= width and 0 <= box[1] < box[3] <= height
    ]
