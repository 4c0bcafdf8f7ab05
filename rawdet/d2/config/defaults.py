"""rawdet's config keys and their default values."""

from __future__ import annotations

from typing import Any

import torch
from detectron2.config import CfgNode

OMITTED_DEFAULTS: dict[str, Any] = {"INPUT.RAW.TILE_SIZE": 0, "TEST.SELECTION_DATASET": ""}
"""The keys that fingerprints omit at these values, so that those of earlier releases match."""


def add_rawdet_config(cfg: CfgNode) -> None:
    """Add rawdet's keys, with their default values, to a Detectron2 config.

    The keys are MODEL.CLASS_NAMES, MODEL.COMPILE, MODEL.FRONTEND.*, MODEL.HUB.*, INPUT.RAW.*,
    SOLVER.OPTIMIZER, SOLVER.BACKBONE_LR_FACTOR, TEST.SELECTION_DATASET and the internal LAZY.*.
    MODEL.DEVICE is set to "cpu" if no CUDA GPU is available. Call this before merging a file that
    sets any of them; `load_config` does both.

    Args:
        cfg: a config from `detectron2.config.get_cfg`, which is modified in place.
    """
    cfg.MODEL.CLASS_NAMES = []
    cfg.MODEL.COMPILE = False
    cfg.MODEL.FRONTEND = CfgNode()
    cfg.MODEL.FRONTEND.NAME = ""
    cfg.MODEL.FRONTEND.RESCALE = True
    cfg.MODEL.FRONTEND.INPUT_SCALE = 0.0
    cfg.MODEL.FRONTEND.OPTIONS = CfgNode(new_allowed=True)
    cfg.MODEL.FRONTEND.LR_FACTOR = 1.0
    cfg.MODEL.FRONTEND.FREEZE_DETECTOR = False
    cfg.MODEL.FRONTEND.DEMOSAIC_IN_STEM = False
    cfg.MODEL.FRONTEND.ALLOW_UNTRAINED = False
    cfg.MODEL.FRONTEND.FIT_STEPS = 0

    cfg.MODEL.HUB = CfgNode()
    cfg.MODEL.HUB.FREEZE_BACKBONE = False
    cfg.MODEL.HUB.CLASS_LR_FACTOR = 1.0
    cfg.MODEL.HUB.KNOWN_LR_FACTOR = 1.0

    cfg.INPUT.RAW = CfgNode()
    cfg.INPUT.RAW.DOWNSAMPLE = 0
    cfg.INPUT.RAW.CACHE_DIR = ""
    cfg.INPUT.RAW.AS_SHOT_BALANCE = True
    cfg.INPUT.RAW.ENLARGE = True
    cfg.INPUT.RAW.PATCH_SIZE = 0
    cfg.INPUT.RAW.TILE_SIZE = 0
    cfg.INPUT.RAW.TEST_EV = 0.0
    cfg.INPUT.RAW.RELIGHT = CfgNode()
    cfg.INPUT.RAW.RELIGHT.PROBABILITY = 0.0
    cfg.INPUT.RAW.RELIGHT.EV = (-5.0, 0.0)
    cfg.INPUT.RAW.RELIGHT.COLOR_EV = 0.5
    cfg.INPUT.RAW.RELIGHT.MAX_READ_NOISE_GAIN = 2.0
    cfg.INPUT.RAW.RELIGHT.UNEVEN = 0.0
    cfg.INPUT.RAW.RELIGHT.DEFECTS = False

    cfg.LAZY = CfgNode({"FILE": "", "OVERRIDES": [], "MODEL": "", "SCHEDULE": ""})

    cfg.SOLVER.OPTIMIZER = "SGD"
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    cfg.TEST.SELECTION_DATASET = ""
    if not torch.cuda.is_available():
        cfg.MODEL.DEVICE = "cpu"
