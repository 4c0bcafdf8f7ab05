"""Registering datasets in Detectron2's catalogs."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from rawdet import RawError
from rawdet.d2 import RawMapper, register_raw_dataset
from rawdet.d2.config import load_config
from rawdet.d2.data.catalog import (
    read_dataset_labels,
    register_training_splits,
    validate_datasets,
)
from rawdet.d2.evaluation.predictions import get_prediction_file_names
from tests.support.helpers import (
    find_red_patch_box,
    make_coco_labels,
    make_mosaic,
    make_red_patch_image,
    make_voc_xml,
    run_cli_expecting_error,
    write_dng,
    write_toy_dataset,
)
from tests.support.label_files import create_empty_files, write_coco_image_list


@pytest.mark.parametrize(
    ("splits", "training", "validation"),
    [
        ("train val test", "train", "val"),
        ("train valid test", "train", "valid"),
        ("train test", "train", "test"),
        ("train trainval val", "train", "val"),
        ("trainval val test", "trainval", "test"),
        ("trainval val", "trainval", "val"),
        ("anything", "anything", ""),
    ],
)
def test_register_training_splits_selects_splits_by_name(splits, training, validation, caplog):
    directory = write_toy_dataset(1)
    label_text = (directory / "train.json").read_text()
    for path in directory.glob("*.json"):
        path.unlink()
    for split in splits.split():
        (directory / f"{split}.json").write_text(label_text)
    expected = tuple(
        [f"{directory}/{name}.json"] if name else [] for name in (training, validation)
    )
    assert register_training_splits(str(directory)) == register_training_splits("toy") == expected
    assert ("move it out of the dataset" in caplog.text) == (splits == "trainval val")


def test_register_training_splits_accepts_one_split_and_does_not_guess():
    directory = write_toy_dataset(1)
    for name in ("toy_val", str(directory / "val.json")):
        assert register_training_splits(name) == ([str(directory / "val.json")], [])
    (directory / "train.json").rename(directory / "day.json")
    with pytest.raises(RawError, match="has no train split"):
        register_training_splits("toy")


def test_split_names_resolve_without_registration_from_any_directory(tmp_path, monkeypatch):
    shutil.move(write_toy_dataset(2), tmp_path / "elsewhere")
    monkeypatch.chdir(tmp_path)
    training, validation = register_training_splits("elsewhere")
    monkeypatch.chdir(tmp_path / "datasets")
    for name in training + validation:
        DatasetCatalog.remove(name)
    assert validate_datasets(training + validation) == ["person", "bicycle", "car"]
    assert len(DatasetCatalog.get(training[0])) == 2

    cfg = load_config("quick", ["DATASETS.TEST", (*training, *validation)])
    first, second = (get_prediction_file_names(cfg, name)[0] for name in cfg.DATASETS.TEST)
    assert first != second and first.count("/") == second.count("/") == 2


def create_dataset_files(directory, names):
    create_empty_files(directory, ["raw/a.dng", *names.split()])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("result.json notes.txt todo.txt", "result.json"),
        ("classes.txt labels/a.txt README.txt", "labels"),
        ("Annotations/a.xml labelmap.txt", "Annotations"),
        ("data.yaml labels/train2024/a.txt labels/val2024/b.txt", "labels/train2024"),
    ],
)
def test_register_training_splits_finds_labels_in_each_layout(tmp_path, names, expected):
    create_dataset_files(tmp_path, names)
    assert register_training_splits(str(tmp_path))[0] == [str(tmp_path / expected)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.json train/_annotations.coco.json", "the same split"),
        ("val.json", "has no train split"),
    ],
)
def test_train_command_rejects_duplicate_or_missing_training_split(tmp_path, names, message):
    create_dataset_files(tmp_path, names)
    assert message in run_cli_expecting_error("train", tmp_path)


def test_validate_datasets_rejects_one_file_for_different_images(tmp_path):
    create_empty_files(tmp_path / "raw", ["0001.nef"])
    for name, directory in (("one", "train"), ("two", "val"), ("three", "C:/job/train")):
        labels = write_coco_image_list(tmp_path / f"{name}.json", [f"{directory}/0001.jpg"])
        register_raw_dataset(name, labels, tmp_path / "raw")
    assert validate_datasets(["one", "three"])
    with pytest.raises(RawError, match="'val/0001.jpg' and 'train/0001.jpg'.*both resolve to"):
        validate_datasets(["one", "two"])


@pytest.fixture
def voc_directory():
    directory = Path(os.environ["DETECTRON2_DATASETS"], "low_light")
    create_empty_files(directory, ["raw/day/1.CR2", "raw/day/2.CR2", "Annotations/1.xml"])
    for name in "12":
        (directory / f"Annotations/{name}.xml").write_text(make_voc_xml([("car", 1, 1, 9, 9, 0)]))
    return directory


def test_voc_dataset_without_split_lists_has_all_split(voc_directory):
    assert validate_datasets(["low_light_all"]) == ["car"]
    assert len(DatasetCatalog.get("low_light_all")) == 2
    with pytest.raises(RawError, match=r"no val\.json or val\.txt.*use low_light_all"):
        read_dataset_labels("low_light_val")


def test_voc_split_list_keeps_directories_of_ids(voc_directory):
    (voc_directory / "train.txt").write_text("day/1\nnight/2\n2 -1\n")
    labels = read_dataset_labels("low_light_train")
    assert [bool(record.get("unresolved")) for record in labels.records] == [False, True]
    assert "one id per line" in labels.errors[0]


def test_metadata_object_is_updated_when_labels_change(tmp_path):
    path = write_coco_image_list(tmp_path / "a.json", ["a.jpg"])
    register_raw_dataset("edited", path, tmp_path)
    metadata = MetadataCatalog.get("edited")
    path.write_text(path.read_text().replace("bicycle", "bus"))
    DatasetCatalog.get("edited")
    assert metadata.thing_classes == ["person", "bus", "car"]
    path.write_text(path.read_text().replace("bus", "tram"))
    register_raw_dataset("edited", path, tmp_path)
    assert metadata.thing_classes == ["person", "tram", "car"]


@pytest.mark.parametrize(
    ("file_value", "argument"), [("[40, 20, 240, 220]", None), ("whole", (40, 20, 240, 220))]
)
def test_label_frame_from_file_or_argument_reaches_mapper(tmp_path, file_value, argument):
    image = make_red_patch_image(240, 360, (100, 60, 180, 120))
    write_dng(tmp_path / "raw/a.dng", make_mosaic(image))
    labels = make_coco_labels([("a.jpg", 100, 100)], [(0, 0, [30, 20, 40, 30])])
    (tmp_path / "a.json").write_text(json.dumps(labels))
    (tmp_path / "label_settings.yaml").write_text(f"label_frame: {file_value}\n")
    register_raw_dataset("cropped", tmp_path / "a.json", tmp_path / "raw", label_frame=argument)
    sample = RawMapper(is_train=True)(DatasetCatalog.get("cropped")[0])
    box = sample["instances"].gt_boxes.tensor[0]
    np.testing.assert_allclose(box, (60, 40, 140, 100))
    np.testing.assert_allclose(find_red_patch_box(sample["image"][0].numpy()), box, atol=1)
