"""Tests that every type of detector input is validated."""

import numpy as np
import pytest

from rawdet import RawError
from rawdet.detectors.inputs import open_input_frame
from tests.support.helpers import make_frame


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_input_raises(value):
    counts = np.full((8, 8), 100, np.float32)
    invalid_counts = counts.copy()
    invalid_counts[5, 5] = value
    masked_counts = np.ma.masked_invalid(invalid_counts)
    for source in (
        invalid_counts,
        masked_counts,
        make_frame(invalid_counts),
        make_frame(masked_counts),
        make_frame(counts, white_balance=(value, 1, 1)),
    ):
        with pytest.raises(RawError, match="NaN"):
            open_input_frame(source, {"layout": "RGGB", "black": 0, "white": 255}).__enter__()
