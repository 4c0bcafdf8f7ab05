"""Keeping the checkpoint with the highest validation AP, among them the initial model."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn

from rawdet.d2.checkpoint.checkpointer import RawCheckpointer
from rawdet.d2.checkpoint.loading import read_checkpoint
from rawdet.d2.data.catalog import read_dataset_labels
from rawdet.d2.data.fingerprint import compute_dataset_fingerprint
from rawdet.d2.engine.scoring import (
    EvaluationResults,
    compute_mean_box_ap,
    evaluate_without_output,
)
from rawdet.d2.runs.directory import load_trained_model
from rawdet.d2.runs.paths import BEST_CHECKPOINT_NAME, open_run_directory
from rawdet.d2.runs.provenance import get_result_settings, get_training_settings
from rawdet.evaluation.holdout import SPLIT_FILE_NAME, RunSplit, read_model_split
from rawdet.utils.errors import RawError, StrPath
from rawdet.utils.hashing import compute_fingerprint

if TYPE_CHECKING:
    from rawdet.d2.engine.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """The "selection" entry of the selected checkpoint. The field names are part of its format.

    Attributes:
        step_count: the steps that the checkpoint has completed, or 0 for the initial model.
        ap: its box AP on `TEST.SELECTION_DATASET`, in percent.
        initial_ap: that of the initial model, or None if it cannot be scored.
        fingerprint: the fingerprint of that dataset and of the evaluation settings.
    """

    step_count: int
    ap: float
    initial_ap: float | None
    fingerprint: str


def read_selection(run_directory: StrPath) -> Selection | None:
    """Return the score of a run's selected checkpoint, or None if it has no such checkpoint."""
    path = Path(run_directory, BEST_CHECKPOINT_NAME)
    entry = read_checkpoint(str(path)).get("selection") if path.is_file() else None
    return Selection(**entry) if entry else None


class CheckpointSelector:
    """Scores a trainer's model on `TEST.SELECTION_DATASET`, and saves the best weights.

    The score is stored in the file of those weights, so the two cannot disagree after a crash.
    Every process must call each method.

    Args:
        trainer: the trainer, whose `test` method evaluates the models.

    Attributes:
        selection: the best checkpoint so far, or None.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.selection: Selection | None = None
        self._trainer = trainer
        self._cfg = trainer.cfg.clone()
        self._cfg.defrost()
        self._cfg.DATASETS.TEST = (self._cfg.TEST.SELECTION_DATASET,)
        self._initial_ap: float | None = None
        self._fingerprint = ""

    def start_selection(self) -> None:
        """Record the split. Restore the selection of a resumed run, or score the initial model."""
        cfg = self._cfg
        start_iter = self._trainer.start_iter
        self._write_split()
        self._fingerprint = _compute_validation_fingerprint(cfg)
        saved = read_selection(cfg.OUTPUT_DIR) if start_iter else None
        if saved and saved.fingerprint == self._fingerprint:
            self.selection = saved
            self._initial_ap = saved.initial_ap
        else:
            self._score_stored_models(saved)
        period = cfg.TEST.EVAL_PERIOD
        # The run may have stopped between saving this step and scoring it.
        if period > 0 and 0 < start_iter < self._trainer.max_iter and start_iter % period == 0:
            self.score_current_model(start_iter)

    def score_current_model(self, step_count: int) -> EvaluationResults:
        """Evaluate the trainer's model after `step_count` steps, and save it if it is the best."""
        results = evaluate_without_output(self._trainer.test, self._cfg, self._trainer.model)
        self._update_selection(step_count, _broadcast_ap(results), self._trainer.checkpointer)
        return results

    def finish_selection(self) -> EvaluationResults:
        """Score the final model, and return the selected model's results on `DATASETS.TEST`."""
        trainer = self._trainer
        is_test_dataset = tuple(trainer.cfg.DATASETS.TEST) == self._cfg.DATASETS.TEST
        if is_test_dataset:
            results = trainer.test(trainer.cfg, trainer.model)
            self._update_selection(trainer.max_iter, _broadcast_ap(results), trainer.checkpointer)
        else:
            self.score_current_model(trainer.max_iter)
        logger.info("Selected on %s: %s", self._cfg.TEST.SELECTION_DATASET, self.selection)
        if self.selection and self.selection.step_count != trainer.max_iter:
            model, cfg = self._load_selected_model(trainer.cfg)
            return trainer.test(cfg, model)
        return results if is_test_dataset else trainer.test(trainer.cfg, trainer.model)

    def _score_stored_models(self, saved: Selection | None) -> None:
        """Select among the initial model and `saved`, whose score is for other data or settings."""
        candidates = []
        try:
            model, cfg = load_trained_model(self._cfg, trainable=True)
            results = evaluate_without_output(self._trainer.test, cfg, model)
        except RawError as error:  # it lacks every class, or a part of its weights
            logger.info("The initial model has no score: %s", error)
        else:
            self._initial_ap = _broadcast_ap(results)
            candidates.append((0, self._initial_ap, RawCheckpointer(model, cfg)))
        if saved:
            model, cfg = self._load_selected_model(self._cfg)
            ap = _broadcast_ap(evaluate_without_output(self._trainer.test, cfg, model))
            candidates.append((saved.step_count, ap, RawCheckpointer(model, cfg)))
        if candidates:  # one write, so that a crash cannot lose the better model
            self._update_selection(*max(reversed(candidates), key=lambda item: item[1] or 0))

    def _load_selected_model(self, cfg: CfgNode) -> tuple[nn.Module, CfgNode]:
        cfg = cfg.clone()
        cfg.defrost()
        cfg.MODEL.WEIGHTS = str(Path(cfg.OUTPUT_DIR, BEST_CHECKPOINT_NAME))
        return load_trained_model(cfg, trainable=True)

    def _update_selection(
        self, step_count: int, ap: float | None, checkpointer: RawCheckpointer
    ) -> None:
        """Save the model of `checkpointer`, unless `ap` is lower than the best. A tie saves it."""
        if ap is None:
            return
        logger.info("Validation AP after %d steps: %.2f", step_count, ap)
        if self.selection and ap < self.selection.ap:
            return
        selection = Selection(step_count, ap, self._initial_ap, self._fingerprint)
        if selection != self.selection:
            checkpointer.save_weights(
                Path(BEST_CHECKPOINT_NAME).stem,
                iteration=step_count - 1,
                selection=asdict(selection),
            )
        self.selection = selection
        comm.synchronize()

    def _write_split(self) -> None:
        if not comm.is_main_process():
            return
        cfg = self._cfg
        split = RunSplit.from_records(
            [record for name in cfg.DATASETS.TRAIN for record in read_dataset_labels(name).records],
            read_dataset_labels(cfg.TEST.SELECTION_DATASET).records,
        )
        if self._trainer.start_iter and (saved := RunSplit.read(cfg.OUTPUT_DIR)):
            inherited_keys = saved.training_keys
            validation_keys = split.validation_keys | saved.validation_keys
        else:
            validation_keys = split.validation_keys
            # A resumed run holds out the frames that are not among the training keys.
            inherited_keys = read_model_split(cfg.MODEL.WEIGHTS).training_keys - validation_keys
        split = RunSplit(split.training_keys | inherited_keys, validation_keys)
        open_run_directory(cfg.OUTPUT_DIR).write_json(SPLIT_FILE_NAME, split.to_dict())


def _broadcast_ap(results: EvaluationResults) -> float | None:
    """Return the box AP in the main process's `results`, in every process."""
    return comm.all_gather(compute_mean_box_ap(results))[0]


def _compute_validation_fingerprint(cfg: CfgNode) -> str:
    """Return a fingerprint of all that a validation score depends on, except for the weights."""
    ignored_keys = {*get_training_settings(cfg), "DATASETS.TEST", "TEST.SELECTION_DATASET"}
    settings = {
        key: value for key, value in get_result_settings(cfg).items() if key not in ignored_keys
    }
    dataset_fingerprint = compute_dataset_fingerprint(cfg, cfg.TEST.SELECTION_DATASET)
    return compute_fingerprint(sorted(settings.items()), dataset_fingerprint)
