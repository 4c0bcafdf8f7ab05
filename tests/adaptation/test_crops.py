"""Tests of the training crops."""

import numpy as np
import pytest
import torch

from rawdet import load_detector
from rawdet.adaptation.crops import sample_crops
from rawdet.simulation.camera import SimulatedCamera
from tests.support.released_fixtures import FIXTURE_ROOT


@pytest.mark.slow
@pytest.mark.parametrize("frontend", ["adaptive", "rgb"])
def test_crop_is_a_region_of_the_full_frames_network_input(frontend):
    detector = load_detector(FIXTURE_ROOT / "0.4.0/transformers_model", frontend, size=0)
    rng = np.random.default_rng(0)
    # A ramp, so that a crop that is exposed by its own statistics matches no region.
    photo = np.tile(np.linspace(30, 250, 640).astype(np.uint8)[None, :, None], (256, 1, 3))
    frame = detector.preprocess(SimulatedCamera().capture_frame(photo, 0, rng))
    daylight_crops, dark_crops = sample_crops(detector, [(frame, frame)] * 3, rng)
    assert torch.equal(daylight_crops, dark_crops)
    regions = detector.compute_network_inputs([frame])[0].unfold(2, 256, 16).permute(2, 0, 1, 3)
    for crop in daylight_crops:
        assert (regions - crop)[..., 64:-64].abs().mean((1, 2, 3)).min() < 0.1
