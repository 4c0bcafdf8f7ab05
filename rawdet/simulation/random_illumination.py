"""Random mixtures of lighting conditions, for training a front-end."""

from __future__ import annotations

import math

import numpy as np

from rawdet.simulation.illumination import (
    BLUE_TINT_DIRECTION,
    ILLUMINATION_PATTERNS,
    Illumination,
    sample_haze,
    sample_shadows,
    sample_spotlights,
)

_GREEN_TINT_DIRECTION = (-1.0, 0.0, -1.0)
_MAX_STOPS = 9.0  # of all layers together
_MAX_LIT_BOX_AREA = 0.05  # as a fraction of the frame


def sample_random_illumination(
    shape: tuple[int, ...],
    rng: np.random.Generator,
    ev: float = 0.0,
    boxes: np.ndarray | None = None,
) -> Illumination:
    """Sample a mixture of shadows, lamps, spotlights, haze and black-level error, or even light.

    Args:
        shape: a shape that starts with (H, W).
        rng: the random generator.
        ev: the exposure of the capture. The black-level error is proportional to the signal in the
            shadows at that exposure.
        boxes: (N, 4) boxes of objects, in pixels. A spotlight falls on a small one, if any.
    """
    factors = np.ones((1, 1, 1))
    for _ in range(rng.choice(3, p=(0.15, 0.7, 0.15))):
        factors = factors * _sample_layer(shape, rng, boxes)
    factors = (factors / factors.max()).clip(min=2**-_MAX_STOPS)
    veil = None
    if rng.random() < 0.15:
        near_transmission = rng.uniform(0.15, 0.9)
        far_transmission = near_transmission * rng.uniform(0.15, 1)
        tint = 2 ** (0.3 * _sample_tint_stops(rng))
        # Haze scatters the ambient light, so it is dim in a dim scene.
        color = tint / tint.max() * rng.uniform(0.3, 0.9) * factors.mean()
        haze = sample_haze(rng, near_transmission, far_transmission, color)
        factors = factors * haze.factors
        veil = haze.veil
    black_error = 0.0
    if rng.random() < 0.2:
        black_error = float(rng.uniform(-0.04, 0.04) * 2**ev * np.quantile(factors, 0.1))
    return Illumination(factors, veil, black_error).resize(shape)


def _sample_layer(
    shape: tuple[int, ...], rng: np.random.Generator, boxes: np.ndarray | None
) -> np.ndarray:
    """Sample the (G, G, C) factors of one source of uneven light."""
    stops = np.array([rng.uniform(1, 7)])
    if rng.random() < 0.5:
        stops = (stops - _sample_tint_stops(rng)).clip(min=0)
    layer_type = rng.choice(
        ["shadows", "spotlights", "shade", "backlight", "lamps"], p=(0.6, 0.13, 0.09, 0.09, 0.09)
    )
    if layer_type == "shadows":
        cell_count = _sample_log_uniform(rng, 2, 26)
        penumbra_sigma = _sample_log_uniform(rng, 0.5, 6)
        return sample_shadows(rng, cell_count, stops, rng.uniform(0.2, 0.85), penumbra_sigma)
    if layer_type == "spotlights":
        return sample_spotlights(rng, stops, _select_small_box(shape, rng, boxes))
    factors = ILLUMINATION_PATTERNS[layer_type](rng).factors
    return factors ** (stops / -np.log2(factors.min()))


def _select_small_box(
    shape: tuple[int, ...], rng: np.random.Generator, boxes: np.ndarray | None
) -> np.ndarray | None:
    """Return a random small box as (1, 4) fractions of the frame, or None if there is none."""
    if boxes is None:
        return None
    fractions = np.reshape(boxes, (-1, 4)) / np.tile((shape[1], shape[0]), 2)
    areas = (fractions[:, 2:] - fractions[:, :2]).clip(min=0).prod(1)
    candidates = fractions[(areas > 0) & (areas < _MAX_LIT_BOX_AREA)]
    return rng.choice(candidates, 1) if len(candidates) else None


def _sample_tint_stops(rng: np.random.Generator) -> np.ndarray:
    """Sample the (3,) R, G and B offsets of a light's color, mostly in color temperature."""
    weights = rng.uniform((-1.0, -0.3), (1.0, 0.3))
    return weights @ np.array([BLUE_TINT_DIRECTION, _GREEN_TINT_DIRECTION])


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
