"""The conditions under which `MODEL.COMPILE` takes effect."""

import sys

import pytest

from rawdet.d2.modeling.optimization import can_compile_for_gpu


@pytest.mark.parametrize(("device", "expected"), [("cuda:0", False), ("cuda:1", True)])
def test_can_compile_for_gpu_requires_compute_capability_7(monkeypatch, device, expected):
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr("rawdet.d2.modeling.optimization.find_spec", lambda name: name == "triton")
    capabilities = {"cuda:0": (6, 1), "cuda:1": (7, 0)}
    monkeypatch.setattr("torch.cuda.get_device_capability", capabilities.get)
    assert can_compile_for_gpu(device) == expected
