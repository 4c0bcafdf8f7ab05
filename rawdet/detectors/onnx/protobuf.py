"""Reading and editing a serialized ONNX model without the `onnx` package, which is optional.

A runtime would compile the graph just to report its signature. The field numbers are those of
onnx.proto.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from rawdet.utils.errors import RawError, wrap_errors

MAX_ONNX_BYTES = 2**31  # protobuf's limit on the size of a message

_VARINT = 0
_LENGTH_DELIMITED = 2

_MODEL_GRAPH = 7
_MODEL_METADATA = 14
_GRAPH_NODE = 1
_GRAPH_INITIALIZER = 5
_GRAPH_INPUT = 11
_GRAPH_OUTPUT = 12
_GRAPH_VALUE_INFO = 13
_NODE_INPUT = 1
_NODE_OUTPUT = 2
_NODE_NAME = 3
_NODE_OP_TYPE = 4
_TENSOR_DIMS = 1
_TENSOR_NAME = 8
_TENSOR_RAW_DATA = 9
_TENSOR_EXTERNAL_DATA = 13
_TENSOR_DATA_LOCATION = 14
_VALUE_INFO_NAME = 1
_DTYPE_NAMES = {1: "float32", 2: "uint8", 6: "int32", 7: "int64", 10: "float16", 11: "float64"}

type _Message = bytes | memoryview
type _Field = tuple[int, _Message | int]


class TensorSignature(NamedTuple):
    """An input or output of a graph.

    Attributes:
        name: the tensor's name.
        dtype: the NumPy name of its element type.
        shape: its dimensions, with None for a dynamic one.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...]


class NodeSignature(NamedTuple):
    """The name, operator and input names of a node."""

    name: str
    op_type: str
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class ModelSignature:
    """The interface and structure of an ONNX model.

    Attributes:
        properties: the model's metadata entries.
        inputs: the graph's inputs, excluding initializers.
        outputs: the graph's outputs.
        nodes: the nodes of the top-level graph.
        initializer_shapes: the shape of each initializer, by name.
    """

    properties: dict[str, str]
    inputs: list[TensorSignature]
    outputs: list[TensorSignature]
    nodes: list[NodeSignature]
    initializer_shapes: dict[str, tuple[int, ...]]

    def has_operator(self, op_type: str) -> bool:
        """Return whether the graph has a node of `op_type`."""
        return any(node.op_type == op_type for node in self.nodes)


def read_properties(model_bytes: bytes) -> dict[str, str]:
    """Return the metadata entries of a model. Raises `ValueError` if the model is malformed."""
    return _read_entries(model_bytes, _MODEL_METADATA)


def read_signature(model_bytes: bytes) -> ModelSignature:
    """Return the signature of a model. Raises `ValueError` if the model is malformed."""
    graph = _get_graph(model_bytes)
    initializer_shapes = {
        _get_string(tensor, _TENSOR_NAME): tuple(_get_integers(tensor, _TENSOR_DIMS))
        for tensor in _get_messages(graph, _GRAPH_INITIALIZER)
    }
    inputs = map(_read_tensor_signature, _get_messages(graph, _GRAPH_INPUT))
    return ModelSignature(
        read_properties(model_bytes),
        [tensor for tensor in inputs if tensor.name not in initializer_shapes],
        [_read_tensor_signature(output) for output in _get_messages(graph, _GRAPH_OUTPUT)],
        [_read_node_signature(node) for node in _get_messages(graph, _GRAPH_NODE)],
        initializer_shapes,
    )


def embed_external_data(model_bytes: bytes, directory: Path) -> bytes:
    """Return the model with the initializers that it stores in other files embedded in it.

    Args:
        model_bytes: the serialized model.
        directory: the directory of the model's file.

    Raises:
        RawError: if a data file is missing, truncated or outside `directory`, or if the model
            would exceed 2 GB.
    """
    initializers = _get_messages(_get_graph(model_bytes), _GRAPH_INITIALIZER)
    if not any(_get_messages(tensor, _TENSOR_EXTERNAL_DATA) for tensor in initializers):
        return model_bytes
    byte_count = len(model_bytes)

    def embed_tensor(number: int, tensor: _Message) -> _Message:
        nonlocal byte_count
        if number != _GRAPH_INITIALIZER:
            return tensor
        entries = _read_entries(tensor, _TENSOR_EXTERNAL_DATA)
        if not entries:
            return tensor
        data = _read_external_data(entries, directory, MAX_ONNX_BYTES - byte_count)
        byte_count += len(data)
        removed_numbers = (_TENSOR_EXTERNAL_DATA, _TENSOR_DATA_LOCATION)
        fields = [field for field in _iterate_fields(tensor) if field[0] not in removed_numbers]
        return _serialize_fields([*fields, (_TENSOR_RAW_DATA, data)])

    return _edit_graph(model_bytes, embed_tensor)


def extract_subgraph(model_bytes: bytes, input_names: Sequence[str], removed_prefix: str) -> bytes:
    """Return the part of a model that starts at the intermediate tensors `input_names`.

    Args:
        model_bytes: the serialized model.
        input_names: the new inputs. Each must have a `value_info` entry.
        removed_prefix: the prefix of the names of the nodes and initializers to remove. Outputs
            of those nodes are removed too.
    """
    graph = _get_graph(model_bytes)
    removed_tensor_names = {
        str(name, "utf-8")
        for node in _get_messages(graph, _GRAPH_NODE)
        if _get_string(node, _NODE_NAME).startswith(removed_prefix)
        for name in _get_messages(node, _NODE_OUTPUT)
    }
    name_numbers = {_GRAPH_NODE: _NODE_NAME, _GRAPH_INITIALIZER: _TENSOR_NAME}

    def filter_field(number: int, value: _Message) -> _Message | None:
        if number in name_numbers:
            is_removed = _get_string(value, name_numbers[number]).startswith(removed_prefix)
        elif number == _GRAPH_OUTPUT:
            is_removed = _get_string(value, _VALUE_INFO_NAME) in removed_tensor_names
        else:
            is_removed = number in (_GRAPH_INPUT, _GRAPH_VALUE_INFO)
        return None if is_removed else value

    new_inputs: list[_Field] = [
        (_GRAPH_INPUT, value_info)
        for value_info in _get_messages(graph, _GRAPH_VALUE_INFO)
        if _get_string(value_info, _VALUE_INFO_NAME) in input_names
    ]
    return _edit_graph(model_bytes, filter_field, new_inputs)


def _read_external_data(entries: dict[str, str], directory: Path, max_length: int) -> bytes:
    location = PurePosixPath(entries.get("location", "").replace("\\", "/"))
    if location.is_absolute() or ".." in location.parts or Path(location).drive:
        raise RawError(f"its external data file {str(location)!r} is outside the model's directory")
    path = directory / location
    with wrap_errors(f"its external data file {path}"), open(path, "rb") as file:
        offset = int(entries.get("offset", 0))
        available_length = path.stat().st_size - offset
        length = int(entries.get("length", available_length))
        if not 0 <= length <= available_length:
            raise RawError(f"its external data file {path} is truncated")
        if length >= max_length:
            raise RawError("its weights exceed the limit of 2 GB for an ONNX model")
        file.seek(offset)
        return file.read(length)


def _read_node_signature(node: _Message) -> NodeSignature:
    inputs = tuple(str(name, "utf-8") for name in _get_messages(node, _NODE_INPUT))
    return NodeSignature(_get_string(node, _NODE_NAME), _get_string(node, _NODE_OP_TYPE), inputs)


def _read_tensor_signature(value_info: _Message) -> TensorSignature:
    tensor_type = _get_message(_get_message(value_info, 2), 1)  # type.tensor_type
    element_type = sum(_get_integers(tensor_type, 1))  # elem_type
    dimensions = _get_messages(_get_message(tensor_type, 2), 1)  # shape.dim
    lengths = (sum(_get_integers(dimension, 1)) for dimension in dimensions)  # dim_value
    return TensorSignature(
        _get_string(value_info, _VALUE_INFO_NAME),
        _DTYPE_NAMES.get(element_type, f"ONNX type {element_type}"),
        # Some exporters write -1 for a dynamic dimension, which is decoded as 2**64 - 1.
        tuple(length if 0 < length < 2**63 else None for length in lengths),
    )


def _read_entries(message: _Message, number: int) -> dict[str, str]:
    """Return a repeated `StringStringEntryProto` field as a dict."""
    return {
        _get_string(entry, 1): _get_string(entry, 2) for entry in _get_messages(message, number)
    }


def _get_graph(model_bytes: bytes) -> _Message:
    graph = _get_message(model_bytes, _MODEL_GRAPH)
    if not graph:
        raise ValueError("it has no graph")
    return graph


def _edit_graph(
    model_bytes: bytes,
    edit_field: Callable[[int, _Message], _Message | None],
    new_fields: Iterable[_Field] = (),
) -> bytes:
    """Map each (number, value) field of the graph to a new value, or to None to remove it."""
    edited_fields = (
        (number, value if isinstance(value, int) else edit_field(number, value))
        for number, value in _iterate_fields(_get_graph(model_bytes))
    )
    fields = [(number, value) for number, value in edited_fields if value is not None]
    graph = _serialize_fields([*fields, *new_fields])
    return _serialize_fields(
        (number, graph if number == _MODEL_GRAPH else value)
        for number, value in _iterate_fields(model_bytes)
    )


def _get_messages(message: _Message, number: int) -> list[_Message]:
    return [
        value
        for field_number, value in _iterate_fields(message)
        if field_number == number and not isinstance(value, int)
    ]


def _get_message(message: _Message, number: int) -> _Message:
    return next(reversed(_get_messages(message, number)), b"")


def _get_string(message: _Message, number: int) -> str:
    return str(_get_message(message, number), "utf-8", "replace")


def _get_integers(message: _Message, number: int) -> list[int]:
    return [
        value
        for field_number, value in _iterate_fields(message)
        if field_number == number and isinstance(value, int)
    ]


def _iterate_fields(message: _Message) -> Iterator[_Field]:
    """Yield (field number, value) for each varint, string and submessage of `message`."""
    view = memoryview(message)
    offset = 0
    while offset < len(view):
        tag, offset = _read_varint(view, offset)
        value, offset = _read_varint(view, offset)
        number, wire_type = divmod(tag, 8)
        if number and wire_type == _VARINT:
            yield number, value
        elif number and wire_type == _LENGTH_DELIMITED and offset + value <= len(view):
            yield number, view[offset : offset + value]
            offset += value
        else:
            raise ValueError("truncated or invalid ONNX model")


def _read_varint(view: memoryview, offset: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(view[offset : offset + 10]):
        value |= (byte & 127) << (7 * index)
        if byte < 128:
            return value, offset + index + 1
    raise ValueError("truncated or invalid ONNX model")


def _serialize_fields(fields: Iterable[_Field]) -> bytes:
    chunks: list[_Message] = []
    for number, value in fields:
        if isinstance(value, int):
            chunks += [_serialize_varint(8 * number + _VARINT), _serialize_varint(value)]
        else:
            tag = _serialize_varint(8 * number + _LENGTH_DELIMITED)
            chunks += [tag, _serialize_varint(len(value)), value]
    return b"".join(chunks)


def _serialize_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    return bytes([*encoded, value])
