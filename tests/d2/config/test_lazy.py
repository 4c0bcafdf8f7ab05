"""Training, evaluating and opening runs of a LazyConfig."""

import json
import shutil

import numpy as np
import pytest
import torch
from detectron2.config import LazyConfig, instantiate

from rawdet import RawError, load_detector
from rawdet.d2 import RawMapper
from rawdet.d2.config import load_config
from rawdet.d2.data.loader import load_training_records
from tests.support.helpers import (
    find_red_patch_box,
    read_metrics_json,
    run_cli,
    run_cli_expecting_error,
    write_toy_dataset,
)
from tests.support.tiny_models import write_lazy_config

FCOS_CONFIG = "COCO-Detection/fcos_R_50_FPN_1x.py"


def test_lazy_run_trains_evaluates_and_requires_explicit_config(tmp_path, capsys):
    frame_directory = write_toy_dataset(categories=("a", "b")) / "raw"
    config_path = write_lazy_config(tmp_path)
    execution_marker = tmp_path / "ran"
    run = tmp_path / "run"
    score_override = "model.roi_heads.box_predictor.test_score_thresh=0.0"
    train_command = ["train", "--config-file", config_path]
    overrides = ["MODEL.FRONTEND.LR_FACTOR", 2, score_override]

    run_cli(*train_command, f"train.output_dir={run}", *overrides)
    train_output = capsys.readouterr().out
    assert f"--config-file {config_path}" in train_output
    assert "Masks on toy_val" in train_output
    checkpoint = torch.load(run / "model_final.pth")
    assert checkpoint["model"]["frontend.lmbda"] != 0.35
    assert checkpoint["rawdet"]["classes"] == ["a", "b"]
    detector_state = instantiate(LazyConfig.load(str(config_path)).model).state_dict()
    assert checkpoint["model"].keys() - detector_state.keys() == {"frontend.lmbda"}
    groups = checkpoint["optimizer"]["param_groups"]
    assert groups[-1]["initial_lr"] == 2 * groups[0]["initial_lr"] == 0.002
    assert read_metrics_json(run)[0]["lr"] == pytest.approx(0.0001)  # from its `lr_multiplier`

    run_cli(*train_command, "--eval-only", "--resume", "--output", run, score_override)
    assert train_output.splitlines()[-3] in capsys.readouterr().out

    # A config.py in the run directory is not executed without --config-file.
    shutil.copy(config_path, run / "config.py")
    execution_marker.unlink()
    detect_command = ["detect", frame_directory, "--model", run, "--output", tmp_path / "output"]
    assert "give it as --config-file" in run_cli_expecting_error(*detect_command)
    message = run_cli_expecting_error("train", "--config-file", run / "config.yaml", "--resume")
    assert "give it as --config-file" in message
    assert not execution_marker.exists()
    run_cli(*detect_command, "--config-file", config_path)
    entries = json.loads((tmp_path / "output/detections.json").read_text())
    assert {box["class"] for entry in entries for box in entry["detections"]} == {"a", "b"}

    # The schedule may change, but the model may not.
    resume_command = [*train_command, "--resume", "--output", run, *overrides]
    message = run_cli_expecting_error(*resume_command, "model.roi_heads.positive_fraction=0.5")
    assert "another `model`" in message
    run_cli(*resume_command, "train.max_iter=4")
    assert read_metrics_json(run)[-1]["iteration"] >= 3
    edited_path = tmp_path / "edited.py"
    edited_path.write_text(config_path.read_text() + "model.pixel_mean = [0, 0, 0]")
    assert "another `model`" in run_cli_expecting_error(
        *detect_command, "--config-file", edited_path
    )

    # A saved override cannot select a callable.
    saved_text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(saved_text.replace(score_override, "model._target_=os.system"))
    with pytest.raises(RawError, match="only plain values"):
        load_detector(run, config=config_path)


def test_mask_on_false_removes_mask_head(tmp_path):
    write_toy_dataset()
    overrides = ["MODEL.MASK_ON", False, "DATASETS.TEST", "()", "OUTPUT_DIR", tmp_path / "run"]
    run_cli("train", "--config-file", write_lazy_config(tmp_path), *overrides)
    assert not any("mask" in key for key in torch.load(tmp_path / "run/model_final.pth")["model"])


@pytest.mark.parametrize(
    "name",
    [
        "COCO-Detection/retinanet_R_50_FPN_1x",
        "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x",
        "COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x",
    ],
)
def test_model_zoo_lazy_config_matches_yaml_equivalent(name):
    actual = load_config(f"{name}.py")
    expected = load_config(f"{name}.yaml")
    for key in ("INPUT", "DATASETS", "DATALOADER"):
        assert actual[key] == expected[key]
    for key in ("BASE_LR", "MAX_ITER", "IMS_PER_BATCH"):
        assert actual.SOLVER[key] == expected.SOLVER[key]
    for key in ("WEIGHTS", "MASK_ON"):
        assert actual.MODEL[key] == expected.MODEL[key]


def test_fcos_trains(tmp_path):
    write_toy_dataset()
    overrides = "dataloader.train.dataset.names=toy_train dataloader.train.total_batch_size=1 "
    overrides += "dataloader.train.num_workers=0 train.max_iter=1 train.init_checkpoint= "
    overrides += "DATASETS.TEST () INPUT.MIN_SIZE_TRAIN 64 MODEL.FRONTEND.NAME gamma "
    overrides += "model.backbone.bottom_up.stages.norm=GN model.backbone.bottom_up.freeze_at=5"
    run_cli("train", "--config-file", FCOS_CONFIG, "--output", tmp_path / "run", *overrides.split())
    assert read_metrics_json(tmp_path / "run")[0]["loss_fcos_cls"] > 0


def test_large_scale_jitter_keeps_boxes_aligned():
    write_toy_dataset()
    prefix = "dataloader.train.mapper.augmentations"
    overrides = [f"{prefix}.0.target_{dimension}=96" for dimension in ("height", "width")]
    overrides += [
        f"{prefix}.0.min_scale=0.7",
        f"{prefix}.0.max_scale=1.3",
        f"{prefix}.1.crop_size=[96,96]",
    ]
    overrides += ["MODEL.FRONTEND.NAME", "gamma", "dataloader.train.dataset.names=toy_train"]
    cfg = load_config("new_baselines/mask_rcnn_R_50_FPN_100ep_LSJ.py", overrides)
    np.random.seed(0)
    samples = [RawMapper(cfg, True)(load_training_records(cfg)[0]) for _ in range(12)]
    widths = [sample["image"].shape[2] for sample in samples]
    assert min(widths) < 84 and max(widths) == 96
    for sample in samples:
        box = sample["instances"].gt_boxes.tensor[0].numpy()
        assert np.abs(box - find_red_patch_box(sample["image"][0].numpy())).max() <= 2


@pytest.mark.parametrize(
    ("name", "overrides", "expected_message"),
    [
        ("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.py", [], "semantic segmentation"),
        (FCOS_CONFIG, ["MODEL.RESNETS.DEPTH", 18], "has no effect"),
        (FCOS_CONFIG, ["trian.max_iter=1"], "has no trian"),
        (FCOS_CONFIG, ["train.maxiter=1"], "has no such key"),
        (FCOS_CONFIG, ["train.max_iter", 1], "train.max_iter=VALUE"),
        (FCOS_CONFIG, ["train.max_iter=1", "--resume"], "options go"),
        ("common/optim.py", [], "defines no `model`"),
    ],
)
def test_unsupported_setting_is_rejected(name, overrides, expected_message):
    assert expected_message in run_cli_expecting_error("train", "--config-file", name, *overrides)


def test_lazy_config_as_yaml_base_is_not_executed(tmp_path):
    (tmp_path / "a.yaml").write_text(f"_BASE_: {write_lazy_config(tmp_path)}")
    message = run_cli_expecting_error("train", "--config-file", tmp_path / "a.yaml")
    assert "cannot be a _BASE_" in message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ("1 / 0", "division by zero"),
        ("dataloader.train.mapper.augmentations.append(L(T.RandomRotation)())", "RandomRotation"),
    ],
)
def test_invalid_lazy_config_error_names_cause(tmp_path, statement, expected_message):
    config_path = write_lazy_config(tmp_path)
    config_path.write_text(f"{config_path.read_text()}\n{statement}")
    assert expected_message in run_cli_expecting_error("train", "--config-file", config_path)
