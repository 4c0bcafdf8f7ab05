"""Resampling on the model's device."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rawdet.detectors.torch_detector import TorchDetector, resample_on_device
from rawdet.raw.resampling import InputSize, plan_resampling
from tests.support.helpers import RELEASE_0_2_DIRECTORY, make_frame

EVEN_LENGTHS = st.integers(4, 60).map(lambda length: 2 * length)
SHAPES = st.tuples(EVEN_LENGTHS, EVEN_LENGTHS)


@given(SHAPES, SHAPES, st.integers(0, 3))
def test_resample_on_device_matches_numpy(input_shape, output_shape, margin):
    height, width = input_shape
    mosaic = np.random.default_rng(0).integers(0, 4096, input_shape).astype(np.uint16)
    frame = make_frame(mosaic, (10, 20, 30, 40))
    plan = plan_resampling(frame, (margin, 0, width, height - margin), output_shape)
    actual = resample_on_device(plan, torch.device("cpu"))
    np.testing.assert_allclose(actual, plan.resample().linear(), atol=0.04)


def test_network_inputs_are_computed_on_the_detectors_device():
    device = torch.device("meta")
    detector = TorchDetector([], InputSize.from_short_edge(100), "rgb", None, device)
    frame = detector.preprocess(RELEASE_0_2_DIRECTORY / "frames/scene.dng")
    assert resample_on_device(frame.resample_plan, device).is_meta
    assert detector.compute_network_inputs([frame]).is_meta
