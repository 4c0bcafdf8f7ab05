"""Values derived from a config."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from rawdet.frontends import get_frontend_builder
from rawdet.frontends.curves import CurveFrontend
from rawdet.raw.resampling import InputSize


def is_hub_model(cfg: CfgNode) -> bool:
    """Return whether `cfg` builds a transformers detector rather than a Detectron2 one."""
    return cfg.MODEL.META_ARCHITECTURE == "HubModel"


def get_frontend_options(cfg: CfgNode) -> dict[str, Any]:
    """Return the keyword arguments for `build_frontend` that `cfg.MODEL.FRONTEND` specifies.

    Raises:
        RawError: if MODEL.FRONTEND.NAME is not a registered front-end.
    """
    frontend_cfg = cfg.MODEL.FRONTEND
    if not frontend_cfg.NAME:
        return {}
    builder = get_frontend_builder(frontend_cfg.NAME)
    options = {}
    if isinstance(builder, type) and issubclass(builder, CurveFrontend):
        options["rescale"] = frontend_cfg.RESCALE
        if frontend_cfg.INPUT_SCALE:
            options["input_scale"] = frontend_cfg.INPUT_SCALE
    return options | dict(frontend_cfg.OPTIONS)


def get_inference_size(cfg: CfgNode) -> InputSize:
    """Return the downsampling and resizing that `cfg.INPUT` specifies for inference."""
    return InputSize(
        downsample=cfg.INPUT.RAW.DOWNSAMPLE,
        min_size=cfg.INPUT.MIN_SIZE_TEST,
        max_size=cfg.INPUT.MAX_SIZE_TEST,
        enlarge=cfg.INPUT.RAW.ENLARGE,
    )


def sample_min_size(sizes: Sequence[int] | int, sampling: str) -> int:
    """Sample the length of the shorter edge, in pixels, with NumPy's global generator.

    Args:
        sizes: the value of INPUT.MIN_SIZE_TRAIN.
        sampling: "choice" selects one of `sizes`. Any other value samples uniformly from the
            first size to the last, inclusive.
    """
    choices = np.atleast_1d(sizes)
    if sampling == "choice":
        return int(choices[np.random.randint(len(choices))])
    return int(np.random.randint(choices[0], choices[-1] + 1))
