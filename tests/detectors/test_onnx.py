"""`OnnxDetector` and its runtimes."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rawdet import load_detector
from rawdet.detectors.onnx.runtimes import RUNTIMES
from rawdet.simulation.scenes import generate_scene_frame
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    REPOSITORY_ROOT,
    run_cli_expecting_error,
    run_subprocess,
)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_onnx_detector_is_thread_safe(runtime):
    detector = load_detector(REPOSITORY_ROOT / "tests/released/0.4.0/rcnn.onnx", runtime=runtime)
    frames = [generate_scene_frame(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(detector, frames * 4))
    expected_detections = [detector(frame) for frame in frames]
    for actual, expected in zip(results, expected_detections * 4, strict=True):
        assert len(actual)
        np.testing.assert_array_equal(actual.boxes, expected.boxes)


def test_onnx_detector_rejects_a_damaged_file(tmp_path):
    (tmp_path / "model.onnx").write_text("junk")
    options = ["--model", tmp_path / "model.onnx", "--output", tmp_path]
    message = run_cli_expecting_error("detect", RELEASE_0_2_DIRECTORY / "frames", *options)
    assert "model.onnx: damaged" in message


@pytest.mark.slow
def test_import_openvino_does_not_import_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('loaded')")
    code = "from rawdet.detectors.onnx.runtimes import import_openvino; import_openvino().Core()"
    assert run_subprocess([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
    plain_import = run_subprocess([sys.executable, "-c", "import openvino"], cwd=tmp_path)
    assert "loaded" in plain_import.stderr
