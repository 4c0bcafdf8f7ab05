"""Front-ends: torch modules that convert a linear mosaic to a detector's input image.

The exported names are imported lazily, so that importing `rawdet.frontends.spec` does not import
torch. The first access to one of them also registers the built-in front-ends.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rawdet.frontends.base import (
        Frontend,
        apply_frontend,
        convert_to_uint8,
        with_temporal_state,
    )
    from rawdet.frontends.registry import (
        build_frontend,
        build_untrained_frontend,
        get_frontend_builder,
        register_frontend,
    )

__all__ = [
    "Frontend",
    "apply_frontend",
    "build_frontend",
    "build_untrained_frontend",
    "convert_to_uint8",
    "get_frontend_builder",
    "register_frontend",
    "with_temporal_state",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rawdet.frontends import base, curves, ram, registry, simrod  # noqa: F401
    from rawdet.frontends.adaptive import model  # noqa: F401

    return getattr(base if hasattr(base, name) else registry, name)
