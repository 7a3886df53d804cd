"""The standard ONNX nodes that one call of a quantized layer becomes.

    [Cast] [Sub shift] [Mul multiplier] [Pad] Q DQ ─┐
                               weight codes ─── DQ ─┴ MatMul or Conv, bias, [Q DQ] [Cast]

Four rules keep ONNX Runtime's default optimizer from changing the result:

- For it, INT8 codes are stored as uint8 with zero point 128. Its fused kernels saturate on int8
  weights on x86 processors without VNNI. Nothing saturates if either operand has only 7 bits, so
  small weights, and those of a fusable layer after a Relu, stay int8, which is much faster.
- It deletes a Relu in front of an FP8 Q, and fuses FP8 chains into integer-only operators that
  then fail to load. A Max with the lowest float changes nothing, and hides the Q from both.
- Fusing an INT8 layer with the Q after it rounds the bias to an integer grid. Calibration puts
  biases on that grid; if any is off it, every Q gets the Max.
- It merges two Q and DQ pairs in a row into one, with a scale of its own. So a quantized output
  gets the Max after it, unless a Relu or an Add stands there already.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor

from ptq.equivalence.graph import Call, output_units
from ptq.equivalence.targets import Target
from ptq.export.tracing import PLACEHOLDER_DOMAIN
from ptq.formats import FORMATS, SMALLEST_SCALE, Format, as_fnuz
from ptq.layers import QuantLayer

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def expand_placeholders(
    model: ir.Model, layers: Mapping[str, QuantLayer], target: Target
) -> set[Call]:
    """Replace each placeholder with its layer's nodes. Returns the calls that the graph has."""
    may_fuse = all(_fuses_exactly(layer) for layer in layers.values())
    graph, calls = model.graph, set()
    placeholders = [node for node in graph if node.domain == PLACEHOLDER_DOMAIN]
    uses = Counter(node.attributes["layer"].value for node in placeholders)
    for node in placeholders:
        attribute = {name: value.value for name, value in node.attributes.items()}
        call = Call(attribute["layer"], attribute["call"])
        nodes = _Nodes(graph, call, target)
        alone = may_fuse and uses[call.layer] == 1  # a layer's calls share its constants
        nodes.narrow = alone and _is_narrow(target, layers[call.layer], node.inputs[0])
        nodes.signed = nodes.narrow or _has_small_weights(layers[call.layer])
        old = node.outputs[0]
        next_to_q = any(user.op_type not in ("Relu", "Add") for user in old.consumers())
        y = _layer(
            nodes, layers[call.layer], node.inputs[0], attribute["rank"], may_fuse, next_to_q
        )
        if not old.is_graph_output():
            old.name = f"{call.prefix}/output"
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes.made, [old], [y])
        calls.add(call)
    model.opset_imports.pop(PLACEHOLDER_DOMAIN, None)
    return calls


def _fuses_exactly(layer: QuantLayer) -> bool:
    record = layer.record
    if {record.weights.format, record.inputs.format} != {"int8"} or record.output_format not in (
        None,
        "int8",
    ):
        return False
    if (bias := layer._total_bias()) is None or layer.input_scale is None:
        return True
    steps = bias.double() / (layer.input_scale * layer.weight_scale).double()
    on_grid = (steps - steps.round()).abs() <= 2**-22 * steps.abs() + 0.01
    return bool((on_grid & (steps.abs() < 2**31)).all())


class _Nodes:
    """Builds the nodes of one call, each tagged with the layer's name and the call's number."""

    def __init__(self, graph: ir.Graph, call: Call, target: Target) -> None:
        self.graph, self.call, self.target = graph, call, target
        self.made: list[ir.Node] = []
        self.narrow = False
        """Input codes are 0 to 127 as they are."""
        self.signed = False
        """Weight codes stay int8."""

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        name = f"{self.call.prefix}/{op_type}_{len(self.made)}"
        node = ir.node(op_type, inputs, attributes, name=name, metadata_props=self.call.tags())
        node.outputs[0].name = f"{name}/value"
        self.made.append(node)
        return node.outputs[0]

    def constant(self, name: str, value: Any) -> ir.Value:
        """An initializer. All the calls of a layer share it."""
        name = f"{self.call.layer}.{name}"
        if name not in self.graph.initializers:
            tensor = TorchTensor(torch.as_tensor(value).detach().cpu().contiguous(), name=name)
            self.graph.register_initializer(
                ir.val(name, const_value=tensor, dtype=tensor.dtype, shape=tensor.shape)
            )
        return self.graph.initializers[name]

    def stored(self, codes: Tensor, format: str, side: str) -> tuple[Tensor, int]:
        """The codes in the target's type, and what their scale is multiplied by to match."""
        if self.narrow and side == "input":
            return codes.view(torch.uint8), 1
        if self.signed and side == "weight":
            return codes, 1
        if self.target.stored_as(format) == "uint8":
            return codes.view(torch.uint8) ^ 0x80, 1
        return (codes, 1) if self.target.stored_as(format) == format else (as_fnuz(codes), 2)


def _layer(
    nodes: _Nodes, layer: QuantLayer, x: Any, rank: int, may_fuse: bool, next_to_q: bool
) -> ir.Value:
    geometry, fmt = layer.geometry, FORMATS[layer.record.inputs.format]
    unbatched = geometry.spatial > 0 and rank == geometry.spatial + 1
    if x.dtype != ir.DataType.FLOAT:
        x = nodes.op("Cast", x, to=ir.DataType.FLOAT)
    if unbatched:
        x = nodes.op("Unsqueeze", x, nodes.constant("batch_axis", [0]))
    if layer.input_shift is not None:
        x = nodes.op(
            "Sub", x, nodes.constant("input_shift", geometry.on_channels(layer.input_shift))
        )
    if layer.input_mul is not None:
        x = nodes.op("Mul", x, nodes.constant("input_mul", geometry.on_channels(layer.input_mul)))
    dynamic_scale = None
    if layer.input_scale is None:
        # Dividing outside the Q keeps its scale a constant, and gives the same codes.
        dynamic_scale = _dynamic_scale(nodes, layer, x)
        x = nodes.op("Div", x, dynamic_scale)
    elif not may_fuse and (layer.input_mul is None or geometry.in_channels == 1):
        x = _barrier(nodes, x)  # a Mul by a vector does the same; one by a scalar gets fused
    if geometry.padding_mode != "zeros":
        before, after = zip((0, 0), (0, 0), *geometry.padding, strict=True)
        pads = nodes.constant("pads", [*before, *after])
        x = nodes.op("Pad", x, pads, mode=_PAD_MODES[geometry.padding_mode])
    scale = torch.tensor(1.0) if layer.input_scale is None else layer.input_scale
    y = _product(nodes, layer, _quantize_dequantize(nodes, "input", x, scale, fmt), dynamic_scale)

    if layer.output_scale is not None and layer.record.output_format is not None:
        output_format = FORMATS[layer.record.output_format]
        y = y if may_fuse else _barrier(nodes, y)
        if layer.output_scale.dim():
            y = _quantize_dequantize(nodes, "output", y, torch.tensor(1.0), output_format)
            units = nodes.constant("output_units", geometry.on_channels(layer.output_scale))
            y = nodes.op("Mul", y, units)
        else:
            y = _quantize_dequantize(nodes, "output", y, layer.output_scale, output_format)
        y = y if may_fuse and not next_to_q else _barrier(nodes, y)
    if unbatched:
        y = nodes.op("Squeeze", y, nodes.constant("batch_axis", [0]))
    if layer.float_dtype != torch.float32:
        y = nodes.op("Cast", y, to=from_torch_dtype(layer.float_dtype))
    return y


def _has_small_weights(layer: QuantLayer) -> bool:
    """The kernels add two products in 16 bits, and 2 * 255 * 64 still fits."""
    if layer.record.weights.format != "int8" or layer.weight_zero_point is not None:
        return False
    return bool(layer.weight_codes.min() >= -64 and layer.weight_codes.max() <= 64)


def _is_narrow(target: Target, layer: QuantLayer, x: Any) -> bool:
    """Whether the graph itself shows that a fusable layer's input is never negative."""
    fusable = "uint8" in target.types and layer.output_scale is not None
    plain = layer.input_shift is None and layer.weight_zero_point is None
    if not (fusable and plain) or (layer.input_mul is not None and layer.input_mul.min() <= 0):
        return False
    while (source := x.producer()) and source.op_type == "MaxPool":
        x = source.inputs[0]
    return source is not None and source.op_type == "Relu"


def _barrier(nodes: _Nodes, x: ir.Value) -> ir.Value:
    return nodes.op("Max", x, nodes.constant("lowest_float", torch.finfo(torch.float32).min))


def _quantize_dequantize(
    nodes: _Nodes, side: str, x: ir.Value, scale: Tensor, fmt: Format
) -> ir.Value:
    zero_code, factor = nodes.stored(torch.zeros((), dtype=fmt.dtype), fmt.name, side)
    if factor != 1:  # e4m3fnuz reaches 240, and e4m3fn's largest code is its 224
        ends = (
            nodes.constant(f"{side}_{end}", scale * getattr(fmt, end))
            for end in ("lowest", "largest")
        )
        x = _barrier(nodes, nodes.op("Clip", x, *ends))
    elif nodes.narrow and side == "input":
        x = nodes.op("Clip", x, None, nodes.constant("input_largest", scale * fmt.largest))
    step = nodes.constant(f"{side}_scale", scale * factor)
    zero = nodes.constant(f"{side}_zero_point", zero_code)
    return nodes.op("DequantizeLinear", nodes.op("QuantizeLinear", x, step, zero), step, zero)


def _product(nodes: _Nodes, layer: QuantLayer, x: ir.Value, rescale: ir.Value | None) -> ir.Value:
    geometry, codes, zero = layer.geometry, layer.weight_codes, layer.weight_zero_point
    linear = geometry.op == "linear"
    if zero is None:
        zero = torch.zeros(layer.weight_scale.shape, dtype=codes.dtype)
    codes, factor = nodes.stored(
        codes.T if linear else codes, layer.record.weights.format, "weight"
    )
    weight = nodes.op(
        "DequantizeLinear",
        nodes.constant("weight_codes", codes),
        nodes.constant("weight_scale", layer.weight_scale / output_units(layer) * factor),
        nodes.constant(
            "weight_zero_point", nodes.stored(zero, layer.record.weights.format, "weight")[0]
        ),
        axis=1 if linear else 0,
    )
    bias = layer._total_bias()
    bias = None if bias is None else bias / output_units(layer)
    if linear:
        y = nodes.op("MatMul", x, weight)
    else:
        operands = [x, weight]
        if bias is not None and rescale is None:
            operands, bias = [x, weight, nodes.constant("bias", bias)], None
        pads = geometry.padding if geometry.padding_mode == "zeros" else [(0, 0)] * geometry.spatial
        y = nodes.op(
            "Conv",
            *operands,
            kernel_shape=list(geometry.shape[2:]),
            strides=list(geometry.stride),
            dilations=list(geometry.dilation),
            pads=[amount for side in zip(*pads, strict=True) for amount in side],
            group=geometry.groups,
        )
    if rescale is not None:
        y = nodes.op("Mul", y, rescale)
    return (
        y
        if bias is None
        else nodes.op("Add", y, nodes.constant("bias", geometry.on_channels(bias)))
    )


def _dynamic_scale(nodes: _Nodes, layer: QuantLayer, x: ir.Value) -> ir.Value:
    """`formats.scale_for` of the input's maximum, bit for bit."""
    spec, magnitudes = layer.record.inputs, nodes.op("Abs", x)
    if spec.granularity == "token":
        axes = nodes.constant("token_axes", list(range(-1 - layer.geometry.spatial, 0)))
        amax = nodes.op("ReduceMax", magnitudes, axes, keepdims=1)
    else:
        amax = nodes.op("ReduceMax", magnitudes, keepdims=0)
    scale = nodes.op("Div", amax, nodes.constant("largest", FORMATS[spec.format].largest))
    scale = nodes.op("Max", scale, nodes.constant("smallest_scale", SMALLEST_SCALE))
    if spec.power_of_two:
        # The logarithm is inexact, so take the nearest power and then step up if it is too low.
        log2 = nodes.op(
            "Div", nodes.op("Log", scale), nodes.constant("log_2", torch.tensor(2.0).log())
        )
        near = nodes.op("Pow", nodes.constant("two", 2.0), nodes.op("Round", log2))
        scale = nodes.op("Where", nodes.op("Less", near, scale), nodes.op("Add", near, near), near)
    if spec.margin:
        scale = nodes.op("Mul", scale, nodes.constant("headroom", 2.0**spec.margin))
    return scale
