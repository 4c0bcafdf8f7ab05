"""The round trip from pre-labels through a labeling tool's export to training."""

import shutil

import numpy as np
import pytest

from rawdet import load_detector
from rawdet.d2 import RawMapper
from rawdet.d2.config import load_config
from rawdet.d2.data.catalog import (
    clone_with_dataset_classes,
    read_dataset_labels,
    register_training_splits,
)
from rawdet.d2.data.loader import load_training_records
from rawdet.d2.train import train
from tests.support.helpers import (
    TINY_MODEL_OVERRIDES,
    find_red_patch_box,
    read_metrics_json,
    run_cli,
)
from tests.support.prelabels import (
    FRAMES,
    PATCH_BOX,
    read_with_supervision,
    write_prelabel_workspace,
)
from tests.support.tool_exports import EXPORT_WRITERS, write_roboflow_yolo


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return write_prelabel_workspace(tmp_path_factory.mktemp("prelabel"))


@pytest.fixture(scope="module")
def detections_by_file(workspace):
    detector = load_detector(workspace / "model")
    return {name: detector(workspace / "raw" / name) for name in FRAMES}


@pytest.mark.parametrize("write_export", EXPORT_WRITERS)
def test_exported_boxes_reach_training_unchanged(
    workspace, detections_by_file, tmp_path, write_export
):
    export_name = write_export.__name__
    label_format = "yolo" if export_name.endswith("yolo") else "coco"
    classes, images = read_with_supervision(workspace, label_format)
    classes = [*classes, "crate"]
    # Simulate corrections: add a box on each red patch, and delete all boxes of one image.
    for _, _, boxes in images.values():
        boxes.append(("crate", *PATCH_BOX))
    images["v1.2.jpg"][2].clear()
    validation_images = {"a_cam_0_dng.jpg": images.pop("a_cam_0_dng.jpg")}
    directory = tmp_path / "dataset"
    write_export(directory, classes, {"train": images, "valid": validation_images})
    (directory / "raw").symlink_to(workspace / "raw")
    shutil.copytree(workspace / "yolo", directory / "to_label")  # must not be read as a split
    if export_name.startswith("write_roboflow"):
        (directory / "label_settings.yaml").write_text("stretched: true\n")

    training, validation = register_training_splits(str(directory))
    assert len(validation) == (0 if export_name.startswith("write_label_studio") else 1)
    overrides = [*TINY_MODEL_OVERRIDES, "SOLVER.MAX_ITER", 1, "OUTPUT_DIR", tmp_path / "run"]
    overrides += ["DATASETS.TRAIN", (*training, *validation), "DATASETS.TEST", tuple(validation)]
    overrides += ["INPUT.MIN_SIZE_TRAIN", 0, "INPUT.RAW.DOWNSAMPLE", 1, "INPUT.RAW.PATCH_SIZE", 0]
    overrides += ["INPUT.RAW.RELIGHT.PROBABILITY", 0, "DATALOADER.FILTER_EMPTY_ANNOTATIONS", False]
    cfg = clone_with_dataset_classes(load_config("quick", overrides))
    assert classes == cfg.MODEL.CLASS_NAMES
    records = {
        record["file_name"].partition("/dataset/raw/")[2]: record
        for record in load_training_records(cfg)
    }
    assert records.keys() == FRAMES.keys()
    assert not records.pop("v1.2.dng")["annotations"]
    for file_name, record in records.items():
        detections = detections_by_file[file_name]
        names = [classes[label["category_id"]] for label in record["annotations"]]
        scale = np.divide(FRAMES[file_name][3], (record["width"], record["height"]))
        boxes = np.array([label["bbox"] for label in record["annotations"]]) * np.tile(scale, 2)
        assert names == [*detections.names, "crate"]
        assert np.abs(boxes - [*detections.boxes, PATCH_BOX]).max() < 1
        sample = RawMapper(cfg, True)(record)
        mapped_box = sample["instances"].gt_boxes.tensor[-1].numpy()
        assert np.abs(mapped_box - find_red_patch_box(sample["image"][0].numpy())).max() <= 1
    results = train(cfg)
    assert read_metrics_json(tmp_path / "run")[0]["total_loss"] > 0
    assert not validation or "AP-crate" in results["bbox"]


def test_prepare_accepts_export_directory_and_suggests_stretched_setting(
    workspace, tmp_path, capsys
):
    classes, images = read_with_supervision(workspace, "coco")
    write_roboflow_yolo(tmp_path / "dataset", classes, {"train": images})
    (tmp_path / "dataset/raw").symlink_to(workspace / "raw")
    arguments = ("prepare", tmp_path / "dataset", "--output", tmp_path / "out")
    with pytest.raises(SystemExit) as raised:
        run_cli(*arguments)
    assert raised.value.code == 1
    assert capsys.readouterr().err.count("`stretched: true`") == len(FRAMES)
    (tmp_path / "dataset/label_settings.yaml").write_text("stretched: yes\n")
    run_cli(*arguments)
    assert "4 images, 4 ready" in capsys.readouterr().out
    assert len(list(tmp_path.glob("out/prepare/*.jpg"))) == 1
    assert read_dataset_labels(str(tmp_path / "dataset/train/labels")).class_names == classes
