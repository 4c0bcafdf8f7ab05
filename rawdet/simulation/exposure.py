"""Simulated re-exposure of a frame in lower or uneven light, with the matching sensor noise."""

from __future__ import annotations

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from rawdet.raw.frame import SITE_CHANNEL, RawFrame, subsample_to_mosaic
from rawdet.raw.noise import measure_noise
from rawdet.simulation.defects import Defects
from rawdet.simulation.illumination import Illumination, sample_illumination
from rawdet.utils.errors import StrPath


def simulate_exposure(
    frame: RawFrame,
    rng: np.random.Generator,
    light_factors: tuple[float, float, float],
    read_noise_gain: float = 1.0,
    defects: Defects | None = None,
    illumination: Illumination | None = None,
    sequence_rng: np.random.Generator | None = None,
) -> RawFrame:
    """Return the frame as the same sensor would have recorded it under different light.

    Scaling the signal x by p also scales its existing noise, which leaves too little, so the
    missing variance p(1 − p)·a·x + (1 − p²)·b is added. Noise cannot be removed, so p > 1 is
    equivalent to raising the gain of that color.

    Args:
        frame: the input frame. Its noise model (a, b) is measured if it is unknown.
        rng: the random generator.
        light_factors: the factor p for red, green and blue. The white balance is adjusted to
            compensate for a change of color.
        read_noise_gain: multiplies the standard deviation of the result's read noise.
        defects: the defects to add, since darkening attenuates those of the input.
        illumination: a lighting condition at the size of the mosaic. Its factors multiply p, and
            its veil is relative to the highlights of `frame`.
        sequence_rng: as in `Defects.add_to_mosaic`.
    """
    a, b = frame.noise or measure_noise(frame)
    site_factors = frame.tile_site_values(tuple(light_factors[channel] for channel in SITE_CHANNEL))
    black = frame.tile_site_values(frame.black)
    samples = frame.tile_site_values(frame.samples)
    mosaic = frame.linear()
    factors = None
    veil = None
    if illumination:
        factors = _subsample_channels(illumination.factors, frame)
        if illumination.veil is not None:
            veil = _subsample_channels(illumination.veil * _estimate_scene_white(frame), frame)
    for row in (0, 1):
        x = mosaic[row::2]
        p = site_factors[row]
        if factors is not None:
            p = p * factors[row::2]
        shot_variance_slope = (p * (1 - p)).clip(min=0) * np.float32(a) / samples[row]
        read_variance = (read_noise_gain**2 - p**2).clip(min=0) * np.float32(b) / samples[row]
        variance = shot_variance_slope * x.clip(min=0) + read_variance
        x *= p
        if veil is not None:
            veil_level = veil[row::2] * site_factors[row]
            x += veil_level
            variance += veil_level * np.float32(a) / samples[row]
        x += np.sqrt(variance) * rng.standard_normal(x.shape, np.float32)
    if illumination:
        mosaic += illumination.black_error
    if defects:
        defects.add_to_mosaic(mosaic, read_noise_gain * b**0.5, rng, frame.samples[0], sequence_rng)
    for row in (0, 1):
        x = mosaic[row::2]
        x[:] = (x * (np.float32(frame.white) - black[row]) + black[row]).clip(0, frame.white)
    white_balance = frame.white_balance or frame.daylight_balance
    if white_balance:
        white_balance = tuple(
            gain * light_factors[1] / p
            for gain, p in zip(white_balance, light_factors, strict=True)
        )
    return replace(
        frame, mosaic=mosaic, white_balance=white_balance, noise=(a, b * read_noise_gain**2)
    )


def _subsample_channels(values: np.ndarray, frame: RawFrame) -> np.ndarray:
    """Return the (H, W) values that the sites of `frame` see of (H, W, 1) or (H, W, 3) `values`."""
    if values.shape[2] == 1 or frame.layout == "mono":
        return values[..., values.shape[2] // 2]
    return subsample_to_mosaic(values, np.reshape(SITE_CHANNEL, (2, 2)))


def _estimate_scene_white(frame: RawFrame) -> np.ndarray:
    """Return the (3,) linear R, G and B levels of a white surface among the frame's highlights."""
    mosaic = frame.linear()
    planes = [mosaic[0::2, 0::2], mosaic[0::2, 1::2], mosaic[1::2, 1::2]]
    gains = frame.white_balance or frame.daylight_balance
    # Without a white balance, assume that the scene is gray on average.
    color = np.reciprocal(gains) if gains else np.maximum([plane.mean() for plane in planes], 1e-9)
    return (color / color[1] * max(np.quantile(planes[1], 0.99), 0)).astype(np.float32)


Exposure = float | str
"""An exposure change in EV, or a key of `ILLUMINATION_PATTERNS`."""


def simulate_evaluation_exposure(
    frame: RawFrame,
    exposure: Exposure,
    path: StrPath,
    defects: Defects | None = None,
    sequence_name: str | None = None,
) -> RawFrame:
    """Apply `simulate_exposure` deterministically, so that every model gets the same input.

    Args:
        frame: the input frame.
        exposure: a change in EV or an illumination name. 0 returns `frame` itself.
        path: the frame's file, whose name seeds the random generator.
        defects: the defects to add.
        sequence_name: seeds the illumination and the fixed defects, if the frame is in a sequence.
    """
    if not exposure:
        return frame
    rng = np.random.default_rng(hash_name(Path(path).name))
    sequence_rng = rng
    if sequence_name is not None:
        sequence_rng = np.random.default_rng([hash_name(sequence_name), 1])
    illumination = None
    factor = 1.0
    if isinstance(exposure, str):
        illumination = sample_illumination(exposure, frame.mosaic.shape, sequence_rng)
    else:
        factor = 2.0**exposure
    return simulate_exposure(frame, rng, (factor,) * 3, 1.0, defects, illumination, sequence_rng)


def hash_name(name: str) -> int:
    """Return a seed that depends only on `name`, on every platform."""
    return zlib.crc32(ascii(name).encode())
