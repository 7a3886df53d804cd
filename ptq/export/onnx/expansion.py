"""Replacing each placeholder in a traced graph with the nodes of its layer."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ptq.equivalence.graph import Call
from ptq.equivalence.targets import Target
from ptq.errors import PtqError
from ptq.export.onnx.experts import expand_marks
from ptq.export.onnx.nodes import Nodes
from ptq.export.onnx.qdq_nodes import choose_storage, fuses_exactly, qdq_layer
from ptq.export.onnx.qop_nodes import qop_layer
from ptq.export.onnx.tracing import PLACEHOLDER_DOMAIN
from ptq.layers import QuantLayer


def expand_placeholders(
    model: ir.Model, layers: Mapping[str, QuantLayer], target: Target
) -> set[Call]:
    """Returns the calls that the graph has."""
    may_fuse = all(fuses_exactly(layer) for layer in layers.values())
    graph, calls = model.graph, set()
    expand_marks(graph)
    placeholders = [node for node in graph if node.domain == PLACEHOLDER_DOMAIN]
    uses = Counter(node.attributes["layer"].value for node in placeholders)
    for node in placeholders:
        attribute = {name: value.value for name, value in node.attributes.items()}
        call = Call(attribute["layer"], attribute["call"])
        layer, nodes, old = layers[call.layer], Nodes(graph, call, target), node.outputs[0]
        x: Any = node.inputs[0]
        if target.multiplies_codes:
            if x.shape is None or not x.shape.is_static():
                raise PtqError(
                    f"{target.name} needs static shapes, and that of the input of {call.layer} "
                    "depends on the data. Leave that layer in float, or choose another target."
                )
            y = qop_layer(nodes, layer, x, list(x.shape))
        else:
            # A layer's calls share its constants, so their storage cannot differ.
            choose_storage(nodes, layer, x, may_narrow=may_fuse and uses[call.layer] == 1)
            next_to_q = any(user.op_type not in ("Relu", "Add") for user in old.consumers())
            y = qdq_layer(nodes, layer, x, attribute["rank"], may_fuse, next_to_q)
        if not old.is_graph_output():
            old.name = f"{call.prefix}/output"
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes.made, [old], [y])
        calls.add(call)
    model.opset_imports.pop(PLACEHOLDER_DOMAIN, None)
    return calls
