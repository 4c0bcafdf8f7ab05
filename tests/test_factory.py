"""Validation of the arguments of `load_detector`."""

import pytest

from rawdet import RawError, load_detector


@pytest.mark.parametrize("size", [640.0, False, "640", 31, 4097])
def test_load_detector_rejects_invalid_size(size):
    with pytest.raises(RawError, match=f"size must be 0 or an integer .* got {size!r}"):
        load_detector("missing.onnx", size=size)
