"""Converting the network's convolutions and matrix products to float16, as autocast does."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rawdet.detectors.onnx.runtimes import NamedArrays
from rawdet.export.graph_transforms import prune_graph, replace_nodes
from rawdet.export.quantization.calibration import collect_tensor_statistics
from rawdet.utils.errors import RawError

# A quarter of float16's maximum, which leaves headroom for sums and for other frames.
_MAX_ACTIVATION = 16_000

# Operators that run in float16 if their data inputs do, with the number of those leading inputs.
_DATA_INPUT_COUNTS = {"Add": 2} | dict.fromkeys(
    ("Relu", "MaxPool", "Resize", "Reshape", "Transpose", "Flatten"), 1
)


def convert_to_float16(
    model: onnx.ModelProto, frames: Iterable[NamedArrays], layers: Iterable[onnx.NodeProto]
) -> None:
    """Convert `layers`, and the simple operators between them, to float16.

    Args:
        model: modified in place.
        frames: the graph's inputs for each frame on which to check for overflow.
        layers: the convolutions and matrix products to convert.

    Raises:
        RawError: if an activation is too large for float16.
    """
    graph = model.graph
    layer_names = {node.name for node in layers}
    # CPU runtimes compute a float16 graph in float32, so running it would not reveal an overflow.
    layer_outputs = {node.output[0] for node in graph.node if node.name in layer_names}
    statistics = collect_tensor_statistics(model, sorted(layer_outputs), set(), frames)
    for name, values in statistics.items():
        peak = max(values.frame_maxima.max(), -values.frame_minima.min())
        if peak > _MAX_ACTIVATION:
            raise RawError(
                f"the tensor {name} reaches {peak:.3g}, expected at most {_MAX_ACTIVATION} to "
                "avoid float16 overflow; omit --half"
            )
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    nodes: list[onnx.NodeProto] = []
    float16_names: dict[str, str] = {}
    computed_in_float16: set[str] = set()

    def cast_to_float16(name: str) -> str:
        """Return the name of the float16 version of a tensor, creating it on first use."""
        if name not in float16_names:
            float16_names[name] = f"{name}/half"
            if name in initializers:
                array = numpy_helper.to_array(initializers[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(array, float16_names[name]))
            else:
                nodes.append(
                    helper.make_node("Cast", [name], [float16_names[name]], to=TensorProto.FLOAT16)
                )
        return float16_names[name]

    for node in graph.node:
        is_layer = node.name in layer_names
        data_inputs = node.input[: None if is_layer else _DATA_INPUT_COUNTS.get(node.op_type, 0)]
        activations = set(data_inputs) - initializers.keys()
        if not is_layer and not (activations and activations <= computed_in_float16):
            nodes.append(node)
            continue
        node.input[: len(data_inputs)] = [cast_to_float16(name) for name in data_inputs]
        output_name = node.output[0]
        float16_names[output_name] = f"{output_name}/half"
        node.output[0] = float16_names[output_name]
        computed_in_float16.add(output_name)
        # `prune_graph` removes this cast back to float32 if no node reads it.
        cast_node = helper.make_node("Cast", node.output[:1], [output_name], to=TensorProto.FLOAT)
        nodes += [node, cast_node]
    replace_nodes(graph, nodes)
    prune_graph(model)
