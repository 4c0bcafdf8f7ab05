"""Tests for decompanding with the `knees` field of `Sensor`."""

import numpy as np
import pytest

from rawdet import read_raw

KNEES = [[1023, 1023], [2559, 4095], [3455, 32767], [3967, 65535]]


@pytest.mark.parametrize("dtype", ["u2", "u4", "f4"])
@pytest.mark.parametrize(
    ("fields", "stored", "linear"),
    [
        (
            {"knees": KNEES, "black": 0},
            [500, 1024, 2560, 3456, 4095],
            [500, 1025, 4127, 32831, 65535],
        ),
        (
            {"knees": {"100": 0, 1100: 1000, 2100: 65535}, "black": 100},
            [90, 100, 600],
            [-10, 0, 500],
        ),
    ],
)
def test_knees_linearize_counts(tmp_path, dtype, fields, stored, linear):
    np.save(tmp_path / "a.npy", np.resize(stored, (4, 6)).astype(dtype))
    frame = read_raw(tmp_path / "a.npy", {"layout": "RGGB", **fields})
    np.testing.assert_allclose(frame.linear()[0, : len(linear)] * 65535, linear, atol=0.01)


def test_knees_linearize_real_companded_frame(real_data):
    path = real_data / "scenes/companded/street.tiff"
    stored = read_raw(path).mosaic.astype(float)
    frame = read_raw(path, {"layout": "GRBG", "black": 0, "knees": KNEES})
    expected = stored + (stored - 1023).clip(0) + 30 * (stored - 2559).clip(0)
    np.testing.assert_array_equal(frame.mosaic, expected + 32 * (stored - 3455).clip(0))
