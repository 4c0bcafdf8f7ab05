"""Instantiation of the model, optimizer and scheduler that a LazyConfig defines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from detectron2.config import CfgNode, instantiate
from detectron2.solver import LRMultiplier
from omegaconf import DictConfig, OmegaConf
from torch import nn

from rawdet.d2.compat import build_dense_head_group_norm
from rawdet.d2.config.lazy import get_lazy_config_path, get_target_name, load_lazy_config
from rawdet.utils.errors import wrap_errors


def build_lazy_model(cfg: CfgNode) -> nn.Module:
    """Build the LazyConfig's model, with the classes, mask setting and input format of `cfg`."""
    model_config = load_lazy_config(cfg).model
    with wrap_errors(get_lazy_config_path(cfg), "its model cannot be built", Exception):
        for node in _iterate_dict_nodes(model_config):
            if "num_classes" in node and cfg.MODEL.CLASS_NAMES:
                node.num_classes = len(cfg.MODEL.CLASS_NAMES)
            if "stride_in_1x1" in node and not cfg.MODEL.RESNETS.STRIDE_IN_1X1:
                node.stride_in_1x1 = False  # timm's ResNets have the stride in the 3x3 convolution
            if get_target_name(node) in ("RetinaNetHead", "FCOSHead") and node.get("norm") == "GN":
                node.norm = build_dense_head_group_norm
        input_settings = {
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "input_format": cfg.INPUT.FORMAT,
        }
        for key, value in input_settings.items():
            if key in model_config:
                model_config[key] = value
        if not cfg.MODEL.MASK_ON and "roi_heads" in model_config:
            for key in ("mask_head", "mask_pooler", "mask_in_features"):
                model_config.roi_heads.pop(key, None)
        return instantiate(model_config).to(cfg.MODEL.DEVICE)


def _iterate_dict_nodes(node: Any) -> Iterator[DictConfig]:
    """Yield each dict in an OmegaConf tree, without resolving interpolations."""
    if OmegaConf.is_dict(node):
        yield node
    keys = list(node) if OmegaConf.is_dict(node) else range(len(node))
    for key in keys:
        is_unresolved = OmegaConf.is_interpolation(node, key) or OmegaConf.is_missing(node, key)
        if not is_unresolved and OmegaConf.is_config(node[key]):
            yield from _iterate_dict_nodes(node[key])


def build_lazy_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Build the LazyConfig's optimizer.

    Args:
        cfg: A config that was loaded from a LazyConfig. `SOLVER.BASE_LR` is the learning rate.
        model: The model to optimize. The parameters of its front-end are excluded.
    """
    lazy_config = load_lazy_config(cfg)
    with wrap_errors(get_lazy_config_path(cfg), "its optimizer cannot be built", Exception):
        lazy_config.optimizer.params.model = model
        lazy_config.optimizer.lr = cfg.SOLVER.BASE_LR
        optimizer = instantiate(lazy_config.optimizer)
    frontend_parameters = set(getattr(model, "frontend", nn.Identity()).parameters())
    for group in optimizer.param_groups:
        group["params"] = [
            parameter for parameter in group["params"] if parameter not in frontend_parameters
        ]
    return optimizer


def build_lazy_lr_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> LRMultiplier:
    """Apply the LazyConfig's `lr_multiplier` to `optimizer`, over `cfg.SOLVER.MAX_ITER` steps."""
    lazy_config = load_lazy_config(cfg)
    with wrap_errors(get_lazy_config_path(cfg), "its lr_multiplier cannot be built", Exception):
        return LRMultiplier(optimizer, instantiate(lazy_config.lr_multiplier), cfg.SOLVER.MAX_ITER)


def get_lazy_ddp_options(cfg: CfgNode) -> dict[str, Any]:
    """Return the LazyConfig's `train.ddp` options, without `fp16_compression` on a CPU."""
    options = dict(OmegaConf.select(load_lazy_config(cfg), "train.ddp", default={}))
    if not cfg.MODEL.DEVICE.startswith("cuda"):
        options.pop("fp16_compression", None)
    return options
