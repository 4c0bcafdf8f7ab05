"""The results of a comparison, and their aggregation over seeds."""

from __future__ import annotations

import math
import re
import statistics
from dataclasses import dataclass, field

import numpy as np

from rawdet.evaluation.average_precision import Estimate
from rawdet.evaluation.score_record import ScoreRecord
from rawdet.evaluation.training_summary import TrainingSummary
from rawdet.simulation.exposure import Exposure

PUBLISHED_AP = {
    "rgb": "50.5 ± 0.5",
    "raw_naive": "31.3 ± 1.2",
    "raw_gamma": "51.4 ± 0.3",
    "raw_erf": "49.3 ± 0.2",
    "raw_yj": "52.6 ± 0.4",
}
"""AP on PASCALRAW val in Table 1 of Ljungbergh et al., by config name."""


@dataclass
class RunResult:
    """The result of training one experiment with one seed.

    Attributes:
        seed: the random seed; negative if the run was not seeded.
        status: "finished", "diverged", or the reason why the run has no scores.
        records: the scores by exposure.
        parameter_history: the (iteration, value) pairs of each front-end parameter.
        training: the run's detector, data and schedule.
    """

    seed: int
    status: str = "finished"
    records: dict[Exposure, ScoreRecord] = field(default_factory=dict)
    parameter_history: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    training: TrainingSummary | None = None

    @property
    def seed_label(self) -> str:
        """The seed as text, such as "seed 1" or "no seed"."""
        return f"seed {self.seed}" if self.seed >= 0 else "no seed"


@dataclass
class Experiment:
    """One configuration in a comparison, and its runs.

    Attributes:
        name: the front-end specification or config name, with any overrides.
        runs: the result of each seed.
        parameter_count: the number of parameters of the front-end.
        latency_ms: the front-end's time for one frame.
        published_ap: the matching entry of `PUBLISHED_AP`, if there is one.
    """

    name: str
    runs: list[RunResult] = field(default_factory=list)
    parameter_count: int | None = None
    latency_ms: float | None = None
    published_ap: str | None = None

    @property
    def label(self) -> str:
        """The shortened name for figures, such as "gamma, LR_FACTOR=8"."""
        return re.sub(r",MODEL\.FRONTEND\.(OPTIONS\.)?", ", ", self.name)

    @property
    def scored_run_count(self) -> int:
        """The number of runs that have scores."""
        return sum(bool(run.records) for run in self.runs)

    def compute_mean_and_std(self, exposure: Exposure, metric_key: str) -> tuple[float, float]:
        """Return the runs' mean and sample standard deviation of `metric_key` at `exposure`.

        The mean is NaN if no run has the score, and the standard deviation if fewer than two do.
        """
        scores = (record.values.get(metric_key, math.nan) for record in self._get_records(exposure))
        values = [score for score in scores if math.isfinite(score)]
        mean = statistics.fmean(values) if values else math.nan
        return mean, statistics.stdev(values) if len(values) > 1 else math.nan

    def compute_mean_record(self, exposure: Exposure, metric_key: str) -> ScoreRecord | None:
        """Average the runs' bootstrap samples of `metric_key` at `exposure`, if there are any."""
        samples = [
            record.bootstrap_samples[metric_key]
            for record in self._get_records(exposure)
            if metric_key in record.bootstrap_samples
        ]
        if not samples:
            return None
        mean_samples = np.mean(samples, axis=0)
        full_dataset_score = float(mean_samples[0])  # the other elements are resamples
        return ScoreRecord(
            self.name, exposure, {metric_key: full_dataset_score}, {metric_key: mean_samples}
        )

    def compute_mean_estimate(self, exposure: Exposure, metric_key: str) -> Estimate:
        """Return the runs' mean of `metric_key` at `exposure`, and its interval if any."""
        if record := self.compute_mean_record(exposure, metric_key):
            return record.compute_estimate(metric_key)
        return Estimate(self.compute_mean_and_std(exposure, metric_key)[0], math.nan, math.nan)

    def _get_records(self, exposure: Exposure) -> list[ScoreRecord]:
        return [run.records[exposure] for run in self.runs if exposure in run.records]


def compute_mean_records(experiments: list[Experiment], metric_key: str) -> list[ScoreRecord]:
    """Return the seed-averaged record of each exposure and experiment, ordered by exposure.

    Args:
        experiments: the experiments whose runs are averaged.
        metric_key: a key of `ScoreRecord.bootstrap_samples`, such as "AP50".
    """
    records = (
        experiment.compute_mean_record(exposure, metric_key)
        for exposure in list_exposures(experiments)
        for experiment in experiments
    )
    return [record for record in records if record is not None]


def list_exposures(experiments: list[Experiment]) -> list[Exposure]:
    """Return the evaluated EVs, brightest first, followed by the named illuminations."""
    exposures = {
        exposure
        for experiment in experiments
        for run in experiment.runs
        for exposure in run.records
    }
    return sorted(
        exposures,
        key=lambda exposure: (1, exposure) if isinstance(exposure, str) else (0, -exposure),
    )


def get_primary_exposure(experiments: list[Experiment]) -> Exposure:
    """Return the first of `list_exposures`, or 0 EV if no run has scores."""
    return next(iter(list_exposures(experiments)), 0.0)


def list_scored_classes(experiments: list[Experiment]) -> list[str]:
    """Return the names of the classes that have ground-truth boxes, and therefore an AP."""
    score_dicts = (
        record.values
        for experiment in experiments
        for run in experiment.runs
        for record in run.records.values()
    )
    finite_metric_keys = (
        key for values in score_dicts for key, value in values.items() if math.isfinite(value)
    )
    class_keys = (key for key in finite_metric_keys if key.startswith("AP-"))
    return list(dict.fromkeys(key.removeprefix("AP-") for key in class_keys))
