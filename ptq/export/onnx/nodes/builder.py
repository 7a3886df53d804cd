"""Building the nodes of one call of a layer, and the steps that every form of a layer shares."""

from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor

from ptq.export.onnx.graph import Call
from ptq.layers import QuantLayer, parts_of
from ptq.numerics.codes import as_fnuz
from ptq.numerics.formats import FORMATS
from ptq.numerics.schemes import SMALLEST_SCALE
from ptq.targets import OnnxTarget

_PAD_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Nodes:
    """Builds the nodes of one call, each tagged with the layer's name and the call's number."""

    def __init__(self, graph: ir.Graph, call: Call, target: OnnxTarget, table: str = "") -> None:
        """For an embedding, `table` names the module that holds its table."""
        self.graph, self.call, self.target = graph, call, target
        self.owner, self.tags = table or call.layer, call.lookup_tags() if table else call.tags()
        self.made: list[ir.Node] = []
        self.unsigned_input = False
        """Whether the input is never negative, so that its codes, 0 to 127, fit uint8 as is."""
        self.signed_weights = False
        """Whether the weight's codes stay int8, and are not stored as uint8 with 128 added."""

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        name = f"{self.call.prefix}/{op_type}_{len(self.made)}"
        node = ir.node(op_type, inputs, attributes, name=name, metadata_props=dict(self.tags))
        node.outputs[0].name = f"{name}/value"
        self.made.append(node)
        return node.outputs[0]

    def constant(self, name: str, value: Any, four_bits: bool = False) -> ir.Value:
        """An initializer. All the calls of a layer share it. `four_bits` stores int8 as INT4."""
        name = f"{self.owner}.{name}"
        if name not in self.graph.initializers:
            tensor: Any = TorchTensor(torch.as_tensor(value).detach().cpu().contiguous(), name=name)
            if four_bits:
                tensor = ir.Tensor(tensor.numpy().astype(ir.DataType.INT4.numpy()), name=name)
            self.graph.register_initializer(
                ir.val(name, const_value=tensor, dtype=tensor.dtype, shape=tensor.shape)
            )
        return self.graph.initializers[name]

    def existing(self, name: str) -> ir.Value | None:
        return self.graph.initializers.get(f"{self.owner}.{name}")

    def integers(self, *values: int) -> ir.Value:
        """A shape or a list of indices, which may differ from call to call."""
        return self.constant(f"integers_{'_'.join(map(str, values))}", list(values))

    def cast(self, x: ir.Value, dtype: torch.dtype = torch.float32) -> ir.Value:
        return self.op("Cast", x, to=from_torch_dtype(dtype))

    def barrier(self, x: ir.Value) -> ir.Value:
        """A Max that changes nothing, but hides a Q from an optimizer's patterns."""
        return self.op("Max", x, self.constant("lowest_float", torch.finfo(torch.float32).min))

    def clipped(self, side: str, x: ir.Value, scale: Tensor, format: str) -> ir.Value:
        """`x` within the format's range, and ready for a Q."""
        ends = {"lowest": FORMATS[format].lowest, "largest": FORMATS[format].largest}
        bounds = (self.constant(f"{side}_{end}", scale * code) for end, code in ends.items())
        # ONNX Runtime refuses a Clip right in front of an FP8 Q.
        return self.barrier(self.op("Clip", x, *bounds))

    def stored(self, codes: Tensor, format: str, side: str) -> tuple[Tensor, int]:
        """The codes in the target's type, and what their scale is multiplied by to match."""
        if self.unsigned_input and side == "input":
            return codes.view(torch.uint8), 1
        if self.signed_weights and side == "weight":
            return codes, 1
        if self.target.stored_as(format) == "uint8":
            return codes.view(torch.uint8) ^ 0x80, 1
        return (codes, 1) if self.target.stored_as(format) == format else (as_fnuz(codes), 2)


def transformed_input(
    nodes: Nodes, layer: QuantLayer, x: ir.Value, unbatched: bool
) -> tuple[ir.Value, ir.Value | None]:
    """The input in float32, shifted and multiplied. With a dynamic scale, it is also divided by
    that scale, which is returned beside it."""
    geometry = layer.geometry
    if x.dtype != ir.DataType.FLOAT:
        x = nodes.cast(x)
    if unbatched:
        x = nodes.op("Unsqueeze", x, nodes.integers(0))
    if layer.input_shift is not None:
        shift = geometry.on_channels(layer.input_shift)
        x = nodes.op("Sub", x, nodes.constant("input_shift", shift))
    if layer.input_mul is not None:
        x = nodes.op("Mul", x, nodes.constant("input_mul", geometry.on_channels(layer.input_mul)))
    if layer.input_scale is not None or not parts_of(layer).inputs.rounds:
        return x, None
    # Dividing outside the Q keeps its scale a constant, and gives the same codes.
    scale = _dynamic_scale(nodes, layer, x)
    return nodes.op("Div", x, scale), scale


def finished_output(nodes: Nodes, layer: QuantLayer, y: ir.Value, unbatched: bool) -> ir.Value:
    """The float32 result in the rank and the dtype of the float layer."""
    if unbatched:
        y = nodes.op("Squeeze", y, nodes.integers(0))
    return y if layer.float_dtype == torch.float32 else nodes.cast(y, layer.float_dtype)


def padded(nodes: Nodes, layer: QuantLayer, x: ir.Value) -> ir.Value:
    """A convolution's input with its padding."""
    geometry = layer.geometry
    if not any(map(any, geometry.padding)):
        return x
    mode = _PAD_MODES[geometry.padding_mode]
    if mode in nodes.target.pad_modes:
        before, after = zip((0, 0), (0, 0), *geometry.padding, strict=True)
        return nodes.op("Pad", x, nodes.integers(*before, *after), mode=mode)
    for axis, sides in enumerate(geometry.padding, start=2):
        start, end = (_border(nodes, x, axis, mode, *each) for each in enumerate(sides))
        x = nodes.op("Concat", *start, x, *end, axis=axis)
    return x


def _border(nodes: Nodes, x: ir.Value, axis: int, mode: str, end: int, size: int) -> list[ir.Value]:
    """The padding at the start (`end` 0) or at the end (1) of an axis, as slices of `x`."""
    if mode == "wrap":
        spans = [(0, size) if end else (-size, 0)] if size else []
    else:
        steps = range(1, size + 1) if mode == "reflect" else [0] * size
        indices = [-1 - step for step in steps] if end else list(reversed(steps))
        spans = [(index, index + 1) for index in indices]
    last = torch.iinfo(torch.int64).max
    return [nodes.op("Slice", x, *map(nodes.integers, (a, b or last, axis))) for a, b in spans]


def _dynamic_scale(nodes: Nodes, layer: QuantLayer, x: ir.Value) -> ir.Value:
    """`Scheme.scale_for` of the input's maximum, bit for bit."""
    spec, magnitudes = layer.record.inputs, nodes.op("Abs", x)
    if spec.granularity == "token":
        axes = nodes.integers(*range(-1 - layer.geometry.spatial, 0))
        amax = nodes.op("ReduceMax", magnitudes, axes, keepdims=1)
    else:
        amax = nodes.op("ReduceMax", magnitudes, keepdims=0)
    scale = nodes.op("Div", amax, nodes.constant("largest", FORMATS[spec.format].largest))
    scale = nodes.op("Max", scale, nodes.constant("smallest_scale", SMALLEST_SCALE))
    if spec.power_of_two:
        # The logarithm is inexact, so take the nearest power and then step up if it is too low.
        log, log_of_2 = nodes.op("Log", scale), nodes.constant("log_2", torch.tensor(2.0).log())
        log2 = nodes.op("Div", log, log_of_2)
        near = nodes.op("Pow", nodes.constant("two", 2.0), nodes.op("Round", log2))
        scale = nodes.op("Where", nodes.op("Less", near, scale), nodes.op("Add", near, near), near)
    if spec.margin:
        scale = nodes.op("Mul", scale, nodes.constant("headroom", 2.0**spec.margin))
    return scale
