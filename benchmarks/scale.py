"""Measure what `rawdet detect` itself costs for each frame, with tiny frames and a trivial model.

    python benchmarks/scale.py WORK_DIRECTORY          # 10,000 and 100,000 files, and resuming
    python benchmarks/scale.py WORK_DIRECTORY --ray    # the overhead of --ray local

The first reports CPU time and peak memory, which other load hardly distorts. The second reports
wall-clock time, so run it on an idle machine. Linux only.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser

from rawdet.detectors.onnx.metadata import METADATA_KEY, ONNX_FORMAT_VERSION, OnnxMetadata
from rawdet.raw.resampling import InputSize

FRAME_SIZE = 32
FILES_PER_DIRECTORY = 1000
RAY_FRAME_COUNTS = (100, 4100)
SENSOR_CONFIG = f"{{format: SRGGB8, black: 0, width: {FRAME_SIZE}, height: {FRAME_SIZE}}}"
# Three fixed boxes, whose scores depend on the frame's mean.
MODEL_TEXT = """
<ir_version: 9, opset_import: ["" : 17]>
model (float[1, 1, H, W] image) => (float[3, 4] boxes, float[3] scores, int64[3] classes) {
    boxes = Constant <value = float[3, 4] {1, 2, 9, 20, 12, 3, 30, 11, 14, 15, 25, 31}> ()
    classes = Constant <value = int64[3] {0, 1, 1}> ()
    weights = Constant <value = float[3] {1.8, 1.2, 0.6}> ()
    mean = ReduceMean <keepdims = 0> (image)
    scores = Mul (weights, mean)
}
"""


class Usage(NamedTuple):
    """The resources that one command used."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def write_model(path: Path) -> None:
    """Write an export whose network takes almost no time."""
    model = onnx.parser.parse_model(MODEL_TEXT)
    metadata = OnnxMetadata(ONNX_FORMAT_VERSION, ["person", "car"], InputSize(), "adaptive", None)
    onnx.helper.set_model_props(model, {METADATA_KEY: metadata.to_json()})
    onnx.save(model, path)


def write_frames(work_directory: Path, frame_count: int) -> Path:
    """Return a directory tree of `frame_count` single-frame files. An existing one is reused."""
    root = work_directory / f"frames-{frame_count}"
    rng = np.random.default_rng(0)
    for start in range(0, frame_count, FILES_PER_DIRECTORY):
        directory = root / f"{start // FILES_PER_DIRECTORY:03}"
        indices = range(start, min(start + FILES_PER_DIRECTORY, frame_count))
        if not (directory / f"{indices[-1]:06}.raw").exists():
            directory.mkdir(parents=True, exist_ok=True)
            for index in indices:
                counts = rng.integers(100, 140, FRAME_SIZE**2, np.uint8)
                (directory / f"{index:06}.raw").write_bytes(counts.tobytes())
    return root


def measure_detect(
    work_directory: Path, frame_count: int, output_directory: str, *options: str
) -> Usage:
    """Run `rawdet detect --no-pictures` in a new process, and verify its number of entries."""
    command = [sys.executable, "-m", "rawdet", "detect", write_frames(work_directory, frame_count)]
    command += ["--sensor", work_directory / "sensor.yaml"]
    command += ["--model", work_directory / "model.onnx", "--output", output_directory]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--no-pictures", *options], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    wall_seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    # Line by line, since a child's peak memory starts at that of this process.
    with Path(output_directory, "detections.json").open() as results_file:
        entries = (json.loads(line.rstrip(",\n")) for line in results_file if line[0] == "{")
        assert sum(len(entry["detections"]) for entry in entries) == 3 * frame_count
    return Usage(wall_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def print_scaling_table(work_directory: Path, frame_counts: list[int]) -> None:
    """Print the cost of a run, and of repeating the finished run, for each of `frame_counts`."""
    print("| Files | CPU time | For each | Peak RAM | Resuming | Of the run | Its peak RAM |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    for frame_count in frame_counts:
        with tempfile.TemporaryDirectory(dir=work_directory) as output_directory:
            run = measure_detect(work_directory, frame_count, output_directory)
            resumed = measure_detect(work_directory, frame_count, output_directory)
        print(
            f"| {frame_count:,} | {run.cpu_seconds:.1f} s "
            f"| {1000 * run.cpu_seconds / frame_count:.2f} ms | {run.peak_megabytes:.0f} MB "
            f"| {resumed.cpu_seconds:.1f} s | {resumed.cpu_seconds / run.cpu_seconds:.1%} "
            f"| {resumed.peak_megabytes:.0f} MB |",
            flush=True,
        )


def print_ray_table(work_directory: Path) -> None:
    """Print the fixed time and the time for each frame, from a line through two job sizes."""
    print("| Run | Start-up | For each frame | Ratio |\n|---|--:|--:|--:|")
    small_count, large_count = RAY_FRAME_COUNTS
    baseline_seconds = None
    for title, options in (("One process", ()), ("`--ray local`", ("--ray", "local"))):
        durations = []
        for frame_count in RAY_FRAME_COUNTS:
            with tempfile.TemporaryDirectory(dir=work_directory) as output_directory:
                usage = measure_detect(work_directory, frame_count, output_directory, *options)
            durations.append(usage.wall_seconds)
        frame_seconds = (durations[1] - durations[0]) / (large_count - small_count)
        baseline_seconds = baseline_seconds or frame_seconds
        print(
            f"| {title} | {durations[0] - small_count * frame_seconds:.1f} s "
            f"| {1000 * frame_seconds:.2f} ms | {frame_seconds / baseline_seconds:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("work_directory", type=Path, help="receives the frames and the model")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--ray", action="store_true", help="measure the overhead of --ray local")
    args = parser.parse_args()
    args.work_directory.mkdir(parents=True, exist_ok=True)
    write_model(args.work_directory / "model.onnx")
    (args.work_directory / "sensor.yaml").write_text(SENSOR_CONFIG)
    if args.ray:
        print_ray_table(args.work_directory)
    else:
        print_scaling_table(args.work_directory, args.counts)


if __name__ == "__main__":
    main()
