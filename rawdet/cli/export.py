"""The arguments and output of `rawdet export`."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from importlib.util import find_spec
from pathlib import Path

from rawdet.cli.arguments import (
    add_lazy_config_argument,
    add_sensor_argument,
    make_range_validator,
    report_errors,
)
from rawdet.utils.errors import RawError

SUMMARY = "export a model as one ONNX file, or its tone curve as a lookup table"

_MIN_SIZE = 32
_MAX_SIZE = 12_000


def _parse_shape(text: str) -> tuple[int, int]:
    """Parse WIDTHxHEIGHT into (height, width)."""
    match = re.fullmatch(r"\s*(\d+)\s*[xX×]\s*(\d+)\s*", text)
    if not match:
        raise ArgumentTypeError(f"must be WIDTHxHEIGHT, such as 1920x1080, got {text}")
    width, height = map(int, match.groups())
    if any(length % 2 or not _MIN_SIZE <= length <= _MAX_SIZE for length in (width, height)):
        raise ArgumentTypeError(
            f"width and height must be even and from {_MIN_SIZE} to {_MAX_SIZE}, got {text}"
        )
    return height, width


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rawdet export`."""
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="hf://OWNER/NAME, a transformers model directory, a run directory, a checkpoint, "
        "coco, or a third-party .onnx file to join to the front-end; default: hf://facebook/detr-resnet-50",
    )
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="FILE.onnx for the model, or FILE.csv for the lookup table",
    )
    parser.add_argument(
        "--int8", action="store_true", help="quantize the network to INT8, calibrated on --frames"
    )
    parser.add_argument(
        "--half", action="store_true", help="convert the network to float16, for a GPU"
    )
    parser.add_argument(
        "--shape",
        type=_parse_shape,
        metavar="WxH",
        help="export a fixed-shape graph for this sensor size in pixels, which takes integer "
        "counts and returns a fixed number of boxes; default: a dynamic shape",
    )
    parser.add_argument(
        "--size",
        type=int,
        metavar="N",
        help="the short edge of the network input in pixels, or for a third-party .onnx file the "
        "edge of the square that frames are fitted into; default: the model's",
    )
    parser.add_argument(
        "--frontend", metavar="NAME", help="the front-end to export; default: the model's"
    )
    parser.add_argument(
        "--frontend-only",
        action="store_true",
        help="export only the front-end, which outputs an RGB image; MODEL is not required",
    )
    parser.add_argument(
        "--frames",
        nargs="+",
        type=Path,
        default=[],
        help="RAW files or directories for validation and calibration; "
        "default: the run's training set",
    )
    add_sensor_argument(parser)
    add_lazy_config_argument(parser)
    parser.add_argument(
        "--bits",
        type=make_range_validator(int, 8, 16),
        default=12,
        help="the input bit depth of the lookup table, from 8 to 16; default: 12",
    )


def run_command(args: Namespace) -> int:
    """Export the format that the suffix of --output selects, and return the exit status."""
    match args.output.suffix.lower():
        case ".onnx":
            return _run_onnx_export(args)
        case ".csv":
            _run_lookup_table_export(args)
            return 0
    raise RawError(f"{args.output}: --output must end in .onnx for a model, or .csv for its curve")


def _run_lookup_table_export(args: Namespace) -> None:
    from rawdet.commands.export import export_lookup_table

    if args.int8 or args.half or args.shape or args.frontend_only:
        raise RawError(
            f"{args.output}: a lookup table takes only --bits; "
            "--int8, --half, --shape and --frontend-only apply to .onnx files"
        )
    if args.model is None:
        raise RawError(
            f"{args.output}: a lookup table requires a trained curve; give a run directory as MODEL"
        )
    export_lookup_table(args.model, args.output, args.bits, args.frontend, args.config_file)
    print(f"Wrote {2**args.bits} entries to {args.output}")


def _validate_joining_dependencies(model: str) -> None:
    """Name the missing packages at once. The generic hint would add those of hub models."""
    if names := [name for name in ("torch", "onnx") if find_spec(name) is None]:
        raise RawError(
            f"{model}: joining the front-end to it requires {' and '.join(names)}; run "
            f"`pip install {' '.join(names)}`, or pass the file to `rawdet detect` as it is"
        )


def _run_onnx_export(args: Namespace) -> int:
    if str(args.model).lower().endswith(".onnx"):
        _validate_joining_dependencies(args.model)
    from rawdet.commands.export import export_onnx
    from rawdet.commands.input_files import find_frames

    frame_paths, partial_frame_errors = find_frames(args.frames, args.sensor)
    exit_status = report_errors(partial_frame_errors)
    parity = export_onnx(
        args.model,
        args.output,
        frame_paths,
        args.sensor,
        args.int8,
        half=args.half,
        shape=args.shape,
        size=args.size,
        frontend=args.frontend,
        frontend_only=args.frontend_only,
        config=args.config_file,
    )
    if parity.total_count:
        reproduced = f"{parity.matched_count} of {parity.total_count} test detections"
    else:
        reproduced = "the test images"
    print(f"Wrote {args.output}; it reproduced {reproduced}")
    return exit_status
