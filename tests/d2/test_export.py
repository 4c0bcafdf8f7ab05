"""ONNX export of Detectron2's R-CNN and RetinaNet."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from detectron2.modeling import RetinaNet

from rawdet import load_detector
from rawdet.d2 import RawPredictor
from rawdet.d2.config import load_config
from rawdet.d2.engine.predictor import get_architecture
from rawdet.detectors.onnx.detector import OnnxDetector
from rawdet.detectors.torch_detector import Architecture
from rawdet.export.tracing import PROBE_OUTPUT_NAMES, ExportModel
from rawdet.export.validation import INT8_NMS_TOLERANCE
from rawdet.raw.bayer import crop, resize
from rawdet.simulation.scenes import generate_scene_frame
from rawdet.utils.boxes import compute_pairwise_iou
from tests.support.export_checks import (
    FRAMES_ARGUMENTS,
    SHAPE_ARGUMENTS,
    assert_dynamic_shape_parity,
    assert_fixed_shape_graph,
    assert_real_frame_parity,
    assert_same_detections,
    assert_tensorrt_compatible,
    make_blank_frame,
    make_dark_frame,
    make_test_frames,
)
from tests.support.helpers import (
    NARROW_RESNET_OVERRIDES,
    RELEASE_0_2_DIRECTORY,
    TINY_MODEL_OVERRIDES,
    make_frame,
    run_cli,
    run_cli_expecting_error,
    write_toy_dataset,
)

ADAPTIVE_RUN = RELEASE_0_2_DIRECTORY / "adaptive"
CURVE_RUN = RELEASE_0_2_DIRECTORY / "yeo_johnson"
RGB_RUN = RELEASE_0_2_DIRECTORY / "rgb"
RETINANET_CONFIG = "COCO-Detection/retinanet_R_50_FPN_1x.yaml"
SMALL_SIZE_ARGUMENTS = ("--size", 96)


@pytest.fixture
def onnx_path(tmp_path):
    return tmp_path / "model.onnx"


def set_data_directories(monkeypatch, directory):
    monkeypatch.setenv("RAWDET_CACHE", str(directory / "cache"))
    monkeypatch.setenv("DETECTRON2_DATASETS", str(directory / "datasets"))


@pytest.fixture(scope="module")
def adaptive_onnx_path(tmp_path_factory):
    """The dynamic-shape export of `ADAPTIVE_RUN`."""
    directory = tmp_path_factory.mktemp("adaptive_export")
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_data_directories(monkeypatch, directory)
        run_cli("export", ADAPTIVE_RUN, "--output", directory / "model.onnx", *FRAMES_ARGUMENTS)
    return directory / "model.onnx"


@pytest.fixture(scope="module")
def retinanet_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("retinanet")
    overrides = (
        "MODEL.RETINANET.NUM_CONVS 1 MODEL.RETINANET.SCORE_THRESH_TEST 0 SOLVER.MAX_ITER 1 "
        "SOLVER.IMS_PER_BATCH 1 DATALOADER.NUM_WORKERS 0 DATASETS.TRAIN toy_train SEED 0 "
        "DATASETS.TEST () INPUT.MIN_SIZE_TRAIN 64 INPUT.MIN_SIZE_TEST 96 "
        "MODEL.FRONTEND.NAME adaptive MODEL.PIXEL_STD [60.0,60.0,60.0]"
    ).split()
    overrides += [*NARROW_RESNET_OVERRIDES, "MODEL.WEIGHTS", "", "OUTPUT_DIR", directory / "run"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_data_directories(monkeypatch, directory)
        write_toy_dataset()
        run_cli("train", "--config-file", RETINANET_CONFIG, *overrides)
    scale_score_weights(directory / "run", 5)
    return directory / "run"


def scale_score_weights(run_directory, factor):
    """Spread the scores of a barely trained model, so that rounding does not decide their order."""
    checkpoint = torch.load(run_directory / "model_final.pth")
    for key, tensor in checkpoint["model"].items():
        if key.endswith(("objectness_logits.weight", "cls_score.weight")):
            tensor *= factor
    torch.save(checkpoint, run_directory / "model_final.pth")


def train_rcnn(run_directory, frontend, *overrides):
    write_toy_dataset()
    defaults = [*TINY_MODEL_OVERRIDES, "MODEL.FRONTEND.NAME", frontend, "OUTPUT_DIR", run_directory]
    defaults += ["DATASETS.TEST", "()", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0]
    run_cli("train", "--config-file", "quick", *defaults, *overrides)
    scale_score_weights(run_directory, 30)
    return run_directory


def copy_run_with_score_threshold(source_directory, run_directory, threshold):
    shutil.copytree(source_directory, run_directory)
    config_path = run_directory / "config.yaml"
    config_text = config_path.read_text()
    config_path.write_text(config_text.replace("THRESH_TEST: 0.05", f"THRESH_TEST: {threshold}"))
    return run_directory


@pytest.mark.parametrize(
    ("frontend", "overrides"),
    [("", []), ("simrod", []), ("adaptive", ["MODEL.FRONTEND.OPTIONS.denoise_luma", True])],
)
def test_bgr_rcnn_export_matches_pytorch(tmp_path, onnx_path, frontend, overrides):
    run_directory = train_rcnn(tmp_path / "run", frontend, "INPUT.FORMAT", "BGR", *overrides)
    run_cli("export", run_directory, "--output", onnx_path)
    original = RawPredictor(run_directory)
    exported = OnnxDetector(onnx_path)
    assert exported.class_names == ["person", "bicycle", "car"]
    frames = [generate_scene_frame(7), resize(generate_scene_frame(8), (250, 134))]
    if frontend == "adaptive":  # the trace used a bright frame, which skips the luma denoiser
        frames.append(make_dark_frame())
    for frame in frames:
        expected = original.detect(frame)
        actual = exported.detect(frame)
        assert len(actual.boxes) == len(expected.boxes) > 0
        distances = np.abs(expected.boxes[:, None] - actual.boxes).max(2)
        assert (distances.min(1) < 0.1).mean() >= 0.9
    assert np.isfinite(exported.detect(make_blank_frame(64, 96)).boxes).all()


def test_rcnn_export_matches_pytorch_on_real_frames(real_data, adaptive_onnx_path):
    assert_real_frame_parity(ADAPTIVE_RUN, adaptive_onnx_path, real_data)


def test_image_output_matches_pytorch_at_every_size(adaptive_onnx_path):
    output_names = [output.name for output in onnx.load(adaptive_onnx_path).graph.output]
    assert output_names == ["boxes", "scores", "classes", "picture"]
    original = load_detector(ADAPTIVE_RUN, size=0)
    exported = load_detector(adaptive_onnx_path, size=0)
    dark_frame = make_dark_frame(ev=-5)
    for width in range(130, 288, 6):
        frame = crop(dark_frame, 0, 0, width, width // 4 * 2)
        expected = original.render_network_input(original.preprocess(frame)).pixels
        actual = exported.render_network_input(exported.preprocess(frame)).pixels
        assert np.abs(expected.astype(int) - actual).max() <= 1


def test_openvino_matches_pytorch_across_shape_changes(tmp_path, onnx_path):
    run_directory = train_rcnn(tmp_path / "run", "gamma", "INPUT.MIN_SIZE_TEST", 0)
    run_cli("export", run_directory, "--output", onnx_path)
    original = RawPredictor(run_directory)
    exported = OnnxDetector(onnx_path, runtime="openvino")
    for width in (128, 100, 96, 64):
        frame = make_frame(generate_scene_frame(1).mosaic[:64, :width])
        expected = original.detect(frame)
        assert np.allclose(exported.detect(frame).scores[:10], expected.scores[:10], atol=1e-4)


def test_fixed_shape_rcnn_export_matches_pytorch(onnx_path):
    run_cli("export", ADAPTIVE_RUN, "--output", onnx_path, *SHAPE_ARGUMENTS, *FRAMES_ARGUMENTS)
    assert_fixed_shape_graph(onnx_path)
    assert_same_detections(ADAPTIVE_RUN, onnx_path, make_test_frames())


def test_dynamic_shape_retinanet_export_matches_pytorch(retinanet_run, onnx_path):
    run_cli("export", retinanet_run, "--output", onnx_path, *FRAMES_ARGUMENTS)
    assert_dynamic_shape_parity(retinanet_run, onnx_path)


def test_fixed_shape_retinanet_export_matches_pytorch(retinanet_run, onnx_path):
    run_cli("export", retinanet_run, "--output", onnx_path, *SHAPE_ARGUMENTS, *FRAMES_ARGUMENTS)
    assert_fixed_shape_graph(onnx_path)
    assert_same_detections(retinanet_run, onnx_path, [generate_scene_frame(40), make_dark_frame()])


def test_retinanet_subclass_is_exported_as_retinanet():
    class CustomRetinaNet(RetinaNet):
        pass

    cfg = load_config(RETINANET_CONFIG, NARROW_RESNET_OVERRIDES)
    assert get_architecture(CustomRetinaNet(cfg)) is Architecture.RETINANET


@pytest.mark.parametrize(
    ("module_path", "method_name"),
    [
        ("proposal_generator", "predict_proposals"),
        ("roi_heads", "_forward_box"),
        ("roi_heads.box_predictor", "predict_probs"),
    ],
)
def test_rcnn_subclass_is_traced_only_if_it_overrides_inference(module_path, method_name):
    model = load_detector(RGB_RUN).model
    module = model.get_submodule(module_path)
    subclass = type("Custom", (type(module),), {})
    module.__class__ = subclass
    assert get_architecture(model) is Architecture.FASTER_RCNN
    setattr(subclass, method_name, lambda *_: None)
    assert get_architecture(model) is Architecture.OTHER_RCNN


def test_exported_rcnn_returns_no_boxes_for_a_blank_frame(tmp_path, onnx_path):
    run_directory = copy_run_with_score_threshold(RGB_RUN, tmp_path / "run", 0.5)
    run_cli("export", run_directory, "--output", onnx_path)
    for detector in (RawPredictor(run_directory), OnnxDetector(onnx_path)):
        assert detector.detect(make_blank_frame(64, 96)).boxes.shape == (0, 4)


def test_export_rejects_a_model_without_detections(tmp_path, onnx_path):
    run_directory = copy_run_with_score_threshold(CURVE_RUN, tmp_path / "run", 1.0)
    message = run_cli_expecting_error("export", run_directory, "--size", 32, "--output", onnx_path)
    assert "finds only 0 objects" in message
    assert not onnx_path.exists()


def test_lookup_table_export_rejects_the_adaptive_frontend(tmp_path):
    message = run_cli_expecting_error("export", ADAPTIVE_RUN, "--output", tmp_path / "curve.csv")
    assert "no lookup table" in message
    assert not (tmp_path / "curve.csv").exists()


@pytest.mark.parametrize(
    ("output_name", "expected_message"),
    [
        ("boxes", "agrees with PyTorch on only"),
        *[(name, f"{name} differs from PyTorch's") for name in PROBE_OUTPUT_NAMES],
    ],
)
def test_export_writes_no_file_if_validation_fails(
    tmp_path, monkeypatch, output_name, expected_message
):
    original_forward = ExportModel.forward

    def forward_with_traced_offset(*arguments):
        outputs = original_forward(*arguments)
        outputs[output_name] = outputs[output_name] + float(torch.jit.is_tracing())
        return outputs

    monkeypatch.setattr(ExportModel, "forward", forward_with_traced_offset)
    onnx_path = tmp_path / "output/model.onnx"
    options = [*SMALL_SIZE_ARGUMENTS, *FRAMES_ARGUMENTS]
    message = run_cli_expecting_error("export", CURVE_RUN, "--output", onnx_path, *options)
    assert "model.onnx: not written" in message
    assert expected_message in message
    assert not list(onnx_path.parent.iterdir())


def test_float16_export_rejects_activations_that_could_overflow(onnx_path, monkeypatch):
    monkeypatch.setattr("rawdet.export.quantization.float16._MAX_ACTIVATION", 1)
    options = ["--half", *SMALL_SIZE_ARGUMENTS, *FRAMES_ARGUMENTS]
    message = run_cli_expecting_error("export", CURVE_RUN, "--output", onnx_path, *options)
    assert "expected at most 1 to avoid float16 overflow" in message


def test_int8_export_rejects_a_graph_without_network_layers(onnx_path, monkeypatch):
    monkeypatch.setattr("rawdet.export.quantization.node_selection.NETWORK_SCOPE", "/nothing/")
    options = ["--int8", *SMALL_SIZE_ARGUMENTS, *FRAMES_ARGUMENTS]
    message = run_cli_expecting_error("export", CURVE_RUN, "--output", onnx_path, *options)
    assert "no layer that --int8 supports" in message


def test_fixed_shape_int8_export_is_signed_and_matches_pytorch(onnx_path):
    options = ["--int8", *SHAPE_ARGUMENTS, *FRAMES_ARGUMENTS]
    run_cli("export", ADAPTIVE_RUN, "--output", onnx_path, *options)
    assert_tensorrt_compatible(onnx_path)
    graph = onnx.load(onnx_path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [
        constants[node.input[2]]
        for node in graph.node
        if node.op_type in ("QuantizeLinear", "DequantizeLinear")
    ]
    assert zero_points
    assert all(point.dtype == np.int8 and not point.any() for point in zero_points)

    original = load_detector(ADAPTIVE_RUN)
    exported = load_detector(onnx_path)
    tolerance = INT8_NMS_TOLERANCE
    is_matched = []
    for frame in map(generate_scene_frame, range(40, 44)):  # not among the calibration frames
        expected = original(frame)
        expected = expected[expected.scores >= tolerance.min_score]
        actual = exported(frame)
        matches = compute_pairwise_iou(expected.boxes, actual.boxes) >= tolerance.min_iou
        matches &= expected.classes[:, None] == actual.classes
        matches &= np.abs(expected.scores[:, None] - actual.scores) <= tolerance.max_score_error
        is_matched.extend(matches.any(1))
    assert len(is_matched) >= 20
    assert np.mean(is_matched) >= tolerance.min_match_fraction
