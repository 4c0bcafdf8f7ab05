"""The pyramid's geometry, the test for empty tiles, and the fusion of boxes."""

import cv2
import numpy as np
import pytest

from rawdet.detectors.base import InferenceOutput
from rawdet.detectors.tiling.content import has_structure
from rawdet.detectors.tiling.fusion import TileDetections, fuse_tile_detections
from rawdet.detectors.tiling.levels import fill_white_balance, make_array_renderer, render_level
from rawdet.detectors.tiling.pyramid import plan_level_factors, plan_tiles, select_finest_factor
from tests.support.helpers import make_frame, make_mosaic

FRAME_BOX = (0, 0, 1200, 640)
LEFT_WINDOW = (0, 0, 640, 640)
RIGHT_WINDOW = (560, 0, 1200, 640)


def make_tile(window, factor, *rows):
    """Each row is x0, y0, x1, y1, score and class index."""
    array = np.array(rows, float).reshape(-1, 6)
    output = InferenceOutput(array[:, :4], array[:, 4], array[:, 5].astype(int))
    return TileDetections(window, factor, output)


def test_tiles_cover_a_level_with_overlap_and_keep_the_bayer_phase():
    rng = np.random.default_rng(0)
    for height, width, length in 2 * rng.integers((2, 2, 32), (700, 700, 200), (100, 3)):
        tiles = plan_tiles((height, width), (length, length))
        for axis, level_length in enumerate((height, width)):
            spans = np.unique([(tile[axis].start, tile[axis].stop) for tile in tiles], axis=0)
            assert (spans[0, 0], spans[-1, 1]) == (0, level_length)
            assert set(np.diff(spans).ravel()) == {min(length, level_length)}
            assert not (spans % 2).any()
            assert (spans[:-1, 1] - spans[1:, 0] >= length / 10 - 2).all()


@pytest.mark.parametrize(
    ("frame_shape", "expected"),
    [
        ((480, 720), []),
        ((1080, 1920), [1]),
        ((3000, 4000), [1, 2]),
        ((4000, 6000), [1.5, 3]),
        ((8736, 11648), [1.5, 3, 6]),
    ],
)
def test_levels_follow_the_frame_size(frame_shape, expected):
    shrink_factor = max(frame_shape) / 640
    finest_factor = select_finest_factor(frame_shape, (640, 640), shrink_factor, True)
    assert plan_level_factors(finest_factor, shrink_factor) == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_render_level_equals_one_area_resize(dtype):
    image = np.random.default_rng(0).integers(256, size=(60, 3300, 3)).astype(dtype)
    actual = render_level(make_array_renderer(image), (60, 3300), (40, 2200))
    expected = cv2.resize(image, (2200, 40), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(actual.astype(float), expected, atol=1)


def test_white_balance_is_estimated_only_if_missing():
    frame = make_frame(make_mosaic(np.full((64, 64, 3), (500, 1000, 800), np.uint16)))
    assert fill_white_balance(frame).white_balance == pytest.approx((2, 1, 1.25))
    balanced = make_frame(frame.mosaic, white_balance=(1.5, 1.0, 1.5))
    assert fill_white_balance(balanced) is balanced


@pytest.mark.parametrize("level", [0, 3, 2000, 9000])
def test_noise_gradients_and_clipping_have_no_structure(level):
    rng = np.random.default_rng(0)
    signal = level * np.linspace(0.9, 1.1, 640) * np.ones((640, 1))
    counts = (rng.poisson(signal) + rng.normal(100, 3, signal.shape)).clip(0, 4095)
    frame = make_frame(counts.astype(np.uint16), black=(100,) * 4)
    assert not has_structure(frame, frame.mosaic_box)


@pytest.mark.parametrize(
    ("level", "size", "contrast"), [(2000, 4, 0.7), (2000, 12, 0.9), (10, 24, 0.5)]
)
@pytest.mark.parametrize("position", [0, 301, 616])
def test_one_small_object_in_an_empty_sky_has_structure(level, size, contrast, position):
    rng = np.random.default_rng(0)
    signal = np.full((640, 640), float(level))
    signal[position : position + size, position : position + size] *= contrast
    counts = rng.poisson(signal) + rng.normal(100, 3, signal.shape)
    frame = make_frame(counts.astype(np.uint16), black=(100,) * 4)
    assert has_structure(frame, frame.mosaic_box)


def test_fusion_gives_one_box_for_an_object_across_a_seam():
    output = fuse_tile_detections(
        [
            make_tile(LEFT_WINDOW, 1, (400, 100, 639, 500, 0.95, 0)),
            make_tile(RIGHT_WINDOW, 1, (561, 100, 800, 500, 0.95, 0)),
            make_tile(FRAME_BOX, 2, (400, 100, 800, 500, 0.6, 0)),
        ],
        FRAME_BOX,
    )
    np.testing.assert_allclose(output.boxes, [(400, 100, 800, 500)])
    assert output.scores == pytest.approx([0.6])


def test_fusion_keeps_a_box_at_the_frame_edge_and_one_that_is_too_small_for_other_levels():
    rows = [(0, 0, 20, 20, 0.8, 0), (300, 300, 310, 320, 0.7, 1)]
    output = fuse_tile_detections(
        [make_tile(LEFT_WINDOW, 1, *rows), make_tile(FRAME_BOX, 2)], FRAME_BOX
    )
    np.testing.assert_allclose(output.boxes, np.array(rows)[:, :4])
    assert output.scores == pytest.approx([0.8, 0.7], rel=0.02)


def test_fusion_averages_over_the_tiles_that_show_an_object():
    box = (100, 100, 500, 500)
    output = fuse_tile_detections(
        [
            make_tile(LEFT_WINDOW, 1, (*box, 0.9, 0), (*box, 0.8, 1)),
            make_tile(RIGHT_WINDOW, 1),
            make_tile(FRAME_BOX, 2, (*box, 0.7, 0)),
        ],
        FRAME_BOX,
    )
    assert output.classes.tolist() == [0, 1]
    assert output.scores == pytest.approx([0.8, 0.4])


def test_fusion_never_joins_two_boxes_of_one_tile():
    rows = [(100, 100, 400, 500, 0.9, 0), (130, 100, 430, 500, 0.8, 0)]
    output = fuse_tile_detections(
        [make_tile(LEFT_WINDOW, 1, *rows), make_tile(FRAME_BOX, 2, *rows)], FRAME_BOX
    )
    np.testing.assert_allclose(output.boxes, np.array(rows)[:, :4])


def test_fusion_drops_a_tiny_coarse_box_only_if_a_finer_tile_shows_it():
    rows = [(100, 100, 130, 130, 0.9, 0), (550, 100, 650, 110, 0.9, 0)]
    output = fuse_tile_detections(
        [make_tile(LEFT_WINDOW, 1), make_tile(RIGHT_WINDOW, 1), make_tile(FRAME_BOX, 4, *rows)],
        FRAME_BOX,
    )
    np.testing.assert_allclose(output.boxes, [rows[1][:4]])


def test_fusion_accepts_tiles_without_detections():
    output = fuse_tile_detections([make_tile(LEFT_WINDOW, 1), make_tile(FRAME_BOX, 2)], FRAME_BOX)
    assert output.boxes.shape == (0, 4)
