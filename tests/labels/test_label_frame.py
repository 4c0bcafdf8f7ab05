"""Determining the window of the sensor that a labeled image shows."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rawdet import RawError, RawFrame
from rawdet.labels.dataset_source import DatasetSource
from rawdet.labels.label_frame import resolve_label_window
from rawdet.labels.settings import read_label_settings
from tests.support.helpers import make_frame, write_toy_dataset

D3200_SIZE = (6034, 4012)
D3200_CROP = (9, 6, 6025, 4006)
PHONE_SIZE = (1600, 1200)
PHONE_BOX = (0, 0, 1600, 1200)
ZOOM_BOX = (400, 300, 1200, 900)


def resolve_window(image_size, sensor_size, *crops, **record):
    frame = RawFrame(np.zeros((2, 2)), (0,) * 4, 1, sensor_size[::-1], (0, 0, 2, 2), crops)
    size = {"width": image_size[0], "height": image_size[1]}
    return resolve_label_window({"file_name": "a.nef", **size, **record}, frame)


@pytest.mark.parametrize(
    ("image_size", "sensor_size", "crops", "window"),
    [
        ((600, 400), D3200_SIZE, [], (0, 0, *D3200_SIZE)),  # PASCALRAW
        ((600, 400), D3200_SIZE, [D3200_CROP], (0, 0, *D3200_SIZE)),
        ((602, 400), D3200_SIZE, [], (0, 0, *D3200_SIZE)),
        ((602, 400), D3200_SIZE, [D3200_CROP], (0, 0, *D3200_SIZE)),
        ((3936, 2624), (3968, 2640), [], (16, 8, 3952, 2632)),  # NOD
        ((3936, 2624), (3968, 2640), [(0, 0, 3968, 2640)], (16, 8, 3952, 2632)),
        ((3936, 2624), (3968, 2640), [(8, 4, 3944, 2628)], (8, 4, 3944, 2628)),
        ((5472, 3648), (5496, 3672), [], (12, 12, 5484, 3660)),
        ((2000, 1333), (5496, 3672), [(12, 12, 5484, 3660)], (12, 12, 5484, 3660)),
        ((3008, 2000), D3200_SIZE, [D3200_CROP], D3200_CROP),
        (D3200_SIZE, D3200_SIZE, [D3200_CROP], (0, 0, *D3200_SIZE)),
        ((288, 224), (320, 240), [], (16, 8, 304, 232)),
        ((48, 32), (96, 64), [], (0, 0, 96, 64)),
        ((256, 170), (288, 192), [], (0, 0, 288, 192)),
        ((5880, 3920), (6000, 4000), [(0, 0, 6000, 4000)], (0, 0, 6000, 4000)),
        ((1920, 1080), (6000, 4000), [(0, 312, 6000, 3688)], (0, 312, 6000, 3688)),
        ((1550, 1033), (6000, 4000), [(675, 450, 5325, 3550)], (675, 450, 5325, 3550)),
        ((800, 600), PHONE_SIZE, [ZOOM_BOX, PHONE_BOX], ZOOM_BOX),
        ((1600, 900), PHONE_SIZE, [(400, 375, 1200, 825), PHONE_BOX], (400, 375, 1200, 825)),
        ((500, 500), D3200_SIZE, [(1017, 6, 5017, 4006), D3200_CROP], (1017, 6, 5017, 4006)),
        ((6016, 4000), D3200_SIZE, [(1017, 6, 5017, 4006), D3200_CROP], D3200_CROP),
    ],
)
def test_unambiguous_size_resolves_to_window(image_size, sensor_size, crops, window):
    assert resolve_window(image_size, sensor_size, *crops) == window


@pytest.mark.parametrize(
    ("image_size", "sensor_size", "crops", "windows"),
    [
        ((5880, 3920), (6000, 4000), [], [(0, 0, 6000, 4000), (60, 40, 5940, 3960)]),
        ((5800, 3840), (6000, 4000), [], [(0, 0, 6000, 4000), (100, 80, 5900, 3920)]),
        ((3000, 1980), (6000, 4000), [], [(0, 0, 6000, 4000), (0, 20, 6000, 3980)]),
        ((900, 600), (6000, 4000), [(0, 0, 3000, 2000)], [(0, 0, 6000, 4000), (0, 0, 3000, 2000)]),
        ((600, 400), (6000, 4000), [(0, 0, 3000, 2000)], [(0, 0, 6000, 4000), (0, 0, 3000, 2000)]),
        ((1600, 1200), PHONE_SIZE, [ZOOM_BOX, PHONE_BOX], [PHONE_BOX, ZOOM_BOX]),
        ((1280, 960), PHONE_SIZE, [ZOOM_BOX, PHONE_BOX], [PHONE_BOX, ZOOM_BOX]),
        ((1024, 768), PHONE_SIZE, [ZOOM_BOX], [PHONE_BOX, ZOOM_BOX]),
        ((3200, 2400), PHONE_SIZE, [ZOOM_BOX], [PHONE_BOX, ZOOM_BOX]),
        ((400, 300), (1632, 1224), [ZOOM_BOX], [(0, 0, 1632, 1224), ZOOM_BOX]),
    ],
)
def test_ambiguous_size_raises_and_suggests_valid_settings(
    tmp_path, image_size, sensor_size, crops, windows
):
    with pytest.raises(RawError, match=r"a\.nef.*could be.*label_settings\.yaml") as raised:
        resolve_window(image_size, sensor_size, *crops)
    for line, window in zip(re.findall("`(.*?)`", str(raised.value)), windows, strict=True):
        (tmp_path / "label_settings.yaml").write_text(line)
        label_frame = read_label_settings(tmp_path).label_frame
        assert resolve_window(image_size, sensor_size, *crops, label_frame=label_frame) == window


@pytest.mark.slow
@settings(max_examples=400)
@given(st.integers(1000, 6000), st.floats(0.5, 1.5), st.floats(0.1, 0.99), st.data())
def test_downscaled_jpeg_resolves_to_its_crop_or_raises(width, aspect_ratio, scale, data):
    height = round(width * aspect_ratio)
    crop_fraction = data.draw(st.floats(0.5, 1))
    crop_width = round(width * crop_fraction)
    crop_height = round(height * crop_fraction)
    left = data.draw(st.integers(0, width - crop_width))
    top = data.draw(st.integers(0, height - crop_height))
    crop = (left, top, left + crop_width, top + crop_height)
    image_size = (round(crop_width * scale), round(crop_height * scale))
    assert resolve_window(image_size, (width, height), crop, label_frame="camera_crop") == crop
    try:
        window = resolve_window(image_size, (width, height), crop)
    except RawError as error:
        assert "`label_frame: camera_crop`" in str(error)
    else:
        assert np.abs(np.subtract(window, crop)).max() * scale < 3.1


@pytest.mark.parametrize(
    ("image_size", "label_frame", "cause"),
    [
        ((400, 600), None, "rotated"),
        ((300, 300), None, "neither"),
        ((602, 400), None, "neither"),
        ((1200, 800), None, "neither"),
        ((400, 600), "whole", "does not fit `label_frame: whole`"),
        ((300, 200), "camera_crop", "does not fit"),
        ((602, 400), "centred_crop", "does not fit"),
        ((300, 200), (400, 0, 700, 200), "does not fit"),
    ],
)
def test_size_mismatch_error_gives_both_sizes(image_size, label_frame, cause):
    with pytest.raises(RawError, match=r"a\.nef.*{}×{}.*{}.*600×400".format(*image_size, cause)):
        resolve_window(image_size, (600, 400), label_frame=label_frame)


def test_lens_correction_raises_unless_disabled(tmp_path):
    frame = replace(make_frame(np.zeros((400, 600))), lens_warp=10.0)
    record = {"file_name": "a.dng", "width": 600, "height": 400}
    with pytest.raises(RawError, match="a.dng.*10 label pixels.*lens_corrected: false"):
        resolve_label_window(record, frame)
    assert resolve_label_window(record | {"width": 150, "height": 100}, frame) == (0, 0, 600, 400)
    directory = write_toy_dataset()
    (directory / "label_settings.yaml").write_text("lens_corrected: false\n")
    configured_record = DatasetSource(directory / "val.json", directory / "raw").read().records[0]
    assert resolve_label_window(configured_record | record, frame) == (0, 0, 600, 400)


def test_camera_crop_setting_selects_zoom_at_full_size():
    assert (
        resolve_window((1600, 1200), PHONE_SIZE, ZOOM_BOX, PHONE_BOX, label_frame="camera_crop")
        == ZOOM_BOX
    )


def test_straightened_crop_raises_unless_window_is_known():
    frame = replace(make_frame(np.zeros((400, 600))), has_turned_crop=True)
    record = {"file_name": "a.dng", "width": 450, "height": 300}
    with pytest.raises(RawError, match="a.dng.*straightened.*label_frame: whole"):
        resolve_label_window(record, frame)
    for overrides in ({"label_frame": "whole"}, {"width": 600, "height": 400}):
        assert resolve_label_window(record | overrides, frame) == (0, 0, 600, 400)


def test_stretched_image_requires_label_frame_if_raw_has_crop():
    frame = make_frame(np.zeros((400, 600), np.uint16))
    record = {"file_name": "a.nef", "width": 640, "height": 640, "stretched": True}
    assert resolve_label_window(record, frame) == (0, 0, 600, 400)
    frame = replace(frame, camera_crops=((20, 20, 580, 380),))
    with pytest.raises(RawError, match="label_frame: whole.*label_frame: camera_crop"):
        resolve_label_window(record, frame)
    record["label_frame"] = "camera_crop"
    assert resolve_label_window(record, frame) == (20, 20, 580, 380)
