"""The arguments and output of `rawdet prepare`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from typing import TYPE_CHECKING

from rawdet.cli.arguments import (
    add_config_arguments,
    make_range_validator,
    report_errors,
    resolve_config_arguments,
)

if TYPE_CHECKING:
    from rawdet.commands.prepare import DatasetReport

SUMMARY = "validate a dataset and fill the frame cache"

_MAX_LISTED_VARIANTS = 5


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rawdet prepare`."""
    parser.add_argument(
        "--workers",
        type=make_range_validator(int, 1),
        default=0,
        help="the number of decoding threads; default: one for each core, up to 16",
    )
    add_config_arguments(parser)


def run_command(args: Namespace) -> int:
    """Prepare the config's datasets, print a report on each, and return the exit status."""
    resolve_config_arguments(args, add_arguments)
    from rawdet.commands.prepare import prepare_datasets
    from rawdet.d2.config import load_config

    reports = prepare_datasets(load_config(args.config_file, args.opts), args.workers)
    for report in reports:
        if report.image_count or report.details_path:
            _print_report(report)
    unique_errors = dict.fromkeys(message for report in reports for message in report.errors)
    return report_errors(list(unique_errors))


def _print_report(report: DatasetReport) -> None:
    print(f"{report.name}: {report.image_count} images, {report.usable_count} ready")
    if report.empty_count:
        print(
            f"  not trained on: {report.empty_count} images with no object "
            "(DATALOADER.FILTER_EMPTY_ANNOTATIONS False keeps them)"
        )
    print(f"  boxes: {_format_counts(report.box_counts)}")
    if report.ignored_box_counts:
        ignored_counts = _format_counts(report.ignored_box_counts)
        print(f"  crowd or ignored boxes, neither trained on nor scored: {ignored_counts}")
    for title, counts in (("sensor", report.sensor_counts), ("labels", report.label_frame_counts)):
        for variant, count in counts.most_common(_MAX_LISTED_VARIANTS):
            print(f"  {title}: {variant} ({count})")
        if len(counts) > _MAX_LISTED_VARIANTS:
            print(f"  {title}: {len(counts) - _MAX_LISTED_VARIANTS} other variants")
    if readable_count := report.sensor_counts.total():
        mean_level = report.mean_level_sum / readable_count
        clipped_fraction = report.clipped_fraction_sum / readable_count
        print(f"  mean level: {mean_level:.2%} of white; clipped pixels: {clipped_fraction:.2%}")
    for warning in report.warnings:
        print(f"  note: {warning}")
    if report.details_path:
        print(f"  all errors and notes: {report.details_path}")
    if report.contact_sheet_path:
        print(f"  contact sheet: {report.contact_sheet_path}")


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())
