"""`rawdet demo`: generate a dataset, train a detector on it and draw its detections."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np

from rawdet.d2.config import load_config
from rawdet.d2.data.catalog import register_raw_dataset
from rawdet.d2.engine.predictor import Detectron2Detector
from rawdet.d2.engine.progress import suppress_stdout
from rawdet.d2.train import EvaluationResults, train
from rawdet.labels.formats.coco import to_coco
from rawdet.labels.label_set import LabelSet, make_record
from rawdet.raw.io.reader import read_raw
from rawdet.report.drawing import (
    DEFAULT_SCORE_THRESHOLD,
    colorize_mosaic,
    draw_detections,
    make_image_grid,
    save_image,
)
from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.scenes import SCENE_CLASSES, SCENE_HEIGHT, SCENE_WIDTH, draw_scene
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import write_json
from rawdet.utils.output_directory import OutputDirectory

SPLIT_SIZES = {"train": 400, "val": 60}
DEMO_IMAGE_FILE_NAME = "demo.png"
_CELL_SCALE = 1.5  # the size of a cell of the demo image, relative to a scene


def find_unused_directory() -> Path:
    """Return the first of runs/demo, runs/demo-2, runs/demo-3 and so on that does not exist."""
    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    paths = (Path("runs", name) for name in names)
    return next(path for path in paths if not path.exists())


def write_scene_dataset(directory: Path) -> None:
    """Write a dataset of synthetic street scenes as simulated RAW files, from -3 to 0 EV."""
    for seed, (split, scene_count) in enumerate(SPLIT_SIZES.items()):
        rng = np.random.default_rng(seed)
        labels = LabelSet(directory, list(SCENE_CLASSES), [1, 2, 3])
        for index in range(scene_count):
            image, objects = draw_scene(rng)
            name = f"{split}_{index:03}.dng"
            ev = rng.uniform(-3, 0)
            SimulatedCamera().write_raw_file(image, directory / "raw" / name, ev, rng)
            record = make_record(name, index + 1, SCENE_WIDTH, SCENE_HEIGHT)
            labels.records.append(record)
            for class_index, box in objects:
                labels.add_box(record, name, list(box), category_id=class_index, iscrowd=0)
        write_json(directory / f"{split}.json", to_coco(labels))


def run_demo(output_directory: Path, step_count: int | None = None) -> EvaluationResults:
    """Write a dataset, a run trained on it, and an image of its detections.

    Args:
        output_directory: A new or empty directory, which becomes the run directory.
        step_count: Overrides SOLVER.MAX_ITER of the demo config.

    Returns:
        The scores on the validation split.
    """
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise RawError(
            f"{output_directory}: is not an empty directory; choose a new one with --output"
        )
    dataset_directory = output_directory / "scenes"
    raw_directory = dataset_directory / "raw"
    write_scene_dataset(dataset_directory)
    for split in SPLIT_SIZES:
        register_raw_dataset(f"scenes_{split}", dataset_directory / f"{split}.json", raw_directory)
    cfg = load_config("demo", ["SOLVER.MAX_ITER", step_count] if step_count else [])
    cfg.OUTPUT_DIR = str(output_directory)
    with suppress_stdout():
        results = train(cfg, progress=True)
    image = _draw_demo_image(Detectron2Detector(output_directory), raw_directory)
    save_image(OutputDirectory(output_directory, "demo"), DEMO_IMAGE_FILE_NAME, image)
    return results


def _draw_demo_image(detector: Detectron2Detector, raw_directory: Path) -> np.ndarray:
    """Draw the mosaic, the front-end output and the detections of two validation frames."""
    cell_size = (round(SCENE_HEIGHT * _CELL_SCALE), round(SCENE_WIDTH * _CELL_SCALE))
    # A center crop is enlarged exactly 2x, since resampling would blur the color filter pattern.
    crop_height, crop_width = (length // 2 for length in cell_size)
    top = (SCENE_HEIGHT - crop_height) // 2
    left = (SCENE_WIDTH - crop_width) // 2
    rows = []
    for path in sorted(raw_directory.glob("val_*"))[:2]:
        frame = read_raw(path)
        mosaic = colorize_mosaic(frame)[top : top + crop_height, left : left + crop_width]
        (detections,) = detector.stream([frame], pictures=True)
        no_detections = detections[detections.scores > 1]
        confident_detections = detections[detections.scores > DEFAULT_SCORE_THRESHOLD]
        rows.append(
            [
                ("Simulated RAW mosaic (center)", mosaic.repeat(2, 0).repeat(2, 1)),
                ("Front-end output", draw_detections(no_detections, cell_size)),
                ("Detections", draw_detections(confident_detections, cell_size)),
            ]
        )
    return make_image_grid(rows, cell_size)
