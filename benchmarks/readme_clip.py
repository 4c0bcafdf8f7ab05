"""Draw the README's clip: a detector behind LibRaw and behind rawdet, on simulated night video.

python benchmarks/readme_clip.py PHOTO MODEL OUTPUT.webp
"""

from __future__ import annotations

import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from rawdet import load_detector
from rawdet.report.drawing import draw_detections, make_image_grid
from rawdet.simulation.camera import CAMERA_PRESETS
from rawdet.simulation.motion import SyntheticMotion

EV = -9
CELL_SHAPE = (280, 420)
FRAME_COUNT = 24
FRAME_MILLISECONDS = 125
MIN_SCORE = 0.4
QUALITY = 35


def write_clip(photo_path: Path, model: Path, output_path: Path) -> None:
    """Move the camera over a photo, and write both results as an animation."""
    photo = cv2.imread(str(photo_path), cv2.IMREAD_COLOR_RGB)
    camera = CAMERA_PRESETS["ideal"]
    rng = np.random.default_rng(0)
    detector = load_detector(model)
    motion = SyntheticMotion(*photo.shape[:2], np.empty((0, 4)), rng)
    frames = [
        camera.capture_frame(motion.render_frame(photo, i), EV, rng, None, np.random.default_rng(0))
        for i in range(FRAME_COUNT)
    ]
    detectors = {"LibRaw": detector.with_frontend("rgb"), "rawdet": detector}
    columns = [
        [
            (name, draw_detections(result[result.scores >= MIN_SCORE], CELL_SHAPE))
            for result in variant.stream(frames, pictures=True, sequence=True)
        ]
        for name, variant in detectors.items()
    ]
    first_image, *other_images = (
        Image.fromarray(make_image_grid([cells], CELL_SHAPE))
        for cells in zip(*columns, strict=True)
    )
    first_image.save(
        output_path, append_images=other_images, duration=FRAME_MILLISECONDS, quality=QUALITY
    )


if __name__ == "__main__":
    write_clip(*map(Path, sys.argv[1:]))
