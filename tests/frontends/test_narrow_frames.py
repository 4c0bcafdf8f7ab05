"""Frames that resizing has reduced to a few rows or columns."""

import numpy as np
import pytest
import torch

from rawdet import build_frontend
from rawdet.frontends import apply_frontend
from rawdet.frontends.tiling import render_tiled


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("identity", "gamma", "erf", "yeo_johnson", "simrod", "adaptive")),
        pytest.param("ram", {}, marks=pytest.mark.slow),
        ("adaptive", {"denoise_luma": True}),
    ],
)
@torch.no_grad()
def test_frontend_accepts_narrow_frame(name, options):
    frontend = build_frontend(name, **options).eval()
    color = np.zeros((4, 3), np.float32)
    for shape in ((2, 800), (40, 2), (2, 2), (1, 9), (3, 40), (4, 6)):
        linear = np.random.default_rng(0).uniform(0.1, 0.5, shape).astype(np.float32)
        image = apply_frontend(frontend, torch.from_numpy(linear)[None, None], None)
        assert image.shape == (1, 3, *shape)
        assert image.isfinite().all()
        assert render_tiled(frontend, linear, color).shape == (*shape, 3)


@torch.no_grad()
def test_adaptive_preserves_colors_of_one_cell_row():
    frontend = build_frontend("adaptive")
    cell = torch.tensor([[[[0.5, 0.2], [0.2, 0.05]]]])
    color = torch.cat([torch.ones(1, 3), torch.eye(3)])[None]
    expected = frontend(cell.repeat(1, 1, 16, 16), color)[..., :2, :]
    assert torch.allclose(frontend(cell.repeat(1, 1, 1, 16), color), expected, atol=1e-3)
