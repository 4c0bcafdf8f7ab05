"""The arguments and output of `rawdet eval`."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from rawdet.cli.arguments import (
    FRONTEND_METAVAR,
    ILLUMINATION_NAMES,
    add_model_arguments,
    add_output_argument,
    add_runtime_arguments,
    load_detector_from_arguments,
    parse_exposure,
)
from rawdet.cli.cluster import add_cluster_argument, open_cluster, validate_cluster_argument
from rawdet.cli.merge_argument import add_merge_argument

SUMMARY = "score a model on a dataset, across front-ends and exposures"


def _parse_class_rename(text: str) -> tuple[str, str]:
    old_name, _, new_name = (part.strip() for part in text.partition("="))
    if not (old_name and new_name):
        raise ArgumentTypeError(f"must be NAME=OTHER, such as truck=car, got {text}")
    return old_name, new_name


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rawdet eval`."""
    list_options: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument(
        "dataset", help="a dataset directory, one of its label files, or a name such as mine_val"
    )
    add_output_argument(parser)
    add_model_arguments(parser)
    add_runtime_arguments(parser)
    parser.add_argument(
        "--frontends",
        metavar=FRONTEND_METAVAR,
        help="front-ends to compare; rgb, rgb_denoised and rgb_tone_mapped are LibRaw; "
        "default: the model's",
        **list_options,
    )
    parser.add_argument(
        "--ev",
        nargs="+",
        type=parse_exposure,
        default=[0.0],
        metavar="STOPS",
        help="exposures to score at, from -20 to 0 EV, or uneven illumination "
        f"({', '.join(ILLUMINATION_NAMES)}); default: 0",
    )
    parser.add_argument(
        "--defects",
        action="store_true",
        help="add row noise, hot pixels and a black level error to the frames that --ev darkens",
    )
    parser.add_argument(
        "--map",
        type=_parse_class_rename,
        metavar="NAME=OTHER",
        help="count class NAME as class OTHER",
        **list_options,
    )
    parser.add_argument(
        "--classes",
        metavar="NAME",
        help="score only these classes, or groups such as vehicle",
        **list_options,
    )
    parser.add_argument(
        "--sequence",
        action="store_true",
        help="treat the files of each directory as consecutive frames",
    )
    add_merge_argument(parser)
    add_cluster_argument(parser)


def run_command(args: Namespace) -> None:
    """Evaluate the model and print the summary tables."""
    from rawdet.commands.evaluate import read_dataset, run_evaluation
    from rawdet.evaluation.holdout import exclude_training_frames
    from rawdet.factory import DEFAULT_MODEL
    from rawdet.report.evaluation.tables import (
        build_size_table,
        build_summary_tables,
        build_tag_tables,
    )
    from rawdet.report.tables import format_text_table
    from rawdet.report.writer import REPORT_NAME

    validate_cluster_argument(args)
    labels, split_note = exclude_training_frames(read_dataset(args.dataset), args.model)
    detector = load_detector_from_arguments(args)
    with open_cluster(args, detector) as cluster:
        report = run_evaluation(
            labels,
            detector,
            args.model or DEFAULT_MODEL,
            args.output,
            frontends=args.frontends,
            exposures=args.ev,
            renames=dict(args.map),
            selected_classes=args.classes,
            add_defects=args.defects,
            group_by_directory=args.sequence,
            cluster=cluster,
            command_arguments=args.command_arguments,
            split_note=split_note,
        )
    print(f"{report.model} on {report.metadata.describe_data()}. {report.split_note}".strip())
    tables = [*build_summary_tables(report), build_size_table(report), *build_tag_tables(report)]
    for paragraph in (
        *(f"{table.caption}\n{format_text_table(table.rows)}" for table in tables),
        *report.describe_class_matching(),
        f"Report: {args.output / REPORT_NAME}",
    ):
        print(f"\n{paragraph}")
