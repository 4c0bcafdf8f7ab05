"""Arguments and output formatting that several commands have in common."""

from __future__ import annotations

import math
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rawdet.utils.errors import RawError

if TYPE_CHECKING:
    from rawdet.commands.frame_writer import FrameWriter
    from rawdet.detectors.base import Detector

DEFAULT_CONFIG_NAME = "detr"
DEFAULT_FPS = 30
FRONTEND_METAVAR = "NAME[,KEY=VALUE...]"
# The keys of `ILLUMINATION_PATTERNS`, which --help must list without importing NumPy and OpenCV.
ILLUMINATION_NAMES = (
    "shade",
    "backlight",
    "lamps",
    "narrow-shadows",
    "colored-shadows",
    "haze",
    "spotlights",
    "black-error",
)


def make_range_validator[Number: (int, float)](
    number_type: type[Number], minimum: float, maximum: float = math.inf
) -> Callable[[str], Number]:
    """Return an argparse `type` that parses a `number_type` in [`minimum`, `maximum`]."""

    def parse_number(text: str) -> Number:
        value = number_type(text)
        if not minimum <= value <= maximum:
            limit = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise ArgumentTypeError(f"must be {limit}, got {text}")
        return value

    parse_number.__name__ = number_type.__name__  # argparse prints "invalid int value"
    return parse_number


def parse_exposure(text: str) -> float | str:
    """Parse a value of --ev: an exposure from -20 to 0 EV, or an illumination pattern's name."""
    if text in ILLUMINATION_NAMES:
        return text
    try:
        # Reports print the Unicode minus sign, so a value may be pasted with one.
        return make_range_validator(float, -20, 0)(text.replace("−", "-"))
    except ValueError:
        raise ArgumentTypeError(
            f"must be a number of stops or one of {', '.join(ILLUMINATION_NAMES)}, got {text}"
        ) from None


def parse_tile_size(text: str) -> int:
    """Parse the optional value of --tile, for which argparse also takes a following input path."""
    if Path(text).exists() and text.isdecimal():
        raise ArgumentTypeError(
            f"{text} is both a size and a path; write --tile={text}px for the size, "
            "or put the path before --tile"
        )
    if not text.removesuffix("px").isdecimal():
        raise ArgumentTypeError(
            f"SIZE must be a number of pixels, such as 1280, got {text!r}; "
            "if that is an input path, put it before --tile"
        )
    return int(text.removesuffix("px"))


def add_config_arguments(parser: ArgumentParser) -> None:
    """Add the arguments that select a dataset and a config. See `resolve_config_arguments`."""
    parser.add_argument(
        "--config-file",
        metavar="FILE",
        help="a YAML or LazyConfig file, or the name of a bundled config such as quick; "
        f"default with a DATASET: {DEFAULT_CONFIG_NAME}",
    )
    parser.add_argument(
        "--output", metavar="DIR", help="the run directory; default: the config's OUTPUT_DIR"
    )
    parser.add_argument(
        "opts",
        nargs=REMAINDER,
        metavar="[DATASET] KEY VALUE",
        help="a dataset directory, unless --config-file comes first; then config overrides",
    )


def resolve_config_arguments(
    args: Namespace, add_arguments: Callable[[ArgumentParser], None]
) -> None:
    """Rewrite the arguments of `add_config_arguments` into the form that Detectron2 expects.

    Args:
        args: Modified in place. Afterwards `config_file` is set, and `opts` has only config
            overrides, which include those that the dataset directory and --output imply.
        add_arguments: Adds the command's arguments to a parser. The options that follow the
            dataset directory are parsed with it.
    """
    overrides: list[object] = []
    if args.config_file and args.opts and Path(args.opts[0]).is_dir():
        raise RawError(f"{args.opts[0]}: a dataset directory must come before --config-file")
    if not args.config_file:
        if not args.opts:
            raise RawError("a dataset directory or --config-file is required")
        # REMAINDER also consumed the options that follow the dataset, so parse those again.
        dataset, *remaining_arguments = args.opts
        parser = ArgumentParser(f"rawdet {args.command}")
        add_arguments(parser)
        parser.parse_args(remaining_arguments, args)
        from rawdet.d2.data.catalog import register_training_splits

        training_names, validation_names = map(tuple, register_training_splits(dataset))
        overrides += ["DATASETS.TRAIN", training_names, "DATASETS.TEST", validation_names]
        args.config_file = args.config_file or _get_default_config(args)
    if args.output:
        overrides += ["OUTPUT_DIR", args.output]
    args.opts = [*overrides, *args.opts]


def _get_default_config(args: Namespace) -> Path | str:
    """Return the run's saved config when resuming or evaluating it, or else the default's name."""
    if args.output and (getattr(args, "resume", False) or getattr(args, "eval_only", False)):
        saved_config_path = Path(args.output, "config.yaml")
        if saved_config_path.is_file():
            return saved_config_path
    return DEFAULT_CONFIG_NAME


def add_file_arguments(parser: ArgumentParser) -> None:
    """Add the input files, --output and --sensor."""
    parser.add_argument("files", nargs="+", type=Path, help="RAW files, or directories to search")
    add_output_argument(parser)
    add_sensor_argument(parser)


def add_output_argument(parser: ArgumentParser) -> None:
    """Add --output, a required directory."""
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="the output directory"
    )


def add_sensor_argument(parser: ArgumentParser) -> None:
    """Add --sensor."""
    parser.add_argument(
        "--sensor",
        type=Path,
        metavar="FILE",
        help="the sensor config for mosaic files; default: the nearest sensor.yaml",
    )


def add_seed_argument(parser: ArgumentParser) -> None:
    """Add --seed."""
    parser.add_argument(
        "--seed", type=make_range_validator(int, 0), default=0, help="the random seed; default: 0"
    )


def add_sequence_arguments(parser: ArgumentParser) -> None:
    """Add --sequence, --video and --fps."""
    parser.add_argument(
        "--sequence",
        action="store_true",
        help="treat the files of each directory as consecutive frames",
    )
    parser.add_argument(
        "--video",
        action="store_true",
        help="write one MP4 for each sequence instead of images; implies --sequence",
    )
    parser.add_argument(
        "--fps",
        type=make_range_validator(float, 0.1, 1000),
        help=f"frames per second of the video; default: {DEFAULT_FPS}",
    )


def build_frame_writer(args: Namespace) -> tuple[FrameWriter, list[str]]:
    """Build a writer from the arguments of `add_file_arguments` and `add_sequence_arguments`.

    Returns:
        The writer, and an error message for each file whose last frame is partial.
    """
    from rawdet.commands.frame_writer import FrameWriter
    from rawdet.commands.input_files import find_frames

    if args.fps and not args.video:
        raise RawError(f"--fps {args.fps:g} requires --video")
    frame_paths, error_messages = find_frames(args.files, args.sensor)
    fps = (args.fps or DEFAULT_FPS) if args.video else None
    return FrameWriter(frame_paths, args.sequence, fps), error_messages


def format_progress(frame_paths: Sequence[Path], error_messages: Sequence[str]) -> str:
    """Return the number of inputs that succeeded, as in "3 of 4 files" or "3 of 4 frames".

    Args:
        frame_paths: All inputs.
        error_messages: One message for each input that failed.
    """
    from rawdet.raw.io.frame_path import split_frame_path

    unit = "files" if all(split_frame_path(path)[1] is None for path in frame_paths) else "frames"
    return f"{len(frame_paths) - len(error_messages)} of {len(frame_paths)} {unit}"


def add_model_arguments(parser: ArgumentParser, accepts_onnx: bool = True) -> None:
    """Add --model, --config-file, --size and --device.

    Args:
        parser: The command's parser.
        accepts_onnx: Whether the help text lists ONNX files among the model types.
    """
    onnx_help = ", an .onnx file" if accepts_onnx else ""
    parser.add_argument(
        "--model",
        help="hf://OWNER/NAME, a transformers model directory, a run directory, a checkpoint"
        f"{onnx_help} or coco; default: hf://facebook/detr-resnet-50",
    )
    add_lazy_config_argument(parser)
    parser.add_argument(
        "--size",
        type=int,
        metavar="N",
        help="the short edge of the network input in pixels, or 0 for the frame's size; "
        "default: the model's",
    )
    parser.add_argument(
        "--device", help="a torch device such as cpu or cuda:1; default: the GPU if there is one"
    )


def add_lazy_config_argument(parser: ArgumentParser) -> None:
    """Add --config-file, for loading a run that was trained with a LazyConfig."""
    parser.add_argument(
        "--config-file", metavar="FILE.py", help="the LazyConfig that the run was trained with"
    )


def add_runtime_arguments(parser: ArgumentParser) -> None:
    """Add --tile, --no-tile, --runtime and --bfloat16."""
    parser.add_argument(
        "--tile",
        nargs="?",
        const=True,
        type=parse_tile_size,
        metavar="SIZE",
        help="also detect on tiles, to find small objects in large frames; SIZE is the edge of "
        "the smallest tiles in sensor pixels, and is otherwise chosen automatically",
    )
    parser.add_argument(
        "--no-tile",
        dest="tile",
        action="store_const",
        const=False,
        help="detect on the full frame only, even with a run that was trained on tiles",
    )
    parser.add_argument(
        "--runtime",
        choices=("onnxruntime", "openvino"),
        help="the inference runtime for an .onnx file; default: onnxruntime",
    )
    parser.add_argument(
        "--bfloat16",
        action=BooleanOptionalAction,
        help="run a hub model in bfloat16, which is faster on recent hardware; "
        "default: enabled on a GPU that supports it",
    )


def load_detector_from_arguments(args: Namespace, frontend: str | None = None) -> Detector:
    """Load the detector that the model, runtime and --no-merge arguments specify.

    Args:
        args: The parsed arguments.
        frontend: As in `load_detector`.
    """
    from rawdet.factory import load_detector

    detector = load_detector(
        args.model,
        frontend,
        args.size,
        args.device,
        bfloat16=args.bfloat16,
        runtime=args.runtime,
        config=args.config_file,
        tile=args.tile,
    )
    detector.temporal_merge = args.temporal_merge
    return detector


def report_errors(error_messages: Sequence[str]) -> int:
    """Print each message to stderr. Return the exit status: 1 if there is any, or else 0."""
    for message in error_messages:
        print(f"rawdet: {message}", file=sys.stderr)
    return 1 if error_messages else 0
