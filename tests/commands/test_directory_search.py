"""Which files of a directory are frames."""

import cv2
import numpy as np

from rawdet.commands.directory_search import DirectorySearch
from rawdet.commands.input_files import find_files


def test_bmp_with_sensor_config_is_listed_and_others_are_reported(tmp_path, caplog):
    for name in ("frame.BMP", "photo.bmp"):
        cv2.imwrite(tmp_path / name, np.zeros((8, 8), np.uint8))
    (tmp_path / "frame.sensor.yaml").write_text("{layout: RGGB, black: 0, white: 255}")
    search = DirectorySearch(has_explicit_sensor=False)
    assert search.list_raw_files(tmp_path) == [tmp_path / "frame.BMP"]
    search.log_skipped_files([])
    assert "photo.bmp" in caplog.text and "frame.BMP" not in caplog.text
    (tmp_path / "frame.raw").write_bytes(bytes(64))
    assert search.list_raw_files(tmp_path) == [tmp_path / "frame.raw"]
    search.log_skipped_files([])
    assert "frame.BMP" in caplog.text


def create_files(directory, names):
    paths = [directory / name for name in names.split()]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(64))
    return paths


def test_binary_files_next_to_dcim_are_reported_unless_they_have_a_sensor_config(tmp_path, caplog):
    frames = create_files(tmp_path, "DCIM/100/a.NEF DCIM/100/b.bin dumps/c.bin")
    create_files(tmp_path, "FWUP0030.DAT ML/data/fonts.dat dumps/sensor.yaml")
    search = DirectorySearch(has_explicit_sensor=False)
    assert search.list_raw_files(tmp_path) == frames
    search.log_skipped_files([])
    assert "FWUP0030.DAT" in caplog.text
    assert len(DirectorySearch(has_explicit_sensor=True).list_raw_files(tmp_path)) == 4


def test_camera_overrides_do_not_make_other_files_frames(tmp_path):
    frame, _ = create_files(tmp_path, "a.NEF NC_FLLST.DAT")
    cv2.imwrite(tmp_path / "screenshot.png", np.zeros((8, 8, 3), np.uint8))
    (tmp_path / "sensor.yaml").write_text("{override_camera: true, black: 64}")
    assert DirectorySearch(has_explicit_sensor=False).list_raw_files(tmp_path) == [frame]
    assert find_files([tmp_path], tmp_path / "sensor.yaml") == [frame]


def test_jpeg_with_raspberry_pi_raw_block_is_listed(tmp_path):
    create_files(tmp_path, "photo.jpg")
    with (tmp_path / "raw.jpg").open("wb") as file:
        file.write(b"\xff\xd8\xff\xd9BRCM")
        file.truncate(4 + 18711040)
    files = DirectorySearch(has_explicit_sensor=False).list_raw_files(tmp_path)
    assert files == [tmp_path / "raw.jpg"]
