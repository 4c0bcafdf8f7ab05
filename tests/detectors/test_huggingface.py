"""Hub models: parity with transformers, resizing, and the validation of model directories."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from rawdet import RawError, load_detector
from rawdet.detectors.huggingface.preprocessor import HubPreprocessor
from rawdet.raw.bayer import resize
from rawdet.raw.frame import map_points
from rawdet.simulation.scenes import generate_scene_frame
from rawdet.utils.torch_utils import has_fast_bfloat16, resolve_device
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    read_csv_rows,
    run_cli,
    run_cli_expecting_error,
    run_subprocess,
    write_toy_dataset,
)
from tests.support.tiny_models import MODEL_FAMILIES, TINY_MODEL_CLASS_NAMES, save_tiny_model

FRAMES_DIRECTORY = RELEASE_0_2_DIRECTORY / "frames"


@pytest.fixture(scope="module")
def default_detector():
    return load_detector()


@pytest.fixture(scope="module")
def tiny_detr_directory(tmp_path_factory):
    """A tiny DETR. A test that modifies it must copy it first."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny_detr"))


def build_pipeline(model):
    pipeline = transformers.pipeline("object-detection", str(model), device="cpu")
    pipeline._get_bounding_box = lambda box: box.tolist()  # the default truncates to integers
    return pipeline


def assert_same_as_pipeline(detections, pipeline, min_score=0.05):
    """Assert that `pipeline` gives `detections` for the network input that they include."""
    actual = detections[detections.scores > min_score]
    image = Image.fromarray(actual.picture.pixels)
    expected = pipeline(image, threshold=min_score)
    image_boxes = [entry["box"] for entry in expected]
    expected_boxes = map_points(image_boxes, (0, 0, *image.size), actual.picture.window)
    expected_boxes = expected_boxes.clip(0, actual.sensor_size[::-1] * 2)
    assert len(actual) == len(expected) > 2
    assert np.ptp(expected_boxes, axis=0).max() > 5
    pixel_values = pipeline.image_processor(image, return_tensors="pt")["pixel_values"]
    sensor_to_model = np.tile(np.divide(pixel_values.shape[:1:-1], actual.sensor_size[::-1]), 2)
    matches = np.abs((expected_boxes[:, None] - actual.boxes) * sensor_to_model).max(2) < 0.5
    matches &= np.abs(np.array([[entry["score"]] for entry in expected]) - actual.scores) < 2e-3
    matches &= np.array([[entry["label"]] for entry in expected]) == actual.names
    assert matches.any(0).all()
    assert matches.any(1).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_hub_detector_matches_the_transformers_pipeline(tmp_path, family):
    detector = load_detector(save_tiny_model(tmp_path, family))
    assert detector.class_names == TINY_MODEL_CLASS_NAMES
    frames = [
        generate_scene_frame(0),
        resize(generate_scene_frame(1), (60, 44)),
        resize(generate_scene_frame(2), (100, 400)),
    ]
    pipeline = build_pipeline(tmp_path)
    for detections in detector.stream(frames, pictures=True):
        assert_same_as_pipeline(detections, pipeline)
    # The comparison is meaningful only if the boxes depend on the frame.
    first = detector(frames[0])
    second = detector(generate_scene_frame(3))
    assert len(first) != len(second) or np.abs(first.boxes - second.boxes).max() > 1


@pytest.mark.parametrize(
    ("family", "size", "mosaic_shape", "network_shape"),
    [
        ("detr", None, (96, 144), (96, 144)),
        ("detr", 0, (192, 288), (192, 288)),
        ("detr", 64, (64, 96), (64, 96)),
        ("detr", 400, (192, 288), (400, 600)),
        ("yolos", 110, (110, 164), (112, 160)),
        ("rt_detr", None, (96, 144), (96, 96)),
        ("rt_detr", 250, (192, 288), (256, 256)),
    ],
)
def test_hub_detector_downsamples_before_the_frontend_and_upsamples_after(
    tmp_path, family, size, mosaic_shape, network_shape
):
    detector = load_detector(save_tiny_model(tmp_path, family), size=size)
    shapes = []
    detector.frontend.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[2:]))
    detector.model.register_forward_pre_hook(
        lambda _, __, kwargs: shapes.append(kwargs["pixel_values"].shape[2:]), with_kwargs=True
    )
    detector(generate_scene_frame(0))
    assert shapes == [mosaic_shape, network_shape]


@pytest.mark.parametrize(
    ("processor_class", "options"),
    [
        ("Detr", {"size": {"shortest_edge": 96, "longest_edge": 160}}),
        ("Yolos", {"size": {"shortest_edge": 100, "longest_edge": 170}}),
        ("RTDetr", {"size": {"height": 64, "width": 96}}),
        ("RTDetr", {"size": {"max_height": 64, "max_width": 96}}),
        ("RTDetr", {"do_resize": False}),
    ],
)
def test_resize_rule_matches_the_image_processor(processor_class, options):
    processor = getattr(transformers, f"{processor_class}ImageProcessor")(**options)
    model = SimpleNamespace(config=transformers.PreTrainedConfig())
    rule = HubPreprocessor(model, processor).resize_rule
    random_shapes = np.random.default_rng(0).integers(40, 240, (100, 2)).tolist()
    for shape in [*random_shapes, (96, 96), (150, 100), (100, 150)]:
        pixels = processor(torch.zeros(3, *shape, dtype=torch.uint8))["pixel_values"][0]
        assert rule.get_output_shape(*shape) == pixels.shape[1:]


def test_unknown_resize_rule_falls_back_to_the_image_processor():
    class FixedWidthProcessor(transformers.DetrImageProcessor):
        def resize(self, image, **_):
            return image[..., :20]

    processor = FixedWidthProcessor(size={"shortest_edge": 96, "longest_edge": 160})
    model = SimpleNamespace(config=transformers.PreTrainedConfig(), dtype=torch.float32)
    preprocessor = HubPreprocessor(model, processor)
    assert preprocessor.resize_rule is None
    assert preprocessor.get_resized_shape(50, 70) == (50, 20)
    assert preprocessor.preprocess_float([torch.zeros(1, 3, 50, 70)]).shape == (1, 3, 50, 20)


@pytest.mark.slow
@pytest.mark.network
def test_default_model_detects_real_cars_as_the_pipeline_does(real_data, default_detector):
    paths = [real_data / "scenes/parked_cars.dng", real_data / "scenes/drive/1399381513632951.png"]
    parked, driving = default_detector.stream(paths, pictures=True)
    assert parked[parked.scores > 0.9].names.count("car") >= 8
    assert driving[driving.scores > 0.9].names.count("car") >= 3
    assert_same_as_pipeline(parked, build_pipeline("facebook/detr-resnet-50"), min_score=0.5)


@pytest.mark.slow
@pytest.mark.network
def test_default_model_reaches_40_ap_on_real_pascalraw_frames(real_data, tmp_path):
    run_cli("eval", real_data / "scenes/pascalraw_grey", "--size", 320, "--output", tmp_path)
    (row,) = read_csv_rows(tmp_path / "results.csv")
    assert float(row["AP_low"]) < float(row["AP"]) < float(row["AP_high"])
    assert float(row["AP"]) >= 40


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.skipif(not has_fast_bfloat16(resolve_device(None)), reason="bfloat16 is emulated")
def test_default_model_gives_the_same_boxes_in_bfloat16(real_data, default_detector):
    path = real_data / "scenes/drive/1399381513632951.png"
    expected = default_detector(path)
    expected = expected[expected.scores > 0.99]
    actual = load_detector(bfloat16=True)(path)
    assert len(expected) > 3
    assert np.abs(expected.boxes[:, None] - actual.boxes).max(2).min(1).max() < 4


@pytest.mark.slow
@pytest.mark.network
def test_cached_model_loads_offline(default_detector, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_detector().class_names == default_detector.class_names


def test_uncached_model_gives_an_error_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    message = run_cli_expecting_error("detect", FRAMES_DIRECTORY, "--output", tmp_path / "output")
    assert "hf://facebook/detr-resnet-50: cannot be downloaded" in message
    assert "its path" in message


def run_cli_without_packages(packages, *commands):
    """Run each argument list in `commands` in one process, which cannot import `packages`."""
    argument_lists = [list(map(str, arguments)) for arguments in commands]
    code = f"""
import sys
class ImportBlocker:
    def find_spec(self, name, *_):
        if name in {packages!r}:
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, ImportBlocker())
from rawdet.cli import main
for arguments in {argument_lists!r}:
    main(arguments)"""
    return run_subprocess([sys.executable, "-c", code])


@pytest.mark.slow
def test_hub_model_runs_without_detectron2(tmp_path, tiny_detr_directory):
    result = run_cli_without_packages(
        ("detectron2", "fvcore", "pycocotools"),
        [
            "detect",
            FRAMES_DIRECTORY,
            "--model",
            tiny_detr_directory,
            "--output",
            tmp_path / "detect",
        ],
        [
            "eval",
            write_toy_dataset(),
            "--model",
            tiny_detr_directory,
            "--output",
            tmp_path / "eval",
        ],
    )
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    assert (tmp_path / "eval/results.csv").is_file()


@pytest.mark.slow
def test_missing_package_error_says_how_to_install_it(tmp_path, tiny_detr_directory):
    for packages, model, remedy in (
        (("detectron2", "fvcore", "pycocotools"), "coco", "install.md"),
        (("torch",), tiny_detr_directory, "[hub]"),
    ):
        result = run_cli_without_packages(
            packages, ["detect", FRAMES_DIRECTORY, "--model", model, "--output", tmp_path]
        )
        assert result.returncode
        assert result.stderr.count("\n") == 1
        assert remedy in result.stderr


def update_config(directory, **changes):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | changes))


def test_load_detector_never_runs_remote_code(tmp_path, tiny_detr_directory):
    directory = shutil.copytree(tiny_detr_directory, tmp_path / "model")
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    update_config(
        directory, auto_map={"AutoConfig": "custom.A", "AutoModelForObjectDetection": "custom.B"}
    )
    assert load_detector(directory).class_names == TINY_MODEL_CLASS_NAMES
    for changes in ({"_attn_implementation": {"": "someone/kernel"}}, {"model_type": "custom"}):
        update_config(directory, **{"_attn_implementation": None} | changes)
        with pytest.raises(RawError, match="needs code from the hub"):
            load_detector(directory)
    assert not (tmp_path / "ran").exists()


def test_detect_rejects_invalid_model_directories(tmp_path, tiny_detr_directory):
    expected_messages = {
        "classifier": "'resnet' model, not an object detector",
        "headless": "lacks 2 of the detector's weights",
        "pickled": "has no model.safetensors",
        "truncated": "truncated: transformers cannot load it",
        "no_processor": "has no preprocessor_config.json",
    }
    for name in expected_messages:
        shutil.copytree(tiny_detr_directory, tmp_path / name)
    weights_path = tiny_detr_directory / "model.safetensors"
    weights = load_file(weights_path)
    update_config(tmp_path / "classifier", model_type="resnet")
    headless_weights = {key: tensor for key, tensor in weights.items() if "class" not in key}
    save_file(headless_weights, tmp_path / "headless/model.safetensors")
    torch.save(weights, tmp_path / "pickled/pytorch_model.bin")
    (tmp_path / "pickled/model.safetensors").unlink()
    (tmp_path / "truncated/model.safetensors").write_bytes(weights_path.read_bytes()[:9999])
    (tmp_path / "no_processor/preprocessor_config.json").unlink()
    for name, expected_message in expected_messages.items():
        assert expected_message in run_cli_expecting_error(
            "detect", FRAMES_DIRECTORY, "--output", tmp_path / "output", "--model", tmp_path / name
        )


def test_detect_rejects_invalid_model_options(tmp_path, tiny_detr_directory):
    for options, expected_message in (
        ([tmp_path], "is not a model; expected hf://"),
        (["facebook/detr-resnet-50"], "for a hub model, hf://facebook/detr-resnet-50"),
        (["hf://not a/name/"], "check OWNER/NAME"),
        ([tiny_detr_directory, "--frontend", "ram"], "random weights"),
        ([tiny_detr_directory, "--frontend", "adaptive,denoise"], "options are KEY=VALUE"),
        ([tiny_detr_directory, "--frontend", "adaptive,denoise=2"], "must be True or False"),
        ([tiny_detr_directory, "--size", 5], "size must be"),
        ([tiny_detr_directory, "--device", "gpu"], "device 'gpu' is not available"),
        ([RELEASE_0_2_DIRECTORY / "adaptive.onnx", "--frontend", "rgb"], "fixed to 'adaptive'"),
    ):
        assert expected_message in run_cli_expecting_error(
            "detect", FRAMES_DIRECTORY, "--output", tmp_path / "output", "--model", *options
        )


def test_decoding_inverts_the_label_transform_of_a_padding_processor(tmp_path):
    processor = transformers.RTDetrImageProcessor(
        size={"max_height": 96, "max_width": 96}, do_pad=True, pad_size={"height": 96, "width": 96}
    )
    processor.save_pretrained(save_tiny_model(tmp_path, "rt_detr"))
    annotation = {"bbox": [150, 90, 60, 75], "category_id": 0, "area": 1, "iscrowd": 0}
    labels = {"image_id": 0, "annotations": [annotation]}
    target_boxes = processor(torch.zeros(3, 192, 288), annotations=labels)["labels"][0]["boxes"]
    detector = load_detector(tmp_path)

    def predict_target_boxes(module, inputs, outputs):
        outputs.pred_boxes[:] = target_boxes

    detector.model.register_forward_hook(predict_target_boxes)
    detections = detector(generate_scene_frame(0))
    np.testing.assert_allclose(detections.boxes[0], (150, 90, 210, 165), atol=0.5)


def test_hub_detector_rejects_a_size_too_small_for_its_queries(tmp_path):
    update_config(save_tiny_model(tmp_path, "rt_detr"), num_queries=100)
    with pytest.raises(RawError, match="cannot run at 32×32 .* omit it"):
        load_detector(tmp_path, size=40)(generate_scene_frame(0))
