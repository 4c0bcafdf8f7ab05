#!/usr/bin/env python
"""Regenerate the ONNX graphs of the `adaptive` front-end from its PyTorch module."""

from __future__ import annotations

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # so that a bare checkout runs

from rawdet.export.adaptive.graphs import build_adaptive_graphs  # noqa: E402
from rawdet.frontends.adaptive.graphs import get_graph_path  # noqa: E402


def main() -> None:
    """Write each graph into the package, and print its path."""
    for name, model in build_adaptive_graphs().items():
        path = get_graph_path(name)
        path.write_bytes(model.SerializeToString())
        print(f"{path.relative_to(ROOT)}: {len(model.graph.node)} nodes")


if __name__ == "__main__":
    main()
