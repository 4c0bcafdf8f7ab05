"""The RGB baselines: LibRaw's image signal processor (ISP), local tone mapping and a denoiser."""

from __future__ import annotations

import io
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import rawpy

from rawdet.raw.color import compute_camera_from_xyz
from rawdet.raw.frame import RawFrame
from rawdet.raw.io.decoder_isolation import run_in_new_thread
from rawdet.raw.io.dng.writer import MIN_DNG_SIZE, write_dng

_FULL_SCALE = 0xFFFF
_BAND_ROWS = 256
_MAX_SAMPLED_CELLS_PER_AXIS = 256
_TARGET_HIGHLIGHT = 1 / 8  # leaves headroom for white balance and the color matrix
# LibRaw's automatic gain is limited to eight stops, and white balance adds one.
_MIN_LIBRAW_HIGHLIGHT = 2**-9

# Denoiser parameters, tuned for DETR's person AP on the training photos at −7 EV.
_TEXTURE_STD = 6.0  # detail up to this level, on a 0 to 255 scale, is not treated as noise
_LUMA_STRENGTH = 0.8
_CHROMA_STRENGTH = 1.0
_INPUT_BLEND_WEIGHT = 0.6

# Tone mapping parameters, tuned for YOLO11n's person AP on the training photos.
_GAIN_MAP_SIZE = 128  # the longer edge, in pixels
_SPATIAL_SIGMA = 4.0  # in pixels of the gain map
_RANGE_SIGMA = 1.5  # in stops
_LOCAL_GAIN_STRENGTH = 0.5  # the fraction of the local log luminance that is removed
_DYNAMIC_RANGE_STOPS = 10  # darker areas get no further gain
_HIGHLIGHT_QUANTILE = 0.995
_HEADROOM = 1.2
_LOG_KNEE = 16.0


def run_isp(frame: RawFrame, as_shot: bool = True, is_tone_mapped: bool = False) -> np.ndarray:
    """Render a frame with the default settings of rawpy's `postprocess`.

    Args:
        frame: the frame to render. If it has no white balance, LibRaw estimates one.
        as_shot: use the as-shot white balance instead of rawpy's default, the daylight one.
        is_tone_mapped: replace LibRaw's automatic gain and gamma curve with `apply_tone_mapping`.

    Returns:
        An (H, W, 3) uint8 RGB image that covers `frame.window`.
    """
    if is_tone_mapped:
        linear = _run_libraw(frame, as_shot, gamma=(1, 1), no_auto_bright=True, output_bps=16)
        return apply_tone_mapping(linear)
    return _run_libraw(frame, as_shot)


def apply_tone_mapping(linear: np.ndarray) -> np.ndarray:
    """Convert (H, W, 3) linear RGB of any scale to uint8, with a local gain and a log curve.

    The gain compresses the bilateral-filtered log luminance, as in Durand and Dorsey (2002).
    """
    height, width = linear.shape[:2]
    scale = min(1.0, _GAIN_MAP_SIZE / max(height, width))
    map_size = (max(1, round(width * scale)), max(1, round(height * scale)))
    rgb = linear.astype(np.float32)
    luminance = cv2.resize(rgb, map_size, interpolation=cv2.INTER_AREA).mean(2)
    highlight = float(np.quantile(luminance, _HIGHLIGHT_QUANTILE)) or float(luminance.max()) or 1.0
    luminance = (luminance / highlight).clip(min=2.0**-_DYNAMIC_RANGE_STOPS)
    base_stops = cv2.bilateralFilter(np.log2(luminance), -1, _RANGE_SIGMA, _SPATIAL_SIGMA)
    gain = np.exp2(-_LOCAL_GAIN_STRENGTH * base_stops)
    gain *= _LOG_KNEE / (_HEADROOM * highlight * np.quantile(gain * luminance, _HIGHLIGHT_QUANTILE))
    rgb *= cv2.resize(gain, (width, height))[..., None]
    return cv2.convertScaleAbs(np.log1p(rgb, out=rgb), None, 255 / np.log1p(_LOG_KNEE))


def _run_libraw(frame: RawFrame, as_shot: bool, **options: Any) -> np.ndarray:
    """Return (H, W, 3) RGB from rawpy's `postprocess`, to which `options` are passed."""
    height, width = frame.mosaic.shape
    is_mono = frame.layout == "mono"
    has_balance = is_mono or bool(frame.white_balance or frame.daylight_balance)
    with rawpy.RawPy() as raw:
        with _encode_dng(frame) as file:
            raw.open_buffer(file)
        run_in_new_thread(raw.unpack)  # also releases the file's bytes
        rgb = run_in_new_thread(
            lambda: raw.postprocess(
                use_camera_wb=as_shot and has_balance, use_auto_wb=not has_balance, **options
            )
        )
    rgb = rgb[:height, :width]
    return rgb[..., [1, 1, 1]] if is_mono else np.ascontiguousarray(rgb)


def _encode_dng(frame: RawFrame) -> io.BytesIO:
    daylight = frame.daylight_balance or frame.white_balance or (1.0, 1.0, 1.0)
    has_color = frame.layout != "mono"
    matrix = frame.color_matrix if frame.color_matrix and has_color else np.eye(3).ravel()
    file = io.BytesIO()
    write_dng(
        file,
        _convert_to_uint16_counts(frame),
        black=(0,) * 4,
        white=_FULL_SCALE,
        white_balance=frame.white_balance or daylight,
        camera_from_xyz=compute_camera_from_xyz(tuple(matrix), daylight),
    )
    file.seek(0)
    return file


def _convert_to_uint16_counts(frame: RawFrame) -> np.ndarray:
    """Return (H, W) uint16 counts with black at 0, padded to LibRaw's minimum size."""
    gain = _compute_digital_gain(frame)
    counts = np.empty(frame.mosaic.shape, np.uint16)
    for top in range(0, len(counts), _BAND_ROWS):
        band = slice(top, top + _BAND_ROWS)
        linear = replace(frame, mosaic=frame.mosaic[band]).linear()
        counts[band] = np.rint((linear * gain).clip(0, 1) * _FULL_SCALE)
    if min(counts.shape) >= MIN_DNG_SIZE:
        return counts
    padding = np.maximum(0, MIN_DNG_SIZE - np.array(counts.shape))
    return np.pad(counts, [(0, count) for count in padding], mode="reflect")


def _compute_digital_gain(frame: RawFrame) -> float:
    """Return the gain for data that is too dark for LibRaw's automatic gain, or exceeds 16 bits.

    LibRaw then exposes for the 99th percentile, so the pixels that this gain clips would be white
    in any case.
    """
    rows, columns = (length // 2 for length in frame.mosaic.shape)
    cells = frame.mosaic[: 2 * rows, : 2 * columns].reshape(rows, 2, columns, 2)
    strides = [-(-count // _MAX_SAMPLED_CELLS_PER_AXIS) for count in (rows, columns)]
    black = np.reshape(frame.black, (2, 1, 2))
    linear = (cells[:: strides[0], :, :: strides[1]] - black) / (frame.white - black)
    highlight = float(np.quantile(linear.max((1, 3)), 0.99))
    fits_16_bits = 0xFF <= frame.white <= _FULL_SCALE  # a lower white level means float data
    if fits_16_bits and highlight >= _MIN_LIBRAW_HIGHLIGHT:
        return 1.0
    return max(1.0, _TARGET_HIGHLIGHT / highlight) if highlight > 1e-12 else 1.0


def denoise_rgb_image(image: np.ndarray) -> np.ndarray:
    """Apply non-local means to an (H, W, 3) uint8 RGB image, scaled to its estimated noise.

    The result is blended with the input, since full denoising lowers a detector's AP below that of
    the noisy image.
    """
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    # Compare pixels two apart, since demosaicing correlates adjacent ones.
    detail = np.abs(np.diff(np.diff(gray[::2, ::2], axis=0), axis=1)) / 2
    noise_std = max(0.0, float(np.median(detail)) / 0.6745 - _TEXTURE_STD) if detail.size else 0.0
    if not noise_std:
        return image
    bgr = cv2.fastNlMeansDenoisingColored(
        image[..., ::-1].copy(),
        None,
        _LUMA_STRENGTH * noise_std,
        _CHROMA_STRENGTH * noise_std,
        5,
        13,
    )
    return cv2.addWeighted(
        image, _INPUT_BLEND_WEIGHT, bgr[..., ::-1].copy(), 1 - _INPUT_BLEND_WEIGHT, 0
    )
