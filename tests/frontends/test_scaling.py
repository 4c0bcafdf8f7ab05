"""Tests of the OpenCV implementation of 2× scaling against torch's operators."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from rawdet.frontends.scaling import downsample_2x, upsample_2x


@given(st.integers(1, 21), st.integers(1, 21))
def test_scaling_matches_torch(height, width):
    image = torch.rand(2, 5, height, width)[:, 1:4]  # not contiguous
    padded = F.pad(image, (0, width % 2, 0, height % 2), mode="replicate")
    assert torch.allclose(downsample_2x(image), F.avg_pool2d(padded, 2), atol=1e-6)
    upsampled = F.interpolate(image, scale_factor=2, mode="bilinear")
    assert torch.allclose(upsample_2x(image, upsampled), upsampled, atol=1e-6)
