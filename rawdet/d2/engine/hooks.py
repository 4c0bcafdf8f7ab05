"""Training hooks that `Trainer` adds to those of Detectron2.

A hook that has state is stored in checkpoints under its class name.
"""

from __future__ import annotations

from pathlib import Path

import torch
from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from torch import nn

from rawdet.d2.data.loader import ResumableDataLoader, derive_seed, seed_cpu_generators
from rawdet.d2.runs.logs import FRONTEND_SCALAR_PREFIX
from rawdet.d2.runs.paths import RECENT_CHECKPOINT_NAME, open_run_directory

LOG_PERIOD = 20
_RECENT_CHECKPOINTS_PER_RUN = 10
_MIN_RECENT_CHECKPOINT_INTERVAL = 10  # in iterations
_MAX_LOGGED_PARAMETER_SIZE = 4


class StepSeedHook(HookBase):
    """Reseeds the random generators before each step.

    A step's random numbers then do not depend on earlier steps, evaluations or restarts.
    """

    def before_step(self) -> None:
        """Seed the generators from the run's seed, the iteration and the process rank."""
        seed = derive_seed(self.trainer.seed, self.trainer.iter, comm.get_rank())
        seed_cpu_generators(seed)
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(seed)


class DeterministicPreciseBN(HookBase):
    """Runs Detectron2's `PreciseBN` on batches that depend only on the seed and the iteration.

    Args:
        period: The number of steps between updates, or 0 to update only after the last step.
        data_loader: A loader for this hook alone, since the hook changes its seed.
        batch_count: The number of batches from which to compute the statistics.
    """

    def __init__(self, period: int, data_loader: ResumableDataLoader, batch_count: int) -> None:
        self._period = period
        self._data_loader = data_loader
        self._batch_count = batch_count

    def after_step(self) -> None:
        """Recompute the batch norm statistics at the end of each period and of training."""
        next_iter = self.trainer.iter + 1
        is_final = next_iter == self.trainer.max_iter
        if is_final or (self._period > 0 and next_iter % self._period == 0):
            self._data_loader.seed = derive_seed(self.trainer.seed, next_iter)
            precise_bn = hooks.PreciseBN(
                0, self.trainer.model, self._data_loader, self._batch_count
            )
            precise_bn.update_stats()


class RecentCheckpointHook(HookBase):
    """Overwrites model_recent.pth after each tenth of a run whose periodic checkpoints are rarer.

    Args:
        checkpoint_period: The number of steps between the periodic checkpoints.
    """

    def __init__(self, checkpoint_period: int) -> None:
        self._checkpoint_period = checkpoint_period

    def after_step(self) -> None:
        """Save the checkpoint if it is due, and delete it after the last step."""
        trainer = self.trainer
        next_iter = trainer.iter + 1
        interval = max(
            trainer.max_iter // _RECENT_CHECKPOINTS_PER_RUN, _MIN_RECENT_CHECKPOINT_INTERVAL
        )
        if next_iter == trainer.max_iter:
            open_run_directory(trainer.cfg.OUTPUT_DIR).remove_owned_file(RECENT_CHECKPOINT_NAME)
        elif (
            interval < self._checkpoint_period
            and next_iter % interval == 0
            and next_iter % self._checkpoint_period != 0
        ):
            trainer.checkpointer.save(Path(RECENT_CHECKPOINT_NAME).stem, iteration=trainer.iter)


def get_frontend_scalars(frontend: nn.Module) -> dict[str, float]:
    """Return the values of the top-level parameters of `frontend` that have at most 4 elements.

    The key is the parameter's name, or "NAME.INDEX" if the parameter has several elements.
    """
    names = []
    tensors = []
    for name, parameter in frontend.named_parameters(recurse=False):
        element_count = parameter.numel()
        if element_count > _MAX_LOGGED_PARAMETER_SIZE:
            continue
        tensors.append(parameter.detach().flatten())
        if element_count == 1:
            names.append(name)
        else:
            names += [f"{name}.{index}" for index in range(element_count)]
    values = torch.cat(tensors).tolist() if tensors else []
    return dict(zip(names, values, strict=True))


class FrontendMetricsHook(HookBase):
    """Logs the scalar parameters of the model's front-end to metrics.json and TensorBoard."""

    def __init__(self, model: nn.Module) -> None:
        self._frontend = getattr(model, "frontend", nn.Identity())

    def after_step(self) -> None:
        """Put the values in the event storage every `LOG_PERIOD` steps and after the last step."""
        next_iter = self.trainer.iter + 1
        # Reading the values synchronizes with the GPU, so skip the steps that are not logged.
        if next_iter % LOG_PERIOD and next_iter != self.trainer.max_iter:
            return
        for name, value in get_frontend_scalars(self._frontend).items():
            self.trainer.storage.put_scalar(
                FRONTEND_SCALAR_PREFIX + name, value, smoothing_hint=False
            )
