"""Time the torch-free `adaptive` front-end against OpenCV, from a 1080p mosaic to 8-bit RGB.

    python benchmarks/frontend_speed.py DATA_DIR [--width 640]

DATA_DIR holds video/pets09_s2l1.avi. Its first frames are enlarged to 1920×1080 and simulated as
12-bit RAW. Every route runs on one thread, frame by frame in turn, and is timed in CPU time.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from rawdet.detectors.rgb_detector import RgbDetector
from rawdet.raw.frame import RawFrame
from rawdet.raw.resampling import InputSize
from rawdet.simulation.camera import SimulatedCamera

FRAME_COUNT = 16
EXPOSURE_STOPS = {"clean": 0, "noisy": -7}


def simulate_sequence(video_path: Path, stops: float) -> list[RawFrame]:
    """Return the first frames of the video as simulated 1080p RAW frames."""
    video = cv2.VideoCapture(str(video_path))
    if not video.isOpened():
        raise SystemExit(f"{video_path}: cannot open the video")
    images = [cv2.resize(video.read()[1], (1920, 1080))[..., ::-1] for _ in range(FRAME_COUNT)]
    # One capture of the stacked images gives all frames the same white balance.
    stack = SimulatedCamera().capture_frame(np.concatenate(images), stops, np.random.default_rng(0))
    geometry = {"sensor_size": (1080, 1920), "window": (0, 0, 1920, 1080)}
    return [replace(stack, mosaic=m, **geometry) for m in np.split(stack.mosaic, FRAME_COUNT)]


def build_routes(first_frame: RawFrame, width: int) -> dict[str, Callable[[RawFrame], object]]:
    """Return each way to convert a frame to RGB that is `width` pixels wide, by name."""
    size = (width, width * 9 // 16)
    linear = (np.arange(2**16) - first_frame.black[0]) / (first_frame.white - first_frame.black[0])
    table = np.rint(255 * linear.clip(0, 1) ** (1 / 2.2)).astype(np.uint8)
    detector = RgbDetector([], InputSize(min_size=size[1], max_size=width))
    temporal_state: dict[str, np.ndarray] = {}

    def demosaic_mosaic(mosaic: np.ndarray) -> np.ndarray:
        return cv2.cvtColor(mosaic, cv2.COLOR_BayerRGGB2RGB)

    def resize_image(image: np.ndarray) -> np.ndarray:
        return cv2.resize(image, size, interpolation=cv2.INTER_AREA)

    def render_frame(frame: RawFrame, state: dict[str, np.ndarray] | None = None) -> object:
        preprocessed = replace(detector.preprocess(frame), temporal_state=state)
        return detector.render_network_input(preprocessed)

    return {
        "OpenCV": lambda frame: resize_image(cv2.LUT(demosaic_mosaic(frame.mosaic), table)),
        "table first": lambda frame: resize_image(demosaic_mosaic(cv2.LUT(frame.mosaic, table))),
        "single frame": render_frame,
        "in a sequence": lambda frame: render_frame(frame, temporal_state),
    }


def measure_routes(frames: list[RawFrame], width: int) -> dict[str, float]:
    """Return the mean milliseconds per frame of each route."""
    for warm_up_route in build_routes(frames[0], width).values():
        warm_up_route(frames[0])
    routes = build_routes(frames[0], width)
    milliseconds = dict.fromkeys(routes, 0.0)
    for frame in frames:
        for name, route in routes.items():
            start = time.process_time()
            route(frame)
            milliseconds[name] += 1000 * (time.process_time() - start) / len(frames)
    return milliseconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--width", type=int, default=640)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    cv2.setNumThreads(1)
    print("| Frames | Demosaic, table, resize | Table first | `adaptive` | Speed-up |")
    print("|---|--:|--:|--:|--:|")
    for title, stops in EXPOSURE_STOPS.items():
        sequence = simulate_sequence(args.data_directory / "video/pets09_s2l1.avi", stops)
        times = measure_routes(sequence, args.width)
        for mode in ("single frame", "in a sequence"):
            cells = " | ".join(f"{times[name]:.1f} ms" for name in ("OpenCV", "table first", mode))
            print(f"| {title}, {mode} | {cells} | {times['OpenCV'] / times[mode]:.2f}× |")
