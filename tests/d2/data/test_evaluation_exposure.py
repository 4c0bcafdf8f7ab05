"""INPUT.RAW.TEST_EV changes the exposure of evaluation frames."""

import numpy as np
import pytest

from rawdet.d2 import RawMapper
from rawdet.d2.config import load_config
from tests.support.helpers import TINY_MODEL_OVERRIDES, write_dng


@pytest.mark.parametrize(("ev", "expected_mean"), [(0, 0.4), (-2, 0.1)])
def test_mapper_scales_frame_by_test_ev(tmp_path, ev, expected_mean):
    frame_path = write_dng(tmp_path / "a.dng", np.full((64, 96), 1638))
    mapper = RawMapper(
        load_config("quick", [*TINY_MODEL_OVERRIDES, "INPUT.RAW.TEST_EV", ev]), False
    )
    assert mapper({"file_name": str(frame_path)})["image"].mean() == pytest.approx(
        expected_mean, rel=0.02
    )
