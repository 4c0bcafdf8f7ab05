"""Planning the jobs of a comparison: one for each experiment and seed."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import xxhash
from detectron2.config import CfgNode

from rawdet.d2.checkpoint.checkpointer import build_checkpoint_metadata
from rawdet.d2.checkpoint.loading import read_checkpoint
from rawdet.d2.config import find_config, load_config
from rawdet.d2.config.lazy import is_lazy_config
from rawdet.d2.data.catalog import clone_with_dataset_classes
from rawdet.d2.modeling.frontend import build_frontend_from_config
from rawdet.d2.runs.directory import is_training_complete, load_saved_config, validate_run_settings
from rawdet.d2.runs.paths import (
    CONFIG_FILE_NAME,
    DIVERGENCE_FILE_NAME,
    METRICS_FILE_NAME,
    find_latest_checkpoint,
)
from rawdet.d2.runs.provenance import Provenance, compute_settings_fingerprint, get_result_settings
from rawdet.frontends.spec import RGB_FRONTEND, parse_frontend_spec
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_text
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.redaction import redact_distinct_names

_PAPER_CONFIG_NAMES = ("rgb", "raw_naive", "raw_gamma", "raw_erf", "raw_yj")


@dataclass(frozen=True)
class Job:
    """One seed of one experiment: a run to train if necessary, and then to score.

    Attributes:
        experiment_name: The name of its row in the report.
        cfg: The config to train and score with.
        run_directory: Holds the checkpoints and logs.
        scores_path: The JSON file that caches its scores.
        is_trainable: False for a run from --runs, whose directory is never written to.
        fingerprint: Identifies the requested training. Empty if the job is not trainable.
        bfloat16: Whether to score in bfloat16.
        scoring_frontend: Replaces the run's front-end for scoring. Jobs that differ only in this
            have the same `run_directory`.
    """

    experiment_name: str
    cfg: CfgNode
    run_directory: Path
    scores_path: Path
    is_trainable: bool = True
    fingerprint: str = ""
    bfloat16: bool = False
    scoring_frontend: str | None = None

    @property
    def dataset(self) -> str:
        """The name of the validation dataset."""
        return self.cfg.DATASETS.TEST[0]

    @property
    def is_trained(self) -> bool:
        """Whether training completed its schedule without diverging."""
        return is_training_complete(self.run_directory, self.cfg) and not self.has_diverged

    @property
    def has_diverged(self) -> bool:
        """Whether the run directory records that the requested training diverged."""
        marker_path = self.run_directory / DIVERGENCE_FILE_NAME
        return marker_path.is_file() and self.fingerprint in read_text(marker_path)

    @property
    def title(self) -> str:
        """The job's name in progress messages."""
        if self.cfg.SEED < 0:
            return self.experiment_name
        return f"{self.experiment_name}, seed {self.cfg.SEED}"


def is_fully_frozen(cfg: CfgNode) -> bool:
    """Return whether the detector is frozen and the front-end is LibRaw or has no parameters."""
    if not cfg.MODEL.FRONTEND.FREEZE_DETECTOR:
        return False
    return not (cfg.MODEL.FRONTEND.NAME and list(build_frontend_from_config(cfg).parameters()))


@dataclass(frozen=True)
class _ExperimentPlan:
    """What the jobs of one experiment have in common.

    Attributes:
        name: The experiment's name, without credentials.
        config: A config file or name.
        overrides: Maps config keys to values.
        scoring_frontend: As in `Job`.
        unredacted_name: The name as it was typed, which 0.6.0 and earlier gave to the directory.
    """

    name: str
    config: str
    overrides: dict[str, str] = field(default_factory=dict)
    scoring_frontend: str | None = None
    unredacted_name: str = ""

    def find_directory_name(self, output_directory: Path) -> str:
        name, earlier_name = (
            re.sub(r"[^\w.-]", "_", text) for text in (self.name, self.unredacted_name)
        )
        exists = earlier_name and os.path.isdir(output_directory / earlier_name)
        return earlier_name if exists else name


def _plan_frontend_experiments(config: str, frontends: Sequence[str]) -> list[_ExperimentPlan]:
    specs = [parse_frontend_spec(text, allow_config_overrides=True) for text in frontends]
    name_counts = Counter(spec.name for spec in specs)
    plans = []
    for text, spec in zip(frontends, specs, strict=True):
        overrides = {"MODEL.FRONTEND.NAME": "" if spec.is_libraw else spec.name}
        for key, value in spec.options.items():
            overrides[f"MODEL.FRONTEND.OPTIONS.{key}"] = repr(value)
        overrides |= spec.config_overrides
        name = text if spec.options or name_counts[spec.name] > 1 else spec.name
        # Training has only plain LibRaw, so a variant of it is an `rgb` run that is scored with it.
        scoring_frontend = spec.name if spec.is_libraw and spec.name != RGB_FRONTEND else None
        plans.append(_ExperimentPlan(name, config, overrides, scoring_frontend, name))
    names = redact_distinct_names([plan.name for plan in plans])
    return [replace(plan, name=name) for plan, name in zip(plans, names, strict=True)]


def _find_training_plan(plan: _ExperimentPlan, plans: Sequence[_ExperimentPlan]) -> _ExperimentPlan:
    """Return the plan whose runs `plan` scores: itself, unless another has the same training."""
    if plan.scoring_frontend is None:
        return plan
    candidates = (other for other in plans if other.scoring_frontend is None)
    return next((other for other in candidates if other.overrides == plan.overrides), plan)


def plan_training_jobs(
    configs: Sequence[str],
    frontends: Sequence[str],
    seeds: Sequence[int],
    overrides: Sequence[str],
    output_directory: Path,
) -> list[Job]:
    """Plan the jobs of one experiment for each config, or for each front-end on one config.

    Args:
        configs: Config files or names.
        frontends: Specifications for `parse_frontend_spec`, which may set config keys.
        seeds: An experiment that sets SEED, or that has nothing to train, runs only once.
        overrides: KEY VALUE pairs for every experiment.
        output_directory: The parent of the run directories.

    Returns:
        The jobs in order of seed, so that an early stop leaves every experiment with a run.

    Raises:
        RawError: A config is invalid, or a run directory has a checkpoint of another training.
    """
    if frontends and len(configs) != 1:
        raise RawError(
            f"--frontends needs exactly one config in --configs, such as quick; got {len(configs)}"
        )
    if frontends:
        plans = _plan_frontend_experiments(configs[0], frontends)
    else:
        plans = [_ExperimentPlan(find_config(config).stem, config) for config in configs]
    directory_names = [plan.find_directory_name(output_directory) for plan in plans]
    if len({name.casefold() for name in directory_names}) < len(plans):
        raise RawError(
            f"experiment names must be unique, got {', '.join(directory_names)}; rename one"
        )

    base_configs = [_load_experiment_config(plan, overrides) for plan in plans]
    provenances = [Provenance.from_config(base_config) for base_config in base_configs]
    jobs = []
    for seed in dict.fromkeys(seeds):
        for plan, base_config, provenance in zip(plans, base_configs, provenances, strict=True):
            has_fixed_seed = "SEED" in plan.overrides
            if seed != seeds[0] and (has_fixed_seed or is_fully_frozen(base_config)):
                continue
            cfg = base_config.clone()
            cfg.SEED = base_config.SEED if has_fixed_seed else seed
            directory_name = _find_training_plan(plan, plans).find_directory_name(output_directory)
            run_directory = output_directory / directory_name / f"seed{cfg.SEED}"
            cfg.OUTPUT_DIR = str(run_directory)
            _validate_single_test_dataset(cfg, plan.name)
            provenance = replace(provenance, settings=compute_settings_fingerprint(cfg))
            _validate_reusable(run_directory, cfg, provenance)
            suffix = f"-{plan.scoring_frontend}" if plan.scoring_frontend else ""
            job = Job(
                plan.name,
                cfg,
                run_directory,
                run_directory / f"scores{suffix}.json",
                fingerprint=provenance.fingerprint,
                scoring_frontend=plan.scoring_frontend,
            )
            jobs.append(job)
    return jobs


def _load_experiment_config(plan: _ExperimentPlan, overrides: Sequence[str]) -> CfgNode:
    cfg = load_config(plan.config, [*overrides, *itertools.chain(*plan.overrides.items())])
    if cfg.MODEL.FRONTEND.NAME:
        build_frontend_from_config(cfg)  # raises for an unknown option, before any training starts
    return clone_with_dataset_classes(cfg)


def _validate_reusable(run_directory: Path, cfg: CfgNode, expected: Provenance) -> None:
    """Raise if the run has a checkpoint of another training, which is too costly to overwrite."""
    checkpoint_path = find_latest_checkpoint(run_directory)
    if checkpoint_path is None:
        return
    actual = _read_provenance(checkpoint_path)
    if actual == expected:
        return
    validate_run_settings(run_directory, cfg, ("MODEL.WEIGHTS", "DATASETS.TRAIN"))
    if actual is None or actual.start == "unknown":
        reason = "does not record what it was trained on"
    elif actual.data != expected.data:
        reason = f"was trained on other labels or frames than {', '.join(cfg.DATASETS.TRAIN)} has"
    elif actual.start != expected.start:
        reason = f"was trained from other weights than MODEL.WEIGHTS {cfg.MODEL.WEIGHTS!r}"
    else:
        reason = "was trained with another schedule, plugin or version of Detectron2"
    raise RawError(
        f"{checkpoint_path}: {reason}; "
        "choose another output directory, or report on it unchanged with --runs"
    )


def _read_provenance(checkpoint_path: Path) -> Provenance | None:
    return Provenance.from_checkpoint(read_checkpoint(str(checkpoint_path)))


def plan_existing_runs(
    directories: Sequence[Path], overrides: Sequence[str], output_directory: Path
) -> list[Job]:
    """Plan a scoring job for each existing run. Runs that differ only in seed are one experiment.

    Args:
        directories: Run directories, or directories to search recursively for them.
        overrides: KEY VALUE pairs that are applied to each run's config for scoring.
        output_directory: The scores are cached in its subdirectory `scores/`.
    """
    run_directories = dict.fromkeys(
        run_directory
        for directory in directories
        for run_directory in _find_run_directories(directory)
    )
    jobs = []
    names: dict[tuple[str, str], str] = {}
    for run_directory, key in _compute_experiment_keys(run_directories).items():
        cfg = load_config(run_directory / CONFIG_FILE_NAME, overrides)
        _validate_single_test_dataset(cfg, str(run_directory))
        if is_lazy_config(cfg):
            raise RawError(
                f"{run_directory}: was trained with a LazyConfig, which --runs never executes; "
                "use `rawdet eval`"
            )
        if key not in names:
            name = _find_paper_config_name(cfg) or cfg.MODEL.FRONTEND.NAME or RGB_FRONTEND
            short_path = f"{run_directory.parent.name}/{run_directory.name}"
            choices = (name, f"{name} ({short_path})", f"{name} ({run_directory})")
            names[key] = next(choice for choice in choices if choice not in names.values())
        path_hash = xxhash.xxh3_64_hexdigest(bytes(run_directory))
        scores_path = output_directory / "scores" / f"{path_hash}.json"
        jobs.append(Job(names[key], cfg, run_directory, scores_path, is_trainable=False))
    return jobs


def _find_run_directories(directory: Path) -> list[Path]:
    candidates = [path.parent for path in sorted(directory.rglob(CONFIG_FILE_NAME))]
    run_directories = [path.resolve() for path in candidates if (path / METRICS_FILE_NAME).exists()]
    if not run_directories:
        raise RawError(
            f"{directory}: contains no run directory "
            f"with {CONFIG_FILE_NAME} and {METRICS_FILE_NAME}"
        )
    return run_directories


def _validate_single_test_dataset(cfg: CfgNode, name: str) -> None:
    if len(cfg.DATASETS.TEST) != 1:
        raise RawError(
            f"{name}: a comparison needs one dataset in DATASETS.TEST, got {cfg.DATASETS.TEST}"
        )


def _compute_experiment_keys(run_directories: Iterable[Path]) -> dict[Path, tuple[str, str]]:
    """Fingerprint each run's settings except SEED, and its inputs (data and initial weights)."""
    keys = {}
    first_inputs: dict[str, str] = {}
    for directory in run_directories:
        saved_settings = get_result_settings(load_saved_config(directory))
        settings = compute_fingerprint(saved_settings | {"SEED": None})
        inputs = ""
        if checkpoint_path := find_latest_checkpoint(directory):
            provenance = _read_provenance(checkpoint_path)
            inputs = compute_fingerprint(provenance and (provenance.data, provenance.start))
            first_inputs.setdefault(settings, inputs)
        keys[directory] = (settings, inputs)
    # A run with no checkpoint contributes no scores, so it joins the first run with its settings.
    return {
        directory: (settings, inputs or first_inputs.get(settings, ""))
        for directory, (settings, inputs) in keys.items()
    }


def _find_paper_config_name(cfg: CfgNode) -> str | None:
    """Return the name of the paper's config that has the preprocessing of `cfg`, if one does."""

    def get_preprocessing(cfg: CfgNode) -> tuple[object, ...]:
        metadata = build_checkpoint_metadata(cfg)
        return metadata["frontend"], metadata["options"], list(cfg.MODEL.PIXEL_MEAN)

    for name in _PAPER_CONFIG_NAMES:
        if get_preprocessing(load_config(name)) == get_preprocessing(cfg):
            return name
    return None
