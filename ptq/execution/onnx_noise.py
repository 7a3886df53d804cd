"""Making a graph's random nodes give the same numbers in every run, so that runs can be compared.

This is only for measuring and checking. An export keeps its random nodes as they were.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

NOISE = "ptq.has_noise"
"""In the metadata of a source graph, and of its export, if that has random nodes."""
RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_PERIOD = 16381  # a prime, so that the rows of a tensor do not repeat each other


def with_fixed_noise(serialized: bytes) -> bytes:
    """The graph with each random node replaced by a lookup in one table of random numbers."""
    model = onnx.load_from_string(serialized)
    _replace_in(model.graph, max(each.version for each in model.opset_import))
    return model.SerializeToString()


def _replace_in(graph: onnx.GraphProto, opset: int) -> None:
    for index, node in reversed([*enumerate(graph.node)]):
        for attribute in node.attribute:
            _replace_in(attribute.g, opset)
        if node.op_type in RANDOM and not node.domain:
            steps = _lookup(node, opset)
            del graph.node[index]
            for step in reversed(steps):
                graph.node.insert(index, step)


def _lookup(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    steps: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: object) -> str:
        name = f"{node.output[0]}/fixed_{len(steps)}"
        steps.append(helper.make_node(op_type, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    def constant(value: object) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value)))

    generator = np.random.RandomState(0)
    if "Normal" in node.op_type:
        table = generator.normal(given.get("mean", 0), given.get("scale", 1), _PERIOD)
    else:
        table = generator.uniform(given.get("low", 0), given.get("high", 1), _PERIOD)
    shape = add("Shape", node.input[0]) if node.input else constant(given["shape"])
    places = add("Range", constant(0), add("ReduceProd", shape, keepdims=0), constant(1))
    values = add(
        "Gather", constant(table.astype(np.float32)), add("Mod", places, constant(_PERIOD))
    )
    values = add("Reshape", values, shape)
    if node.input and "dtype" not in given and opset >= 15:  # before that, float32 is assumed
        add("CastLike", values, node.input[0])
    else:
        add("Cast", values, to=given.get("dtype", onnx.TensorProto.FLOAT))
    steps[-1].output[0] = node.output[0]
    return steps
