"""Simulated frames and multi-frame dumps for the tests of frame sequences."""

from functools import cache

import numpy as np

from rawdet.simulation.scenes import draw_scene
from tests.support.helpers import make_mosaic


@cache
def _draw_linear_scene(seed):
    return (draw_scene(np.random.default_rng(seed))[0] / 255) ** 2.2 * (0.5, 1, 0.6) * 0.3


def make_scene_counts(seed=0, has_red_object=False, gain=1.0):
    """Return a noise-free 12-bit RGGB mosaic. The bright red object is at the right border."""
    rgb = _draw_linear_scene(seed) * gain
    if has_red_object:
        rgb[40:150, 190:] = (0.95, 0.1, 0.05)
    return (make_mosaic(rgb) * 4095).astype("<u2")


def write_clip(path, mosaics, trailing_bytes=b""):
    """Write `mosaics` as one dump with its sensor config, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(np.array(mosaics).tobytes() + trailing_bytes)
    height, width = mosaics[0].shape
    sensor_config = f"format: SRGGB12\nblack: 0\nwidth: {width}\nheight: {height}"
    path.with_name("sensor.yaml").write_text(sensor_config)
    return path
