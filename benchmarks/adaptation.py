"""Measure what `rawdet adapt` gains at -7 EV and loses in daylight, on simulated RAW.

    python benchmarks/adaptation.py PHOTOS_DIR WORK_DIR --model MODEL [--frame-counts 260 10]

PHOTOS_DIR holds images/, train.json and val.json. The model is adapted with the defaults, on the
first daylight training photos without their labels. The figures are person AP on the validation
photos, with paired intervals. Results in WORK_DIR are reused, so give each model its own.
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
from rawdet.commands.adapt import adapt_detector
from rawdet.report.tables import format_markdown_table

# The dataset's directory name and the `rawdet simulate` options of each lighting condition.
CONDITIONS = {"−7 EV": ("val_dark", ["--ev", "-7"]), "Daylight": ("val_day", [])}


def evaluate_model(model: str, dataset: Path, report_directory: Path) -> np.ndarray:
    """Return the bootstrap samples of person AP, which are cached beside `report_directory`."""
    path = report_directory.with_suffix(".npy")
    if not path.exists():
        np.save(path, evaluate_person_ap(load_detector(model), model, dataset, report_directory))
    return np.load(path)


def measure_adaptation(
    photos_directory: Path, work_directory: Path, model: str, frame_count: int
) -> list[list[str]]:
    """Adapt `model` on `frame_count` frames, and return a table row for each condition."""
    training_set = simulate_splits(photos_directory, work_directory / "train_day", ["train"])
    frame_paths = sorted(training_set.glob("raw/*.dng"))[:frame_count]
    run_directory = work_directory / f"adapted_{frame_count}"
    is_improvement = adapt_detector(frame_paths, run_directory, ev=-7.0, model=model)
    rows = []
    for condition, (name, options) in CONDITIONS.items():
        row = [str(len(frame_paths)), condition]
        if not is_improvement:
            rows.append([*row, "", "", "original kept"])
            continue
        dataset = simulate_splits(photos_directory, work_directory / name, ["val"], options)
        after = evaluate_model(str(run_directory), dataset, Path(f"{run_directory}_{name}"))
        before = evaluate_model(model, dataset, work_directory / f"original_{name}")
        difference = format_samples(after - before, signed=True)
        rows.append([*row, format_samples(before), format_samples(after), difference])
    return rows


if __name__ == "__main__":
    parser = build_argument_parser(__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--frame-counts", nargs="+", type=int, default=[260, 10])
    args = parser.parse_args()
    table = [["Frames", "Light", "Original", "Adapted", "Difference"]]
    for count in args.frame_counts:
        table += measure_adaptation(args.photos_directory, args.work_directory, args.model, count)
    print(format_markdown_table(table))
