"""Fusing batch norms into convolutions, and the demosaic into the stem, preserves the output."""

import pytest
import torch

from rawdet.d2.config import load_config
from rawdet.d2.modeling.meta_arch import build_raw_model
from rawdet.d2.modeling.optimization import optimize_for_inference
from rawdet.d2.modeling.stem import fold_demosaic_into_stem
from rawdet.frontends.demosaic import BilinearDemosaic
from tests.support.helpers import TINY_MODEL_OVERRIDES


def test_conv_bn_fusion_preserves_features():
    model = build_raw_model(load_config("quick", TINY_MODEL_OVERRIDES))
    for name, buffer in model.backbone.named_buffers():
        if "norm" in name:
            buffer.uniform_(0.5, 1.0)
    inputs = [{"image": torch.rand(1, 40, 70)}, {"image": torch.rand(1, 64, 64)}]
    expected = model.backbone(model.preprocess_image(inputs).tensor)["p3"]
    model = optimize_for_inference(model)
    actual = model.backbone(model.preprocess_image(inputs).tensor)["p3"]
    assert model.backbone.bottom_up.stem.conv1.norm is None
    assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize("channel_order", ["RGB", "BGR"])
def test_stem_with_folded_demosaic_matches_separate_demosaic(channel_order):
    stem = torch.nn.Conv2d(3, 4, 7, 2, 3)
    mosaic = torch.rand(1, 1, 32, 32)
    stem.weight.data = torch.nn.functional.pad(torch.randn(4, 3, 5, 5), (1,) * 4)
    rgb_image = BilinearDemosaic()(mosaic)
    expected = stem(rgb_image if channel_order == "RGB" else rgb_image.flip(1))
    fold_demosaic_into_stem(stem, channel_order)
    interior = (..., slice(2, -2), slice(2, -2))
    torch.testing.assert_close(stem(mosaic.expand(1, 3, 32, 32))[interior], expected[interior])
