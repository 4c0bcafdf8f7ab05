"""A subclass of Detectron2's `DefaultTrainer` for RAW data and front-ends."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import build_detection_test_loader
from detectron2.engine import AMPTrainer, DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.evaluation import DatasetEvaluator, verify_results
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, EventWriter
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from rawdet.d2.checkpoint.checkpointer import RawCheckpointer
from rawdet.d2.checkpoint.migration import complete_trainer_state
from rawdet.d2.compat import override_ddp_options
from rawdet.d2.config.accessors import is_hub_model
from rawdet.d2.config.lazy import is_lazy_config
from rawdet.d2.config.loader import validate_device
from rawdet.d2.config.validation import validate_training_settings
from rawdet.d2.data.catalog import clone_with_dataset_classes
from rawdet.d2.data.dataset_mapper import RawMapper
from rawdet.d2.data.loader import ResumableDataLoader, load_training_records
from rawdet.d2.engine.frontend_pretraining import freeze_batch_norm_statistics, pretrain_frontend
from rawdet.d2.engine.hooks import (
    DeterministicPreciseBN,
    FrontendMetricsHook,
    RecentCheckpointHook,
    StepSeedHook,
)
from rawdet.d2.engine.selection import CheckpointSelector
from rawdet.d2.evaluation.predictions import RunDirectoryEvaluator
from rawdet.d2.evaluation.tiled_model import TiledModel
from rawdet.d2.modeling.frontend import BatchedInputs
from rawdet.d2.modeling.lazy import build_lazy_lr_scheduler, get_lazy_ddp_options
from rawdet.d2.modeling.meta_arch import build_raw_model
from rawdet.d2.modeling.optimization import (
    can_compile_for_gpu,
    compile_for_training,
    optimize_for_training,
)
from rawdet.d2.modeling.stem import fold_demosaic_into_stem
from rawdet.d2.runs.dataset_readers import restore_dataset_readers
from rawdet.d2.runs.logs import FrontendMetricPrinter, MetricsWriter, TensorboardWriter
from rawdet.d2.runs.migration import migrate_run_directory
from rawdet.d2.runs.paths import BEST_CHECKPOINT_NAME, find_latest_checkpoint, open_run_directory
from rawdet.d2.runs.provenance import (
    Provenance,
    compute_settings_fingerprint,
    compute_training_data_fingerprint,
)
from rawdet.d2.solver import build_optimizer
from rawdet.evaluation.holdout import SPLIT_FILE_NAME
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.hashing import compute_fingerprint


class Trainer(DefaultTrainer):
    """A `DefaultTrainer` for RAW datasets, in which a resumed run equals an uninterrupted one.

    As with `DefaultTrainer`, call `resume_or_load` and then `train`, and override the `build_*`
    methods to replace a component. The model's classes are those of `DATASETS.TRAIN`.

    Args:
        cfg: A config with the keys of `add_rawdet_config`. It is not modified.
        evaluate: Whether to evaluate on `DATASETS.TEST`, periodically and after training. With
            `TEST.SELECTION_DATASET`, the periodic evaluations use that dataset, and select the
            checkpoint on which the last one runs.
        resume: Whether to build a hub model from the latest checkpoint in `OUTPUT_DIR`, so that
            `MODEL.WEIGHTS` need not exist. Only `resume_or_load` restores the training state.

    Attributes:
        results: The metrics of the last evaluation. Empty if `evaluate` is false.
        seed: The seed of the data loader and of each step: `cfg.SEED`, or a random value if that
            is negative.
        provenance: The fingerprints of the run's settings, data and initial weights.
            `resume_or_load` sets it, in the main process only.

    Raises:
        RawError: If a dataset or a setting is invalid.
    """

    def __init__(self, cfg: CfgNode, evaluate: bool = True, resume: bool = False) -> None:
        validate_device(cfg)
        validate_training_settings(cfg)
        restore_dataset_readers(cfg)
        self._unscaled_cfg = clone_with_dataset_classes(cfg)
        self._is_evaluation_enabled = evaluate
        self.seed = cfg.SEED if cfg.SEED >= 0 else int(comm.shared_random_seed())
        self.results: dict[str, Any] = {}
        self.provenance: Provenance | None = None
        cfg = self.auto_scale_workers(self._unscaled_cfg, comm.get_world_size())
        with override_ddp_options(_get_ddp_options(cfg)):
            super().__init__(_make_constructor_config(cfg, resume))
        self.cfg = cfg
        self._selector: CheckpointSelector | None = None
        if evaluate and cfg.TEST.SELECTION_DATASET:
            self._selector = CheckpointSelector(cast(Trainer, weakref.proxy(self)))

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        """Build the model with its front-end, and compile it on a GPU if `MODEL.COMPILE` is set."""
        model = optimize_for_training(build_raw_model(_restore_amp_setting(cfg)))
        if cfg.MODEL.COMPILE and _is_cuda(cfg) and can_compile_for_gpu(cfg.MODEL.DEVICE):
            size_count = len(set(np.ravel(cfg.INPUT.MIN_SIZE_TRAIN)))
            compile_for_training(model, has_fixed_input_size=size_count == 1)
        return model

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        """Build the optimizer, with a separate learning rate for the front-end.

        Args:
            cfg: The training config.
            model: The result of `build_model`.

        Raises:
            RawError: If no parameter is trainable, or a `SOLVER` setting is invalid.
        """
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise RawError(
                "MODEL.FRONTEND.FREEZE_DETECTOR requires a front-end with parameters, and a "
                "MODEL.FRONTEND.LR_FACTOR above 0"
            )
        with wrap_errors("SOLVER", "", ValueError):
            return build_optimizer(_restore_amp_setting(cfg), model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> LRScheduler:
        """Build the scheduler of `SOLVER.LR_SCHEDULER_NAME`, or that of a LazyConfig.

        Args:
            cfg: The training config.
            optimizer: The result of `build_optimizer`.
        """
        if is_lazy_config(cfg):
            return build_lazy_lr_scheduler(cfg, optimizer)
        with wrap_errors("SOLVER", "", ValueError):
            return super().build_lr_scheduler(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> ResumableDataLoader:
        """Build an infinite loader of `DATASETS.TRAIN` that can start at any iteration."""
        return ResumableDataLoader(cfg, load_training_records(cfg), RawMapper(cfg, True))

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Iterable[BatchedInputs]:
        """Build a loader that yields each frame of a dataset once, through `RawMapper`.

        Args:
            cfg: A config, for the `INPUT` and `DATALOADER` keys.
            dataset_name: The name of a registered dataset.
        """
        return build_detection_test_loader(cfg, dataset_name, mapper=RawMapper(cfg, False))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        """Build a COCO evaluator that matches classes by name and writes to `OUTPUT_DIR`.

        Args:
            cfg: A config, for `MODEL.CLASS_NAMES` and `OUTPUT_DIR`.
            dataset_name: The name of a registered dataset.
        """
        return RunDirectoryEvaluator(cfg, dataset_name)

    @classmethod
    def test(cls, cfg: CfgNode, model: nn.Module, evaluators: Any = None) -> dict[str, Any]:
        """Evaluate on `DATASETS.TEST`, on tiles if `INPUT.RAW.TILE_SIZE` is set.

        Args:
            cfg: The training config.
            model: The result of `build_model`.
            evaluators: One evaluator for each dataset, or None for those of `build_evaluator`.
        """
        if cfg.INPUT.RAW.TILE_SIZE:
            model = TiledModel(cfg, model)
        return super().test(cfg, model, evaluators)

    def build_writers(self) -> list[EventWriter]:
        """Build the writers for the log, metrics.json and TensorBoard."""
        return [
            CommonMetricPrinter(self.max_iter),
            FrontendMetricPrinter(),
            MetricsWriter(self.cfg.OUTPUT_DIR),
            TensorboardWriter(self.cfg.OUTPUT_DIR),
        ]

    def build_hooks(self) -> list[HookBase]:
        """Replace the checkpointer, which the default hooks capture, and extend those hooks."""
        cfg = self.cfg
        # The optimizer is listed because Detectron2 0.6 leaves it out of the trainer's state.
        self.checkpointer = RawCheckpointer(
            self.model, cfg, trainer=weakref.proxy(self), optimizer=self.optimizer
        )
        if isinstance(self._trainer, AMPTrainer):  # 0.6 also leaves out the gradient scaler
            self.checkpointer.add_checkpointable("grad_scaler", self._trainer.grad_scaler)
        all_hooks = [StepSeedHook(), FrontendMetricsHook(self.checkpointer.model)]
        for hook in filter(None, super().build_hooks()):
            if isinstance(hook, hooks.PreciseBN):
                loader = self.build_train_loader(cfg)
                batch_count = cfg.TEST.PRECISE_BN.NUM_ITER
                all_hooks.append(DeterministicPreciseBN(cfg.TEST.EVAL_PERIOD, loader, batch_count))
            elif isinstance(hook, hooks.PeriodicCheckpointer):
                all_hooks += [hook, RecentCheckpointHook(cfg.SOLVER.CHECKPOINT_PERIOD)]
            elif not isinstance(hook, hooks.EvalHook):
                all_hooks.append(hook)
            elif self._is_evaluation_enabled:
                all_hooks.append(hooks.EvalHook(cfg.TEST.EVAL_PERIOD, self._evaluate_model))
        return all_hooks

    def resume_or_load(self, resume: bool = True) -> None:
        """Load the latest checkpoint with its training state, or else `MODEL.WEIGHTS`.

        Args:
            resume: Whether to continue from a checkpoint in `OUTPUT_DIR`, if there is one.

        Raises:
            RawError: If the weights do not fit the model, or if the checkpoint has different
                training data or more steps than `SOLVER.MAX_ITER`.
        """
        checkpoint_path = self.checkpointer.get_checkpoint_file() if resume else ""
        if len(set(comm.all_gather(bool(checkpoint_path)))) > 1:
            raise RawError(
                f"{self.cfg.OUTPUT_DIR}: only some machines find a checkpoint in OUTPUT_DIR; use a "
                "shared file system"
            )
        selected_path = Path(self.cfg.OUTPUT_DIR, BEST_CHECKPOINT_NAME)
        if checkpoint_path and not self._selector and selected_path.exists():
            raise RawError(
                f"{selected_path}: the run would keep opening this checkpoint; resume with "
                "evaluation and TEST.SELECTION_DATASET, or move the file away"
            )
        super().resume_or_load(resume)
        if checkpoint_path:
            self._resume_schedule(checkpoint_path)
        self._validate_frontend_initialization()
        if not comm.is_main_process():
            return
        if checkpoint_path:
            self.provenance = self._resume_provenance(checkpoint_path)
            migrate_run_directory(self.cfg.OUTPUT_DIR)
        else:
            self.provenance = Provenance.from_config(self._unscaled_cfg)
        self.checkpointer.metadata["training"] = self.provenance.to_dict()
        self.checkpointer.metadata["processes"] = comm.get_world_size()

    def before_train(self) -> None:
        """Initialize the front-end, stem and selection, position the loader, and run the hooks."""
        self._initialize_frontend_and_stem()
        if self._selector:
            self._selector.start_selection()
        elif not self.start_iter and comm.is_main_process():
            open_run_directory(self.cfg.OUTPUT_DIR).remove_owned_file(SPLIT_FILE_NAME)
        if isinstance(self.data_loader, ResumableDataLoader):
            self.data_loader.seed = self.seed
            self.data_loader.start_iter = self.start_iter
        super().before_train()

    def train(self) -> dict[str, Any]:
        """Run the training loop, and return `results`."""
        # `DefaultTrainer.train` returns the metrics only if TEST.EXPECTED_RESULTS is set.
        TrainerBase.train(self, self.start_iter, self.max_iter)
        if self.results:
            verify_results(self.cfg, self.results)
        return self.results

    def state_dict(self) -> dict[str, Any]:
        """Return the default training state, with the seed."""
        return {**super().state_dict(), "seed": self.seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state of any Detectron2 version, and its seed if `cfg.SEED` is negative."""
        state = complete_trainer_state(state, self.state_dict())
        super().load_state_dict(state)
        if self.cfg.SEED < 0:
            self.seed = state["seed"]

    def _evaluate_model(self) -> dict[str, Any]:
        # EvalHook also runs after an exception in the last step, and could mask that exception.
        if self.iter == self.max_iter - 1:
            return {}
        if not self._selector:
            self.results = self.test(self.cfg, self.model)
        elif self.iter < self.max_iter:
            self.results = self._selector.score_current_model(self.iter + 1)
        else:
            self.results = self._selector.finish_selection()
        return self.results

    def _validate_frontend_initialization(self) -> None:
        frontend_cfg = self.cfg.MODEL.FRONTEND
        frontend = getattr(self.checkpointer.model, "frontend", None)
        is_trained = (
            frontend_cfg.LR_FACTOR
            or frontend_cfg.FIT_STEPS
            or self.checkpointer.has_trained_frontend
        )
        if getattr(frontend, "has_random_init", False) and not is_trained:
            raise RawError(
                f"front-end {frontend_cfg.NAME!r} would keep its random weights; set "
                "MODEL.FRONTEND.FIT_STEPS, such as 600, or a MODEL.FRONTEND.LR_FACTOR above 0"
            )

    def _initialize_frontend_and_stem(self) -> None:
        """Apply `MODEL.FRONTEND.DEMOSAIC_IN_STEM` and `FIT_STEPS` to the loaded weights."""
        model = self.checkpointer.model
        frontend_cfg = self.cfg.MODEL.FRONTEND
        frontend: Any = getattr(model, "frontend", None)
        outputs_mosaic = getattr(frontend, "outputs_mosaic", False)
        if frontend_cfg.DEMOSAIC_IN_STEM and outputs_mosaic and self.checkpointer.is_rgb_pretrained:
            fold_demosaic_into_stem(model.backbone, self.cfg.INPUT.FORMAT)
        if frontend_cfg.FIT_STEPS and getattr(frontend, "has_random_init", False):
            if not self.checkpointer.has_trained_frontend:
                pretrain_frontend(frontend.requires_grad_(True), self.cfg, self.seed)
                frontend.requires_grad_(bool(frontend_cfg.LR_FACTOR))
            freeze_batch_norm_statistics(frontend)

    def _resume_schedule(self, checkpoint_path: str) -> None:
        if self.start_iter > self.max_iter:
            raise RawError(
                f"{checkpoint_path}: has completed {self.start_iter} steps, but SOLVER.MAX_ITER is "
                f"{self.max_iter}; increase it"
            )
        # The saved learning rates are stale if the schedule's length has changed.
        learning_rates = self.scheduler.get_lr()
        for group, learning_rate in zip(self.optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate

    def _resume_provenance(self, checkpoint_path: str) -> Provenance:
        """Return the resumed run's provenance, and raise if the training data has changed."""
        settings_fingerprint = compute_settings_fingerprint(self._unscaled_cfg)
        data_fingerprint = compute_training_data_fingerprint(self.cfg)
        saved = Provenance.from_checkpoint({"rawdet": self.checkpointer.loaded_metadata})
        saved = saved or Provenance("unknown", data_fingerprint, "unknown")
        if saved.data != data_fingerprint:
            raise RawError(
                f"{checkpoint_path}: the labels or frames of {', '.join(self.cfg.DATASETS.TRAIN)} "
                "have changed since it was saved; pass it as MODEL.WEIGHTS with a new OUTPUT_DIR"
            )
        if saved.settings != settings_fingerprint:
            # The settings changed mid-run, so the fingerprint must match no uninterrupted run.
            settings_fingerprint = compute_fingerprint(
                saved.settings, self.start_iter, settings_fingerprint
            )
        return Provenance(settings_fingerprint, data_fingerprint, saved.start)


def _is_cuda(cfg: CfgNode) -> bool:
    return cfg.MODEL.DEVICE.startswith("cuda")


def _get_ddp_options(cfg: CfgNode) -> dict[str, Any]:
    """Return the `create_ddp_model` arguments that differ from those of `DefaultTrainer`."""
    options: dict[str, Any] = {} if _is_cuda(cfg) else {"device_ids": None}
    if is_hub_model(cfg):  # some architectures have parameters that receive no gradient
        options["find_unused_parameters"] = True
    elif is_lazy_config(cfg):
        options |= get_lazy_ddp_options(cfg)
    return options


def _make_constructor_config(cfg: CfgNode, resume: bool) -> CfgNode:
    """Return the copy of `cfg` from which `DefaultTrainer` builds the model and the loop.

    Its `SOLVER.AMP.ENABLED` selects `AMPTrainer`, which requires CUDA and runs in float16. That is
    wrong on a CPU, and for a hub model, which applies bfloat16 autocast itself.
    """
    cfg = cfg.clone()
    cfg.defrost()
    cfg.SOLVER.AMP.REQUESTED = cfg.SOLVER.AMP.ENABLED
    cfg.SOLVER.AMP.ENABLED = cfg.SOLVER.AMP.ENABLED and _is_cuda(cfg) and not is_hub_model(cfg)
    if resume and (checkpoint_path := find_latest_checkpoint(Path(cfg.OUTPUT_DIR))):
        cfg.MODEL.WEIGHTS = str(checkpoint_path)
    return cfg


def _restore_amp_setting(cfg: CfgNode) -> CfgNode:
    """Return a copy of `cfg` with the `SOLVER.AMP.ENABLED` that the user set."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.SOLVER.AMP.ENABLED = cfg.SOLVER.AMP.pop("REQUESTED", cfg.SOLVER.AMP.ENABLED)
    return cfg
