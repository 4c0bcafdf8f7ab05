"""timm's ImageNet ResNets as Detectron2 backbones."""

import pytest
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from rawdet import RawError
from rawdet.d2 import Trainer
from rawdet.d2.checkpoint.checkpointer import RawCheckpointer
from rawdet.d2.config import load_config
from rawdet.d2.modeling.meta_arch import build_raw_model
from tests.support.helpers import TINY_MODEL_OVERRIDES, write_toy_dataset

FASTER_RCNN_CONFIG = "COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml"

pytestmark = pytest.mark.network


@pytest.mark.parametrize(("depth", "config"), [(18, "quick"), (50, FASTER_RCNN_CONFIG)])
def test_timm_resnet_features_match_torchvision(depth, config):
    repository = f"timm/resnet{depth}.tv_in1k"
    cfg = load_config(config, ["MODEL.WEIGHTS", repository, "MODEL.FRONTEND.NAME", ""])
    model = build_raw_model(cfg).eval()
    RawCheckpointer(model, cfg).load(cfg.MODEL.WEIGHTS)
    reference = getattr(torchvision.models, f"resnet{depth}")().eval()
    reference.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
    image = torch.rand(3, 64, 96)
    normalize = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = torch.nn.Sequential(*list(reference.children())[:-2])(normalize(image)[None])
    actual = model.backbone.bottom_up(model.preprocess_image([{"image": image * 255}]).tensor)
    assert cfg.INPUT.FORMAT == "RGB"
    torch.testing.assert_close(actual["res5"], expected, atol=2e-3, rtol=1e-3)


def test_trainer_rejects_weights_of_another_resnet_depth(tmp_path):
    write_toy_dataset()
    overrides = ["MODEL.WEIGHTS", "timm/resnet18.tv_in1k", "OUTPUT_DIR", str(tmp_path)]
    with pytest.raises(RawError, match="resnet18"):
        Trainer(load_config("quick", [*TINY_MODEL_OVERRIDES, *overrides])).resume_or_load(False)
