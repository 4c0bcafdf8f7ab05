"""Calibration: measuring the value ranges of a graph's tensors on sample frames."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rawdet.detectors.onnx.runtimes import NamedArrays, OnnxRuntimeSession
from rawdet.export.graph_transforms import prune_graph

_NON_CHANNEL_AXES = [0, 2, 3]
_AXES_NAME = "calibration/axes"


@dataclass(frozen=True)
class TensorStatistics:
    """The statistics of one tensor over F calibration frames.

    Attributes:
        frame_minima: (F,) the minimum for each frame.
        frame_maxima: (F,) the maximum for each frame.
        channel_means: (C,) the mean of each channel over all frames, for a feature map only.
    """

    frame_minima: np.ndarray
    frame_maxima: np.ndarray
    channel_means: np.ndarray | None


def collect_tensor_statistics(
    model: onnx.ModelProto,
    tensor_names: Iterable[str],
    feature_map_names: set[str],
    frames: Iterable[NamedArrays],
) -> dict[str, TensorStatistics]:
    """Run `model` on `frames`, and return the statistics of its tensors, by name.

    Args:
        model: the model to measure. It is not modified.
        tensor_names: the tensors to measure.
        feature_map_names: those of them that are (N, C, H, W) and need `channel_means`.
        frames: the graph's inputs for each calibration frame.
    """
    probe_model = onnx.ModelProto()
    probe_model.CopyFrom(model)
    graph = probe_model.graph
    del graph.output[:]
    tensor_names = list(tensor_names)
    graph.initializer.append(numpy_helper.from_array(np.array(_NON_CHANNEL_AXES), _AXES_NAME))
    has_axes_input = any(not opset.domain and opset.version >= 18 for opset in model.opset_import)
    # Reduce inside the graph, so that a frame's tensors are never all in memory at once.
    for name in tensor_names:
        reductions: dict[str, list[int] | None] = {"ReduceMin": None, "ReduceMax": None}
        if name in feature_map_names:
            reductions["ReduceMean"] = _NON_CHANNEL_AXES
        for op_type, axes in reductions.items():
            output_name = f"{name}/{op_type}"
            node = helper.make_node(op_type, [name], [output_name], keepdims=0)
            if axes and has_axes_input:
                node.input.append(_AXES_NAME)
            elif axes:
                node.attribute.append(helper.make_attribute("axes", axes))
            graph.node.append(node)
            graph.output.append(helper.make_empty_tensor_value_info(output_name))
    prune_graph(probe_model)
    session = OnnxRuntimeSession(probe_model.SerializeToString(), specialize_shapes=False)
    output_names = [output.name for output in graph.output]
    values_by_output = zip(*(session.run(output_names, inputs) for inputs in frames), strict=True)
    values = dict(zip(output_names, map(np.array, values_by_output), strict=True))
    return {
        name: TensorStatistics(
            values[f"{name}/ReduceMin"],
            values[f"{name}/ReduceMax"],
            values[f"{name}/ReduceMean"].mean(0) if name in feature_map_names else None,
        )
        for name in tensor_names
    }
