"""A resumable table of AP by model, condition and front-end, with paired intervals."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from accuracy_common import format_samples

from rawdet import load_detector
from rawdet.commands.evaluate import read_dataset
from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.class_map import ClassMap
from rawdet.evaluation.runner import EvaluationConfig, evaluate_dataset
from rawdet.report.tables import format_markdown_table

BASELINES = ("rgb", "rgb_denoised", "rgb_tone_mapped")
FRONTENDS = (*BASELINES, "adaptive")


def add_table_arguments(parser: argparse.ArgumentParser, conditions: Sequence[str]) -> None:
    """Add the arguments that select the cells to evaluate, after the WORK_DIR argument."""
    parser.add_argument("models", nargs="+", metavar="MODEL", help="as in `rawdet eval --model`")
    parser.add_argument("--conditions", nargs="*", choices=conditions, default=conditions)
    parser.add_argument("--frontends", nargs="+", choices=FRONTENDS, default=FRONTENDS)
    parser.add_argument("--size", type=int, help="as in `rawdet eval`")


def evaluate_cells(
    args: argparse.Namespace,
    prepare_condition: Callable[[str], tuple[Path, float]],
    class_names: Sequence[str] = (),
) -> None:
    """Score the cells that `args` selects as `rawdet eval` does, and save their bootstrap samples.

    Each frame's detections are kept in a journal, so a second run computes only what is missing.

    Args:
        args: has `work_directory`, and the arguments of `add_table_arguments`.
        prepare_condition: returns a condition's dataset, and the EV at which to evaluate it.
        class_names: the classes to score. The default is all.
    """
    for model in args.models if args.conditions else ():
        detector = load_detector(model, size=args.size)
        for condition, frontend in itertools.product(args.conditions, args.frontends):
            dataset, ev = prepare_condition(condition)
            labels = read_dataset(str(dataset))
            class_map = ClassMap(labels.class_names, detector.class_names, None, class_names)
            config = EvaluationConfig(detector.with_frontend(frontend), ev)
            path = _get_cell_path(args.work_directory, model, condition, frontend)
            path.parent.mkdir(parents=True, exist_ok=True)
            (matches,) = evaluate_dataset(
                labels.records, [config], class_map, journal_directory=args.work_directory
            )
            scores = BootstrapAP(matches, class_map.scored_class_count)
            np.save(path, scores.compute_bootstrap_samples("AP"))


def format_table(work_directory: Path, models: Sequence[str], conditions: Sequence[str]) -> str:
    """Return the saved cells as Markdown, with the lead of `adaptive` over the best baseline."""
    rows = [["Detector", "Light", *FRONTENDS, "Lead"]]
    for model, condition in itertools.product(models, conditions):
        paths = {name: _get_cell_path(work_directory, model, condition, name) for name in FRONTENDS}
        samples = {name: np.load(path) for name, path in paths.items() if path.exists()}
        cells = [format_samples(samples[name]) if name in samples else "" for name in FRONTENDS]
        baselines = [samples[name] for name in BASELINES if name in samples]
        lead = ""
        if baselines and "adaptive" in samples:
            best_baseline = max(baselines, key=lambda values: values[0])
            lead = format_samples(samples["adaptive"] - best_baseline, signed=True)
        if samples:
            rows.append([Path(model).stem, condition, *cells, lead])
    return format_markdown_table(rows)


def _get_cell_path(work_directory: Path, model: str, condition: str, frontend: str) -> Path:
    return work_directory / "samples" / Path(model).stem / condition / f"{frontend}.npy"
