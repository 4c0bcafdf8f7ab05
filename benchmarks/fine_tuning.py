"""Measure the gain of `rawdet train DATASET --model MODEL`, with its defaults, over MODEL.

    python benchmarks/fine_tuning.py drawn MODEL WORK_DIR
    python benchmarks/fine_tuning.py photos MODEL WORK_DIR PHOTOS_DIR
    python benchmarks/fine_tuning.py folds MODEL WORK_DIR DATASET_DIR

`drawn` trains on 50 of the demo's scenes, with class names that COCO lacks. `photos` trains on the
simulated training photos. `folds` is two-fold cross-validation on a small VOC dataset. Training
gets one split, from which it holds out its own validation frames. Each task is then scored, as
`rawdet eval` does, on frames that neither trained the model nor selected its checkpoint.
"""

from __future__ import annotations

import argparse
import json
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from accuracy_common import format_samples, match_dataset, run_cli, simulate_splits

from rawdet import Detector, load_detector
from rawdet.commands.demo import write_scene_dataset
from rawdet.commands.evaluate import read_dataset
from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.class_map import ClassMap
from rawdet.evaluation.matching import MatchResult
from rawdet.labels.label_set import LabelSet

StageMatches = dict[str, tuple[list[MatchResult], ClassMap]]


@dataclass(frozen=True)
class Setup:
    """The initial model, the directory for datasets and runs, and any config overrides."""

    model: str
    work_directory: Path
    overrides: Sequence[str]


def train_detector(setup: Setup, label_path: Path, run_name: str) -> Detector:
    """Run or resume `rawdet train`, and return the run's detector."""
    run_directory = setup.work_directory / run_name
    options = ["--model", setup.model, "--output", run_directory, "--resume"]
    resume_note = ", resumed" if run_directory.exists() else ""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    run_cli("train", label_path, *options, "SEED", 0, *setup.overrides)
    wall_seconds = time.perf_counter() - wall_start
    cpu_seconds = time.process_time() - cpu_start
    print(f"Training took {wall_seconds:.0f} s ({cpu_seconds:.0f} CPU-s){resume_note}", flush=True)
    return load_detector(run_directory)


def match_stages(detector: Detector, labels: LabelSet, initial_model: str = "") -> StageMatches:
    """Evaluate `detector` on `labels`, and `initial_model` too if it is given."""
    matches = {"after": match_dataset(detector, labels)}
    if initial_model:
        matches["before"] = match_dataset(load_detector(initial_model), labels)
    return matches


def print_scores(folds: list[StageMatches], focus_class: str = "") -> None:
    """Print AP and AP50 over the frames of all `folds`, the AP of `focus_class`, and the gains."""
    matches = {stage: [fold[stage] for fold in folds] for stage in folds[0]}
    metrics = [("AP", ""), ("AP50", "")]
    if focus_class:
        metrics.append(("AP", focus_class))
    for metric, class_name in metrics:
        samples = {}
        for stage, fold_matches in matches.items():
            class_map = fold_matches[0][1]
            frames = [frame for fold_frames, _ in fold_matches for frame in fold_frames]
            class_index = class_map.names.index(class_name) if class_name else None
            scores = BootstrapAP(frames, class_map.scored_class_count)
            samples[stage] = scores.compute_bootstrap_samples(metric, class_index)
        cells = [f"{stage} {format_samples(values)}" for stage, values in samples.items()]
        if "before" in samples:
            gain = samples["after"] - samples["before"]
            cells.append(f"gain {format_samples(gain, signed=True)}")
        print(f"{class_name or 'all classes'}, {metric}:", "; ".join(cells), flush=True)


def run_drawn_task(setup: Setup) -> None:
    """Train and evaluate on drawn scenes with new class names."""
    dataset = setup.work_directory / "drawn"
    write_scene_dataset(dataset)
    for split, frame_count in (("train", 50), ("val", 60)):
        labels = json.loads((dataset / f"{split}.json").read_text())
        labels["images"] = labels["images"][:frame_count]
        image_ids = {image["id"] for image in labels["images"]}
        labels["annotations"] = [
            annotation
            for annotation in labels["annotations"]
            if annotation["image_id"] in image_ids
        ]
        for category, name in zip(labels["categories"], ("alpha", "beta", "gamma"), strict=True):
            category["name"] = name
        (dataset / f"{split}.json").write_text(json.dumps(labels))
    detector = train_detector(setup, dataset / "train.json", "drawn-run")
    print_scores([match_stages(detector, read_dataset(str(dataset)))])


def run_photos_task(setup: Setup, photos_directory: Path) -> None:
    """Train and evaluate on the simulated photos."""
    dataset = simulate_splits(photos_directory, setup.work_directory / "photos")
    detector = train_detector(setup, dataset / "train.json", "photos-run")
    print_scores([match_stages(detector, read_dataset(str(dataset)), setup.model)], "person")


def run_folds_task(setup: Setup, source_dataset: Path) -> None:
    """Cross-validate on contiguous halves of a dataset, since adjacent frames are similar."""
    dataset = setup.work_directory / "folds"
    shutil.copytree(source_dataset, dataset, copy_function=shutil.copyfile, dirs_exist_ok=True)
    dataset.chmod(0o755)
    image_ids = (dataset / "val.txt").read_text().split()
    (dataset / "classes.txt").write_text("person\nbicycle\ncar\n")
    middle = (len(image_ids) + 1) // 2
    (dataset / "a.txt").write_text("\n".join(image_ids[:middle]))
    (dataset / "b.txt").write_text("\n".join(image_ids[middle:]))
    folds = []
    for train_split, test_split in ("ab", "ba"):
        detector = train_detector(setup, dataset / f"{train_split}.txt", f"fold-{train_split}")
        labels = read_dataset(str(dataset / f"{test_split}.txt"))
        folds.append(match_stages(detector, labels, setup.model))
        print_scores(folds[-1:])
    print("Both folds:")
    print_scores(folds)


if __name__ == "__main__":
    tasks: dict[str, Callable[..., None]] = {
        "drawn": run_drawn_task,
        "photos": run_photos_task,
        "folds": run_folds_task,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("work_directory", type=Path, metavar="WORK_DIR")
    parser.add_argument("data_directories", type=Path, nargs="*", metavar="DIR")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY VALUE")
    args = parser.parse_args()
    tasks[args.task](Setup(args.model, args.work_directory, args.overrides), *args.data_directories)
