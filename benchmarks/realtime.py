"""Time rawdet ahead of YOLO11n against a conventional pipeline, and print a Markdown table.

    python benchmarks/realtime.py MODELS [--photos DIR] [--work DIR] [--runtime NAME] [--rounds N]

MODELS is a directory that contains Ultralytics' yolo11n.onnx. The frames are simulated from the
JPEG files under --photos. All pipelines run in turn, several times over, so that a change in the
machine's speed affects them equally. Run nothing else on the machine at the same time.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rawpy
from inputs import FRAME_SIZES
from timing import prepare_work_directory, run_in_subprocess

import rawdet
from rawdet.detectors.onnx.runtimes import RUNTIMES, import_onnx_runtime
from rawdet.detectors.third_party.decoding import MIN_SCORE
from rawdet.simulation.camera import SimulatedCamera
from rawdet.utils.concurrency import count_available_cores

CALIBRATION_FRAME_COUNT = 16
STREAM_FRAME_COUNT = 12
EXPORT_OPTIONS = {
    "--size 640": (640, False),
    "--size 640 --int8": (640, True),
    "--size 416": (416, False),
    "--size 416 --int8": (416, True),
    "--size 320": (320, False),
}


def write_frames(photo_directory: Path, work_directory: Path) -> None:
    """Write the simulated calibration frames, a 24 MP DNG file and a 1080p dump, if missing."""
    if (work_directory / "sensor.json").exists():
        return
    paths = sorted(photo_directory.rglob("*.jpg"))[:CALIBRATION_FRAME_COUNT]
    if not paths:
        raise SystemExit(f"{photo_directory}: contains no .jpg files; give --photos")
    photos = [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in paths]
    camera = SimulatedCamera()
    rng = np.random.default_rng(0)
    (work_directory / "calibration").mkdir(exist_ok=True)
    for index, photo in enumerate(photos):
        camera.write_raw_file(photo, work_directory / f"calibration/{index}.dng", 0, rng)
    large_photo = cv2.resize(photos[0], FRAME_SIZES["24 MP"])
    camera.write_raw_file(large_photo, work_directory / "large.dng", 0, rng)
    width, height = FRAME_SIZES["2 MP"]
    step = 4  # the camera pans by this many pixels a frame
    scene = cv2.resize(photos[0], (width + step * STREAM_FRAME_COUNT, height))
    frame = camera.capture_frame(scene, 0, rng)
    mosaics = [frame.mosaic[:, step * index :][:, :width] for index in range(STREAM_FRAME_COUNT)]
    np.stack(mosaics).tofile(work_directory / "stream.raw")
    sensor = {"format": "SRGGB12", "black": frame.black[0], "width": width, "height": height}
    (work_directory / "sensor.json").write_text(json.dumps(sensor))


def export_models(model_path: Path, work_directory: Path) -> dict[str, Path]:
    """Export each missing entry of `EXPORT_OPTIONS`, and return the files' paths by their key."""
    paths = {}
    for title, (size, int8) in EXPORT_OPTIONS.items():
        paths[title] = work_directory / f"yolo11n-{size}{'-int8' if int8 else ''}.onnx"
        if not paths[title].exists():
            from rawdet.commands.export import export_onnx

            frame_paths = sorted(work_directory.glob("calibration/*.dng"))
            export_onnx(model_path, paths[title], frame_paths, int8=int8, size=size)
    return paths


class StandardPipeline:
    """What a user would write without rawdet: OpenCV or rawpy, a letterbox, ONNX Runtime and NMS.

    Args:
        model_bytes: a serialized YOLO11n.
        shape: the (height, width) of its input.
    """

    def __init__(self, model_bytes: bytes, shape: tuple[int, int]) -> None:
        runtime = import_onnx_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = count_available_cores()
        # Otherwise its idle threads would slow down the pipeline that is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = runtime.InferenceSession(model_bytes, options, ["CPUExecutionProvider"])
        self._shape = shape

    def detect_in_image(self, image: np.ndarray) -> np.ndarray:
        """Return the (N, 4) boxes in an (H, W, 3) uint8 RGB image."""
        height, width = self._shape
        scale = min(height / image.shape[0], width / image.shape[1])
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        canvas = np.full((height, width, 3), 114, np.uint8)
        top = (height - image.shape[0]) // 2
        left = (width - image.shape[1]) // 2
        canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
        inputs = {self._session.get_inputs()[0].name: cv2.dnn.blobFromImage(canvas, 1 / 255)}
        output = self._session.run(None, inputs)[0][0]
        rows = output[:, output[4:].max(0) > MIN_SCORE].T
        boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2 - (left, top), rows[:, 2:4]]) / scale
        scores = rows[:, 4:].max(1)
        classes = rows[:, 4:].argmax(1)
        return boxes[list(cv2.dnn.NMSBoxesBatched(boxes, scores, classes, MIN_SCORE, 0.5))]

    def detect_in_file(self, path: Path) -> None:
        """Process a camera file with rawpy's defaults."""
        with rawpy.imread(str(path)) as raw:
            self.detect_in_image(raw.postprocess())

    def detect_in_dump(self, path: Path, sensor: dict[str, Any]) -> None:
        """Process every frame of a 12-bit dump with OpenCV's demosaic and a gamma table."""
        table = (255 * np.linspace(0, 1, 256) ** 0.45).astype(np.uint8)
        scale = 255 / (4095 - sensor["black"])
        mosaics = np.memmap(path, np.uint16, "r").reshape(-1, sensor["height"], sensor["width"])
        for mosaic in mosaics:
            linear_rgb = cv2.cvtColor(mosaic, cv2.COLOR_BayerRGGB2RGB)
            image = cv2.convertScaleAbs(linear_rgb, alpha=scale, beta=-scale * sensor["black"])
            self.detect_in_image(cv2.LUT(image, table))


def run_detect_command(model_path: Path, work_directory: Path) -> None:
    """Run `rawdet detect` on a stream of frames, until it writes the first result."""
    arguments = ["detect", "stream.raw", "--sensor", "sensor.json", "--model", str(model_path)]
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        subprocess.Popen(
            [sys.executable, "-m", "rawdet", *arguments, "--output", "-"],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=work_directory,
            env=os.environ | {"RAWDET_CACHE": cache_directory},
        ) as process,
    ):
        assert process.stdout is not None
        first_line = process.stdout.readline()
        process.kill()
    if not first_line:
        raise RuntimeError("rawdet detect wrote no result")


def measure_interleaved(
    functions: dict[str, Callable[[], object]], round_count: int
) -> dict[str, float]:
    """Return the median seconds of each function over `round_count` rounds, after a warm-up."""
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(1 + round_count):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            durations[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:]) for name, values in durations.items()}


def print_row(title: str, seconds: float, baseline_seconds: float | None = None) -> None:
    """Print one row of the table, from the seconds that each pipeline takes for one frame."""
    baseline_text = f"{1000 * baseline_seconds:.0f} ms" if baseline_seconds else ""
    speed_up_text = f"{baseline_seconds / seconds:.2f}×" if baseline_seconds else ""
    cells = [title, baseline_text, f"{1000 * seconds:.0f} ms", f"{1 / seconds:.1f}", speed_up_text]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    """Parse the arguments, write the frames and exports that are missing, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--photos", type=Path, help="default: the directory photos beside MODELS")
    parser.add_argument("--work", type=Path, default=Path("runs/realtime"))
    parser.add_argument("--runtime", choices=RUNTIMES)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    work_directory = prepare_work_directory(args.work)
    model_path = (args.models / "yolo11n.onnx").resolve()
    write_frames(args.photos or model_path.parent.parent / "photos", work_directory)
    paths = {"": model_path} | run_in_subprocess(export_models, model_path, work_directory)
    detectors = {
        title: rawdet.load_detector(path, runtime=args.runtime) for title, path in paths.items()
    }
    dump_path = work_directory / "stream.raw"
    large_path = work_directory / "large.dng"
    sensor = json.loads((work_directory / "sensor.json").read_text())
    standard = StandardPipeline(model_path.read_bytes(), (640, 640))
    # The same network with the smaller padding of rawdet's export, to separate the two gains.
    reshaped = StandardPipeline(detectors["--size 640"].network_bytes, (384, 640))  # type: ignore[attr-defined]

    def make_stream_function(detector: rawdet.Detector) -> Callable[[], object]:
        return lambda: list(detector.stream(rawdet.read_frames(dump_path, sensor)))

    print("| Work, with YOLO11n | Baseline | rawdet | Frames a second | Speed-up |")
    print("|---|--:|--:|--:|--:|")
    functions = {title: make_stream_function(detector) for title, detector in detectors.items()}
    functions["standard"] = lambda: standard.detect_in_dump(dump_path, sensor)
    functions["reshaped"] = lambda: reshaped.detect_in_dump(dump_path, sensor)
    seconds = {
        name: duration / STREAM_FRAME_COUNT
        for name, duration in measure_interleaved(functions, args.rounds).items()
    }
    print_row("1080p stream, the original file", seconds[""], seconds["standard"])
    for title, (size, _) in EXPORT_OPTIONS.items():
        baseline_seconds = seconds["standard"] if size == 640 else None
        print_row(f"1080p stream, `export {title}`", seconds[title], baseline_seconds)
        if size == 640:
            print_row("The same, with the baseline at 640×384", seconds[title], seconds["reshaped"])
    seconds = measure_interleaved(
        {
            "standard": lambda: standard.detect_in_file(large_path),
            "rawdet": lambda: detectors[""](large_path),
            "command": lambda: run_detect_command(model_path, work_directory),
        },
        args.rounds,
    )
    print_row("24 MP file, the original file", seconds["rawdet"], seconds["standard"])
    print_row("Command start to first result, 1080p", seconds["command"])


if __name__ == "__main__":
    main()
