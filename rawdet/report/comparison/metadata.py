"""The setup that a comparison's report states."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from rawdet.report.comparison.results import Experiment
from rawdet.report.metadata import Fields, ReportMetadata, describe_training
from rawdet.report.tables import CaptionedTable


def _describe_experiment(experiment: Experiment) -> Fields:
    summaries = [run.training for run in experiment.runs if run.training]
    if not summaries:
        return {}
    seeds = ("random" if summary.seed is None else str(summary.seed) for summary in summaries)
    seed_text = ", ".join(seeds) if summaries[0].schedule else "none"
    # Only a finished run has the factors of its learning rate.
    summary = max(summaries, key=lambda item: item.checkpoint_step is not None)
    return describe_training(summary) | {"Seeds": seed_text}


def describe_setup(
    experiments: list[Experiment], metadata: ReportMetadata
) -> tuple[Fields, CaptionedTable | None]:
    """Return the fields that all experiments share, and a table of the others if there are any.

    An experiment with nothing to train does not count as differing in its training data.
    """
    descriptions = [_describe_experiment(experiment) for experiment in experiments]
    fields = {"Data": metadata.describe_data()}
    column_names = []
    for name in dict.fromkeys(name for description in descriptions for name in description):
        values = {description.get(name, "–") for description in descriptions}
        if name == "Training data" and len(values) > 1:
            values.discard("none")
        if len(values) == 1:
            fields[name] = values.pop()
        else:
            column_names.append(name)
    if not column_names:
        return fields, None
    rows = [["Input", *column_names]]
    for experiment, description in zip(experiments, descriptions, strict=True):
        rows.append([experiment.name, *(description.get(name, "–") for name in column_names)])
    return fields, CaptionedTable("The training of each experiment.", rows, len(rows[0]))


def list_run_entries(experiments: list[Experiment]) -> list[dict[str, Any]]:
    """Return the "runs" of report.json."""
    return [
        {
            "input": experiment.name,
            "seed": run.seed,
            "status": run.status,
            "training": asdict(run.training) if run.training else None,
        }
        for experiment in experiments
        for run in experiment.runs
    ]
