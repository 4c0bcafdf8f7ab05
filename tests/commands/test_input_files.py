"""Which files of a directory are frames, and which are reported or skipped."""

import os
from pathlib import Path

import cv2
import numpy as np
import pytest

from rawdet.commands.input_files import find_files
from rawdet.utils.errors import RawError
from rawdet.utils.output_directory import OutputDirectory

SENSOR = {"layout": "RGGB", "black": 0, "white": 4095}
MOSAIC = np.full((8, 8), 300, np.uint16)
PHOTO = np.full((8, 8, 3), 99, np.uint8)
SYSTEM_FILES = (
    "PRIVATE/M4ROOT/STATUS.BIN",
    "PRIVATE/DATABASE/DATABASE.BIN",
    "PRIVATE/SONY/SONYCARD.IND",
    "AVF_INFO/PRV00001.BIN",
    "DCIM/CANONMSC/M0100.CTG",
    "DCIM/100NCZ_6/NC_FLLST.DAT",
    "NIKON001.DSC",
    "NCSET006.BIN",
    "PRIVATE/PANA_GRP/PAVC/LUMIX/INDEX.DAT",
    "DCIM/100GOPRO/GL010001.LRV",
    "MISC/card",
    "MISC/GIS/dji.gis",
    "LOG/FLY001.DAT",
    "DCIM/100MSDCF/._DSC00001.ARW",
    "DCIM/100MSDCF/Thumbs.db",
    ".Trashes/501/DSC00002.ARW",
    "$RECYCLE.BIN/S-1-5/$R01.ARW",
    "System Volume Information/WPSettings.dat",
)


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(*names, image=None):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(7) if image is None else cv2.imencode(path.suffix, image)[1])


def find_names(*paths, sensor=None):
    return [file.as_posix() for file in find_files(list(map(Path, paths)), sensor)]


@pytest.mark.parametrize("sensor", [None, SENSOR])
def test_find_files_skips_memory_card_system_files(sensor, caplog):
    frames = ["DCIM/100MSDCF/DSC00001.ARW", "MISC/a.dng", "MISC/b.raw", "dumps/c.bin"]
    write_files(*frames, *SYSTEM_FILES)
    assert find_names(".", sensor=sensor) == frames
    assert not caplog.text


def test_find_files_lists_dumps_in_directories_with_system_names():
    write_files("card/DCIM/a.dng", "card/LOG/b.bin", "card/LOG/sensor.yaml", "work/misc/c.bin")
    assert find_names(".") == ["card/DCIM/a.dng", "card/LOG/b.bin", "work/misc/c.bin"]


def test_find_files_lists_16_bit_gray_images_without_sensor_config():
    frames = ["day.png", "night/day.png", "night/dusk.tif"]
    write_files(*frames, image=MOSAIC)
    write_files("sensor.yaml")  # malformed, which only reading a frame reports
    assert find_names(".") == frames


def test_find_files_reports_skipped_files_that_may_be_frames(caplog):
    write_files("raw/a.dng", "raw/a.jpg", "labels/a.txt", "dumps/a.y16", "dumps/b.y16")
    write_files("images/a.png", image=PHOTO)
    write_files("gray/a.png", image=PHOTO[..., 0])
    assert find_names(".") == ["raw/a.dng"]
    image_message, extension_message = caplog.messages
    assert "(gray/a.png, images/a.png)" in image_message
    assert "(dumps/a.y16 and 1 more)" in extension_message

    caplog.clear()
    assert len(find_names(".", "gray", "images/a.png", "dumps/a.y16", "dumps/b.y16")) == 5
    assert not caplog.text
    with pytest.raises(RawError, match="contains no RAW files.*dumps/a.y16"):
        find_names("dumps")


def test_find_files_lists_unreadable_directory(monkeypatch):
    write_files("a.dng", "locked/b.dng")
    scan_directory = os.scandir

    def scan_unless_locked(path):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied", path)
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", scan_unless_locked)
    assert find_names(".") == ["a.dng", "locked"]


def test_find_files_skips_own_images_but_not_simulated_frames(caplog):
    for command in ("render", "eval", "simulate"):
        OutputDirectory(command, command).write_bytes("a.png", cv2.imencode(".png", PHOTO)[1].data)
    write_files("render/b.png", image=MOSAIC)
    assert find_names(".", sensor=SENSOR) == ["render/b.png", "simulate/a.png"]
    assert not caplog.text
