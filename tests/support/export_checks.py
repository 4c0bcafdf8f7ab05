"""Inputs and assertions that the ONNX export tests share."""

import numpy as np
import onnx
import pytest

from rawdet import RawError, load_detector, read_raw
from rawdet.detectors.onnx.runtimes import RUNTIMES, import_onnx_runtime
from rawdet.raw.bayer import crop
from rawdet.simulation.exposure import simulate_exposure
from rawdet.simulation.scenes import generate_scene_frame
from tests.support.helpers import RELEASE_0_2_DIRECTORY, make_frame
from tests.support.tensorrt_rules import find_tensorrt_violations

FRAMES_DIRECTORY = RELEASE_0_2_DIRECTORY / "frames"
FRAMES_ARGUMENTS = ("--frames", FRAMES_DIRECTORY / "dark.tif", FRAMES_DIRECTORY / "scene.dng")
SHAPE_ARGUMENTS = ("--shape", "288x192")


def make_dark_frame(ev=-7):
    return simulate_exposure(generate_scene_frame(9), np.random.default_rng(0), (2**ev,) * 3)


def make_blank_frame(height=192, width=288):
    return make_frame(np.zeros((height, width), np.uint16))


def make_test_frames():
    """Return a well-exposed, a dark and a blank frame, of the shape in `SHAPE_ARGUMENTS`."""
    return [generate_scene_frame(40), make_dark_frame(), make_blank_frame()]


def assert_same_detections(model, onnx_path, frames, runtimes=RUNTIMES):
    """Assert that the export of `model` at `onnx_path` reproduces its detections on `frames`."""
    exported_detectors = [load_detector(onnx_path, runtime=runtime) for runtime in runtimes]
    original = load_detector(model, frontend=exported_detectors[0].frontend_name)
    for frame in frames:
        expected = original(frame)
        for exported in exported_detectors:
            actual = exported(frame)
            assert abs(len(actual) - len(expected)) <= 0.1 * len(expected)
            if not frame.mosaic.any():  # scores tie on a blank frame, so rounding selects the boxes
                assert np.allclose(actual.scores[:1], expected.scores[:1], atol=0.02)
            elif len(expected):
                distances = np.abs(expected.boxes[:, None] - actual.boxes).max(2)
                assert (distances.min(1) < 0.004 * max(frame.sensor_size)).mean() >= 0.9


def assert_dynamic_shape_parity(model, onnx_path):
    """Assert parity in both runtimes, on frames of two shapes."""
    frames = [crop(generate_scene_frame(41), 0, 0, 70, 150), make_dark_frame()]
    assert_same_detections(model, onnx_path, frames)


def assert_real_frame_parity(model, onnx_path, real_data):
    """Assert parity in ONNX Runtime, on frames from four cameras and on a blank frame."""
    file_names = (
        "parked_cars.dng",
        "room/exposure_00ff.raw",
        "noisy/window.tiff",
        "pascalraw_grey/raw/2014_000004.png",
    )
    frames = [read_raw(real_data / "scenes" / file_name) for file_name in file_names]
    assert_same_detections(model, onnx_path, [*frames, make_blank_frame()], ["onnxruntime"])


def assert_tensorrt_compatible(onnx_path):
    """Assert that a graph follows the documented rules of TensorRT's ONNX parser."""
    assert find_tensorrt_violations(onnx.load(onnx_path)) == []


def assert_fixed_shape_graph(onnx_path):
    """Assert that a graph takes counts, has static shapes and rejects other aspect ratios."""
    assert_tensorrt_compatible(onnx_path)
    operators = {node.op_type for node in onnx.load(onnx_path).graph.node}
    assert not operators & {"If", "Loop", "NonZero"}
    session = import_onnx_runtime().InferenceSession(onnx_path)
    input_names = [graph_input.name for graph_input in session.get_inputs()]
    output_shapes = set()
    for frame in make_test_frames():
        inputs = {
            "counts": frame.mosaic.astype(np.int32)[None, None],
            "levels": np.array([*frame.black, frame.white], np.float32),
            "color": frame.color()[None],
        }
        (boxes,) = session.run(["boxes"], {name: inputs[name] for name in input_names})
        output_shapes.add(boxes.shape)
    assert len(output_shapes) == 1
    with pytest.raises(RawError, match="aspect ratio of a 100×190 frame does not match"):
        load_detector(onnx_path)(crop(generate_scene_frame(1), 0, 0, 100, 190))
