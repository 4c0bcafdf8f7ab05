"""ONNX graph transformations that preserve the graph's results."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from rawdet.detectors.onnx.runtimes import import_onnx_runtime
from rawdet.utils.errors import wrap_errors

# Matches the `Where` node that each `ConditionalBranch` module leaves in a trace.
_CONDITIONAL_NODE_NAME = re.compile(r"/(frontend/.*|network/)shortcut/Where")


def _iterate_node_inputs(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the input names of `node` and of the nodes in its subgraphs."""
    yield from node.input
    for attribute in node.attribute:
        for subgraph_node in attribute.g.node:
            yield from _iterate_node_inputs(subgraph_node)


def _find_dependencies(
    graph: onnx.GraphProto, tensor_names: Iterable[str], skipped_node: onnx.NodeProto | None = None
) -> set[str]:
    """Return `tensor_names` and the tensors that they depend on, except through `skipped_node`."""
    dependencies = set(tensor_names)
    for node in reversed(graph.node):
        if node != skipped_node and not dependencies.isdisjoint(node.output):
            dependencies.update(_iterate_node_inputs(node))
    return dependencies - {""}  # an empty name is an omitted optional input


def filter_repeated_field(field: Any, predicate: Callable[..., bool]) -> None:
    """Filter a repeated protobuf field in place.

    Args:
        field: such as `graph.node`.
        predicate: returns True for each element to keep.
    """
    for index in reversed(range(len(field))):
        if not predicate(field[index]):
            del field[index]


def replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Replace all nodes of `graph` with `nodes`, which may include its current ones."""
    node_copies = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(node_copies.node)


def prune_graph(model: onnx.ModelProto, outputs_to_remove: Iterable[str] = ()) -> None:
    """Remove the nodes, initializers and inputs that no output depends on.

    Args:
        model: modified in place.
        outputs_to_remove: the names of graph outputs to remove first.
    """
    graph = model.graph
    removed_names = set(outputs_to_remove)
    filter_repeated_field(graph.output, lambda output: output.name not in removed_names)
    dependencies = _find_dependencies(graph, (output.name for output in graph.output))
    filter_repeated_field(graph.node, lambda node: not dependencies.isdisjoint(node.output))
    filter_repeated_field(graph.initializer, lambda tensor: tensor.name in dependencies)
    filter_repeated_field(graph.input, lambda graph_input: graph_input.name in dependencies)
    del graph.value_info[:]


def simplify_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` after constant folding and deduplication, with only standard operators."""
    runtime = import_onnx_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # fatal errors only
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with (
        tempfile.TemporaryDirectory() as directory,
        wrap_errors(directory, "cannot simplify", Exception),
    ):
        input_path = Path(directory, "traced.onnx")
        output_path = str(Path(directory, "model.onnx"))
        onnx.save(model, input_path)  # on a full disk, this raises an OSError that states the cause
        options.optimized_model_filepath = output_path
        runtime.InferenceSession(
            input_path,
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=["MatMulAddFusion"],  # it adds two reshapes to each linear layer
        )
        simplified = onnx.load(output_path)
    filter_repeated_field(simplified.opset_import, lambda opset: not opset.domain)
    prune_graph(simplified)
    return simplified


def _find_conditional_node_names(graph: onnx.GraphProto) -> list[str]:
    return [
        node.name
        for node in graph.node
        if node.op_type == "Where" and _CONDITIONAL_NODE_NAME.fullmatch(node.name)
    ]


def remove_conditionals(model: onnx.ModelProto) -> None:
    """Make each `ConditionalBranch` in `model` always take its "then" branch, in place."""
    conditional_names = _find_conditional_node_names(model.graph)
    for node in model.graph.node:
        if node.name in conditional_names:
            node.CopyFrom(helper.make_node("Identity", node.input[1:2], node.output, node.name))
    prune_graph(model)


def convert_conditionals_to_if_nodes(model: onnx.ModelProto) -> None:
    """Replace the `Where` node of each `ConditionalBranch` in `model` with an `If`, in place.

    The nodes and initializers that only one branch uses move into that branch's subgraph, so that
    the runtime can skip them.
    """
    graph = model.graph
    for name in _find_conditional_node_names(graph):
        (where_node,) = (node for node in graph.node if node.name == name)
        condition, then_tensor, else_tensor = where_node.input
        roots = [condition, *(output.name for output in graph.output)]
        branches = {}
        for branch_name, branch_tensor, other_tensor in (
            ("then", then_tensor, else_tensor),
            ("else", else_tensor, then_tensor),
        ):
            shared = _find_dependencies(graph, [*roots, other_tensor], where_node)
            exclusive = _find_dependencies(graph, [branch_tensor]) - shared
            nodes = [
                node
                for node in graph.node
                if not exclusive.isdisjoint(node.output) and shared.isdisjoint(node.output)
            ]
            branch_output = helper.make_tensor_value_info(
                f"{name}/{branch_name}", onnx.TensorProto.FLOAT, None
            )
            nodes.append(helper.make_node("Identity", [branch_tensor], [branch_output.name]))
            initializers = [tensor for tensor in graph.initializer if tensor.name in exclusive]
            branches[f"{branch_name}_branch"] = helper.make_graph(
                nodes, branch_name, [], [branch_output], initializers
            )
        moved_names: set[str] = set()
        for subgraph in branches.values():
            moved_names.update(output for node in subgraph.node for output in node.output)
            moved_names.update(tensor.name for tensor in subgraph.initializer)
        where_node.CopyFrom(
            helper.make_node("If", [condition], where_node.output, f"{name}/If", **branches)
        )
        filter_repeated_field(
            graph.node, lambda node, moved=moved_names: moved.isdisjoint(node.output)
        )
        filter_repeated_field(
            graph.initializer, lambda tensor, moved=moved_names: tensor.name not in moved
        )
