"""The frames and models that the benchmarks time. Each is written once, to the work directory."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np

from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.scenes import draw_scene

FRAME_SIZES = {"1 MP": (1206, 802), "2 MP": (1920, 1080), "24 MP": (6034, 4012)}  # width, height

# R50-FPN from ImageNet, trained just enough to propose and score boxes as a real model does.
RCNN_OVERRIDES = """
    MODEL.WEIGHTS timm/resnet50.tv_in1k MODEL.BACKBONE.FREEZE_AT 5 MODEL.FRONTEND.LR_FACTOR 0
    MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 64 INPUT.MIN_SIZE_TRAIN 0 INPUT.RAW.PATCH_SIZE 160
    SOLVER.OPTIMIZER AdamW SOLVER.BASE_LR 0.0002 SOLVER.IMS_PER_BATCH 2 SOLVER.MAX_ITER 80
    SOLVER.WARMUP_ITERS 10 SOLVER.LR_SCHEDULER_NAME WarmupCosineLR DATALOADER.NUM_WORKERS 0
    DATASETS.TRAIN scenes_train DATASETS.TEST () SEED 0
    INPUT.MIN_SIZE_TEST 802 INPUT.MAX_SIZE_TEST 1206
""".split()


def _draw_collage(size_name: str, rng: np.random.Generator) -> np.ndarray:
    """Return a 3×3 grid of drawn scenes, as a uint8 RGB image of `FRAME_SIZES[size_name]`."""
    grid = np.block([[[draw_scene(rng)[0]] for _ in range(3)] for _ in range(3)])
    return cv2.resize(grid, FRAME_SIZES[size_name])


def write_frame(work_directory: Path, size_name: str) -> Path:
    """Return a simulated, uncompressed DNG file, which has a JPEG of the same stem next to it."""
    path = work_directory / f"{FRAME_SIZES[size_name][0]}.dng"
    if not path.exists():
        rng = np.random.default_rng(1)
        image = _draw_collage(size_name, rng)
        SimulatedCamera().write_raw_file(image, path, 0, rng)
        cv2.imwrite(str(path.with_suffix(".jpg")), image + rng.integers(0, 4, image.shape, "u1"))
    return path


def write_dump(work_directory: Path, frame_count: int) -> Path:
    """Return a dump of 2 MP frames of 12-bit RGGB counts in uint16, which has a sensor config."""
    path = work_directory / f"clip{frame_count}.raw"
    if not path.exists():
        rng = np.random.default_rng(1)
        frame = SimulatedCamera().capture_frame(_draw_collage("2 MP", rng), 0, rng)
        with path.open("wb") as file:
            for _ in range(frame_count):
                frame.mosaic.tofile(file)
        width, height = FRAME_SIZES["2 MP"]
        sensor = {"format": "SRGGB12", "black": frame.black[0], "width": width, "height": height}
        (work_directory / "sensor.json").write_text(json.dumps(sensor))
    return path


def write_dataset(work_directory: Path, frame_path: Path, frame_count: int) -> Path:
    """Return a dataset directory whose frames are all hard links to `frame_path`."""
    directory = work_directory / "datasets" / f"{frame_path.stem}x{frame_count}"
    if not (directory / "train.json").exists():
        shutil.rmtree(directory, ignore_errors=True)
        (directory / "raw").mkdir(parents=True)
        names = [f"{index}{frame_path.suffix}" for index in range(frame_count)]
        for name in names:
            os.link(frame_path, directory / "raw" / name)
        boxes = [[40, 60, 200, 120], [300, 100, 60, 200]]
        labels = {
            "images": [
                {"id": name, "file_name": name, "width": 600, "height": 400} for name in names
            ],
            "annotations": [
                {"image_id": name, "category_id": 1, "bbox": box} for name in names for box in boxes
            ],
            "categories": [{"id": 1, "name": "car"}],
        }
        (directory / "train.json").write_text(json.dumps(labels))
    return directory


def _export_model(work_directory: Path, stem: str, model: Path | None) -> None:
    """Export `model` as STEM.onnx and STEM-int8.onnx."""
    from rawdet.commands.export import export_onnx

    for suffix, int8 in (("", False), ("-int8", True)):
        path = work_directory / f"{stem}{suffix}.onnx"
        if not path.exists():
            export_onnx(model, path, [write_frame(work_directory, "1 MP")], int8=int8)


def export_detr(work_directory: Path) -> None:
    """Export the default model."""
    _export_model(work_directory, "detr", None)


def export_rcnn(work_directory: Path) -> None:
    """Train an R50-FPN briefly on drawn scenes, in `work_directory`/run, and export it."""
    from rawdet.commands.demo import write_scene_dataset
    from rawdet.d2.config import load_config
    from rawdet.d2.train import train

    run_directory = work_directory / "run"
    if not (run_directory / "model_final.pth").exists():
        write_scene_dataset(work_directory / "datasets/scenes")
        train(load_config("coco", [*RCNN_OVERRIDES, "OUTPUT_DIR", str(run_directory)]))
    _export_model(work_directory, "rcnn", run_directory)


def write_random_detr(work_directory: Path, is_tiny: bool) -> Path:
    """Return a transformers directory with the default model's architecture and random weights."""
    import transformers

    backbone_options = {}
    transformer_options = {}
    if is_tiny:
        backbone_options = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "embedding_size": 8}
        transformer_options = {"encoder_layers": 1, "decoder_layers": 1}
    backbone = transformers.ResNetConfig(out_features=["stage4"], **backbone_options)
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91, **transformer_options)
    directory = work_directory / "random-detr"
    transformers.DetrForObjectDetection(config).save_pretrained(directory)
    transformers.DetrImageProcessor().save_pretrained(directory)
    return directory
