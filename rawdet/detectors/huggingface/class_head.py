"""Replacing the class head of a transformers detector."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch

from rawdet.detectors.huggingface.preprocessor import get_model_class_names
from rawdet.labels.class_names import map_class_indices


def _build_meta_model(model: Any, class_names: Sequence[str]) -> Any:
    """Return the architecture of `model` with a head for `class_names`, on the meta device."""
    config = copy.deepcopy(model.config)
    config.id2label = dict(enumerate(class_names))
    config.label2id = {name: index for index, name in enumerate(class_names)}
    with torch.device("meta"):
        return type(model)(config)


def find_class_head_keys(model: Any) -> list[str]:
    """Return the state-dict keys of the tensors that have one row for each class.

    Such a tensor may have one more row, for the background class.
    """
    extra_class_model = _build_meta_model(model, [*get_model_class_names(model), ""])
    extra_class_state_dict = extra_class_model.state_dict()
    return [
        key
        for key, tensor in model.state_dict().items()
        if tensor.shape != extra_class_state_dict[key].shape
    ]


def replace_class_head(model: Any, class_names: Sequence[str]) -> Any:
    """Return a model that predicts `class_names`, initialized from `model`.

    Args:
        model: a transformers detector. It is returned unchanged if it already has `class_names`.
        class_names: the new class names. A name or synonym that `model` has keeps its weights, and
            any other is initialized to the mean of the weights of the model's classes.
    """
    model_class_names = get_model_class_names(model)
    if model_class_names == list(class_names):
        return model
    state_dict = model.state_dict()
    for key in find_class_head_keys(model):
        class_rows = state_dict[key][: len(model_class_names)]
        background_rows = state_dict[key][len(model_class_names) :]
        rows_with_mean = torch.cat([class_rows, class_rows.mean(0, keepdim=True)])
        # An unmatched class has index -1, which selects the mean row.
        new_rows = rows_with_mean[map_class_indices(class_names, model_class_names)]
        state_dict[key] = torch.cat([new_rows, background_rows])
    config = _build_meta_model(model, class_names).config
    return type(model).from_pretrained(None, config=config, state_dict=state_dict)
