"""The arguments and output of `rawdet compare`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

from rawdet.cli.arguments import (
    FRONTEND_METAVAR,
    ILLUMINATION_NAMES,
    add_output_argument,
    make_range_validator,
    parse_exposure,
    report_errors,
)
from rawdet.utils.errors import RawError

SUMMARY = "train several front-ends with several seeds, and report tables and figures"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rawdet compare`."""
    parser.add_argument(
        "--configs",
        "--config-file",
        nargs="+",
        default=[],
        metavar="FILE",
        help="config files or names; each is one experiment",
    )
    parser.add_argument(
        "--frontends",
        nargs="+",
        default=[],
        metavar=FRONTEND_METAVAR,
        help="front-ends to train with a single config; each is one experiment. "
        "KEY is a front-end option or a config key; rgb is LibRaw",
    )
    parser.add_argument(
        "--runs",
        nargs="+",
        type=Path,
        default=[],
        metavar="DIR",
        help="directories to search for existing runs, which are scored but not trained",
    )
    parser.add_argument(
        "--seeds",
        nargs="+",
        type=make_range_validator(int, 0),
        default=[0, 1, 2],
        help="the random seeds to train each experiment with; default: 0 1 2",
    )
    parser.add_argument(
        "--ev",
        nargs="+",
        type=parse_exposure,
        default=[0.0, -3.0, -6.0],
        help="exposures to score at, from -20 to 0 EV, or uneven illumination "
        f"({', '.join(ILLUMINATION_NAMES)}); default: 0 -3 -6",
    )
    parser.add_argument("--bfloat16", action="store_true", help="score hub models in bfloat16")
    parser.add_argument(
        "--focus", metavar="CLASS", help="compare the AP of this class; default: the mean of all"
    )
    parser.add_argument(
        "--jobs",
        type=make_range_validator(int, 1),
        default=1,
        help="the number of parallel runs, which divide the cores or GPUs; default: 1",
    )
    add_output_argument(parser)
    parser.add_argument(
        "opts",
        nargs="*",
        metavar="KEY VALUE",
        help="config overrides for every run; put them after --output",
    )


def run_command(args: Namespace) -> int:
    """Run the comparison, print its report and return the exit status."""
    from rawdet.commands.compare.plan import plan_existing_runs, plan_training_jobs
    from rawdet.commands.compare.runner import run_comparison
    from rawdet.d2.config.accessors import is_hub_model

    if not (args.configs or args.runs):
        raise RawError("--configs (to train) or --runs (to report on existing runs) is required")
    jobs = plan_training_jobs(args.configs, args.frontends, args.seeds, args.opts, args.output)
    jobs += plan_existing_runs(args.runs, args.opts, args.output)
    if args.bfloat16 and not all(is_hub_model(job.cfg) for job in jobs):
        raise RawError("only hub models run in bfloat16; omit --bfloat16")
    jobs = [replace(job, bfloat16=bool(args.bfloat16)) for job in jobs]
    report_path, error_messages = run_comparison(
        jobs,
        args.output,
        args.ev,
        args.focus,
        args.jobs,
        partial(print, flush=True),
        args.command_arguments,
    )
    print(f"\n{report_path.read_text(encoding='utf-8')}\nReport: {report_path}")
    return report_errors(error_messages)
