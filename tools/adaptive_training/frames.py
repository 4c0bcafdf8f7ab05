"""Pairs of simulated RAW frames from random sensors, for training the denoiser."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor

from rawdet import RawFrame
from rawdet.raw.bayer import resize
from rawdet.raw.resampling import round_to_even_size
from rawdet.simulation.camera import CAMERA_PRESETS, SimulatedCamera
from rawdet.simulation.defects import Defects
from rawdet.simulation.illumination import Illumination

CROP_SIZE = 256
"""The minimum height and width of a frame."""


@dataclass(frozen=True)
class CaptureSettings:
    """The distribution of the sensors and the light.

    Attributes:
        photon_range: the limits of the log-uniform number of photons at the photo's white.
        max_read_noise: as a fraction of the shot noise at the photo's white.
        downscale_probability: how often the frame is resized, which correlates its noise.
        sample_illumination: maps a photo's shape and a generator to a condition, or None for even
            light.
        target_exponent: the exponent of the illumination in the noise-free frame.
    """

    photon_range: tuple[float, float]
    max_read_noise: float
    downscale_probability: float
    sample_illumination: Callable[[tuple[int, ...], np.random.Generator], Illumination] | None = (
        None
    )
    target_exponent: float = 1.0


def convert_to_tensors(frame: RawFrame) -> tuple[Tensor, Tensor]:
    """Return the `mosaic` and `color` arguments of a front-end, for a batch of one."""
    return torch.from_numpy(frame.linear())[None, None], torch.from_numpy(frame.color())[None]


def _crop_photo(photo: np.ndarray, downscale: float, rng: np.random.Generator) -> np.ndarray:
    scale = max(rng.uniform(0.6, 1.1), 1.03 * CROP_SIZE / min(photo.shape[:2])) * downscale
    photo = cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    max_length = int((CROP_SIZE + 128) * downscale)
    height, width = (min(length, max_length) // 2 * 2 for length in photo.shape[:2])
    top, left = rng.integers(np.subtract(photo.shape[:2], (height, width)) + 1)
    return photo[top : top + height, left : left + width][:, :: rng.choice((1, -1))].copy()


def simulate_frame_pair(
    photo: np.ndarray, settings: CaptureSettings, rng: np.random.Generator
) -> tuple[RawFrame, RawFrame]:
    """Return a random crop of `photo` through a random sensor, and the same without noise."""
    downscale = rng.uniform(1.02, 1.8) if rng.random() < settings.downscale_probability else 1.0
    photo = _crop_photo(photo, downscale, rng)
    photons = math.exp(rng.uniform(*np.log(settings.photon_range)))
    illumination = None
    target_illumination = None
    if settings.sample_illumination:
        illumination = settings.sample_illumination(photo.shape, rng)
        target_illumination = Illumination(illumination.factors**settings.target_exponent)
    read_noise = min(15, math.sqrt(photons) * rng.uniform(0.1, settings.max_read_noise))
    headroom = rng.uniform(1, 4)
    if illumination:  # its black-level error is for an exposure of 0 EV
        illumination = replace(illumination, black_error=illumination.black_error * 2**-headroom)
    blend = rng.uniform(-0.5, 1.2)
    matrices = np.array([CAMERA_PRESETS[name].color_matrix for name in ("ideal", "phone")])
    camera = SimulatedCamera(
        bits=16,
        black=2**14,
        full_well=max(photons, 8 * read_noise) * 2**headroom,
        read_noise=read_noise,
        layout="mono" if rng.random() < 0.12 else "RGGB",
        color_matrix=tuple(np.dot((1 - blend, blend), matrices)),
        defects=Defects.sample_random(rng),
    )
    # The full well leaves room for the noise below black, so the exposure sets the photon count.
    ev = math.log2(photons / camera.full_well)
    noiseless_camera = replace(camera, full_well=1e7, read_noise=0)
    seed = rng.integers(2**32)  # the same white balance for both
    noisy = camera.capture_frame(photo, ev, np.random.default_rng(seed), illumination)
    clean = noiseless_camera.capture_frame(
        photo, ev, np.random.default_rng(seed), target_illumination
    )
    counts_per_electron = (camera.white - camera.black) / camera.full_well
    # Coarser steps simulate a lower bit depth.
    step = counts_per_electron * min(read_noise * rng.uniform(0.1, 3), 4)
    counts = np.rint((noisy.mosaic.astype(np.float32) - camera.black) / step) * step + camera.black
    if rng.random() < 0.15:  # simulates a camera that clips at the black level
        counts = counts.clip(min=camera.black)
    noisy = replace(noisy, mosaic=counts.astype(np.float32))
    height, width = (round_to_even_size(length / downscale) for length in photo.shape[:2])
    return resize(noisy, (height, width)), resize(clean, (height, width))


def simulate_merge(noisy: Tensor, clean: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Reduce the noise as a temporal merge does, except in a few areas that stand for motion.

    Args:
        noisy: a (1, 1, H, W) linear mosaic.
        clean: the same without noise.
        rng: the random generator.

    Returns:
        The merged mosaic, and its (1, 1, H/2, W/2) `variance_scale`.
    """
    height, width = noisy.shape[-2:]
    coarse_field = rng.standard_normal((12, 12), np.float32)
    field = cv2.resize(coarse_field, (width // 2, height // 2), interpolation=cv2.INTER_CUBIC)
    frame_count = rng.uniform(2, 16)
    variance_scale = 1 + (frame_count - 1) * rng.uniform(0.2, 1) * (4 * field - 3).clip(0, 1)
    noise_scale = np.sqrt(variance_scale / frame_count).repeat(2, 0).repeat(2, 1)
    noise = (noisy - clean)[0, 0].numpy()
    # Warping interpolates within each color plane, which hides variance from the noise estimate.
    tap = rng.uniform(0, 0.1)
    kernel = np.array([tap, 0, 1 - 2 * tap, 0, tap])
    noise = cv2.sepFilter2D(noise, -1, kernel, kernel)
    variance_scale *= ((kernel**2).sum() / (1 - 3 * tap) ** 2) ** 2
    merged = clean + torch.from_numpy(noise * noise_scale)
    return merged, torch.from_numpy(variance_scale)[None, None]
