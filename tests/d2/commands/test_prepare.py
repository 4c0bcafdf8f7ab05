"""The counts and error messages of `rawdet prepare`."""

import json
import shutil

import numpy as np
import pytest
from detectron2.data import get_detection_dataset_dicts

from rawdet.commands.prepare import prepare_datasets
from rawdet.d2.config import load_config
from tests.support.helpers import (
    make_coco_labels,
    make_voc_xml,
    run_cli,
    write_toy_dataset,
)
from tests.support.tool_exports import write_text_file


def make_overrides(tmp_path, train_name="toy_train", test_name="()"):
    return [
        "DATASETS.TRAIN",
        train_name,
        "DATASETS.TEST",
        test_name,
        "OUTPUT_DIR",
        str(tmp_path / "out"),
    ]


def run_prepare_expecting_errors(capsys, overrides):
    """Run `rawdet prepare`, assert that it fails, and return its error messages."""
    with pytest.raises(SystemExit) as raised:
        run_cli("prepare", "--config-file", "demo", *overrides)
    assert raised.value.code == 1
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("rawdet:")]


@pytest.mark.parametrize(("filter_empty", "ready_count"), [(True, 3), (False, 5)])
def test_prepare_counts_match_training_loader(tmp_path, capsys, filter_empty, ready_count):
    path = write_toy_dataset(5) / "train.json"
    labels = json.loads(path.read_text())
    labels["annotations"][0]["image_id"] = 1
    labels["annotations"][1]["ignore"] = labels["annotations"][2]["iscrowd"] = 1
    path.write_text(json.dumps(labels))
    shutil.copy(path, path.with_name("val.json"))
    overrides = [
        *make_overrides(tmp_path, test_name="toy_val"),
        "DATALOADER.FILTER_EMPTY_ANNOTATIONS",
        filter_empty,
    ]
    run_cli("prepare", "--config-file", "demo", *overrides)
    stdout = capsys.readouterr().out
    assert (
        f"toy_train: 5 images, {ready_count} ready" in stdout
        and "toy_val: 5 images, 5 ready" in stdout
    )
    assert ("2 images with no object" in stdout) == filter_empty
    assert (
        "boxes: person 2, bicycle 1, car 0" in stdout and "nor scored: bicycle 1, car 1" in stdout
    )
    assert len(get_detection_dataset_dicts("toy_train", filter_empty)) == ready_count


def test_prepare_reports_missing_raw_directory_once(tmp_path, capsys):
    directory = tmp_path / "datasets/PASCALRAW"
    for split, image_ids in (("train", "ab"), ("val", "cd")):
        write_text_file(directory / f"trainval/{split}.txt", "\n".join(image_ids))
        for image_id in image_ids:
            xml = make_voc_xml([("car", 1, 1, 9, 9, 0)])
            write_text_file(directory / f"annotations/{image_id}.xml", xml)
    (message,) = run_prepare_expecting_errors(
        capsys, make_overrides(tmp_path, "pascalraw_train", "pascalraw_val")
    )
    assert "PASCALRAW/original/raw: no such directory" in message


def test_prepare_names_target_of_broken_symlink(tmp_path, capsys):
    raw_directory = write_toy_dataset() / "raw"
    shutil.rmtree(raw_directory)
    raw_directory.symlink_to(tmp_path / "unmounted")
    (message,) = run_prepare_expecting_errors(capsys, make_overrides(tmp_path, test_name="toy_val"))
    assert f"is a link to {tmp_path / 'unmounted'}, which does not exist" in message


def test_prepare_reports_missing_subdirectory_once(tmp_path, capsys):
    images = [("0.jpg", 96, 64), *((f"night/n{index}.jpg", 96, 64) for index in range(5))]
    (write_toy_dataset() / "train.json").write_text(json.dumps(make_coco_labels(images, [])))
    (message,) = run_prepare_expecting_errors(capsys, make_overrides(tmp_path))
    assert "'night/n0.jpg' or the other 4 of its directory" in message


def test_prepare_summarizes_repeated_errors_and_writes_details(tmp_path, capsys):
    directory = write_toy_dataset(1)
    names = [f"mosaic_{letter}.npy" for letter in "abcdefghijkl"]
    for name in names:
        np.save(directory / "raw" / name, np.ones((64, 96), np.uint16))
    images = [(name, 96, 64) for name in (*names, "missing.jpg")]
    (directory / "train.json").write_text(json.dumps(make_coco_labels(images, [])))
    missing_error, sensor_error = run_prepare_expecting_errors(capsys, make_overrides(tmp_path))
    assert (
        "'missing.jpg'" in missing_error and "sensor" in sensor_error and "11 more" in sensor_error
    )
    details_path = tmp_path / "out/prepare/toy_train.txt"
    assert all(name in details_path.read_text() for name in names)
    (directory / "sensor.yaml").write_text("layout: RGGB\nblack: 0\nwhite: 4095\n")
    assert (
        run_prepare_expecting_errors(capsys, make_overrides(tmp_path)) == [missing_error]
        and not details_path.exists()
    )


def test_prepare_reports_one_file_for_different_images(tmp_path):
    directory = write_toy_dataset(1)
    for split in ("train", "val"):
        labels = make_coco_labels([(f"{split}/0.jpg", 96, 64)], [])
        (directory / f"{split}.json").write_text(json.dumps(labels))
    train_report, val_report = prepare_datasets(
        load_config("demo", make_overrides(tmp_path, test_name="toy_val"))
    )
    assert not train_report.errors and "both resolve to" in val_report.errors[0]


def test_prepare_excludes_boxes_of_missing_and_unreadable_files(tmp_path):
    raw_directory = write_toy_dataset(4) / "raw"
    (raw_directory / "0.dng").unlink()
    (raw_directory / "1.dng").write_bytes(b"broken")
    (report,) = prepare_datasets(load_config("demo", make_overrides(tmp_path)))
    assert report.box_counts == {"person": 1, "bicycle": 0, "car": 1}
