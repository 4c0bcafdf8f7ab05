"""The benchmark cases. Each `set_up_*` function returns the function to time.

The `standard` cases are what a user would write without rawdet.
"""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rawpy
from timing import Seconds

import rawdet
from rawdet.raw.resampling import InputSize

DETR = "facebook/detr-resnet-50"
PAPER_INPUT_SIZE = InputSize(0, 802, 1206)

type TimedFunction = Callable[[], object]


def _make_output_directory() -> Path:
    """Return a new directory, which is deleted together with the case's cache."""
    return Path(tempfile.mkdtemp(dir=os.environ["RAWDET_CACHE"]))


def _postprocess_with_rawpy(path: Path) -> np.ndarray:
    with rawpy.imread(str(path)) as raw:
        return raw.postprocess()


def _make_jpeg_record(dataset: Path, jpeg_path: Path) -> dict[str, Any]:
    """Return the dataset's first record, for a 1206×802 JPEG in place of its RAW file."""
    from detectron2.data import DatasetCatalog

    record = DatasetCatalog.get(f"{dataset.name}_train")[0]
    for annotation in record["annotations"]:
        annotation["bbox"] = [1206 / record["width"] * value for value in annotation["bbox"]]
    return {**record, "file_name": str(jpeg_path), "width": 1206, "height": 802}


def set_up_training_step(dataset: Path, jpeg_path: Path | None, *overrides: Any) -> TimedFunction:
    """Time a `raw_yj` step or, with `jpeg_path`, a step of Detectron2's own trainer and model."""
    import torch
    from detectron2.data import DatasetCatalog
    from detectron2.engine import DefaultTrainer
    from detectron2.utils.events import EventStorage

    from rawdet.d2 import Trainer
    from rawdet.d2.config import load_config

    settings = [
        *("DATASETS.TRAIN", f"{dataset.name}_train", "DATASETS.TEST", "()", *overrides),
        *("SOLVER.BASE_LR", 0),  # so that the random weights do not diverge
        *("OUTPUT_DIR", _make_output_directory()),
    ]
    if jpeg_path:
        DatasetCatalog.register("jpeg", lambda: [_make_jpeg_record(dataset, jpeg_path)])
        settings += ["MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "DATASETS.TRAIN", "jpeg"]
        trainer = DefaultTrainer(load_config("rgb", [*settings, "MODEL.PIXEL_STD", [255.0] * 3]))
    else:
        trainer = Trainer(load_config("raw_yj", [*settings, "MODEL.PIXEL_STD", [50.0] * 3]))
    step_count = 30 if torch.cuda.is_available() else 1  # more batches than the loader prefetches

    def run_steps() -> Seconds:
        start = time.perf_counter()
        with EventStorage():
            for _ in range(step_count):
                trainer.run_step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return Seconds((time.perf_counter() - start) / step_count)

    return run_steps


def set_up_standard_rcnn_detection(path: Path, run_directory: Path) -> TimedFunction:
    """Time rawpy's `postprocess`, a resize and `DefaultPredictor`."""
    from detectron2.engine import DefaultPredictor

    from rawdet.d2.config import load_config

    overrides = [
        *("MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "INPUT.MIN_SIZE_TEST", 0),
        *("MODEL.WEIGHTS", str(run_directory / "model_final.pth")),
    ]
    predictor = DefaultPredictor(load_config(run_directory / "config.yaml", overrides))

    def detect_file() -> None:
        rgb_image = _postprocess_with_rawpy(path)
        height, width = PAPER_INPUT_SIZE.get_output_shape(*rgb_image.shape[:2])
        predictor(cv2.resize(rgb_image, (width, height), interpolation=cv2.INTER_AREA)[..., ::-1])

    return detect_file


def _load_transformers_pipeline(model_name: str | Path) -> tuple[Callable, Callable]:
    """Return a function that runs the model's own processor, and one from its output to boxes."""
    import torch
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = AutoImageProcessor.from_pretrained(model_name)
    model = AutoModelForObjectDetection.from_pretrained(model_name).eval().to(device)

    def preprocess_images(rgb_images: Any) -> torch.Tensor:
        return processor(rgb_images, return_tensors="pt")["pixel_values"]

    @torch.inference_mode()
    def predict_boxes(pixels: torch.Tensor) -> list[torch.Tensor]:
        outputs = model(pixel_values=pixels.to(device))
        results = processor.post_process_object_detection(outputs, 0.05, [(1, 1)] * len(pixels))
        return [result["boxes"].cpu() for result in results]

    return preprocess_images, predict_boxes


def set_up_standard_hub_detection(path: Path) -> TimedFunction:
    """Time rawpy's `postprocess`, then DETR's processor and model."""
    preprocess_images, predict_boxes = _load_transformers_pipeline(DETR)
    return lambda: predict_boxes(preprocess_images(_postprocess_with_rawpy(path)))


def set_up_standard_live_detection(dump: Path, model: str | Path = DETR) -> TimedFunction:
    """Time OpenCV's demosaicing and a gamma table, then the model's processor and the model."""
    preprocess_images, predict_boxes = _load_transformers_pipeline(model)
    counts = rawdet.read_raw(dump).mosaic
    gamma_table = (255 * np.linspace(0, 1, 256) ** 0.45).astype(np.uint8)

    def detect_frame() -> None:
        linear_rgb = cv2.cvtColor(counts, cv2.COLOR_BayerRGGB2RGB)
        rgb_image = cv2.LUT(cv2.convertScaleAbs(linear_rgb, alpha=1 / 16), gamma_table)
        predict_boxes(preprocess_images(rgb_image))

    return detect_frame


def set_up_standard_batch_detection(directory: Path, model: Path) -> TimedFunction:
    """Time a directory with rawdet's batch size, and a process for each of its decoder threads."""
    import torch

    from rawdet.detectors.torch_detector import TorchDetector
    from rawdet.utils.torch_utils import resolve_device

    preprocess_images, predict_boxes = _load_transformers_pipeline(model)
    detector = TorchDetector([], PAPER_INPUT_SIZE, "rgb", None, resolve_device(None))
    loader = torch.utils.data.DataLoader(
        sorted(directory.iterdir()),
        detector.batch_size,
        num_workers=detector.decoder_thread_count,
        collate_fn=lambda paths: preprocess_images(list(map(_postprocess_with_rawpy, paths))),
        persistent_workers=True,
    )
    return lambda: [predict_boxes(pixels) for pixels in loader]


def set_up_detection(
    path: Path, model: Path | None = None, runtime: str | None = None
) -> TimedFunction:
    """Time `Detector.detect` on one file."""
    detector = rawdet.load_detector(model, runtime=runtime)
    return lambda: detector.detect(path)


def set_up_live_detection(dump: Path, model: Path, runtime: str | None = None) -> TimedFunction:
    """Time one frame of `Detector.stream` on a live source."""
    frames = itertools.repeat(rawdet.read_raw(dump).mosaic)
    detector = rawdet.load_detector(model, runtime=runtime)
    results = detector.stream(frames, dump.with_name("sensor.json"))
    return lambda: next(results)


def set_up_batch_detection(directory: Path, model: Path) -> TimedFunction:
    """Time `Detector.stream` on all the files of a directory."""
    detector = rawdet.load_detector(model)
    return lambda: list(detector.stream(sorted(directory.iterdir())))


def set_up_standard_render(path: Path) -> TimedFunction:
    """Time rawpy's `postprocess` and OpenCV's PNG writer."""
    return lambda: cv2.imwrite(
        str(_make_output_directory() / "a.png"), _postprocess_with_rawpy(path)[..., ::-1]
    )


def set_up_render(path: Path) -> TimedFunction:
    """Time `rawdet render` on one file, without its start-up."""
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # as the command does
    from rawdet.commands.frame_writer import FrameWriter
    from rawdet.commands.render import render_files
    from rawdet.frontends import build_untrained_frontend

    frontend = build_untrained_frontend("adaptive")
    return lambda: render_files(FrameWriter([path]), frontend, _make_output_directory())


def set_up_evaluation(dataset: Path) -> TimedFunction:
    """Time `rawdet eval` with DETR. Its baseline is the time spent in DETR and the front-ends."""
    from rawdet.commands.evaluate import read_dataset, run_evaluation
    from rawdet.detectors.torch_detector import TorchDetector

    labels = read_dataset(str(dataset / "train.json"))
    detector = rawdet.load_detector()
    detector(labels.records[0]["file_name"])
    original_infer = TorchDetector.infer
    inference_seconds = []

    def infer_with_timing(*arguments: Any) -> Any:
        start = time.perf_counter()
        outputs = original_infer(*arguments)
        inference_seconds.append(time.perf_counter() - start)
        return outputs

    def evaluate_dataset() -> None:
        frontends = ["adaptive", "rgb", "gamma"]
        run_evaluation(labels, detector, "DETR", _make_output_directory(), frontends, [0, -4, -7])
        evaluate_dataset.baseline_seconds = sum(inference_seconds)

    TorchDetector.infer = infer_with_timing
    evaluate_dataset.warm_up_count = 0
    return evaluate_dataset


def set_up_command(command: str, path: Path, *options: Any) -> TimedFunction:
    """Time `rawdet COMMAND PATH OPTIONS` in a new process, with a new output directory."""

    def run_command() -> None:
        arguments = [command, path, "--output", _make_output_directory(), *options]
        subprocess.run([sys.executable, "-m", "rawdet", *map(str, arguments)], check=True)

    run_command.warm_up_count = 0
    return run_command


def set_up_first_training_step(dataset: Path) -> TimedFunction:
    """Time `rawdet train` up to its first checkpoint."""
    return set_up_command("train", dataset, "SOLVER.MAX_ITER", 1, "INPUT.MIN_SIZE_TRAIN", 128)
