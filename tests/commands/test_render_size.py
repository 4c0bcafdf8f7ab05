"""Tests that `rawdet render` writes images of the sensor's full size."""

import cv2
import pytest

from tests.support.helpers import run_cli

EXPECTED_SIZES = {
    "nikon_d2h_compressed": (1648, 2482),
    "panasonic_lx7": (1384, 1384),
    "canon_kiss_x4": (1156, 1734),
}


@pytest.mark.slow
def test_render_writes_sensor_size(real_file, tmp_path):
    run_cli("render", real_file, "--frontend", "adaptive", "--output", tmp_path)
    sizes = {path.stem: cv2.imread(str(path)).shape[:2] for path in tmp_path.glob("*.png")}
    assert sizes == {real_file.stem: EXPECTED_SIZES[real_file.stem]}
