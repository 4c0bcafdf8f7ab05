"""The implementation of `rawdet train` and `tools/train_net.py`."""

from __future__ import annotations

import shlex
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import rawdet.d2  # noqa: F401  # isort: skip  (makes Detectron2 importable on PyTorch 2.16)

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import verify_results
from detectron2.utils import comm

from rawdet.d2.compat import launch
from rawdet.d2.config import find_config, load_config
from rawdet.d2.config.accessors import is_hub_model
from rawdet.d2.config.lazy import get_lazy_config_path, is_lazy_config
from rawdet.d2.config.validation import validate_training_settings
from rawdet.d2.data.catalog import (
    HOLDOUT_SUFFIX,
    read_dataset_labels,
    restore_recorded_split,
    strip_holdout_suffix,
    validate_datasets,
)
from rawdet.d2.engine.progress import (
    ProgressBarTrainer,
    format_dataset_summary,
    format_evaluation_results,
    suppress_stdout,
)
from rawdet.d2.engine.scoring import EvaluationResults, compute_mean_box_ap, evaluate_without_output
from rawdet.d2.engine.selection import Selection, read_selection
from rawdet.d2.engine.trainer import Trainer
from rawdet.d2.evaluation.predictions import get_prediction_file_names
from rawdet.d2.recipe import get_size_settings, get_validation_settings
from rawdet.d2.runs.directory import get_log_file_name, load_saved_config, load_trained_model
from rawdet.d2.runs.logs import redirect_logging
from rawdet.d2.runs.migration import migrate_run_directory
from rawdet.d2.runs.paths import (
    BEST_CHECKPOINT_NAME,
    CONFIG_FILE_NAME,
    EVALUATION_DIRECTORY,
    FINAL_CHECKPOINT_NAME,
    LOG_FILE_NAME,
    find_inference_checkpoint,
    open_run_directory,
)
from rawdet.d2.train import explain_disk_full_errors, set_up_process, train
from rawdet.evaluation.holdout import (
    MIN_DATASET_FRAME_COUNT,
    RunSplit,
    compute_frame_keys,
    list_sequence_indices,
)
from rawdet.raw.resampling import InputSize
from rawdet.utils.errors import RawError, extract_remote_error_message
from rawdet.utils.log_filters import install_log_filters

_DATASET_KEYS = ("DATASETS.TRAIN", "DATASETS.TEST")


def launch_training(args: Namespace) -> None:
    """Train or evaluate, given the flags of Detectron2's `default_argument_parser`."""
    args.config_file = str(find_config(args.config_file))
    args.opts = [*_get_model_overrides(args.model, args.size), *args.opts]
    if torch.cuda.is_available() and args.num_gpus > torch.cuda.device_count():
        raise RawError(
            f"--num-gpus is {args.num_gpus}, but this machine has {torch.cuda.device_count()} GPUs"
        )
    if args.machine_rank >= args.num_machines:
        raise RawError(
            f"--machine-rank must be less than --num-machines ({args.num_machines}), "
            f"got {args.machine_rank}"
        )
    if args.num_machines > 1 and args.dist_url == "auto":
        raise RawError(
            f"--num-machines {args.num_machines} requires --dist-url tcp://HOST:PORT of machine 0"
        )
    try:
        launch(
            _run_process,
            args.num_gpus,
            args.num_machines,
            args.machine_rank,
            args.dist_url,
            (args,),
        )
    except torch.multiprocessing.ProcessRaisedException as error:
        if message := extract_remote_error_message(str(error), RawError):
            raise RawError(message) from error
        raise


def _get_model_overrides(model: str | None, size: int | None) -> list[object]:
    """Return the config overrides that --model and --size stand for."""
    overrides: list[object] = []
    if model:
        overrides += ["MODEL.WEIGHTS", str(find_inference_checkpoint(Path(model)) or model)]
    if size:
        overrides += chain(*get_size_settings(InputSize.from_short_edge(size)).items())
    return overrides


def _run_process(args: Namespace) -> None:
    """Train or evaluate in one of the processes that `launch` starts."""
    install_log_filters()  # a spawned process does not inherit the filters
    cfg = _load_run_config(args)
    if comm.get_world_size() > 1 and cfg.MODEL.DEVICE == "cpu":
        torch.set_num_threads(max(1, torch.get_num_threads() // args.num_gpus))
    if args.eval_only:
        cfg.MODEL.WEIGHTS = _select_evaluation_weights(cfg, args)
        task = partial(_evaluate_checkpoint, cfg, args)
    else:
        task = partial(train, cfg, args.resume, args, progress=not args.verbose)
    if args.verbose:
        task()
    else:
        _run_with_summary(cfg, args.eval_only, task)


def _load_run_config(args: Namespace) -> CfgNode:
    """Load the config. For a DATASET argument, add the validation settings that are not given."""
    cfg = load_config(args.config_file, args.opts)
    if args.has_dataset_argument:
        # The DATASET argument has set each DATASETS key once, and the user has set all else.
        keys = Counter(map(str, args.opts))
        keys.subtract(_DATASET_KEYS)
        has_explicit_split = any(keys[key] for key in (*_DATASET_KEYS, "TEST.SELECTION_DATASET"))
        allow_new_split = not (has_explicit_split or args.eval_only)
        split_cfg = cfg.clone()
        if is_hub_model(cfg) and _requires_holdout(cfg):
            split_cfg.DATASETS.TEST = ()
        settings = get_validation_settings(split_cfg, bool(keys["OUTPUT_DIR"]), allow_new_split)
        if overrides := [item for item in settings.items() if not keys[item[0]]]:
            cfg = load_config(args.config_file, [*args.opts, *chain(*overrides)])
    if not args.eval_only:
        validate_training_settings(cfg)
    restore_recorded_split(cfg)
    return cfg


def _requires_holdout(cfg: CfgNode) -> bool:
    """Return whether DATASETS.TEST only repeats training frames, of which some can be held out."""

    def collect_paths(names: Sequence[str]) -> set[str]:
        return {item["file_name"] for name in names for item in read_dataset_labels(name).records}

    test_paths = collect_paths(cfg.DATASETS.TEST)
    if not test_paths:
        return False
    training_paths = collect_paths(cfg.DATASETS.TRAIN)
    return test_paths <= training_paths and len(training_paths) >= MIN_DATASET_FRAME_COUNT


def _select_evaluation_weights(cfg: CfgNode, args: Namespace) -> str:
    """Prefer the run's own checkpoint to its initial weights, unless `args.opts` names some."""
    run_directory = Path(cfg.OUTPUT_DIR)
    weights = cfg.MODEL.WEIGHTS
    is_explicit = any(
        str(option).startswith(("MODEL.WEIGHTS", "train.init_checkpoint=")) for option in args.opts
    )
    if is_explicit and not args.resume:
        return weights
    checkpoint_path = find_inference_checkpoint(run_directory)
    if checkpoint_path and (args.resume or _are_initial_weights(weights, run_directory)):
        return str(checkpoint_path)
    if args.resume and not is_explicit:
        raise RawError(f"{run_directory}: contains no checkpoint to evaluate; check OUTPUT_DIR")
    return weights


def _are_initial_weights(weights: str, run_directory: Path) -> bool:
    if not weights or not (run_directory / CONFIG_FILE_NAME).is_file():
        return False
    return weights == load_saved_config(run_directory).MODEL.WEIGHTS


def _run_with_summary(cfg: CfgNode, eval_only: bool, task: Callable[[], EvaluationResults]) -> None:
    """Run `task` with stdout suppressed. Print the datasets before it and the metrics after it."""
    print_line = partial(print, flush=True) if comm.is_main_process() else lambda _: None
    weights_label = f"{cfg.MODEL.WEIGHTS} " if eval_only else ""
    training_datasets = () if eval_only else cfg.DATASETS.TRAIN
    with suppress_stdout():
        lines = [f"Training on {format_dataset_summary(name)}" for name in training_datasets]
        lines += [
            f"Scoring {weights_label}on {format_dataset_summary(name)}"
            for name in cfg.DATASETS.TEST
        ]
    if not eval_only:
        if cfg.TEST.SELECTION_DATASET.endswith(HOLDOUT_SUFFIX):
            lines.insert(0, _format_holdout(cfg.TEST.SELECTION_DATASET))
        lines.append(_format_schedule(cfg))
    if not (cfg.DATASETS.TEST or cfg.TEST.SELECTION_DATASET or eval_only):
        lines.append(
            "There is no validation split and none is held out, so there will be no scores."
        )
    log_directory = Path(cfg.OUTPUT_DIR, EVALUATION_DIRECTORY if eval_only else "")
    print_line("\n".join([*lines, f"The log is {log_directory / get_log_file_name(0)}"]))
    with suppress_stdout():
        results = task()
    weights_path = Path(cfg.OUTPUT_DIR, BEST_CHECKPOINT_NAME)
    selection_datasets = _find_selection_datasets(
        cfg, Path(cfg.MODEL.WEIGHTS) if eval_only else weights_path
    )
    for line in format_evaluation_results(cfg, results, selection_datasets):
        print_line(line)
    if not eval_only:
        print_line(_format_recommendation(cfg, results))


def _find_selection_datasets(cfg: CfgNode, weights_path: Path) -> list[str]:
    """Return those of DATASETS.TEST that have a frame by which `weights_path` was selected."""
    split = RunSplit.read(weights_path.parent)
    if not split or weights_path.name != BEST_CHECKPOINT_NAME:
        return []
    return [
        name
        for name in cfg.DATASETS.TEST
        if split.validation_keys.intersection(compute_frame_keys(read_dataset_labels(name).records))
    ]


def _format_holdout(name: str) -> str:
    labels = read_dataset_labels(strip_holdout_suffix(name))
    holdout_paths = {record["file_name"] for record in read_dataset_labels(name).records}
    divides_sequence = any(
        len({labels.records[index]["file_name"] in holdout_paths for index in indices}) > 1
        for indices in list_sequence_indices(labels)
    )
    text = (
        f"There is no validation split, so {len(holdout_paths)} of the {len(labels.records)} "
        "training frames are held out"
    )
    if divides_sequence:
        return f"{text}; they are part of a sequence that is trained on, which raises their scores"
    return text


def _format_schedule(cfg: CfgNode) -> str:
    solver = cfg.SOLVER
    warmup_text = "" if is_lazy_config(cfg) else f", {solver.WARMUP_ITERS} of them warm-up"
    return (
        f"Schedule: {solver.MAX_ITER} steps (SOLVER.MAX_ITER) of {solver.IMS_PER_BATCH} frames"
        f"{warmup_text}; test size {cfg.INPUT.MIN_SIZE_TEST}"
    )


def _format_recommendation(cfg: CfgNode, results: EvaluationResults) -> str:
    """Return how to use the run, unless it scores below the hub model that it started from."""
    config_option = ["--config-file", get_lazy_config_path(cfg)] if is_lazy_config(cfg) else []
    recommendation = f"Use it with {shlex.join(['--model', cfg.OUTPUT_DIR, *config_option])}"
    if cfg.TEST.SELECTION_DATASET and (selection := read_selection(cfg.OUTPUT_DIR)):
        return _format_selection(cfg, selection, recommendation)
    if not (is_hub_model(cfg) and cfg.DATASETS.TEST):
        return recommendation
    with suppress_stdout():
        initial_ap = _score_initial_model(cfg)
    final_ap = compute_mean_box_ap(results)
    if initial_ap is None or final_ap is None:
        return recommendation
    if final_ap < initial_ap:
        recommendation = (
            f"Training made the model worse: keep {cfg.MODEL.WEIGHTS}, or train on more frames"
        )
    return f"AP before training {initial_ap:.1f}, after {final_ap:.1f}\n{recommendation}"


def _format_selection(cfg: CfgNode, selection: Selection, recommendation: str) -> str:
    if not selection.ap:
        return "Validation AP is 0 at every checkpoint: check the labels, or raise SOLVER.MAX_ITER"
    if not selection.step_count:
        final_path = Path(cfg.OUTPUT_DIR, FINAL_CHECKPOINT_NAME)
        return (
            f"Validation AP before training {selection.ap:.1f}, and lower at every checkpoint\n"
            f"Training made the model worse, so {cfg.OUTPUT_DIR} opens the initial model, with its "
            f"own classes. Train on more frames, or try --model {shlex.quote(str(final_path))}"
        )
    score_text = f"{selection.ap:.1f} (the best checkpoint: step {selection.step_count})"
    if selection.initial_ap is None:
        summary = f"Validation AP after training {score_text}; the initial model has no score"
    else:
        summary = f"Validation AP before training {selection.initial_ap:.1f}, after {score_text}"
    return f"{summary}\n{recommendation}"


def _score_initial_model(cfg: CfgNode) -> float | None:
    """Return the AP of MODEL.WEIGHTS, with its own classes, on DATASETS.TEST.

    It is None if the model has none of the dataset's classes, its front-end is untrained, or a
    resumed run's initial weights are gone.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        redirect_logging(open_run_directory(directory), LOG_FILE_NAME, False),
    ):
        try:
            model, cfg = load_trained_model(cfg)
            return compute_mean_box_ap(evaluate_without_output(ProgressBarTrainer.test, cfg, model))
        except RawError:
            return None


def _evaluate_checkpoint(cfg: CfgNode, args: Namespace) -> EvaluationResults:
    """Evaluate MODEL.WEIGHTS on DATASETS.TEST, and save the predictions, log and config."""
    if not cfg.DATASETS.TEST:
        raise RawError("DATASETS.TEST is empty; name a dataset to evaluate on")
    validate_datasets(cfg.DATASETS.TEST, cfg.MODEL.MASK_ON)
    model, cfg = load_trained_model(cfg)
    config_name = f"{EVALUATION_DIRECTORY}/{CONFIG_FILE_NAME}"  # leaves the training config intact
    log_names = [
        f"{EVALUATION_DIRECTORY}/{get_log_file_name(rank)}" for rank in range(comm.get_world_size())
    ]
    with explain_disk_full_errors("evaluate again"):
        if comm.is_main_process():
            migrate_run_directory(cfg.OUTPUT_DIR)
            output_directory = open_run_directory(cfg.OUTPUT_DIR)
            output_directory.prepare_outputs([config_name])
            for dataset in cfg.DATASETS.TEST:
                output_directory.prepare_outputs(get_prediction_file_names(cfg, dataset))
            output_directory.prepare_logs(log_names)
        comm.synchronize()
        with set_up_process(cfg, log_names[comm.get_rank()], args):
            trainer_class = Trainer if args.verbose else ProgressBarTrainer
            results = trainer_class.test(cfg, model)
        if comm.is_main_process():  # last, so that it describes the saved predictions
            open_run_directory(cfg.OUTPUT_DIR).write_text(config_name, cfg.dump())
    if comm.is_main_process():
        verify_results(cfg, results)
    return results
