"""Locate the labels and RAW files of a dataset split, and read them into records."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rawdet.labels.directory_layouts import (
    find_annotation_directory,
    find_dataset_directory,
    find_label_paths,
    has_xml_files,
    is_yolo_dataset,
)
from rawdet.labels.file_matching import match_record_files
from rawdet.labels.formats.coco import read_coco
from rawdet.labels.formats.labelme import is_labelme_directory, read_labelme
from rawdet.labels.formats.per_image import read_lines
from rawdet.labels.formats.roboflow import validate_roboflow_export
from rawdet.labels.formats.voc import read_voc
from rawdet.labels.formats.yolo import read_yolo
from rawdet.labels.formats.yolo_config import get_label_file
from rawdet.labels.image_sizes import set_sizes_from_raw_files
from rawdet.labels.label_set import LabelSet
from rawdet.labels.public.base import PublicDataset, log_warning_once
from rawdet.labels.public.discovery import find_public_dataset
from rawdet.labels.settings import LABEL_SETTINGS_FILE, LabelFrame, read_label_settings
from rawdet.labels.split_names import (
    TRAINING_SPLITS,
    select_validation_split_name,
    strip_split_number,
)
from rawdet.raw.sensor.config import Sensor
from rawdet.utils.errors import RawError

PASCALRAW_CLASSES = ("person", "bicycle", "car")
PASCALRAW_SPLITS = ("train", "val", "trainval")


@dataclass(frozen=True)
class DatasetSource:
    """The paths and options of one dataset split.

    Attributes:
        label_path: a COCO JSON file, a split list, a directory of VOC, LabelMe or YOLO files, or
            `data.yaml#SPLIT`.
        raw_directory: the directory of RAW files, which is searched recursively.
        annotation_directory: the directory of XML files, if `label_path` is a split list.
        class_names: the class names in order, for VOC and YOLO labels.
        sensor: the sensor config of mosaic files. It is used instead of a sensor.yaml.
        label_frame: overrides `LabelSettings.label_frame` unless it is None.
        match_folders: overrides `LabelSettings.match_folders` unless it is None.
        dataset_directory: the dataset's root. By default it is inferred from `label_path`.
        validation_split: a split whose frames are excluded from this one.
        public_dataset: the download that `label_path` belongs to, which finds its own RAW files.
    """

    label_path: Path
    raw_directory: Path
    annotation_directory: Path | None = None
    class_names: Sequence[str] | None = None
    sensor: Sensor | None = None
    label_frame: LabelFrame | None = None
    match_folders: bool | None = None
    dataset_directory: Path | None = None
    validation_split: DatasetSource | None = None
    public_dataset: PublicDataset | None = None

    def validate_download(self) -> None:
        """Raise `RawError` if this is a split of a public dataset that lacks its labels."""
        if self.public_dataset and not get_label_file(self.label_path).exists():
            raise RawError(self.public_dataset.describe_missing_labels(self.label_path))

    def read(self) -> LabelSet:
        """Read the labels from disk, without caching, and match each image to its RAW file.

        Returns:
            The labels. Errors in single images or boxes are collected in the result.

        Raises:
            RawError: if the labels or their settings are unreadable, or list no images.
        """
        labels = self._read_matched_labels()
        if self.validation_split:
            _exclude_validation_frames(labels, self.validation_split)
        set_sizes_from_raw_files(labels)
        return labels

    def _read_matched_labels(self) -> LabelSet:
        """Return the labels with their RAW paths and settings, without decoding any RAW file."""
        dataset_directory = self.dataset_directory or find_dataset_directory(self.label_path)
        label_directory = self.label_path.parent
        has_local_settings = (label_directory / LABEL_SETTINGS_FILE).is_file()
        settings = read_label_settings(
            label_directory if has_local_settings else dataset_directory,
            label_frame=self.label_frame,
            match_folders=self.match_folders,
        )
        if self.public_dataset:
            self.validate_download()
            labels = self.public_dataset.read_split(self.label_path)
            if labels.warnings:
                log_warning_once(
                    f"{labels.warnings[0]} (1 of {len(labels.warnings)} skipped boxes)"
                )
        else:
            validate_roboflow_export(dataset_directory, self.label_path)
            labels = self._read_labels(dataset_directory, settings.match_folders)
            match_record_files(labels, self.raw_directory, settings.match_folders)
        if not labels.records and not labels.errors:
            raise RawError(f"{self.label_path}: lists no images")
        for record in labels.records:
            if self.sensor:
                record["sensor"] = self.sensor
            if settings.label_frame:
                record["label_frame"] = settings.label_frame
            if not settings.lens_corrected:
                record["lens_corrected"] = False
            if settings.stretched:
                record["stretched"] = True
        return labels

    def _read_labels(self, dataset_directory: Path, match_folders: bool) -> LabelSet:
        """Detect the label format and call its reader."""
        if not get_label_file(self.label_path).exists():
            raise RawError(f"{self.label_path}: not found; see datasets/README.md for the layout")
        if self.label_path.suffix.lower() == ".json":
            return read_coco(self.label_path)
        directory = self.annotation_directory or find_annotation_directory(dataset_directory)
        split_path: Path | None = self.label_path
        if self.label_path.is_dir():
            split_path = self.label_path if self.label_path.parent == directory else None
            directory = directory if split_path else self.annotation_directory or self.label_path
        is_voc = has_xml_files(directory)
        is_labelme = not is_voc and is_labelme_directory(directory)
        if is_yolo_dataset(dataset_directory) and not is_voc and not is_labelme:
            return read_yolo(self.label_path, dataset_directory, self.class_names)
        classes_path = directory.parent / "classes.txt"
        class_names = self.class_names or (
            read_lines(classes_path) if classes_path.is_file() else None
        )
        read_labels = read_labelme if is_labelme else read_voc
        return read_labels(directory, split_path, class_names, match_folders)


def _exclude_validation_frames(labels: LabelSet, validation_split: DatasetSource) -> None:
    """Remove the records of `labels` whose frames are also in `validation_split`.

    Two splits with the same frames hold nothing out, as in an overfitting test, and stay unchanged.
    """
    try:
        validation_records = validation_split._read_matched_labels().records
    except RawError:
        return  # reported when the validation split itself is read
    validation_paths = {record["file_name"] for record in validation_records}
    records = [
        record
        for record in labels.records
        if record.get("unresolved") or record["file_name"] not in validation_paths
    ]
    if excluded_count := len(labels.records) - len(records):
        message = (
            f"{labels.source_path}: {excluded_count} of its {len(labels.records)} images are also "
            f"in the validation split {validation_split.label_path}"
        )
        if {record["file_name"] for record in labels.records} == validation_paths:
            labels.warnings.insert(0, f"{message}, so its scores are training scores")
        elif records:
            labels.warnings.insert(0, f"{message}, and are not trained on")
            labels.records = records
        else:
            labels.errors.append(f"{message}; remove that split, or hold out other images")


def get_datasets_root() -> Path:
    """Return the directory that DETECTRON2_DATASETS names, by default `datasets`."""
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()


def get_pascalraw_sources(root: Path) -> dict[str, DatasetSource]:
    """Return the splits of `root`/PASCALRAW by dataset name, whether or not they exist."""
    return get_pascalraw_splits(root / "PASCALRAW")


def get_pascalraw_splits(directory: Path) -> dict[str, DatasetSource]:
    """Return the splits of a `directory` that has the PASCALRAW layout, by dataset name."""
    return {
        f"pascalraw_{split}": DatasetSource(
            directory / "trainval" / f"{split}.txt",
            directory / "original" / "raw",
            directory / "annotations",
            PASCALRAW_CLASSES,
        )
        for split in PASCALRAW_SPLITS
    }


def make_public_source(dataset: PublicDataset, label_path: Path) -> DatasetSource:
    """Return the split of `dataset` at `label_path`, with its validation split if it has one."""
    validation_path = dataset.find_validation_labels(label_path)
    return DatasetSource(
        label_path,
        dataset.directory,
        dataset_directory=dataset.directory,
        validation_split=make_public_source(dataset, validation_path) if validation_path else None,
        public_dataset=dataset,
    )


def find_directory_splits(directory: Path) -> dict[str, DatasetSource]:
    """Return the splits of `directory` by split name, if it has `raw/` or is a public dataset."""
    raw_directory = directory / "raw"
    if dataset := find_public_dataset(directory):
        splits = {
            split: make_public_source(dataset, label_path)
            for split, label_path in dataset.list_splits().items()
        }
    elif os.path.lexists(raw_directory):  # a broken symlink is reported when the split is read
        splits = {
            split: DatasetSource(label_path, raw_directory, dataset_directory=directory)
            for split, label_path in find_label_paths(directory).items()
        }
    else:
        return {}
    for split, source in splits.items():
        is_training_split = strip_split_number(split) in TRAINING_SPLITS
        if is_training_split and (name := select_validation_split_name(splits, split)):
            splits[split] = replace(source, validation_split=splits[name])
    return splits


def find_dataset_sources(root: Path) -> dict[str, DatasetSource]:
    """Return the splits of every subdirectory of `root`, named `<directory>_<split>`."""
    return {
        f"{directory.name}_{split}": source
        for directory in sorted(root.glob("*/"))
        for split, source in find_directory_splits(directory).items()
    }


def describe_missing_dataset(name: str, root: Path) -> str:
    """Return an error message that says which files a dataset name requires.

    Args:
        name: a name of the form `<directory>_<split>` that was not found.
        root: the datasets root that was searched.
    """
    candidates = [path for path in root.glob("*/") if f"{name}_".startswith(f"{path.name}_")]
    if not candidates:
        return (
            "a dataset named <directory>_<split> requires <directory>/raw/ and "
            f"<directory>/<split>.json in {root} (set by DETECTRON2_DATASETS)"
        )
    directory = max(candidates)  # the longest, because all are prefixes of `name`
    if not os.path.lexists(directory / "raw"):
        return f"{directory} has no raw/; put the RAW files there, or make it a link to them"
    split = name[len(directory.name) + 1 :] or "<split>"
    available_names = [f"{directory.name}_{other}" for other in find_directory_splits(directory)]
    alternative = f", or use {' or '.join(available_names)}" if available_names else ""
    return f"{directory} has no {split}.json or {split}.txt; add one{alternative}"
