"""Measurements of a mosaic that decide which tiles are worth a forward pass."""

from __future__ import annotations

import math
from dataclasses import replace

import cv2
import numpy as np

from rawdet.detectors.tiling.pyramid import plan_tiles
from rawdet.raw.frame import SITES, Box, RawFrame
from rawdet.raw.noise import fit_block_noise, measure_blocks

_PATCH_SHAPE = (1024, 1024)  # bounds the memory for a tile of a coarse level
_MIN_PEAK_SIGMAS = 6.0
_MIN_CONTRAST = 0.02  # relative to the mean level; above the shading of a clear sky
_MAX_BLOCK_CELL_COUNT = 64
_MIN_BLOCK_COUNT = 3  # along each axis, for a second difference
_HIGHLIGHT_QUANTILE = 0.99
_MIN_UNBINNED_SNR = 2.5


def has_structure(frame: RawFrame, box: Box) -> bool:
    """Return whether a region of a mosaic differs anywhere from a smooth gradient plus noise.

    The test is on the peak second difference of block means, for blocks of 4 to 128 pixels, in
    each color and in their mean. One small object therefore counts, however empty the rest is.

    Args:
        frame: a frame of even height and width.
        box: the region, in mosaic pixels.
    """
    left, top, right, bottom = (2 * round(edge / 2) for edge in box)
    region = frame.mosaic[top:bottom, left:right]
    return any(
        _has_structure_in_patch(replace(frame, mosaic=region[patch]))
        for patch in plan_tiles((bottom - top, right - left), _PATCH_SHAPE)
    )


def _has_structure_in_patch(frame: RawFrame) -> bool:
    linear = frame.linear()
    planes = [linear[row::2, column::2] for row, column in SITES]
    if min(planes[0].shape) < 2 * _MIN_BLOCK_COUNT:
        return True
    planes.insert(0, np.mean(planes, 0))
    return any(map(_has_peak, planes))


def _has_peak(plane: np.ndarray) -> bool:
    noise_std = float(np.diff(np.diff(plane, axis=0), axis=1).std()) / 2
    min_amplitude = _MIN_CONTRAST * abs(float(plane.mean()))
    block_length = 1
    while block_length < _MAX_BLOCK_CELL_COUNT and min(plane.shape) >= 2 * _MIN_BLOCK_COUNT:
        block_length *= 2
        half_size = (plane.shape[1] // 2, plane.shape[0] // 2)
        plane = cv2.resize(plane, half_size, interpolation=cv2.INTER_AREA)
        noise_amplitude = _MIN_PEAK_SIGMAS * math.sqrt(6) * noise_std / block_length
        peak = max(np.abs(np.diff(plane, 2, axis)).max() for axis in (0, 1))
        if peak > max(noise_amplitude, min_amplitude, 1e-9):
            return True
    return False


def measure_highlight_snr(frame: RawFrame) -> float:
    """Return one pixel's signal-to-noise ratio in the brightest 1% of `frame`.

    The highlights are used so that a lit subject in a black frame keeps its resolution.
    """
    level, variance = measure_blocks(frame)
    if not variance.max() > 0:
        return math.inf
    slope, offset = fit_block_noise(level, variance)
    highlight = max(0.0, float(np.quantile(level, _HIGHLIGHT_QUANTILE)))
    return highlight / math.sqrt(slope * highlight + offset)


def select_binning(snr: float, max_factor: float) -> int:
    """Return the power of two, up to `max_factor`, by which to bin a frame before its front-end.

    Args:
        snr: the result of `measure_highlight_snr`. The denoiser uses more of the signal than
            `downsample` does, so binning is better only when even the highlights are mostly noise.
        max_factor: the factor of the coarsest level.
    """
    binning = 1
    while snr * binning**2 < _MIN_UNBINNED_SNR and 2 * binning <= max_factor:
        binning *= 2
    return binning
