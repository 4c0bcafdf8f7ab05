"""Every object detection family of the installed transformers, through the one adapter."""

import json
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

from rawdet import RawError, load_detector
from rawdet.detectors.huggingface.class_head import find_class_head_keys, replace_class_head
from rawdet.detectors.huggingface.detector import HubDetector, ModelComponents
from rawdet.detectors.huggingface.preprocessor import HubPreprocessor
from rawdet.detectors.huggingface.serialization import PreprocessingConfig, load_pretrained_model
from rawdet.export.exporter import OnnxExporter
from rawdet.raw.resampling import InputSize
from rawdet.simulation.scenes import generate_scene_frame
from tests.support.tiny_models import save_tiny_model

# The length that must divide the input's sides, from each family's published architecture.
SIZE_MULTIPLES = {
    "conditional_detr": 1,
    "d_fine": 32,
    "dab-detr": 1,
    "deformable_detr": 1,
    "deimv2": 32,
    "detr": 1,
    "lw_detr": 64,
    "pp_doclayout_v2": 32,
    "pp_doclayout_v3": 32,
    "pp_doclayout_v4": 32,
    "rf_detr": 56,
    "rt_detr": 32,
    "rt_detr_v2": 32,
    "table-transformer": 1,
    "yolos": 16,
}
LAYOUT_FAMILIES = ("pp_doclayout_v2", "pp_doclayout_v3", "pp_doclayout_v4")
TEXT_MASK_FAMILIES = (
    "pp_ocrv5_mobile_det",
    "pp_ocrv5_server_det",
    "pp_ocrv6_medium_det",
    "pp_ocrv6_small_det",
)
FAMILIES = [
    family
    for family in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES
    if family not in TEXT_MASK_FAMILIES
]


@pytest.fixture(scope="module")
def get_model_directory(tmp_path_factory):
    return cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_family_detects_at_any_size_and_backpropagates(get_model_directory, family):
    name = str(get_model_directory(family))
    model, processor = load_pretrained_model(name)
    assert HubPreprocessor(model, processor).size_multiple == SIZE_MULTIPLES[family]
    if family not in LAYOUT_FAMILIES:
        assert_training_step_updates_heads_only(model, processor)

    images = 255 * torch.rand(1, 3, 110, 150)
    length = 128 - 128 % SIZE_MULTIPLES[family]
    pixel_values = torch.rand(1, 3, length, length)
    unfused_logits = model(pixel_values).logits
    components = ModelComponents(lambda: (model, processor), PreprocessingConfig(), None)
    for size in (None, 100, 150):
        detector = HubDetector(name, size, "cpu", components=components)
        with torch.no_grad():
            ((boxes, scores, classes),) = detector.network(images)
        assert boxes.shape == (len(scores), 4)
        assert len(scores) == len(classes) > 0
        assert boxes.isfinite().all()

    fused_logits = detector.model(pixel_values).logits
    torch.testing.assert_close(fused_logits.max(), unfused_logits.max(), atol=1e-2, rtol=1e-2)

    # The step of `adapt`, on its smallest crop.
    stages = torch.nn.ModuleList(detector.get_feature_stages()).requires_grad_(True)
    stages.zero_grad()
    features = detector.extract_features(255 * torch.rand(1, 3, 128, 128))
    sum(feature.square().mean() for feature in features).backward()
    assert has_gradient(detector.preprocessor.backbone.parameters())


def has_gradient(parameters):
    return any(parameter.grad is not None and parameter.grad.any() for parameter in parameters)


def assert_training_step_updates_heads_only(pretrained_model, processor):
    """Run the step of `train` for new classes, with a frozen backbone and at an unrounded size."""
    model = replace_class_head(pretrained_model, ["car", "crate"]).train()
    head_keys = find_class_head_keys(model)
    pretrained_weights = pretrained_model.state_dict()
    for key, tensor in model.state_dict().items():
        assert key in head_keys or torch.equal(tensor, pretrained_weights[key]), key

    preprocessor = HubPreprocessor(model, processor, InputSize.from_short_edge(106))
    backbone_parameters = set(preprocessor.backbone.parameters())
    first_convolution = next(
        module for module in model.modules() if getattr(module, "in_channels", None) == 3
    )
    assert first_convolution.weight in backbone_parameters
    head_parameters = set(torch.nn.ModuleList(preprocessor.heads).parameters())
    assert head_parameters.isdisjoint(backbone_parameters)

    preprocessor.backbone.requires_grad_(False)
    pixel_values = preprocessor.preprocess_float([255 * torch.rand(2, 3, 60, 90)])
    labels = {"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}
    loss = model(pixel_values=pixel_values, labels=[labels, labels]).loss
    loss.backward()
    assert loss.isfinite()
    class_parameters = {model.get_parameter(key) for key in head_keys}
    assert has_gradient(class_parameters)
    assert has_gradient(head_parameters - class_parameters)


@pytest.mark.parametrize("family", TEXT_MASK_FAMILIES)
def test_text_mask_family_is_rejected(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(RawError, match="text mask instead of boxes"):
        load_detector(tmp_path)


def test_processor_shape_is_rounded_for_a_windowed_backbone(tmp_path):
    save_tiny_model(tmp_path, "lw_detr")
    size = {"shortest_edge": 120, "longest_edge": 200}
    transformers.DeformableDetrImageProcessor(size=size).save_pretrained(tmp_path)
    detector = load_detector(tmp_path, "gamma")
    assert detector.compute_network_shape(120, 180) == (128, 192)
    assert np.isfinite(detector(generate_scene_frame(0)).boxes[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["rf_detr", "deformable_detr"])
def test_export_replaces_untraceable_calls(get_model_directory, family):
    exporter = OnnxExporter(load_detector(get_model_directory(family), "gamma"))
    # `export` compares ONNX Runtime with PyTorch on this frame, and on two of other shapes.
    _, parity = exporter.export([exporter.build_validation_sample(generate_scene_frame(0))])
    assert parity.matched_count >= 0.95 * parity.total_count


def test_export_rejects_a_layout_model(get_model_directory):
    with pytest.raises(RawError, match="cannot be traced"):
        OnnxExporter(load_detector(get_model_directory("pp_doclayout_v4"), "gamma"))
