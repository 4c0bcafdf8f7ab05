"""ONNX export of hub models and of front-ends. Detectron2's models are tested in tests/d2."""

import numpy as np
import onnx
import pytest
import torch

from rawdet import build_frontend
from rawdet.detectors.onnx.runtimes import import_onnx_runtime
from rawdet.detectors.torch_detector import TorchDetector
from rawdet.export.exporter import OnnxExporter
from rawdet.raw.bayer import resize
from rawdet.raw.resampling import InputSize
from rawdet.simulation.scenes import generate_scene_frame
from tests.support.export_checks import (
    FRAMES_ARGUMENTS,
    FRAMES_DIRECTORY,
    SHAPE_ARGUMENTS,
    assert_dynamic_shape_parity,
    assert_fixed_shape_graph,
    assert_real_frame_parity,
    assert_same_detections,
    assert_tensorrt_compatible,
    make_blank_frame,
    make_test_frames,
)
from tests.support.helpers import run_cli, run_cli_expecting_error
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

# For tests of the network's graph: this traces much faster than the default front-end.
CURVE_ARGUMENTS = ("--frontend", "gamma")


@pytest.fixture
def onnx_path(tmp_path):
    return tmp_path / "model.onnx"


def assert_same_frontend_output(frontend, model, frames):
    session = import_onnx_runtime().InferenceSession(model)
    input_names = [graph_input.name for graph_input in session.get_inputs()]
    detector = TorchDetector([], InputSize(), "frontend", frontend, torch.device("cpu"))
    for frame in frames:
        inputs = {"image": frame.linear()[None, None], "color": frame.color()[None]}
        (actual,) = session.run(["rgb"], {name: inputs[name] for name in input_names})
        with torch.inference_mode():
            expected = detector.compute_network_inputs([detector.preprocess(frame)]).numpy()
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).max() < min(0.1, 1e-3 * (1 + np.abs(expected).max()))


@pytest.mark.parametrize("family", ["yolos", "d_fine"])
def test_dynamic_shape_export_matches_pytorch(tmp_path, onnx_path, family):
    model = save_tiny_model(tmp_path / "model", family)
    run_cli("export", model, "--output", onnx_path, *CURVE_ARGUMENTS, *FRAMES_ARGUMENTS)
    assert_dynamic_shape_parity(model, onnx_path)


@pytest.mark.parametrize("family", ["detr", "rt_detr"])
def test_fixed_shape_export_matches_pytorch(tmp_path, onnx_path, family):
    model = save_tiny_model(tmp_path / "model", family)
    options = [*CURVE_ARGUMENTS, *SHAPE_ARGUMENTS, *FRAMES_ARGUMENTS]
    run_cli("export", model, "--output", onnx_path, *options)
    assert_fixed_shape_graph(onnx_path)
    assert_same_detections(model, onnx_path, make_test_frames())


def test_default_export_matches_pytorch_on_real_frames(tmp_path, onnx_path, real_data):
    model = save_tiny_model(tmp_path / "model")
    run_cli("export", model, "--output", onnx_path)
    assert_real_frame_parity(model, onnx_path, real_data)


def test_fixed_shape_export_rejects_frames_of_another_aspect_ratio(tmp_path, onnx_path):
    model = save_tiny_model(tmp_path / "model")
    message = run_cli_expecting_error(
        "export", model, "--shape", "192x288", *FRAMES_ARGUMENTS, "--output", onnx_path
    )
    assert "frame does not match --shape 192x288" in message


def test_float16_export_keeps_the_frontend_in_float32(tmp_path, onnx_path):
    model = save_tiny_model(tmp_path / "model")
    run_cli("export", model, "--half", "--output", onnx_path, *SHAPE_ARGUMENTS, *FRAMES_ARGUMENTS)
    assert_tensorrt_compatible(onnx_path)
    graph = onnx.load(onnx_path).graph
    float16_names = {
        tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT16
    }
    consumer_names = [node.name for node in graph.node if float16_names & set(node.input)]
    assert consumer_names
    assert all(name.startswith("/network/") for name in consumer_names)


def test_frontend_only_export_matches_pytorch(onnx_path):
    run_cli("export", "--frontend-only", "--output", onnx_path)
    frames = [*make_test_frames(), make_blank_frame(2, 64), make_blank_frame(40, 2)]
    assert_same_frontend_output(build_frontend("adaptive"), onnx_path, frames)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("identity", "gamma", "erf", "yeo_johnson", "ram", "simrod")),
        ("erf", {"mu": -0.5, "sigma": 0.4}),  # on both sides of the start of erfc's tail
        ("erf", {"mu": -3.0, "sigma": 0.4}),
    ],
)
def test_traced_frontend_matches_pytorch_at_other_shapes(name, options):
    frontend = build_frontend(name, **options).eval()
    detector = TorchDetector([], InputSize(), name, frontend, torch.device("cpu"))
    exporter = OnnxExporter(detector, has_network=False)
    sample = exporter.build_validation_sample(resize(generate_scene_frame(0), (64, 96)))
    model, _ = exporter.export([sample])
    frames = [
        generate_scene_frame(7),
        resize(generate_scene_frame(8), (250, 134)),
        make_blank_frame(64, 96),
    ]
    assert_same_frontend_output(frontend, model.SerializeToString(), frames)


def test_fixed_shape_export_passes_validation_on_a_dark_frame(onnx_path):
    # Downsampling by 3 is inexact in float32, and the front-end amplifies a dark frame's errors.
    options = ["--size", 64, *SHAPE_ARGUMENTS, "--frames", FRAMES_DIRECTORY / "dark.tif"]
    run_cli("export", "--frontend-only", "--output", onnx_path, *options)
    assert_tensorrt_compatible(onnx_path)


def test_frontend_only_export_has_no_detection_outputs(tmp_path, onnx_path):
    options = ["--size", 32, *CURVE_ARGUMENTS, *SHAPE_ARGUMENTS, *FRAMES_ARGUMENTS]
    run_cli("export", "--frontend-only", "--output", onnx_path, *options)
    assert [output.name for output in onnx.load(onnx_path).graph.output] == ["rgb"]
    message = run_cli_expecting_error(
        "detect", FRAMES_DIRECTORY, "--model", onnx_path, "--output", tmp_path
    )
    assert "contains only a front-end" in message
