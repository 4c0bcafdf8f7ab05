"""The arguments and output of `rawdet detect`."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from rawdet.cli.arguments import (
    FRONTEND_METAVAR,
    add_model_arguments,
    add_runtime_arguments,
    add_sensor_argument,
    add_sequence_arguments,
    build_frame_writer,
    format_progress,
    load_detector_from_arguments,
    make_range_validator,
    report_errors,
)
from rawdet.cli.cluster import add_cluster_argument, open_cluster, validate_cluster_argument
from rawdet.cli.merge_argument import add_merge_argument
from rawdet.utils.errors import RawError

if TYPE_CHECKING:
    from rawdet.commands.detection.inputs import FrameLoader
    from rawdet.commands.detection.pipeline import ResultPipeline
    from rawdet.commands.detection.summary import Summary
    from rawdet.commands.frame_writer import FrameWriter
    from rawdet.detectors.base import Detector

SUMMARY = "detect objects in RAW files, ROS bags or a piped stream"

_STANDARD_OUTPUT = Path("-")
_OPTIONAL_OUTPUT_NAMES = {"csv": "detections.csv", "crops": "crops", "xmp": "xmp"}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rawdet detect`."""
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        help="RAW files, directories to search, or ROS bags; or a pipe, or - for standard input",
    )
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="the output directory, or - for one JSON line for each frame on standard output",
    )
    add_sensor_argument(parser)
    add_model_arguments(parser)
    add_runtime_arguments(parser)
    parser.add_argument(
        "--frontend",
        metavar=FRONTEND_METAVAR,
        help="a front-end, or rgb, rgb_denoised or rgb_tone_mapped for LibRaw; "
        "default: the run's trained front-end, or else adaptive",
    )
    parser.add_argument(
        "--format",
        choices=("coco", "yolo"),
        help="write images without boxes, and pre-labels in this format, for a labeling tool",
    )
    parser.add_argument(
        "--classes",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="keep only these classes, or COCO groups such as animal and vehicle; default: all",
    )
    parser.add_argument(
        "--min-score",
        type=make_range_validator(float, 0, 1),
        help="the score threshold, from 0 to 1; "
        "default: the model's, usually 0.05, for detections.json, and 0.5 for every other output",
    )
    parser.add_argument("--no-pictures", action="store_true", help="write no annotated images")
    parser.add_argument(
        "--csv", action="store_true", help="write detections.csv, with a row for each detection"
    )
    parser.add_argument(
        "--crops", action="store_true", help="write each object at full resolution, to crops/CLASS/"
    )
    parser.add_argument(
        "--xmp", action="store_true", help="write sidecars with keywords and regions, to xmp/"
    )
    add_sequence_arguments(parser)
    add_merge_argument(parser)
    parser.add_argument(
        "--track", action="store_true", help="add a track_id to each detection; implies --sequence"
    )
    parser.add_argument(
        "--topic", metavar="NAME", help="the image topic of a ROS bag; default: its only one"
    )
    parser.add_argument(
        "--drop-frames",
        action="store_true",
        help="skip to the newest frame of a pipe that is faster than the detector",
    )
    add_cluster_argument(parser)


def run_command(args: Namespace) -> int:
    """Write detections or pre-labels, and return the exit status."""
    from rawdet.raw.io.streams.pipe import is_pipe
    from rawdet.raw.io.streams.rosbag import is_bag

    pipe_paths = list(filter(is_pipe, args.files))
    bag_paths = list(filter(is_bag, args.files))
    _validate_arguments(args, pipe_paths, bag_paths)
    validate_cluster_argument(args)
    with ExitStack() as stack:
        json_output = None
        if args.output == _STANDARD_OUTPUT:
            json_output = sys.stdout.buffer
            stack.enter_context(redirect_stdout(sys.stderr))
        frame_writer, loader, error_messages = _open_inputs(args, pipe_paths, bag_paths, stack)
        if args.format:
            return _write_prelabels(args, frame_writer, loader, error_messages)
        if pipe_paths or json_output:
            return _detect_stream(args, frame_writer, loader, error_messages, json_output)
        return _detect_files(args, frame_writer, loader, error_messages)


def _validate_arguments(args: Namespace, pipe_paths: list[Path], bag_paths: list[Path]) -> None:
    if sum([bool(args.format), args.no_pictures, args.video]) > 1:
        raise RawError("give only one of --format, --video and --no-pictures")
    if args.output == _STANDARD_OUTPUT and (args.format or args.video):
        option = "--video" if args.video else "--format"
        raise RawError(f"{option} requires an output directory, got --output -")
    for name in (*_OPTIONAL_OUTPUT_NAMES, "ray"):
        if not getattr(args, name):
            continue
        if args.format:
            raise RawError(f"give only one of --format and --{name}")
        if args.output == _STANDARD_OUTPUT:
            raise RawError(f"--{name} requires an output directory, got --output -")
        if pipe_paths and name != "csv":
            raise RawError(f"{pipe_paths[0]}: --{name} requires files or ROS bags, got a pipe")
    if args.format and args.track:
        raise RawError("give only one of --format and --track; pre-labels have no track ids")
    if args.format and (stream_paths := pipe_paths + bag_paths):
        raise RawError(f"{stream_paths[0]}: --format requires RAW files, got a pipe or a ROS bag")
    if pipe_paths and len(args.files) > 1:
        raise RawError(f"{pipe_paths[0]}: a pipe must be the only input, got {len(args.files)}")
    if args.drop_frames and not pipe_paths:
        raise RawError(f"--drop-frames requires a pipe or -, got {args.files[0]}")
    if args.topic and not bag_paths:
        reason = "is not a ROS bag" if os.path.exists(args.files[0]) else "does not exist"
        raise RawError(f"--topic {args.topic}: {args.files[0]} {reason}")


def _open_inputs(
    args: Namespace, pipe_paths: list[Path], bag_paths: list[Path], stack: ExitStack
) -> tuple[FrameWriter, FrameLoader, list[str]]:
    """List the frames of the files and bags. `stack` closes the bags.

    Returns:
        Their writer and their loader, and an error message for each file with a partial frame.
    """
    from rawdet.commands.detection.inputs import FrameLoader
    from rawdet.commands.frame_writer import FrameWriter
    from rawdet.raw.io.streams.rosbag import BagReader
    from rawdet.raw.sensor.config import load_sensor

    stream_paths = {*pipe_paths, *bag_paths}
    files = [path for path in args.files if path not in stream_paths]
    # A bag's sensor config may be incomplete, since its messages declare the layout and size.
    sensor = load_sensor(args.sensor) if args.sensor and (files or pipe_paths) else None
    file_arguments = Namespace(**vars(args) | {"files": files, "sensor": sensor})
    file_writer, error_messages = build_frame_writer(file_arguments)
    bags = [
        stack.enter_context(BagReader(path, args.topic, args.sensor))
        for path in {os.path.abspath(path): path for path in bag_paths}.values()
    ]
    loader = FrameLoader(sensor, bags, args.topic, args.sensor)
    if not (bags or args.track):
        return file_writer, loader, error_messages
    frame_writer = FrameWriter(
        [*file_writer.frames, *loader.bag_by_frame], args.sequence or args.track, file_writer.fps
    )
    return frame_writer, loader, error_messages


def _build_pipeline(args: Namespace, detector: Detector) -> tuple[ResultPipeline, Summary]:
    """Return the per-frame pipeline with the writers that every source feeds, and its summary."""
    from rawdet.commands.detect import resolve_class_indices
    from rawdet.commands.detection.pipeline import DetectOptions, ResultPipeline
    from rawdet.commands.detection.summary import Summary

    options = DetectOptions(
        args.min_score,
        resolve_class_indices(detector, args.classes),
        args.track,
        write_images=not args.no_pictures and args.output != _STANDARD_OUTPUT,
        write_csv=args.csv,
        object_file_types=[name for name in ("crops", "xmp") if getattr(args, name)],
    )
    summary = Summary(options.min_drawn_score, detector)
    return ResultPipeline(options, [summary]), summary


def _print_summary(args: Namespace, progress: str, summary: Summary) -> None:
    from rawdet.commands.results_file import RESULTS_FILE_NAME

    if summary.result_count:
        is_piped = args.output == _STANDARD_OUTPUT
        destination = "standard output" if is_piped else args.output / RESULTS_FILE_NAME
        print(f"{progress}: {destination}", *summary.format_lines(), sep="\n")
        for option, name in _OPTIONAL_OUTPUT_NAMES.items():
            if getattr(args, option):
                path = args.output / name
                print(f"--{option}: {path if path.exists() else 'nothing to write'}")


def _write_prelabels(
    args: Namespace, frame_writer: FrameWriter, loader: FrameLoader, input_errors: list[str]
) -> int:
    from rawdet.commands.batch.volumes import reject_second_volume
    from rawdet.commands.prelabel import prelabel_files

    detector = load_detector_from_arguments(args, args.frontend)
    reject_second_volume(frame_writer.frames, args.output)
    error_messages = prelabel_files(
        detector,
        frame_writer.frames,
        args.output,
        args.format,
        sensor=loader.sensor,
        min_score=args.min_score,
        class_names=args.classes,
    )
    if len(frame_writer.frames) > len(error_messages):
        progress = format_progress(frame_writer.frames, error_messages)
        print(f"{progress}: images and model-labeled boxes to correct in {args.output}")
    return report_errors(error_messages + input_errors)


def _detect_files(
    args: Namespace, frame_writer: FrameWriter, loader: FrameLoader, input_errors: list[str]
) -> int:
    from rawdet.commands.detect import detect_files

    detector = load_detector_from_arguments(args, args.frontend)
    pipeline, summary = _build_pipeline(args, detector)
    roots = [path for path in args.files if path.is_dir()]
    with open_cluster(args, detector, args.frontend) as cluster:
        error_messages = detect_files(
            detector, frame_writer, args.output, pipeline, loader, roots, cluster
        )
    # Crops and sidecars add messages about frames that do have a result.
    failures = error_messages[: len(frame_writer.frames) - summary.result_count]
    _print_summary(args, format_progress(frame_writer.frames, failures), summary)
    # The frames after a damaged part of a bag all have the same message.
    return report_errors([*dict.fromkeys(error_messages), *input_errors])


def _detect_stream(
    args: Namespace,
    frame_writer: FrameWriter,
    loader: FrameLoader,
    input_errors: list[str],
    json_output: BinaryIO | None,
) -> int:
    """Process a pipe, or else the frames of `frame_writer`, one frame at a time."""
    from rawdet.commands.detection import streaming
    from rawdet.commands.detection.pipeline import ResultWriter
    from rawdet.commands.detection.stream_writers import JsonLinesWriter
    from rawdet.raw.io.streams.pipe import PipeReader, is_pipe

    pipe = PipeReader(args.files[0], loader.sensor) if is_pipe(args.files[0]) else None
    detector = load_detector_from_arguments(args, args.frontend)
    pipeline, summary = _build_pipeline(args, detector)

    def print_summary() -> None:
        frame_count = summary.result_count + summary.failed_count + (summary.dropped_count or 0)
        _print_summary(args, f"{summary.result_count} of {frame_count} frames", summary)

    try:
        with ExitStack() as stack:
            writer: ResultWriter
            if json_output:
                writer = JsonLinesWriter(json_output)
            else:
                assert pipe is not None
                writer = stack.enter_context(
                    streaming.open_stream_directory(
                        detector, pipeline.options, args.output, pipe.name.stem, frame_writer.fps
                    )
                )
            if pipe:
                frames = streaming.iterate_pipe_frames(detector, pipe, args.drop_frames, summary)
            else:
                frames = streaming.iterate_file_frames(detector, frame_writer, loader)
            with closing(frames):
                streaming.detect_stream(detector, frames, pipeline, writer, summary)
    except (KeyboardInterrupt, SystemExit):  # the usual end of a live stream
        print_summary()
        raise
    print_summary()
    if pipe and pipe.error_message:
        input_errors = [pipe.error_message]
    return report_errors(input_errors) or int(summary.failed_count > 0)
