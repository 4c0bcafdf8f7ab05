"""The arguments and output of `rawdet render`."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from typing import Any

from rawdet.cli.arguments import (
    FRONTEND_METAVAR,
    add_file_arguments,
    add_lazy_config_argument,
    add_sequence_arguments,
    build_frame_writer,
    format_progress,
    report_errors,
)
from rawdet.cli.merge_argument import add_merge_argument
from rawdet.utils.errors import RawError

SUMMARY = "save the front-end's output, the image that the detector receives"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rawdet render`."""
    add_file_arguments(parser)
    parser.add_argument(
        "--frontend",
        metavar=FRONTEND_METAVAR,
        help="an untrained front-end, or rgb, rgb_denoised or rgb_tone_mapped for LibRaw; "
        "default: adaptive",
    )
    parser.add_argument("--model", metavar="RUN_DIR", help="use this run's trained front-end")
    add_lazy_config_argument(parser)
    add_sequence_arguments(parser)
    add_merge_argument(parser)


def run_command(args: Namespace) -> int:
    """Render the frames and return the exit status."""
    # torch reads this on import. Without huge pages, page faults dominate full-frame operations.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

    from rawdet.commands.render import render_files
    from rawdet.frontends.spec import parse_frontend_spec
    from rawdet.raw.sensor.config import load_sensor

    args.sensor = load_sensor(args.sensor) if args.sensor else None
    frame_writer, partial_frame_errors = build_frame_writer(args)
    if args.model and args.frontend:
        raise RawError("give --model or --frontend, not both")
    frontend = None
    as_shot = True
    spec_text = args.frontend or "adaptive"
    if args.model:
        from rawdet.factory import load_detector

        detector: Any = load_detector(args.model, config=args.config_file)
        if not hasattr(detector, "frontend"):
            raise RawError(
                f"{args.model}: cannot render with an ONNX file; "
                "give the run that it was exported from"
            )
        frontend = detector.frontend
        as_shot = detector.as_shot
        spec_text = detector.frontend_name
    elif not parse_frontend_spec(spec_text).is_libraw:
        from rawdet.frontends import build_untrained_frontend

        frontend = build_untrained_frontend(spec_text, allow_random=True)
    error_messages = render_files(
        frame_writer, frontend, args.output, args.sensor, as_shot, spec_text, args.temporal_merge
    )
    print(f"{format_progress(frame_writer.frames, error_messages)}: {args.output}")
    return report_errors(error_messages + partial_frame_errors)
