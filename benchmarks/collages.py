"""Large simulated RAW frames that are composed of labeled photos, for tiling.py."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from rawdet.simulation.camera import CAMERA_PRESETS

FRAME_SHAPE = (4000, 6000)
_ROW_COUNT = 6
_MAX_GAP = 48
_BACKGROUND_LEVEL = 110


class Photo(NamedTuple):
    """A photo's file, its size in pixels, and the (N, 4) x0, y0, x1, y1 boxes of its people."""

    path: Path
    width: int
    height: int
    boxes: np.ndarray


class Placement(NamedTuple):
    """A photo, the position of its top left corner in a frame, and its magnification there."""

    photo: Photo
    left: int = 0
    top: int = 0
    scale: float = 1.0

    @property
    def size(self) -> tuple[int, int]:
        """The photo's (width, height) in the frame."""
        return round(self.photo.width * self.scale), round(self.photo.height * self.scale)


def read_photos(directory: Path, split: str) -> list[Photo]:
    """Return the photos of the COCO file SPLIT.json, in a fixed random order."""
    content = json.loads((directory / f"{split}.json").read_text())
    (person_id,) = (entry["id"] for entry in content["categories"] if entry["name"] == "person")
    photos = []
    for image in content["images"]:
        boxes = [
            entry["bbox"]
            for entry in content["annotations"]
            if (entry["image_id"], entry["category_id"]) == (image["id"], person_id)
        ]
        corners = np.array(boxes, float).reshape(-1, 2, 2).cumsum(1).reshape(-1, 4)
        path = directory / "images" / image["file_name"]
        photos.append(Photo(path, image["width"], image["height"], corners))
    return [photos[index] for index in np.random.default_rng(0).permutation(len(photos))]


def plan_collages(photos: Sequence[Photo]) -> list[list[Placement]]:
    """Fill frames of `FRAME_SHAPE` row by row, with random gaps so that no grid fits the photos."""
    rng = np.random.default_rng(0)
    row_height = FRAME_SHAPE[0] // _ROW_COUNT
    collages: list[list[Placement]] = []
    row = -1
    left = FRAME_SHAPE[1]
    for photo in photos:
        if left + photo.width > FRAME_SHAPE[1]:
            row = (row + 1) % _ROW_COUNT
            left = int(rng.integers(6 * _MAX_GAP))
            if row == 0:
                collages.append([])
        top = row * row_height + int(rng.integers(row_height - photo.height))
        collages[-1].append(Placement(photo, left, top))
        left += photo.width + int(rng.integers(8, _MAX_GAP))
    return collages


def write_frame(
    path: Path, placements: Sequence[Placement], shape: tuple[int, int], ev: float
) -> Path:
    """Simulate a DNG of `placements` on a gray (height, width) `shape`, unless `path` exists."""
    if not path.exists():
        image = np.full((*shape, 3), _BACKGROUND_LEVEL, np.uint8)
        for placement in placements:
            photo = cv2.imread(str(placement.photo.path), cv2.IMREAD_COLOR_RGB)
            width, height = placement.size
            region = image[placement.top :, placement.left :][:height, :width]
            region[:] = cv2.resize(photo, (width, height), interpolation=cv2.INTER_CUBIC)
        rng = np.random.default_rng(int(placements[0].photo.path.stem))
        CAMERA_PRESETS["ideal"].write_raw_file(image, path, ev, rng)
    return path
