"""Loading a config by path or by name, and applying overrides."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import detectron2
import torch
from detectron2.config import CfgNode, get_cfg

from rawdet.d2.checkpoint.timm_resnet import configure_for_timm_weights
from rawdet.d2.config.accessors import get_frontend_options, is_hub_model
from rawdet.d2.config.defaults import add_rawdet_config
from rawdet.d2.config.lazy import split_overrides
from rawdet.d2.config.lazy_translation import translate_lazy_config, validate_lazy_override_keys
from rawdet.d2.config.validation import validate_evaluation_settings
from rawdet.d2.config.yaml_loader import flatten_settings, is_dumped_config, read_config_chain
from rawdet.d2.recipe import fit_recipe
from rawdet.d2.runs.paths import find_latest_checkpoint, is_run_config_path
from rawdet.detectors.tiling.pyramid import validate_tile_size
from rawdet.frontends.spec import RGB_FRONTEND
from rawdet.utils.errors import RawError, StrPath, wrap_errors
from rawdet.utils.torch_utils import resolve_device

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_BUILTIN_CONFIG_DIRECTORIES = (
    _PACKAGE_DIRECTORY / "configs",  # when installed
    _PACKAGE_DIRECTORY.parent / "configs",  # in a checkout
)
_MODEL_ZOO_CONFIG_DIRECTORY = Path(detectron2.__file__).parent / "model_zoo" / "configs"
# What yacs raises for an unknown key, a value of the wrong type or a recursive YAML anchor.
_MERGE_ERRORS = (KeyError, ValueError, AssertionError, AttributeError, TypeError, RecursionError)


def find_config(name: StrPath) -> Path:
    """Return the path of a config file.

    Args:
        name: in order of precedence, a file's path, the name of a built-in config such as "quick",
            or a path within Detectron2's model zoo. For the last two, ".yaml" is optional.

    Raises:
        RawError: if there is no such config.
    """
    path = Path(name)
    if path.is_file():
        return path
    relative_path = Path(*path.parts[1:]) if path.parts[:1] == ("configs",) else path
    for directory in (*_BUILTIN_CONFIG_DIRECTORIES, _MODEL_ZOO_CONFIG_DIRECTORY):
        for candidate in (directory / relative_path, directory / f"{relative_path}.yaml"):
            if candidate.is_file():
                return candidate
    builtin_names = sorted(
        file.stem for directory in _BUILTIN_CONFIG_DIRECTORIES for file in directory.glob("*.yaml")
    )
    raise RawError(f"{name}: no such config; expected a file or one of {', '.join(builtin_names)}")


def load_config(name: StrPath, overrides: Sequence[Any] = ()) -> CfgNode:
    """Load a config and apply overrides to it.

    A YAML file is read as data, and no Python in it is executed. A `.py` file is a LazyConfig,
    which is executed, so pass only one that you trust.

    MODEL.DEVICE defaults to "cuda" if a GPU is available, and otherwise to "cpu". The `config.yaml`
    of a run directory falls back to that default if its saved device is unavailable, and its
    OUTPUT_DIR is set to the directory's current path if that holds a checkpoint.

    For a hub model, the input sizes that neither the file nor `overrides` set follow MODEL.WEIGHTS,
    as do the learning rates of "detr", and the schedule follows the size of DATASETS.TRAIN. Pass
    those two keys as overrides: assigning them afterwards changes nothing else.

    Args:
        name: the path of a config file, the name of a built-in config such as "quick", or a path
            within Detectron2's model zoo such as "COCO-Detection/retinanet_R_50_FPN_1x.yaml".
        overrides: alternating keys and values, such as `["SOLVER.MAX_ITER", 100]`. A value may be
            a string that holds a Python literal. A LazyConfig also accepts "a.b=c" strings.

    Returns:
        A mutable config with Detectron2's keys and those of `add_rawdet_config`.

    Raises:
        RawError: if the file is missing or invalid, an override is invalid, the front-end is
            unknown, or the requested MODEL.DEVICE is unavailable.
    """
    cfg = get_cfg()
    add_rawdet_config(cfg)
    path = find_config(name)
    for argument in overrides:
        if str(argument).startswith("--"):
            raise RawError(f"{argument}: options go before the config overrides")
    translated_settings = []
    keys_by_file = {}
    if path.suffix == ".py":
        lazy_overrides, overrides = split_overrides(overrides)
        validate_lazy_override_keys(overrides[::2])
        translated_settings = translate_lazy_config(cfg, path, lazy_overrides)
    else:
        keys_by_file = _merge_yaml_config(cfg, path)
    if len(overrides) % 2:
        raise RawError(f"{overrides[-1]}: overrides come in KEY VALUE pairs, after all options")
    for key, value in [*translated_settings, *zip(overrides[::2], overrides[1::2], strict=True)]:
        with wrap_errors(key, "invalid override", *_MERGE_ERRORS):
            _apply_override(cfg, key, value)
    validate_device(cfg)
    if cfg.INPUT.RANDOM_FLIP not in ("none", "horizontal", "vertical"):
        raise RawError(
            f"INPUT.RANDOM_FLIP must be none, horizontal or vertical, got {cfg.INPUT.RANDOM_FLIP!r}"
        )
    validate_evaluation_settings(cfg)
    _validate_tile_settings(cfg)
    if cfg.MODEL.FRONTEND.NAME == RGB_FRONTEND:
        cfg.MODEL.FRONTEND.NAME = ""
    if is_hub_model(cfg):
        cfg.INPUT.FORMAT = "RGB"
    else:
        configure_for_timm_weights(cfg)
    get_frontend_options(cfg)  # raises for an unknown front-end, before any work is done
    if keys_by_file:
        base_path = Path(next(iter(keys_by_file))).resolve()
        has_default_base = any(
            base_path == (directory / "detr.yaml").resolve()
            for directory in _BUILTIN_CONFIG_DIRECTORIES
        )
        fit_recipe(cfg, [*keys_by_file.values(), overrides[::2]], has_default_base)
    return cfg


def _validate_tile_settings(cfg: CfgNode) -> None:
    if not cfg.INPUT.RAW.TILE_SIZE:
        return
    validate_tile_size(cfg.INPUT.RAW.TILE_SIZE, "INPUT.RAW.TILE_SIZE")
    conflicts = {
        "INPUT.RAW.PATCH_SIZE 0": cfg.INPUT.RAW.PATCH_SIZE,
        "INPUT.CROP.ENABLED False": cfg.INPUT.CROP.ENABLED,
        "INPUT.MIN_SIZE_TRAIN_SAMPLING choice": cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "jitter",
        "MODEL.MASK_ON False": cfg.MODEL.MASK_ON,
    }
    if required := [setting for setting, is_conflict in conflicts.items() if is_conflict]:
        raise RawError(
            f"INPUT.RAW.TILE_SIZE {cfg.INPUT.RAW.TILE_SIZE} requires {' and '.join(required)}"
        )


def _merge_yaml_config(cfg: CfgNode, path: Path) -> dict[str, set[str]]:
    """Merge the YAML file at `path` and its `_BASE_` files into `cfg`. Return each file's keys."""
    keys_by_file = {}
    default_device = cfg.MODEL.DEVICE
    for source, settings in read_config_chain(str(path)):
        with wrap_errors(path, "not a usable config", *_MERGE_ERRORS):
            cfg.merge_from_other_cfg(CfgNode(settings))
        keys_by_file[source] = {key for key, _ in flatten_settings(settings)}
        if is_dumped_config(settings) and is_run_config_path(Path(source)):
            # A run's saved device records where it was trained, and is not a user's request.
            if _get_device_error(cfg.MODEL.DEVICE):
                cfg.MODEL.DEVICE = default_device
            if source == str(path) and find_latest_checkpoint(path.parent):
                cfg.OUTPUT_DIR = str(path.parent)  # the run directory may have moved
    return keys_by_file


def validate_device(cfg: CfgNode) -> None:
    """Raise `RawError` if MODEL.DEVICE is not available on this machine."""
    if reason := _get_device_error(cfg.MODEL.DEVICE):
        raise RawError(f"MODEL.DEVICE is {cfg.MODEL.DEVICE}, but {reason}; omit it, or use cpu")


def _get_device_error(device_name: str) -> str | None:
    """Return why the device is unavailable, or None if it is available."""
    try:
        device = torch.device(device_name)
    except RuntimeError:
        return "torch has no such device"
    if device.type == "cuda":  # only counted, because allocating on a GPU reserves its memory
        gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) < gpu_count:
            return None
        count_text = f"only {gpu_count}" if gpu_count else "no"
        return f"torch finds {count_text} CUDA GPU here"
    try:
        resolve_device(device)
    except RawError:
        return "torch cannot use that device here"
    return None


def _parse_override_value(value: Any) -> Any:
    """Parse a string that holds a Python literal, as `merge_from_list` does."""
    if isinstance(value, dict):
        return CfgNode(value)
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(value)
    return value


def _apply_override(cfg: CfgNode, key: str, value: Any) -> None:
    """Like `merge_from_list`, but also accept an int for a float and a scalar for a tuple."""
    *parent_keys, leaf_key = key.split(".")
    node = cfg
    for parent_key in parent_keys:
        node = node.get(parent_key, CfgNode())
    parsed_value = _parse_override_value(value)
    current_value = node.get(leaf_key)
    if node.is_new_allowed():
        node[leaf_key] = parsed_value
    elif isinstance(current_value, str):
        node[leaf_key] = parsed_value if isinstance(parsed_value, str) else str(value)
    elif isinstance(current_value, float) and isinstance(parsed_value, int):
        node[leaf_key] = float(parsed_value)
    elif isinstance(current_value, tuple) and not isinstance(parsed_value, tuple | list):
        node[leaf_key] = (parsed_value,)
    else:
        cfg.merge_from_list([key, value])
