"""The transformers directory of a run, and the frozen detector that its checkpoints share."""

import shutil
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model

from rawdet import RawError, load_detector
from rawdet.d2.checkpoint.checkpointer import RawCheckpointer
from rawdet.d2.checkpoint.huggingface import extract_state_dict, load_hub_model
from rawdet.d2.config import load_config
from rawdet.d2.runs.directory import load_inference_config
from rawdet.d2.runs.portable import save_portable_model
from rawdet.d2.train import save_untrained_run, train
from tests.support.helpers import RELEASE_0_2_DIRECTORY, write_toy_dataset
from tests.support.tiny_models import save_tiny_model
from tests.support.training import TINY_HUB_OVERRIDES, interrupt_training_at

pytestmark = pytest.mark.slow

FRAME_PATH = RELEASE_0_2_DIRECTORY / "frames/scene.dng"
FROZEN_OVERRIDES = """
    MODEL.FRONTEND.FREEZE_DETECTOR True MODEL.FRONTEND.NAME yeo_johnson MODEL.FRONTEND.LR_FACTOR 100
    SOLVER.CHECKPOINT_PERIOD 1
""".split()
WEIGHTS_NAME = "transformers/model.safetensors"


@pytest.fixture
def train_run(tmp_path):
    """A function that trains or resumes `tmp_path / name`, from the model `tmp_path / "model"`."""
    write_toy_dataset(categories=("car", "person"))
    model_directory = save_tiny_model(tmp_path / "model")

    def run_training(name, *overrides):
        settings = ["MODEL.WEIGHTS", str(model_directory), "OUTPUT_DIR", str(tmp_path / name)]
        settings += ["DATASETS.TRAIN", "toy_train", *TINY_HUB_OVERRIDES, *overrides]
        train(load_config("detr", settings), resume=True, evaluate=False)
        save_portable_model(tmp_path / name)
        return tmp_path / name

    return run_training


def save_frozen_run(run_directory, model_directory):
    settings = ["MODEL.WEIGHTS", str(model_directory), "OUTPUT_DIR", str(run_directory)]
    save_untrained_run(load_config("detr", [*settings, *TINY_HUB_OVERRIDES, *FROZEN_OVERRIDES]))
    return run_directory


@contextmanager
def hide_detectron2():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, "detectron2", None)
        yield


def load_without_detectron2(model):
    with hide_detectron2():
        detector = load_detector(model)
    assert detector.cfg is None
    return detector


def assert_same_detections(actual, expected):
    assert len(expected) > 0
    assert actual.class_names == expected.class_names
    for name in ("boxes", "scores", "classes"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-3)


def test_portable_model_gives_the_boxes_of_the_run(train_run, tmp_path):
    overrides = "MODEL.FRONTEND.NAME yeo_johnson MODEL.FRONTEND.LR_FACTOR 100 SOLVER.BASE_LR 0.001"
    run = train_run("run", *overrides.split(), "INPUT.RAW.TILE_SIZE", 192)
    expected = load_detector(run)(FRAME_PATH)
    detector = load_without_detectron2(run)
    assert detector.tile_size == 192
    assert_same_detections(detector(FRAME_PATH), expected)

    model = transformers.AutoModelForObjectDetection.from_pretrained(run / "transformers")
    assert model.config.id2label == {0: "car", 1: "person"}
    checkpoint = torch.load(run / "model_final.pth")
    for key, tensor in model.state_dict(prefix="detector.").items():
        assert torch.equal(tensor, checkpoint["model"][key])
    assert (run / WEIGHTS_NAME).stat().st_mode == (run / "config.yaml").stat().st_mode

    for path in run.glob("model_*.pth"):
        path.unlink()
    assert load_detector(run).class_names == ["car", "person"]
    (run / "last_checkpoint").unlink()
    with pytest.raises(RawError, match="its checkpoint is missing"):
        train_run("run")


def test_portable_model_is_never_outdated(train_run, tmp_path):
    overrides = ["SOLVER.CHECKPOINT_PERIOD", 1, "SOLVER.BASE_LR", 0.001]
    run = train_run("run", *overrides)
    first_weights = (run / WEIGHTS_NAME).read_bytes()
    with pytest.raises(RawError, match="was not saved from model_0000000.pth"):
        load_without_detectron2(run / "model_0000000.pth")

    (run / ".rawdet-written").unlink()  # as after `cp run/* copy`
    with interrupt_training_at(3):
        train_run("run", *overrides, "SOLVER.MAX_ITER", 4)
    assert not list((run / "transformers").iterdir())
    save_portable_model(run)
    assert (run / WEIGHTS_NAME).read_bytes() != first_weights

    shutil.copy(run / "model_0000001.pth", run / "model_selected.pth")
    with pytest.raises(RawError, match="was not saved from model_selected.pth"):
        load_without_detectron2(run)
    save_portable_model(run)
    assert (run / WEIGHTS_NAME).read_bytes() == first_weights

    (run / "transformers/rawdet.json").write_text("{}")
    with pytest.raises(RawError, match="rawdet.json is missing or has changed"):
        load_without_detectron2(run)
    config_text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config_text.replace("MIN_SIZE_TEST: 96", "MIN_SIZE_TEST: 64"))
    with pytest.raises(RawError, match="config.yaml has changed"):
        load_without_detectron2(run)


def test_frozen_detector_is_stored_once_and_travels_with_each_run(train_run, tmp_path):
    with interrupt_training_at(1):
        train_run("second", *FROZEN_OVERRIDES)
    first_run = save_frozen_run(tmp_path / "first", tmp_path / "model")
    second_run = train_run("second", *FROZEN_OVERRIDES)
    assert (first_run / WEIGHTS_NAME).samefile(second_run / WEIGHTS_NAME)
    assert not list(second_run.glob("*.safetensors"))
    for path in second_run.glob("model_*.pth"):
        assert not [key for key in torch.load(path)["model"] if key.startswith("detector.")]
    expected = load_detector(second_run)(FRAME_PATH)

    copied_run = shutil.copytree(second_run, tmp_path / "copy")
    for name in ("first", "second", "model", "cache"):
        shutil.rmtree(tmp_path / name)
    assert_same_detections(load_detector(copied_run)(FRAME_PATH), expected)
    assert_same_detections(load_without_detectron2(copied_run)(FRAME_PATH), expected)

    cfg = load_inference_config(copied_run)
    model = build_model(cfg)
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    stored = transformers.AutoModelForObjectDetection.from_pretrained(copied_run / "transformers")
    torch.testing.assert_close(model.detector.state_dict(), stored.state_dict(), atol=0, rtol=0)
    assert model.frontend.lmbda == torch.load(cfg.MODEL.WEIGHTS)["model"]["frontend.lmbda"]


def test_frozen_detector_is_accepted_only_with_its_digest(tmp_path):
    run = save_frozen_run(tmp_path / "run", save_tiny_model(tmp_path / "model"))
    expected = load_detector(run)(FRAME_PATH)

    # A run that stores other weights later keeps those of its earlier checkpoints.
    cfg = load_inference_config(run)
    model = build_model(cfg)
    model.detector.class_labels_classifier.bias.data += 1
    RawCheckpointer(model, cfg).save_weights("model_changed")
    model_directory = (tmp_path / "model").rename(tmp_path / "moved")
    assert_same_detections(load_detector(run)(FRAME_PATH), expected)

    next(run.glob("detector_*.safetensors")).unlink()
    with pytest.raises(RawError, match="safetensors has changed, and .*model is unavailable"):
        load_detector(run)
    (run / WEIGHTS_NAME).unlink()
    model_directory = model_directory.rename(tmp_path / "model")
    assert_same_detections(load_detector(run)(FRAME_PATH), expected)
    model.detector.save_pretrained(model_directory)
    with pytest.raises(RawError, match="safetensors is missing, and .*model has other weights"):
        load_detector(run)


def test_frozen_detector_is_restored_from_an_initial_checkpoint(tmp_path):
    settings = ["MODEL.WEIGHTS", str(save_tiny_model(tmp_path / "model"))]
    cfg = load_config("detr", [*settings, "OUTPUT_DIR", str(tmp_path / "initial")])
    RawCheckpointer(build_model(cfg), cfg).save_weights("model_final")
    initial_path = tmp_path / "initial/model_final.pth"
    run = save_frozen_run(tmp_path / "run", initial_path)
    shutil.rmtree(run / "transformers")
    detector = load_hub_model(str(run / "model_final.pth"))[0]
    expected = extract_state_dict(torch.load(initial_path), "detector.")
    torch.testing.assert_close(dict(detector.state_dict()), expected, atol=0, rtol=0)

    shutil.copy(run / "model_final.pth", initial_path)  # this checkpoint is its own source
    with pytest.raises(RawError, match="model_final.pth is unavailable"):
        load_hub_model(str(initial_path))
