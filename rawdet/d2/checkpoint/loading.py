"""Reading checkpoints in every supported format, and remapping their class heads."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from torch import Tensor

from rawdet.d2.checkpoint.safe_pickle import convert_to_tensor, read_pickle, read_torch_file
from rawdet.d2.checkpoint.timm_resnet import (
    download_timm_weights,
    parse_timm_repository,
    read_timm_resnet,
)
from rawdet.d2.file_io import download_file
from rawdet.labels.class_names import map_class_indices
from rawdet.utils.errors import RawError, wrap_errors

Checkpoint = dict[str, Any]

CHECKPOINT_FORMAT_VERSION = 2
REFERENCE_FORMAT_VERSION = 3
"""The format of a checkpoint that refers to its frozen detector instead of containing it."""
COCO_CLASSES = [category["name"] for category in COCO_CATEGORIES if category["isthing"]]

_CLASS_LAYER_PATTERN = re.compile(
    r"(cls_score|box_predictor\.(\d+\.)?bbox_pred|mask_head\.predictor)\.\w+$"
)


def read_checkpoint(weights: str) -> Checkpoint:
    """Read a checkpoint onto the CPU, without executing code from it.

    Args:
        weights: the path or URL of a torch, safetensors or `.pkl` file, a directory that contains
            model.safetensors, or the hub name of a timm ResNet.

    Returns:
        A dictionary whose "model" entry is a state dict of tensors. A checkpoint that rawdet saved
        also has a "rawdet" entry with its metadata. A frozen hub detector's weights are not
        included; `load_hub_model` resolves them.

    Raises:
        RawError: if the file is missing, is corrupt, contains code, or has a newer format.
    """
    path = resolve_weights_path(weights)
    with wrap_errors(path, "not a readable checkpoint", Exception):
        if parse_timm_repository(weights):
            return {"model": read_timm_resnet(path), "matching_heuristics": True}
        if path.endswith(".pkl"):
            checkpoint = read_pickle(path)
            if "model" not in checkpoint and not any("backbone." in key for key in checkpoint):
                blobs = checkpoint.get("blobs", checkpoint)
                model = {key: value for key, value in blobs.items() if "_momentum" not in key}
                checkpoint = {"model": model, "__author__": "Caffe2", "matching_heuristics": True}
        else:
            checkpoint = read_torch_file(path)
        if "model" not in checkpoint:
            checkpoint = {"model": checkpoint}
        for key, value in checkpoint["model"].items():
            checkpoint["model"][key] = convert_to_tensor(value)
    format_version = checkpoint.get("rawdet", {}).get("format", 0)
    if format_version > REFERENCE_FORMAT_VERSION:
        raise RawError(
            f"{path}: has format version {format_version}, expected at most "
            f"{REFERENCE_FORMAT_VERSION}; upgrade rawdet to open it"
        )
    return checkpoint


def resolve_weights_path(weights: str) -> str:
    """Return the local file for `weights` (a path, URL or hub name), downloading it if needed."""
    if repository := parse_timm_repository(weights):
        return download_timm_weights(repository)
    if "://" in weights:
        return download_file(weights, "MODEL.WEIGHTS when training, --model when detecting")
    if os.path.isfile(safetensors_path := os.path.join(weights, "model.safetensors")):
        return safetensors_path
    if not os.path.isfile(weights):
        raise RawError(f"{weights}: no such checkpoint; check MODEL.WEIGHTS")
    return weights


def count_head_classes(state_dict: Mapping[str, Tensor]) -> int | None:
    """Return the class count of the R-CNN or dense head in `state_dict`, or None if it has none."""
    for key, weight in state_dict.items():
        if key.endswith("cls_score.weight"):
            if weight.ndim == 2:
                return len(weight) - 1  # the last row is the background
            # A dense head predicts a score for each class and 4 box deltas, per anchor.
            return len(weight) * 4 // len(state_dict[key.replace("cls_score", "bbox_pred")])
    return None


def get_checkpoint_class_names(checkpoint: Checkpoint) -> list[str] | None:
    """Return the saved class names, else COCO's if the head has 80 classes, else None."""
    if class_names := checkpoint.get("rawdet", {}).get("classes"):
        return list(class_names)
    return COCO_CLASSES if count_head_classes(checkpoint["model"]) == len(COCO_CLASSES) else None


def remap_class_head(
    checkpoint: Checkpoint, initial_state: Mapping[str, Tensor], class_names: Sequence[str]
) -> None:
    """Resize a checkpoint's class-specific layers, keeping the rows of classes that match by name.

    Args:
        checkpoint: the checkpoint, which is modified in place.
        initial_state: the state dict of a newly built model, which supplies the other rows.
        class_names: that model's class names.
    """
    saved_state = checkpoint["model"]
    saved_names = get_checkpoint_class_names(checkpoint)
    saved_count = count_head_classes(saved_state)
    new_count = len(class_names)
    if saved_count is None:
        return
    if saved_count == new_count and saved_names in (None, list(class_names)):
        return
    class_index_pairs = [
        (new_index, saved_index)
        for new_index, saved_index in enumerate(map_class_indices(class_names, saved_names or ()))
        if saved_index >= 0
    ]
    for key in filter(_CLASS_LAYER_PATTERN.search, saved_state.keys() & initial_state.keys()):
        saved_tensor = saved_state[key]
        new_tensor = initial_state[key].detach().cpu().contiguous().clone()
        if saved_tensor.shape[1:] != new_tensor.shape[1:]:
            continue  # a different architecture, which the checkpointer reports
        # Each branch makes views whose dimension 1 is the class.
        index_pairs = class_index_pairs
        if "cls_score" in key and "box_predictor" in key:  # R-CNN scores: (classes + 1, ...)
            saved_view = saved_tensor[None]
            new_view = new_tensor[None]
            index_pairs = [*class_index_pairs, (-1, -1)]  # the background
        elif "cls_score" in key:  # dense scores: (anchors * classes, ...)
            saved_view = saved_tensor.unflatten(0, (-1, saved_count))
            new_view = new_tensor.unflatten(0, (-1, new_count))
        elif len(saved_tensor) == saved_count * (4 if "bbox_pred" in key else 1) and (
            len(saved_tensor) * new_count == len(new_tensor) * saved_count
        ):  # 4 box deltas or 1 mask for each class
            saved_view = saved_tensor.unflatten(0, (1, saved_count, -1))
            new_view = new_tensor.unflatten(0, (1, new_count, -1))
        else:
            continue  # a class-agnostic layer
        for new_index, saved_index in index_pairs:
            new_view[:, new_index] = saved_view[:, saved_index]
        saved_state[key] = new_tensor
