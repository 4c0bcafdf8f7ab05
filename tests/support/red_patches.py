"""A detector of the red patch of `make_red_patch_image`, and memory cards of such photos."""

from pathlib import Path

import numpy as np

from rawdet.detectors.base import Detector, InferenceOutput
from rawdet.raw.resampling import InputSize
from tests.support.helpers import find_red_patch_box, make_mosaic, make_red_patch_image, write_dng


class RedPatchDetector(Detector):
    """Reports the patch as a dog, a car and a person, with scores that depend on earlier frames."""

    frame_count = 0
    uses_temporal_state = True

    def __init__(self):
        super().__init__(["person", "dog", "car"], InputSize(downsample=2), "adaptive")

    def infer(self, batch, pictures=False):
        (frame,) = batch
        RedPatchDetector.frame_count += 1
        state = {} if frame.temporal_state is None else frame.temporal_state
        state["count"] = state.get("count", np.zeros(1)) + 1
        mosaic = frame.resample_plan.frame.mosaic
        boxes = np.tile(find_red_patch_box(mosaic), (3, 1))
        scores = np.array([0.9, 0.6, 0.3]) - state["count"] / 1000
        image = np.dstack([mosaic // 16] * 3).astype(np.uint8) if pictures else None
        return [InferenceOutput(boxes, scores, np.array([1, 2, 0]), image)]

    def with_frontend(self, name):
        return self


def load_red_patch_detector(*arguments, **options):
    """A replacement for `load_detector`."""
    return RedPatchDetector()


def make_patch_mosaic(left):
    """Return a 96×64 mosaic whose 32×24 patch starts at x = `left`."""
    return make_mosaic(make_red_patch_image(64, 96, (left, 16, left + 32, 40))).astype("<u2")


def write_card(directory, patch_lefts):
    """Write DCIM/100/N.dng for each patch position."""
    for index, left in enumerate(patch_lefts):
        write_dng(Path(directory, f"DCIM/100/{index}.dng"), make_patch_mosaic(left))


def read_visible_files(directory):
    """Return the content of each file that is not hidden, by its relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file() and not path.name.startswith(".")
    }
