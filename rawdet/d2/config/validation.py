"""Validation of the numeric ranges in a config, which the libraries report as tracebacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from detectron2.config import CfgNode

from rawdet.utils.errors import RawError

_MAX_EV = 30  # more than the range of any sensor
# The inclusive bounds of the scalar keys.
_TRAINING_BOUNDS: dict[str, tuple[float, float]] = {
    "SEED": (-math.inf, 2**32 - 1),
    "DATALOADER.NUM_WORKERS": (0, math.inf),
    "MODEL.FRONTEND.FIT_STEPS": (0, math.inf),
    "MODEL.FRONTEND.LR_FACTOR": (0, math.inf),
    "MODEL.HUB.CLASS_LR_FACTOR": (0, math.inf),
    "MODEL.HUB.KNOWN_LR_FACTOR": (0, math.inf),
    "SOLVER.BACKBONE_LR_FACTOR": (0, math.inf),
    "SOLVER.BASE_LR": (0, math.inf),
    "SOLVER.CHECKPOINT_PERIOD": (1, math.inf),
    "SOLVER.MAX_ITER": (1, math.inf),
    "SOLVER.WARMUP_ITERS": (0, math.inf),
}
_AUGMENTATION_BOUNDS: dict[str, tuple[float, float]] = {
    "INPUT.MAX_SIZE_TRAIN": (0, math.inf),
    "INPUT.RAW.PATCH_SIZE": (0, math.inf),
    "INPUT.RAW.RELIGHT.PROBABILITY": (0, 1),
    "INPUT.RAW.RELIGHT.UNEVEN": (0, 1),
}
_RELIGHT_BOUNDS: dict[str, tuple[float, float]] = {
    "INPUT.RAW.RELIGHT.COLOR_EV": (0, _MAX_EV),
    "INPUT.RAW.RELIGHT.MAX_READ_NOISE_GAIN": (1, math.inf),
}
_EVALUATION_BOUNDS: dict[str, tuple[float, float]] = {
    "INPUT.MAX_SIZE_TEST": (0, math.inf),
    "INPUT.MIN_SIZE_TEST": (0, math.inf),
    "INPUT.RAW.DOWNSAMPLE": (0, math.inf),
    "INPUT.RAW.TEST_EV": (-_MAX_EV, _MAX_EV),
}
_CROP_TYPES = ("relative", "relative_range", "absolute", "absolute_range")
_SIZE_SAMPLING_NAMES = ("choice", "range", "jitter")


def validate_evaluation_settings(cfg: CfgNode) -> None:
    """Raise `RawError` if a size or the exposure of evaluation is out of range."""
    _validate_bounds(cfg, _EVALUATION_BOUNDS)


def validate_training_settings(cfg: CfgNode) -> None:
    """Raise `RawError` if a setting that training uses is out of range, or a range is reversed."""
    validate_evaluation_settings(cfg)
    _validate_bounds(cfg, _TRAINING_BOUNDS)
    validate_augmentation_settings(cfg)


def validate_augmentation_settings(cfg: CfgNode) -> None:
    """Raise `RawError` if a range of the enabled augmentations is reversed or out of bounds."""
    _validate_bounds(cfg, _AUGMENTATION_BOUNDS)
    input_cfg = cfg.INPUT
    if input_cfg.RAW.RELIGHT.PROBABILITY:
        _validate_bounds(cfg, _RELIGHT_BOUNDS)
        _validate_pair("INPUT.RAW.RELIGHT.EV", input_cfg.RAW.RELIGHT.EV, -_MAX_EV, _MAX_EV)
    _validate_choice(cfg, "INPUT.MIN_SIZE_TRAIN_SAMPLING", _SIZE_SAMPLING_NAMES)
    sizes = input_cfg.MIN_SIZE_TRAIN
    sizes = sizes if isinstance(sizes, Sequence) else (sizes,)
    if not sizes or not all(_is_in_range(size, 0, math.inf) for size in sizes):
        raise RawError(f"INPUT.MIN_SIZE_TRAIN must be sizes of at least 0, got {sizes!r}")
    if input_cfg.MIN_SIZE_TRAIN_SAMPLING != "choice":
        _validate_pair("INPUT.MIN_SIZE_TRAIN", (sizes[0], sizes[-1]), 0, math.inf)
    if input_cfg.CROP.ENABLED:
        _validate_choice(cfg, "INPUT.CROP.TYPE", _CROP_TYPES)
        crop_type = input_cfg.CROP.TYPE
        bounds: tuple[float, float] = (
            (0.01, 1.0) if crop_type.startswith("relative") else (2, math.inf)
        )
        is_ordered = crop_type == "absolute_range"  # the other types take a height and a width
        _validate_pair("INPUT.CROP.SIZE", input_cfg.CROP.SIZE, *bounds, is_ordered=is_ordered)


def _get_setting(cfg: CfgNode, key: str) -> Any:
    return reduce(getattr, key.split("."), cfg)


def _is_in_range(value: Any, minimum: float, maximum: float) -> bool:
    return isinstance(value, int | float) and minimum <= value <= maximum and abs(value) != math.inf


def _format_bounds(minimum: float, maximum: float) -> str:
    if maximum == math.inf:
        return f"at least {minimum}"
    return f"at most {maximum}" if minimum == -math.inf else f"from {minimum} to {maximum}"


def _validate_bounds(cfg: CfgNode, bounds_by_key: dict[str, tuple[float, float]]) -> None:
    for key, bounds in bounds_by_key.items():
        value = _get_setting(cfg, key)
        if not _is_in_range(value, *bounds):
            raise RawError(f"{key} must be {_format_bounds(*bounds)}, got {value!r}")


def _validate_choice(cfg: CfgNode, key: str, choices: Sequence[str]) -> None:
    if (value := _get_setting(cfg, key)) not in choices:
        raise RawError(f"{key} must be one of {', '.join(choices)}, got {value!r}")


def _validate_pair(
    key: str, values: Sequence[Any], minimum: float, maximum: float, is_ordered: bool = True
) -> None:
    if len(values) != 2 or not all(_is_in_range(value, minimum, maximum) for value in values):
        raise RawError(
            f"{key} must be two numbers, each {_format_bounds(minimum, maximum)}, got {values!r}"
        )
    if is_ordered and values[0] > values[1]:
        raise RawError(
            f"{key} must be (low, high), got {tuple(values)}; write {tuple(values[::-1])}"
        )
