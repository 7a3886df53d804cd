"""A KV cache in e4m3fnuz as ONNX nodes, for IREE.

    past ─── Cast ─ Mul scale ──────┐
    new ─ Clip Q Cast ─ Mul scale ──┴ Concat ─┬─ attention
                                              └─ Div scale ─ Clip Q ─ present

ONNX's Concat takes no FP8, so the past goes through float, and gets its own codes back. The past's
Mul and the Div are traced: `with_past` takes and returns codes, as float32 numbers.
"""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ptq.export.onnx.graph import Call
from ptq.export.onnx.nodes.builder import Nodes
from ptq.export.onnx.nodes.qop import encoded
from ptq.models.past import PAST
from ptq.targets import OnnxTarget

_FORMAT, _TYPE = "e4m3fnuz", ir.DataType.FLOAT8E4M3FNUZ


def rounding_nodes(nodes: Nodes, x: ir.Value, scale: Tensor, dtype: Any) -> ir.Value:
    """The new keys, values or queries of one module, rounded. The result has this `dtype`."""
    codes, _ = encoded(nodes, "cache", nodes.cast(x), scale, _FORMAT)
    y = nodes.op("Mul", nodes.cast(codes), nodes.existing("cache_scale"))
    return nodes.op("Cast", y, to=dtype)


def store_past_as_codes(graph: ir.Graph, target: OnnxTarget) -> None:
    """Give the past and the present the type of the codes that they hold."""
    reading, writing = (Nodes(graph, Call(name, 0), target) for name in (PAST, "present"))
    reading.tags = writing.tags = {}
    for x in graph.inputs:
        if str(x.name).startswith(f"{PAST}."):
            readers, wide = list(x.uses()), reading.op("Cast", x, to=x.dtype)
            wide.type, wide.shape, x.type = x.type, x.shape, ir.TensorType(_TYPE)
            for node, index in readers:
                node.replace_input_with(index, wide)
    for index, y in enumerate(graph.outputs):
        if str(y.name).startswith("present."):
            codes, _ = encoded(writing, "codes", y, torch.tensor(1.0), _FORMAT)
            codes.type, codes.shape = ir.TensorType(_TYPE), y.shape
            graph.outputs[index] = codes
            codes.name, y.name = y.name, f"{y.name}/float"
    graph.insert_before(graph.node(0), reading.made)
    graph.extend(writing.made)
