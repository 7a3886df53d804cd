"""Decoding a graph's weights once for all the probes.

With optimization off, ONNX Runtime decodes every weight in every run, which takes as long as
multiplying it by a hundred tokens.
"""

import torch
from torch import Tensor

from ptq.execution.memory import HOST, free_bytes
from ptq.execution.onnx_session import CPU, Runtime, Session
from ptq.export.onnx.graph import Graph

_DECODING = ("DequantizeLinear", "Cast", "Transpose")  # the last for a head tied to its embedding
_SHARE_OF_MEMORY = 0.25


def decoded_weights(graph: Graph, runtime: Runtime) -> dict[str, Tensor]:
    """What the graph's own nodes make of its weights in this runtime, by the values' names.

    Empty if those would take too much memory, or would have to be sent to a device for each run.
    """
    sizes = {}
    for node in graph.nodes:
        stored = [value.const_value for value in node.inputs if value is not None]
        is_decoding = node.op_type in _DECODING and not node.outputs[0].is_graph_output()
        if is_decoding and stored and stored[0] is not None and None not in stored:
            sizes[str(node.outputs[0].name)] = stored[0].size
    fits = 4 * sum(sizes.values()) <= _SHARE_OF_MEMORY * free_bytes(HOST)
    if not (sizes and fits and runtime.provider == CPU):
        return {}
    values = Session(runtime, graph.part((name, {}) for name in sizes), optimize=False).run({})
    return {name: value for name, value in values.items() if value.dtype == torch.float32}
