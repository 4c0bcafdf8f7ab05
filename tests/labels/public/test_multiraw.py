"""Reading MultiRAW."""

import json
import shutil

import pytest
import tifffile

from rawdet import RawError, read_raw
from rawdet.labels.splits import find_evaluation_split, find_training_splits
from tests.support.helpers import make_mosaic, make_red_patch_image, make_voc_xml, write_dng
from tests.support.label_files import read_valid_labels
from tests.support.public_datasets import (
    assert_first_box_is_red_patch,
    get_box_classes,
    write_coco_file,
)
from tests.support.tool_exports import write_text_file

CAMERAS = ["asi_294mcpro", "huawei_p30pro", "iphone_xsmax", "oneplus_5t"]
METADATA = {
    "bayer_pattern": "rggb",
    "black_level": 8,
    "white_level": 16000,
    "white_balance": [4, 2, 3, 2],
    "color_matrix": [[1.5, -0.5, 0], [0, 1, 0], [0, -0.25, 1.25]],
}
RYB_PLANE_COLORS = (50710, "B", 3, (0, 5, 2))  # CFAPlaneColor


@pytest.fixture
def root(tmp_path):
    """A download in which all cameras use the same image ids."""
    image = make_red_patch_image(40, 60, (10, 6, 30, 20))
    xml = make_voc_xml([("traffic sign", 11, 7, 30, 20, 0), ("rider", 1, 1, 9, 9, 0)], 60, 40)
    for split in ("train", "test"):
        for camera in CAMERAS:
            write_text_file(tmp_path / camera / f"{split}.txt", f"{split}_1\n")
            write_text_file(tmp_path / camera / f"labels/detection/{split}_1.xml", xml)
        write_text_file(tmp_path / f"asi_294mcpro/metainfo/{split}_1.json", json.dumps(METADATA))
        (tmp_path / "asi_294mcpro/raw").mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / f"asi_294mcpro/raw/{split}_1.raw.TIF", make_mosaic(image))
        write_dng(tmp_path / f"huawei_p30pro/raw/{split}_1.dng", make_mosaic(image, "BGGR"), "BGGR")
        write_dng(tmp_path / f"iphone_xsmax/raw/{split}_1.DNG", make_mosaic(image), orientation=3)
        write_dng(tmp_path / f"oneplus_5t/raw/{split}_1.dng", make_mosaic(image))
    return tmp_path


def test_multiraw_combines_cameras_in_stored_orientation(root):
    labels = read_valid_labels(root)
    assert [record["tags"] for record in labels.records] == [[camera] for camera in CAMERAS]
    assert [record["image_id"] for record in labels.records] == [
        f"{camera}/test_1" for camera in CAMERAS
    ]
    for record in labels.records:
        assert_first_box_is_red_patch(record)
        assert get_box_classes(labels, record) == ["traffic sign"]


@pytest.mark.parametrize("name", ["", "oneplus_5t"])
def test_multiraw_label_paths_resolve_to_their_splits(root, name):
    training, validation = find_training_splits(str(root / name))
    assert find_evaluation_split(str(training.label_path)) == training
    assert find_evaluation_split(str(validation.label_path)) == validation
    records = training.read().records
    assert [record["image_id"][-7:] for record in records] == ["train_1"] * (1 if name else 4)


def test_multiraw_tiff_uses_its_metadata_file(root):
    path = root / "asi_294mcpro/raw/test_1.raw.TIF"
    frame = read_raw(path)
    assert (frame.black[0], frame.white, frame.white_balance) == (8, 16000, (2, 1, 1.5))
    assert frame.color_matrix[:3] == (1.5, -0.5, 0)
    (root / "asi_294mcpro/metainfo/test_1.json").write_text("{}")
    with pytest.raises(RawError, match=r"test_1\.json: expected MultiRAW's `bayer_pattern`"):
        read_raw(path)
    shutil.rmtree(root / "asi_294mcpro/metainfo")
    assert (read_raw(path).black[0], read_raw(path).white) == (0, 16383)


def test_multiraw_reads_dng_that_declares_yellow_filters(root):
    path = root / "huawei_p30pro/raw/test_1.dng"
    mosaic = make_mosaic(make_red_patch_image(40, 60, (10, 6, 30, 20)), "BGGR")
    write_dng(path, mosaic, "BGGR", tags=[RYB_PLANE_COLORS])
    path.write_bytes(path.read_bytes().replace(bytes([2, 1, 1, 0]), bytes([2, 5, 5, 0]), 1))
    with tifffile.TiffFile(path) as tiff:
        assert tuple(tiff.pages[0].tags["CFAPattern"].value) == (2, 5, 5, 0)
    assert_first_box_is_red_patch(read_valid_labels(root / "huawei_p30pro").records[0])


def test_multiraw_partial_download_names_missing_files(root, caplog):
    shutil.rmtree(root / "huawei_p30pro")
    assert len(read_valid_labels(root).records) == 3
    assert "lacks MultiRAW's huawei_p30pro" in caplog.text
    shutil.rmtree(root / "iphone_xsmax/labels")
    with pytest.raises(RawError, match="iphone_xsmax/labels/detection: not found"):
        read_valid_labels(root)


def test_multiraw_camera_has_the_splits_of_any_dataset(root):
    camera = root / "iphone_xsmax"
    (camera / "test.txt").rename(camera / "val.txt")
    assert find_training_splits(str(camera))[1].label_path == camera / "val.txt"
    records = read_valid_labels(camera / "labels").records
    assert [record["image_id"] for record in records] == ["test_1", "train_1"]
    assert_first_box_is_red_patch(records[0])


def test_multiraw_orientation_yields_to_sensor_config(root):
    config_text = "override_camera: true\ncamera_orientation: 3\n"
    write_text_file(root / "iphone_xsmax/raw/sensor.yaml", config_text)
    assert read_valid_labels(root / "iphone_xsmax").records[0]["sensor"].camera_orientation == 3


def test_own_voc_labels_in_a_camera_directory_keep_their_classes(root):
    camera = root / "iphone_xsmax"
    write_text_file(camera / "classes.txt", "rider\ntraffic sign\n")
    assert read_valid_labels(camera).class_names == ["rider", "traffic sign"]
    (camera / "classes.txt").unlink()
    xml = make_voc_xml([(name, 11, 7, 30, 20, 0) for name in ("owl", "fox", "person")], 60, 40)
    for path in camera.glob("labels/detection/*.xml"):
        path.write_text(xml)
    assert read_valid_labels(camera).class_names == ["fox", "owl", "person"]


@pytest.mark.parametrize("name", ["val.json", "mine/val.json"])
def test_own_coco_file_in_a_camera_directory_is_read(root, name):
    path = root / "oneplus_5t" / name
    write_coco_file(path, [("test_1.dng", 60, 40, [])], [(0, 1, (10, 6, 30, 20))], {1: "owl"})
    assert read_valid_labels(path).class_names == ["owl"]
    assert len(read_valid_labels(root).records) == len(CAMERAS)
