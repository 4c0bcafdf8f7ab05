"""Bayer-preserving downsampling, resizing, cropping and flipping."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rawdet import RawError, downsample, read_raw
from rawdet.raw.bayer import crop, crop_and_resize, flip, resize
from rawdet.raw.frame import map_points
from tests.support.helpers import (
    BAYER_LAYOUTS,
    ORIENTATION_TRANSFORMS,
    make_frame,
    make_mosaic,
    make_red_patch_image,
    write_dng,
)


def downsample_reference(mosaic, factor):
    def get_channel(y, x):
        return y % 2 + x % 2

    result = np.zeros([length // (2 * factor) * 2 for length in mosaic.shape])
    for row, column in np.ndindex(result.shape):
        block = [(row * factor + y, column * factor + x) for y, x in np.ndindex(factor, factor)]
        values = [
            float(mosaic[position])
            for position in block
            if get_channel(*position) == get_channel(row, column)
        ]
        result[row, column] = sum(values) / len(values)
    return result


@given(
    st.integers(2, 9),
    st.tuples(st.integers(18, 60), st.integers(18, 60)),
    st.sampled_from([(4096, np.uint16), (65536, np.uint16), (2**24, np.float32)]),
    st.sampled_from(list(ORIENTATION_TRANSFORMS)),
)
def test_downsample_matches_reference(factor, shape, depth, orientation):
    level_count, dtype = depth
    stored = np.random.default_rng(0).integers(0, level_count, shape).astype(dtype)
    mosaic = ORIENTATION_TRANSFORMS[orientation](stored)  # a view, as a decoder returns
    result = downsample(make_frame(mosaic), factor).mosaic
    np.testing.assert_allclose(result, downsample_reference(mosaic, factor), rtol=1e-6)


def test_downsample_full_size_frame_across_bands():
    mosaic = np.random.default_rng(0).integers(0, 4096, (4012, 6034), np.uint16)
    downsampled = downsample(make_frame(mosaic), 5)
    assert downsampled.mosaic.shape == (802, 1206) and downsampled.samples == (9, 13, 13, 9)
    np.testing.assert_allclose(downsampled.mosaic[:, :2], downsample_reference(mosaic[:, :10], 5))


@pytest.mark.parametrize("factor", [2, 3, 4, 5])
def test_downsample_averages_per_site_black_levels(factor):
    black = (10, 20, 50, 30)
    frame = make_frame(np.tile(np.reshape(black, (2, 2)), (20, 20)).astype(np.uint16), black)
    assert np.abs(downsample(frame, factor).linear()).max() < 1e-8


@pytest.mark.parametrize("factor", [0, -1, 2.5, 99])
def test_downsample_rejects_invalid_factor(factor):
    with pytest.raises(RawError, match=f"factor={factor}; expected an integer from 1 to 16"):
        downsample(make_frame(np.zeros((32, 32), np.uint16)), factor)


@given(st.integers(12, 300), st.integers(12, 300))
def test_resize_preserves_colors_and_positions(height, width):
    y, x = np.mgrid[:120, :160] + 0.5
    scene = np.stack([x, 1000 + x + y, 3000 - y], 2).astype(np.float32)
    resized = resize(make_frame(make_mosaic(scene)), (height, width)).mosaic
    y, x = (np.mgrid[:height, :width] + 0.5) * np.array([120 / height, 160 / width])[:, None, None]
    expected = make_mosaic(np.stack([x, 1000 + x + y, 3000 - y], 2))
    inner = (slice(height // 4, -height // 4), slice(width // 4, -width // 4))
    np.testing.assert_allclose(resized[inner], expected[inner], atol=0.6)


def test_resize_does_not_alias():
    stripes = np.tile(np.array([0, 0, 4000, 4000], np.uint16), (400, 100))
    assert np.ptp(resize(make_frame(stripes), (48, 48)).mosaic[4:-4, 4:-4]) < 500


def measure_patch_edges(mosaic):
    """Return the subpixel (x0, y0, x1, y1) of `make_red_patch_image`'s box, in mosaic pixels.

    Each edge is located by integrating its profile, in the red and in the blue plane. The measure
    is linear in the pixel values, so it adds no rounding error of its own, as a threshold would.
    """
    edges = np.empty((2, 4))
    coverages = ((mosaic[::2, ::2] - 200.0) / 2800, (3000.0 - mosaic[1::2, 1::2]) / 2800)
    for offset, coverage in enumerate(coverages):
        for axis in (0, 1):
            profile = coverage.max(axis)
            split = round(np.average(np.arange(len(profile)), weights=profile))
            position = 2 * split + offset - 0.5
            edges[offset, axis] = position - 2 * profile[:split].sum()
            edges[offset, axis + 2] = position + 2 * profile[split:].sum()
    return edges.mean(0)


def compute_pixel_pitch(frame):
    """Return the (x, y) size of a mosaic pixel, in sensor pixels."""
    return np.abs(np.subtract(frame.window[2:], frame.window[:2])) / frame.mosaic.shape[::-1]


def compute_edge_error_bound(step_name, input_pitch, output_pitch):
    """Return the maximum error that a correct step adds to a measured edge, in sensor pixels.

    The measure is linear, and any edge profile is a mixture of sharp edges, so the bounds for a
    sharp edge add up over a chain of steps.
    """
    if step_name == "downsample":
        # A block uses 1 of 2, or 2 of 3, of its plane's samples along an axis. An edge next to
        # the skipped sample moves by one input pixel, on average over the red and blue planes.
        return input_pitch
    if step_name == "resize":
        # Bilinear interpolation makes a ramp of width w = 2 * input_pitch. Summing it at a
        # spacing of h = 2 * output_pitch errs by at most h**2 / (8 * w). OpenCV may also round
        # a position to the nearest 1/32 of a plane sample.
        return output_pitch**2 / (4 * input_pitch) + input_pitch / 32
    return 0


def apply_step(frame, step_name, value):
    height, width = frame.mosaic.shape
    if step_name == "downsample":
        return downsample(frame, value)
    if step_name == "resize":
        return resize(frame, (int(height * value), int(width * value)))
    if step_name == "flip":
        return flip(frame, value)
    return crop(frame, value, 3 - value, width - 5, height - 4)


STEPS = st.one_of(
    st.tuples(st.just("downsample"), st.integers(2, 3)),
    st.tuples(st.just("resize"), st.floats(0.6, 1.6)),
    st.tuples(st.just("flip"), st.booleans()),
    st.tuples(st.just("crop"), st.integers(0, 3)),
)


@pytest.mark.slow
@settings(max_examples=300)
@example("RGGB", 6, (400, 480), (0, 0), [("crop", 2), ("downsample", 2), ("resize", 0.99609375)])
@given(
    st.sampled_from(BAYER_LAYOUTS),
    st.sampled_from(list(ORIENTATION_TRANSFORMS)),
    st.tuples(st.integers(400, 403), st.integers(480, 483)),
    st.tuples(st.integers(0, 3), st.integers(0, 3)),
    st.lists(STEPS, max_size=4, unique_by=lambda step: step[0]),
)
def test_window_tracks_box_through_transforms(tmp_path, layout, orientation, size, margin, steps):
    stored = make_red_patch_image(*size, (100, 80, 220, 180))
    path = write_dng(
        tmp_path / "a.dng", make_mosaic(stored, layout), layout, 0, 4095, orientation, margin
    )
    frame = read_raw(path)
    upright = ORIENTATION_TRANSFORMS[orientation](stored)
    assert frame.sensor_size == upright.shape[:2]
    rows, columns = np.nonzero(upright[..., 0] == 3000)
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    tolerance = np.full(2, 1e-3)  # float32 rounding
    for name, value in steps:
        input_pitch = compute_pixel_pitch(frame)
        frame = apply_step(frame, name, value)
        tolerance += compute_edge_error_bound(name, input_pitch, compute_pixel_pitch(frame))
    corners = map_points(measure_patch_edges(frame.mosaic), frame.mosaic_box, frame.window)
    error = np.abs(np.sort(corners.reshape(2, 2), 0).ravel() - box)
    np.testing.assert_array_less(error, np.tile(tolerance, 2))
    center = map_points((box[:2] + box[2:]) / 2, frame.window, frame.mosaic_box)
    x, y = center.astype(int) // 2 * 2
    np.testing.assert_allclose(frame.mosaic[y : y + 2, x : x + 2], [[3000, 400], [400, 200]], 1e-5)


@pytest.mark.parametrize("horizontal", [False, True])
def test_crop_and_resize_matches_mosaic_transforms(horizontal):
    rgb = np.random.default_rng(0).integers(0, 255, (20, 30, 3), np.uint8)
    frame = make_frame(make_mosaic(rgb).astype(np.uint16))
    transformed = flip(crop(frame, 4, 2, 20, 14), horizontal)
    image = crop_and_resize(rgb, frame.window, transformed.window, transformed.mosaic.shape)
    np.testing.assert_array_equal(make_mosaic(image)[:-1, :-1], transformed.mosaic[:-1, :-1])
