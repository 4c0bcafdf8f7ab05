"""A causal, motion-compensated running mean of a sequence's frames, on the four Bayer planes.

It is a Kalman filter at each pixel. The history is aligned to the new frame, and any residual that
the noise model does not explain counts as error of the history, which raises the new frame's
weight. Motion, residuals and weights are computed on *blocks* of 4×4 pixels. The output, but not
the history, is then smoothed spatially around moving objects.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from rawdet.raw.frame import RawFrame
from rawdet.raw.noise import fit_block_noise, measure_blocks
from rawdet.raw.resampling import ResamplePlan, compute_window_shape
from rawdet.raw.temporal.alignment import (
    blur_image,
    compose_motion,
    estimate_global_motion,
    estimate_local_motion,
    is_same_scene,
    pool_image,
    scale_transform,
    warp_affine,
    warp_by_flow,
)
from rawdet.raw.temporal.planes import blend_planes, compute_luma, pack_planes, unpack_planes
from rawdet.raw.temporal.spatial_filter import compute_smoothing_weight, smooth_planes
from rawdet.raw.temporal.temporal_noise import measure_unpredictable_variance

_CLEAN_SNR = 20.0  # in the mid-tones; a frame above it is not merged
_MIN_TEXTURE_SNR = 5.0  # texture alone does not lower the measured SNR below this
# The measured noise is texture if earlier frames predict all but this fraction of its variance,
# and the rest leaves this SNR. The rest includes aliasing, so the true SNR is higher.
_MAX_TEXTURE_NOISE_FRACTION = 0.6
_MIN_TEMPORAL_SNR = 12.0
_TARGET_SNR = 30.0  # limits the length of the mean, since each alignment blurs slightly
_MAX_FRAME_COUNT = 16.0  # the reciprocal of the new frame's minimum weight
_MIN_SIZE = 64  # in pixels; in a smaller frame, a cut cannot be told from motion
_MAX_SIZE = 65_000  # the limit of `cv2.remap`, for planes of half this size
_SAMPLED_BLOCKS_PER_AXIS = 16
_BLOCK_PIXEL_COUNT = 16
_THUMBNAIL_SIZE = 56
_GAIN_GRID_SIZE = 12
_NO_HISTORY_VARIANCE = 1e3
# Orthogonal combinations of R, G, G and B with equal noise: luma and two chroma components.
_OPPONENT_FROM_PLANES = np.array([[1, 1, 1, 1], [2**0.5, 0, 0, -(2**0.5)], [1, -1, -1, 1]]) / 4
# The opponent component, the Gaussian sigma in blocks, and the threshold in noise variances.
_RESIDUAL_TESTS = ((0, 0.0, 12.0), (0, 1.0, 3.0), (1, 2.0, 7.0), (2, 2.0, 7.0))
_CHI_SQUARED_MEDIAN = 0.455
_MAX_NOISE_EXCESS = 3.0
_MISMATCH_WEIGHT = 6.0
_MISMATCH_SIGMA = 1.5  # in blocks
# Around moving objects, the new frame's share of the output is the SNR over this value.
_UNSMOOTHED_SNR = 12.0
_MIN_NEW_FRAME_WEIGHT = 0.12


class NoiseLevel(NamedTuple):
    """The noise of a resampled frame, whose variance at linear level x is slope·x + offset.

    Attributes:
        slope: the shot noise gain.
        offset: the read noise variance.
        mid_tone: the frame's typical linear level.
        snr: the signal-to-noise ratio at `mid_tone`.
    """

    slope: float
    offset: float
    mid_tone: float
    snr: float

    def compute_variance[Level: (float, np.ndarray)](self, level: Level) -> Level:
        """Return the variance of one pixel at the non-negative linear `level`."""
        return self.slope * level + self.offset


class MergeHistory(NamedTuple):
    """The merge of the frames so far. Its arrays are never modified.

    Attributes:
        planes: (H/2, W/2, 4) float32 linear R, G, G and B.
        variance: (H/4, W/4) float32 noise variance, as a multiple of that of the last frame.
        noise: the fields of the last frame's `NoiseLevel`.
    """

    planes: np.ndarray
    variance: np.ndarray
    noise: np.ndarray


class MergeResult(NamedTuple):
    """The result of `merge_frame`.

    Attributes:
        plan: an identity plan of the merged frame, or the input plan if nothing was merged.
        variance_scale: as in `PreprocessedFrame`, or None if nothing was merged.
        history: the history for the next frame, or None after a clean frame.
        is_cut: whether the history was discarded because it shows another scene.
    """

    plan: ResamplePlan
    variance_scale: np.ndarray | None = None
    history: MergeHistory | None = None
    is_cut: bool = False


def merge_frame(plan: ResamplePlan, history: MergeHistory | None) -> MergeResult:
    """Merge the resampled frame of `plan` with `history`, unless the frame is clean."""
    noise = _measure_noise_level(plan)
    if noise is None or noise.snr >= _CLEAN_SNR:
        return MergeResult(plan)
    frame = plan.resample()
    planes = pack_planes(frame.linear())
    if not math.isfinite(sum(cv2.sumElems(planes))):
        return MergeResult(plan)
    blocks = pool_image(planes, 2)
    alignment = None
    if history and history.planes.shape == planes.shape:
        alignment = _align_history(blocks, pool_image(history.planes, 2), noise)
    first_history = MergeHistory(planes, np.ones(blocks.shape[:2], np.float32), np.array(noise))
    if history is None or alignment is None:
        return MergeResult(plan, None, first_history, is_cut=history is not None)

    flow, gain = alignment
    plane_size = planes.shape[1::-1]
    plane_flow = cv2.resize(2 * flow, plane_size)
    if noise.snr > _MIN_TEXTURE_SNR and not _has_stated_noise(plan.frame):
        residuals = measure_unpredictable_variance(planes, history.planes, plane_flow)
        if _is_texture(frame, noise, *residuals):
            return MergeResult(plan, None, first_history)
    merged = warp_by_flow(history.planes, plane_flow)
    merged *= gain
    previous_noise = NoiseLevel(*history.noise.tolist())
    variance_ratio = gain**2 * previous_noise.compute_variance(noise.mid_tone / gain)
    variance_ratio /= noise.compute_variance(noise.mid_tone)
    variance = _warp_variance(history.variance * variance_ratio, flow)
    error = variance + _estimate_mismatch(blocks, pool_image(merged, 2), variance, noise)
    min_weight = max(1 / _MAX_FRAME_COUNT, (noise.snr / _TARGET_SNR) ** 2)
    weight = np.maximum(1 - 1 / (1 + error), min_weight)
    variance = (1 - weight) ** 2 * variance + weight**2
    merged = blend_planes(merged, planes, weight)

    # A share of the new frame keeps the noise uniform and white, as a front-end expects it.
    new_frame_weight = float(np.clip(noise.snr / _UNSMOOTHED_SNR, _MIN_NEW_FRAME_WEIGHT, 1))
    smoothed = smooth_planes(merged, noise.compute_variance(noise.mid_tone) ** 0.5, noise.snr)
    cv2.addWeighted(smoothed, 1 - new_frame_weight, planes, new_frame_weight, 0, smoothed)
    smoothing_weight = compute_smoothing_weight(variance)
    mosaic = unpack_planes(blend_planes(merged, smoothed, smoothing_weight), plan.shape)
    output_variance = variance + smoothing_weight * (new_frame_weight**2 - variance)
    frame = replace(frame, mosaic=mosaic, black=(0.0,) * 4, white=1.0, saturation=None, noise=None)
    return MergeResult(
        ResamplePlan(frame, plan.window, plan.shape),
        cv2.resize(output_variance / _measure_apparent_variance(frame, noise), plane_size),
        MergeHistory(merged, variance, np.array(noise)),
    )


def _measure_noise_level(plan: ResamplePlan) -> NoiseLevel | None:
    """Return the noise of the resampled frame, or None if the frame is not to be merged.

    It is measured before the interpolation, which correlates noise. A stated noise model only tells
    texture from moderate noise, since a sensor config does not follow the camera's gain.
    """
    if min(*plan.shape, *plan.frame.mosaic.shape) < _MIN_SIZE or max(plan.shape) > _MAX_SIZE:
        return None
    level, variance = measure_blocks(plan.frame, _SAMPLED_BLOCKS_PER_AXIS)
    if not 0 < variance.max() < np.inf:
        return None
    slope, offset = fit_block_noise(level, variance)
    level = level.clip(min=0)
    # In a clean frame the fit follows the texture, which the smoothest blocks do not have.
    ratios = np.sort((variance / (slope * level + offset))[variance > 0])
    noise_fraction = min(1.0, 1.7 * float(ratios[len(ratios) // 100]))
    pixel_ratio = math.prod(plan.shape) / math.prod(compute_window_shape(plan.frame, plan.window))
    slope *= abs(pixel_ratio)
    offset *= abs(pixel_ratio)
    mid_tone = float(np.sqrt(level).mean() ** 2)
    snr = mid_tone / math.sqrt(noise_fraction * (slope * mid_tone + offset))
    if plan.frame.noise and _has_stated_noise(plan.frame) and snr > _MIN_TEXTURE_SNR:
        stated_variance = plan.frame.noise[0] * mid_tone + plan.frame.noise[1]
        stated_variance *= abs(pixel_ratio) / min(plan.frame.samples)
        if mid_tone**2 >= _CLEAN_SNR**2 * stated_variance:
            return None
    return NoiseLevel(slope, offset, mid_tone, snr)


def _has_stated_noise(frame: RawFrame) -> bool:
    return frame.noise is not None and not frame.is_noise_measured


def _is_texture(
    frame: RawFrame, noise: NoiseLevel, level: np.ndarray, variance: np.ndarray
) -> bool:
    """Return whether `noise` is mostly texture, by a result of `measure_unpredictable_variance`."""
    if not len(level):
        return False
    # The lower quartile excludes moving objects.
    fraction = float(np.quantile(variance / noise.compute_variance(level.clip(min=0)), 0.25))
    fraction /= min(1.0, _measure_apparent_variance(frame, noise))
    max_variance = fraction * noise.compute_variance(noise.mid_tone)
    is_clean = noise.mid_tone**2 >= _MIN_TEMPORAL_SNR**2 * max_variance
    return is_clean and fraction < _MAX_TEXTURE_NOISE_FRACTION


def _measure_apparent_variance(frame: RawFrame, noise: NoiseLevel) -> float:
    """Return the variance that a front-end measures in the resampled `frame`, relative to `noise`.

    It is below the true variance wherever interpolation has correlated the noise.
    """
    level, variance = measure_blocks(frame, _SAMPLED_BLOCKS_PER_AXIS // 2)
    ratios = np.sort(variance / noise.compute_variance(level.clip(min=0)))
    ratios = ratios[ratios > 1e-6]  # clipped blocks have no noise
    return float(ratios[len(ratios) // 3]) if len(ratios) else 1.0


def _align_history(
    blocks: np.ndarray, history_blocks: np.ndarray, noise: NoiseLevel
) -> tuple[np.ndarray, float] | None:
    """Return the flow in blocks to the history and the history's gain, or None at a cut."""
    luma = compute_luma(blocks)
    history_luma = compute_luma(history_blocks)
    current = _stabilize_variance(luma, noise)
    factor = max(1, round(math.sqrt(luma.size * 4 / 3) / _THUMBNAIL_SIZE))
    thumbnail = pool_image(current, factor)
    previous = _stabilize_variance(history_luma * _estimate_gain(luma, history_luma), noise)
    transform = estimate_global_motion(thumbnail, pool_image(previous, factor))
    transform = scale_transform(transform, factor)
    history_luma = warp_affine(history_luma, transform)
    gain = _estimate_gain(luma, history_luma)
    previous = _stabilize_variance(history_luma * gain, noise)
    if gain <= 0 or not is_same_scene(thumbnail, pool_image(previous, factor), factor**-2):
        return None
    return compose_motion(transform, estimate_local_motion(current, previous)), gain


def _stabilize_variance(luma: np.ndarray, noise: NoiseLevel) -> np.ndarray:
    """Apply the generalized Anscombe transform, after which a block's noise has unit variance."""
    std = np.sqrt(np.maximum(noise.compute_variance(luma), noise.offset / 4))
    return luma * (2 * _BLOCK_PIXEL_COUNT**0.5) / (std + noise.offset**0.5)


def _estimate_gain(luma: np.ndarray, history_luma: np.ndarray) -> float:
    """Return the ratio of two images as a weighted median over regions, or 0 if it is undefined."""
    factor = max(1, min(luma.shape) // _GAIN_GRID_SIZE)
    current, previous = (pool_image(image, factor).ravel() for image in (luma, history_luma))
    is_lit = previous > 0
    if not is_lit.any():
        return 0.0
    ratios = current[is_lit] / previous[is_lit]
    order = ratios.argsort()
    cumulative_weight = np.sqrt(previous[is_lit][order]).cumsum()
    return float(ratios[order[cumulative_weight.searchsorted(cumulative_weight[-1] / 2)]])


def _warp_variance(variance: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Warp the history's `variance`. What enters the frame has no history."""
    return cv2.remap(  # type: ignore[call-overload, no-any-return]
        variance,
        flow,
        None,
        cv2.INTER_NEAREST | cv2.WARP_RELATIVE_MAP,
        borderMode=cv2.BORDER_CONSTANT,
        borderValue=_NO_HISTORY_VARIANCE,
    )


def _estimate_mismatch(
    blocks: np.ndarray, history_blocks: np.ndarray, variance: np.ndarray, noise: NoiseLevel
) -> np.ndarray:
    """Return the aligned history's error beyond its noise, in units of the new frame's variance.

    Args:
        blocks: (h, w, 4) block means of the new frame.
        history_blocks: (h, w, 4) block means of the aligned history.
        variance: (h, w), as in `MergeHistory`.
        noise: the noise of the new frame.
    """
    level = np.maximum(cv2.blur(compute_luma(blocks), (3, 3)), 0)
    std = np.sqrt(noise.compute_variance(level) / _BLOCK_PIXEL_COUNT)
    difference = cv2.transform(blocks - history_blocks, _OPPONENT_FROM_PLANES)
    residuals = [component / std for component in cv2.split(difference)]
    expected_variance = 1 + np.minimum(variance, 1)
    excess = np.zeros_like(variance)
    for component, sigma, threshold in _RESIDUAL_TESTS:
        residual = blur_image(residuals[component], sigma) if sigma else residuals[component]
        energy = residual**2
        noise_energy = expected_variance / max(1, 4 * np.pi * sigma**2)
        # Row noise and other correlated noise exceed the model throughout the frame.
        typical_ratio = np.median(energy[::3, ::3] / noise_energy[::3, ::3]) / _CHI_SQUARED_MEDIAN
        noise_energy *= min(max(float(typical_ratio), 1), _MAX_NOISE_EXCESS)
        excess += np.maximum(energy - threshold * noise_energy, 0)
    mismatch = _MISMATCH_WEIGHT * blur_image(np.minimum(excess, 1e6), _MISMATCH_SIGMA)
    # The quadratic term makes the ghost of an object fade as its contrast grows.
    return mismatch * (1 + mismatch)
