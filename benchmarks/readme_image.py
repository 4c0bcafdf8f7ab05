"""Draw the README's image: the default detector with LibRaw and `adaptive`, on simulated RAW.

python benchmarks/readme_image.py DARK_PHOTO BACKLIT_PHOTO OUTPUT.jpg
"""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from rawdet import load_detector
from rawdet.report.drawing import draw_detections, make_image_grid
from rawdet.simulation.camera import CAMERA_PRESETS
from rawdet.simulation.illumination import sample_illumination

CELL_SHAPE = (400, 600)
MIN_SCORE = 0.9


def write_image(dark_photo_path: Path, backlit_photo_path: Path, output_path: Path) -> None:
    """Simulate one photo at −7 EV and the other in backlight, and write a 2×2 grid of results."""
    dark_photo = cv2.imread(str(dark_photo_path), cv2.IMREAD_COLOR_RGB)
    backlit_photo = cv2.imread(str(backlit_photo_path), cv2.IMREAD_COLOR_RGB)
    camera = CAMERA_PRESETS["ideal"]
    rng = np.random.default_rng(0)
    illumination = sample_illumination("backlight", backlit_photo.shape, rng)
    frames = {
        "Seven stops down": camera.capture_frame(dark_photo, -7, rng),
        "Backlit": replace(camera, bits=16).capture_frame(backlit_photo, 0, rng, illumination),
    }
    adaptive_detector = load_detector(size=0)
    detectors = {"LibRaw": adaptive_detector.with_frontend("rgb"), "rawdet": adaptive_detector}
    rows = []
    for condition, frame in frames.items():
        cells = []
        for name, detector in detectors.items():
            (detections,) = detector.stream([frame], pictures=True)
            image = draw_detections(detections[detections.scores >= MIN_SCORE], CELL_SHAPE)
            cells.append((f"{condition}: {name}", image))
        rows.append(cells)
    grid = make_image_grid(rows, CELL_SHAPE)
    cv2.imwrite(str(output_path), grid[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])


if __name__ == "__main__":
    write_image(*map(Path, sys.argv[1:]))
