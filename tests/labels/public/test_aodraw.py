"""Reading AODRaw."""

import shutil

import numpy as np
import pytest

from rawdet import RawError, read_raw
from rawdet.labels.class_names import map_class_indices
from rawdet.labels.formats.coco import to_coco
from rawdet.labels.splits import (
    find_evaluation_split,
    find_training_splits,
    select_daylight_frames,
)
from tests.support.helpers import (
    make_mosaic,
    make_red_patch_image,
    run_cli,
    run_cli_expecting_error,
    write_dng,
)
from tests.support.label_files import read_valid_labels
from tests.support.public_datasets import (
    assert_first_box_is_red_patch,
    get_box_classes,
    write_coco_file,
)
from tests.support.tool_exports import write_text_file

CATEGORIES = {
    0: "person",
    2: "surveillance_camera",
    3: "bicyle",
    9: "handbag/satchel",
    12: "bus_stop_sign",
    53: "computer_box",
    62: "ignore",
}
BORDER = 4
STORED_MOSAIC = make_mosaic(make_red_patch_image(68, 104, (22, 16, 46, 34)) + 512)
LANDSCAPE_BOX = (18, 12, 42, 30)  # in the 96×60 JPEG
PORTRAIT_BOX = (12, 54, 30, 78)  # in the same JPEG, rotated counterclockwise
DOWNSAMPLED_NAME = "test_annotations_downsample_scale3_bbox_min_size32.json"


@pytest.fixture
def root(tmp_path):
    """A download in which each split has a landscape and a portrait, whose file has no rotation."""
    for split, first_id in (("train", 0), ("test", 2)):
        names = [f"{first_id + index:08}.ARW" for index in range(2)]
        write_coco_file(
            tmp_path / f"annotations/{split}_annotations.json",
            [(names[0], 96, 60, ["low_light", "rain"]), (names[1], 60, 96, ["normal_light"])],
            [(0, 3, LANDSCAPE_BOX), (1, 0, PORTRAIT_BOX), (1, 0, (70, 0, 80, 9))],
            CATEGORIES,
        )
        for name in names:
            write_dng(tmp_path / "images" / name, STORED_MOSAIC, black=512, white=16383)
            (tmp_path / "images" / name).with_suffix(".JPG").touch()
    return tmp_path


def test_aodraw_maps_boxes_from_rotated_and_cropped_jpeg(root):
    labels = read_valid_labels(root)
    for record in labels.records:
        assert_first_box_is_red_patch(record)
    assert [record["tags"] for record in labels.records] == [
        ["low_light", "rain", "low_light_rain"],
        ["normal_light"],
    ]
    assert labels.category_ids == [0, 2, 3, 9, 12, 53]
    coco_names = ["handbag", "bicycle", "person"]
    assert map_class_indices(labels.class_names, coco_names) == [2, -1, 1, 0, -1, -1]
    assert len(labels.warnings) == 1 and "outside" in labels.warnings[0]


def test_aodraw_pairs_official_splits_by_directory_and_by_label_path(root):
    training, validation = find_training_splits(str(root))
    assert training.label_path.name == "train_annotations.json"
    assert validation == find_evaluation_split(str(root / "annotations/test_annotations.json"))
    assert find_training_splits(str(training.label_path)) == (training, validation)
    assert select_daylight_frames([root]) == [root / "images/00000001.ARW"]


def test_aodraw_ignore_region_suppresses_false_positives_of_every_class(root):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    boxes = [(0, 0, (1, 1, 9, 9)), (0, 3, (1, 1, 9, 9)), (0, 62, (50, 10, 90, 50))]
    path = root / "annotations/test_annotations.json"
    write_coco_file(path, [("00000002.ARW", 96, 60, [])], boxes, CATEGORIES)
    ground_truth = COCO()
    ground_truth.dataset = to_coco(read_valid_labels(root))
    ground_truth.createIndex()
    detections = [
        {"image_id": 0, "category_id": category_id, "bbox": box, "score": score}
        for category_id in (0, 3)
        for box, score in (([60, 20, 9, 9], 0.9), ([1, 1, 8, 8], 0.5))
    ]
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


@pytest.mark.parametrize("directory_name", ["images_downsampled_raw", "images_downsample_raw/test"])
def test_aodraw_reads_downsampled_arrays_without_original_files(root, directory_name):
    shutil.rmtree(root / "images")
    counts = make_red_patch_image(20, 32, (6, 4, 14, 10)).transpose(2, 0, 1) + 512
    (root / directory_name).mkdir(parents=True)
    np.save(root / directory_name / "00000002.npy", (counts * (255 / 16383)).astype(np.float32))
    images = [("00000002.JPG", 32, 20, ["fog"])]
    write_coco_file(
        root / "annotations" / DOWNSAMPLED_NAME, images, [(0, 3, (6, 4, 14, 10))], CATEGORIES
    )
    labels = read_valid_labels(root)
    frame = assert_first_box_is_red_patch(labels.records[0])
    assert frame.linear().max() == pytest.approx(3000 / (16383 - 512), rel=1e-4)
    assert get_box_classes(labels, labels.records[0]) == ["bicycle"]


def test_aodraw_reads_slices_in_color_order_of_their_full_image(root):
    (root / "images_slice_raw").mkdir()
    names = ["00000002__60__0___0.npy", "00000003__60__0___36.npy"]
    for name, mosaic, top in zip(
        names, (STORED_MOSAIC, np.rot90(STORED_MOSAIC)), (0, 36), strict=True
    ):
        window = mosaic[BORDER + top :, BORDER:][:60, :60].astype(np.float32)
        planes = [window[row::2, column::2] for row, column in ((0, 0), (0, 1), (1, 1), (1, 0))]
        np.save(root / "images_slice_raw" / name, np.stack(planes))
    path = write_coco_file(
        root / "annotations/test_annotations_slice_1280_300.json",
        [(name, 60, 60, []) for name in names],
        [(0, 0, LANDSCAPE_BOX), (1, 0, (12, 18, 30, 42))],
        CATEGORIES,
    )
    for record in read_valid_labels(path).records:
        assert_first_box_is_red_patch(record)
    (root / "annotations/test_annotations.json").unlink()
    with pytest.raises(RawError, match=r"put train_annotations\.json and test_annotations\.json"):
        read_raw(root / "images_slice_raw" / names[1])


def test_aodraw_partial_download_names_missing_files(root):
    (root / "images/00000003.ARW").unlink()
    with pytest.raises(RawError, match=r"images: lacks the \.arw files of 1 of the 2 .*00000003"):
        read_valid_labels(root)
    (root / "annotations/test_annotations.json").write_text('{"images": [')
    with pytest.raises(RawError, match=r"test_annotations\.json: malformed JSON"):
        read_valid_labels(root)
    (root / "annotations/test_annotations.json").unlink()  # training frames must not be scored
    for find_splits in (find_evaluation_split, find_training_splits):
        with pytest.raises(RawError, match=r"test_annotations\.json: not found; .* AODRaw"):
            find_splits(str(root))


def test_aodraw_is_not_recognized_by_file_names_alone(root):
    for split in ("train", "test"):
        path = root / f"annotations/{split}_annotations.json"
        write_coco_file(path, [("00000000.ARW", 96, 60, [])], [], {0: "person"})
    with pytest.raises(RawError, match="a dataset is a directory with raw/"):
        find_evaluation_split(str(root))
    assert select_daylight_frames([root]) == [root]
    (root / "images_downsampled_raw").mkdir()
    np.save(root / "images_downsampled_raw/00000000.npy", np.ones((3, 20, 32), np.float32))
    with pytest.raises(RawError, match="requires a sensor config"):
        read_raw(root / "images_downsampled_raw/00000000.npy")


def test_own_yolo_labels_with_numbered_frames_are_not_aodraw(root):
    shutil.rmtree(root / "annotations")
    with pytest.raises(RawError, match="download the annotations of AODRaw"):
        find_evaluation_split(str(root))
    write_text_file(root / "labels/00000000.txt", "0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(RawError, match="a dataset is a directory with raw/"):
        find_evaluation_split(str(root))


def test_inspect_describes_splits_and_first_frame(root, capsys):
    run_cli("inspect", root)
    output = capsys.readouterr().out
    assert output.startswith(f"{root}: AODRaw\ntrain\n")
    assert "boxes    bicycle 1, person 1" in output and "low_light_rain 1" in output
    assert "104×68" in output
    assert "give one of its files" in run_cli_expecting_error("inspect", root / "images")
