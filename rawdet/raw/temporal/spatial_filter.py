"""Spatial smoothing around moving objects, where a merged frame is noisier than elsewhere.

A detector copes with uniform noise and with blur, but misses an object that is covered by a patch
of noise on a clean background.
"""

from __future__ import annotations

import cv2
import numpy as np

from rawdet.raw.temporal.alignment import blur_image, pool_image
from rawdet.raw.temporal.planes import compute_luma, pack_planes

_NEIGHBORHOOD_SIZE = 15  # in blocks
_FULL_EXCESS_VARIANCE = 0.008
# Sigmas in pixels at an SNR of 1. Luma's is proportional to 1/√SNR, chroma's to 1/SNR.
_LUMA_SIGMA = 2.0
_CHROMA_SIGMA = 12.0
# In standard deviations of the noise. Larger differences are signal, and are not smoothed.
_LUMA_LIMIT = 2.0
_CHROMA_LIMIT = 1.5
_MIN_SNR = 0.7


def compute_smoothing_weight(variance: np.ndarray) -> np.ndarray:
    """Return (h, w) weights that are 1 around blocks of unusually high `variance`, and else 0."""
    typical_variance = float(np.median(variance[::4, ::4]))
    excess = _blur_twice(np.maximum(variance - 2 * typical_variance, 0), _NEIGHBORHOOD_SIZE)
    return (excess / _FULL_EXCESS_VARIANCE).clip(0, 1)


def smooth_planes(planes: np.ndarray, noise_std: float, snr: float) -> np.ndarray:
    """Low-pass filter luma slightly and chroma strongly, preserving high-contrast detail.

    Args:
        planes: (H/2, W/2, 4) float32 linear R, G, G and B.
        noise_std: the standard deviation of one frame's noise in the mid-tones.
        snr: one frame's signal-to-noise ratio in the mid-tones.
    """
    scale = max(snr, _MIN_SNR) ** -0.5
    height, width = planes.shape[:2]
    luma = compute_luma(planes)
    correction = blur_image(luma, _LUMA_SIGMA * scale / 2) - luma
    luma += correction.clip(-_LUMA_LIMIT * noise_std, _LUMA_LIMIT * noise_std)

    blocks = pool_image(planes, 2)
    # Chroma is relative to the frame's mean color, since the planes are not white-balanced.
    mean_color = np.maximum(cv2.mean(blocks), noise_std / 10)
    mean_color /= mean_color.mean()
    chroma: np.ndarray = cv2.transform(blocks, np.eye(4) - mean_color[:, None] / 4)
    weak_chroma = chroma.clip(-_CHROMA_LIMIT * noise_std, _CHROMA_LIMIT * noise_std)
    size = 2 * round(_CHROMA_SIGMA * scale**2 * 0.3) + 1
    # Averaging chroma relative to brightness keeps the color of a bright area out of a dark one.
    brightness = pool_image(luma, 2).clip(0, 2 * snr * noise_std) + noise_std / 2
    brightness /= _blur_twice(brightness, size)
    chroma += _blur_twice(weak_chroma, size) * cv2.merge([brightness] * 4) - weak_chroma

    luma_planes = pack_planes(cv2.resize(luma, (2 * width, 2 * height)))
    smoothed: np.ndarray = cv2.transform(luma_planes, np.diag(mean_color))
    smoothed += cv2.resize(chroma, (width, height))
    return smoothed


def _blur_twice(image: np.ndarray, size: int) -> np.ndarray:
    """Approximate a Gaussian filter of sigma 0.41 `size`, at a cost that does not depend on it."""
    return cv2.blur(cv2.blur(image, (size, size)), (size, size))
