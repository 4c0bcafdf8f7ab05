"""Tests of the behavior that all built-in front-ends share."""

import pytest
import torch

from rawdet import build_frontend
from rawdet.frontends import apply_frontend
from rawdet.simulation.scenes import generate_scene_frame

CURVE_NAMES = ["identity", "gamma", "erf", "yeo_johnson"]
FRONTEND_NAMES = [*CURVE_NAMES, "adaptive", "ram", "simrod"]


def make_extreme_mosaics():
    """Return mosaics that are black, white, below black, dark with a hot pixel, and mixed."""
    shape = (1, 1, 64, 64)
    hot_pixel = torch.full(shape, 1e-4)
    hot_pixel[..., 9, 9] = 1
    mixed = torch.tensor([0, 2.0**-24, 1, -0.01]).repeat(1024).view(shape)
    return [torch.zeros(shape), torch.ones(shape), torch.full(shape, -0.01), hot_pixel, mixed]


@pytest.fixture(scope="module")
def scene_mosaic():
    return torch.from_numpy(generate_scene_frame(0).linear())[None, None]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in FRONTEND_NAMES),
        *((name, {"rescale": False, "input_scale": 2**24 - 1}) for name in CURVE_NAMES),
        ("yeo_johnson", {"lmbda": 0, "input_scale": 2**24}),
        ("gamma", {"gamma": 0.3}),
        ("adaptive", {"denoise_luma": True}),
    ],
)
def test_frontend_outputs_and_gradients_are_finite(name, options):
    frontend = build_frontend(name, **options)
    for mosaic in make_extreme_mosaics():
        frontend.zero_grad()
        output = frontend(mosaic.requires_grad_())
        output.mean().backward()
        gradients = [parameter.grad for parameter in frontend.parameters()]
        for tensor in (output, mosaic.grad, *gradients):
            assert tensor.isfinite().all()


@pytest.mark.parametrize("name", FRONTEND_NAMES)
def test_apply_frontend_ignores_autocast_at_odd_sizes(scene_mosaic, name):
    frontend = build_frontend(name).eval()
    mosaic = scene_mosaic[..., :63, :65]
    with torch.autocast("cpu", torch.bfloat16):
        actual = apply_frontend(frontend, mosaic, None)
    assert actual.shape == (1, 3, 63, 65)
    assert torch.equal(actual, apply_frontend(frontend, mosaic, None))


def test_frontend_parameter_counts():
    parameter_counts = {
        name: sum(parameter.numel() for parameter in build_frontend(name).parameters())
        for name in FRONTEND_NAMES
    }
    assert parameter_counts.pop("adaptive") < 1000
    assert parameter_counts == {
        "identity": 0,
        "gamma": 1,
        "erf": 2,
        "yeo_johnson": 1,
        "ram": 140_903,
        "simrod": 2983,
    }
