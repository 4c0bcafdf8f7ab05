"""Tiny models for tests: hub detectors with random weights, and a LazyConfig Mask R-CNN."""

import torch
import transformers

TINY_MODEL_CLASS_NAMES = ["person", "N/A", "car", "motorcycle"]
MODEL_FAMILIES = ("detr", "conditional_detr", "yolos", "rt_detr", "d_fine")
"""The families that the end-to-end tests run. `save_tiny_model` supports every family."""

_RESNET_OPTIONS = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4}
_VIT_OPTIONS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_SHORT_EDGE_PROCESSORS = {
    "detr": "Detr",
    "table-transformer": "Detr",
    "conditional_detr": "ConditionalDetr",
    "dab-detr": "ConditionalDetr",
    "deformable_detr": "DeformableDetr",
    "yolos": "Yolos",
}
_SQUARE_PROCESSORS = {
    "rf_detr": ("RfDetr", 112),
    "lw_detr": ("DeformableDetr", 128),
    "pp_doclayout_v2": ("PPDocLayoutV2", 96),
    "pp_doclayout_v3": ("PPDocLayoutV3", 96),
    "pp_doclayout_v4": ("PPDocLayoutV4", 96),
}


def _build_config(family):
    """Return a narrow config with the published patch size, window count and strides."""
    options = {"id2label": dict(enumerate(TINY_MODEL_CLASS_NAMES))}
    if family == "yolos":
        sizes = {"intermediate_size": 32, "image_size": [64, 96], "num_detection_tokens": 12}
        return transformers.YolosConfig(**_VIT_OPTIONS, **sizes, **options)
    width_key = "hidden_size" if family in ("dab-detr", "pp_doclayout_v4") else "d_model"
    options |= {width_key: 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 12}
    if family in ("rf_detr", "lw_detr"):
        options |= {
            "group_detr": 2,
            "decoder_self_attention_heads": 2,
            "decoder_cross_attention_heads": 2,
        }
    else:
        options |= {"encoder_layers": 1, "encoder_ffn_dim": 32}
    if family not in ("rf_detr", "lw_detr", *_SHORT_EDGE_PROCESSORS):
        options |= {
            "encoder_hidden_dim": 32,
            "encoder_in_channels": [16, 16, 32],
            "decoder_in_channels": [32] * 3,
            "num_denoising": 4 if family in ("deimv2", "rt_detr_v2") else 0,
        }
    options |= {
        "lw_detr": {"projector_scale_factors": [1.0]},
        "pp_doclayout_v2": {
            "class_thresholds": [0.5] * 4,
            "class_order": [0, 1, 2, 3],
            "reading_order_config": {"num_hidden_layers": 1, "intermediate_size": 32},
        },
        "pp_doclayout_v3": {"x4_feat_dim": 8, "mask_feature_channels": [8, 8]},
    }.get(family, {})
    backbone = _build_backbone_config(family)
    return transformers.AutoConfig.for_model(family, backbone_config=backbone, **options)


def _build_backbone_config(family):
    if family == "rf_detr":
        return transformers.RfDetrDinov2Config(
            **_VIT_OPTIONS, patch_size=14, num_windows=4, image_size=518, out_indices=[1, 2]
        )
    if family == "lw_detr":
        return transformers.LwDetrViTConfig(
            **_VIT_OPTIONS, num_windows=16, window_block_indices=[0], out_indices=[1, 2]
        )
    if family in _SHORT_EDGE_PROCESSORS:
        out_indices = [2, 3, 4] if family == "deformable_detr" else [4]
        return transformers.ResNetConfig(**_RESNET_OPTIONS, out_indices=out_indices)
    if family.startswith("rt_detr"):
        return transformers.RTDetrResNetConfig(**_RESNET_OPTIONS, out_indices=[2, 3, 4])
    return transformers.HGNetV2Config(
        stem_channels=[3, 8, 8],
        stage_in_channels=[8, 8, 16, 16],
        stage_mid_channels=[8] * 4,
        stage_out_channels=[8, 16, 16, 32],
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        hidden_sizes=[8, 16, 16, 32],
        out_indices=[1, 2, 3, 4] if family == "pp_doclayout_v3" else [2, 3, 4],
    )


def _build_processor(family):
    if family in _SHORT_EDGE_PROCESSORS:
        return getattr(transformers, f"{_SHORT_EDGE_PROCESSORS[family]}ImageProcessor")(
            size={"shortest_edge": 96, "longest_edge": 160},
            image_mean=[0.3, 0.5, 0.6],
            image_std=[0.3, 0.2, 0.4],
        )
    prefix, length = _SQUARE_PROCESSORS.get(family, ("RTDetr", 96))
    return getattr(transformers, f"{prefix}ImageProcessor")(
        size={"height": length, "width": length}
    )


def save_tiny_model(directory, family="detr"):
    """Save a tiny detector of `family` and its image processor, and return `directory`.

    The weights are resampled, because the default initialization gives boxes that ignore the image.
    """
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_config(_build_config(family))
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, 2 if "query_position" in name else 1.4 / tensor[0].numel() ** 0.5)
        elif name.endswith(("running_var", ".weight")):
            tensor.uniform_(0.7, 1.3)
        elif name.endswith(("running_mean", "bias")):
            tensor.normal_(0, 0.1)
    model.save_pretrained(directory)
    _build_processor(family).save_pretrained(directory)
    return directory


def simulate_transformers_upgrade(monkeypatch):
    """Change the version that transformers reports, and that it writes into configs."""
    for module in ("transformers", "transformers.configuration_utils"):
        monkeypatch.setattr(f"{module}.__version__", "5.999.0")


_LAZY_CONFIG = """
from pathlib import Path

from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.data import transforms as T
from detectron2.layers import ShapeSpec
from detectron2.modeling.backbone.resnet import BasicBlock
from fvcore.common.param_scheduler import MultiStepParamScheduler

Path(__file__).with_name("ran").touch()
model = model_zoo.get_config("common/models/mask_rcnn_fpn.py").model
optimizer = model_zoo.get_config("common/optim.py").SGD
dataloader = model_zoo.get_config("common/data/coco.py").dataloader
train = model_zoo.get_config("common/train.py").train
lr_multiplier = L(MultiStepParamScheduler)(values=[1, 0.1], milestones=[1, 2])
rawdet = {"MODEL.FRONTEND.NAME": "yeo_johnson"}

model.pixel_std, model.backbone.out_channels = [60.0] * 3, 8
model.backbone.bottom_up.stem.out_channels = 8
model.backbone.bottom_up.stages = [
    [L(BasicBlock)(in_channels=8 + i, out_channels=9 + i, stride=1 + (i > 0), norm="")]
    for i in range(4)
]
model.proposal_generator.post_nms_topk, model.proposal_generator.head.in_channels = (16, 16), 8
model.roi_heads.batch_size_per_image = 8
model.roi_heads.box_head.update(input_shape=ShapeSpec(8, 7, 7), fc_dims=[16])
model.roi_heads.box_predictor.input_shape = ShapeSpec(16)
model.roi_heads.mask_head.update(input_shape=ShapeSpec(8, 14, 14), conv_dims=[8, 8])
dataloader.train.update(total_batch_size=2, num_workers=0)
dataloader.train.dataset.names, dataloader.test.dataset.names = "toy_train", "toy_val"
dataloader.train.mapper.augmentations[0].short_edge_length = (64, 72)
dataloader.test.mapper.augmentations[0].short_edge_length = 64
optimizer.lr, train.max_iter, train.seed = 0.001, 3, 1
"""


def write_lazy_config(directory):
    """Write a narrow Mask R-CNN config for the toy dataset. Executing it creates the file `ran`."""
    (directory / "tiny.py").write_text(_LAZY_CONFIG)
    return directory / "tiny.py"
