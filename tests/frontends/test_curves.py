"""Tests of the pointwise front-ends against SciPy and numerical gradients."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.special
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import functional_call

from rawdet import RawError, build_frontend
from tests.support.helpers import make_mosaic

LEVELS = torch.linspace(-0.01, 1, 64 * 64, dtype=torch.float64).view(1, 1, 64, 64)


@given(
    st.floats(-1, 2) | st.sampled_from([0, 1e-6, 0.0099, 0.0101, 2]),
    st.sampled_from([1, 4095, 2**24]),
)
def test_yeo_johnson_matches_scipy(lmbda, input_scale):
    options = {"rescale": False, "input_scale": input_scale, "lmbda": lmbda}
    frontend = build_frontend("yeo_johnson", **options).double()
    expected = scipy.stats.yeojohnson(LEVELS.numpy().ravel() * input_scale, frontend.lmbda.item())
    np.testing.assert_allclose(frontend(LEVELS)[0, 2].detach().ravel(), expected, rtol=1e-5)


def test_yeo_johnson_float32_gradient_is_accurate_near_lambda_zero():
    frontend = build_frontend("yeo_johnson", rescale=False, lmbda=1e-6)
    frontend(torch.ones(1, 1, 2, 2)).mean().backward()
    assert frontend.lmbda.grad.item() == pytest.approx(np.log(4096) ** 2 / 2, rel=1e-4)


def test_erf_matches_scipy():
    actual = build_frontend("erf", rescale=False, mu=0.25, sigma=0.5).double()(LEVELS).detach()
    expected = scipy.special.erf((LEVELS.numpy() - 0.25) / (2**0.5 * 0.5))
    np.testing.assert_allclose(actual[:, :1], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("mu", "sigma"), [(1, 1), (0.3, 0.1), (-1, 0.4), (-2.3, 0.45), (-3, 0.3), (4, 0.4)]
)
def test_rescaled_erf_matches_a_truncated_normal_distribution(mu, sigma):
    frontend = build_frontend("erf", mu=mu, sigma=sigma)
    levels = torch.linspace(0, 1, 64).square().view(1, 1, 8, 8)
    actual = frontend(levels)
    distribution = scipy.stats.truncnorm(-mu / sigma, (1 - mu) / sigma, mu, sigma)
    expected = 255 * distribution.cdf(levels.numpy())
    np.testing.assert_allclose(actual[:, :1].detach(), expected, atol=0.02)
    gradients = torch.autograd.grad(actual.mean(), list(frontend.parameters()))
    assert all(gradient.isfinite() and gradient != 0 for gradient in gradients)


@given(mu=st.floats(-10, 10), sigma=st.floats(-3, 3))
def test_rescaled_erf_spans_0_to_255_with_finite_gradients(mu, sigma):
    frontend = build_frontend("erf", mu=mu, sigma=sigma)
    image = frontend(torch.linspace(0, 1, 16).view(1, 1, 4, 4))
    assert image[0, 0].flatten()[[0, -1]].tolist() == pytest.approx([0, 255], abs=0.01)
    gradients = torch.autograd.grad(image.sum(), list(frontend.parameters()))
    assert all(gradient.isfinite() for gradient in gradients)


def test_gamma_matches_bilinear_demosaicing_followed_by_a_power():
    mosaic = np.random.default_rng(0).random((16, 20))
    frontend = build_frontend("gamma", rescale=False, gamma=0.5).double()
    actual = frontend(torch.tensor(mosaic)[None, None]).detach()
    red_blue_kernel = np.outer([1, 2, 1], [1, 2, 1]) / 4
    green_kernel = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4
    for channel, kernel in enumerate((red_blue_kernel, green_kernel, red_blue_kernel)):
        channel_mask = make_mosaic(np.tile(np.eye(3)[channel], (16, 20, 1)))
        expected = scipy.ndimage.convolve(mosaic * channel_mask, kernel, mode="mirror") ** 0.5
        np.testing.assert_allclose(actual[0, channel], expected, rtol=1e-5)


@pytest.mark.parametrize("rescale", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gamma", {}),
        ("erf", {}),
        *(("yeo_johnson", {"lmbda": lmbda}) for lmbda in (0.35, 0, 1e-6, -0.5)),
    ],
)
def test_curve_gradients_match_finite_differences(name, options, rescale):
    frontend = build_frontend(name, rescale=rescale, **options).double()
    parameter_names, parameters = zip(*frontend.named_parameters(), strict=True)
    mosaic = torch.linspace(0.05, 0.95, 16, dtype=torch.float64).view(1, 1, 4, 4).requires_grad_()

    def run_frontend(mosaic, *parameters):
        state_dict = dict(zip(parameter_names, parameters, strict=True))
        return functional_call(frontend, state_dict, (mosaic,)).clone()

    assert torch.autograd.gradcheck(run_frontend, (mosaic, *parameters))


@pytest.mark.parametrize("name", ["identity", "gamma", "erf", "yeo_johnson"])
def test_rescaled_curve_spans_0_to_255(name):
    frontend = build_frontend(name)
    assert frontend(torch.zeros(1, 1, 4, 4)).abs().max() < 1e-4
    assert (frontend(torch.ones(1, 1, 4, 4)) - 255).abs().max() < 1e-3


def test_curve_rejects_non_positive_input_scale():
    with pytest.raises(RawError, match="input_scale must be above 0, got 0"):
        build_frontend("gamma", input_scale=0)
