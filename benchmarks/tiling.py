"""Measure tiled inference on large simulated RAW frames, against the full frame and SAHI.

    python benchmarks/tiling.py PHOTOS_DIR WORK_DIR --model MODEL --mode MODE

Modes:
    collages: person AP on 24 MP frames that are filled with photos at their own size.
    ordinary: person AP on single photos that are enlarged to 4 MP.
    tune-sahi: SAHI's person AP for each of its settings, on collages of the training photos.
    speed: the time of one collage, for rawdet and for SAHI.
    memory: the peak memory for a 100 MP collage. Linux only.

Frames and detections are cached in WORK_DIR. Delete its .npz files after changing the code.
"""

from __future__ import annotations

import itertools
import re
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from accuracy_common import build_argument_parser, format_samples
from collages import FRAME_SHAPE, Placement, plan_collages, read_photos, write_frame
from timing import run_in_subprocess

from rawdet import Detections, Detector, load_detector, read_raw
from rawdet.detectors.base import InferenceOutput
from rawdet.detectors.tiling.detector import TiledDetector
from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.matching import GroundTruth, MatchResult, match_detections
from rawdet.raw.io.dng.writer import write_dng
from rawdet.simulation.camera import CAMERA_PRESETS

type Method = Callable[[Path], Detections | InferenceOutput]
type Scene = tuple[Path, Sequence[Placement]]

_ORDINARY_LONG_EDGE = 2304
_MEMORY_FRAME_SHAPE = (8736, 11648)
_SAHI_SLICE_SIZES = (640, 960, 1280, 1600)
_SAHI_POSTPROCESSING = (("GREEDYNMM", "IOS"), ("NMS", "IOS"), ("NMS", "IOU"))
_TUNED_SAHI_METHOD = "sahi-1280-NMS-IOU"


def build_method(name: str, detector: Detector) -> Method:
    """Return the method "full", "alone", "tile", "tile-SIZE" or "sahi-SIZE-POSTPROCESS-METRIC"."""
    method_type, *options = name.split("-")
    if method_type == "tile":
        return TiledDetector(detector, *map(int, options))
    if method_type != "sahi":
        return detector
    from sahi_baseline import NetworkModel, SahiConfig, detect_with_sahi, render_with_rawpy

    model = NetworkModel(detector)
    config = SahiConfig(int(options[0]), *options[1:])
    return lambda path: detect_with_sahi(model, render_with_rawpy(path), config)


def match_people(
    output: Detections | InferenceOutput, person_index: int, placements: Sequence[Placement]
) -> list[MatchResult]:
    """Match the person boxes of a frame photo by photo. A box counts for the nearest photo."""
    is_person = output.classes == person_index
    boxes = output.boxes[is_person]
    scores = output.scores[is_person]
    origins = np.array([(placement.left, placement.top) for placement in placements])
    ends = origins + [placement.size for placement in placements]
    centers = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    photo_indices = np.abs(centers - centers.clip(origins, ends)).sum(2).argmin(1)
    matches = []
    for index, placement in enumerate(placements):
        labels = placement.photo.boxes * placement.scale + np.tile(origins[index], 2)
        ground_truth = GroundTruth(labels, np.zeros(len(labels), int), np.zeros(len(labels), bool))
        rows = photo_indices == index
        classes = np.zeros(rows.sum(), int)
        matches.append(match_detections(ground_truth, boxes[rows], scores[rows], classes))
    return matches


def write_single_photo(directory: Path, placement: Placement, ev: float) -> Scene:
    """Simulate a frame that holds only the photo of `placement`."""
    width, height = placement.size
    path = directory / f"{placement.photo.path.stem}_{width}_{ev:g}.dng"
    placements = [Placement(placement.photo, scale=placement.scale)]
    shape = (height + height % 2, width + width % 2)
    return write_frame(path, placements, shape, ev), placements


def write_collages(args: Namespace, split: str) -> list[Scene]:
    """Simulate the first `args.count` collages of `split`."""
    collages = plan_collages(read_photos(args.photos_directory, split))[: args.count]
    scenes: list[Scene] = []
    for index, placements in enumerate(collages):
        path = args.work_directory / f"{split}{index}_{args.ev:g}.dng"
        scenes.append((write_frame(path, placements, FRAME_SHAPE, args.ev), placements))
    return scenes


def print_accuracy(args: Namespace, scenes: Sequence[Scene]) -> None:
    """Print each method's person AP, and its paired difference from the first method."""
    detector = load_detector(args.model)
    placements = [placement for _, scene_placements in scenes for placement in scene_placements]
    person_count = sum(len(placement.photo.boxes) for placement in placements)
    print(f"{len(scenes)} frames, {len(placements)} photos, {person_count} people, {args.ev:g} EV")
    print(f"| Method | Person AP | {args.methods[0]} minus it | {args.methods[0]} as % of it |")
    print("|---|--:|--:|--:|")
    first_samples = None
    for name in args.methods:
        method = build_method(name, detector)
        method_scenes = scenes
        if name == "alone":
            write_photo = partial(write_single_photo, args.work_directory, ev=args.ev)
            method_scenes = list(map(write_photo, placements))
        matches = []
        for path, scene_placements in method_scenes:
            cache_path = path.with_name(f"{path.stem}_{Path(args.model).stem}_{name}.npz")
            if not cache_path.exists():
                output = method(path)
                np.savez(cache_path, output.boxes, output.scores, output.classes)
            with np.load(cache_path) as arrays:
                output = InferenceOutput(*arrays.values())
            matches += match_people(output, detector.class_names.index("person"), scene_placements)
        samples = BootstrapAP(matches, 1).compute_bootstrap_samples("AP")
        cells = [name, format_samples(samples), "", ""]
        if first_samples is None:
            first_samples = samples
        else:
            cells[2] = format_samples(first_samples - samples, signed=True)
            cells[3] = format_samples(100 * first_samples / samples.clip(min=1e-9))
        print(f"| {' | '.join(cells)} |", flush=True)


def measure_collages(args: Namespace) -> None:
    """Run the mode `collages`."""
    print_accuracy(args, write_collages(args, "val"))


def measure_ordinary_frames(args: Namespace) -> None:
    """Run the mode `ordinary`."""
    placements = [
        Placement(photo, scale=_ORDINARY_LONG_EDGE / max(photo.width, photo.height))
        for photo in read_photos(args.photos_directory, "val")[: args.count]
    ]
    write_photo = partial(write_single_photo, args.work_directory, ev=args.ev)
    print_accuracy(args, list(map(write_photo, placements)))


def tune_sahi(args: Namespace) -> None:
    """Run the mode `tune-sahi`."""
    from sahi_baseline import NetworkModel, SahiConfig, detect_with_sahi, render_with_rawpy

    detector = load_detector(args.model)
    model = NetworkModel(detector, use_cache=True)
    scenes = [(render_with_rawpy(path), photos) for path, photos in write_collages(args, "train")]
    for size, postprocessing in itertools.product(_SAHI_SLICE_SIZES, _SAHI_POSTPROCESSING):
        matches = []
        for image, placements in scenes:
            output = detect_with_sahi(model, image, SahiConfig(size, *postprocessing))
            matches += match_people(output, detector.class_names.index("person"), placements)
        ap = BootstrapAP(matches, 1, 0).compute_bootstrap_samples("AP")[0]
        print(f"sahi-{size}-{'-'.join(postprocessing)}: {ap:.1f}", flush=True)


def measure_speed(args: Namespace) -> None:
    """Run the mode `speed`. The time is from the file's path to the boxes, after a warm-up."""
    args.count = 1
    ((path, placements),) = write_collages(args, "val")
    warm_up_path, _ = write_single_photo(args.work_directory, placements[0], args.ev)
    detector = load_detector(args.model)
    print(f"| Method | Seconds | Relative to {args.methods[0]} |\n|---|--:|--:|")
    durations = []
    for name in args.methods:
        if name in ("alone", "full"):
            continue
        method = build_method(name, detector)
        method(warm_up_path)
        start = time.perf_counter()
        method(path)
        durations.append(time.perf_counter() - start)
        print(f"| {name} | {durations[-1]:.1f} | {durations[-1] / durations[0]:.2f}× |", flush=True)


def _measure_peak_gigabytes(model: str, method_name: str, path: Path) -> float:
    build_method(method_name, load_detector(model))(path)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def measure_memory(args: Namespace) -> None:
    """Run the mode `memory`, on a frame that repeats the first collage."""
    args.count = 1
    ((collage_path, _),) = write_collages(args, "val")
    frame = read_raw(collage_path)
    padding = [
        (0, length - size) for length, size in zip(_MEMORY_FRAME_SHAPE, FRAME_SHAPE, strict=True)
    ]
    path = args.work_directory / "large.dng"
    counts = np.pad(frame.mosaic, padding, "wrap")
    camera = CAMERA_PRESETS["ideal"]
    with path.open("wb") as file:
        write_dng(file, counts, black=(camera.black,) * 4, white=camera.white)
    gigabytes = run_in_subprocess(_measure_peak_gigabytes, args.model, args.methods[0], path)
    print(f"{args.methods[0]} on {counts.size / 1e6:.0f} MP: {gigabytes:.2f} GB")


def main() -> None:
    """Run the mode that the command line names."""
    modes = {
        "collages": measure_collages,
        "ordinary": measure_ordinary_frames,
        "tune-sahi": tune_sahi,
        "speed": measure_speed,
        "memory": measure_memory,
    }
    parser = build_argument_parser(__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=modes, default="collages")
    parser.add_argument("--model", required=True)
    parser.add_argument("--ev", type=float, default=0.0)
    parser.add_argument("--count", type=int, help="the number of frames; default: all")
    parser.add_argument(
        "--methods", nargs="+", default=["tile", "full", "alone", _TUNED_SAHI_METHOD]
    )
    args = parser.parse_args()
    args.work_directory.mkdir(parents=True, exist_ok=True)
    modes[args.mode](args)


if __name__ == "__main__":
    main()
