"""Selecting the checkpoint that an adaptation writes, from label-free scores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rawdet.adaptation.pseudo_label_evaluation import PseudoLabelMetrics
from rawdet.evaluation.average_precision import Estimate

# The fractions of the last checkpoint's weight update to try, if it is worse in daylight.
_UPDATE_FRACTIONS = (0.75, 0.5, 0.25)


@dataclass(frozen=True)
class ScoredCheckpoint:
    """A checkpoint and its scores.

    Attributes:
        step: the number of optimizer steps.
        update_fraction: the fraction of the change from the initial weights that it includes.
        metrics: its scores on the validation frames.
    """

    step: int
    update_fraction: float
    metrics: PseudoLabelMetrics


class StudentSelector:
    """Keeps the checkpoint with the best low-light AP, among those that improve on the start.

    Args:
        model: the modules that are trained, with their initial weights.
        evaluate_model: returns the scores of the current weights of `model`.
        report_checkpoint: is called with each checkpoint that is scored.
        keep_last: whether to score and keep only the last checkpoint.

    Attributes:
        checkpoints: the checkpoints scored so far, in order.
    """

    def __init__(
        self,
        model: nn.Module,
        evaluate_model: Callable[[], PseudoLabelMetrics],
        report_checkpoint: Callable[[ScoredCheckpoint], None],
        keep_last: bool = False,
    ) -> None:
        self._model = model
        self._evaluate_model = evaluate_model
        self._report_checkpoint = report_checkpoint
        self._keep_last = keep_last
        self._initial_weights = self._copy_weights()
        self._selected_weights: list[Tensor] | None = None
        self.checkpoints: list[ScoredCheckpoint] = []

    @property
    def selected_checkpoint(self) -> ScoredCheckpoint | None:
        """The checkpoint to write, or None for the initial weights."""
        candidates = [
            checkpoint
            for checkpoint in self.checkpoints
            if self._keep_last or checkpoint.metrics.is_improvement
        ]
        return max(candidates, key=lambda item: item.metrics.dark_ap_after.value, default=None)

    def score_checkpoint(self, step: int, is_last: bool) -> None:
        """Score the model's weights after `step` steps. They are unchanged on return.

        If the last checkpoint gains in low light but loses in daylight, it is also interpolated
        toward the initial weights, which reduces the loss faster than the gain.
        """
        if self._keep_last and not is_last:
            return
        metrics = self._score_weights(step, 1.0)
        if self._keep_last or not is_last:
            return
        last_weights = self._copy_weights()
        for fraction in _UPDATE_FRACTIONS:
            if metrics.is_improvement or not metrics.gains_in_low_light:
                break
            weight_pairs = zip(self._initial_weights, last_weights, strict=True)
            self._load_weights([initial.lerp(last, fraction) for initial, last in weight_pairs])
            metrics = self._score_weights(step, fraction)
        self._load_weights(last_weights)

    def load_selected_weights(self) -> None:
        """Give the model the weights of `selected_checkpoint`."""
        self._load_weights(self._selected_weights or self._initial_weights)

    def state_dict(self) -> dict[str, Any]:
        """Return the scores and the selected weights, as values that `torch.load` reads safely."""
        rows = []
        for checkpoint in self.checkpoints:
            step, fraction, (label_count, *estimates) = astuple(checkpoint)
            rows.append([step, fraction, label_count, [list(estimate) for estimate in estimates]])
        return {"checkpoints": rows, "weights": self._selected_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a result of `state_dict`."""
        self._selected_weights = state["weights"]
        self.checkpoints = [
            ScoredCheckpoint(
                step, fraction, PseudoLabelMetrics(label_count, *map(Estimate._make, estimates))
            )
            for step, fraction, label_count, estimates in state["checkpoints"]
        ]

    def _score_weights(self, step: int, update_fraction: float) -> PseudoLabelMetrics:
        checkpoint = ScoredCheckpoint(step, update_fraction, self._evaluate_model())
        self.checkpoints.append(checkpoint)
        if self.selected_checkpoint is checkpoint:
            self._selected_weights = self._copy_weights()
        self._report_checkpoint(checkpoint)
        return checkpoint.metrics

    def _copy_weights(self) -> list[Tensor]:
        return [parameter.detach().to("cpu", copy=True) for parameter in self._model.parameters()]

    @torch.no_grad()
    def _load_weights(self, weights: list[Tensor]) -> None:
        for parameter, weight in zip(self._model.parameters(), weights, strict=True):
            parameter.copy_(weight)
