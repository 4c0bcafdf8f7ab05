"""The arguments and output of `rawdet inspect`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rawdet.cli.arguments import add_sensor_argument, report_errors
from rawdet.utils.errors import RawError

SUMMARY = "describe a RAW file or a dataset, or draft a sensor config for a mosaic file"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rawdet inspect`."""
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a RAW file, a mosaic file or a dataset directory"
    )
    add_sensor_argument(parser)
    parser.add_argument(
        "--guess", action="store_true", help="draft a sensor config even if FILE already has one"
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="the directory for the draft; default: STEM-draft, where STEM is FILE's stem",
    )


def run_command(args: Namespace) -> int:
    """Describe the file or dataset, or draft a sensor config. Return the exit status."""
    from rawdet.commands.inspect import describe_dataset, describe_file, write_sensor_draft
    from rawdet.raw.io.reader import MissingSensorConfigError

    if args.file.is_dir():
        if args.guess:
            raise RawError(f"{args.file}: is a directory; give one of its files")
        description, error_messages = describe_dataset(args.file, args.sensor)
        print(description)
        return report_errors(error_messages)
    if not args.guess:
        try:
            description, error_message = describe_file(args.file, args.sensor)
        except MissingSensorConfigError:
            pass
        else:
            print(description)
            return report_errors([error_message] if error_message else [])
    print(write_sensor_draft(args.file, args.output or Path(f"{args.file.stem}-draft")))
    return 0
