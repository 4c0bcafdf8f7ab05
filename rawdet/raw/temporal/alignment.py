"""Global and local motion estimation between two noisy luma images.

Both images must be variance-stabilized, so that their noise does not depend on the level.
"""

from __future__ import annotations

import itertools
import math

import cv2
import numpy as np

_SEARCH_FRACTION = 0.25  # the largest global shift, as a fraction of the frame's size
_MAX_REFINEMENT_COUNT = 4
_OUTLIER_THRESHOLD = 3.0  # in standard deviations of the residual
_MIN_CORRELATION = 0.6
_STATIC_DISPLACEMENT = 0.1  # in pixels; the estimate's own error is of this order

# Block matching. Costs and evidence are sums of squared residuals, in units of the noise variance.
_SEARCH_RADIUS = 3
_BLOCK_SIZE = 3
_MOTION_PENALTY = 5.0  # the cost of each pixel of displacement
_TEMPERATURE = 3.0
_EVIDENCE_SIGMA = 2.0
_MIN_EVIDENCE = 2.0
_FULL_EVIDENCE = 8.0


def pool_image(image: np.ndarray, factor: int) -> np.ndarray:
    """Return the mean of each `factor`×`factor` block of `image`, dropping partial blocks."""
    height, width = (length // factor for length in image.shape[:2])
    cropped = image[: height * factor, : width * factor]
    return cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)


def blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian filter of standard deviation `sigma` pixels, truncated at 2.5 `sigma`."""
    size = 2 * int(2.5 * sigma + 0.5) + 1
    return cv2.GaussianBlur(image, (size, size), sigma)


def extract_structure(image: np.ndarray) -> np.ndarray:
    """Subtract the local mean, which removes vignetting and the gradients of sky and ground."""
    return image - cv2.blur(image, (7, 7))


def warp_affine(image: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Sample `image` at the positions to which the (2, 3) `transform` maps each output pixel."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    size = image.shape[1::-1]
    return cv2.warpAffine(image, transform, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def warp_by_flow(image: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Sample `image` at each pixel's position plus its (H, W, 2) `flow`."""
    flags = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    return cv2.remap(image, flow, None, flags, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]


def compose_motion(transform: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Return the (H, W, 2) flow that applies `flow` and then the (2, 3) affine `transform`."""
    height, width = flow.shape[:2]
    x = np.arange(width, dtype=np.float32)
    y = np.arange(height, dtype=np.float32)[:, None]
    local_x, local_y = cv2.split(flow)
    rows = (transform - np.eye(2, 3)).tolist()
    return flow + cv2.merge([a * (x + local_x) + b * (y + local_y) + c for a, b, c in rows])


def scale_transform(transform: np.ndarray, factor: float) -> np.ndarray:
    """Convert a (2, 3) affine `transform` to an image with `factor` times the resolution."""
    linear_part = transform[:, :2]
    offset = factor * transform[:, 2] + (factor - 1) / 2 * (1 - linear_part.sum(1))
    return np.column_stack([linear_part, offset])


def estimate_global_motion(current: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Estimate the camera's motion, treating moving objects as outliers.

    Args:
        current: (H, W) float32, a thumbnail of the new frame.
        previous: (H, W) float32, a thumbnail of the earlier frames.

    Returns:
        The (2, 3) affine transform from (x, y) in `current` to (x, y) in `previous`. It is exactly
        the identity if the motion is negligible, so that a static scene is never interpolated.
    """
    height, width = current.shape
    transform = np.eye(2, 3)
    transform[:, 2] = 2 * _search_translation(pool_image(current, 2), pool_image(previous, 2))
    y, x = np.indices((height, width), np.float32)
    coordinates = np.stack([x, y, np.ones_like(x)]).reshape(3, -1)
    current = cv2.blur(current, (3, 3))
    previous = cv2.blur(previous, (3, 3))
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])

    def is_negligible(motion: np.ndarray) -> bool:
        return bool(np.abs(motion @ corners).mean() < _STATIC_DISPLACEMENT)

    for _ in range(_MAX_REFINEMENT_COUNT):  # iteratively reweighted Gauss-Newton steps
        warped = warp_affine(previous, transform)
        residual = extract_structure(current - warped).ravel()
        structure = extract_structure(warped)
        gradients = [
            cv2.Sobel(structure, -1, dx, 1 - dx, scale=1 / 8).reshape(1, -1) for dx in (1, 0)
        ]
        jacobian = np.concatenate([gradient * coordinates for gradient in gradients])
        residual_scale = _OUTLIER_THRESHOLD * 1.25 * np.abs(residual).mean() + 1e-6
        weighted_jacobian = jacobian / (1 + (residual / residual_scale) ** 2) ** 2
        hessian = (weighted_jacobian @ jacobian.T).astype(np.float64)
        step = np.linalg.lstsq(hessian, weighted_jacobian @ residual, rcond=1e-9)[0]
        transform += step.reshape(2, 3)
        if is_negligible(step.reshape(2, 3)):
            break
    return np.eye(2, 3) if is_negligible(transform - np.eye(2, 3)) else transform


def _search_translation(current: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Return the integer (x, y) shift that maximizes the cross-correlation of the images."""
    margin_y, margin_x = (int(length * _SEARCH_FRACTION) for length in current.shape)
    # Saturation keeps one bright moving object from outweighing the background.
    template, image = (np.tanh(extract_structure(image)) for image in (current, previous))
    padded = np.pad(image, ((margin_y, margin_y), (margin_x, margin_x)))
    peak = cv2.minMaxLoc(cv2.matchTemplate(padded, template, cv2.TM_CCORR))[3]
    return np.subtract(peak, (margin_x, margin_y))


def is_same_scene(current: np.ndarray, previous: np.ndarray, noise_variance: float) -> bool:
    """Return whether two aligned thumbnails share most of their structure.

    Args:
        current: (H, W) float32, the new frame.
        previous: (H, W) float32, the earlier frames.
        noise_variance: the variance of the noise in `current`.
    """
    first, second = (np.tanh(extract_structure(image)).ravel() for image in (current, previous))
    covariance = float(first @ second)
    first_energy = float(first @ first)
    second_energy = float(second @ second)
    # Noise alone lowers the correlation, but frames of mere noise give no evidence of a match.
    signal_energy = max(first_energy - noise_variance * first.size, first_energy / 4)
    return covariance > _MIN_CORRELATION * math.sqrt(signal_energy * second_energy)


def estimate_local_motion(current: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Estimate the motion of objects between two images that are aligned globally.

    Args:
        current: (H, W) float32, the new frame, with noise of unit variance.
        previous: (H, W) float32, the earlier frames, on the same scale.

    Returns:
        (H, W, 2) float32 optical flow from `current` to `previous`, as x, y in pixels. It is zero
        wherever it explains no more of the difference than it would of noise.
    """
    coarse_flow = _match_blocks(2 * pool_image(current, 2), 2 * pool_image(previous, 2))
    flow = cv2.resize(2 * coarse_flow, current.shape[::-1])
    error_reduction = (current - previous) ** 2 - (current - warp_by_flow(previous, flow)) ** 2
    evidence = blur_image(error_reduction, _EVIDENCE_SIGMA) * (4 * np.pi * _EVIDENCE_SIGMA**2)
    weight = ((evidence - _MIN_EVIDENCE) / (_FULL_EVIDENCE - _MIN_EVIDENCE)).clip(0, 1)
    return flow * cv2.merge([weight, weight])


def _match_blocks(current: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Return (H, W, 2) flow as the posterior mean of the integer shifts, which is subpixel."""
    height, width = current.shape
    padded = cv2.copyMakeBorder(previous, *(_SEARCH_RADIUS,) * 4, cv2.BORDER_REPLICATE)
    shifts = [
        (x, y)
        for x, y in itertools.product(range(-_SEARCH_RADIUS, _SEARCH_RADIUS + 1), repeat=2)
        if math.hypot(x, y) <= _SEARCH_RADIUS + 0.25
    ]
    costs = np.empty((len(shifts), height, width), np.float32)
    for cost, (x, y) in zip(costs, shifts, strict=True):
        difference = padded[_SEARCH_RADIUS + y :, _SEARCH_RADIUS + x :][:height, :width] - current
        cv2.sqrBoxFilter(difference, cv2.CV_32F, (_BLOCK_SIZE, _BLOCK_SIZE), cost, normalize=False)
        cost += _MOTION_PENALTY * math.hypot(x, y)
    min_cost = costs.min(0)
    # A block that no shift matches to within the noise gets a flatter posterior.
    temperature = _TEMPERATURE * np.maximum(min_cost / _BLOCK_SIZE**2, 1)
    costs -= min_cost
    costs /= -temperature
    likelihood = np.exp(np.maximum(costs, -30, out=costs), out=costs)  # subnormals are slow
    moments = np.array([(x, y, 1) for x, y in shifts], np.float32).T
    sums = moments @ likelihood.reshape(len(shifts), -1)
    return cv2.merge(list((sums[:2] / sums[2]).reshape(2, height, width)))
