"""Crops equal the same region of the full frame's rendering, for each type of model."""

import cv2
import numpy as np
import pytest

from rawdet import load_detector, read_raw
from rawdet.commands.batch.object_files import _make_display_renderer
from rawdet.commands.render import render_frame
from rawdet.report.detections.crops import render_crop
from tests.support.helpers import write_dng
from tests.support.released_fixtures import FIXTURE_ROOT
from tests.support.video_clips import make_scene_counts


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["0.2.0/adaptive.onnx", "0.2.0/rgb.onnx", "0.4.0/transformers_model"]
)
def test_crop_equals_region_of_rendered_frame(tmp_path, model):
    from rawdet.frontends import build_untrained_frontend

    frame = read_raw(write_dng(tmp_path / "a.dng", make_scene_counts(has_red_object=True)))
    frontend = None if "rgb" in model else build_untrained_frontend("adaptive")
    expected = render_frame(frame, frontend)[50:120, 150:230]
    render_region = _make_display_renderer(load_detector(FIXTURE_ROOT / model), frame)
    crop = render_crop(render_region, frame, (150, 50, 230, 120))
    assert crop.dtype == np.uint8
    assert cv2.absdiff(crop, expected).max() <= 1
