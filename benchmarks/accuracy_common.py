"""Set-up that the accuracy benchmarks share: arguments, simulated datasets and scoring."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rawdet import Detector
from rawdet.cli import main
from rawdet.commands.evaluate import read_dataset, run_evaluation
from rawdet.evaluation.average_precision import compute_bootstrap_estimate
from rawdet.evaluation.class_map import ClassMap
from rawdet.evaluation.matching import MatchResult
from rawdet.evaluation.runner import EvaluationConfig, evaluate_dataset
from rawdet.labels.label_set import LabelSet
from rawdet.report.tables import format_estimate


def build_argument_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser of the positional arguments PHOTOS_DIR and WORK_DIR."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("photos_directory", type=Path, metavar="PHOTOS_DIR")
    parser.add_argument("work_directory", type=Path, metavar="WORK_DIR")
    return parser


def run_cli(*arguments: object) -> None:
    """Run the `rawdet` command in this process."""
    main([str(argument) for argument in arguments])


def simulate_splits(
    photos_directory: Path,
    output_directory: Path,
    splits: Sequence[str] = ("train", "val"),
    options: Sequence[str] = (),
) -> Path:
    """Run `rawdet simulate`, unless every split is already in `output_directory`.

    Args:
        photos_directory: holds images/ and a COCO file SPLIT.json for each split.
        output_directory: the simulated dataset's directory, which is returned.
        splits: the names of the splits.
        options: further arguments of `rawdet simulate`.
    """
    if not all((output_directory / f"{split}.json").exists() for split in splits):
        label_files = [photos_directory / f"{split}.json" for split in splits]
        paths = ["--images", photos_directory / "images", "--output", output_directory]
        run_cli("simulate", *label_files, *paths, *options)
    return output_directory


def match_dataset(detector: Detector, labels: LabelSet) -> tuple[list[MatchResult], ClassMap]:
    """Return each frame's detections matched to `labels`, and the class map that was used."""
    class_map = ClassMap(labels.class_names, detector.class_names)
    return evaluate_dataset(labels.records, [EvaluationConfig(detector)], class_map)[0], class_map


def evaluate_person_ap(
    detector: Detector, model_name: str, dataset: Path, report_directory: Path
) -> np.ndarray:
    """Run `rawdet eval --classes person`, and return the bootstrap samples of its AP.

    Args:
        detector: the model to score.
        model_name: its name in the report.
        dataset: a dataset's directory or label file.
        report_directory: where the report is written.
    """
    labels = read_dataset(str(dataset))
    (record,) = run_evaluation(
        labels, detector, model_name, report_directory, selected_classes=["person"]
    ).records
    return record.bootstrap_samples["AP"]


def format_samples(samples: np.ndarray, signed: bool = False) -> str:
    """Return the estimate and the 95% interval of bootstrap `samples` as text."""
    return format_estimate(compute_bootstrap_estimate(samples), "+" if signed else "")
