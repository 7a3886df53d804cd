"""Letting ONNX Runtime run a graph in bfloat16, for which its CPU has little more than a Cast.

It runs float16 in much the same way by itself: in float32, between casts.
"""

import onnx
from onnx import TensorProto, helper, numpy_helper

_NARROW, _WIDE = TensorProto.BFLOAT16, TensorProto.FLOAT


def widened(serialized: bytes) -> bytes:
    """The graph with float32 for every bfloat16 value. A Cast to bfloat16 still rounds."""
    model = onnx.ModelProto.FromString(serialized)
    _widen(model.graph)
    return bytes(model.SerializeToString())


def _widen(graph: onnx.GraphProto) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == _NARROW:
            value.type.tensor_type.elem_type = _WIDE
    nodes = []
    for tensor in graph.initializer:  # these stay as they are, since they may lie in another file
        if tensor.data_type == _NARROW:
            nodes.append(_widening(tensor.name))
            tensor.name = nodes[-1].input[0]
    for node in graph.node:
        nodes.append(node)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _widen(attribute.g)
            elif attribute.t.data_type == _NARROW:
                wide = numpy_helper.to_array(attribute.t).astype("float32")
                attribute.t.CopyFrom(numpy_helper.from_array(wide))
            elif (node.op_type, attribute.name, attribute.i) == ("Cast", "to", _NARROW):
                nodes.append(_widening(node.output[0]))
                node.output[0] = nodes[-1].input[0]
    ordered = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.MergeFrom(ordered)


def _widening(name: str) -> onnx.NodeProto:
    return helper.make_node("Cast", [f"{name}/bfloat16"], [name], f"{name}/widening", to=_WIDE)
