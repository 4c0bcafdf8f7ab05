"""The `Detector` base class: accepted inputs, `Detections` and `stream`."""

import copy
import itertools
import re
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import rawdet
from rawdet import RawError, Sensor, load_detector, read_raw
from rawdet.simulation.scenes import generate_scene_frame
from tests.support.helpers import RELEASE_0_2_DIRECTORY, REPOSITORY_ROOT

MODEL_PATH = RELEASE_0_2_DIRECTORY / "adaptive.onnx"
SCENE_PATH = RELEASE_0_2_DIRECTORY / "frames/scene.dng"
SENSOR = Sensor("RGGB", 128, 4095)


@pytest.fixture(scope="module")
def shared_detector():
    return load_detector(MODEL_PATH)


@pytest.fixture
def detector(shared_detector):
    """A shallow copy, so that a test can set `batch_size` without loading the model again."""
    return copy.copy(shared_detector)


def test_detections_are_sorted_named_and_indexable(detector):
    detections = detector(SCENE_PATH)
    class_names = ["person", "bicycle", "car"]
    assert detections.names == [class_names[index] for index in detections.classes] != []
    assert (np.diff(detections.scores) <= 0).all()
    assert detections[detections.scores > detections.scores[2]].names == detections.names[:2]
    assert detections[1].boxes.shape == (1, 4)


def test_detect_gives_the_same_boxes_for_every_input_type(detector):
    frame = read_raw(SCENE_PATH)
    expected = detector(str(SCENE_PATH))
    assert len(expected)
    sensor = {"layout": "RGGB", "black": 128, "white": 4095}
    sensor |= {"white_balance": frame.white_balance, "color_matrix": frame.color_matrix}
    dump_sensor = sensor | {"width": 288, "height": 192, "packing": "uint16"}
    tensor = torch.from_numpy(frame.mosaic.astype(np.float32)).requires_grad_()
    for arguments in (
        [SCENE_PATH.read_bytes()],
        [frame],
        [frame.mosaic, sensor],
        [tensor[None], sensor],
        [memoryview(frame.mosaic.tobytes()), dump_sensor],
    ):
        np.testing.assert_allclose(detector(*arguments).boxes, expected.boxes, atol=1e-3)
    mosaic_path = RELEASE_0_2_DIRECTORY / "frames/dark.tif"
    actual = detector(mosaic_path.read_bytes(), mosaic_path.with_name("sensor.yaml"))
    np.testing.assert_array_equal(actual.boxes, detector(mosaic_path).boxes)


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        (np.zeros((40, 60, 3), np.uint8), r"shape of a color image, \(40, 60, 3\)"),
        (torch.zeros(1, 3, 40, 60), r"shape of a color image, \(1, 3, 40, 60\)"),
        (np.zeros((40, 60)), "requires a sensor config"),
        (Image.new("RGB", (9, 9)), "source must be .* got Image"),
        ([SCENE_PATH], "pass multiple frames to `stream`"),
        (RELEASE_0_2_DIRECTORY, "is a directory"),
        (b"\xff\xd8\xff" + bytes(99), "the bytes: is a JPEG"),
        (bytes(99), "the bytes: .*sensor"),
    ],
    ids=["rgb_array", "rgb_tensor", "no_sensor", "pillow", "list", "directory", "jpeg", "dump"],
)
def test_detect_rejects_invalid_input(detector, source, expected_message):
    with pytest.raises(RawError, match=expected_message):
        detector(source)


def test_stream_rejects_a_single_path(detector):
    with pytest.raises(RawError, match="sources must be a list or an iterator, got str"):
        detector.stream(str(SCENE_PATH))


def test_stream_does_not_prefetch_a_live_source(detector):
    detector.batch_size = 4
    requested_indices = []

    def generate_frames():
        for index in itertools.count():
            requested_indices.append(index)
            yield SCENE_PATH

    for index, _ in zip(range(3), detector.stream(generate_frames()), strict=False):
        assert requested_indices[-1] == index


def test_stream_copies_a_reused_buffer(detector):
    mosaics = [generate_scene_frame(seed).mosaic for seed in range(4)]

    class ReusedBufferSource:
        def __len__(self):
            return len(mosaics)

        def __iter__(self):
            buffer = np.empty_like(mosaics[0])
            for mosaic in mosaics:
                buffer[:] = mosaic
                yield buffer

    for actual, mosaic in zip(detector.stream(ReusedBufferSource(), SENSOR), mosaics, strict=True):
        np.testing.assert_array_equal(actual.boxes, detector(mosaic, SENSOR).boxes)


@pytest.mark.parametrize("make_iterable", [list, iter])
def test_stream_raises_at_the_position_of_an_invalid_frame(detector, tmp_path, make_iterable):
    detector.batch_size = 4
    thread_count = threading.active_count()
    paths = [SCENE_PATH] * 6 + [tmp_path / "missing.dng"] + [SCENE_PATH] * 9
    results = []
    with pytest.raises(RawError, match=r"frame 6: .*missing\.dng") as error:
        results.extend(detector.stream(make_iterable(paths)))
    assert len(results) == 6
    assert error.value.position == 6
    assert threading.active_count() == thread_count


@pytest.mark.parametrize("is_live", [True, False])
def test_stream_yields_the_frames_before_a_source_error(detector, is_live):
    class FailingSource:
        def __len__(self):
            return 6

        def __iter__(self):
            yield from [SCENE_PATH] * 3
            raise RawError("camera disconnected")

    detector.batch_size = 2
    results = []
    with pytest.raises(RawError, match="frame 3: camera disconnected"):
        results.extend(detector.stream(iter(FailingSource()) if is_live else FailingSource()))
    assert len(results) == 3


def test_stream_leaves_no_thread_when_abandoned(detector):
    initial_threads = set(threading.enumerate())
    for _ in detector.stream([SCENE_PATH] * 99):
        break
    assert set(threading.enumerate()) == initial_threads
    suspended_stream = detector.stream([SCENE_PATH] * 99)
    next(suspended_stream)
    for thread in set(threading.enumerate()) - initial_threads:
        thread.join(20)
    assert set(threading.enumerate()) == initial_threads


@pytest.mark.slow
@pytest.mark.parametrize("make_iterable", [list, iter])
def test_stream_uses_constant_memory(make_iterable):
    detector = load_detector(MODEL_PATH, size=32)
    mosaic = read_raw(SCENE_PATH).mosaic[:48, :64]
    allocated_bytes = []
    for index, _ in enumerate(detector.stream(make_iterable([mosaic] * 510), SENSOR)):
        if index == 10:
            tracemalloc.start()
        if index in (60, 500):
            allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert allocated_bytes[1] < allocated_bytes[0] + 20 * mosaic.nbytes


@pytest.mark.slow
def test_documented_tracking_example_tracks_the_top_detection(detector, monkeypatch):
    page = (REPOSITORY_ROOT / "docs/detecting.md").read_text(encoding="utf-8")
    code_blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (code,) = [block for block in code_blocks if "supervision" in block]
    monkeypatch.setattr(rawdet, "load_detector", lambda: detector)
    namespace = {"frames": [SCENE_PATH] * 3}
    exec(code, namespace)
    tracked = namespace["tracked"]
    np.testing.assert_allclose(tracked.xyxy[tracked.tracker_id == 0], detector(SCENE_PATH)[0].boxes)
