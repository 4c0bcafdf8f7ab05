"""`rawdet simulate`: seeding, label matching and the mosaic camera presets."""

import json

import cv2
import numpy as np
import pytest

from rawdet import read_raw
from rawdet.simulation.mosaic_camera import MOSAIC_CAMERA_PRESETS
from tests.support.helpers import make_coco_labels, run_cli, run_cli_expecting_error

GRAY_PHOTO = np.full((41, 63, 3), 128, np.uint8)


def test_simulate_is_seeded_and_rejects_conflicts(tmp_path):
    cv2.imwrite(str(tmp_path / "a.jpg"), GRAY_PHOTO)
    labels = tmp_path / "val.json"
    labels.write_text(json.dumps(make_coco_labels([("a.jpg", 63, 41)], [(0, 0, [1, 2, 30, 20])])))
    arguments = ("simulate", labels, "--images", tmp_path, "--output")
    for name, seed in (("x", 0), ("y", 0), ("z", 1)):
        run_cli(*arguments, tmp_path / name, "--seed", seed)
    contents = {name: (tmp_path / name / "raw/a.dng").read_bytes() for name in "xyz"}
    assert contents["x"] == contents["y"] != contents["z"]
    assert read_raw(tmp_path / "x/raw/a.dng").sensor_size == (41, 63)
    (annotation,) = json.loads((tmp_path / "x/val.json").read_text())["annotations"]
    assert annotation["bbox"] == [1, 2, 30, 20]
    assert "other settings" in run_cli_expecting_error(*arguments, tmp_path / "x", "--ev", "-3")
    assert "val.json: would be overwritten" in run_cli_expecting_error(*arguments, tmp_path)


def test_simulate_matches_labels_to_photos(tmp_path):
    (tmp_path / "photos").mkdir()
    cv2.imwrite(str(tmp_path / "photos/a.jpg"), GRAY_PHOTO[:40, :60])
    train_path = tmp_path / "train.json"
    val_path = tmp_path / "val.json"
    train_path.write_text(json.dumps(make_coco_labels([("day/a.jpg", 60, 40)], [])))
    val_path.write_text(json.dumps(make_coco_labels([("night/a.jpg", 60, 40)], [])))
    directory_arguments = ("--images", tmp_path / "photos", "--output", tmp_path / "out")
    assert "both resolve to" in run_cli_expecting_error(
        "simulate", train_path, val_path, *directory_arguments
    )

    (tmp_path / "photos/100NIKON").mkdir()
    (tmp_path / "photos/a.jpg").rename(tmp_path / "photos/100NIKON/a.jpg")
    val_path.write_text(
        json.dumps(make_coco_labels([("night/a.jpg", 120, 80), ("b.jpg", 9, 9)], []))
    )
    message = run_cli_expecting_error("simulate", val_path, *directory_arguments)
    assert "match_folders: false" in message
    assert "1 more" in message
    assert "prepare" not in message

    (tmp_path / "label_settings.yaml").write_text("match_folders: false\n")
    val_path.write_text(json.dumps(make_coco_labels([("night/a.jpg", 120, 80)], [])))
    assert "an earlier split gives 60×40" in run_cli_expecting_error(
        "simulate", train_path, val_path, *directory_arguments
    )
    run_cli("simulate", train_path, *directory_arguments)
    (image,) = json.loads((tmp_path / "out/train.json").read_text())["images"]
    assert image["file_name"] == "100NIKON/a.dng"


@pytest.mark.parametrize("camera", MOSAIC_CAMERA_PRESETS)
def test_simulated_mosaic_file_decodes_with_its_sensor_config(tmp_path, camera):
    photo = np.full((48, 60, 3), (60, 60, 60), np.uint8)
    photo[12:36, 12:36] = 220, 40, 40
    cv2.imwrite(str(tmp_path / "a.png"), photo[..., ::-1])
    (tmp_path / "val.json").write_text(json.dumps(make_coco_labels([("a.png", 60, 48)], [])))
    arguments = (
        "simulate",
        tmp_path / "val.json",
        "--images",
        tmp_path,
        "--output",
        tmp_path / "x",
    )
    for _ in range(2):
        run_cli(*arguments, "--camera", camera)
    linear = read_raw(tmp_path / "x/raw/a.tif").linear()
    # The photo's red is 220 in the patch and 60 around it.
    encoded = [np.roots([-2, 3, 0, -code / 255])[1].real for code in (220, 60)]
    bright, dim = (((value + 0.055) / 1.055) ** 2.4 for value in encoded)
    red_response = np.linalg.inv(np.reshape(MOSAIC_CAMERA_PRESETS[camera].color_matrix, (3, 3)))[
        0, 0
    ]
    ratio = linear[18:30:2, 18:30:2].mean() / linear[::2, 44::2].mean()
    assert ratio == pytest.approx(red_response * bright / dim, rel=0.1)
    assert "would be overwritten" in run_cli_expecting_error(
        *arguments, "--camera", camera, "--ev", "-1"
    )
