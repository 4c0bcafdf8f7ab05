"""Reading LIS."""

import shutil

import pytest
from PIL import Image

from rawdet import RawError, read_raw
from rawdet.commands.input_files import find_files
from rawdet.labels.splits import find_training_splits, select_daylight_frames
from tests.support.helpers import make_red_patch_image
from tests.support.label_files import read_valid_labels
from tests.support.public_datasets import (
    assert_first_box_is_red_patch,
    get_box_classes,
    write_coco_file,
)

BOX = (10, 6, 30, 20)
WRONG_NAMES = "bicycle chair diningtable bottle motorbike car tvmonitor bus".split()


def write_download(root, directory_names=("RAW_Normal", "RAW_Dark"), first_category_id=0):
    image = Image.fromarray((make_red_patch_image(40, 60, BOX) // 20).astype("uint8"))
    for image_id, split in enumerate(("train", "train+1", "test", "test+1"), 1):
        directory = root / directory_names["+1" in split] / "JPEGImages"
        directory.mkdir(parents=True, exist_ok=True)
        image.save(directory / f"{image_id}.png")
        write_coco_file(
            root / f"annotations/lis_coco_png_{split}.json",
            [(f"./JPEGImages/{image_id}.png", 60, 40, [])],
            [(0, 1, BOX), (0, 7, BOX)],
            dict(enumerate(WRONG_NAMES, first_category_id)),
        )


@pytest.mark.parametrize("names", [("RAW_Normal", "RAW_Dark"), ("RAW-normal", "RAW-dark")])
def test_lis_reads_short_exposures_with_documented_classes(tmp_path, names):
    write_download(tmp_path, names)
    shutil.copytree(tmp_path / names[1], tmp_path / "RGB_Dark")
    labels = read_valid_labels(tmp_path)
    (record,) = labels.records
    assert record["file_name"] == str(tmp_path / names[1] / "JPEGImages/4.png")
    assert record["tags"] == ["short_exposure"]
    assert get_box_classes(labels, record) == ["car", "tvmonitor"]
    assert assert_first_box_is_red_patch(record).linear().max() == pytest.approx(150 / 255)
    assert [path.stem for path in find_files([tmp_path])] in (list("2413"), list("1324"))
    assert select_daylight_frames([tmp_path]) == [tmp_path / names[0] / "JPEGImages/1.png"]


def test_lis_pairs_long_exposure_splits(tmp_path):
    write_download(tmp_path)
    splits = find_training_splits(str(tmp_path / "annotations/lis_coco_png_train.json"))
    records = [source.read().records[0] for source in splits]
    assert [record["file_name"][-5:] for record in records] == ["1.png", "3.png"]
    assert records[1]["tags"] == ["long_exposure"]


def test_lis_rejects_undocumented_label_files(tmp_path):
    write_download(tmp_path, first_category_id=1)
    with pytest.raises(RawError, match=r"has the category ids \[1, .* expected 0 to 7"):
        read_valid_labels(tmp_path)
    path = write_coco_file(tmp_path / "annotations/coco+1.json", [], [], {})
    with pytest.raises(RawError, match=r"coco\+1\.json: is not a label file of LIS"):
        read_valid_labels(path)


def test_lis_config_requires_its_label_files_and_yields_to_sensor_yaml(tmp_path):
    write_download(tmp_path)
    directory = tmp_path / "RAW_Dark/JPEGImages"
    (directory / "2.sensor.yaml").write_text("layout: RGB\nblack: 3\nwhite: 200\n")
    assert read_raw(directory / "2.png").white == 200
    shutil.rmtree(tmp_path / "annotations")
    with pytest.raises(RawError, match="requires a sensor config"):
        read_raw(directory / "4.png")
    with pytest.raises(RawError, match=r"lis_coco_png_test\+1\.json: not found"):
        read_valid_labels(tmp_path)
