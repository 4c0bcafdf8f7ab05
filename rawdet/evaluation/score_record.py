"""The result record of `eval` and `compare`, and the paired differences between such records."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rawdet.evaluation.average_precision import (
    METRICS,
    BootstrapAP,
    Estimate,
    compute_bootstrap_estimate,
    compute_percentage_estimate,
    format_metric_key,
)
from rawdet.simulation.exposure import Exposure


@dataclass(frozen=True)
class ScoreRecord:
    """The scores of one front-end or experiment at one exposure, in percent.

    Attributes:
        name: the front-end or experiment.
        exposure: an EV, or the name of an illumination.
        values: the dataset's scores by metric key, such as "AP50" or "AP50-person".
        bootstrap_samples: by metric key, the dataset's score followed by that of each resample.
            It may have fewer keys than `values`.
    """

    name: str
    exposure: Exposure
    values: dict[str, float]
    bootstrap_samples: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_scores(
        cls,
        name: str,
        exposure: Exposure,
        scores: BootstrapAP,
        class_names: Sequence[str],
        sampled_metrics: Iterable[str] = METRICS,
    ) -> ScoreRecord:
        """Build the record of all classes together and of each class that has labels.

        Args:
            name: the front-end or experiment.
            exposure: an EV, or the name of an illumination.
            scores: the evaluation of the dataset.
            class_names: the names of the class indices of `scores`.
            sampled_metrics: the metrics whose bootstrap samples are kept.
        """
        samples = {}
        for metric in sampled_metrics:
            samples[metric] = scores.compute_bootstrap_samples(metric)
            for index in scores.scored_classes:
                samples[format_metric_key(metric, class_names[index])] = (
                    scores.compute_bootstrap_samples(metric, index)
                )
        return cls(name, exposure, scores.compute_metric_values(class_names), samples)

    @classmethod
    def from_json(cls, name: str, entry: dict[str, Any]) -> ScoreRecord:
        """Build the record called `name` from an `entry` that `to_json` returned."""
        samples = {key: np.array(values) for key, values in entry["draws"].items()}
        return cls(name, entry["ev"], entry["scores"], samples)

    def with_samples(self, samples: Mapping[str, np.ndarray]) -> ScoreRecord:
        """Return a copy that also has the metrics of `samples`, shaped as `bootstrap_samples`."""
        values = self.values | {key: float(array[0]) for key, array in samples.items()}
        return replace(self, values=values, bootstrap_samples={**self.bootstrap_samples, **samples})

    def to_json(self) -> dict[str, Any]:
        """Return the entry of a stored score file, which omits `name`."""
        samples = {key: array.round(3).tolist() for key, array in self.bootstrap_samples.items()}
        return {"ev": self.exposure, "scores": self.values, "draws": samples}

    def has_interval(self, metric_key: str) -> bool:
        """Return whether enough frames had labels to resample `metric_key`."""
        return len(self.bootstrap_samples.get(metric_key, ())) > 1

    def get_samples(self, metric_key: str) -> np.ndarray:
        """Return the bootstrap samples of `metric_key`, or else only its value, or else NaN."""
        return self.bootstrap_samples.get(
            metric_key, np.array([self.values.get(metric_key, np.nan)])
        )

    def compute_estimate(self, metric_key: str) -> Estimate:
        """Return the score of `metric_key` with its 95% interval."""
        return compute_percentage_estimate(self.get_samples(metric_key))


@dataclass(frozen=True)
class PairedDifference:
    """`first` minus `second`, which were scored on the same resamples of one dataset."""

    first: ScoreRecord
    second: ScoreRecord

    def compute_estimate(self, metric_key: str) -> Estimate:
        """Return the difference in `metric_key` with its paired 95% interval."""
        first_samples = self.first.get_samples(metric_key)
        second_samples = self.second.get_samples(metric_key)
        count = min(len(first_samples), len(second_samples))  # one may have no resamples
        return compute_bootstrap_estimate(first_samples[:count] - second_samples[:count])


def list_paired_differences(records: Sequence[ScoreRecord]) -> list[PairedDifference]:
    """Return the difference of every two `records` that have the same exposure, in their order."""
    pairs = itertools.combinations(records, 2)
    return [
        PairedDifference(first, second)
        for first, second in pairs
        if first.exposure == second.exposure
    ]
