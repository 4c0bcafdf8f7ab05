"""Tests, on the CPU, that the front-ends compile and cause no host-device synchronization."""

from functools import cache

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rawdet.frontends import apply_frontend, build_frontend, build_untrained_frontend
from rawdet.raw.bayer import resize
from rawdet.simulation.exposure import simulate_exposure
from rawdet.simulation.scenes import generate_scene_frame

FRONTEND_SPECS = "identity gamma erf yeo_johnson adaptive ram simrod".split()
FRONTEND_SPECS += ["adaptive,denoise_luma=True", "yeo_johnson,lmbda=0", "yeo_johnson,rescale=False"]


@cache
def simulate_frame(ev):
    frame = resize(generate_scene_frame(1), (48, 64))
    return simulate_exposure(frame, np.random.default_rng(0), (2**ev,) * 3)


def make_inputs(ev, device="cpu"):
    """Return the `mosaic` and `color` arguments of a front-end."""
    frame = simulate_frame(ev)
    mosaic = torch.from_numpy(frame.linear())[None, None]
    color = torch.from_numpy(frame.color())[None]
    return mosaic.to(device), color.to(device)


class ForbidHostTensors(TorchDispatchMode):
    """Fails on an operator that receives a non-scalar tensor that is not on the meta device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = filter(torch.is_tensor, torch.utils._pytree.tree_leaves((args, kwargs)))
        assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), function
        return function(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize("spec", FRONTEND_SPECS)
def test_frontend_makes_no_host_device_transfer(spec):
    """A meta tensor has no values, so reading one raises an error."""
    frontend = build_untrained_frontend(spec, allow_random=True).to("meta").requires_grad_()
    mosaic, color = make_inputs(0, "meta")
    with ForbidHostTensors():
        with torch.no_grad():
            frontend.process_mosaic(mosaic, color)
        frontend.train().process_mosaic(mosaic.requires_grad_(), color).sum().backward()
    assert mosaic.grad.shape == mosaic.shape


@pytest.mark.slow
@pytest.mark.parametrize("spec", FRONTEND_SPECS)
def test_compiled_frontend_matches_eager_outputs_and_gradients(spec):
    torch.compiler.reset()
    frontend = build_untrained_frontend(spec, allow_random=True).requires_grad_()
    apply_compiled = torch.compile(apply_frontend, fullgraph=True, backend="eager")
    parameters = list(frontend.parameters())
    for ev in (0, -8):
        results = []
        for function in (apply_frontend, apply_compiled):
            image = function(frontend, *make_inputs(ev))
            gradients = torch.autograd.grad(image.mean(), parameters) if parameters else ()
            results.append([image, *gradients])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_learned_denoiser_is_skipped_on_clean_frames_or_when_disabled():
    frontend = build_frontend("adaptive")
    calls = []
    frontend.learned_denoiser.register_forward_hook(lambda *_: calls.append(1))
    frontend(torch.from_numpy(generate_scene_frame(1).linear())[None, None])
    assert not calls
    frontend(*make_inputs(-8))
    assert len(calls) == 1
    frontend.load_state_dict(build_frontend("adaptive", denoise=False).state_dict())
    frontend.to("meta").process_mosaic(*make_inputs(-8, "meta"))
    assert len(calls) == 1
