"""Reading LOD."""

import shutil

import pytest

from rawdet import RawError
from rawdet.labels.class_names import map_class_indices
from rawdet.labels.splits import find_evaluation_split, find_training_splits, select_daylight_frames
from tests.support.helpers import make_mosaic, make_red_patch_image, make_voc_xml, write_dng
from tests.support.label_files import read_valid_labels
from tests.support.public_datasets import assert_first_box_is_red_patch
from tests.support.tool_exports import write_text_file


def write_download(root, class_name="tvmonitor"):
    mosaic = make_mosaic(make_red_patch_image(80, 120, (20, 12, 60, 40)))
    for image_id in range(1, 5):
        exposure = "normal" if image_id % 2 else "dark"
        xml = make_voc_xml([(class_name, 11, 7, 30, 20, 0)], 60, 40)
        write_text_file(root / f"RAW-{exposure}-Annotations/{image_id}.xml", xml)
        write_dng(root / f"all_raw/{image_id}.CR2", mosaic, orientation=8)


def list_ids_and_tags(labels):
    return [(record["image_id"], *record["tags"]) for record in labels.records]


def test_lod_reads_short_exposures_in_stored_orientation(tmp_path):
    write_download(tmp_path)
    labels = read_valid_labels(tmp_path)
    assert list_ids_and_tags(labels) == [("2", "short_exposure"), ("4", "short_exposure")]
    assert_first_box_is_red_patch(labels.records[0])
    coco_names = ["bicycle", "car", "motorcycle", "bus", "bottle", "chair", "dining table", "tv"]
    assert sorted(map_class_indices(labels.class_names, coco_names)) == list(range(8))
    long_labels = read_valid_labels(tmp_path / "RAW-normal-Annotations")
    assert list_ids_and_tags(long_labels) == [("1", "long_exposure"), ("3", "long_exposure")]


def test_lod_uses_added_split_lists(tmp_path):
    write_download(tmp_path)
    write_text_file(tmp_path / "trainval/train.txt", "4\n")
    write_text_file(tmp_path / "trainval/val.txt", "1\n")
    training, validation = find_training_splits(str(tmp_path))
    assert list_ids_and_tags(training.read()) == [("4", "short_exposure")]
    assert list_ids_and_tags(validation.read()) == [("1", "long_exposure")]
    assert select_daylight_frames([tmp_path]) == [tmp_path / "all_raw/3.CR2"]


def test_lod_rejects_rendered_images(tmp_path):
    write_download(tmp_path)
    shutil.rmtree(tmp_path / "all_raw")
    write_text_file(tmp_path / "RAW-dark-images/2.png", "")
    with pytest.raises(RawError, match=r"all_raw: has none of the CR2 files .* undocumented"):
        read_valid_labels(tmp_path)


def test_lod_is_not_recognized_by_directory_names_alone(tmp_path):
    write_download(tmp_path, "owl")
    with pytest.raises(RawError, match="a dataset is a directory with raw/"):
        read_valid_labels(tmp_path)


@pytest.mark.slow
def test_lod_reads_real_coco_splits(tmp_path, ram_labels):
    write_download(tmp_path)
    for split in ("train", "val"):
        shutil.copy(ram_labels / f"all_dark-{split}.json", tmp_path)
    training, validation = find_training_splits(str(tmp_path / "all_dark-train.json"))
    assert validation == find_evaluation_split(str(tmp_path / "all_dark-val.json"))
    labels = training.read()
    assert (len(labels.records), labels.errors) == (1784, [])
    assert {tuple(record["tags"]) for record in labels.records} == {("short_exposure",)}
