"""Any registered front-end, in PyTorch on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from rawdet.detectors.base import PreprocessedFrame, RegionRenderer
from rawdet.detectors.renderers.base import FrameRenderer
from rawdet.detectors.torch_detector import convert_to_rgb_array, make_tensor_region_renderer
from rawdet.frontends import Frontend, build_untrained_frontend
from rawdet.frontends.registry import compute_plugin_digests
from rawdet.utils.hashing import compute_fingerprint


class TorchRenderer(FrameRenderer):
    """Runs the untrained front-end that `spec_text`, "NAME[,KEY=VALUE...]", specifies."""

    def __init__(self, spec_text: str) -> None:
        self._frontend = build_untrained_frontend(spec_text)
        self.uses_temporal_state = isinstance(self._frontend, Frontend)

    def make_region_renderer(self, frame: PreprocessedFrame) -> RegionRenderer:
        render_region = make_tensor_region_renderer(self._frontend, frame, torch.device("cpu"))
        return lambda rows, columns: convert_to_rgb_array(
            self._frontend, render_region(rows, columns)
        )

    def compute_fingerprint(self) -> str:
        return compute_fingerprint(compute_plugin_digests())

    def export_temporal_state(self, state: dict[str, Any]) -> dict[str, np.ndarray]:
        return {name: tensor.numpy(force=True) for name, tensor in state.items()}

    def import_temporal_state(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        return {name: torch.tensor(array) for name, array in arrays.items()}
