"""Reading `HubModel` weights from the hub, a transformers directory or a rawdet checkpoint."""

from __future__ import annotations

import os
from typing import Any

from rawdet.d2.checkpoint.frozen_detector import REFERENCE_KEY, load_frozen_detector
from rawdet.d2.checkpoint.loading import CHECKPOINT_FORMAT_VERSION, Checkpoint, read_checkpoint
from rawdet.utils.errors import RawError
from rawdet.utils.huggingface import parse_hub_name

DETECTOR_PREFIX = "detector."


def load_hub_model(weights: str, resolve_reference: bool = True) -> tuple[Any, Any]:
    """Return a transformers model and its image processor.

    Args:
        weights: "hf://OWNER/NAME", a transformers directory, or the checkpoint of a `HubModel`.
        resolve_reference: whether to accept a checkpoint that refers to its frozen detector.

    Raises:
        RawError: if `weights` is none of those, or its frozen detector cannot be found.
    """
    # Imported here because transformers is optional.
    from rawdet.detectors.huggingface.serialization import (
        load_model_from_state_dict,
        load_pretrained_model,
    )

    if parse_hub_name(weights) or os.path.isfile(os.path.join(weights, "config.json")):
        return load_pretrained_model(weights)
    checkpoint = read_checkpoint(weights) if os.path.isfile(weights) else {}
    if "architecture" not in checkpoint.get("rawdet", {}):
        raise RawError(
            f"MODEL.WEIGHTS {weights!r}: a HubModel needs hf://OWNER/NAME, a transformers "
            "directory or a checkpoint of another HubModel"
        )
    if reference := checkpoint["rawdet"].get(REFERENCE_KEY):
        if not resolve_reference:  # a checkpoint can be its own source
            raise RawError(f"{weights}: does not contain its frozen detector")
        state_dict = load_frozen_detector(
            weights, reference, lambda source: load_hub_model(source, resolve_reference=False)[0]
        )
    else:
        state_dict = extract_state_dict(checkpoint, DETECTOR_PREFIX)
    return load_model_from_state_dict(weights, checkpoint["rawdet"]["architecture"], state_dict)


def read_hub_checkpoint(weights: str) -> Checkpoint:
    """Read the checkpoint from which a `HubModel` was built.

    Args:
        weights: as for `load_hub_model`.

    Returns:
        For a rawdet checkpoint file, its full content. Otherwise, a checkpoint that has only the
        front-end that `rawdet adapt` saved with the model, or no weights if there is none.
    """
    from rawdet.detectors.huggingface.serialization import load_preprocessing

    if os.path.isfile(weights):
        return read_checkpoint(weights)
    preprocessing, frontend = load_preprocessing(weights)
    if frontend is None or not preprocessing.trained_size:
        return {"model": {}}
    metadata = {
        "format": CHECKPOINT_FORMAT_VERSION,
        "frontend": preprocessing.frontend,
        "options": preprocessing.options,
    }
    return {"model": frontend.state_dict(prefix="frontend."), "rawdet": metadata}


def extract_state_dict(checkpoint: Checkpoint, prefix: str) -> dict[str, Any]:
    """Return the weights of one submodule, with `prefix` removed from their keys.

    Args:
        checkpoint: the result of `read_checkpoint`.
        prefix: the submodule's name with a trailing dot, such as "detector.".
    """
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in checkpoint["model"].items()
        if key.startswith(prefix)
    }
