"""Tests of tiled rendering."""

import cv2
import numpy as np
import pytest
import torch

from rawdet import build_frontend
from rawdet.frontends import apply_frontend
from rawdet.frontends.tiling import render_tiled
from rawdet.simulation.camera import CAMERA_PRESETS
from rawdet.simulation.illumination import sample_illumination
from rawdet.simulation.scenes import draw_scene


@pytest.fixture(scope="module")
def shaded_frame():
    """A noisy, unevenly lit frame that spans 3×3 tiles of 256 pixels."""
    scene = cv2.resize(draw_scene(np.random.default_rng(0))[0], (576, 384))
    image = np.vstack([scene] * 2)[:516, :570]
    rng = np.random.default_rng(0)
    illumination = sample_illumination("shade", image.shape, rng)
    return CAMERA_PRESETS["phone"].capture_frame(image, -2, rng, illumination)


@pytest.mark.parametrize("name", ["adaptive", "gamma", "ram", "simrod"])
def test_render_tiled_matches_untiled_output(shaded_frame, monkeypatch, name):
    monkeypatch.setattr("rawdet.frontends.tiling._TILE_SIZE", 256)
    linear = shaded_frame.linear()
    color = shaded_frame.color()
    frontend = build_frontend(name).eval().requires_grad_(False)
    batch = apply_frontend(
        frontend, torch.from_numpy(linear)[None, None], torch.from_numpy(color)[None]
    )
    expected = batch[0].clamp(0, 255).permute(1, 2, 0).numpy()
    assert np.abs(render_tiled(frontend, linear, color) - expected).max() < 0.6
