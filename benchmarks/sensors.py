"""Measure a detector's person AP on other simulated sensors, relative to Bayer.

    python benchmarks/sensors.py PHOTOS_DIR WORK_DIR --model MODEL [--cameras ...] [--split val]

PHOTOS_DIR holds images/ and the split's labels. Each figure comes from `rawdet eval
--classes person`, and the intervals are paired across cameras. This evaluates the requested
cameras, and prints a table of every result in WORK_DIR.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from accuracy_common import (
    build_argument_parser,
    evaluate_person_ap,
    format_samples,
    simulate_splits,
)

from rawdet import load_detector
from rawdet.report.tables import format_markdown_table
from rawdet.simulation.mosaic_camera import MOSAIC_CAMERA_PRESETS

CAMERAS = ("ideal", *MOSAIC_CAMERA_PRESETS)


def evaluate_cameras(
    model: str, photos_directory: Path, split: str, work_directory: Path, cameras: list[str]
) -> None:
    """Simulate `split` with each camera, and save the bootstrap samples of its person AP."""
    detector = load_detector(model)
    for camera in cameras:
        dataset = work_directory / camera
        simulate_splits(photos_directory, dataset, [split], ["--camera", camera])
        samples = evaluate_person_ap(detector, camera, dataset / f"{split}.json", dataset / "eval")
        np.save(dataset / "AP.npy", samples)


def format_results(work_directory: Path) -> str:
    """Return the saved results as a Markdown table."""
    bayer_samples = np.load(work_directory / "ideal/AP.npy")
    rows = [["Camera", "Person AP", "% of `ideal`"]]
    for camera in CAMERAS:
        path = work_directory / camera / "AP.npy"
        if path.exists():
            samples = np.load(path)
            percentage = "" if camera == "ideal" else format_samples(100 * samples / bayer_samples)
            rows.append([camera, format_samples(samples), percentage])
    return format_markdown_table(rows)


if __name__ == "__main__":
    parser = build_argument_parser(__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--cameras", nargs="*", default=CAMERAS, choices=CAMERAS)
    parser.add_argument("--split", default="val")
    args = parser.parse_args()
    evaluate_cameras(
        args.model, args.photos_directory, args.split, args.work_directory, args.cameras
    )
    print(format_results(args.work_directory))
