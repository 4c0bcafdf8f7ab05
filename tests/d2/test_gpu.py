"""The GPU code paths. Tests that require a GPU are skipped without one."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rawdet import load_detector
from rawdet.d2 import Trainer
from rawdet.d2.config import load_config
from rawdet.d2.modeling.optimization import compile_for_training
from rawdet.detectors.onnx.runtimes import has_cuda_provider
from rawdet.detectors.uploads import normalize_counts, upload_array
from rawdet.simulation.scenes import generate_scene_frame
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    TINY_MODEL_OVERRIDES,
    make_frame,
    read_metrics_json,
    run_cli,
    write_toy_dataset,
)
from tests.support.tiny_models import save_tiny_model

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
RCNN_RUN_DIRECTORY = RELEASE_0_2_DIRECTORY / "adaptive"


def assert_similar_boxes(actual, expected, max_error_pixels):
    """Check the median distance from the top half of `expected` to the nearest actual boxes."""
    top_detections = expected[: len(expected) // 2]
    assert len(top_detections)
    errors = np.abs(top_detections.boxes[:, None] - actual.boxes).max(2).min(1)
    assert np.median(errors) < max_error_pixels


@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda", marks=requires_gpu)])
@given(st.integers(2, 9), st.integers(2, 9), st.sampled_from([np.uint16, np.float32]))
def test_normalize_counts_matches_numpy(device_name, height, width, dtype):
    counts = np.random.default_rng(width).integers(0, 2**16, (height, width)).astype(dtype)
    frame = make_frame(counts[:, ::-1], (10, 20, 30, 40), 65535)
    device = torch.device(device_name)
    levels = upload_array(np.array([*frame.black, frame.white], np.float32), device)
    actual = normalize_counts(upload_array(frame.mosaic, device), levels)
    assert np.allclose(actual.cpu(), frame.linear(), atol=1e-7)


def test_compilation_preserves_loss_and_checkpoint_keys(tmp_path):
    write_toy_dataset()

    def train_one_step(run_directory, is_compiled):
        torch.manual_seed(0)
        overrides = [*TINY_MODEL_OVERRIDES, "OUTPUT_DIR", run_directory]
        overrides += "SOLVER.MAX_ITER 1 MODEL.DEVICE cpu".split()
        trainer = Trainer(load_config("raw_yj", overrides), evaluate=False)
        if is_compiled:
            compile_for_training(trainer.model, backend="eager", fullgraph=True)
        trainer.train()
        return read_metrics_json(run_directory)[0]["total_loss"], list(trainer.model.state_dict())

    expected_loss, expected_keys = train_one_step(tmp_path / "eager", is_compiled=False)
    actual_loss, actual_keys = train_one_step(tmp_path / "compiled", is_compiled=True)
    assert actual_loss == pytest.approx(expected_loss, rel=1e-4)
    assert actual_keys == expected_keys


@requires_gpu
@pytest.mark.parametrize(
    ("model_type", "max_error_pixels"), [("rcnn", 1), ("hub", 1), ("bfloat16", 4)]
)
def test_gpu_detections_match_cpu(tmp_path, model_type, max_error_pixels):
    model_path = RCNN_RUN_DIRECTORY if model_type == "rcnn" else save_tiny_model(tmp_path)
    frames = [generate_scene_frame(seed) for seed in range(5)]
    gpu_detector = load_detector(model_path, device="cuda", bfloat16=model_type == "bfloat16")
    cpu_detector = load_detector(model_path, device="cpu")
    for actual, expected in zip(
        gpu_detector.stream(frames), cpu_detector.stream(frames), strict=True
    ):
        assert_similar_boxes(actual, expected, max_error_pixels)


@requires_gpu
def test_frontend_does_not_synchronize_with_gpu(tmp_path):
    detector = load_detector(save_tiny_model(tmp_path), device="cuda")
    frames = [detector.preprocess(generate_scene_frame(1))]
    detector.compute_network_inputs(frames)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert detector.compute_network_inputs(frames).is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


@requires_gpu
@pytest.mark.parametrize("config_name", ["raw_yj", "detr"])
def test_compiled_mixed_precision_run_loads_on_cpu(tmp_path, config_name):
    dataset_directory = write_toy_dataset()
    run_directory = tmp_path / "run"
    overrides = [*TINY_MODEL_OVERRIDES, "SOLVER.AMP.ENABLED", True, "MODEL.COMPILE", True]
    if config_name == "detr":
        overrides += ["MODEL.WEIGHTS", save_tiny_model(tmp_path / "model")]
    run_cli("train", "--config-file", config_name, "--output", run_directory, *overrides)
    assert np.isfinite(read_metrics_json(run_directory)[0]["total_loss"])
    detections = load_detector(run_directory, device="cpu")(dataset_directory / "raw/0.dng")
    assert np.isfinite(detections.boxes).all()


@pytest.mark.skipif(not has_cuda_provider(), reason="ONNX Runtime has no CUDA provider")
def test_onnx_cuda_provider_matches_cpu(tmp_path):
    onnx_path = tmp_path / "model.onnx"
    run_cli("export", RCNN_RUN_DIRECTORY, "--output", onnx_path)
    expected = load_detector(onnx_path, device="cpu")(generate_scene_frame(1))
    actual = load_detector(onnx_path, device="cuda")(generate_scene_frame(1))
    assert_similar_boxes(actual, expected, 1)
