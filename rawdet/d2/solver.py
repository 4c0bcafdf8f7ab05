"""Building the optimizer, with separate learning rates for the backbone and the front-end."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver.build import get_default_optimizer_params, reduce_param_groups
from torch import nn

from rawdet.d2.config.lazy import is_lazy_config
from rawdet.d2.modeling.hub_model import HubModel
from rawdet.d2.modeling.lazy import build_lazy_optimizer
from rawdet.utils.errors import RawError
from rawdet.utils.torch_utils import match_optimizer_state_strides

ParameterGroup = dict[str, Any]

_CLIP_TYPES = ("value", "norm", "full_model")


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Build the optimizer, which also clips gradients before each step if that is enabled.

    Args:
        cfg: the config, for SOLVER.* and the learning rate factors under MODEL.
        model: the detector. The parameters of its front-end, if any, form the last group.

    Raises:
        RawError: if SOLVER.OPTIMIZER or SOLVER.CLIP_GRADIENTS.CLIP_TYPE is unknown.
    """
    if is_lazy_config(cfg):
        optimizer = build_lazy_optimizer(cfg, model)
    else:
        optimizer = _build_detector_optimizer(cfg, model)
    frontend_parameters = list(getattr(model, "frontend", nn.Identity()).parameters())
    if frontend_parameters:
        learning_rate = cfg.SOLVER.BASE_LR * cfg.MODEL.FRONTEND.LR_FACTOR
        # No weight decay: a tone curve with parameters near 0 is not a simpler curve.
        optimizer.add_param_group(
            {"params": frontend_parameters, "lr": learning_rate, "weight_decay": 0.0}
        )
    clip_cfg = cfg.SOLVER.CLIP_GRADIENTS
    if clip_cfg.ENABLED:
        if clip_cfg.CLIP_TYPE not in _CLIP_TYPES:
            raise RawError(
                f"SOLVER.CLIP_GRADIENTS.CLIP_TYPE must be one of {', '.join(_CLIP_TYPES)}, "
                f"got {clip_cfg.CLIP_TYPE!r}"
            )
        optimizer.register_step_pre_hook(partial(_clip_gradients, clip_cfg))
    optimizer.register_load_state_dict_post_hook(match_optimizer_state_strides)
    return optimizer


def _build_detector_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Build the optimizer of a YAML config, for all parameters outside the front-end."""
    solver = cfg.SOLVER
    detector = nn.ModuleList(child for name, child in model.named_children() if name != "frontend")
    groups = get_default_optimizer_params(
        detector,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    backbone: Any = getattr(model.backbone, "bottom_up", model.backbone)
    groups = _scale_learning_rate(groups, set(backbone.parameters()), solver.BACKBONE_LR_FACTOR)
    if isinstance(model, HubModel):
        groups = _apply_hub_lr_factors(groups, model, cfg.MODEL.HUB)
    # With AMP, a fused step unscales the gradients itself, so clipping would see scaled values.
    clips_with_amp = solver.AMP.ENABLED and solver.CLIP_GRADIENTS.ENABLED
    optimizer_choices = {
        "SGD": (torch.optim.SGD, {"momentum": solver.MOMENTUM, "nesterov": solver.NESTEROV}),
        "ADAMW": (torch.optim.AdamW, {} if clips_with_amp else {"fused": True}),
    }
    if solver.OPTIMIZER.upper() not in optimizer_choices:
        raise RawError(f"SOLVER.OPTIMIZER must be SGD or AdamW, got {solver.OPTIMIZER!r}")
    optimizer_class, options = optimizer_choices[solver.OPTIMIZER.upper()]
    # A frozen detector has no groups, which torch rejects, so pass a placeholder and remove it.
    optimizer = optimizer_class(
        groups or [{"params": []}], lr=solver.BASE_LR, weight_decay=solver.WEIGHT_DECAY, **options
    )
    optimizer.param_groups = optimizer.param_groups[: len(groups)]
    return optimizer


def _clip_gradients(clip_cfg: CfgNode, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Clip as Detectron2 does, or by the norm of all gradients together for "full_model"."""
    parameters = [
        parameter
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.grad is not None
    ]
    if clip_cfg.CLIP_TYPE == "value":
        nn.utils.clip_grad_value_(parameters, clip_cfg.CLIP_VALUE)
    elif clip_cfg.CLIP_TYPE == "full_model":
        nn.utils.clip_grad_norm_(parameters, clip_cfg.CLIP_VALUE, clip_cfg.NORM_TYPE)
    else:
        for parameter in parameters:
            nn.utils.clip_grad_norm_(parameter, clip_cfg.CLIP_VALUE, clip_cfg.NORM_TYPE)


def _apply_hub_lr_factors(
    groups: list[ParameterGroup], model: HubModel, hub_cfg: CfgNode
) -> list[ParameterGroup]:
    """Split the class head from each group, and scale the learning rates by MODEL.HUB's factors.

    New classes need a high learning rate in the head. Without any, a low rate throughout preserves
    the pretrained weights. The groups are the same in both cases, because a resumed run has no new
    classes and must load the same optimizer state.
    """
    head_parameters = model.get_class_head_parameters()
    if model.has_new_classes:
        body_factor = 1
        head_factor = hub_cfg.CLASS_LR_FACTOR
    else:
        body_factor = hub_cfg.KNOWN_LR_FACTOR
        head_factor = hub_cfg.KNOWN_LR_FACTOR
    split_groups = []
    for group in groups:
        body = [parameter for parameter in group["params"] if parameter not in head_parameters]
        head = [parameter for parameter in group["params"] if parameter in head_parameters]
        for parameters, factor in ((body, body_factor), (head, head_factor)):
            if parameters:
                split_groups.append({**group, "params": parameters, "lr": group["lr"] * factor})
    return split_groups


def _scale_learning_rate(
    groups: list[ParameterGroup], parameters: set[nn.Parameter], factor: float
) -> list[ParameterGroup]:
    """Return `groups`, regrouped with the learning rate of `parameters` multiplied by `factor`."""
    single_parameter_groups = [
        {
            **group,
            "params": [parameter],
            "lr": group["lr"] * (factor if parameter in parameters else 1),
        }
        for group in groups
        for parameter in group["params"]
    ]
    return reduce_param_groups(single_parameter_groups)
