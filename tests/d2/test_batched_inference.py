"""Batched inference with an R-CNN, which is the default on a GPU."""

import numpy as np

from rawdet import load_detector
from rawdet.simulation.scenes import generate_scene_frame
from tests.support.helpers import RELEASE_0_2_DIRECTORY


def test_batched_stream_matches_single_frame_detection():
    detector = load_detector(RELEASE_0_2_DIRECTORY / "adaptive")
    frames = [
        *[RELEASE_0_2_DIRECTORY / "frames/scene.dng"] * 2,
        *sorted(RELEASE_0_2_DIRECTORY.glob("frames/*.tif")),
        generate_scene_frame(1),
        generate_scene_frame(2),
    ]
    expected_detections = [detector(frame) for frame in frames]
    detector.batch_size = 4
    detector.decoder_thread_count = 3
    for actual, expected in zip(detector.stream(frames), expected_detections, strict=True):
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
