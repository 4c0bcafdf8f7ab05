"""Defaults that follow the model and the data: input sizes, schedule, rates and validation."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from rawdet.d2.checkpoint.loading import read_checkpoint
from rawdet.d2.config.accessors import is_hub_model
from rawdet.d2.config.yaml_loader import flatten_settings, is_dumped_config, read_yaml_config
from rawdet.d2.runs.paths import CONFIG_FILE_NAME, find_latest_checkpoint
from rawdet.evaluation.holdout import select_holdout_indices
from rawdet.raw.resampling import InputSize, round_to_even_size
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_json
from rawdet.utils.huggingface import download_hub_files, parse_hub_name

_SIZE_KEYS = (
    "INPUT.MIN_SIZE_TEST",
    "INPUT.MAX_SIZE_TEST",
    "INPUT.MIN_SIZE_TRAIN",
    "INPUT.MAX_SIZE_TRAIN",
)
_MAX_ITER_KEY = "SOLVER.MAX_ITER"
_WARMUP_KEY = "SOLVER.WARMUP_ITERS"
_EVAL_PERIOD_KEY = "TEST.EVAL_PERIOD"
_SELECTION_KEY = "TEST.SELECTION_DATASET"
_TRAINING_SCALES = (13 / 15, 14 / 15, 1, 16 / 15)  # relative to the test size
_EPOCH_COUNT = 6
_MIN_STEP_COUNT = 150
_WARMUP_FRACTION = 2 / 15
_MAX_WARMUP_STEP_COUNT = 500
_MAX_EVALUATION_COUNT = 5
_MAX_VALIDATION_FRAMES_PER_SAMPLE = 0.5  # scoring a frame costs about a third of training on it
# The sigmoid heads of these families learn new classes slowly at the rates of detr.yaml. The rate
# for known classes, BASE_LR times KNOWN_LR_FACTOR, is the same as there. Tuned on D-FINE-N.
_REAL_TIME_MODEL_TYPES = ("d_fine", "deimv2", "rt_detr", "rt_detr_v2")
_REAL_TIME_LEARNING_RATES = {
    "SOLVER.BASE_LR": 3e-4,
    "MODEL.HUB.CLASS_LR_FACTOR": 10.0,
    "MODEL.HUB.KNOWN_LR_FACTOR": 0.03,
}
# The default recipe's model, so that its config loads offline and without importing transformers.
_KNOWN_INPUT_SIZES = {"hf://facebook/detr-resnet-50": InputSize(min_size=800, max_size=1333)}


def fit_recipe(
    cfg: CfgNode, keys_by_source: Sequence[Collection[str]], has_default_base: bool = False
) -> None:
    """Set, in place, the sizes and the schedule that a YAML config leaves open.

    For a hub model, those are the keys that no source sets. For any model, the warm-up is also
    open if a later source has shortened the schedule to less than twice its length. With
    `TEST.SELECTION_DATASET`, so is an unset `TEST.EVAL_PERIOD`. An existing run in `OUTPUT_DIR`
    keeps the values that it stored.

    Args:
        cfg: the merged config.
        keys_by_source: the dotted keys that each config file sets, in merge order, followed by
            those of the overrides.
        has_default_base: whether the first file is the built-in detr.yaml. Its learning rates are
            open, unless a later source sets one of them.

    Raises:
        RawError: if a size is open, and `MODEL.WEIGHTS` is not a transformers detector.
    """
    source_indices = {key: index for index, keys in enumerate(keys_by_source) for key in keys}
    open_keys = set()
    if is_hub_model(cfg):
        open_keys = {*_SIZE_KEYS, _MAX_ITER_KEY, _WARMUP_KEY} - source_indices.keys()
        if has_default_base and not any(map(source_indices.get, _REAL_TIME_LEARNING_RATES)):
            open_keys |= _REAL_TIME_LEARNING_RATES.keys()
    if cfg.TEST.SELECTION_DATASET:
        open_keys |= {_EVAL_PERIOD_KEY} - source_indices.keys()
    inherits_warmup = source_indices.get(_WARMUP_KEY, -1) < source_indices.get(_MAX_ITER_KEY, -1)
    if not (open_keys or inherits_warmup):
        return
    if stored_settings := _read_stored_settings(cfg, "OUTPUT_DIR" in keys_by_source[-1]):
        for key in open_keys | ({_WARMUP_KEY} if inherits_warmup else set()):
            if key in stored_settings:
                cfg.merge_from_list([key, stored_settings[key]])
        return
    _fit_sizes(cfg, open_keys)
    if (
        open_keys >= _REAL_TIME_LEARNING_RATES.keys()
        and _read_model_type(cfg.MODEL.WEIGHTS) in _REAL_TIME_MODEL_TYPES
    ):
        cfg.merge_from_list(list(chain(*_REAL_TIME_LEARNING_RATES.items())))
    solver = cfg.SOLVER
    if _MAX_ITER_KEY in open_keys:
        sample_count = _EPOCH_COUNT * _count_frames(cfg, cfg.DATASETS.TRAIN)
        step_count = math.ceil(sample_count / max(solver.IMS_PER_BATCH, 1))
        solver.MAX_ITER = max(step_count, _MIN_STEP_COUNT)
    # The warm-up ends at the schedule's value for that step, which is near 0 late in a cosine.
    if _WARMUP_KEY in open_keys or (inherits_warmup and 2 * solver.WARMUP_ITERS > solver.MAX_ITER):
        solver.WARMUP_ITERS = min(round(_WARMUP_FRACTION * solver.MAX_ITER), _MAX_WARMUP_STEP_COUNT)
    if _EVAL_PERIOD_KEY in open_keys:
        frame_budget = _MAX_VALIDATION_FRAMES_PER_SAMPLE * solver.MAX_ITER * solver.IMS_PER_BATCH
        evaluation_count = frame_budget // max(_count_frames(cfg, [cfg.TEST.SELECTION_DATASET]), 1)
        evaluation_count = min(max(evaluation_count, 1), _MAX_EVALUATION_COUNT)
        cfg.TEST.EVAL_PERIOD = math.ceil(solver.MAX_ITER / evaluation_count)


def get_validation_settings(
    cfg: CfgNode, is_directory_overridden: bool, allow_new_split: bool
) -> dict[str, Any]:
    """Return the overrides with which `rawdet train DATASET` selects its checkpoint.

    A hub model is selected on the dataset's validation split, and never on its test split. Without
    a validation split, frames are held out. An existing run keeps the split that it has.

    Args:
        cfg: a config with the splits of DATASET as `DATASETS.TRAIN` and `DATASETS.TEST`.
        is_directory_overridden: whether the user has named `OUTPUT_DIR`.
        allow_new_split: whether a run that does not exist yet selects a checkpoint.
    """
    from rawdet.d2.data import catalog  # that package imports the loader

    if len(cfg.DATASETS.TRAIN) != 1:
        return {}
    name = catalog.strip_holdout_suffix(cfg.DATASETS.TRAIN[0])
    test_names = tuple(cfg.DATASETS.TEST)
    has_validation_split = len(test_names) == 1 and not _is_test_split(test_names[0], name)
    if stored_settings := _read_stored_settings(cfg, is_directory_overridden):
        selection_name = stored_settings.get(_SELECTION_KEY, "")
        stored_names = stored_settings.get("DATASETS.TRAIN", ())
        if all(catalog.strip_holdout_suffix(item) == item for item in stored_names):
            may_have_moved = allow_new_split and selection_name in stored_settings["DATASETS.TEST"]
            follows_moved_split = may_have_moved and has_validation_split
            return {_SELECTION_KEY: test_names[0] if follows_moved_split else selection_name}
    else:
        is_fine_tuning = is_hub_model(cfg) and not cfg.MODEL.FRONTEND.FREEZE_DETECTOR
        if not (allow_new_split and is_fine_tuning) or cfg.TEST.SELECTION_DATASET:
            return {}
        if has_validation_split:
            return {_SELECTION_KEY: test_names[0]}
        if not select_holdout_indices(catalog.read_dataset_labels(name)):
            return {}
        selection_name = catalog.HOLDOUT_SUFFIX
    holdout_name = name + catalog.HOLDOUT_SUFFIX
    is_holdout_selection = selection_name.endswith(catalog.HOLDOUT_SUFFIX)
    return {
        "DATASETS.TRAIN": (name + catalog.TRAINING_SUFFIX,),
        "DATASETS.TEST": test_names or (holdout_name,),
        _SELECTION_KEY: holdout_name if is_holdout_selection else selection_name,
    }


def _is_test_split(name: str, training_name: str) -> bool:
    """Return whether `name` has "test" in a path component that `training_name` does not share."""
    unshared_parts = set(Path(name).parts) - set(Path(training_name).parts)
    return any("test" in part.lower() for part in unshared_parts)


def get_size_settings(size: InputSize) -> dict[str, Any]:
    """Return the four `INPUT` size settings for testing at `size`, and training around it."""
    if not size.min_size:
        return {"INPUT.MIN_SIZE_TEST": 0, "INPUT.MIN_SIZE_TRAIN": (0,)}
    min_sizes = tuple(round_to_even_size(scale * size.min_size) for scale in _TRAINING_SCALES)
    max_size = math.ceil(size.max_size * max(min_sizes) / size.min_size)
    return dict(zip(_SIZE_KEYS, (size.min_size, size.max_size, min_sizes, max_size), strict=True))


def _fit_sizes(cfg: CfgNode, open_keys: Collection[str]) -> None:
    if not any(key in open_keys for key in _SIZE_KEYS):
        return
    if "INPUT.MIN_SIZE_TEST" in open_keys:
        size = _load_model_input_size(cfg.MODEL.WEIGHTS)
    else:
        size = InputSize.from_short_edge(cfg.INPUT.MIN_SIZE_TEST)
    settings = get_size_settings(size)
    if size.min_size and "INPUT.MIN_SIZE_TRAIN" not in open_keys:
        scale = np.max(cfg.INPUT.MIN_SIZE_TRAIN, initial=size.min_size) / size.min_size
        settings["INPUT.MAX_SIZE_TRAIN"] = math.ceil(scale * size.max_size)
    for key, value in settings.items():
        if key in open_keys:
            cfg.merge_from_list([key, value])


def _load_model_input_size(weights: str) -> InputSize:
    """Return the size at which `load_detector(weights)` runs a hub model."""
    if weights in _KNOWN_INPUT_SIZES:
        return _KNOWN_INPUT_SIZES[weights]
    # These modules import transformers, which is optional.
    from rawdet.d2.checkpoint.huggingface import load_hub_model
    from rawdet.detectors.huggingface.preprocessor import get_processor_input_size
    from rawdet.detectors.huggingface.serialization import load_image_processor, load_preprocessing

    if parse_hub_name(weights) or os.path.isfile(os.path.join(weights, "config.json")):
        saved_size = load_preprocessing(weights)[0].input_size
        return saved_size or get_processor_input_size(load_image_processor(weights))
    settings = _read_run_settings(Path(weights).parent) if os.path.isfile(weights) else {}
    if settings.get("MODEL.META_ARCHITECTURE") == "HubModel":
        return InputSize(0, settings["INPUT.MIN_SIZE_TEST"], settings["INPUT.MAX_SIZE_TEST"])
    return get_processor_input_size(load_hub_model(weights)[1])


def _read_model_type(weights: str) -> str:
    """Return the `model_type` of a hub model, or "" for the default model or an unreadable one."""
    if weights in _KNOWN_INPUT_SIZES:
        return ""
    with suppress(RawError, KeyError, TypeError, ValueError):  # building the model reports it
        if os.path.isfile(weights):
            architecture = read_checkpoint(weights)["rawdet"]["architecture"]
            return json.loads(architecture["config.json"])["model_type"]
        repository = parse_hub_name(weights)
        directory = download_hub_files(repository, ["config.json"]) if repository else Path(weights)
        return read_json(directory / "config.json")["model_type"]
    return ""


def _count_frames(cfg: CfgNode, dataset_names: Sequence[str]) -> int:
    from rawdet.d2.data import catalog  # that package imports the loader

    with suppress(RawError):  # training reports it, and other uses of a config need no dataset
        catalog.restore_recorded_split(cfg)
        return sum(len(catalog.read_dataset_labels(name).records) for name in dataset_names)
    return 0


def _read_stored_settings(cfg: CfgNode, is_directory_overridden: bool) -> dict[str, Any]:
    """Return the settings of the run in `OUTPUT_DIR` that `cfg` refers to, or {} if there is none.

    A config's own `OUTPUT_DIR` may hold an unrelated run, so its weights and data must also match.
    """
    from rawdet.d2.data.catalog import strip_holdout_suffix  # that package imports the loader

    if not find_latest_checkpoint(Path(cfg.OUTPUT_DIR)):
        return {}
    settings = _read_run_settings(Path(cfg.OUTPUT_DIR))
    stored_names = list(map(strip_holdout_suffix, settings.get("DATASETS.TRAIN", ())))
    has_same_data = stored_names == list(map(strip_holdout_suffix, cfg.DATASETS.TRAIN))
    has_same_weights = settings.get("MODEL.WEIGHTS") == cfg.MODEL.WEIGHTS
    if is_directory_overridden or (has_same_data and has_same_weights):
        return settings
    return {}


def _read_run_settings(run_directory: Path) -> dict[str, Any]:
    """Return the settings in a run's config.yaml by dotted key, or {} if it is not a run's."""
    with suppress(RawError):
        settings = read_yaml_config(str(run_directory / CONFIG_FILE_NAME))
        if is_dumped_config(settings):
            return dict(flatten_settings(settings))
    return {}
