"""Mapping of a model's predictions to the label frame.

Evaluation runs on the full frame, as `rawdet detect` does, but the labels may refer to a crop.
Detectron2's post-processing only scales predictions, so a forward hook applies the crop.
"""

from __future__ import annotations

from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import nn

from rawdet.raw.frame import Box, map_points

COVERED_BOX_KEY = "covers"
"""The key in a model input for the `Box` of the label frame that the input image covers."""

_BOX_FIELD_BY_OUTPUT_KEY = {"instances": "pred_boxes", "proposals": "proposal_boxes"}


def register_label_frame_hook(model: Any) -> None:
    """Register a forward hook that maps the boxes and masks of `model` to the label frame.

    The hook uses each input's `COVERED_BOX_KEY`, if present. This function is idempotent.
    """
    if not getattr(model, "has_label_frame_hook", False):
        model.register_forward_hook(_map_outputs_to_label_frame, with_kwargs=True)
        model.has_label_frame_hook = True


def _map_outputs_to_label_frame(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any
) -> None:
    if model.training:
        return
    batched_inputs = args[0] if args else kwargs["batched_inputs"]
    for sample, output in zip(batched_inputs, outputs, strict=True):
        for key, box_field in _BOX_FIELD_BY_OUTPUT_KEY.items():
            if COVERED_BOX_KEY in sample and key in output:
                output[key] = _map_instances(output[key], box_field, sample[COVERED_BOX_KEY])


def _map_instances(instances: Instances, box_field: str, covered_box: Box) -> Instances:
    """Map the image extent to `covered_box`, clip the boxes, and drop those that become empty."""
    height, width = instances.image_size
    boxes = instances.get(box_field).tensor
    corners = map_points(boxes.numpy(force=True), (0, 0, width, height), covered_box)
    mapped_boxes = Boxes(boxes.new_tensor(corners))
    mapped_boxes.clip(instances.image_size)
    instances.set(box_field, mapped_boxes)
    if instances.has("pred_masks"):
        x0, y0, x1, y1 = covered_box
        # Nearest-neighbor resampling of the (N, H, W) masks, one axis at a time.
        for axis, length, start, end in ((1, height, y0, y1), (2, width, x0, x1)):
            pixel_centers = torch.arange(length, device=boxes.device) + 0.5
            source_positions = (pixel_centers - start) * (length / (end - start))
            source_indices = source_positions.long().clamp(0, length - 1)
            instances.pred_masks = instances.pred_masks.index_select(axis, source_indices)
    return instances[mapped_boxes.nonempty()]
