"""The ONNX graphs of the `adaptive` front-end, and the constants that their callers need.

tools/generate_adaptive_graphs.py traces the graphs from `AdaptiveFrontend`. This module does not
import torch.
"""

from __future__ import annotations

from pathlib import Path

CLEAN_SNR = 20.0
"""The mid-tone SNR at and above which the learned denoiser is off."""

MIN_MOSAIC_SIZE = 4
"""In pixels. The noise estimate and the demosaicing filters need two Bayer cells."""

GAIN_CELL_SIZE = 4
"""The stride of the local tone mapping gain, in mosaic pixels."""

TEMPORAL_STATE_SHAPES = {
    "scene": (3, 64),
    "highlight": (1, 1),
    "offset": (1, 3),
    "tint": (1, 2),
    "local_stops": (1, 2, 32, 32),
    "gains": (1, 3),
    "white": (1, 1),
    "peak": (1, 1),
}
"""The shape of each entry of the temporal state. All zeros is the state before the first frame."""

GRAPH_NAMES = ("highlight", "blocks", "statistics", "render_clean", "render_noisy")
"""In execution order. The first three compute the statistics of a frame, and only "blocks" reads
all of its pixels. One of the last two renders a region, without or with the denoisers."""


def get_graph_path(name: str) -> Path:
    """Return the path of the shipped graph `name`, one of `GRAPH_NAMES`."""
    return Path(__file__).with_name(f"{name}.onnx")
