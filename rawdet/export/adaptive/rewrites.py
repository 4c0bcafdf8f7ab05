"""Rewrites that make the `adaptive` graphs faster in ONNX Runtime on a CPU.

Several of its operators are scalar loops. Each is replaced by an equivalent function of operators
that copy whole rows or are vectorized. All functions take (1, C, H, W) tensors.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.inliner
import onnx.parser
from onnx import helper, numpy_helper

from rawdet.export.graph_transforms import prune_graph
from rawdet.export.tracing import OPSET_VERSION

_DOMAIN = "rawdet"
_FUNCTIONS = (
    """UpsampleRows (x) => (y) {
        near_weight = Constant <value_float = 0.75> ()
        far_weight = Constant <value_float = 0.25> ()
        pads = Constant <value_ints = [0, 0, 1, 0, 0, 0, 1, 0]> ()
        zero = Constant <value_ints = [0]> ()
        two = Constant <value_ints = [2]> ()
        minus_two = Constant <value_ints = [-2]> ()
        end = Constant <value_ints = [2147483647]> ()
        pair_shape = Constant <value_ints = [0, 0, -1]> ()
        near = Mul (x, near_weight)
        far = Mul (x, far_weight)
        padded = Pad <mode = "edge"> (far, pads)
        above = Slice (padded, zero, minus_two, two)
        below = Slice (padded, two, end, two)
        even_rows = Add (near, above)
        odd_rows = Add (near, below)
        row_pairs = Concat <axis = 3> (even_rows, odd_rows)
        width = Shape <start = 3> (x)
        shape = Concat <axis = 0> (pair_shape, width)
        y = Reshape (row_pairs, shape)
    }""",
    """Upsample (x) => (y) {
        columns = Transpose <perm = [0, 1, 3, 2]> (x)
        wide_columns = rawdet.UpsampleRows (columns)
        wide_rows = Transpose <perm = [0, 1, 3, 2]> (wide_columns)
        y = rawdet.UpsampleRows (wide_rows)
    }""",
    """GatherColumns (x, indices) => (y) {
        columns = Transpose <perm = [0, 1, 3, 2]> (x)
        selected = Gather <axis = 2> (columns, indices)
        y = Transpose <perm = [0, 1, 3, 2]> (selected)
    }""",
    """SumThreeChannels (x) => (y) {
        first, second, third = Split <axis = 1> (x)
        y = Sum (first, second, third)
    }""",
    # The outer transposes cancel those around a quantized convolution, which is channels-last.
    """DepthToSpaceChannelsLast (x) => (y) {
        zero = Constant <value_ints = [0]> ()
        row_shape = Constant <value_ints = [0, 0, 2, -1]> ()
        pair_shape = Constant <value_ints = [0, 0, -1]> ()
        image_shape = Constant <value_ints = [1, -1, 0, 0]> ()
        four = Constant <value_ints = [4]> ()
        depth = Shape <start = 1, end = 2> (x)
        channel_count = Div (depth, four)
        pixel_shape = Concat <axis = 0> (pair_shape, channel_count)
        batch = Transpose <perm = [0, 2, 3, 1]> (x)
        cells = Squeeze (batch, zero)
        cell_rows = Reshape (cells, row_shape)
        rows = Transpose <perm = [0, 2, 1, 3]> (cell_rows)
        pixels = Reshape (rows, pixel_shape)
        image = Reshape (pixels, image_shape)
        y = Transpose <perm = [0, 3, 1, 2]> (image)
    }""",
)
_TONE_SCOPE = "/tone/"
_DENOISER_SCOPE = "/learned_denoiser/"


def replace_slow_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an equivalent of `model`, a simplified trace of the front-end, which is modified."""
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    producers = {name: node for node in model.graph.node for name in node.output}

    def get_constant(name: str) -> object:
        return numpy_helper.to_array(initializers[name]).tolist() if name in initializers else None

    for node in model.graph.node:
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        inputs = node.input[:1]
        match node.op_type, attributes:
            case _ if _TONE_SCOPE in node.name:  # it has a layout in which the operators are fast
                continue
            case "Resize", {"mode": b"linear"} if get_constant(node.input[2]) == [1, 1, 2, 2]:
                function_name = "Upsample"
            case "AveragePool", {"ceil_mode": 1, "pads": [0, 0, 0, 0]}:
                # Without padding the attribute has no effect, but it selects a scalar loop.
                next(x for x in node.attribute if x.name == "count_include_pad").i = 0
                continue
            case "Gather", {"axis": 3}:
                function_name = "GatherColumns"
                inputs = node.input[:]
            case "ReduceSum", _ if node.name.startswith("/denoiser"):
                function_name = "SumThreeChannels"
            case "DepthToSpace", _:
                function_name = "DepthToSpaceChannelsLast"
                for name in producers[node.input[0]].input[1:]:
                    _sort_channels_by_site(initializers[name])
            case _:
                continue
        node.CopyFrom(helper.make_node(function_name, inputs, node.output, domain=_DOMAIN))
    header = f'<domain: "{_DOMAIN}", opset_import: ["": {OPSET_VERSION}, "{_DOMAIN}": 1]>'
    model.functions.extend(onnx.parser.parse_function(header + text) for text in _FUNCTIONS)
    model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    return onnx.inliner.inline_local_functions(model)


def _sort_channels_by_site(tensor: onnx.TensorProto) -> None:
    """Reorder a convolution's weight or bias from (channel, site) to (site, channel), in place."""
    array = numpy_helper.to_array(tensor)
    reordered = array.reshape(-1, 4, *array.shape[1:]).swapaxes(0, 1).reshape(array.shape)
    tensor.CopyFrom(numpy_helper.from_array(reordered, tensor.name))


def quantize_denoiser(
    model: onnx.ModelProto, calibration_inputs: Iterable[dict[str, np.ndarray]]
) -> onnx.ModelProto:
    """Return `model` with the learned denoiser in INT8.

    Args:
        model: a result of `replace_slow_operators`.
        calibration_inputs: the graph's inputs for each frame that sets the activation ranges.
    """
    from onnxruntime.quantization import QuantType, quantize_static

    nodes = model.graph.node
    for index, node in enumerate(nodes):
        node.name = node.name or f"node_{index}"
    convolutions = [n for n in nodes if n.op_type == "Conv" and _DENOISER_SCOPE in n.name]
    descendants = {convolutions[0].input[0]}
    for node in nodes:
        if node.op_type != "Shape" and node.input[0] in descendants:
            descendants.update(node.output)
    ancestors = {convolutions[-1].output[0]}
    for node in reversed(nodes):
        if node.output[0] in ancestors:
            ancestors.update(node.input)
    names = [n.name for n in nodes if n.input[0] in descendants and n.output[0] in ancestors]
    input_names = [tensor.name for tensor in model.graph.input]
    batches = ({name: inputs[name] for name in input_names} for inputs in calibration_inputs)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "quantized.onnx")
        quantize_static(
            model,
            path,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            per_channel=True,
            reduce_range=True,  # with 8-bit weights, sums overflow on CPUs without VNNI
            activation_type=QuantType.QUInt8,
            nodes_to_quantize=names,
        )
        quantized = onnx.load(path)
    # Reading only the shape of a tensor must not force its conversion to float.
    nodes = quantized.graph.node
    sources = {n.output[0]: n.input[0] for n in nodes if n.op_type == "DequantizeLinear"}
    for node in nodes:
        if node.op_type == "Shape":
            node.input[0] = sources.get(node.input[0], node.input[0])
    prune_graph(quantized)
    return quantized
