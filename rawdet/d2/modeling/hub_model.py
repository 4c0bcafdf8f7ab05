"""A Detectron2 meta-architecture that wraps a transformers object detector."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torchvision.ops import box_convert

from rawdet.d2.checkpoint.huggingface import load_hub_model
from rawdet.d2.config.accessors import get_inference_size, sample_min_size
from rawdet.d2.modeling.frontend import (
    BatchedInputs,
    apply_frontend_to_batch,
    build_frontend_from_config,
)
from rawdet.d2.modeling.postprocessing import register_label_frame_hook
from rawdet.detectors.conv_bn_fusion import convert_to_channels_last, fuse_batch_norms_on_forward
from rawdet.detectors.huggingface.preprocessor import (
    HubPreprocessor,
    get_model_class_names,
    is_layout_model,
)
from rawdet.labels.class_names import map_class_indices
from rawdet.raw.resampling import InputSize
from rawdet.utils.errors import RawError
from rawdet.utils.torch_utils import has_fast_bfloat16


@META_ARCH_REGISTRY.register()
class HubModel(nn.Module):
    """Trains and evaluates a transformers object detector in Detectron2.

    Select it with `MODEL.META_ARCHITECTURE HubModel`. It receives mosaics that `RawMapper` has not
    upscaled, and resizes the front-end's output. The images of a training batch are resized to one
    shape, because some model families cannot mask padding. Batch norms are frozen, and dropout is
    disabled.

    Args:
        cfg: A config with the keys of `add_rawdet_config`. `MODEL.WEIGHTS` is the pretrained
            model, `MODEL.CLASS_NAMES` the classes to predict (by default the pretrained ones), and
            `MODEL.FRONTEND` the front-end. `MODEL.HUB.FREEZE_BACKBONE` freezes the backbone.
            `SOLVER.AMP.ENABLED` selects bfloat16 for training, on hardware that accelerates it.

    Attributes:
        detector: The transformers model.
        frontend: The front-end. The attribute is absent if `MODEL.FRONTEND.NAME` is empty.
        class_names: The class names that `gt_classes` and `pred_classes` index.
        has_new_classes: Whether the pretrained model lacks any of `class_names`.
        initial_weights_path: The `MODEL.WEIGHTS` that the constructor loaded.
        architecture: The serialized model and processor configs. Checkpoints store them, so that
            they load without the pretrained model.

    Raises:
        RawError: If `cfg` enables patches or masks, or freezes a detector that lacks a class.
    """

    def __init__(self, cfg: CfgNode) -> None:
        # These modules import transformers, which is optional.
        from rawdet.detectors.huggingface.class_head import find_class_head_keys, replace_class_head
        from rawdet.detectors.huggingface.serialization import (
            serialize_architecture,
            suppress_transformers_logging,
        )

        super().__init__()
        if cfg.INPUT.RAW.PATCH_SIZE or cfg.MODEL.MASK_ON:
            raise RawError(
                "a hub model requires INPUT.RAW.PATCH_SIZE 0 and MODEL.MASK_ON False, "
                f"got {cfg.INPUT.RAW.PATCH_SIZE} and {cfg.MODEL.MASK_ON}"
            )
        self.initial_weights_path = cfg.MODEL.WEIGHTS
        self._cfg = cfg.clone()
        detector, processor = load_hub_model(cfg.MODEL.WEIGHTS)

        pretrained_classes = get_model_class_names(detector)
        requested_classes = list(cfg.MODEL.CLASS_NAMES)
        pretrained_indices = map_class_indices(requested_classes, pretrained_classes)
        is_frozen = cfg.MODEL.FRONTEND.FREEZE_DETECTOR
        self.has_new_classes = -1 in pretrained_indices
        if is_frozen and self.has_new_classes:
            new_class = requested_classes[pretrained_indices.index(-1)]
            raise RawError(
                f"{cfg.MODEL.WEIGHTS}: has no class {new_class!r}, and a frozen detector cannot "
                "learn one; set MODEL.FRONTEND.FREEZE_DETECTOR False"
            )
        self.class_names = requested_classes or pretrained_classes
        # A frozen head keeps all its classes, since removing some would change the others' scores.
        head_classes = pretrained_classes if is_frozen else self.class_names
        # The index in the head's output of each of `class_names`.
        self._head_indices = torch.tensor(
            pretrained_indices if is_frozen and requested_classes else range(len(self.class_names))
        )
        with suppress_transformers_logging():
            detector = replace_class_head(detector, head_classes)
            self._class_head_keys = find_class_head_keys(detector)

        # Reallocate the weights: their memory alignment in the file would affect rounding.
        for parameter in detector.parameters():
            parameter.data = parameter.data.clone()
        self.detector: Any = convert_to_channels_last(detector).to(cfg.MODEL.DEVICE)
        self.detector.requires_grad_(True)
        self.architecture = serialize_architecture(self.detector, processor)
        self.preprocessor = HubPreprocessor(self.detector, processor, get_inference_size(cfg))
        self.backbone.requires_grad_(not cfg.MODEL.HUB.FREEZE_BACKBONE)
        for batch_norm in _find_batch_norms(self.detector):
            batch_norm.requires_grad_(False)
        _disable_dropout(fuse_batch_norms_on_forward(self.detector))
        self._is_autocast_enabled = cfg.SOLVER.AMP.ENABLED and has_fast_bfloat16(self.device)
        if self._is_autocast_enabled:
            self.preprocessor.keep_heads_in_float32()
        if cfg.MODEL.FRONTEND.NAME:
            self.frontend = build_frontend_from_config(cfg)
        register_label_frame_hook(self)
        self.train()

    @property
    def device(self) -> torch.device:
        """The device of the detector's parameters."""
        return next(self.detector.parameters()).device

    @property
    def backbone(self) -> nn.Module:
        """The detector's backbone."""
        return self.preprocessor.backbone

    def get_class_head_parameters(self) -> set[nn.Parameter]:
        """Return the parameters whose shape depends on the number of classes."""
        return {self.detector.get_parameter(key) for key in self._class_head_keys}

    def train(self, mode: bool = True) -> HubModel:
        """Set the training mode, but keep the detector's batch norms in evaluation mode."""
        super().train(mode)
        for batch_norm in _find_batch_norms(self.detector):
            batch_norm.eval()  # small batches give noisy statistics
        return self

    def forward(
        self, batched_inputs: BatchedInputs
    ) -> dict[str, Tensor] | list[dict[str, Instances]]:
        """Compute the loss in training mode, and the detections in evaluation mode.

        Args:
            batched_inputs: Outputs of `RawMapper`.

        Returns:
            In training, a dict with the scalar "loss". In evaluation, one dict for each input,
            whose "instances" has `pred_boxes` in the label frame, `scores` and `pred_classes`.
        """
        if hasattr(self, "frontend"):
            images = apply_frontend_to_batch(self.frontend, batched_inputs, self.device)
        else:
            images = [sample["image"].to(self.device).float() for sample in batched_inputs]
        if self.training:
            gt_instances = [sample["instances"] for sample in batched_inputs]
            return {"loss": self._compute_loss(images, gt_instances)}
        outputs = []
        for image, sample in zip(images, batched_inputs, strict=True):
            instances = self._predict_instances(image)
            instances = detector_postprocess(instances, sample["height"], sample["width"])
            outputs.append({"instances": instances})
        return outputs

    def _compute_loss(self, images: list[Tensor], gt_instances: list[Instances]) -> Tensor:
        """Resize the (3, H, W) `images` to one random size, and return the detector's loss."""
        if is_layout_model(self.detector):
            raise RawError(
                f"{self.initial_weights_path}: transformers has no loss for "
                f"{self.detector.config.model_type!r} models; choose another MODEL.WEIGHTS"
            )
        input_cfg = self._cfg.INPUT
        min_size = sample_min_size(input_cfg.MIN_SIZE_TRAIN, input_cfg.MIN_SIZE_TRAIN_SAMPLING)
        input_size = InputSize(
            min_size=min_size, max_size=input_cfg.MAX_SIZE_TRAIN, enlarge=input_cfg.RAW.ENLARGE
        )
        preprocessor = replace(self.preprocessor, size=input_size)
        pixel_values = preprocessor.preprocess_float([image[None] for image in images])
        labels = [
            _convert_to_hub_labels(instances, self._head_indices, self.device)
            for instances in gt_instances
        ]
        try:
            with torch.autocast(self.device.type, torch.bfloat16, self._is_autocast_enabled):
                return self._run_detector(pixel_values, labels=labels).loss
        except ValueError as error:
            # The Hungarian matcher raises on NaN before the training loop can detect divergence.
            with torch.no_grad():
                if self.detector(pixel_values=pixel_values).logits.isfinite().all():
                    raise
            raise FloatingPointError from error

    def _run_detector(self, pixel_values: Tensor, **inputs: Any) -> Any:
        """Call the detector, and raise `RawError` if `pixel_values` is too small for it."""
        try:
            return self.detector(pixel_values=pixel_values, **inputs)
        except RuntimeError as error:
            if "index k out of range" not in str(error):  # from the top-k selection of queries
                raise
            height, width = pixel_values.shape[-2:]
            raise RawError(
                f"{self.initial_weights_path}: a {width}×{height} input has fewer feature "
                "positions than the model has queries; increase --size or INPUT.MIN_SIZE_*"
            ) from error

    def _predict_instances(self, image: Tensor) -> Instances:
        """Return the detections of `class_names`, in the pixels of the (3, H, W) `image`."""
        outputs = self._run_detector(self.preprocessor.preprocess_float([image[None]]))
        image_size = (image.shape[1], image.shape[2])
        ((boxes, scores, head_classes),) = self.preprocessor.decode_detections(outputs, image_size)
        matches = head_classes[:, None] == self._head_indices.to(self.device)
        keep_indices, classes = matches.nonzero().unbind(1)
        return Instances(
            image_size,
            pred_boxes=Boxes(boxes[keep_indices]),
            scores=scores[keep_indices],
            pred_classes=classes,
        )


def _convert_to_hub_labels(
    instances: Instances, head_indices: Tensor, device: torch.device
) -> dict[str, Tensor]:
    """Return ground truth in transformers' format, with normalized cx, cy, w, h boxes."""
    height, width = instances.image_size
    boxes = instances.gt_boxes.tensor / torch.tensor((width, height, width, height))
    labels = {
        "class_labels": head_indices[instances.gt_classes],
        "boxes": box_convert(boxes, "xyxy", "cxcywh"),
    }
    return {key: value.to(device, non_blocking=True) for key, value in labels.items()}


def _find_batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


def _disable_dropout(model: nn.Module) -> None:
    """Zero all dropout rates. Dropout delays convergence in short runs, and is slow on a CPU."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if name.endswith(("dropout", "dropout_prob")) and isinstance(value, float):
                setattr(module, name, 0.0)
