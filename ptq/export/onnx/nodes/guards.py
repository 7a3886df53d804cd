"""The nodes that make a graph fail on sizes that its interface does not admit."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from ptq.export.onnx.graph import GUARD_TAG
from ptq.export.onnx.interface import COMPARISONS, OPERATORS, Expression, Interface

_INT, _FLOAT, _BOOL = ir.DataType.INT64, ir.DataType.DOUBLE, ir.DataType.BOOL
_FP8 = ir.DataType.FLOAT8E4M3FNUZ


def enforce(graph: ir.Graph, interface: Interface) -> None:
    """Add the guard, in place of any earlier one.

    The first input passes through a Reshape that changes nothing if all conditions hold, and asks
    for an impossible shape otherwise. The node's name, which runtimes print, has the conditions.
    """
    if old := [node for node in graph if GUARD_TAG in node.metadata_props]:
        ir.convenience.replace_all_uses_with(old[-1].outputs[0], old[-1].inputs[0])  # type: ignore[arg-type]
        graph.remove(old, safe=True)
    # A runtime may work out the shape of an input ahead of time, but never its values.
    read = (v for v in graph.inputs if any(node.op_type != "Shape" for node in v.consumers()))
    x = next((value for value in read if value.shape), None)
    if x is None or not interface.example:
        return
    readers, builder, rank = list(x.uses()), _Builder(graph, interface), len(x.shape or ())
    holds = reduce(
        lambda a, b: builder.op("And", a, b, dtype=_BOOL),
        [*map(builder.value, interface.conditions), *builder.ties()],
    )
    keep, impossible = (builder.constant([size] * rank) for size in (0, -2))
    checked = builder.op("Reshape", x, builder.op("Where", holds, keep, impossible), dtype=x.dtype)
    checked.shape = x.shape
    shapes = (f"{name} {list(shape)}".replace("'", "") for name, shape in interface.shapes.items())
    needs = [*list(shapes)[:4], *interface.in_words()]
    builder.nodes[-1].name = f"this file needs {'; '.join(needs)}"
    for node, index in readers:
        node.replace_input_with(index, checked)
    casts = sum(value.dtype == _FP8 for value in graph.inputs)  # of an FP8 past, which come first
    graph.insert_before(graph.node(casts), builder.nodes)


class _Builder:
    """Builds the nodes that compute conditions. Every value is a vector of one element."""

    def __init__(self, graph: ir.Graph, interface: Interface) -> None:
        self.nodes: list[ir.Node] = []
        self.sizes: dict[str, list[ir.Value]] = {}
        for value in graph.inputs:
            shape = interface.shapes[str(value.name)]
            if value.dtype == _FP8:  # ONNX Runtime has no Shape for it, so read that of its Cast
                value = value.consumers()[0].outputs[0]
            for axis, word in enumerate(shape):
                if isinstance(word, str):
                    size = self.op("Gather", self.op("Shape", value), self.constant([axis]))
                    self.sizes.setdefault(word, []).append(size)

    def op(self, op_type: str, *inputs: ir.Value, dtype: Any = _INT, **attributes: Any) -> ir.Value:
        name = f"ptq.guard/{op_type}_{len(self.nodes)}"
        node = ir.node(op_type, inputs, attributes, name=name, metadata_props={GUARD_TAG: ""})
        node.outputs[0].name, node.outputs[0].dtype = f"{name}/value", dtype
        self.nodes.append(node)
        return node.outputs[0]

    def constant(self, numbers: list[Any]) -> ir.Value:
        tensor = ir.tensor(np.array(numbers))
        return self.op("Constant", dtype=tensor.dtype, value=tensor)

    def ties(self) -> Iterator[ir.Value]:
        """A runtime does not check that axes with the same name are equal.

        Their squared differences are summed. IREE does that on the host, whereas it would pass a
        flag for each to one kernel, which cannot take as many as a deep decoder has.
        """
        for first, *others in self.sizes.values():
            if gaps := [self.op("Sub", first, other) for other in others]:
                total = reduce(partial(self.op, "Add"), [self.op("Mul", gap, gap) for gap in gaps])
                yield self.op("Equal", total, self.constant([0]), dtype=_BOOL)

    def value(self, expression: Expression) -> ir.Value:
        if isinstance(expression, str):
            return self.sizes[expression][0]
        if not isinstance(expression, list):
            return self.constant([expression])
        name, *operands = expression
        if name == "!=":
            return self.value(["not", ["==", *operands]])
        values = [self.value(operand) for operand in operands]
        if name == "int":
            return self._cast(values[0], _INT)
        if name == "//":  # ONNX's Div rounds towards zero
            whole = self.op("Sub", values[0], self.op("Mod", *values))
            return self.op("Div", whole, values[1])
        if name in ("/", "**", "floor", "ceil") or any(v.dtype == _FLOAT for v in values):
            values = [self._cast(value, _FLOAT) for value in values]
        dtype = _BOOL if name in COMPARISONS else values[0].dtype
        result = self.op(OPERATORS[name].onnx_type, *values, dtype=dtype)
        is_natural_power = name == "**" and isinstance(operands[1], int) and operands[1] >= 0
        return self._cast(result, _INT) if name in ("floor", "ceil") or is_natural_power else result

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.op("Cast", value, dtype=dtype, to=dtype)
