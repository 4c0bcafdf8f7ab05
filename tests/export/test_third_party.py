"""Joining the front-end to a third-party network, reshaping it and quantizing it."""

import json
import sys

import numpy as np
import onnx
import pytest

from rawdet import RawError, load_detector, read_raw
from rawdet.detectors.onnx.runtimes import OnnxRuntimeSession
from rawdet.export.third_party.quantization import quantize_network
from rawdet.export.third_party.reshaping import make_input_dynamic
from rawdet.raw.frame import map_points
from rawdet.simulation.camera import SimulatedCamera
from rawdet.utils.boxes import compute_pairwise_iou
from tests.detectors.third_party.test_onnx_detector import make_patch_image, read_photos
from tests.support import third_party_models as models
from tests.support.export_checks import assert_tensorrt_compatible
from tests.support.helpers import make_frame, make_mosaic, run_cli, run_cli_expecting_error

# This traces much faster than the default front-end.
CURVE_ARGUMENTS = ("--frontend", "gamma")


def run_model(model, inputs):
    session = OnnxRuntimeSession(model.SerializeToString(), specialize_shapes=False)
    names = [output.name for output in model.graph.output]
    return dict(zip(names, session.run(names, inputs), strict=True))


def make_inputs(shape, seed=0):
    return {"images": np.random.default_rng(seed).random((1, 3, *shape), np.float32)}


def convert_to_joined_opset(model):
    for index, node in enumerate(model.graph.node):
        node.name = f"node_{index}"
    return onnx.version_converter.convert_version(model, 18)


@pytest.mark.parametrize("shape", [(128, 128), (64, 160), (160, 96)])
def test_dynamic_graph_equals_one_traced_at_each_shape(shape):
    model = convert_to_joined_opset(models.build_convolutional_yolo((128, 128)))
    assert make_input_dynamic(model, (128, 128)) == 32
    expected = run_model(models.build_convolutional_yolo(shape), make_inputs(shape))
    actual = run_model(model, make_inputs(shape))
    np.testing.assert_allclose(actual["output0"], expected["output0"], atol=1e-4)


def test_quantization_keeps_the_first_stages_and_the_predictors_in_float():
    model = convert_to_joined_opset(models.build_convolutional_yolo((64, 96)))
    expected = run_model(model, make_inputs((64, 96)))["output0"]
    quantize_network(model, (make_inputs((64, 96), seed) for seed in range(1, 5)))
    float_names = {tensor.name for tensor in model.graph.initializer}
    is_float = [node.input[1] in float_names for node in model.graph.node if node.op_type == "Conv"]
    # Each of the last three stages is followed by its predictor, and the last one is reshaped.
    assert is_float == [True, True, False, True, False, True, True, True]
    errors = np.abs(run_model(model, make_inputs((64, 96)))["output0"] - expected)[0, 4:]
    assert 0 < errors.mean() < 0.005


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_model", "frontend", "options"),
    [
        (models.build_yolox, "gamma", ("--shape", "192x96")),
        (models.build_rt_detr, "adaptive", ()),
        (lambda: models.build_yolov8(input_shape=("N", 3, "H", "W")), "gamma", ("--size", 128)),
    ],
)
def test_joined_file_detects_what_the_original_does(tmp_path, build_model, frontend, options):
    path = models.save_model(tmp_path, build_model())
    joined_path = tmp_path / "joined.onnx"
    run_cli("export", path, "--output", joined_path, "--frontend", frontend, *options)
    image = make_patch_image(96, 192, (48, 24, 120, 72)).astype(np.uint16) * 8
    frame = make_frame(make_mosaic(image))
    expected = load_detector(path, frontend, 128 if "--size" in options else None)(frame)
    path.unlink()
    detector = load_detector(joined_path)
    actual = detector(frame)
    assert actual.names == expected.names == ["car"]
    np.testing.assert_allclose(actual.boxes, expected.boxes)
    np.testing.assert_allclose(actual.scores, expected.scores)

    model = onnx.load(joined_path)
    onnx.checker.check_model(model)
    mosaic = detector.preprocess(frame).resample_plan.resample()
    inputs = {
        "image": mosaic.linear()[None, None],
        "counts": frame.mosaic.astype(np.int32)[None, None],
        "levels": np.float32([*frame.black, frame.white]),
        "color": frame.color()[None],
    }
    outputs = run_model(model, inputs)
    if "boxes" in outputs:
        box = map_points(outputs["boxes"][0, :1], tuple(outputs["frame_box"]), frame.window)
        np.testing.assert_allclose(box, expected.boxes, atol=2.01)
        score = outputs["scores"].max()
    elif "output0" in outputs:
        assert outputs["frame_box"].tolist() == [0, 0, 128, 64]
        score = outputs["output0"][0, 4:].max()
    else:
        assert outputs["frame_box"].tolist() == [0, 0, 96, 48]
        score = 0.8 * outputs["output"][0, :, 5:].max()
    np.testing.assert_allclose(score, expected.scores[0], atol=0.01)

    message = run_cli_expecting_error("export", joined_path, "--output", tmp_path / "again.onnx")
    assert "is exported already" in message
    (entry,) = (entry for entry in model.metadata_props if entry.key == "rawdet")
    assert json.loads(entry.value)["format"] == 4
    entry.value = json.dumps({"format": 5})
    onnx.save(model, joined_path)
    with pytest.raises(RawError, match="upgrade rawdet"):
        load_detector(joined_path)


def build_antialiased_yolo():
    """The convolutional network behind RT-DETR's inputs and outputs."""
    model = models.build_convolutional_yolo((64, 96))
    graph = model.graph
    output_names = ("labels", "boxes", "scores")
    graph.node.extend(onnx.helper.make_node("Identity", ["output0"], [n]) for n in output_names)
    output_info = graph.output.pop()
    graph.output.extend(onnx.helper.make_value_info(n, output_info.type) for n in output_names)
    graph.input.append(
        onnx.helper.make_tensor_value_info("orig_target_sizes", onnx.TensorProto.INT64, (1, 2))
    )
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_model", "description", "shape"),
    [
        (lambda: models.build_convolutional_yolo((128, 128)), None, "400x200"),
        (build_antialiased_yolo, "family: rt-detr", "400x200"),
        (build_antialiased_yolo, "family: rt-detr", "60x80"),
    ],
)
def test_fixed_shape_joined_file_is_tensorrt_compatible(tmp_path, build_model, description, shape):
    """The export also compares the graph's resize with OpenCV's or Pillow's."""
    path = models.save_model(tmp_path, build_model(), description)
    joined_path = tmp_path / "joined.onnx"
    run_cli("export", path, "--output", joined_path, "--shape", shape, *CURVE_ARGUMENTS)
    assert_tensorrt_compatible(joined_path)
    (tmp_path / "joined.model.yaml").write_text("nms_iou: 0.3")
    with pytest.raises(RawError, match="description was fixed at export"):
        load_detector(joined_path)


def test_export_of_an_onnx_file_names_only_the_packages_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    message = run_cli_expecting_error("export", "network.onnx", "--output", "joined.onnx")
    assert "requires torch; run `pip install torch`" in message


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--size", 320), "--size 320 cannot be applied"),
        (("--int8",), "give --frames"),
        (("--frontend", "rgb"), "is LibRaw"),
    ],
)
def test_export_rejects_options_that_do_not_apply(tmp_path, options, expected_message):
    path = models.save_model(tmp_path, models.build_yolox())
    output_path = tmp_path / "joined.onnx"
    assert expected_message in run_cli_expecting_error(
        "export", path, "--output", output_path, *options
    )
    assert not output_path.exists()


@pytest.mark.slow
def test_resized_int8_yolo_finds_the_confident_objects_of_the_original(real_data, tmp_path):
    random = np.random.default_rng(0)
    frame_paths = [tmp_path / f"{index}.dng" for index in range(6)]
    for path, photo in zip(frame_paths, read_photos(real_data, 6), strict=True):
        SimulatedCamera().write_raw_file(photo, path, 0, random)
    path = real_data / "models/yolo11n.onnx"
    options = ("--size", 416, "--int8", *CURVE_ARGUMENTS, "--frames", *frame_paths)
    run_cli("export", path, "--output", tmp_path / "joined.onnx", *options)
    original = load_detector(path, "gamma")
    joined = load_detector(tmp_path / "joined.onnx")
    best_ious = []
    for frame in map(read_raw, frame_paths):
        expected = original(frame)
        iou = compute_pairwise_iou(expected.boxes[expected.scores > 0.7], joined(frame).boxes)
        best_ious += list(iou.max(1))
    assert len(best_ious) >= 5 and min(best_ious) > 0.7
