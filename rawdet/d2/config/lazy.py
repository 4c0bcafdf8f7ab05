"""Loading a LazyConfig. It is Python code, so it is executed only if the user passes its path."""

from __future__ import annotations

import ast
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, LazyConfig
from omegaconf import DictConfig, OmegaConf

from rawdet.utils.errors import RawError, StrPath, wrap_errors
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.yaml_parser import StrictLoader, parse_yaml

# An instance attribute rather than a config key, so that a YAML file cannot select code to execute.
_PATH_ATTRIBUTE = "_lazy_config_path"


def is_lazy_config(cfg: CfgNode) -> bool:
    """Return whether `cfg` was translated from a LazyConfig."""
    return bool(cfg.LAZY.FILE)


def set_lazy_config_path(cfg: CfgNode, path: StrPath) -> None:
    """Allow `cfg` and its clones to execute a LazyConfig.

    Args:
        cfg: the config, which is modified in place.
        path: the LazyConfig file. It must come from the user, never from another file.
    """
    cfg.__dict__[_PATH_ATTRIBUTE] = os.path.abspath(path)


def get_lazy_config_path(cfg: CfgNode) -> str:
    """Return the absolute path that `set_lazy_config_path` stored.

    Raises:
        RawError: if there is none, as in a config that was read from a run directory.
    """
    if _PATH_ATTRIBUTE not in cfg.__dict__:
        raise RawError(
            f"{cfg.MODEL.WEIGHTS or cfg.OUTPUT_DIR}: requires the LazyConfig "
            f"{cfg.LAZY.FILE!r:.100}, which is Python code; "
            "if you trust that file, give it as --config-file"
        )
    return cfg.__dict__[_PATH_ATTRIBUTE]


def load_lazy_config(cfg: CfgNode) -> Any:
    """Execute the LazyConfig of `cfg` and return a new `DictConfig`, with LAZY.OVERRIDES applied.

    Raises:
        RawError: if the file raises or defines no `model`, or if an override is invalid.
    """
    path = get_lazy_config_path(cfg)
    with wrap_errors(path, "not a usable LazyConfig", Exception):
        lazy_cfg = LazyConfig.load(path)
    if "model" not in lazy_cfg:
        raise RawError(f"{path}: defines no `model`")
    for override in cfg.LAZY.OVERRIDES:
        with wrap_errors(override, "invalid override", Exception):
            _apply_override(lazy_cfg, *override.split("=", 1))
    return lazy_cfg


def _apply_override(lazy_cfg: DictConfig, key: str, value_text: str) -> None:
    try:
        value = ast.literal_eval(value_text)
    except (ValueError, SyntaxError):
        value = parse_yaml(value_text, StrictLoader)  # for true, null and unquoted strings
    # Overrides are read back from a run's config.yaml, so they must not select a callable.
    if re.search(r"_target_|\$\{", f"{key} {value!r}"):
        raise ValueError(
            f"only plain values are allowed, got {value_text!r}; "
            "put `_target_` and `${...}` in the file"
        )
    parent_key = key.rpartition(".")[0] or key
    if not OmegaConf.is_config(OmegaConf.select(lazy_cfg, parent_key)):
        raise ValueError(f"the file has no {parent_key}")
    OmegaConf.update(lazy_cfg, key, value, merge=True)


def split_overrides(overrides: Sequence[Any]) -> tuple[list[str], list[Any]]:
    """Separate the two override syntaxes, which a command line may mix.

    Returns:
        The LazyConfig's `a.b=c` overrides, and the flat list of KEY VALUE overrides.
    """
    lazy_overrides: list[str] = []
    yaml_overrides: list[Any] = []
    for argument in overrides:
        is_key_position = len(yaml_overrides) % 2 == 0
        if is_key_position and "=" in str(argument) and not str(argument)[0].isupper():
            lazy_overrides.append(argument)
        else:
            yaml_overrides.append(argument)
    return lazy_overrides, yaml_overrides


def compute_lazy_fingerprint(lazy_cfg: DictConfig, *keys: str) -> str:
    """Return a fingerprint of the arguments and the target names of some LazyConfig objects.

    Args:
        lazy_cfg: the loaded LazyConfig.
        *keys: the top-level names of the objects. Absent ones are skipped.
    """

    def format_object(value: object) -> str:
        return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", repr(value))

    containers = [OmegaConf.to_container(lazy_cfg[key]) for key in keys if key in lazy_cfg]
    return compute_fingerprint(json.dumps(containers, default=format_object, sort_keys=True))


def compute_lazy_model_fingerprint(lazy_cfg: DictConfig) -> str:
    """Return the value of LAZY.MODEL: the fingerprint of `model` and `optimizer`."""
    return compute_lazy_fingerprint(lazy_cfg, "model", "optimizer")


def get_target_name(call: Any) -> str:
    """Return the unqualified name of a `LazyCall`'s target, or of any other object's class."""
    target = call.get("_target_") if OmegaConf.is_dict(call) else type(call)
    return getattr(target, "__name__", str(target)).rpartition(".")[2]
