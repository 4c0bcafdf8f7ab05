"""Translating a LazyConfig's data and training settings to YAML keys, so one trainer runs both."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from omegaconf import DictConfig, OmegaConf

from rawdet.d2.config.lazy import (
    compute_lazy_fingerprint,
    compute_lazy_model_fingerprint,
    get_target_name,
    load_lazy_config,
    set_lazy_config_path,
)
from rawdet.d2.config.yaml_loader import flatten_settings
from rawdet.utils.errors import RawError, wrap_errors

ConfigOverride = tuple[str, Any]

_LAZY_TO_YAML_KEYS = {
    "train.output_dir": "OUTPUT_DIR",
    "train.init_checkpoint": "MODEL.WEIGHTS",
    "train.max_iter": "SOLVER.MAX_ITER",
    "train.amp.enabled": "SOLVER.AMP.ENABLED",
    "train.checkpointer.period": "SOLVER.CHECKPOINT_PERIOD",
    "train.eval_period": "TEST.EVAL_PERIOD",
    "train.seed": "SEED",
    "train.cudnn_benchmark": "CUDNN_BENCHMARK",
    "optimizer.lr": "SOLVER.BASE_LR",
    "model.pixel_mean": "MODEL.PIXEL_MEAN",
    "model.pixel_std": "MODEL.PIXEL_STD",
    "model.input_format": "INPUT.FORMAT",
    "dataloader.train.dataset.names": "DATASETS.TRAIN",
    "dataloader.train.dataset.filter_empty": "DATALOADER.FILTER_EMPTY_ANNOTATIONS",
    "dataloader.train.total_batch_size": "SOLVER.IMS_PER_BATCH",
    "dataloader.train.num_workers": "DATALOADER.NUM_WORKERS",
    "dataloader.train.aspect_ratio_grouping": "DATALOADER.ASPECT_RATIO_GROUPING",
    "dataloader.train.mapper.image_format": "INPUT.FORMAT",
    "dataloader.train.mapper.instance_mask_format": "INPUT.MASK_FORMAT",
    "dataloader.train.mapper.use_keypoint": "MODEL.KEYPOINT_ON",
    "dataloader.test.dataset.names": "DATASETS.TEST",
}
# The YAML keys that take effect with a LazyConfig.
_SUPPORTED_KEY_PREFIXES = (
    *_LAZY_TO_YAML_KEYS.values(),
    *("INPUT.", "DATALOADER.", "TEST.PRECISE_BN.", "SOLVER.CLIP_GRADIENTS.", "MODEL.FRONTEND."),
    *("MODEL.DEVICE", "MODEL.MASK_ON", "MODEL.CLASS_NAMES", "MODEL.COMPILE"),
)
_UNLIMITED_SIZE = 2**31


def translate_lazy_config(
    cfg: CfgNode, path: Path, overrides: Sequence[str]
) -> list[ConfigOverride]:
    """Execute a LazyConfig and return the equivalent YAML settings.

    Args:
        cfg: the config. Its LAZY keys and its LazyConfig path are set in place.
        path: the LazyConfig file.
        overrides: `a.b=c` strings, which are applied to the file's objects first.

    Returns:
        (key, value) pairs to apply to `cfg`, in order. Those of the file's `rawdet` dictionary
        come last.

    Raises:
        RawError: if the file uses an unsupported feature, or if an override would be ignored.
    """
    set_lazy_config_path(cfg, path)
    original_cfg = load_lazy_config(cfg)
    for override in overrides:
        key = override.partition("=")[0]
        must_exist = key.startswith(("train.", "dataloader.")) and key not in _LAZY_TO_YAML_KEYS
        if must_exist and OmegaConf.select(original_cfg, key, default=...) is ...:
            raise RawError(f"{key}: {path.name} has no such key, and rawdet would not read it")
    cfg.LAZY.FILE = path.name
    cfg.LAZY.OVERRIDES = list(overrides)
    lazy_cfg = load_lazy_config(cfg)
    cfg.LAZY.MODEL = compute_lazy_model_fingerprint(lazy_cfg)
    cfg.LAZY.SCHEDULE = compute_lazy_fingerprint(lazy_cfg, "lr_multiplier")
    with wrap_errors(path, "not supported on RAW", Exception):
        settings = list(_translate_settings(lazy_cfg))
        rawdet_settings = dict(flatten_settings(_convert_to_builtin(lazy_cfg.get("rawdet", {}))))
    # Detectron2's configs specify "cuda" regardless of the machine, so only an override forces it.
    device = OmegaConf.select(lazy_cfg, "train.device", default="cuda")
    if device != "cuda" or any(override.startswith("train.device=") for override in overrides):
        settings.append(("MODEL.DEVICE", device))
    validate_lazy_override_keys(list(rawdet_settings))
    return [*settings, *rawdet_settings.items()]


def validate_lazy_override_keys(keys: Sequence[str]) -> None:
    """Raise `RawError` for a key of a KEY VALUE override that a LazyConfig would ignore."""
    for key in keys:
        if key[:1].islower():
            raise RawError(f"{key}: a LazyConfig key is set in a single argument, as {key}=VALUE")
        if not key.startswith(_SUPPORTED_KEY_PREFIXES):
            raise RawError(
                f"{key}: has no effect on a LazyConfig; set the LazyConfig's key, as in a.b=c"
            )


def _convert_to_builtin(value: Any) -> Any:
    """Convert an OmegaConf container to a dict or list, and return any other value unchanged."""
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _translate_settings(lazy_cfg: DictConfig) -> Iterator[ConfigOverride]:
    """Yield the YAML settings, and raise `ValueError` with the name of an unsupported feature."""

    def get_value(key: str) -> Any:
        return OmegaConf.select(lazy_cfg, key)

    for lazy_key, yaml_key in _LAZY_TO_YAML_KEYS.items():
        if (value := get_value(lazy_key)) is not None:
            yield yaml_key, _convert_to_builtin(value)
    yield "MODEL.MASK_ON", get_value("model.roi_heads.mask_head") is not None
    if get_value("model.sem_seg_head") is not None:
        raise ValueError("semantic segmentation")
    if get_value("dataloader.train.sampler") is not None:
        raise ValueError("dataloader.train.sampler; remove it, and set DATALOADER.SAMPLER_TRAIN")
    translators = {"train": _translate_train_augmentations, "test": _translate_test_augmentations}
    for split, translate in translators.items():
        mapper = get_value(f"dataloader.{split}.mapper")
        if mapper is None:
            continue
        if get_target_name(mapper) != "DatasetMapper":
            raise ValueError(f"the mapper {get_target_name(mapper)}; use DatasetMapper")
        yield from translate({get_target_name(call): call for call in mapper.augmentations})


def _get_resize_limits(resize: Any) -> tuple[list[int], int]:
    """Return the shorter-edge sizes and the longer-edge limit of a `ResizeShortestEdge` or None."""
    if resize is None:
        return [0], _UNLIMITED_SIZE
    lengths = _convert_to_builtin(resize.short_edge_length)
    min_sizes = [lengths] if isinstance(lengths, int) else list(lengths)
    return min_sizes, resize.get("max_size", _UNLIMITED_SIZE)


def _translate_test_augmentations(augmentations: dict[str, Any]) -> Iterator[ConfigOverride]:
    """Yield the INPUT settings for test `augmentations`, which are keyed by class name."""
    min_sizes, max_size = _get_resize_limits(augmentations.pop("ResizeShortestEdge", None))
    yield "INPUT.MIN_SIZE_TEST", min_sizes[0]
    yield "INPUT.MAX_SIZE_TEST", max_size
    if augmentations:
        raise ValueError(
            f"the test augmentation {next(iter(augmentations))}; use only ResizeShortestEdge"
        )


def _translate_train_augmentations(augmentations: dict[str, Any]) -> Iterator[ConfigOverride]:
    """Yield the INPUT settings for training `augmentations`, which are keyed by class name."""
    resize = augmentations.pop("ResizeShortestEdge", None)
    min_sizes, max_size = _get_resize_limits(resize)
    sampling = (resize or {}).get("sample_style", "range")
    if resize is None and {"ResizeScale", "FixedSizeCrop"} <= augmentations.keys():
        scaling = augmentations.pop("ResizeScale")
        fixed_crop = augmentations.pop("FixedSizeCrop")
        if scaling.target_height != scaling.target_width or len(set(fixed_crop.crop_size)) > 1:
            raise ValueError("large-scale jitter that is not square")
        scale_range = (scaling.min_scale, scaling.max_scale)
        min_sizes = [round(scaling.target_width * scale) for scale in scale_range]
        max_size = fixed_crop.crop_size[0]
        sampling = "jitter"
    yield "INPUT.MIN_SIZE_TRAIN", min_sizes
    yield "INPUT.MAX_SIZE_TRAIN", max_size
    yield "INPUT.MIN_SIZE_TRAIN_SAMPLING", sampling

    flip = augmentations.pop("RandomFlip", {"prob": 0})
    flip_probability = flip.get("prob", 0.5)
    if flip_probability not in (0, 0.5):
        raise ValueError(f"RandomFlip with prob={flip_probability}; expected 0 or 0.5")
    direction = "vertical" if flip.get("vertical") else "horizontal"
    yield "INPUT.RANDOM_FLIP", direction if flip_probability else "none"

    if (crop := augmentations.pop("RandomCrop", None)) is not None:
        yield "INPUT.CROP.ENABLED", True
        yield "INPUT.CROP.TYPE", crop.crop_type
        yield "INPUT.CROP.SIZE", list(crop.crop_size)
    if augmentations:
        raise ValueError(
            f"the training augmentation {next(iter(augmentations))}; remove it, "
            "and use INPUT.RAW.RELIGHT for brightness and color"
        )
