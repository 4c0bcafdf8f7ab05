"""The results of an evaluation."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.class_map import ClassMap
from rawdet.evaluation.error_analysis import ErrorAnalysis
from rawdet.evaluation.score_record import ScoreRecord
from rawdet.evaluation.training_summary import TrainingSummary
from rawdet.report.metadata import Fields, ReportMetadata, describe_training, format_count
from rawdet.report.tables import format_exposure


@dataclass(frozen=True)
class EvaluationResult:
    """The result of evaluating one front-end at one exposure.

    Attributes:
        record: the front-end's name, the exposure and the scores.
        scores: the matches and per-class rankings from which `record` was computed.
        error_analysis: the best threshold of each class, and the errors at those thresholds.
        worst_frames_image: an (H, W, 3) uint8 RGB grid of the frames with the most errors.
        tag_records: the scores on the frames with each tag.
    """

    record: ScoreRecord
    scores: BootstrapAP
    error_analysis: ErrorAnalysis
    worst_frames_image: np.ndarray | None = None
    tag_records: dict[str, ScoreRecord] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.record.name}, {format_exposure(self.record.exposure)}"


@dataclass(frozen=True)
class EvaluationReport:
    """All results of evaluating one model on one dataset.

    Attributes:
        model: the name of the model.
        metadata: the dataset, the versions and the command.
        classes: the mapping between the classes of the model and those of the dataset.
        results: one result for each front-end and exposure.
        training: how the model was trained, if it is a run.
        frame_count_by_tag: in the order of `group_frames_by_tag`.
        split_note: sentences on how the model's training used the scored frames, if it did.
    """

    model: str
    metadata: ReportMetadata
    classes: ClassMap
    results: list[EvaluationResult]
    training: TrainingSummary | None = None
    frame_count_by_tag: dict[str, int] = field(default_factory=dict)
    split_note: str = ""

    @property
    def scored_classes(self) -> list[int]:
        """The indices of the classes that have ground-truth boxes, most frequent first."""
        return sorted(self.results[0].scores.scored_classes, key=lambda i: -self.count_labels(i))

    def count_labels(self, class_index: int) -> int:
        """Return the number of ground-truth boxes of a class."""
        return len(self.results[0].scores.rankings[class_index].label_frame_indices)

    @property
    def records(self) -> list[ScoreRecord]:
        return [result.record for result in self.results]

    def list_tag_records(self, tag: str) -> list[ScoreRecord]:
        """Return the scores of each result on the frames with `tag`."""
        return [result.tag_records[tag] for result in self.results]

    def describe_class_matching(self) -> list[str]:
        """Return notes on the classes that were matched as synonyms, or were not matched."""
        scored_classes = set(self.scored_classes)
        notes = [
            f"The model's class {model_class} is mapped to {dataset_class}."
            for model_class, dataset_class in self.classes.synonyms
        ]
        unmatched_names = [
            self.classes.names[index]
            for index in self.classes.find_unmatched_classes()
            if index in scored_classes
        ]
        if unmatched_names:
            notes.append(
                f"No class of the model matches {', '.join(unmatched_names)}, scored as 0. "
                "Map classes with --map NAME=OTHER, or select a subset with --classes."
            )
        return notes

    def describe_setup(self) -> Fields:
        """Return the model, its training if that is known, the data and the seeds."""
        box_count = sum(map(self.count_labels, self.scored_classes))
        fields = {
            "Model": self.model,
            "Data": f"{self.metadata.describe_data()}, with {format_count(box_count, 'box', 'es')} "
            f"in {format_count(len(self.scored_classes), 'class', 'es')}",
        }
        if self.split_note:
            fields["Split"] = self.split_note
        seeds = []
        if self.training is None:
            fields["Schedule"] = "not recorded in the model"
        else:
            fields |= describe_training(self.training)
        if self.training and self.training.schedule:
            fields |= _describe_checkpoint(self.training)
            seed = self.training.seed
            seeds.append(f"{'random' if seed is None else seed} for training")
        if self.records[0].has_interval("AP"):
            seeds.append(f"{self.metadata.bootstrap_seed} for the bootstrap")
        if any(record.exposure for record in self.records):
            seeds.append("each file’s name for the simulated exposures")
        return fields | {"Seeds": ", ".join(seeds) or "none"}


def _describe_checkpoint(training: TrainingSummary) -> Fields:
    if training.checkpoint_step is None:
        return {}
    text = f"after {format_count(training.checkpoint_step, 'step')}"
    if training.selected_on:
        text += f", selected as the best on {training.selected_on}"
    return {"Checkpoint": text}
