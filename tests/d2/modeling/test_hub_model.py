"""The `HubModel` meta-architecture, and the names of hub repositories."""

import json

import pytest
import torch

from rawdet import RawError
from rawdet.d2 import HubModel
from rawdet.d2.checkpoint.timm_resnet import parse_timm_repository
from rawdet.d2.config import load_config
from rawdet.utils.huggingface import parse_hub_name
from tests.support.tiny_models import save_tiny_model
from tests.support.training import TINY_HUB_OVERRIDES


@pytest.mark.parametrize("family", ["detr", "d_fine"])
def test_hub_model_uses_current_buffers_after_dtype_conversion(tmp_path, family):
    overrides = ["MODEL.WEIGHTS", str(save_tiny_model(tmp_path, family)), *TINY_HUB_OVERRIDES]
    cfg = load_config("detr", [*overrides, "MODEL.FRONTEND.NAME", ""])
    inputs = [{"image": 255 * torch.rand(3, 96, 128), "height": 96, "width": 128}]
    reference = HubModel(cfg).eval()
    converted = HubModel(cfg).eval().double().float()  # `to` replaces every buffer

    @torch.no_grad()
    def predict_scores(model):
        return model(inputs)[0]["instances"].scores.float()

    initial_scores = predict_scores(reference)
    for name, buffer in reference.named_buffers():
        if name.endswith("running_var"):
            buffer *= 2
    converted.load_state_dict(reference.state_dict())
    expected = predict_scores(reference)
    assert not torch.equal(expected, initial_scores)
    assert torch.equal(predict_scores(converted), expected)
    torch.testing.assert_close(predict_scores(converted.double()), expected, atol=1e-3, rtol=0)


def test_hub_model_rejects_input_with_fewer_positions_than_queries(tmp_path):
    model_directory = save_tiny_model(tmp_path, "d_fine")
    config_path = model_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"num_queries": 300}))
    overrides = ["MODEL.WEIGHTS", str(model_directory), *TINY_HUB_OVERRIDES]
    model = HubModel(load_config("detr", [*overrides, "MODEL.FRONTEND.NAME", ""])).eval()
    with pytest.raises(RawError, match="96×96 input has fewer feature positions"):
        model([{"image": torch.zeros(3, 96, 96), "height": 96, "width": 96}])


@pytest.mark.parametrize(
    ("name", "expected", "expected_for_resnet"),
    [
        ("hf://owner/name", "owner/name", "owner/name"),
        ("hf_hub:owner/name", None, "owner/name"),
        ("hf-hub:owner/name", None, "owner/name"),
        ("timm/resnet18", None, "timm/resnet18"),
        ("timm/run/model.pth", None, None),
        ("owner/name", None, None),
        ("hf://", None, None),
    ],
)
def test_parse_hub_name_returns_repository(name, expected, expected_for_resnet):
    assert parse_hub_name(name) == expected
    assert parse_timm_repository(name) == expected_for_resnet
