"""Supervised regression of the simulated illumination and offset, on the tone network's grid."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rawdet.frontends.adaptive.statistics import compute_luma
from rawdet.frontends.adaptive.tone_network import (
    TONE_GRID_SIZE,
    ToneNetwork,
    compute_stops,
    slice_bilateral_grid,
)
from rawdet.frontends.scaling import resize_bilinear
from rawdet.simulation.camera import CAMERA_PRESETS, build_linearization_table
from rawdet.simulation.illumination import Illumination, sample_haze
from rawdet.simulation.random_illumination import sample_random_illumination

CORRECTED_FRACTION = 0.95
"""The fraction of a shadow's depth, in stops, that is removed. The rest keeps it recognizable."""

_PATTERN_COUNT = 1500  # sampling a pattern takes longer than a training step on it
_PHOTO_SIZE = 320
_GRID_SHAPE = (TONE_GRID_SIZE, TONE_GRID_SIZE)
_MID_TONE = 0.3


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    return np.atleast_3d(cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma))


def _compute_highlight_level(image: np.ndarray) -> float:
    samples = np.maximum.reduce([image[::3, ::3, channel] for channel in range(3)])
    return max(float(np.sort(samples, None)[-samples.size // 100]), 1e-9)


def _compute_fill_stops(reflectance: Tensor) -> Tensor:
    """Return a gain in stops for the wide dark areas of the (N, 1, G, G) `reflectance`.

    A photo's own shadows are compressed, so without it real ones would be taken for dark objects.
    """
    coarse = F.avg_pool2d(reflectance, 8).clamp(min=1e-4).log2()
    coarse = (coarse + F.max_pool2d(coarse, 3, 1, 1)) / 2
    coarse = F.avg_pool2d(coarse, 3, 1, 1, count_include_pad=False)
    return resize_bilinear((0.7 * (-coarse - 3)).clamp(0, 2), TONE_GRID_SIZE)


class IlluminationTask:
    """Generates unevenly lit scenes from photos, and scores the predictions of `network`."""

    def __init__(
        self, network: ToneNetwork, photos: Sequence[np.ndarray], rng: np.random.Generator
    ) -> None:
        self._network = network
        self._rng = rng
        camera_from_srgb = np.linalg.inv(np.reshape(CAMERA_PRESETS["ideal"].color_matrix, (3, 3)))
        self._scenes = []
        for photo in photos:
            linear = cv2.transform(cv2.LUT(photo, build_linearization_table()), camera_from_srgb)
            size = (_PHOTO_SIZE, _PHOTO_SIZE)
            self._scenes.append(cv2.resize(linear, size, interpolation=cv2.INTER_AREA).clip(1e-6))
        self._patterns = [
            sample_random_illumination(_GRID_SHAPE, rng) for _ in range(_PATTERN_COUNT)
        ]

    def _sample_scene(self) -> np.ndarray:
        """Return a random crop of a photo, with random contrast and color, as (G, G, 3)."""
        rng = self._rng
        scene = self._scenes[rng.integers(len(self._scenes))]
        # A few tiny crops stand in for the flat areas that photos lack.
        min_fraction, max_fraction = (0.02, 0.3) if rng.random() < 0.08 else (0.5, 1)
        height, width = (rng.uniform(min_fraction, max_fraction, 2) * _PHOTO_SIZE).astype(int)
        top, left = rng.integers((_PHOTO_SIZE - height + 1, _PHOTO_SIZE - width + 1))
        scene = cv2.resize(scene[top : top + height, left : left + width], _GRID_SHAPE)
        if rng.random() < 0.5:
            scene = cv2.flip(scene, 1)
        if rng.random() < 0.25:
            scene = cv2.transpose(scene)
        color_mix = np.eye(3)[rng.permutation(3)] if rng.random() < 0.3 else np.eye(3)
        gray_weight = rng.uniform(-0.1, 0.3)
        scene = cv2.transform(scene, (1 - gray_weight) * color_mix + gray_weight / 3)
        return scene.clip(1e-6) ** np.float32(rng.uniform(0.85, 1.2))

    def _sample_lit_scene(self) -> tuple[np.ndarray, Illumination]:
        """Return an evenly lit (G, G, 3) scene, and the condition to light it with."""
        rng = self._rng
        scene = self._sample_scene()
        choice = rng.random()
        if choice < 0.15:
            return scene, Illumination(np.ones((*_GRID_SHAPE, 1), np.float32))
        if choice < 0.27:  # the edges of real shadows often coincide with those of objects
            brightness = _blur_image(np.log(scene[..., 1]), rng.uniform(0.5, 2.5))
            is_lit = brightness > np.quantile(brightness[::4, ::4], rng.uniform(0.35, 0.9))
            depth = np.float32(2 ** -rng.uniform(1, 4.5))
            return scene, Illumination(_blur_image(np.where(is_lit, 1, depth), 0.5))
        if choice > 0.96:  # haze that is denser than that of the patterns
            color = rng.uniform(0.5, 0.9) * 2 ** rng.uniform(-0.1, 0.1, 3)
            near_transmission = rng.uniform(0.15, 0.5)
            far_transmission = near_transmission * rng.uniform(0.1, 0.6)
            haze = sample_haze(rng, near_transmission, far_transmission, color)
            return scene, haze.resize(_GRID_SHAPE)
        if choice < 0.34:  # a bright object, or a window
            is_lit = np.zeros(_GRID_SHAPE, bool)
            height, width = (2 ** (rng.uniform(1.5, 5.5) + rng.uniform(-0.7, 0.7, 2))).astype(int)
            top, left = rng.integers(TONE_GRID_SIZE - 2, size=2)
            is_lit[top : top + height, left : left + width] = True
            depth = np.float32(2 ** -rng.uniform(2, 8))
            pattern = Illumination(_blur_image(np.where(is_lit, 1, depth), 0.4))
        else:
            pattern = self._patterns[rng.integers(len(self._patterns))]
        factors = pattern.factors
        if pattern.veil is not None:
            return scene, pattern
        factors = np.rot90(factors[:: rng.choice((1, -1))], int(rng.integers(4)))
        depth = factors.min()
        if rng.random() < 0.15 and depth < 0.1:  # up to 16 stops
            factors = factors - depth * np.float32(1 - 2 ** -rng.uniform(0, 9))
        if rng.random() < 0.2:  # another scene in the lit areas, as through a window
            scene = np.where(factors[..., :1] > 0.5, self._sample_scene(), scene)
        return scene, Illumination(factors)

    def _sample_example(self) -> list[np.ndarray]:
        """Return the channels-last arrays that `compute_loss` unpacks."""
        rng = self._rng
        scene, pattern = self._sample_lit_scene()
        factors = np.broadcast_to(pattern.factors, scene.shape)
        veil = np.zeros_like(scene) if pattern.veil is None else pattern.veil
        if rng.random() < 0.08:  # uniform haze or flare, of any density
            veil = veil + np.float32(factors[::4, ::4].mean() * 2 ** rng.uniform(-4, 2))
        balance = (2 ** rng.uniform((-1.3, 0, -1.3), (0.2, 0, 0.2))).astype(np.float32)
        if rng.random() < 0.15:  # a monochrome sensor
            scene, factors, veil = (x[..., 1:2].repeat(3, 2) for x in (scene, factors, veil))
            balance = np.ones(3, np.float32)
        signal = cv2.transform(scene * factors, np.diag(balance))
        veil = cv2.transform(veil, np.diag(balance))
        if rng.random() < 0.2:  # the sensor saturates
            signal = signal.clip(max=_compute_highlight_level(signal) * rng.uniform(0.4, 1))
        highlight = _compute_highlight_level(signal + veil)

        # The illumination of the pixels that set the highlight level needs no gain.
        order = np.argsort(signal[::3, ::3, 1], None)
        highlight_factors = factors[::3, ::3].reshape(-1, 3)[order[-23:-14]]
        light = factors / np.median(highlight_factors, 0)
        if veil.any():
            light = light * (_compute_highlight_level(signal) / highlight)

        shade_level = max(float(np.sort(light[::8, ::8, 1], None)[25]), 2.0**-14)
        photons = 2 ** rng.uniform(3, 13) / shade_level ** rng.uniform(0.3, 1)
        noise_std = min(rng.uniform(1, 12), photons**0.5) / photons
        black_error = rng.normal(0, 0.25 * noise_std, 3) * (balance != 1).any()
        if rng.random() < 0.25:
            black_error += rng.uniform(-1.5, 2.5) * min(noise_std, 0.1 * shade_level)
        elif rng.random() < 0.1:
            black_error += rng.uniform(-0.08, 0.08) * shade_level
        offset = veil / highlight + black_error.astype(np.float32)
        level = signal / highlight
        cell_std = np.sqrt((level + veil / highlight) / photons + noise_std**2) * rng.uniform(
            0.1, 0.5
        )
        grid = level + offset + cell_std * rng.standard_normal(level.shape, np.float32)
        hot_pixels = rng.integers(TONE_GRID_SIZE, size=(2, rng.integers(8)))
        grid[*hot_pixels, rng.integers(3)] += min(200 * noise_std, 4) * rng.random()
        estimated_std = np.full((1, 1, 1), noise_std * 2 ** rng.uniform(-0.7, 1.5))
        return [grid, estimated_std, level, offset, light]

    def compute_loss(self, batch_size: int = 10) -> Tensor:
        """Return the loss of a new random batch."""
        examples = [self._sample_example() for _ in range(batch_size)]
        grid, noise_std, level, offset, light = (
            torch.from_numpy(np.array([x.transpose(2, 0, 1) for x in arrays], np.float32))
            for arrays in zip(*examples, strict=True)
        )
        color, profile, _ = self._network.predict_offset(grid, noise_std)
        # An offset is as visible as it is large beside the scene's level. Too much clips shadows.
        tolerance = (level + 0.03 * light + noise_std / 2)[..., 2::4, 2::4]
        excess = (color * resize_bilinear(profile, 32) - offset[..., 2::4, 2::4]) / tolerance
        color_cast = (excess - excess.mean(1, keepdim=True)).abs()
        offset_error = excess.abs() + 0.5 * excess.relu() + 3 * color_cast
        offset_loss = offset_error.log1p().mean()

        predicted_offset = (color * resize_bilinear(profile, TONE_GRID_SIZE)).detach()
        grid = grid - predicted_offset
        coefficients, tint = self._network(grid, noise_std)
        guide_stops = compute_stops(compute_luma(grid), noise_std)
        gain_stops = slice_bilateral_grid(coefficients, guide_stops)
        # The offset that remains is amplified with the scene, so it limits the gain.
        remainder = (offset - predicted_offset)[:, 1:2].relu() / _MID_TONE
        target_stops = -CORRECTED_FRACTION * (light[:, 1:2] + remainder).log2()
        reflectance = level[:, 1:2] / light[:, 1:2]
        target_stops = target_stops + _compute_fill_stops(reflectance)
        error = gain_stops - target_stops
        weight = (_MID_TONE * light[:, 1:2] / noise_std).clamp(0.1, 1)
        # Bright objects cover few pixels, and errors in black areas are invisible.
        weight = weight * torch.where(target_stops < -0.5, 6.0, 1.0)
        weight = weight * (0.5 + reflectance.clamp(0, 1).sqrt())
        gain_loss = (weight * F.smooth_l1_loss(error, 0 * error, reduction="none", beta=0.8)).mean()
        # A gain that pushes an area toward white destroys its contrast.
        brightest_stops = (level / light).amax(1, keepdim=True).clamp(1e-3, 0.6).log2()
        gain_loss += (brightest_stops + error + 0.5).relu().mean()
        # A detector responds to false edges more than to a smooth error.
        for stride in (1, 4):
            pooled = F.avg_pool2d(error, stride) if stride > 1 else error
            pooled_weight = weight[..., ::stride, ::stride]
            gain_loss += 0.7 * (pooled.diff(dim=2).abs() * pooled_weight[:, :, 1:]).mean()
            gain_loss += 0.7 * (pooled.diff(dim=3).abs() * pooled_weight[..., 1:]).mean()

        shadow_weight = (1 - light[:, 1:2, ::4, ::4]).relu()
        light_color = (light[:, 1:2, ::4, ::4] / light[:, ::2, ::4, ::4]).log()
        tint_error = (tint[..., None, None] * shadow_weight - light_color).square().mean()
        return 2 * offset_loss + gain_loss + 2 * tint_error
