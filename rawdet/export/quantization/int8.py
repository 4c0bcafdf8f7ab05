"""Static INT8 quantization in QDQ format, with QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np
import onnx
import xxhash
from onnx import helper, numpy_helper

from rawdet.detectors.onnx.runtimes import NamedArrays
from rawdet.export.graph_transforms import prune_graph, replace_nodes
from rawdet.export.quantization.calibration import TensorStatistics, collect_tensor_statistics
from rawdet.export.quantization.node_selection import select_quantizable_nodes
from rawdet.utils.errors import RawError

_MAX_QUANTIZED_WEIGHT = 63  # with the full 8-bit range, sums overflow on CPUs without VNNI
# A stem or a depthwise layer has fewer input channels, and loses more accuracy than it gains speed.
_MIN_INPUT_CHANNELS = 4
# The projection into a transformer stays in float: a few of its channels have outlier ranges.
_INPUT_PROJECTION_NAME = "input_proj"
_FEED_FORWARD_NAME = re.compile(r"/(vit|backbone)/.*(mlp|intermediate|fc\d)")
_RANGE_QUANTILE = 0.75  # of the per-frame extremes; clipping rare peaks gives a finer scale


def quantize_to_int8(model: onnx.ModelProto, frames: Iterable[NamedArrays], signed: bool) -> None:
    """Quantize the network's weights and activations. The front-end stays in float32.

    Args:
        model: modified in place.
        frames: the graph's inputs for each frame on which to calibrate the activation ranges.
        signed: if True, activations are symmetric int8 and are quantized only at layer inputs, as
            TensorRT requires. If False, they are uint8 and are also quantized at convolution
            outputs, as ONNX Runtime requires.

    Raises:
        RawError: if the model has no layer that can be quantized.
    """
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    layers = {
        node.name: node
        for node in select_quantizable_nodes(graph)
        if _is_int8_layer(node, initializers)
    }
    if not layers:
        raise RawError("the model has no layer that --int8 supports; export without --int8")
    feature_map_names = {node.input[0] for node in layers.values() if node.op_type == "Conv"}
    activation_names = _select_activations(graph, layers, signed)
    statistics = collect_tensor_statistics(model, activation_names, feature_map_names, frames)
    parameters = {
        name: compute_scale_and_zero_point(tensor_statistics, signed)
        for name, tensor_statistics in statistics.items()
    }
    insert_qdq_nodes(model, layers.keys(), statistics, parameters, signed)


def insert_qdq_nodes(
    model: onnx.ModelProto,
    layer_names: Collection[str],
    statistics: dict[str, TensorStatistics],
    parameters: dict[str, tuple[np.ndarray, np.ndarray]],
    signed: bool,
) -> None:
    """Quantize the weights of some layers, and add a QDQ pair after some activations.

    Args:
        model: modified in place.
        layer_names: the nodes whose weights to quantize.
        statistics: the statistics of their inputs, by tensor name.
        parameters: the scale and zero point of each activation to quantize, by tensor name.
        signed: as in `quantize_to_int8`.
    """
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    builder = _QdqBuilder(graph)
    for node in graph.node:
        if node.name in layer_names:
            weight_and_bias = [numpy_helper.to_array(initializers[name]) for name in node.input[1:]]
            input_name = node.input[0]
            input_scale = parameters[input_name][0]
            _quantize_layer(
                node, builder, weight_and_bias, statistics[input_name], input_scale, signed
            )
        if node.name in layer_names or node.op_type == "Add" or not signed:
            node.input[:] = [
                f"{name}/rounded" if name in parameters else name for name in node.input
            ]
        builder.nodes.append(node)
        for name in parameters.keys() & set(node.output):
            builder.add_quantize_dequantize(name, *parameters[name])
    replace_nodes(graph, builder.nodes)
    prune_graph(model)


def _is_int8_layer(node: onnx.NodeProto, initializers: dict[str, onnx.TensorProto]) -> bool:
    """Return whether `node` has constant weights and is worth quantizing."""
    if not initializers.keys() >= set(node.input[1:]) or _INPUT_PROJECTION_NAME in node.name:
        return False
    if node.op_type == "MatMul":
        # Only a vision transformer's feed-forward layers: DETR's encoder loses too much accuracy.
        return bool(_FEED_FORWARD_NAME.search(node.name))
    has_output_channels_first = node.op_type == "Conv" or any(
        attribute.name == "transB" and attribute.i for attribute in node.attribute
    )
    return has_output_channels_first and initializers[node.input[1]].dims[1] >= _MIN_INPUT_CHANNELS


def _select_activations(
    graph: onnx.GraphProto, layers: dict[str, onnx.NodeProto], signed: bool
) -> list[str]:
    """Return the tensors to quantize, so that a residual network stays in INT8 between layers."""
    consumers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node)

    def skip_relu(name: str) -> str:
        """Return the output of the ReLU that is the only consumer of `name`, or else `name`."""
        has_relu = [consumer.op_type for consumer in consumers[name]] == ["Relu"]
        return consumers[name][0].output[0] if has_relu else name

    names = [node.input[0] for node in layers.values()]
    conv_outputs = {node.output[0] for node in layers.values() if node.op_type == "Conv"}
    node_outputs = {name for node in graph.node for name in node.output}
    for node in graph.node:
        if (
            node.op_type == "Add"
            and node_outputs >= set(node.input)
            and conv_outputs & set(node.input)
        ):
            # TensorRT fuses a residual addition into the convolution that computes one operand.
            fused_name = next(name for name in node.input if name in conv_outputs)
            names += [name for name in node.input if not (signed and name == fused_name)]
            if not signed:
                names.append(skip_relu(node.output[0]))
    if not signed:
        names += map(skip_relu, conv_outputs)
    return sorted(set(names))


def compute_scale_and_zero_point(
    statistics: TensorStatistics, signed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the int8 (if `signed`) or uint8 parameters for a tensor with `statistics`."""
    low = min(0.0, np.quantile(statistics.frame_minima, 1 - _RANGE_QUANTILE))
    high = max(1e-6, np.quantile(statistics.frame_maxima, _RANGE_QUANTILE))
    if signed:
        return np.array(max(high, -low) / 127, np.float32), np.array(0, np.int8)
    scale = (high - low) / 255
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)


def _quantize_layer(
    node: onnx.NodeProto,
    builder: _QdqBuilder,
    weight_and_bias: list[np.ndarray],
    input_statistics: TensorStatistics,
    input_scale: np.ndarray,
    signed: bool,
) -> None:
    """Quantize the weight of `node` per output channel, and correct its bias."""
    channel_axis = int(node.op_type == "MatMul")
    weight = np.moveaxis(weight_and_bias[0], channel_axis, 0)
    rows = weight.reshape(len(weight), -1)  # one row per output channel
    bias = weight_and_bias[1] if len(weight_and_bias) > 1 else np.zeros(len(rows), np.float32)
    # A channel with near-zero weights still needs a scale at which its bias fits in int32.
    min_scale = np.maximum(np.abs(bias) / input_scale / 2**30, 1e-12)
    scale = np.maximum(np.abs(rows).max(1) / _MAX_QUANTIZED_WEIGHT, min_scale).astype(np.float32)
    quantized_rows = np.rint(rows / scale[:, None])
    quantized_weight = np.moveaxis(
        quantized_rows.astype(np.int8).reshape(weight.shape), 0, channel_axis
    )
    node.input[1] = builder.add_quantized_constant(quantized_weight, scale, channel_axis)
    if node.op_type == "MatMul":
        return
    if input_statistics.channel_means is not None:
        # Bias correction: cancel the shift in each output's mean that rounding the weights causes.
        error = (rows - quantized_rows * scale[:, None]).reshape(*weight.shape[:2], -1).sum(2)
        group_means = input_statistics.channel_means.reshape(-1, weight.shape[1])
        bias = bias + (error * group_means.repeat(len(rows) // len(group_means), 0)).sum(1)
    bias_scale = scale * input_scale
    node.input[2:] = [
        builder.add_constant(bias.astype(np.float32))
        if signed
        else builder.add_quantized_constant(
            np.rint(bias / bias_scale).astype(np.int32), bias_scale, 0
        )
    ]


class _QdqBuilder:
    """Collects a graph's new nodes. Equal constants share an initializer, so weights stay tied."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph = graph
        self._constant_names: set[str] = set()

    def add_constant(self, array: np.ndarray) -> str:
        """Add `array` as an initializer, unless it is present, and return its name."""
        name = f"{array.dtype}{list(array.shape)}/{xxhash.xxh3_64_hexdigest(array.tobytes())}"
        if name not in self._constant_names:
            self._constant_names.add(name)
            self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def add_quantized_constant(self, quantized: np.ndarray, scale: np.ndarray, axis: int) -> str:
        """Add an integer constant and its DequantizeLinear node, and return that node's output.

        Args:
            quantized: the integer values. Their zero point is 0.
            scale: the quantization step of each channel.
            axis: the channel axis of `quantized`.
        """
        inputs = map(self.add_constant, (quantized, scale, np.zeros(scale.shape, quantized.dtype)))
        name = f"weight/{len(self.nodes)}"
        self.nodes.append(helper.make_node("DequantizeLinear", list(inputs), [name], axis=axis))
        return name

    def add_quantize_dequantize(self, name: str, scale: np.ndarray, zero_point: np.ndarray) -> None:
        """Add a QDQ pair with `scale` and `zero_point`, from tensor `name` to "{name}/rounded"."""
        parameters = [self.add_constant(scale), self.add_constant(zero_point)]
        quantized_name = f"{name}/steps"
        self.nodes.append(helper.make_node("QuantizeLinear", [name, *parameters], [quantized_name]))
        self.nodes.append(
            helper.make_node("DequantizeLinear", [quantized_name, *parameters], [f"{name}/rounded"])
        )
