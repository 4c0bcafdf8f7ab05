"""Exposure and white balance of the LibRaw RGB baseline."""

import numpy as np
import pytest

from rawdet import read_raw
from rawdet.raw.isp import _compute_digital_gain, run_isp
from tests.support.helpers import make_frame, make_mosaic, write_dng

GRAY_RAMP = np.linspace(10, 3000, 256)[:, None] * np.ones((64, 1, 3))
TINTED_MOSAIC = make_mosaic(GRAY_RAMP * (0.45, 1, 0.7))
WHITE_BALANCE = (1 / 0.45, 1, 1 / 0.7)


@pytest.mark.parametrize(("white", "scale"), [(2**20 - 1, 1), (2**24 - 1, 1), (1, 2**-24)])
def test_isp_output_is_independent_of_unused_range(white, scale):
    expected = run_isp(make_frame(TINTED_MOSAIC.astype("f4"), white_balance=WHITE_BALANCE))
    counts = ((TINTED_MOSAIC + 64) * scale).astype("f4")
    counts[0, :8] = white  # a clipped highlight
    actual = run_isp(make_frame(counts, (64 * scale,) * 4, white, white_balance=WHITE_BALANCE))
    assert np.abs(actual.astype(int) - expected)[8:].max() <= 2


@pytest.mark.parametrize("as_shot", [True, False])
def test_isp_estimates_missing_white_balance(tmp_path, as_shot):
    for frame in (
        make_frame(TINTED_MOSAIC.astype("u2")),
        read_raw(write_dng(tmp_path / "a.dng", TINTED_MOSAIC)),
    ):
        assert np.ptp(run_isp(frame, as_shot).mean((0, 1))) < 2


def test_isp_uses_given_white_balance():
    red, green, _ = run_isp(make_frame(TINTED_MOSAIC.astype("u2"), white_balance=(1, 1, 1))).mean(
        (0, 1)
    )
    assert red < 0.75 * green


@pytest.mark.parametrize(("bits", "stops"), [(16, 9.2), (16, 10), (16, 12), (14, 9.2)])
def test_isp_brightens_frame_beyond_libraw_gain_range(bits, stops):
    scene = np.tile(np.linspace(0, 1, 192) ** 2, (64, 1))
    white = 2**bits - 1
    bright, dark = (
        make_frame(
            (scene * white / 2**attenuation_stops).round().astype("u2"),
            white=white,
            white_balance=(1,) * 3,
        )
        for attenuation_stops in (2, stops)
    )
    assert run_isp(dark).mean() == pytest.approx(run_isp(bright).mean(), abs=4)


@pytest.mark.parametrize("stops", [4, 8, 8.7])
def test_digital_gain_is_one_within_libraw_gain_range(stops):
    frame = make_frame(np.full((32, 32), 65535 / 2**stops, "u2"), white=65535)
    assert _compute_digital_gain(frame) == 1
