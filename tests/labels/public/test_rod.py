"""Reading ROD."""

import json
import shutil

import pytest

from rawdet import RawError, read_raw
from rawdet.labels.splits import find_evaluation_split, find_training_splits, select_daylight_frames
from tests.support.helpers import make_mosaic, make_red_patch_image
from tests.support.label_files import create_empty_files, read_valid_labels
from tests.support.public_datasets import assert_first_box_is_red_patch, get_box_classes
from tests.support.tool_exports import write_text_file

BOX = (2188, 848, 2488, 1070)


def write_download(root, raw_directory_name="raws"):
    shapes = [{"label": label, "points": [BOX[:2], BOX[2:]]} for label in ("Truck", "Tricycle")]
    for stem in ("day-02000", "night-02517"):
        write_text_file(root / f"anno/00Train/{stem}.json", json.dumps({"shapes": shapes}))
        create_empty_files(root, [f"{raw_directory_name}/00Train/{stem}.raw"])
    create_empty_files(root, [f"{raw_directory_name}/01Valid/day-00001.raw"])


def test_rod_decodes_24_bit_dump_under_its_boxes(tmp_path, caplog):
    write_download(tmp_path)
    counts = make_mosaic(make_red_patch_image(1856, 2880, BOX)).astype("<u4") * 5001
    dump = counts.view("u1").reshape(1856, 2880, 4)[..., :3]
    (tmp_path / "raws/00Train/day-02000.raw").write_bytes(dump.tobytes())
    labels = read_valid_labels(tmp_path)
    frame = assert_first_box_is_red_patch(labels.records[0])
    assert (frame.mosaic.max(), frame.white) == (3000 * 5001, 2**24 - 1)
    assert [record["tags"] for record in labels.records] == [["day"], ["night"]]
    assert get_box_classes(labels, labels.records[0]) == ["Truck"]
    assert "class 'Tricycle' is not one of" in caplog.text
    assert labels.category_ids[labels.class_names.index("Truck")] == 5


def test_rod_has_one_labeled_split_unless_lists_are_added(tmp_path):
    write_download(tmp_path, "00Train-raws")
    training, validation = find_training_splits(str(tmp_path))
    assert (training.label_path, validation) == (tmp_path / "anno/00Train", None)
    assert find_evaluation_split(str(training.label_path)) == training
    assert [path.name for path in select_daylight_frames([tmp_path])] == ["day-02000.raw"]
    (tmp_path / "train.txt").write_text("day-02000\n")
    (tmp_path / "val.txt").write_text("night-02517\n")
    assert [record["image_id"] for record in read_valid_labels(tmp_path).records] == ["night-02517"]


def test_rod_partial_download_names_missing_files(tmp_path):
    write_download(tmp_path)
    (tmp_path / "raws/00Train/day-02000.raw").write_bytes(bytes(40))
    with pytest.raises(RawError, match="16035800 bytes shorter than a ROD frame"):
        read_raw(tmp_path / "raws/00Train/day-02000.raw")
    shutil.rmtree(tmp_path / "anno")
    with pytest.raises(RawError, match=r"anno/00Train: not found; download the annotations of ROD"):
        read_valid_labels(tmp_path)


def test_rod_config_does_not_apply_to_other_dumps(tmp_path):
    (tmp_path / "day-00001.raw").write_bytes(bytes(64 * 48 * 3))
    with pytest.raises(RawError, match="requires a sensor config"):
        read_raw(tmp_path / "day-00001.raw")


def test_rod_reads_real_coco_split(tmp_path, ram_labels):
    write_download(tmp_path)
    shutil.copy(ram_labels / "day-val-anno.json", tmp_path)
    create_empty_files(tmp_path, ["raws/00Train/day-02008.raw"])
    labels = find_evaluation_split(str(tmp_path / "day-val-anno.json")).read()
    assert not labels.errors
    assert labels.records[0]["file_name"] == str(tmp_path / "raws/00Train/day-02008.raw")
    assert {tuple(record["tags"]) for record in labels.records} == {("day",)}
    assert sum(len(record["annotations"]) for record in labels.records) == 5203
    (message,) = labels.missing_file_errors
    assert "843 of the 844 images" in message
