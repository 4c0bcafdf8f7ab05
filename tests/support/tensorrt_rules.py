"""The operator and type rules of TensorRT 11.5's ONNX parser, for the operators that we export.

The sources are docs/operators.md and ModelImporter.cpp in onnx/onnx-tensorrt. An operator that is
not listed here is reported, so that its rules are looked up before an export depends on it.
"""

import onnx
from onnx import TensorProto, helper, numpy_helper

_FLOAT_TYPES = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE}  # double is downcast
_NUMERIC_TYPES = _FLOAT_TYPES | {TensorProto.INT32, TensorProto.INT64}
_TENSOR_TYPES = _NUMERIC_TYPES | {TensorProto.BOOL}
_OPERATOR_GROUPS = (
    (
        _FLOAT_TYPES,
        "AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos CumSum Einsum Erf Exp "
        "Floor Gemm GlobalAveragePool GridSample InstanceNormalization IsInf LayerNormalization "
        "LeakyRelu Log MatMul MaxPool NonMaxSuppression NonZero QuantizeLinear Reciprocal Resize "
        "RoiAlign Round Sigmoid Sin Softmax Softplus Sqrt Tanh",
    ),
    (
        _NUMERIC_TYPES,
        "Abs Add ArgMax ArgMin DepthToSpace Div Equal Greater GreaterOrEqual IsNaN Less "
        "LessOrEqual Max Min Mod Mul Neg Pad Pow Range ReduceL2 ReduceMax ReduceMean ReduceMin "
        "ReduceProd ReduceSum Relu ScatterElements ScatterND Sign SpaceToDepth Sub Sum TopK",
    ),
    (
        _TENSOR_TYPES,
        "Concat ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity Reshape "
        "Shape Slice Split Squeeze Tile Transpose Unsqueeze Where",
    ),
    (_TENSOR_TYPES | {TensorProto.UINT8}, "Cast"),
    ({TensorProto.BOOL}, "And Not Or Xor"),
    ({TensorProto.INT8}, "DequantizeLinear"),
)
_INPUT_TYPES = {name: types for types, names in _OPERATOR_GROUPS for name in names.split()}
_ATTRIBUTE_VALUES = {
    ("Resize", "antialias"): (0,),
    ("Resize", "mode"): (b"nearest", b"linear"),
    ("Resize", "coordinate_transformation_mode"): (
        b"half_pixel",
        b"pytorch_half_pixel",
        b"asymmetric",
        b"align_corners",
    ),
    ("ScatterND", "reduction"): (b"none",),
    ("TopK", "sorted"): (1,),
    ("AveragePool", "dilations"): ([1, 1],),
    ("MaxPool", "dilations"): ([1, 1],),
}
_CONSTANT_SECOND_INPUT_OPERATORS = ("CumSum", "ReduceSum", "Squeeze", "Unsqueeze", "TopK")
_TOP_K_LIMIT = 3840


def find_tensorrt_violations(model):
    """Return a message for each rule that a node of the fixed-shape `model` violates."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        types[value.name] = value.type.tensor_type.elem_type
    output_names = {output.name for output in graph.output}
    return [
        f"{node.op_type} {node.name}: {violation}"
        for node in graph.node
        for violation in _iterate_node_violations(node, types, constants, output_names)
    ]


def _iterate_node_violations(node, types, constants, output_names):
    if node.domain or node.op_type not in _INPUT_TYPES:
        yield "unlisted operator"
        return
    data_type = types[node.input[1 if node.op_type == "Where" else 0]]
    if data_type not in _INPUT_TYPES[node.op_type]:
        yield f"{TensorProto.DataType.Name(data_type)} input"
    if any(types.get(name) == TensorProto.UINT8 for name in set(node.output) - output_names):
        yield "intermediate UINT8 output"
    for attribute in node.attribute:
        supported_values = _ATTRIBUTE_VALUES.get((node.op_type, attribute.name))
        if supported_values and helper.get_attribute_value(attribute) not in supported_values:
            yield f"unsupported value of {attribute.name}"
    if node.op_type in _CONSTANT_SECOND_INPUT_OPERATORS and len(node.input) > 1:
        if node.input[1] not in constants:
            yield "non-constant second input"
        elif node.op_type == "TopK" and constants[node.input[1]].item() >= _TOP_K_LIMIT:
            yield f"K is not below {_TOP_K_LIMIT}"
    is_quantization = node.op_type in ("QuantizeLinear", "DequantizeLinear")
    if is_quantization and any(constants[name].any() for name in node.input[2:]):
        yield "nonzero zero point"
