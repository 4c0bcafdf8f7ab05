"""The images and labels that `rawdet detect --format` writes for a labeling tool."""

import json
import shutil

import cv2
import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO

from rawdet import load_detector
from rawdet.commands.prelabel import prelabel_files
from rawdet.labels.splits import find_evaluation_split
from tests.support.helpers import (
    BAYER_LAYOUTS,
    run_cli,
    run_cli_expecting_error,
    write_dng,
)
from tests.support.prelabels import (
    FRAMES,
    PATCH_BOX,
    read_with_supervision,
    write_prelabel_workspace,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return write_prelabel_workspace(tmp_path_factory.mktemp("prelabel"))


@pytest.fixture(scope="module")
def detector(workspace):
    return load_detector(workspace / "model")


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_prelabels_read_by_supervision_equal_detections(workspace, detector, label_format):
    _, images = read_with_supervision(workspace, label_format)
    assert len(images) == len(FRAMES)
    for path, (name, _, _, size) in FRAMES.items():
        detections = detector(workspace / "raw" / path)
        width, height, boxes = images[name]
        assert (width, height) == size and len(detections)
        assert [box[0] for box in boxes] == detections.names
        assert np.abs(np.array([box[1:] for box in boxes]) - detections.boxes).max() < 0.6


@pytest.mark.parametrize("frontend", ["rgb", "adaptive"])
def test_prelabel_images_are_unannotated_and_aligned_with_sensor(detector, tmp_path, frontend):
    """The patch is gray, because demosaicing blurs a color edge."""
    counts = np.full((161, 241), 600)
    counts[PATCH_BOX[1] : PATCH_BOX[3], PATCH_BOX[0] : PATCH_BOX[2]] = 1200
    paths = [write_dng(tmp_path / f"{layout}.dng", counts, layout) for layout in BAYER_LAYOUTS]
    prelabel_files(detector.with_frontend(frontend), paths, tmp_path / "out", "coco", min_score=0)
    content = COCO(tmp_path / "out/prelabels.json")
    assert len(content.imgs) == len(paths) and content.anns
    for image in content.imgs.values():
        gray = cv2.imread(str(tmp_path / "out/images" / image["file_name"]), cv2.IMREAD_GRAYSCALE)
        is_patch = gray > (int(gray[60, 70]) + int(gray[-10, -10])) / 2
        columns = np.flatnonzero(is_patch[60])
        rows = np.flatnonzero(is_patch[:, 70])
        assert (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) == PATCH_BOX
        assert gray.shape == counts.shape
        assert np.ptp(gray[110:-4, 4:-4]) < 20  # no box is drawn


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_prelabel_output_is_valid_dataset(workspace, tmp_path, label_format):
    shutil.copytree(workspace / label_format, tmp_path / "dataset")
    (tmp_path / "dataset/raw").symlink_to(workspace / "raw")
    labels = find_evaluation_split(str(tmp_path / "dataset")).read()
    assert len(labels.records) == len(FRAMES) and not labels.errors + labels.missing_file_errors


def test_prelabel_filters_by_score_and_class(workspace, detector, tmp_path):
    path = workspace / "raw/v1.2.dng"
    detections = detector(path)

    def get_labeled_names(**options):
        prelabel_files(detector, [path], tmp_path, "coco", **options)
        content = json.loads((tmp_path / "prelabels.json").read_text())
        name_by_id = {category["id"]: category["name"] for category in content["categories"]}
        return [name_by_id[label["category_id"]] for label in content["annotations"]]

    assert get_labeled_names() == detections[detections.scores >= 0.5].names
    assert get_labeled_names(min_score=float(detections.scores[2])) == detections.names[:3]
    for name in ("person", "car", "motorcycle"):
        expected = [other for other in detections.names if other == name]
        assert get_labeled_names(min_score=0, class_names=[name.upper()]) == expected
    options = ("--model", workspace / "model", "--output", tmp_path / "plain")
    assert "no class 'cra'" in run_cli_expecting_error("detect", path, *options, "--classes", "cra")
    run_cli("detect", path, *options, "--classes", detections.names[0])
    (entry,) = json.loads((tmp_path / "plain/detections.json").read_text())
    assert len(entry["detections"]) == detections.names.count(detections.names[0])


@pytest.mark.parametrize(
    ("label_format", "edited_name"),
    [("coco", "prelabels.json"), ("yolo", "labels/v1.2.txt"), ("yolo", "classes.txt")],
)
def test_prelabel_does_not_overwrite_edited_labels(workspace, tmp_path, label_format, edited_name):
    output_directory = shutil.copytree(workspace / label_format, tmp_path / "out")
    options = (
        "--model",
        workspace / "model",
        "--output",
        output_directory,
        "--format",
        label_format,
    )
    run_cli("detect", workspace / "raw", *options)
    assert "part of these pre-labels" in run_cli_expecting_error(
        "detect", workspace / "raw/v1.2.dng", *options
    )
    (output_directory / edited_name).write_text("edited")
    assert "has changed since" in run_cli_expecting_error("detect", workspace / "raw", *options)
    assert (output_directory / edited_name).read_text() == "edited"


def test_prelabel_removes_earlier_output_of_unreadable_file(workspace, detector, tmp_path):
    paths = [
        shutil.copy(workspace / "raw/v1.2.dng", tmp_path / name) for name in ("a.dng", "b.dng")
    ]
    assert not prelabel_files(detector, paths, tmp_path / "out", "yolo")
    paths[1].write_bytes(b"corrupt")
    (message,) = prelabel_files(detector, paths, tmp_path / "out", "yolo")
    assert "b.dng" in message
    assert sorted(path.name for path in tmp_path.glob("out/*/*.*")) == ["a.jpg", "a.txt"]


def test_prelabels_of_subdirectory_match_files_with_duplicate_stems(workspace, tmp_path):
    options = ("--model", workspace / "model", "--format", "coco", "--output", tmp_path)
    run_cli("detect", workspace / "raw/b", *options)
    for link_target in ("raw", "raw/b/cam"):
        (tmp_path / "raw").symlink_to(workspace / link_target)
        (record,) = find_evaluation_split(str(tmp_path)).read().records
        assert (workspace / "raw/b/cam/0.dng").samefile(record["file_name"])
        (tmp_path / "raw").unlink()


def test_yolo_config_refers_to_the_images_through_a_subset_directory(workspace):
    """CVAT requires three path components, and Label Studio a flat `images/`."""
    directory = workspace / "yolo"
    config = yaml.safe_load((directory / "data.yaml").read_text())
    assert config["train"] == config["val"] == "all-frames/images"
    for name in ("images", "labels"):
        assert (directory / "all-frames" / name).samefile(directory / name)
