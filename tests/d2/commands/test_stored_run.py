"""Tests of the commands and the predictor with a stored R-CNN run."""

import cv2
import numpy as np
import pytest
import torch

from rawdet import RawError, Sensor, read_raw
from rawdet.d2 import RawPredictor
from tests.support.helpers import RELEASE_0_2_DIRECTORY, run_cli

RUN_DIRECTORY = RELEASE_0_2_DIRECTORY / "yeo_johnson"
SCENE_PATH = RELEASE_0_2_DIRECTORY / "frames/scene.dng"


def test_predictor_accepts_path_frame_and_array():
    predictor = RawPredictor(RUN_DIRECTORY)
    frame = read_raw(SCENE_PATH)
    expected = predictor(SCENE_PATH)["instances"]
    assert len(expected) and expected.image_size == (192, 288)
    for output in (predictor(frame), predictor(frame.mosaic, Sensor("RGGB", 128, 4095))):
        assert torch.equal(output["instances"].pred_boxes.tensor, expected.pred_boxes.tensor)
    with pytest.raises(RawError, match="sensor"):
        predictor(frame.mosaic)


def test_export_lookup_table_matches_trained_curve(tmp_path):
    run_cli("export", RUN_DIRECTORY, "--output", tmp_path / "curve.csv")
    counts, values = np.loadtxt(tmp_path / "curve.csv", delimiter=",", skiprows=1).T
    lmbda = torch.load(RUN_DIRECTORY / "model_final.pth")["model"]["frontend.lmbda"].item()
    assert (counts == np.arange(4096)).all()
    expected_values = 255 * ((counts + 1) ** lmbda - 1) / (4096**lmbda - 1)
    np.testing.assert_allclose(values, expected_values, rtol=1e-6)


def test_render_with_trained_frontend_writes_sensor_size(tmp_path):
    run_cli("render", SCENE_PATH, "--model", RUN_DIRECTORY, "--output", tmp_path)
    assert cv2.imread(str(tmp_path / "scene.png")).shape[:2] == (192, 288)
