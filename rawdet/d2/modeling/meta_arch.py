"""Attachment of a front-end to a Detectron2 model, without renaming any checkpoint key."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN, build_model
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from rawdet.d2.compat import compute_padded_size
from rawdet.d2.config.lazy import is_lazy_config
from rawdet.d2.modeling.frontend import (
    BatchedInputs,
    apply_frontend_to_batch,
    build_frontend_from_config,
)
from rawdet.d2.modeling.hub_model import HubModel
from rawdet.d2.modeling.lazy import build_lazy_model
from rawdet.d2.modeling.postprocessing import register_label_frame_hook
from rawdet.frontends import build_frontend
from rawdet.utils.errors import RawError


def attach_frontend(
    model: nn.Module, frontend: nn.Module | str, input_format: str | None = None, **options: Any
) -> nn.Module:
    """Modify a Detectron2 model in place, so that it accepts the mosaics of `RawMapper`.

    The model's state dict gains the "frontend." keys, and its other keys are unchanged.

    Args:
        model: A model with a `preprocess_image` method, such as `GeneralizedRCNN` or `RetinaNet`.
        frontend: A front-end module, or the name of a registered front-end, such as "adaptive".
        input_format: The channel order that the weights expect, "RGB" or "BGR". Defaults to
            `model.input_format`, and otherwise to Detectron2's default, "BGR".
        **options: Keyword arguments for `build_frontend`, if `frontend` is a name.

    Returns:
        `model`.

    Raises:
        RawError: If `model` has no `preprocess_image`, or the input format is not RGB or BGR.
    """
    if not hasattr(model, "preprocess_image"):
        raise RawError(
            f"a front-end requires a model with `preprocess_image`, got {type(model).__name__}"
        )
    untyped_model: Any = (
        model  # nn.Module's type hints allow only tensors and modules as attributes
    )
    input_format = input_format or getattr(model, "input_format", None) or "BGR"
    if input_format not in ("RGB", "BGR"):
        raise RawError(f"INPUT.FORMAT must be RGB or BGR with a front-end, got {input_format}")
    if isinstance(frontend, str):
        frontend = build_frontend(frontend, **options)
    untyped_model.frontend = frontend.to(untyped_model.device).train(model.training)
    untyped_model.frontend_format = input_format
    if not isinstance(model, RawRCNN):  # `RawRCNN` overrides both methods
        # A wrapper module would rename the keys, and a dynamic subclass could not be pickled.
        untyped_model.preprocess_image = partial(_preprocess_mosaics, model)
        if hasattr(model, "visualize_training"):
            untyped_model.visualize_training = partial(_visualize_training, model)
    register_label_frame_hook(model)
    return model


def detach_frontend(model: nn.Module) -> nn.Module | None:
    """Remove and return the front-end of `model`, if any, so that it accepts 3-channel images."""
    frontend = getattr(model, "frontend", None)
    if frontend is not None:
        del model.frontend
        for method_name in ("preprocess_image", "visualize_training"):
            vars(model).pop(method_name, None)
    return frontend


def _run_frontend(model: Any, batched_inputs: BatchedInputs) -> list[Tensor]:
    """Return the front-end's (3, H, W) output for each input, in the model's channel order."""
    images = apply_frontend_to_batch(model.frontend, batched_inputs, model.device)
    return [image.flip(0) for image in images] if model.frontend_format == "BGR" else images


def _preprocess_mosaics(model: Any, batched_inputs: BatchedInputs) -> ImageList:
    """Apply the front-end, then normalize, pad and batch the images."""
    images = [
        (image - model.pixel_mean) / model.pixel_std
        for image in _run_frontend(model, batched_inputs)
    ]
    image_sizes = [(image.shape[1], image.shape[2]) for image in images]
    height, width = compute_padded_size(model.backbone, image_sizes)
    # Pad out of place: 0.6's `ImageList.from_tensors` fails on several images that need gradients.
    padded_images = [
        F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images
    ]
    return ImageList(torch.stack(padded_images), image_sizes)


@torch.no_grad()
def _make_visualization_inputs(model: nn.Module, batched_inputs: BatchedInputs) -> BatchedInputs:
    """Return the first input, with the front-end's output in [0, 255] in place of its mosaic."""
    image = _run_frontend(model, batched_inputs[:1])[0].cpu()
    image = (image - image.min()) * (255 / (image.max() - image.min() + 1e-12))
    return [{**batched_inputs[0], "image": image}]


def _visualize_training(
    model: Any, batched_inputs: BatchedInputs, results: list[Instances]
) -> None:
    """Call the `visualize_training` of the model's class on the front-end's output."""
    visualization_inputs = _make_visualization_inputs(model, batched_inputs)
    type(model).visualize_training(model, visualization_inputs, results)


@META_ARCH_REGISTRY.register()
class RawRCNN(GeneralizedRCNN):
    """A `GeneralizedRCNN` that applies a front-end to the mosaics of `RawMapper`.

    Select it with `MODEL.META_ARCHITECTURE RawRCNN`, or construct it either as `RawRCNN(cfg)` or
    with the arguments below. In evaluation, its boxes and masks are in the label frame.

    Args:
        frontend: The front-end, or None for a model that accepts 3-channel images.
        **arguments: The arguments of `GeneralizedRCNN`, such as `backbone` and `roi_heads`.
    """

    @configurable
    def __init__(self, *, frontend: nn.Module | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        register_label_frame_hook(self)
        if frontend is not None:
            attach_frontend(self, frontend)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Return the constructor arguments for `cfg`, with the front-end of `MODEL.FRONTEND`."""
        arguments = super().from_config(cfg)
        frontend = build_frontend_from_config(cfg) if cfg.MODEL.FRONTEND.NAME else None
        return {**arguments, "frontend": frontend}

    def preprocess_image(self, batched_inputs: BatchedInputs) -> ImageList:
        """Apply the front-end, if any, then normalize, pad and batch the images."""
        if hasattr(self, "frontend"):
            return _preprocess_mosaics(self, batched_inputs)
        return super().preprocess_image(batched_inputs)

    def visualize_training(self, batched_inputs: BatchedInputs, proposals: list[Instances]) -> None:
        """Draw the ground truth and the proposals on the front-end's output, for TensorBoard.

        Args:
            batched_inputs: Outputs of `RawMapper`. Only the first is drawn.
            proposals: The proposals for each input.
        """
        if hasattr(self, "frontend"):
            batched_inputs = _make_visualization_inputs(self, batched_inputs)
        super().visualize_training(batched_inputs, proposals)


def build_raw_model(cfg: CfgNode) -> nn.Module:
    """Build the model of any config, then attach and freeze modules as `MODEL.FRONTEND` says."""
    if cfg.MODEL.META_ARCHITECTURE not in META_ARCH_REGISTRY:
        raise RawError(f"MODEL.META_ARCHITECTURE {cfg.MODEL.META_ARCHITECTURE!r} is not registered")
    model: Any = build_lazy_model(cfg) if is_lazy_config(cfg) else build_model(cfg)
    register_label_frame_hook(model)
    if cfg.MODEL.FRONTEND.NAME and not hasattr(model, "frontend"):
        attach_frontend(model, build_frontend_from_config(cfg), cfg.INPUT.FORMAT)
    if cfg.MODEL.FRONTEND.NAME and not cfg.MODEL.FRONTEND.LR_FACTOR:
        model.frontend.requires_grad_(False)  # skips the backward pass through the front-end
    if cfg.MODEL.FRONTEND.FREEZE_DETECTOR:
        for name, module in model.named_children():
            if name != "frontend":
                module.requires_grad_(False)
                if not isinstance(model, HubModel):  # `HubModel` always freezes its batch norms
                    FrozenBatchNorm2d.convert_frozen_batchnorm(module)
    return model
