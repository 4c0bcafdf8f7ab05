"""Synthetic dark sequences with a known noise-free signal, for the tests of temporal merging."""

from functools import cache

import cv2
import numpy as np

from rawdet.raw.frame import RawFrame

HEIGHT = 192
WIDTH = 256
BLACK = 64
WHITE = 4095
READ_NOISE = 3.0


@cache
def _make_texture(seed):
    rng = np.random.default_rng(seed)
    coarse = rng.uniform(0.3, 1.7, (2 * HEIGHT // 16, 2 * WIDTH // 16)).astype(np.float32)
    return cv2.GaussianBlur(coarse.repeat(16, 0).repeat(16, 1), (0, 0), 2)


def make_signal(seed=0, shift=(0, 0), level=12.0):
    """Return (HEIGHT, WIDTH) mean counts above black, of a gray scene seen at (x, y) `shift`."""
    transform = np.array([[1, 0, -shift[0] - 8], [0, 1, -shift[1] - 8]], float)
    return level * cv2.warpAffine(_make_texture(seed), transform, (WIDTH, HEIGHT))


def capture_counts(signal, rng, gain=1.0):
    """Return uint16 counts with shot and read noise, after an analog `gain`."""
    electrons = rng.poisson(signal) + rng.normal(0, READ_NOISE, signal.shape)
    return np.rint(BLACK + gain * electrons).clip(0, WHITE).astype("<u2")


def capture_frame(signal, rng, gain=1.0):
    """Return `capture_counts` as a `RawFrame`."""
    height, width = signal.shape
    counts = capture_counts(signal, rng, gain)
    return RawFrame(counts, (BLACK,) * 4, WHITE, (height, width), (0, 0, width, height))
