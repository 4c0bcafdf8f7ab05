"""Registration of RAW datasets in Detectron2's `DatasetCatalog` and `MetadataCatalog`."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, Metadata, MetadataCatalog
from detectron2.structures import BoxMode

from rawdet.d2.runs.paths import find_latest_checkpoint
from rawdet.evaluation.holdout import RunSplit, read_model_split
from rawdet.labels.class_names import normalize_class_name
from rawdet.labels.dataset_source import (
    DatasetSource,
    describe_missing_dataset,
    find_dataset_sources,
    get_datasets_root,
    get_pascalraw_sources,
)
from rawdet.labels.file_matching import find_shared_file_errors
from rawdet.labels.formats.coco import to_coco
from rawdet.labels.formats.yolo_config import YAML_SUFFIXES, get_label_file
from rawdet.labels.label_set import LabelSet, Record, raise_if_errors
from rawdet.labels.settings import LabelFrame
from rawdet.labels.split_names import strip_split_number
from rawdet.labels.splits import find_evaluation_split, find_training_splits
from rawdet.raw.sensor.config import SensorLike, load_sensor
from rawdet.utils.errors import RawError, StrPath
from rawdet.utils.file_io import write_json
from rawdet.utils.hashing import compute_fingerprint

TRAINING_SUFFIX = "#training"
"""Appended to a dataset's name, it names the frames that are not held out."""
HOLDOUT_SUFFIX = "#holdout"
"""Appended to a dataset's name, it names the frames that are held out for validation."""

_MAX_LOGGED_WARNINGS = 3

# The source of each dataset that this module has registered, by dataset name.
_SOURCES: dict[str, DatasetSource] = {}
# The keys of `_SOURCES` that were found on disk, rather than registered by the user.
_DISCOVERED_NAMES: set[str] = set()
# The split that an existing run has recorded for a dataset, by name without a suffix.
_RECORDED_SPLITS: dict[str, RunSplit | None] = {}
# The keys of the frames that a new run's initial model was trained on, by the same names.
_INITIAL_TRAINING_KEYS: dict[str, frozenset[str]] = {}


def register_raw_dataset(
    name: str,
    labels: StrPath,
    raw_dir: StrPath,
    *,
    annotations: StrPath | None = None,
    classes: Sequence[str] | None = None,
    sensor: SensorLike | None = None,
    label_frame: LabelFrame | None = None,
    match_folders: bool | None = None,
) -> None:
    """Register one split of a RAW dataset in Detectron2's catalogs.

    The labels are reread whenever the dataset is loaded. A second call with the same `name`
    replaces the dataset.

    Args:
        name: The name to use in `DATASETS.TRAIN` or `DATASETS.TEST`.
        labels: A COCO JSON file, a split list, or a directory of VOC, LabelMe or YOLO files.
        raw_dir: The directory of RAW files, which is searched recursively.
        annotations: The directory of VOC XML files, if `labels` is a split list.
        classes: The class names in index order, for VOC and YOLO labels.
        sensor: The sensor config of mosaic files: a `Sensor`, a mapping of its keys, or the path of
            a YAML file. Overrides any sensor.yaml next to the files.
        label_frame: The region of the sensor that the labeled images show: "whole", "camera_crop",
            "centred_crop", or (x0, y0, x1, y1) in sensor pixels. Defaults to the value in
            label_settings.yaml, and is otherwise inferred.
        match_folders: Whether the directories in a label's image name must match those of its RAW
            file. Defaults to the value in label_settings.yaml, and otherwise to True.

    Raises:
        RawError: If other code has registered `name`, or if the labels cannot be read.
    """
    if name in DatasetCatalog and name not in _SOURCES:
        raise RawError(f"a dataset named {name!r} is already registered; choose another name")
    source = DatasetSource(
        Path(labels),
        Path(raw_dir),
        Path(annotations) if annotations else None,
        classes,
        load_sensor(sensor) if sensor is not None else None,
        label_frame,
        match_folders,
    )
    label_set = source.read()
    _register_source(name, source)
    _set_class_metadata(name, label_set)


def register_discovered_datasets() -> None:
    """Register PASCALRAW and each dataset under the datasets root, without reading labels."""
    root = get_datasets_root()
    for name, source in (get_pascalraw_sources(root) | find_dataset_sources(root)).items():
        if name not in DatasetCatalog or (name in _DISCOVERED_NAMES and _SOURCES[name] != source):
            _register_source(name, source)
            _DISCOVERED_NAMES.add(name)


def register_training_splits(dataset: str) -> tuple[list[str], list[str]]:
    """Register the training and validation splits of a dataset.

    Args:
        dataset: A dataset directory, a label file or a dataset name.

    Returns:
        The values for `DATASETS.TRAIN` and `DATASETS.TEST`. The names are the absolute paths of the
        labels, so any process can register them on demand, from any working directory.
    """
    training_split, validation_split = find_training_splits(dataset)
    # A stored run may have trained on all of `trainval`, and then cannot resume with this split.
    if (
        validation_split
        and strip_split_number(training_split.label_path.stem) == "trainval"
        and "val" in validation_split.label_path.stem.lower()
    ):
        logging.getLogger(__name__).warning(
            "rawdet: the frames of %s are held out of %s; to train on them, or to resume a run "
            "that did, move it out of the dataset",
            validation_split.label_path,
            training_split.label_path.name,
        )
    training_names, validation_names = (
        [os.path.abspath(source.label_path)] if source else []
        for source in (training_split, validation_split)
    )
    for name in training_names + validation_names:
        _register_label_path(name)
    return training_names, validation_names


def _register_label_path(path: str) -> None:
    """Register the labels at the absolute `path`, with `path` as the dataset name."""
    if not get_label_file(Path(path)).exists():
        raise RawError(f"{path}: not found; restore the labels, or pass their current path")
    source = find_evaluation_split(path)
    if path not in DatasetCatalog or _SOURCES.get(path) != source:
        _register_source(path, source)
        _DISCOVERED_NAMES.add(path)


def get_dataset_slug(name: str) -> str:
    """Return a form of the dataset name, which may be an absolute path, for use in file names."""
    path = Path(name)
    if not path.is_absolute():
        return name
    return f"{path.parent.name}_{path.stem}_{compute_fingerprint(name)[:6]}"


def get_dataset_sources() -> dict[str, DatasetSource]:
    """Return the source of each registered RAW dataset, by dataset name."""
    return dict(_SOURCES)


def register_dataset_sources(sources: dict[str, DatasetSource]) -> None:
    """Register the datasets that `get_dataset_sources` returned in another process."""
    for name, source in sources.items():
        _register_source(name, source)


def _register_source(name: str, source: DatasetSource) -> None:
    """Add or replace the dataset `name` in both catalogs."""
    _SOURCES[name] = source
    _DISCOVERED_NAMES.discard(name)
    _register_name(name)
    if source.class_names:
        MetadataCatalog.get(name).thing_classes = list(source.class_names)


def _register_name(name: str) -> None:
    DatasetCatalog.pop(name, None)
    DatasetCatalog.register(name, partial(_load_records, name))
    metadata = MetadataCatalog.get(name)
    _delete_metadata_keys(metadata, metadata.as_dict().keys() - {"name"})
    metadata.set(json_file=_LazyCocoJsonPath(name), evaluator_type="coco")


def strip_holdout_suffix(name: str) -> str:
    """Return a dataset's name without `TRAINING_SUFFIX` or `HOLDOUT_SUFFIX`."""
    full_name = name.rpartition("#")[0]
    is_yolo_split = full_name.lower().endswith(tuple(YAML_SUFFIXES))  # as in data.yaml#training
    has_suffix = name.endswith((TRAINING_SUFFIX, HOLDOUT_SUFFIX)) and not is_yolo_split
    return full_name if has_suffix else name


def restore_recorded_split(cfg: CfgNode) -> None:
    """Divide the datasets of `cfg` as the run in `OUTPUT_DIR` did, or anew if there is no run.

    A new split avoids holding out the frames that `MODEL.WEIGHTS` was trained on.
    """
    for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST):
        if (full_name := strip_holdout_suffix(name)) != name:
            has_run = find_latest_checkpoint(Path(cfg.OUTPUT_DIR))
            _RECORDED_SPLITS[full_name] = RunSplit.read(cfg.OUTPUT_DIR) if has_run else None
            _INITIAL_TRAINING_KEYS[full_name] = read_model_split(cfg.MODEL.WEIGHTS).training_keys


def _read_divided_labels(name: str) -> LabelSet:
    """Read the part of a dataset that the suffix of `name` selects, and register `name`."""
    full_name = strip_holdout_suffix(name)
    labels = read_dataset_labels(full_name)
    if name not in DatasetCatalog:
        _register_name(name)
    excluded_keys = _INITIAL_TRAINING_KEYS.get(full_name, frozenset())
    split = _RECORDED_SPLITS.get(full_name) or RunSplit.from_holdout(labels, excluded_keys)
    if not name.endswith(HOLDOUT_SUFFIX):
        return split.remove_holdout_frames(labels)
    labels = split.remove_training_frames(labels)
    if not labels.records:
        raise RawError(f"{full_name}: has no held-out frames; set DATASETS.TEST to another split")
    return labels


def _set_class_metadata(name: str, labels: LabelSet) -> None:
    class_metadata = {
        "thing_classes": labels.class_names,
        "thing_dataset_id_to_contiguous_id": {
            category_id: index for index, category_id in enumerate(labels.category_ids)
        },
    }
    metadata = MetadataCatalog.get(name)
    _delete_metadata_keys(metadata, class_metadata)
    metadata.set(**class_metadata)


def _delete_metadata_keys(metadata: Metadata, keys: Iterable[str]) -> None:
    """Delete `keys` in place, because label files can change and `Metadata` is write-once.

    The object is not replaced, since an evaluator may hold a reference to it.
    """
    for key in keys:
        if hasattr(metadata, key):
            delattr(metadata, key)


def _load_valid_labels(name: str) -> LabelSet:
    """Read the labels, raise if they have errors, and update the dataset's class metadata."""
    labels = read_dataset_labels(name)
    raise_if_errors(labels.errors)
    _set_class_metadata(name, labels)
    return labels


def _load_records(name: str) -> list[Record]:
    return _load_valid_labels(name).records


@cache
def get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Return a directory that exists until the process exits, as metadata may point into it."""
    return tempfile.TemporaryDirectory(prefix="rawdet-")


class _LazyCocoJsonPath(os.PathLike[str]):
    """A `json_file` that is rewritten whenever it is converted to a path, so it is never stale.

    Without a `json_file`, a user's `COCOEvaluator(name)` raises, or reuses a conversion of older
    labels that it cached in its `output_dir`.
    """

    def __init__(self, dataset_name: str) -> None:
        self.dataset_name = dataset_name

    def __fspath__(self) -> str:
        path = Path(get_temporary_directory().name, f"{os.getpid()}-{id(self)}.json")
        write_json(path, to_coco(_load_valid_labels(self.dataset_name)))
        return str(path)


def read_dataset_labels(name: str) -> LabelSet:
    """Read the labels of a dataset, and register it first if necessary.

    Args:
        name: Any name in `DatasetCatalog`, that of a split under the datasets root, or the absolute
            path of labels. It may end in `TRAINING_SUFFIX` or `HOLDOUT_SUFFIX`.

    Returns:
        The labels. Invalid entries are listed in `errors`, and do not raise.

    Raises:
        RawError: If the dataset does not exist or cannot be read.
    """
    if strip_holdout_suffix(name) != name:
        return _read_divided_labels(name)
    if name not in DatasetCatalog or name in _DISCOVERED_NAMES:
        if os.path.isabs(name):
            _register_label_path(name)
        else:
            register_discovered_datasets()
    if name in _SOURCES:
        source = _SOURCES[name]
        if name.startswith("pascalraw_") and not source.label_path.exists():
            raise RawError(
                f"dataset {name!r}: {source.label_path} not found; download PASCALRAW as described "
                "in datasets/README.md, or set DETECTRON2_DATASETS to its parent directory"
            )
        labels = source.read()
        for record in labels.records:
            for annotation in record["annotations"]:
                annotation["bbox_mode"] = BoxMode.XYXY_ABS
        return labels
    if name not in DatasetCatalog:
        raise RawError(
            f"dataset {name!r} not found: {describe_missing_dataset(name, get_datasets_root())}"
        )
    try:
        records = DatasetCatalog.get(name)
    except OSError as error:
        raise RawError(
            f"dataset {name!r}: {error}; set DATASETS.TRAIN and DATASETS.TEST to your datasets"
        ) from error
    return LabelSet(Path(name), MetadataCatalog.get(name).get("thing_classes", []), [], records)


def validate_datasets(names: Sequence[str], require_masks: bool = False) -> list[str]:
    """Validate datasets, and return the union of their class names.

    Args:
        names: The dataset names.
        require_masks: Whether each annotation that is not a crowd must have a segmentation.

    Returns:
        The class names in order of first occurrence. Names that normalize equally appear once.

    Raises:
        RawError: If a label is invalid, a RAW file or a required segmentation is missing, or two
            different images resolve to the same RAW file.
    """
    class_names: dict[str, str] = {}
    label_sets = [read_dataset_labels(name) for name in names]
    for labels in label_sets:
        raise_if_errors(labels.errors + labels.missing_file_errors)
        for warning in labels.warnings[:_MAX_LOGGED_WARNINGS]:
            logging.getLogger(__name__).info(warning)
        if require_masks and not _has_all_masks(labels):
            raise RawError(f"{labels.source_path}: lacks segmentations; set MODEL.MASK_ON False")
        for class_name in labels.class_names:
            class_names.setdefault(normalize_class_name(class_name), class_name)
    raise_if_errors(find_shared_file_errors(label_sets))
    return list(class_names.values())


def _has_all_masks(labels: LabelSet) -> bool:
    return all(
        annotation.get("iscrowd") or "segmentation" in annotation
        for record in labels.records
        for annotation in record.get("annotations", ())
    )


def set_class_names(cfg: CfgNode, names: Sequence[str]) -> None:
    """Set `cfg.MODEL.CLASS_NAMES` to `names`, and each head's `NUM_CLASSES` to their count."""
    cfg.MODEL.CLASS_NAMES = list(names)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(names)
    cfg.MODEL.RETINANET.NUM_CLASSES = len(names)


def clone_with_dataset_classes(cfg: CfgNode) -> CfgNode:
    """Validate all datasets of `cfg`, and return a copy with the classes of `DATASETS.TRAIN`."""
    if not cfg.DATASETS.TRAIN:
        raise RawError("DATASETS.TRAIN is empty; set it to a dataset name, such as mine_train")
    cfg = cfg.clone()
    cfg.defrost()
    restore_recorded_split(cfg)
    set_class_names(cfg, validate_datasets(cfg.DATASETS.TRAIN, cfg.MODEL.MASK_ON))
    # Validate the test sets before training starts, and together with the training sets, to detect
    # images that resolve to the same RAW file.
    names = [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST, cfg.TEST.SELECTION_DATASET]
    validate_datasets(list(dict.fromkeys(filter(None, names))), cfg.MODEL.MASK_ON)
    return cfg
