"""Writing a softmax over a dynamic axis as its steps, for IREE.

IREE 3.14 makes one kernel of a Softmax. On a CPU that kernel keeps a row on the stack, so it does
not compile unless the row's length is fixed.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ptq.export.onnx.graph import float_type


def expand_dynamic_softmaxes(graph: ir.Graph) -> None:
    if all(value.shape is not None and value.shape.is_static() for value in graph.inputs):
        return
    for node in [node for node in graph if node.op_type == "Softmax"]:
        x: Any = node.inputs[0]
        axis = node.attributes.get_int("axis", -1)
        if x.shape is None or not isinstance(x.shape[axis], int):
            steps = _steps(node, x, axis)
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], steps, node.outputs, steps[-1].outputs
            )


def _steps(softmax: ir.Node, x: ir.Value, axis: int) -> list[ir.Node]:
    """exp(x - max) / Σ exp(x - max), in float32."""
    made: list[ir.Node] = []

    def op(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        name, tags = f"{softmax.name}/{op_type}_{len(made)}", dict(softmax.metadata_props)
        made.append(ir.node(op_type, inputs, attributes, name=name, metadata_props=tags))
        made[-1].outputs[0].name = f"{name}/value"
        return made[-1].outputs[0]

    is_half = (dtype := float_type(x)).bitwidth == 16
    wide = op("Cast", x, to=ir.DataType.FLOAT) if is_half else x
    axes = op("Constant", value=ir.tensor(np.array([axis], dtype=np.int64)))
    powers = op("Exp", op("Sub", wide, op("ReduceMax", wide, axes)))
    # The sum is at least 1, so the Max only keeps IREE from putting the softmax together again.
    one = op("Constant", value=ir.tensor(np.array(1, dtype=np.float32)))
    y = op("Div", powers, op("Max", op("ReduceSum", powers, axes), one))
    if is_half:
        op("Cast", y, to=dtype)
    return made
