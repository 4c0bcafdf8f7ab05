"""`RawMapper`: the geometry of its images and ground truth, and its augmentations."""

import json

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances

from rawdet.d2 import RawMapper, register_raw_dataset
from rawdet.d2.config import load_config
from rawdet.d2.data.catalog import register_discovered_datasets
from tests.support.helpers import (
    find_red_patch_box,
    make_coco_labels,
    make_mosaic,
    make_red_patch_image,
    write_dng,
    write_toy_dataset,
)


def compute_round_trip_ap(dataset_name, cfg, frame_path=None):
    """Return the AP of the ground truth after the mapper and Detectron2's post-processing.

    If `frame_path` is given, it replaces the RAW file of every record.
    """
    mapper = RawMapper(cfg, True)
    evaluator = COCOEvaluator(dataset_name)
    evaluator.reset()
    for record in DatasetCatalog.get(dataset_name):
        sample = mapper({**record, "file_name": frame_path or record["file_name"]})
        gt_instances = sample["instances"]
        predictions = Instances(
            gt_instances.image_size,
            pred_boxes=gt_instances.gt_boxes,
            pred_classes=gt_instances.gt_classes,
            scores=torch.ones(len(gt_instances)),
        )
        predictions = detector_postprocess(predictions, sample["height"], sample["width"])
        evaluator.process([sample], [{"instances": predictions}])
    return evaluator.evaluate()["bbox"]["AP"]


def test_pascalraw_labels_round_trip(pascalraw_labels, tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(pascalraw_labels))
    # The round trip maps every record, so it uses a frame of a tenth of the real width and height.
    small_path = write_dng(tmp_path / "small.dng", np.ones((402, 604), np.uint16))
    cfg = load_config("raw_yj")
    assert compute_round_trip_ap("pascalraw_val", cfg, small_path) == pytest.approx(100)
    full_size_path = write_dng(tmp_path / "full.dng", np.ones((4012, 6034), np.uint16))
    record = {**DatasetCatalog.get("pascalraw_val")[0], "file_name": full_size_path}
    assert RawMapper(cfg, False)(record)["image"].shape == (1, 802, 1206)


@pytest.mark.parametrize(
    ("label_file", "frame_shape", "is_center_crop"),
    [
        ("nod/raw_new_Nikon750_test.json", (2640, 3968), True),
        ("nod/raw_new_Nikon750_val.json", (2640, 3968), True),
        ("nod/raw_new_Sony_RX100m7_val.json", (3672, 5496), True),
        ("nod/raw_str_labeled_new_Sony_RX100m7_test.json", (3672, 5496), True),
        ("pascalraw-ram-test.json", (4012, 6034), False),
    ],
)
def test_real_labels_round_trip_and_align_with_pixels(
    real_data, tmp_path, label_file, frame_shape, is_center_crop
):
    register_raw_dataset("real", real_data / label_file, tmp_path)
    records = DatasetCatalog.get("real")
    record = next(record for record in records if record["annotations"][0]["bbox"][0] > 50)
    box = np.array(record["annotations"][0]["bbox"])
    label_size = np.array([record["width"], record["height"]])
    sensor_size = np.array(frame_shape[::-1])
    if is_center_crop:
        sensor_box = box + np.tile((sensor_size - label_size) / 2, 2)
    else:
        sensor_box = box * np.tile(sensor_size / label_size, 2)
    mosaic = make_mosaic(make_red_patch_image(*frame_shape, sensor_box.round().astype(int)))
    frame_path = write_dng(tmp_path / "a.dng", mosaic)

    overrides = "INPUT.RANDOM_FLIP none INPUT.RAW.RELIGHT.PROBABILITY 0".split()
    cfg = load_config("finetune", overrides)
    assert compute_round_trip_ap("real", cfg, frame_path) == pytest.approx(100)
    sample = RawMapper(cfg, True)({**record, "file_name": frame_path})
    patch_box = find_red_patch_box(sample["image"][0].numpy())
    np.testing.assert_allclose(patch_box, sample["instances"].gt_boxes.tensor[0], atol=1.5)


def test_irregular_labels_round_trip_after_each_edit():
    label_path = write_toy_dataset() / "val.json"
    labels = json.loads(label_path.read_text())
    labels["categories"] = [{"id": number, "name": f"c{number}"} for number in (90, 0, 7, 3)]
    for annotation, category_id in zip(labels["annotations"], (0, 90, 7, 7), strict=True):
        annotation.update(category_id=category_id, image_id=f"im{min(annotation['image_id'], 2)}")
    for image in labels["images"]:
        image["id"] = f"im{image['id']}"
    labels["annotations"][1]["bbox"] = [-20, 30, 70, 90]
    labels["annotations"][2]["difficult"] = 1
    labels["annotations"][3]["iscrowd"] = 1
    cfg = load_config("coco", ["INPUT.RANDOM_FLIP", "none", "INPUT.MIN_SIZE_TRAIN", 50])
    register_discovered_datasets()
    for offset in (0, 30):
        labels["annotations"][0]["bbox"][0] += offset
        label_path.write_text(json.dumps(labels))
        assert compute_round_trip_ap("toy_val", cfg) == pytest.approx(100)
    assert MetadataCatalog.get("toy_val").thing_classes == ["c0", "c3", "c7", "c90"]


@pytest.mark.parametrize("frontend_name", ["yeo_johnson", ""])
@pytest.mark.parametrize(
    "overrides",
    [
        "INPUT.MIN_SIZE_TRAIN 0",
        "INPUT.MIN_SIZE_TRAIN (90,300) INPUT.MIN_SIZE_TRAIN_SAMPLING range "
        "INPUT.RANDOM_FLIP vertical",
        "INPUT.MIN_SIZE_TRAIN 100 INPUT.CROP.ENABLED True INPUT.CROP.SIZE [0.8,0.8]",
        "INPUT.MIN_SIZE_TRAIN 0 INPUT.CROP.ENABLED True INPUT.CROP.TYPE absolute "
        "INPUT.CROP.SIZE [201,281]",
        "INPUT.MIN_SIZE_TRAIN 0 INPUT.RAW.DOWNSAMPLE 2 INPUT.RAW.PATCH_SIZE 100",
    ],
    ids=["flip", "resize", "relative_crop", "absolute_crop", "patch"],
)
def test_augmented_boxes_and_masks_align_with_pixels(tmp_path, overrides, frontend_name):
    rgb_image = make_red_patch_image(256, 352, (126, 88, 206, 148))
    write_dng(tmp_path / "a.dng", make_mosaic(rgb_image, "GBRG"), "GBRG")
    # The labels refer to a JPEG that is 32×16 pixels smaller than the sensor.
    labels = make_coco_labels([("a.jpg", 320, 240)], [(0, 0, [110, 80, 80, 60])])
    (tmp_path / "a.json").write_text(json.dumps(labels))
    register_raw_dataset("patch", tmp_path / "a.json", tmp_path)
    (record,) = DatasetCatalog.get("patch")
    cfg = load_config(
        "coco", ["MODEL.MASK_ON", True, "MODEL.FRONTEND.NAME", frontend_name, *overrides.split()]
    )
    mapper = RawMapper(cfg, True)
    np.random.seed(0)
    for _ in range(8):
        sample = mapper(record)
        image = sample["image"].numpy()
        instances = sample["instances"]
        assert instances.image_size == image.shape[1:]
        assert (sample["width"], sample["height"]) == (320, 240)
        mosaic = image[0] if frontend_name else make_mosaic(image[::-1].transpose(1, 2, 0))
        boxes = instances.gt_boxes.tensor
        np.testing.assert_allclose(find_red_patch_box(mosaic), boxes[0], atol=2.01)
        np.testing.assert_allclose(instances.gt_masks.get_bounding_boxes().tensor, boxes, atol=1e-3)


@pytest.mark.parametrize(
    ("min_size", "max_size", "expected_shape"), [(32, 999, (32, 48)), (200, 150, (100, 150))]
)
def test_mapper_applies_detectron2_size_keys(min_size, max_size, expected_shape):
    record = {"file_name": write_toy_dataset() / "raw/0.dng"}
    cfg = load_config("coco", ["INPUT.MIN_SIZE_TEST", min_size, "INPUT.MAX_SIZE_TEST", max_size])
    assert RawMapper(cfg, False)(record)["image"].shape[1:] == expected_shape


@pytest.mark.parametrize("uneven_fraction", [0, 1])
def test_relight_applies_uneven_illumination(tmp_path, uneven_fraction):
    record = {"file_name": write_dng(tmp_path / "a.dng", np.full((200, 300), 2000))}
    relight = {"PROBABILITY": 1, "UNEVEN": uneven_fraction, "DEFECTS": True, "COLOR_EV": 0}
    overrides = []
    for key, value in relight.items():
        overrides += [f"INPUT.RAW.RELIGHT.{key}", value]
    np.random.seed(0)
    image = RawMapper(load_config("finetune", overrides), True)(record)["image"]
    if uneven_fraction:
        assert image.max() > 16 * image.min()
    else:
        assert image.max() < 1.1 * image.min()
