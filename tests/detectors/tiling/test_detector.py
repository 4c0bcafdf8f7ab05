"""`TiledDetector` and `--tile`, with a network that finds red rectangles."""

import json
import os
from dataclasses import replace

import cv2
import numpy as np
import pytest

from rawdet import RawError, load_detector, wrap_detector
from rawdet.cli.parser import build_parser
from rawdet.detectors.base import Detector, InferenceOutput
from rawdet.detectors.tiling.detector import TiledDetector
from rawdet.detectors.tiling.network_input import compute_shrink_factor
from rawdet.raw.bayer import flip
from rawdet.raw.resampling import InputSize
from tests.support.adaptive import mark_unmet_tolerance
from tests.support.helpers import (
    REPOSITORY_ROOT,
    make_coco_labels,
    make_frame,
    make_mosaic,
    run_cli,
    write_dng,
)

SIZE = 128
LARGE_BOX = (80, 60, 330, 300)
SMALL_BOXES = [(420, 40, 432, 56), (500, 340, 514, 354)]
RELEASED_DIRECTORY = REPOSITORY_ROOT / "tests/released/0.4.0"


def find_rectangles(mask, min_length=8):
    _, _, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    boxes = stats[1:, :4][stats[1:, 2:4].min(1) >= min_length].astype(float)
    boxes[:, 2:] += boxes[:, :2]
    return boxes, np.full(len(boxes), 0.9), np.zeros(len(boxes), int)


def find_red_rectangles(image):
    redness = image[..., 0].astype(int) - image[..., 2]
    return find_rectangles(redness > max(30, redness.max() / 2))


class MosaicDetector(Detector):
    """Like an exported graph, it has no separate front-end."""

    def __init__(self, size):
        super().__init__(["red"], size, "adaptive")
        self.frames = []

    def infer(self, batch, pictures=False):
        outputs = []
        for frame in batch:
            self.frames.append(frame.resample_plan.resample())
            mosaic = self.frames[-1].mosaic
            boxes, scores, classes = find_rectangles(mosaic[::2, ::2] > 2000, min_length=4)
            outputs.append(InferenceOutput(2 * boxes, scores, classes))
        return outputs


def make_scene(boxes=(LARGE_BOX, *SMALL_BOXES), shape=(401, 603), **metadata):
    rgb = np.full((*shape, 3), 900, np.uint16)
    for x0, y0, x1, y1 in boxes:
        rgb[y0:y1, x0:x1] = (3000, 400, 200)
    return make_frame(make_mosaic(rgb), **{"white_balance": (1.0, 1.0, 1.0), **metadata})


def make_noisy_scene(rng, gain):
    signal = cv2.resize(np.random.default_rng(0).uniform(0.2, 1, (12, 18)), (384, 256))
    counts = rng.poisson(gain * signal) + rng.normal(100, 3, signal.shape)
    return make_frame(counts.astype(np.uint16), black=(100,) * 4, white_balance=(1.0, 1.0, 1.0))


def assert_finds_scene(detections):
    boxes = detections.boxes[np.argsort(detections.boxes[:, 0])]
    assert len(boxes) == 3
    np.testing.assert_allclose(boxes[0], LARGE_BOX, atol=8)
    np.testing.assert_allclose(boxes[1:], SMALL_BOXES, atol=2.5)


@pytest.mark.parametrize(
    ("frontend", "tile"), [("adaptive", True), ("adaptive", 160), ("adaptive", 96), ("rgb", True)]
)
def test_tiles_find_small_objects_and_one_box_for_a_large_one(frontend, tile):
    untiled = wrap_detector(find_red_rectangles, ["red"], SIZE).with_frontend(frontend)
    assert len(untiled(make_scene())) == 1
    detector = wrap_detector(find_red_rectangles, ["red"], SIZE, tile=tile).with_frontend(frontend)
    assert_finds_scene(detector(make_scene()))


def test_mirrored_frame_gives_sensor_coordinates():
    detector = wrap_detector(find_red_rectangles, ["red"], SIZE, tile=True)
    assert_finds_scene(detector(flip(make_scene())))


@pytest.mark.parametrize("size", [InputSize(0, SIZE, SIZE), InputSize(), InputSize(downsample=1)])
def test_mosaic_tiles_keep_the_bayer_phase_and_share_a_white_balance(size):
    untiled = MosaicDetector(size)
    assert_finds_scene(TiledDetector(untiled, SIZE)(make_scene(white_balance=None)))
    assert max(max(frame.mosaic.shape) for frame in untiled.frames) == SIZE
    (white_balance,) = {frame.white_balance for frame in untiled.frames[1:]}
    assert white_balance is not None


def test_small_frame_gives_the_untiled_result():
    frame = make_scene([(20, 20, 60, 70)], shape=(96, 140))
    expected = wrap_detector(find_red_rectangles, ["red"], SIZE)(frame)
    actual = wrap_detector(find_red_rectangles, ["red"], SIZE, tile=True)(frame)
    assert len(expected) == 1
    np.testing.assert_array_equal(actual.boxes, expected.boxes)


@pytest.fixture(scope="module")
def sparse_scene_result():
    """The detections, and the median of each network input: the full frame, then the tiles."""
    medians = []

    def record_median(image):
        medians.append(np.median(image))
        return find_red_rectangles(image)

    return wrap_detector(record_median, ["red"], SIZE, tile=True)(make_scene(SMALL_BOXES)), medians


def test_empty_tiles_are_skipped_and_the_others_share_the_exposure(sparse_scene_result):
    detections, medians = sparse_scene_result
    assert len(detections) == 2
    assert len(medians) <= 8  # of 1 + 24 + 6
    assert np.ptp(medians[1:]) <= 3


@pytest.mark.parametrize("tolerance", [mark_unmet_tolerance(3, reason="measured 7 levels"), 8])
def test_full_frame_pass_has_the_exposure_of_the_tiles(sparse_scene_result, tolerance):
    _, medians = sparse_scene_result
    assert np.ptp(medians) <= tolerance


@pytest.mark.parametrize(("gain", "expected_count"), [(2000, 1 + 15 + 4), (4, 1 + 4)])
def test_frame_of_mostly_noise_is_binned(gain, expected_count, monkeypatch):
    monkeypatch.setattr("rawdet.detectors.tiling.detector.has_structure", lambda *_: True)
    untiled = MosaicDetector(InputSize(0, 112, 112))
    TiledDetector(untiled)(make_noisy_scene(np.random.default_rng(0), gain))
    assert len(untiled.frames) == expected_count


def test_sequence_merges_tiles_and_resumes_from_a_serialized_state():
    rng = np.random.default_rng(0)
    frames = [make_noisy_scene(rng, 40) for _ in range(4)]
    detector = wrap_detector(lambda _: ([], [], []), ["red"], SIZE, tile=True)

    def render_frame(frame, state):
        preprocessed = replace(detector.preprocess(frame), temporal_state=state)
        return detector.predict([preprocessed], pictures=True)[0].picture.pixels.astype(float)

    state = {}
    for frame in frames[:-1]:
        render_frame(frame, state)
    restored_state = detector.deserialize_temporal_state(detector.serialize_temporal_state(state))
    merged = render_frame(frames[-1], state)
    assert merged.shape == (256, 384, 3)
    np.testing.assert_array_equal(render_frame(frames[-1], restored_state), merged)
    single = render_frame(frames[-1], None)
    reference = render_frame(make_noisy_scene(rng, 3500), None)
    assert (merged - reference).std() < 0.9 * (single - reference).std()


def test_fingerprint_depends_on_the_tile_size():
    untiled = MosaicDetector(InputSize())
    detectors = [untiled, TiledDetector(untiled), TiledDetector(untiled, 640)]
    assert len({detector.compute_result_fingerprint() for detector in detectors}) == 3


def test_shrink_factor_is_that_of_the_most_reduced_axis(real_data):
    detector = load_detector(real_data / "models/yolo11n.onnx")
    assert compute_shrink_factor(detector, (4000, 6000)) == pytest.approx(9.4, abs=0.05)
    assert compute_shrink_factor(detector, (300, 400)) == 1


@pytest.mark.parametrize("tile", [0.5, 32, 10**5, "640", 0])
def test_invalid_tile_size_is_rejected(tile):
    with pytest.raises(RawError, match="tile must be an integer size from 64 to 16384"):
        load_detector("missing.onnx", tile=tile)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], None),
        (["--tile"], True),
        (["--tile", "960"], 960),
        (["--tile=2024px"], 2024),
        (["--no-tile"], False),
    ],
)
def test_tile_option_is_parsed(arguments, expected):
    args = build_parser().parse_args(["detect", "a.dng", *arguments, "--output", "results"])
    assert (args.tile, type(args.tile)) == (expected, type(expected))


@pytest.mark.parametrize("name", ["b.dng", "2024"])
def test_tile_option_does_not_consume_an_input_path(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.mkdir("2024")
    with pytest.raises(SystemExit):
        build_parser().parse_args(["detect", "--tile", name, "a.dng", "--output", "results"])
    message = capsys.readouterr().err.splitlines()[-1]
    assert name in message
    assert "before --tile" in message


@pytest.mark.slow
def test_commands_run_tiles(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "rawdet.factory._create_detector",
        lambda *_: wrap_detector(find_red_rectangles, ["person"], SIZE),
    )
    write_dng(tmp_path / "data/raw/a.dng", make_scene().mosaic, tags=[(50728, "2I", 3, (1,) * 6)])
    boxes = [(x0, y0, x1 - x0, y1 - y0) for x0, y0, x1, y1 in (LARGE_BOX, *SMALL_BOXES)]
    labels = make_coco_labels([("a.dng", 603, 401)], [(0, 0, list(box)) for box in boxes])
    (tmp_path / "data/val.json").write_text(json.dumps(labels))

    run_cli(
        "detect", tmp_path / "data/raw", "--tile", "--format", "coco", "--output", tmp_path / "a"
    )
    assert len(json.loads((tmp_path / "a/prelabels.json").read_text())["annotations"]) == 3
    for options, expected_count in (([], 1), (["--tile"], 3)):
        run_cli("detect", tmp_path / "data/raw", *options, "--output", tmp_path / "b")
        assert (tmp_path / "b/detections.json").read_text().count('"person"') == expected_count
        assert capsys.readouterr().out.count("shrunk up to 4.7 times") == (not options)
    run_cli("eval", tmp_path / "data", "--tile", "--ev", "0", "-2", "--output", tmp_path / "c")
    assert "100.0" in (tmp_path / "c/report.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hub.onnx", "rcnn.onnx", "transformers_model"])
def test_released_models_run_on_tiles(name):
    untiled = load_detector(RELEASED_DIRECTORY / name)
    frame = make_noisy_scene(np.random.default_rng(0), 2000)
    tiled = TiledDetector(untiled, 160)
    assert tiled.preprocess(frame).level_factors
    (detections,) = tiled.stream([frame], pictures=True)
    assert len(detections) > len(untiled(frame))
    assert detections.picture.pixels.dtype == np.uint8
