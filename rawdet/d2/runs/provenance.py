"""Fingerprints of a training run's inputs. Every config key counts unless listed here."""

from __future__ import annotations

import inspect
import json
import re
from dataclasses import asdict, astuple, dataclass
from typing import Any

from detectron2.config import CfgNode

from rawdet.d2.checkpoint.loading import Checkpoint, resolve_weights_path
from rawdet.d2.checkpoint.migration import drop_added_defaults
from rawdet.d2.config.defaults import OMITTED_DEFAULTS
from rawdet.d2.config.yaml_loader import flatten_settings
from rawdet.d2.data.fingerprint import compute_dataset_fingerprint
from rawdet.frontends import get_frontend_builder
from rawdet.utils.hashing import compute_file_digest, compute_fingerprint

FlatConfig = dict[str, Any]

# The keys that affect neither the weights nor the scores.
_IGNORED_KEYS = (
    "OUTPUT_DIR",
    "MODEL.DEVICE",
    "DATALOADER.NUM_WORKERS",
    "INPUT.RAW.CACHE_DIR",
    "SOLVER.CHECKPOINT_PERIOD",
    "TEST.EVAL_PERIOD",
    "VIS_PERIOD",
    "MODEL.COMPILE",
    "LAZY.FILE",
    "LAZY.OVERRIDES",  # their effect is recorded in other keys
)

# The keys that affect the scores, but not the weights.
_EVALUATION_KEY_PATTERN = re.compile(
    r"TEST\.(?!PRECISE_BN).*|DATASETS\.TEST|INPUT\.RAW\.TEST_EV|(?!MODEL\.FRONTEND).*_TEST"
)


def get_result_settings(cfg: CfgNode) -> FlatConfig:
    """Return the settings that can affect a run's weights or scores, by dotted key."""
    # Sorted keys, and lists for tuples, as in config.yaml. A YAML round trip is far slower.
    settings = flatten_settings(json.loads(json.dumps(cfg, sort_keys=True)))
    return {
        key: value
        for key, value in settings
        if key not in _IGNORED_KEYS and (key, value) not in OMITTED_DEFAULTS.items()
    }


def get_training_settings(cfg: CfgNode) -> FlatConfig:
    """Return the settings that can affect a run's weights, by dotted key."""
    return {
        key: value
        for key, value in get_result_settings(cfg).items()
        if not _EVALUATION_KEY_PATTERN.fullmatch(key)
    }


def compute_plugin_fingerprint(cfg: CfgNode) -> str:
    """Return the digest of the RAWDET_PLUGINS file that defines the front-end, or "" if none."""
    frontend_name = cfg.MODEL.FRONTEND.NAME
    module = inspect.getmodule(get_frontend_builder(frontend_name)) if frontend_name else None
    if module and module.__name__.startswith("rawdet_plugin_"):
        return compute_file_digest(inspect.getfile(module))
    return ""


def compute_settings_fingerprint(cfg: CfgNode) -> str:
    """Return a fingerprint of the training settings and of the front-end's plugin file."""
    settings = get_training_settings(cfg)
    del settings["MODEL.WEIGHTS"], settings["DATASETS.TRAIN"]  # fingerprinted by content instead
    return compute_fingerprint(drop_added_defaults(settings), compute_plugin_fingerprint(cfg))


def compute_training_data_fingerprint(cfg: CfgNode) -> str:
    """Return a fingerprint of the content of DATASETS.TRAIN."""
    return compute_fingerprint(
        [compute_dataset_fingerprint(cfg, name) for name in cfg.DATASETS.TRAIN]
    )


@dataclass(frozen=True)
class Provenance:
    """Fingerprints of a run's settings, training data and initial weights.

    The field names and their order are part of the checkpoint format.

    Attributes:
        settings: the result of `compute_settings_fingerprint`.
        data: the result of `compute_training_data_fingerprint`.
        start: the digest of the initial weights file, or "" for random initialization.
    """

    settings: str
    data: str
    start: str

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Provenance:
        """Return the provenance of a run that uses `cfg` from start to finish."""
        weights_digest = ""
        if cfg.MODEL.WEIGHTS:
            weights_digest = compute_file_digest(resolve_weights_path(cfg.MODEL.WEIGHTS))
        return cls(
            compute_settings_fingerprint(cfg),
            compute_training_data_fingerprint(cfg),
            weights_digest,
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Provenance | None:
        """Return the saved provenance, or None for a checkpoint from 0.2.0 or another program."""
        saved = checkpoint.get("rawdet", {}).get("training")
        return cls(saved["settings"], saved["data"], saved["start"]) if saved else None

    @property
    def fingerprint(self) -> str:
        """The combined fingerprint of the three fields."""
        return compute_fingerprint(*astuple(self))

    def to_dict(self) -> dict[str, str]:
        """Return the "training" entry of a checkpoint's metadata."""
        return {"fingerprint": self.fingerprint, **asdict(self)}
