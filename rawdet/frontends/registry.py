"""The registry of front-ends, including those that RAWDET_PLUGINS files register."""

from __future__ import annotations

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, overload

from torch import nn

from rawdet.frontends.spec import parse_frontend_spec
from rawdet.utils.errors import RawError
from rawdet.utils.hashing import compute_file_digest

_REGISTRY: dict[str, Callable[..., nn.Module]] = {}


@overload
def register_frontend[Builder: Callable[..., nn.Module]](
    name: str,
) -> Callable[[Builder], Builder]: ...
@overload
def register_frontend[Builder: Callable[..., nn.Module]](name: Builder) -> Builder: ...
def register_frontend(name: Any) -> Any:
    """Return a decorator that registers an `nn.Module` class as a front-end.

    The name can then be used in `build_frontend`, `MODEL.FRONTEND.NAME` and `--frontend`. For the
    commands to find it, list the file that defines it in the `RAWDET_PLUGINS` environment variable.

    The module's `forward` receives an (N, 1, H, W) float RGGB mosaic, with black at 0 and white at
    1. If `forward` has a second parameter, that receives the (N, 4, 3) color metadata from
    `RawFrame.color`. It returns (N, 3, H′, W′) RGB on the 0–255 scale, covering the same area as
    the mosaic. The keyword arguments of the constructor are the front-end's options.

    Example:
        ```python
        @rawdet.register_frontend("sqrt")
        class Sqrt(torch.nn.Module):
            def forward(self, mosaic):
                return 255 * mosaic.clamp(min=0).sqrt().expand(-1, 3, -1, -1)
        ```

    Args:
        name: the name to register the class under. Used without parentheses,
            `@register_frontend` registers the class under its `__name__`.

    Returns:
        A decorator that returns the class unchanged, or the class itself if `name` is a class.

    Raises:
        RawError: if a front-end is already registered under `name`.
    """
    if callable(name):
        return register_frontend(name.__name__)(name)

    def add_to_registry[Builder: Callable[..., nn.Module]](builder: Builder) -> Builder:
        if name in _REGISTRY:
            raise RawError(f"a front-end named {name!r} is already registered; choose another name")
        _REGISTRY[name] = builder
        return builder

    return add_to_registry


def compute_plugin_digests() -> list[str]:
    """Return a digest of each existing file that `RAWDET_PLUGINS` lists."""
    paths = os.environ.get("RAWDET_PLUGINS", "").split(os.pathsep)
    return [compute_file_digest(path) for path in paths if os.path.isfile(path)]


@cache
def _load_plugins(paths: str) -> None:
    """Import the Python files in the `os.pathsep`-separated `paths`, which register front-ends."""
    for path in filter(None, paths.split(os.pathsep)):
        module_name = f"rawdet_plugin_{Path(path).stem}"
        spec = importlib.util.spec_from_file_location(module_name, path)
        if spec is None or spec.loader is None or not Path(path).is_file():
            raise RawError(f"{path}: listed in RAWDET_PLUGINS, but not a Python file")
        module = importlib.util.module_from_spec(spec)
        sys.modules[module_name] = module
        spec.loader.exec_module(module)


def get_frontend_builder(name: str) -> Callable[..., nn.Module]:
    """Return the class registered as `name`, importing the `RAWDET_PLUGINS` files if necessary.

    Raises:
        RawError: if no front-end is registered as `name`.
    """
    if name not in _REGISTRY:
        _load_plugins(os.environ.get("RAWDET_PLUGINS", ""))
    if name not in _REGISTRY:
        raise RawError(f"unknown front-end {name!r}; choose one of {', '.join(sorted(_REGISTRY))}")
    return _REGISTRY[name]


def build_frontend(name: str, **options: Any) -> nn.Module:
    """Build a registered front-end with its initial parameters.

    Args:
        name: a built-in front-end ("adaptive", "yeo_johnson", "gamma", "erf", "identity", "ram" or
            "simrod"), or a name given to `register_frontend`.
        **options: keyword arguments for the front-end's constructor. "adaptive" takes `denoise`
            (run the learned denoiser on noisy frames; on by default) and `denoise_luma` (denoise
            luma by diffusion instead). "yeo_johnson", "gamma", "erf" and "identity" take `rescale`
            (map black to 0 and white to 255; on by default) and `input_scale` (the formula's
            argument at white). The first three also take the initial values of their parameters:
            `lmbda`, `gamma`, and `mu` and `sigma`. "ram" and "simrod" have no options.

    Returns:
        A module in training mode. A built-in one is called as `frontend(mosaic, color=None)`, where
            `mosaic` is (N, 1, H, W) RGGB from `RawFrame.linear`, with black at 0 and white at 1,
            and `color` is (N, 4, 3) from `RawFrame.color`. It returns (N, 3, H, W) RGB, on the
            0–255 scale unless `rescale` is off. The output of "ram" and "simrod" is half-size.

    Raises:
        RawError: if `name` is not registered, or an option is unknown or invalid.
    """
    builder = get_frontend_builder(name)
    try:
        inspect.signature(builder).bind(**options)
    except TypeError as error:
        raise RawError(f"front-end {name!r}: {error}") from error
    return builder(**options)


def build_untrained_frontend(spec_text: str, allow_random: bool = False) -> nn.Module:
    """Build a front-end with its initial parameters, frozen and in evaluation mode.

    Args:
        spec_text: a specification of the form "NAME[,KEY=VALUE...]".
        allow_random: accept a front-end whose weights are initialized randomly.

    Raises:
        RawError: if `spec_text` is invalid, or the weights are random and `allow_random` is False.
    """
    spec = parse_frontend_spec(spec_text)
    frontend = build_frontend(spec.name, **spec.options).eval().requires_grad_(False)
    if getattr(frontend, "has_random_init", False) and not allow_random:
        raise RawError(
            f"front-end {spec_text!r} is initialized with random weights; "
            "use a run directory that was trained with it"
        )
    return frontend
