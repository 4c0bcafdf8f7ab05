"""Measure AP on real scenes in real light, which are model-labeled and then darkened.

    python benchmarks/real_light.py LINEAR_RGB_DIR WORK_DIR MODEL... [--conditions ...]

LINEAR_RGB_DIR holds nearly noise-free 16-bit PNG files of linear camera RGB, and color.json with
each file's `white_balance` and `color_matrix`. Each becomes a DNG with the noise profile of the
`ideal` camera. DETR labels them in their own light, so MODEL must be another detector.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from frontend_table import add_table_arguments, evaluate_cells, format_table

from rawdet import load_detector
from rawdet.raw.color import compute_camera_from_xyz
from rawdet.raw.frame import SITE_CHANNEL, subsample_to_mosaic
from rawdet.raw.io.dng.writer import write_dng
from rawdet.simulation.camera import CAMERA_PRESETS

CONDITIONS = {"original": 0.0, "dark4": -4.0, "dark6": -6.0}
BLACK = 2048
WHITE = 65535
# Labels that are drawn on a baseline's image cannot favor `adaptive`.
LABELING_FRONTEND = "rgb_tone_mapped"
LABELING_SIZE = 512
MIN_LABEL_SCORE = 0.9
MIN_IGNORED_SCORE = 0.6  # a box between the two scores is an ignore region
MIN_BOXES_PER_CLASS = 20  # rarer classes are mostly errors, such as a window labeled "tv"


def write_raw_files(source_directory: Path, raw_directory: Path) -> list[Path]:
    """Convert each PNG in `source_directory` to a Bayer DNG, and return the paths."""
    raw_directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for name, color in json.loads((source_directory / "color.json").read_text()).items():
        rgb = cv2.imread(source_directory / name, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
        levels = subsample_to_mosaic(rgb, np.reshape(SITE_CHANNEL, (2, 2))) / WHITE
        matrix = tuple(np.ravel(color["color_matrix"]))
        paths.append((raw_directory / name).with_suffix(".dng"))
        with paths[-1].open("wb") as file:
            write_dng(
                file,
                np.rint(BLACK + levels * (WHITE - BLACK)).astype(np.uint16),
                black=(BLACK,) * 4,
                white=WHITE,
                white_balance=color["white_balance"],
                camera_from_xyz=compute_camera_from_xyz(matrix, tuple(color["white_balance"])),
                noise=CAMERA_PRESETS["ideal"].noise,
            )
    return paths


def write_model_labels(raw_paths: list[Path], label_path: Path) -> None:
    """Write DETR's detections of the frequent classes as a COCO file."""
    detector = load_detector(frontend=LABELING_FRONTEND, size=LABELING_SIZE)
    images = []
    annotations = []
    for image_id, (path, result) in enumerate(
        zip(raw_paths, detector.stream(raw_paths), strict=True)
    ):
        height, width = result.sensor_size
        images.append({"id": image_id, "file_name": path.name, "width": width, "height": height})
        result = result[result.scores >= MIN_IGNORED_SCORE]
        for box, score, class_index in zip(
            result.boxes, result.scores, result.classes, strict=True
        ):
            annotations.append(
                {
                    "id": len(annotations),
                    "image_id": image_id,
                    "category_id": int(class_index),
                    "bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()],
                    "iscrowd": int(score < MIN_LABEL_SCORE),
                }
            )
    box_counts = Counter(label["category_id"] for label in annotations if not label["iscrowd"])
    class_indices = [index for index, count in box_counts.items() if count >= MIN_BOXES_PER_CLASS]
    content = {
        "images": images,
        "annotations": [label for label in annotations if label["category_id"] in class_indices],
        "categories": [{"id": i, "name": detector.class_names[i]} for i in sorted(class_indices)],
    }
    label_path.write_text(json.dumps(content))


def main() -> None:
    """Parse the arguments, build the dataset if it is missing, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source_directory", type=Path, metavar="LINEAR_RGB_DIR")
    parser.add_argument("work_directory", type=Path, metavar="WORK_DIR")
    add_table_arguments(parser, list(CONDITIONS))
    args = parser.parse_args()
    dataset = args.work_directory / "real_light"
    if not (dataset / "val.json").exists():
        raw_paths = write_raw_files(args.source_directory, dataset / "raw")
        write_model_labels(raw_paths, dataset / "val.json")
    evaluate_cells(args, lambda name: (dataset, CONDITIONS[name]))
    print(format_table(args.work_directory, args.models, list(CONDITIONS)))


if __name__ == "__main__":
    main()
