"""Loading model zoo weights, remapping their class head, and rejecting mismatched weights."""

import pickle

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model

from rawdet.d2 import RawPredictor
from rawdet.d2.checkpoint.checkpointer import RawCheckpointer
from rawdet.d2.checkpoint.loading import remap_class_head
from rawdet.d2.config import load_config
from rawdet.d2.data.catalog import set_class_names
from rawdet.d2.modeling.meta_arch import build_raw_model
from rawdet.detectors.base import PreprocessedFrame
from rawdet.raw.resampling import ResamplePlan
from tests.support.helpers import (
    TINY_MODEL_OVERRIDES,
    make_frame,
    run_cli,
    run_cli_expecting_error,
    write_dng,
    write_toy_dataset,
)

FASTER_RCNN_CONFIG = "COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml"


def write_model_zoo_weights(path, config, overrides=()):
    """Save a new Detectron2 model's weights in the model zoo's format, and return the model."""
    model = build_model(load_config(config, overrides)).eval()
    state = {key: value.numpy() for key, value in model.state_dict().items()}
    path.write_bytes(pickle.dumps({"model": state, "__author__": "Detectron2 Model Zoo"}))
    return model


def test_default_predictor_matches_model_zoo_detector_on_bgr_input(tmp_path):
    zoo_model = write_model_zoo_weights(tmp_path / "zoo.pkl", FASTER_RCNN_CONFIG)
    predictor = RawPredictor(tmp_path / "zoo.pkl")
    coco_cfg = load_config("coco").MODEL
    zoo_cfg = load_config(FASTER_RCNN_CONFIG).MODEL
    differing_keys = {key for key in coco_cfg if coco_cfg[key] != zoo_cfg[key]}
    assert differing_keys <= {"WEIGHTS", "FRONTEND", "META_ARCHITECTURE", "ROI_MASK_HEAD"}
    assert predictor.class_names[:3] == ["person", "bicycle", "car"]

    mosaic = torch.rand(1, 64, 96)
    bgr_image = predictor.frontend(mosaic[None])[0].flip(0)
    expected = zoo_model.backbone(zoo_model.preprocess_image([{"image": bgr_image}]).tensor)["p2"]
    actual = {}
    predictor.model.backbone.register_forward_hook(lambda _, __, features: actual.update(features))
    plan = ResamplePlan(make_frame(mosaic[0].numpy(), white=1), (0, 0, 96, 64), (64, 96))
    predictor.infer([PreprocessedFrame(plan)])
    assert (actual["p2"] - expected).abs().max() < 1e-4 * expected.abs().max()


def test_model_zoo_download_error_names_url_and_option(tmp_path, monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("Name or service not known")

    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    monkeypatch.setattr("urllib.request.urlretrieve", raise_network_error)
    frame_path = write_dng(tmp_path / "a.dng", np.ones((32, 32)))
    message = run_cli_expecting_error(
        "detect", frame_path, "--model", "coco", "--output", tmp_path / "out"
    )
    assert "https://dl.fbaipublicfiles.com/detectron2/COCO-Detection/" in message
    assert "--model" in message


@pytest.mark.parametrize(
    "config",
    [
        FASTER_RCNN_CONFIG,
        "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
        "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
    ],
)
def test_load_keeps_head_rows_of_matching_classes(tmp_path, config):
    zoo_state = write_model_zoo_weights(
        tmp_path / "zoo.pkl", config, TINY_MODEL_OVERRIDES
    ).state_dict()
    cfg = load_config(config, [*TINY_MODEL_OVERRIDES, "MODEL.FRONTEND.NAME", "adaptive"])
    set_class_names(cfg, ["Car", "tram", "person"])
    class_pairs = [(0, 2), (2, 0)]  # (index in this model, index in COCO) of car and person
    model = build_raw_model(cfg)
    RawCheckpointer(model, cfg).load(str(tmp_path / "zoo.pkl"))
    resized_state = {
        key: tensor
        for key, tensor in model.state_dict().items()
        if key in zoo_state and tensor.shape != zoo_state[key].shape
    }
    assert resized_state
    for key, tensor in resized_state.items():
        if key.startswith("head."):  # RetinaNet, with 9 anchors
            row_pairs = [
                (3 * anchor + new, 80 * anchor + old)
                for anchor in range(9)
                for new, old in class_pairs
            ]
        elif "bbox_pred" in key:
            row_pairs = [(4 * new + i, 4 * old + i) for new, old in class_pairs for i in range(4)]
        elif "cls_score" in key:
            row_pairs = [*class_pairs, (3, 80)]  # with the background
        else:
            row_pairs = class_pairs
        assert all(torch.equal(tensor[new], zoo_state[key][old]) for new, old in row_pairs), key


def test_evaluation_rejects_missing_or_mismatched_weights(tmp_path):
    write_toy_dataset()
    arguments = ["--config-file", "quick", *TINY_MODEL_OVERRIDES, "OUTPUT_DIR", tmp_path / "run"]
    run_cli("train", *arguments, "SOLVER.MAX_ITER", 1, "DATASETS.TEST", "()")
    trained_path = tmp_path / "run/model_final.pth"
    detector_path = tmp_path / "detector_only.pth"
    state = torch.load(trained_path)["model"]
    torch.save({key: value for key, value in state.items() if "frontend" not in key}, detector_path)
    (tmp_path / "corrupt.pth").write_text("junk")
    for overrides, expected_message in (
        ([], "MODEL.WEIGHTS is empty"),
        (["MODEL.WEIGHTS", tmp_path / "none.pth"], "none.pth: no such checkpoint"),
        (["MODEL.WEIGHTS", tmp_path / "corrupt.pth"], "corrupt.pth: not a readable checkpoint"),
        (["MODEL.WEIGHTS", detector_path], "not trained with front-end 'yeo_johnson'"),
        (
            ["MODEL.WEIGHTS", trained_path, "MODEL.FRONTEND.NAME", "identity"],
            "with front-end 'yeo_johnson'",
        ),
        (
            ["MODEL.WEIGHTS", trained_path, "MODEL.FRONTEND.NAME", ""],
            "with front-end 'yeo_johnson'",
        ),
        (["MODEL.WEIGHTS", trained_path, "MODEL.FRONTEND.RESCALE", False], "rescale=True"),
        (["MODEL.WEIGHTS", trained_path, "MODEL.FPN.OUT_CHANNELS", 16], "this config needs"),
        (["MODEL.WEIGHTS", trained_path, "MODEL.RESNETS.DEPTH", 101], "lacks"),
    ):
        assert expected_message in run_cli_expecting_error(
            "train", "--eval-only", *arguments, *overrides
        )
    run_cli(
        "train",
        "--eval-only",
        *arguments,
        "MODEL.WEIGHTS",
        detector_path,
        "MODEL.FRONTEND.NAME",
        "adaptive",
    )


@pytest.mark.parametrize("class_count", [2, 3, 4])
def test_remap_class_head_keeps_class_agnostic_box_layer(class_count):
    names = list("abcd")[:class_count]
    score_key = "roi_heads.box_predictor.0.cls_score.weight"
    box_key = "roi_heads.box_predictor.0.bbox_pred.weight"
    saved = {score_key: torch.rand(class_count + 1, 8), box_key: torch.rand(4, 8)}
    checkpoint = {"model": dict(saved), "rawdet": {"classes": names}}
    initial_state = {key: torch.zeros_like(weight) for key, weight in saved.items()}
    remap_class_head(checkpoint, initial_state, names[::-1])
    assert torch.equal(checkpoint["model"][box_key], saved[box_key])
    assert torch.equal(checkpoint["model"][score_key][:-1], saved[score_key][:-1].flip(0))
