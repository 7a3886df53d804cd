"""Small steps for finding patterns in a graph, and for adding nodes to it."""

from typing import Any

import numpy as np
import onnx_ir as ir

END = np.iinfo(np.int64).max


def source(value: Any, op_type: str) -> Any:
    """The node that makes `value`, if it is of this type. Slices that cut nothing are skipped."""
    node = value.producer()
    while node and node.op_type == "Slice" and _keeps_all(node):
        node = node.inputs[0].producer()
    return node if node and node.op_type == op_type and not node.domain else None


def _keeps_all(node: ir.Node) -> bool:
    start, end, *rest = map(numbers, node.inputs[1:])
    return (start, end) == ([0], [END]) and rest[1:] in ([], [[1]])


def only_reader(node: ir.Node, op_type: str) -> ir.Node | None:
    """The node that alone reads this one's output, if it is of this type."""
    y = node.outputs[0]
    reader = y.consumers()[0] if len(y.uses()) == 1 and not y.is_graph_output() else None
    fits = reader and (reader.domain, reader.op_type, reader.graph) == ("", op_type, node.graph)
    return reader if fits else None


def numbers(value: ir.Value | None) -> Any:
    """A constant's values as a flat list. None for any other value."""
    return value and value.const_value and value.const_value.numpy().flatten().tolist()


def add_before(node: ir.Node, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
    """Add a node in front of `node`. An input that is not a value becomes a constant."""
    values = [
        x if isinstance(x, ir.Value) else add_before(node, "Constant", value=ir.tensor(np.array(x)))
        for x in inputs
    ]
    node.prepend(new := ir.node(op_type, values, attributes))
    return new.outputs[0]


def replace_with(node: Any, y: ir.Value) -> None:
    """Remove the node. `y` takes over the name and the readers of its first output."""
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [], node.outputs[:1], [y])
