"""End-to-end training of Detectron2 models with `rawdet train`."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rawdet import build_frontend
from rawdet.d2 import Trainer
from rawdet.d2.config import load_config
from tests.support.helpers import (
    FEW_PROPOSALS_OVERRIDES,
    NARROW_RESNET_OVERRIDES,
    REPOSITORY_ROOT,
    TINY_MODEL_OVERRIDES,
    make_voc_xml,
    read_metrics_json,
    run_cli,
    run_cli_expecting_error,
    write_dng,
    write_toy_dataset,
)
from tests.support.training import (
    TINY_RCNN_ARGUMENTS,
    load_final_checkpoint,
    load_final_weights,
    run_train_net,
)

PASCALRAW_FRAME_SHAPE = (4012, 6034)


def write_pascalraw_dataset(frame_paths):
    """Write PASCALRAW's directory layout, with all of `frame_paths` in both splits."""
    root = Path(os.environ["DETECTRON2_DATASETS"], "PASCALRAW")
    for name in ("original/raw", "annotations", "trainval"):
        (root / name).mkdir(parents=True)
    image_ids = [f"2014_{index:06}" for index in range(len(frame_paths))]
    objects = [("car", 50, 60, 350, 300, 0), ("person", 400, 100, 500, 390, 0)]
    for image_id, frame_path in zip(image_ids, frame_paths, strict=True):
        (root / f"original/raw/{image_id}.nef").symlink_to(frame_path)
        (root / f"annotations/{image_id}.xml").write_text(make_voc_xml(objects))
    for split in ("train", "val"):
        (root / f"trainval/{split}.txt").write_text("\n".join(image_ids))


@pytest.mark.parametrize(
    ("config_name", "frame_shape"),
    [
        ("rgb", (400, 600)),
        ("raw_naive", (400, 600)),
        ("raw_gamma", (400, 600)),
        ("raw_erf", (400, 600)),
        ("raw_yj", PASCALRAW_FRAME_SHAPE),
    ],
)
def test_paper_config_trains_and_evaluates(real_data, tmp_path, config_name, frame_shape):
    mosaic = np.random.default_rng(0).integers(0, 4096, frame_shape, np.uint16)
    write_pascalraw_dataset(
        [write_dng(tmp_path / "a.dng", mosaic), real_data / "raw/nikon_d2h_compressed.nef"]
    )
    run_directory = tmp_path / "run"
    arguments = ["--config-file", REPOSITORY_ROOT / f"configs/{config_name}.yaml"]
    arguments += [*FEW_PROPOSALS_OVERRIDES, *NARROW_RESNET_OVERRIDES, "OUTPUT_DIR", run_directory]
    arguments += "SOLVER.MAX_ITER 2 SOLVER.WARMUP_ITERS 0 SEED 0".split()

    run_cli("train", *arguments)
    assert np.isfinite(read_metrics_json(run_directory)[0]["total_loss"])
    if frontend_name := load_config(config_name).MODEL.FRONTEND.NAME:
        weights = load_final_weights(run_directory)
        for key, initial_value in build_frontend(frontend_name).named_parameters():
            assert weights[f"frontend.{key}"] != initial_value

    saved_config = (run_directory / "config.yaml").read_bytes()
    shutil.rmtree(run_directory / "inference")
    run_cli("train", "--eval-only", *arguments, "MODEL.WEIGHTS", run_directory / "model_final.pth")
    assert (run_directory / "inference/coco_instances_results.json").exists()
    assert (run_directory / "config.yaml").read_bytes() == saved_config


# These two configs are the ones that are prone to divergence.
@pytest.mark.parametrize("config_name", ["raw_naive", "raw_yj"])
def test_full_width_model_has_finite_loss_on_full_range_counts(tmp_path, config_name):
    blocks = np.random.default_rng(0).integers(0, 2, (40, 60)).repeat(10, 0).repeat(10, 1)
    saturated = np.full((400, 600), 4095)
    write_pascalraw_dataset(
        [write_dng(tmp_path / "a.dng", blocks * 4095), write_dng(tmp_path / "b.dng", saturated)]
    )
    overrides = [*FEW_PROPOSALS_OVERRIDES, "OUTPUT_DIR", str(tmp_path)]
    overrides += "SOLVER.WARMUP_ITERS 0 SEED 0".split()
    trainer = Trainer(load_config(config_name, overrides))
    with EventStorage() as storage:
        for _ in range(4):
            trainer.run_step()
    assert np.isfinite(storage.history("total_loss").values()).all()


@pytest.mark.parametrize(
    "config_name",
    [
        "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
        "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml",
        "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
        "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
        "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
    ],
)
def test_model_zoo_config_trains_with_frontend(tmp_path, config_name):
    write_toy_dataset()
    overrides = [*TINY_MODEL_OVERRIDES, "OUTPUT_DIR", str(tmp_path)]
    overrides += "INPUT.MIN_SIZE_TRAIN (56,64) INPUT.MIN_SIZE_TEST 64 VIS_PERIOD 2".split()
    overrides += "SOLVER.BASE_LR 0.00001 MODEL.PIXEL_STD [57.,57.,57.]".split()
    arguments = ["--config-file", config_name, *overrides, "MODEL.FRONTEND.NAME", "adaptive"]
    run_cli("train", *arguments)
    run_cli("train", "--eval-only", "--resume", *arguments)

    weights = load_final_weights(tmp_path)
    expected_keys = build_model(load_config(config_name, overrides)).state_dict().keys()
    assert {key for key in weights if not key.startswith("frontend.")} == expected_keys
    assert weights["frontend.matrix_offset"].any()
    assert "bbox/AP" in read_metrics_json(tmp_path)[-1]


def test_train_net_logs_frontend_parameters(tmp_path, capfd):
    write_toy_dataset()
    run_directory = tmp_path / "run"
    run_train_net(*TINY_RCNN_ARGUMENTS, "OUTPUT_DIR", run_directory)
    assert capfd.readouterr().err == ""
    assert "frontend/lmbda" in (run_directory / "log.txt").read_text()
    logged_value = read_metrics_json(run_directory)[0]["frontend/lmbda"]
    assert logged_value == load_final_weights(run_directory)["frontend.lmbda"]
    assert "frontend/lmbda" in EventAccumulator(str(run_directory)).Reload().Tags()["scalars"]


def test_freeze_detector_trains_only_frontend(tmp_path):
    dataset_directory = write_toy_dataset()
    base_run = tmp_path / "base"
    frozen_run = tmp_path / "frozen"
    arguments = ["train", "--config-file", "finetune", *TINY_MODEL_OVERRIDES]
    arguments += "MODEL.RESNETS.NORM BN INPUT.MIN_SIZE_TRAIN 64 INPUT.MIN_SIZE_TEST 64".split()
    run_cli(*arguments, "OUTPUT_DIR", base_run)
    arguments += ["MODEL.WEIGHTS", base_run / "model_final.pth"]
    run_cli(*arguments, "MODEL.FRONTEND.FREEZE_DETECTOR", True, "OUTPUT_DIR", frozen_run)

    before = load_final_weights(base_run)
    after = load_final_weights(frozen_run)
    changed_keys = [key for key in after if not torch.equal(after[key], before[key])]
    assert changed_keys
    assert all(key.startswith("frontend.") for key in changed_keys)
    raw_directory = dataset_directory / "raw"
    run_cli("detect", raw_directory, "--model", frozen_run, "--output", tmp_path / "detections")


def test_existing_run_is_not_overwritten(tmp_path):
    write_toy_dataset()
    run_directory = tmp_path / "run"
    arguments = [*TINY_RCNN_ARGUMENTS, "OUTPUT_DIR", run_directory]
    run_cli("train", *arguments)
    contents = {path: path.read_bytes() for path in run_directory.glob("*.*")}
    assert "--resume" in run_cli_expecting_error("train", *arguments)
    message = run_cli_expecting_error("train", "--resume", *arguments, "MODEL.FRONTEND.NAME", "erf")
    assert "FRONTEND.NAME" in message
    assert {path: path.read_bytes() for path in contents} == contents
    run_cli("train", "--resume", *arguments, "SOLVER.MAX_ITER", 5)
    assert load_final_checkpoint(run_directory)["iteration"] == 4


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("DATASETS.TRAIN nowhere_train", "'nowhere_train' not found"),
        ("DATASETS.TEST pascalraw_trainval", "datasets/README.md"),
        ("MODEL.FRONTEND.NAME nope", "unknown front-end 'nope'"),
        ("MODEL.FRONTEND.NAEM erf", "MODEL.FRONTEND.NAEM"),
        ("SOLVER.BASE_LR 1e30", "diverged"),
    ],
)
def test_invalid_setting_exits_with_one_line(tmp_path, overrides, expected_message):
    write_toy_dataset()
    arguments = [*TINY_RCNN_ARGUMENTS, "OUTPUT_DIR", tmp_path, *overrides.split()]
    assert expected_message in run_cli_expecting_error("train", *arguments)


def test_unreadable_frame_in_worker_exits_with_one_line(tmp_path, capfd):
    frame_path = write_toy_dataset() / "raw/1.dng"
    arguments = ["train", *TINY_RCNN_ARGUMENTS, "OUTPUT_DIR", tmp_path / "run"]
    frame_path.write_bytes(frame_path.read_bytes()[:3000])
    message = run_cli_expecting_error(*arguments, "DATALOADER.NUM_WORKERS", 2)
    assert message.startswith(f"rawdet: {frame_path}: truncated")
    output = capfd.readouterr()
    assert "Traceback" not in output.out
    assert output.err == ""
    frame_path.unlink()
    assert "no RAW file for '1.jpg'" in run_cli_expecting_error(*arguments)
