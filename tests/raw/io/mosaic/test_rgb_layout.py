"""Tests for demosaiced linear images, and for stacks that could be frames or color planes."""

import cv2
import numpy as np
import pytest
import tifffile

from rawdet import RawError, read_frames, read_raw
from tests.support.helpers import make_mosaic, make_red_patch_image, run_cli

IMAGE = make_red_patch_image(32, 48, (4, 6, 20, 18))
CHANNELS = IMAGE.transpose(2, 0, 1)
BAYER_SENSOR = {"layout": "RGGB", "black": 0, "white": 4095}
RGB_SENSOR = BAYER_SENSOR | {"layout": "RGB"}
WRITERS = {
    "a.png": lambda path: cv2.imwrite(path, IMAGE[..., ::-1]),
    "lzw.tif": lambda path: cv2.imwrite(path, IMAGE[..., ::-1]),
    "interleaved.tif": lambda path: tifffile.imwrite(path, IMAGE),
    "planar.tif": lambda path: tifffile.imwrite(
        path, CHANNELS, photometric="rgb", planarconfig="separate"
    ),
    "pages.tif": lambda path: tifffile.imwrite(path, CHANNELS, photometric="minisblack"),
    "last.npy": lambda path: np.save(path, IMAGE),
    "first.npy": lambda path: np.save(path, CHANNELS.astype(np.float32)),
    "batch.npy": lambda path: np.save(path, CHANNELS[None]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_three_channels_are_read_only_with_rgb_layout(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    (frame,) = read_frames(path, RGB_SENSOR | {"black": [1, 2, 3]})
    np.testing.assert_array_equal(frame.mosaic, make_mosaic(IMAGE))
    assert (frame.layout, frame.black) == ("linear", (1, 2, 2, 3))
    for size in ({}, {"width": 48, "height": 32}):
        with pytest.raises(RawError, match="`layout: RGB`"):
            next(read_frames(path, BAYER_SENSOR | size))


@pytest.mark.parametrize("name", ["first.npy", "interleaved.tif"])
def test_inspect_drafts_rgb_layout(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    run_cli("inspect", path, "--output", tmp_path / "draft")
    assert read_raw(path, tmp_path / "draft/sensor.yaml").layout == "linear"


def test_rgb_layout_reads_arrays_and_sequences(tmp_path):
    np.save(tmp_path / "a.npy", [IMAGE] * 3)
    tifffile.imwrite(tmp_path / "a.tif", np.stack([CHANNELS] * 2), imagej=True)
    frames = [read_raw(IMAGE, RGB_SENSOR), read_raw(CHANNELS, RGB_SENSOR)]
    for name in ("a.npy", "a.tif"):
        frames += read_frames(tmp_path / name, RGB_SENSOR)
        with pytest.raises(RawError, match="`layout: RGB`"):
            next(read_frames(tmp_path / name, BAYER_SENSOR))
    np.testing.assert_array_equal([frame.mosaic for frame in frames], [make_mosaic(IMAGE)] * 7)
    with pytest.raises(RawError, match="`layout: RGB` requires"):
        read_raw(IMAGE[..., 0], RGB_SENSOR)


def test_three_mosaics_are_read_as_frames(tmp_path):
    np.save(tmp_path / "a.npy", [make_mosaic(IMAGE)] * 3)
    assert len(list(read_frames(tmp_path / "a.npy", BAYER_SENSOR))) == 3


def test_three_dark_frames_are_read_as_frames(tmp_path):
    burst = np.random.default_rng(0).normal(256, 2, (3, 64, 96)).astype(np.uint16)
    np.save(path := tmp_path / "a.npy", burst)
    frames = read_frames(path, BAYER_SENSOR)
    np.testing.assert_array_equal([frame.mosaic for frame in frames], burst)


@pytest.mark.parametrize(
    "levels",
    [
        np.full((4, 1, 1), 256),
        np.reshape([257, 256, 256], (3, 1, 1)),
        np.tile(np.linspace(255, 258, 96), (3, 1, 1)),
    ],
    ids=["four dark frames", "faint color", "faint gradient"],
)
def test_ambiguous_dark_stack_requires_first_axis(tmp_path, levels):
    burst = np.random.default_rng(0).normal(levels, 2, (len(levels), 64, 96)).astype(np.uint16)
    np.save(path := tmp_path / "a.npy", burst)
    with pytest.raises(RawError, match="`first_axis: frames`"):
        read_raw(path, BAYER_SENSOR)
    frames = read_frames(path, BAYER_SENSOR | {"first_axis": "frames"})
    np.testing.assert_array_equal([frame.mosaic for frame in frames], burst)


def test_dark_planes_with_color_levels_are_one_frame():
    levels = np.reshape([256.5, 257, 257, 256.4], (4, 1, 1))
    planes = np.random.default_rng(0).normal(levels, 2, (4, 64, 96)).astype(np.uint16)
    assert read_raw(planes, BAYER_SENSOR).mosaic.shape == (128, 192)
