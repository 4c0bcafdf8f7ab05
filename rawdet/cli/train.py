"""The arguments of `rawdet train`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from rawdet.cli.arguments import (
    add_config_arguments,
    make_range_validator,
    resolve_config_arguments,
)

SUMMARY = "train on a dataset directory or from a config file, or evaluate a checkpoint"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rawdet train`, which include those of Detectron2's train_net.py."""
    parser.add_argument(
        "--model",
        help="the initial weights: hf://OWNER/NAME, a transformers model directory, a run "
        "directory or a checkpoint; default: the config's MODEL.WEIGHTS",
    )
    parser.add_argument(
        "--size",
        type=make_range_validator(int, 32),
        metavar="N",
        help="the short edge of the network input in pixels; default: the config's, or else the "
        "model's",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="continue from the latest checkpoint in the run directory",
    )
    parser.add_argument(
        "--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS without training"
    )
    parser.add_argument(
        "--verbose", action="store_true", help="print the full log, as tools/train_net.py does"
    )
    parser.add_argument(
        "--num-gpus",
        type=make_range_validator(int, 1),
        default=1,
        help="the number of GPUs, or of CPU processes, on each machine; default: 1",
    )
    parser.add_argument(
        "--num-machines",
        type=make_range_validator(int, 1),
        default=1,
        help="the number of machines; default: 1",
    )
    parser.add_argument(
        "--machine-rank",
        type=make_range_validator(int, 0),
        default=0,
        help="the rank of this machine; default: 0",
    )
    parser.add_argument(
        "--dist-url",
        default="auto",
        help="tcp://HOST:PORT of machine 0, required with several machines; default: auto",
    )
    add_config_arguments(parser)


def run_command(args: Namespace) -> None:
    """Train or evaluate."""
    args.has_dataset_argument = not args.config_file
    resolve_config_arguments(args, add_arguments)
    from rawdet.commands.train import launch_training

    launch_training(args)
