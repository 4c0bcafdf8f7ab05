"""The arguments and output of `rawdet simulate`."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path

from rawdet.cli.arguments import (
    ILLUMINATION_NAMES,
    add_output_argument,
    add_seed_argument,
    make_range_validator,
)
from rawdet.utils.errors import RawError

SUMMARY = "convert labeled photos or video into a simulated RAW dataset"

# The names of the camera presets, which --help must list without importing NumPy and OpenCV.
_CAMERA_NAMES = (
    "ideal phone full-frame mono bare rccb rccc ryycy quad-bayer x-trans companded".split()
)


def _parse_frame_range(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,7})\s*[-–:]\s*([0-9]{1,7})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ArgumentTypeError(f"must be FIRST-LAST, counted from 1, such as 401-795, got {text}")
    return range(int(match[1]), int(match[2]) + 1)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rawdet simulate`."""
    parser.add_argument(
        "labels",
        nargs="+",
        type=Path,
        help="COCO JSON files, each of which becomes a split; with --video, one MOT text file",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--images", type=Path, metavar="DIR", help="the directory of the photos")
    source.add_argument(
        "--video", type=Path, metavar="FILE", help="a video, or the directory of its frames"
    )
    add_output_argument(parser)
    parser.add_argument(
        "--frames",
        type=_parse_frame_range,
        metavar="FIRST-LAST",
        help="the frames of --video to convert, from 1; default: through the last labeled one",
    )
    parser.add_argument(
        "--motion",
        type=make_range_validator(int, 2, 10_000),
        metavar="FRAMES",
        help="make a sequence of each photo, with synthetic camera and subject motion",
    )
    parser.add_argument(
        "--ev",
        type=make_range_validator(float, -30, 10),
        default=0.0,
        help="the exposure, from -30 to 10 EV; default: 0",
    )
    add_seed_argument(parser)
    parser.add_argument(
        "--light", choices=ILLUMINATION_NAMES, help="add uneven illumination; default: none"
    )
    parser.add_argument(
        "--camera", choices=_CAMERA_NAMES, default="ideal", help="the camera preset; default: ideal"
    )
    parser.add_argument(
        "--bits",
        type=make_range_validator(int, 8, 16),
        help="the bit depth, from 8 to 16; default: the preset's",
    )
    parser.add_argument(
        "--full-well",
        type=make_range_validator(float, 1, 1e9),
        metavar="ELECTRONS",
        help="the full-well capacity; default: the preset's",
    )
    parser.add_argument(
        "--read-noise",
        type=make_range_validator(float, 0, 1e4),
        metavar="ELECTRONS",
        help="the standard deviation of the read noise; default: the preset's",
    )


def run_command(args: Namespace) -> None:
    """Write the simulated dataset and print the names of its splits."""
    from rawdet.commands.simulate import DatasetSimulator
    from rawdet.simulation.camera import CAMERA_PRESETS
    from rawdet.simulation.mosaic_camera import MOSAIC_CAMERA_PRESETS

    if args.video and len(args.labels) > 1:
        raise RawError(f"--video takes one MOT label file, got {len(args.labels)}")
    if args.video and args.motion:
        raise RawError("--motion requires --images, got --video")
    if args.images and args.frames:
        raise RawError("--frames requires --video, got --images")
    camera = {**CAMERA_PRESETS, **MOSAIC_CAMERA_PRESETS}[args.camera]
    if args.bits and args.camera == "companded":
        raise RawError(
            f"--bits {args.bits} cannot change the companded camera, "
            "whose curve determines its bit depth"
        )
    if args.bits:
        black = round(camera.black * 2 ** (args.bits - camera.bits))
        camera = replace(camera, bits=args.bits, black=black)
    if args.full_well is not None:
        camera = replace(camera, full_well=args.full_well)
    if args.read_noise is not None:
        camera = replace(camera, read_noise=args.read_noise)
    simulator = DatasetSimulator(args.output, camera, args.ev, args.seed, args.light)
    if args.video:
        frame_count = simulator.convert_video(args.labels[0], args.video, args.frames)
    else:
        frame_count = simulator.convert_photos(args.labels, args.images, args.motion or 0)
    dataset_names = ", ".join(f"{args.output.resolve().name}_{path.stem}" for path in args.labels)
    print(f"Wrote {frame_count} simulated RAW files to {args.output}. Datasets: {dataset_names}")
