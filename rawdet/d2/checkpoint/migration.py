"""Compatibility with checkpoints written by other versions of rawdet or Detectron2."""

from __future__ import annotations

from typing import Any

from rawdet.d2.checkpoint.loading import Checkpoint

_ADDED_KEY_DEFAULTS = {
    "MODEL.FRONTEND.FIT_STEPS": 0,
    "MODEL.HUB.FREEZE_BACKBONE": False,
    "MODEL.HUB.CLASS_LR_FACTOR": 1.0,
    "MODEL.HUB.KNOWN_LR_FACTOR": 1.0,
    "LAZY.MODEL": "",
    "LAZY.SCHEDULE": "",
}


def drop_added_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Omit newer config keys at their defaults, so that older checkpoints' fingerprints match."""
    return {
        key: value
        for key, value in settings.items()
        if (key, value) not in _ADDED_KEY_DEFAULTS.items()
    }


def migrate_optimizer_state(checkpoint: Checkpoint) -> None:
    """Add, in place, the index of the `adaptive` parameter missing from format 1.

    The front-end fills in that parameter's value when it loads its own state dict.
    """
    metadata = checkpoint.get("rawdet", {})
    if metadata.get("frontend") == "adaptive" and metadata["format"] == 1:
        groups = checkpoint["optimizer"]["param_groups"]  # the front-end's group is the last
        groups[-1]["params"].append(sum(len(group["params"]) for group in groups))


def complete_trainer_state(saved: dict[str, Any], initial: dict[str, Any]) -> dict[str, Any]:
    """Return `saved`, with its missing entries taken from `initial`, two levels deep.

    Detectron2's main branch requires the state of its inner loop, which 0.6 does not save, and in
    it that of the gradient scaler, which a run on a CPU does not have.

    Args:
        saved: the trainer's state dict in a checkpoint.
        initial: the state dict of the trainer that is about to load it.
    """
    return initial | {
        key: initial.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in saved.items()
    }
