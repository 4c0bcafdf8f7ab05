"""The temporal state of a front-end stays on its device."""

import pytest
import torch

from rawdet import build_frontend
from rawdet.frontends import with_temporal_state


@pytest.mark.slow
def test_temporal_state_is_never_copied_to_host():
    temporal_state = {}
    frontend = with_temporal_state(build_frontend("adaptive").to("meta"), temporal_state)
    for _ in range(2):  # a meta tensor has no values, so reading one raises
        frontend.process_mosaic(torch.empty(1, 1, 48, 64, device="meta"), None)
    assert temporal_state["highlight"].is_meta
