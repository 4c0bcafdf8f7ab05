"""The interface of a front-end that outputs 8-bit RGB. Does not import torch."""

from __future__ import annotations

from typing import Any

import numpy as np

from rawdet.detectors.base import PreprocessedFrame, RegionRenderer


class FrameRenderer:
    """Converts a `PreprocessedFrame` to RGB. The methods are those of `Detector`.

    Attributes:
        uses_temporal_state: whether an image can depend on the earlier frames of its sequence.
    """

    uses_temporal_state = False

    def render_frame(self, frame: PreprocessedFrame) -> np.ndarray:
        """Return (H, W, 3) uint8 RGB of the plan's shape, and update the temporal state."""
        return self.make_region_renderer(frame)(slice(None), slice(None))

    def make_region_renderer(self, frame: PreprocessedFrame) -> RegionRenderer:
        """Update the temporal state, and return a function that renders a region as uint8."""
        raise NotImplementedError

    def compute_fingerprint(self) -> str:
        """Return a hash of what determines the images, apart from the front-end's name."""
        return ""

    def export_temporal_state(self, state: dict[str, Any]) -> dict[str, np.ndarray]:
        """Convert `state`, a `PreprocessedFrame.temporal_state`, to arrays that can be stored."""
        return state

    def import_temporal_state(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Convert `arrays`, a result of `export_temporal_state`, back to a temporal state."""
        return arrays


class LibRawRenderer(FrameRenderer):
    """Returns the image that LibRaw rendered during `Detector.preprocess`."""

    def make_region_renderer(self, frame: PreprocessedFrame) -> RegionRenderer:
        image = frame.rgb_image
        assert image is not None
        return lambda rows, columns: np.ascontiguousarray(image[rows, columns])
