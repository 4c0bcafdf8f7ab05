"""Measure the default model's AP loss in bfloat16 and as an INT8 export, on the simulated photos.

    python benchmarks/precisions.py PHOTOS_DIR WORK_DIR [--forms bfloat16 int8] [--split val]

The INT8 export is calibrated on training frames. Every precision runs at the photos' own size.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from accuracy_common import (
    build_argument_parser,
    format_samples,
    match_dataset,
    run_cli,
    simulate_splits,
)

from rawdet import Detector, load_detector
from rawdet.commands.evaluate import read_dataset
from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.report.tables import format_markdown_table

PRECISIONS = ("bfloat16", "int8")


def build_detector(precision: str, dataset: Path) -> Detector:
    """Return the default model in `precision`, calibrated on `dataset` if that is int8."""
    if precision != "int8":
        return load_detector(size=0, bfloat16=precision == "bfloat16")
    frames = [record["file_name"] for record in read_dataset(str(dataset / "train.json")).records]
    onnx_path = dataset.parent / "int8.onnx"
    run_cli("export", "--int8", "--size", 0, "--output", onnx_path, "--frames", *frames)
    return load_detector(onnx_path)


def evaluate_precision(precision: str, dataset: Path, split: str) -> np.ndarray:
    """Return the bootstrap samples of AP and of person AP, as two rows."""
    labels = read_dataset(str(dataset / f"{split}.json"))
    matches, class_map = match_dataset(build_detector(precision, dataset), labels)
    scores = BootstrapAP(matches, class_map.scored_class_count)
    class_indices = (None, class_map.names.index("person"))
    return np.array([scores.compute_bootstrap_samples("AP", index) for index in class_indices])


if __name__ == "__main__":
    parser = build_argument_parser(__doc__)
    parser.add_argument(
        "--forms", dest="precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS
    )
    parser.add_argument("--split", default="val")
    args = parser.parse_args()
    dataset = simulate_splits(args.photos_directory, args.work_directory / "photos")
    baseline = evaluate_precision("float32", dataset, args.split)
    rows = [["Precision", "AP", "Person AP"], ["float32", *map(format_samples, baseline)]]
    for precision in args.precisions:
        differences = evaluate_precision(precision, dataset, args.split) - baseline
        rows.append([precision, *(format_samples(row, signed=True) for row in differences)])
    print(format_markdown_table(rows))
