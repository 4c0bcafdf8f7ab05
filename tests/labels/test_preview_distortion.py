"""Detecting a camera's distortion correction from its embedded preview."""

from dataclasses import replace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import tifffile

from rawdet import RawError, RawFrame, read_raw
from rawdet.labels.label_frame import resolve_label_window
from rawdet.raw.bayer import downsample
from rawdet.raw.io.camera import preview_distortion
from rawdet.raw.io.camera.embedded_preview import read_embedded_preview
from rawdet.raw.io.camera.preview_distortion import measure_lens_warp

WIDTH = 960
HEIGHT = 640
# The transform from an upright image to the stored one, by EXIF orientation.
QUARTER_TURNS = {1: 0, 3: 2, 6: 1, 8: 3}


def make_texture(seed=0):
    noise = np.random.default_rng(seed).random((HEIGHT // 8, WIDTH // 8), np.float32)
    return cv2.resize(noise, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC).clip(0, 1)


def make_linear_frame(image):
    mosaic = (4000 * image**2.2).astype(np.uint16)
    return RawFrame(mosaic, (0,) * 4, 4095, (HEIGHT, WIDTH), (0, 0, WIDTH, HEIGHT))


def make_preview(image, corner_shift=0):
    """Return `image` in uint8, with a cubic radial warp of `corner_shift` pixels at the corners."""
    height, width = image.shape
    center = np.array([width - 1, height - 1]) / 2
    offsets = np.dstack(np.meshgrid(np.arange(width), np.arange(height))) - center
    gain = 1 - corner_shift * (offsets**2).sum(2, keepdims=True) / np.hypot(*center) ** 3
    coordinates = (center + offsets * gain).astype(np.float32)
    return cv2.remap((255 * image).astype(np.uint8), coordinates, None, cv2.INTER_LINEAR)


def write_dng_with_preview(path, corner_shift, orientation=1):
    """Write a DNG that records no distortion correction, and return its frame."""
    texture = make_texture()
    turns = QUARTER_TURNS[orientation]
    preview = np.rot90(np.dstack([make_preview(texture, corner_shift)] * 3), turns)
    main_tags = [(274, "H", 1, orientation), (50706, "B", 4, (1, 4, 0, 0)), (271, "s", 0, "test")]
    raw_tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), (50717, "I", 1, 4095)]
    with tifffile.TiffWriter(path) as writer:
        writer.write(preview, photometric="rgb", subfiletype=1, subifds=1, extratags=main_tags)
        mosaic = np.rot90(make_linear_frame(texture).mosaic, turns)
        writer.write(mosaic, photometric="cfa", extratags=raw_tags)
    return read_raw(path)


def make_record(path, scale, **settings):
    size = {"width": round(WIDTH * scale), "height": round(HEIGHT * scale)}
    return {"file_name": str(path), **size, **settings}


@pytest.mark.parametrize("corner_shift", [0, 6, 30, -15])
@pytest.mark.parametrize("factor", [1, 2])
def test_measured_warp_matches_synthetic_warp(corner_shift, factor):
    texture = make_texture()
    frame = downsample(make_linear_frame(texture), factor)
    lens_warp = measure_lens_warp(make_preview(texture, corner_shift), frame)
    # The outermost patch centers are at 91% of the corner's radius, where the shift is 76%.
    assert lens_warp == pytest.approx(0.76 * abs(corner_shift), rel=0.2)


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda image: image[20:-20, 30:-30], id="cropped"),
        pytest.param(lambda image: np.pad(image, ((40, 40), (0, 0))), id="letterboxed"),
        pytest.param(lambda image: np.pad(image, ((20, 20), (30, 30))), id="bordered"),
        pytest.param(lambda image: image[::-1, ::-1], id="rotated_180"),
        pytest.param(np.rot90, id="rotated_90"),
        pytest.param(np.zeros_like, id="blank"),
        pytest.param(lambda image: make_texture(1), id="other_scene"),
    ],
)
def test_undistorted_preview_has_no_warp(transform):
    texture = make_texture()
    assert not measure_lens_warp(make_preview(transform(texture)), make_linear_frame(texture))


def test_dark_frame_and_small_thumbnail_are_not_measured():
    texture = make_texture()
    preview = make_preview(texture, 30)
    frame = make_linear_frame(texture)
    noise = np.random.default_rng(0).poisson(2, (HEIGHT, WIDTH)).astype(np.uint16)
    assert measure_lens_warp(preview, replace(frame, mosaic=noise)) is None
    assert measure_lens_warp(preview[::4, ::4], frame) is None


@pytest.mark.parametrize("orientation", QUARTER_TURNS)
def test_labels_on_corrected_jpeg_are_rejected(tmp_path, orientation):
    path = tmp_path / "a.dng"
    frame = write_dng_with_preview(path, 30, orientation)
    with pytest.raises(RawError, match="a.dng.*preview.*1[12] label pixels.*lens_corrected: false"):
        resolve_label_window(make_record(path, 0.5), frame)


def test_exempt_labels_are_accepted_and_preview_is_read_once(tmp_path, monkeypatch):
    path = tmp_path / "a.dng"
    frame = write_dng_with_preview(path, 30)
    read_preview = Mock(wraps=read_embedded_preview)
    monkeypatch.setattr(preview_distortion, "read_embedded_preview", read_preview)
    for record in (
        make_record(path, 1),
        make_record(path, 0.5, label_frame="whole"),
        make_record(path, 0.5, lens_corrected=False),
    ):
        assert resolve_label_window(record, frame) == frame.sensor_box
    assert read_preview.call_count == 0
    for _ in range(2):  # at this scale, the shift is within the tolerance
        assert resolve_label_window(make_record(path, 0.1), frame) == frame.sensor_box
    assert read_preview.call_count == 1


@pytest.mark.parametrize("file_name", ["nikon_d2h_compressed.nef", "panasonic_lx7.rw2"])
def test_real_preview_has_warp_only_after_synthetic_distortion(real_data, file_name):
    path = real_data / "raw" / file_name
    frame = downsample(read_raw(path), 2)
    preview = read_embedded_preview(path, 640)
    assert measure_lens_warp(preview, frame) == 0
    expected = 0.76 * 20 * frame.sensor_size[1] / preview.shape[1]
    lens_warp = measure_lens_warp(make_preview(preview / 255, 20), frame)
    assert lens_warp == pytest.approx(expected, rel=0.35)


@pytest.mark.parametrize("name", ["a.RAW", "a.tif"])
def test_preview_is_checked_for_a_camera_file_with_a_mosaic_extension(tmp_path, name):
    frame = write_dng_with_preview(tmp_path / name, 30)
    with pytest.raises(RawError, match="preview.*label pixels"):
        resolve_label_window(make_record(tmp_path / name, 0.5), frame)
