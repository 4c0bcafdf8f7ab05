"""The parser of front-end specifications, `NAME[,KEY=VALUE...]`. It does not import torch."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from typing import Any

from rawdet.utils.errors import RawError

RGB_FRONTEND = "rgb"
RGB_DENOISED_FRONTEND = "rgb_denoised"
RGB_TONE_MAPPED_FRONTEND = "rgb_tone_mapped"
LIBRAW_FRONTEND_NAMES = (RGB_FRONTEND, RGB_DENOISED_FRONTEND, RGB_TONE_MAPPED_FRONTEND)
"""The names that select LibRaw's processing, alone or with a denoiser or local tone mapping."""

# A comma that is not followed by KEY= is part of a value, as in SOLVER.STEPS=(100,200).
_SEPARATOR = re.compile(r",(?=\s*[A-Za-z_][\w.]*\s*=)")


@dataclass(frozen=True)
class FrontendSpec:
    """A parsed front-end specification.

    Attributes:
        name: a registered front-end's name, or one of `LIBRAW_FRONTEND_NAMES`.
        options: keyword arguments for `build_frontend`.
        config_overrides: unparsed values by config key, such as "SOLVER.BASE_LR".
    """

    name: str
    options: dict[str, Any]
    config_overrides: dict[str, str]

    @property
    def is_libraw(self) -> bool:
        """Whether `name` selects LibRaw's processing instead of a registered front-end."""
        return self.name in LIBRAW_FRONTEND_NAMES


def parse_frontend_spec(text: str, allow_config_overrides: bool = False) -> FrontendSpec:
    """Parse a specification such as "adaptive,denoise=False" or "gamma,SOLVER.BASE_LR=0.03".

    Args:
        text: a name, followed by any number of comma-separated KEY=VALUE pairs.
        allow_config_overrides: treat a key that starts with a capital letter as a config key.
            Any other key is an option of the front-end, and its value is a Python literal.

    Raises:
        RawError: if `text` is malformed, or gives options to LibRaw. The name is not looked up.
    """
    name, *pairs = _SEPARATOR.split(text)
    if "," in name or "=" in name:
        raise RawError(
            f"front-end {text!r}: expected NAME[,KEY=VALUE...]; "
            "options are KEY=VALUE, such as adaptive,denoise=False"
        )
    options: dict[str, Any] = {}
    config_overrides: dict[str, str] = {}
    for pair in pairs:
        key, value = (part.strip() for part in pair.split("=", 1))
        if allow_config_overrides and key[0].isupper():
            config_overrides[key] = value
        else:
            options[key] = _parse_option_value(text, key, value)
    if options and name in LIBRAW_FRONTEND_NAMES:
        raise RawError(f"front-end {text!r}: {name} takes no options, got {', '.join(options)}")
    return FrontendSpec(name, options, config_overrides)


def _parse_option_value(text: str, key: str, value: str) -> Any:
    if "." in key:
        raise RawError(
            f"front-end {text!r}: expected an option name such as denoise, got {key}; "
            "config keys are in capitals, and only `rawdet compare` accepts them"
        )
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError) as error:
        raise RawError(
            f"front-end {text!r}: option {key} must be a Python literal, "
            f"such as False, 0.5 or 'text', got {value!r}"
        ) from error
