"""Simulated lighting conditions: uneven and colored illumination, haze and black-level error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

SHADE_STOPS = 6.0
SHADE_FRACTION = 0.6
BLUE_TINT_DIRECTION = (-1.0, 0.0, 1.0)
"""The change of R, G and B, in stops, as the color temperature rises."""

_GRID_SIZE = 256  # fixed, so that a seed gives the same pattern at any frame size
_PENUMBRA_SIGMA = 1.5  # in grid cells


@dataclass(frozen=True, eq=False)
class Illumination:
    """A lighting condition, which turns an evenly lit `scene` into `scene * factors + veil`.

    The channels are white-balanced camera RGB, and the scene's white is 1.

    Attributes:
        factors: (H, W, 1) or (H, W, 3) fractions of the full light, from 0 to 1.
        veil: the (H, W, 3) light that haze scatters toward the camera, or None.
        black_error: the sensor's true black level minus the recorded one, as a fraction of the
            white level. It does not scale with the exposure.
    """

    factors: np.ndarray
    veil: np.ndarray | None = None
    black_error: float = 0.0

    def resize(self, shape: tuple[int, ...]) -> Illumination:
        """Return this condition in float32, at a `shape` that starts with (H, W)."""

        def resize_map(values: np.ndarray) -> np.ndarray:
            return np.atleast_3d(cv2.resize(values.astype(np.float32), (shape[1], shape[0])))

        veil = None if self.veil is None else resize_map(self.veil)
        return Illumination(resize_map(self.factors), veil, self.black_error)


def _make_coordinate_grid() -> np.ndarray:
    """Return the (2, G, G) y and x coordinates of the cell centers, from 0 to 1."""
    return (np.mgrid[:_GRID_SIZE, :_GRID_SIZE] + 0.5) / _GRID_SIZE


def _blur_shadow_mask(
    is_lit: np.ndarray, stops: float | np.ndarray, penumbra_sigma: float = _PENUMBRA_SIGMA
) -> np.ndarray:
    """Return (G, G, C) factors: 1 where `is_lit` and `2**-stops` elsewhere, with a soft edge."""
    lit_fraction = cv2.GaussianBlur(is_lit.astype(np.float32), (0, 0), penumbra_sigma)[..., None]
    return lit_fraction + (1 - lit_fraction) * 2.0**-stops


def _sample_smooth_noise(rng: np.random.Generator, cell_counts: tuple[int, int]) -> np.ndarray:
    """Sample a (G, G) field that interpolates standard normal values on a coarser grid."""
    return cv2.resize(
        rng.standard_normal(cell_counts), (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_CUBIC
    )


def sample_shadows(
    rng: np.random.Generator,
    cell_count: float,
    stops: float | np.ndarray,
    fraction: float,
    penumbra_sigma: float = _PENUMBRA_SIGMA,
) -> np.ndarray:
    """Sample irregular shadows, as (G, G, C) factors.

    Args:
        rng: the random generator.
        cell_count: the number of independent values across the frame. A shadow is about
            `2 / cell_count` of the frame wide, and elongated by up to a factor of two.
        stops: the depth of the shadows, as one value or one for each of R, G and B.
        fraction: the fraction of the frame that is in shadow.
        penumbra_sigma: the blur of the edges, in 1/256 of the frame.
    """
    aspect = 2 ** rng.uniform(-0.5, 0.5)
    cell_counts = (max(2, round(cell_count * aspect)), max(2, round(cell_count / aspect)))
    field = _sample_smooth_noise(rng, cell_counts)
    return _blur_shadow_mask(field > np.quantile(field, fraction), stops, penumbra_sigma)


def sample_spotlights(
    rng: np.random.Generator, stops: float | np.ndarray, boxes: np.ndarray | None = None
) -> np.ndarray:
    """Sample small, fully lit ellipses in a darker frame, as (G, G, C) factors.

    Args:
        rng: the random generator.
        stops: how much darker the rest is, as one value or one for each of R, G and B.
        boxes: (N, 4) boxes to light, in fractions of the frame. The default is one to three at
            random, which together light about 0.5% of the frame.
    """
    if boxes is None:
        count = rng.integers(1, 4)
        centers = rng.uniform(0.1, 0.9, (count, 2))
        radii = rng.uniform(0.02, 0.036, (count, 2)) / count**0.5
        boxes = np.hstack([centers - radii, centers + radii])
    y, x = _make_coordinate_grid()
    is_lit = np.zeros(x.shape, bool)
    for x0, y0, x1, y1 in boxes:  # each ellipse passes through the corners of its box
        is_lit |= ((2 * x - x0 - x1) / (x1 - x0)) ** 2 + ((2 * y - y0 - y1) / (y1 - y0)) ** 2 < 2
    return _blur_shadow_mask(is_lit, stops, 0.5)


def sample_haze(
    rng: np.random.Generator, near_transmission: float, far_transmission: float, color: np.ndarray
) -> Illumination:
    """Sample haze by Koschmieder's model, with a distance that grows irregularly toward the top.

    Args:
        rng: the random generator.
        near_transmission: the fraction of the light that arrives from the nearest point.
        far_transmission: the same for the farthest point.
        color: the R, G and B levels of the haze at an infinite distance.
    """
    distance = 0.15 * _sample_smooth_noise(rng, (4, 4)) - _make_coordinate_grid()[0]
    distance = (distance - distance.min())[..., None] / np.ptp(distance)
    transmission = near_transmission * (far_transmission / near_transmission) ** distance
    return Illumination(transmission, (1 - transmission) * color)


def _sample_shade(rng: np.random.Generator) -> Illumination:
    """Sample sunlight, with `SHADE_FRACTION` of the frame in shade behind an irregular edge."""
    y, x = _make_coordinate_grid()
    angle = rng.uniform(0, 2 * np.pi)
    field = x * np.cos(angle) + y * np.sin(angle) + 0.12 * _sample_smooth_noise(rng, (5, 5))
    return Illumination(_blur_shadow_mask(field > np.quantile(field, SHADE_FRACTION), SHADE_STOPS))


def _sample_backlight(rng: np.random.Generator) -> Illumination:
    """Sample a window in the upper half that is 5 EV brighter than the rest."""
    y, x = _make_coordinate_grid()
    top, left = rng.uniform(-0.1, (0.1, 0.6))
    height, width = rng.uniform(0.3, (0.5, 0.7))
    is_window = (y > top) & (y < top + height) & (x > left) & (x < left + width)
    return Illumination(_blur_shadow_mask(is_window, 5.0))


def _sample_lamps(rng: np.random.Generator) -> Illumination:
    """Sample the light of one to three lamps over an ambient level of −8 EV."""
    grid = _make_coordinate_grid()
    illumination = np.full((_GRID_SIZE, _GRID_SIZE), 2.0**-8)
    for *center, height in rng.uniform((0, 0, 0.04), (1, 1, 0.12), (rng.integers(1, 4), 3)):
        squared_distance = np.square(grid - np.reshape(center, (2, 1, 1))).sum(0)
        illumination += (1 + squared_distance / height**2) ** -1.5
    return Illumination(illumination.clip(max=1)[..., None])


def _sample_narrow_shadows(rng: np.random.Generator) -> Illumination:
    """Sample irregular shadows at −4.5 EV, about a sixth of the frame wide."""
    return Illumination(sample_shadows(rng, 14, 4.5, SHADE_FRACTION))


def _sample_colored_shadows(rng: np.random.Generator) -> Illumination:
    """Sample irregular shadows at −4 EV, lit by a blue sky or by tungsten lamps."""
    tint_stops = rng.choice((-0.8, 0.8)) * np.array(BLUE_TINT_DIRECTION)
    return Illumination(sample_shadows(rng, 7, 4.0 - tint_stops, SHADE_FRACTION))


def _sample_black_error(rng: np.random.Generator) -> Illumination:
    """Sample even light at −5 EV, and a black level that is wrong by 0.2% of the white level."""
    factors = np.full((_GRID_SIZE, _GRID_SIZE, 1), 2.0**-5)
    return Illumination(factors, black_error=float(rng.choice((-0.002, 0.002))))


ILLUMINATION_PATTERNS: dict[str, Callable[[np.random.Generator], Illumination]] = {
    "shade": _sample_shade,
    "backlight": _sample_backlight,
    "lamps": _sample_lamps,
    "narrow-shadows": _sample_narrow_shadows,
    "colored-shadows": _sample_colored_shadows,
    "haze": lambda rng: sample_haze(rng, 0.3, 0.05, np.array([0.66, 0.7, 0.74])),
    "spotlights": lambda rng: Illumination(sample_spotlights(rng, 5.0)),
    "black-error": _sample_black_error,
}
"""Each function returns its pattern on a square grid."""

# Changing this changes the augmentation of every stored training config.
_AUGMENTATION_NAMES = ("shade", "backlight", "lamps")


def sample_illumination(
    name: str | None, shape: tuple[int, ...], rng: np.random.Generator
) -> Illumination:
    """Sample a named illumination pattern.

    Args:
        name: a key of `ILLUMINATION_PATTERNS`, or None for shade, backlight or lamps at random.
        shape: a shape that starts with (H, W).
        rng: the random generator.
    """
    name = name or _AUGMENTATION_NAMES[rng.integers(len(_AUGMENTATION_NAMES))]
    return ILLUMINATION_PATTERNS[name](rng).resize(shape)
