"""The arguments and output of `rawdet adapt`."""

from __future__ import annotations

import shlex
from argparse import ArgumentParser, Namespace
from functools import partial

from rawdet.cli.arguments import (
    add_file_arguments,
    add_model_arguments,
    add_seed_argument,
    make_range_validator,
    report_errors,
)

SUMMARY = "adapt a detector to low light, using unlabeled daylight frames"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rawdet adapt`."""
    add_file_arguments(parser)
    add_model_arguments(parser, accepts_onnx=False)
    parser.add_argument(
        "--ev",
        type=make_range_validator(float, -14, -1),
        default=-7.0,
        help="the exposure to adapt to, from -14 to -1 EV; default: -7",
    )
    parser.add_argument(
        "--steps",
        type=make_range_validator(int, 1),
        help="the number of training steps; default: from the number of frames",
    )
    parser.add_argument(
        "--keep-last",
        action="store_true",
        help="write the last checkpoint, even if the original or another one scores better",
    )
    add_seed_argument(parser)


def run_command(args: Namespace) -> int:
    """Adapt the model and return the exit status."""
    from rawdet.commands.adapt import adapt_detector
    from rawdet.commands.input_files import find_frames
    from rawdet.labels.splits import select_daylight_frames
    from rawdet.raw.sensor.config import load_sensor

    sensor = load_sensor(args.sensor) if args.sensor else None
    frame_paths, error_messages = find_frames(select_daylight_frames(args.files), sensor)
    exit_status = report_errors(error_messages)
    is_improvement = adapt_detector(
        frame_paths,
        args.output,
        ev=args.ev,
        steps=args.steps,
        seed=args.seed,
        keep_last=args.keep_last,
        model=args.model,
        size=args.size,
        device=args.device,
        sensor=sensor,
        log_message=partial(print, flush=True),
        config=args.config_file,
    )
    if is_improvement:
        print(f"Use it with --model {shlex.quote(str(args.output))}")
    return exit_status
