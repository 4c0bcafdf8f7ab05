"""Selecting the nodes that may run in reduced precision."""

from __future__ import annotations

import re

import onnx

from rawdet.detectors.huggingface.preprocessor import HEAD_NAME_PATTERN
from rawdet.export.tracing import NETWORK_SCOPE

# Box offsets and scores need full precision, and their layers are a small part of the cost.
_PREDICTOR_NAME = re.compile(f"objectness_logits|anchor_deltas|cls_score|{HEAD_NAME_PATTERN}")


def select_quantizable_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the Conv, Gemm and MatMul nodes of the network's submodules, except the predictors."""
    return [
        node
        for node in graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul")
        and node.name.startswith(NETWORK_SCOPE)
        and "/" in node.name.removeprefix(NETWORK_SCOPE)
        and not _PREDICTOR_NAME.search(node.name)
    ]
