"""The arguments and output of `rawdet demo`."""

from __future__ import annotations

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rawdet.cli.arguments import make_range_validator

SUMMARY = "generate street scenes as simulated RAW files, train on them and show the result"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rawdet demo`."""
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="a new or empty output directory; default: a new directory in runs/",
    )
    parser.add_argument(
        "--steps",
        type=make_range_validator(int, 1),
        help="the number of training steps; default: SOLVER.MAX_ITER of the demo config",
    )


def run_command(args: Namespace) -> None:
    """Run the demo, then print its scores and a command that tries the model."""
    from rawdet.commands.demo import DEMO_IMAGE_FILE_NAME, find_unused_directory, run_demo
    from rawdet.report.tables import format_text_table

    directory = args.output or find_unused_directory()
    print(f"Drawing street scenes as simulated RAW files in {directory}, then training on them.")
    scores = run_demo(directory, args.steps)["bbox"]
    formatted_scores = {
        name: f"{value:.1f}"
        for name, value in scores.items()
        if name != "APl" and "50-" not in name
    }
    print("\nCOCO scores on scenes that the detector did not train on:\n")
    print(format_text_table([list(formatted_scores), list(formatted_scores.values())]))
    print(f"\nImage: {directory / DEMO_IMAGE_FILE_NAME}\nTry the model:")
    command = ["rawdet", "detect", directory / "scenes/raw/val_000.dng"]
    command += ["--model", directory, "--output", directory / "detections"]
    print(" ", shlex.join(map(str, command)))
