"""One call of a quantized layer as QDQ nodes, which a runtime may fuse into its own kernels.

    [Cast] [Sub shift] [Mul multiplier] [Pad] Q DQ ─┐
                               weight codes ─── DQ ─┴ MatMul or Conv, bias, [Q DQ] [Cast]

An input that stays in float has an Identity in place of its Q and DQ, to mark it for the checks.
ONNX Runtime fuses such a MatMul with its integer weights into MatMulNBits.

Four rules keep ONNX Runtime's default optimizer from changing the result:

- For it, INT8 codes are stored as uint8 with zero point 128. Its fused kernels saturate on int8
  weights on x86 processors without VNNI. Weights stay int8, which is much faster, where that cannot
  happen: if their pairs are small (see numerics/pairs.py), or in a fusable layer after a Relu.
- It deletes a Relu in front of an FP8 Q, and fuses FP8 chains into integer-only operators that
  then fail to load. A Max with the lowest float changes nothing, and hides the Q from both.
- Fusing an INT8 layer with the Q after it rounds the bias to an integer grid. Calibration puts
  biases on that grid; if any is off it, every Q gets the Max.
- It merges two Q and DQ pairs in a row into one, with a scale of its own. So a quantized output
  gets the Max after it, unless a Relu or an Add stands there already.

MIGraphX needs the Max too. If a Q shares its input with one other reader, such as a residual, it
hands that reader the rounded value (match_qlinear_reused in src/simplify_qdq.cpp, version 2.16).
"""

from math import prod

import onnx_ir as ir
import torch
from torch import Tensor

from ptq.export.onnx.graph import is_blocked, is_never_negative, output_units
from ptq.export.onnx.nodes.builder import Nodes, finished_output, padded, transformed_input
from ptq.layers import QuantLayer, parts_of
from ptq.layers.geometry import Geometry
from ptq.numerics.formats import FORMATS, Format
from ptq.numerics.pairs import PAIR_LIMIT, pair_reach


def fuses_exactly(layer: QuantLayer) -> bool:
    parts, record = parts_of(layer), layer.record
    if not parts.inputs.rounds:  # it has no Q, but a later layer's Q may follow its product
        return False
    if {record.weights.format, record.inputs.format, record.output_format or "int8"} != {"int8"}:
        return False
    if parts.bias is None or (step := parts.bias_step()) is None:
        return True
    steps = parts.bias.double() / step.double()
    on_grid = (steps - steps.round()).abs() <= 2**-22 * steps.abs() + 0.01
    return bool((on_grid & (steps.abs() < 2**31)).all())


def choose_storage(nodes: Nodes, layer: QuantLayer, x: ir.Value, may_be_unsigned: bool) -> None:
    """Inputs are unsigned if the graph itself shows that a fusable layer's are never negative."""
    fusable = may_be_unsigned and "uint8" in nodes.target.types and layer.output_scale is not None
    if fusable and layer.input_shift is None and layer.weight_zero_point is None:
        flips_signs = layer.input_mul is not None and layer.input_mul.min() <= 0
        nodes.unsigned_input = not flips_signs and is_never_negative(x)
    nodes.signed_weights = nodes.unsigned_input or has_small_weights(layer)


def qdq_layer(
    nodes: Nodes, layer: QuantLayer, x: ir.Value, rank: int, may_fuse: bool, next_to_q: bool
) -> ir.Value:
    geometry, inputs = layer.geometry, parts_of(layer).inputs
    unbatched = geometry.spatial > 0 and rank == geometry.spatial + 1
    x, dynamic_scale = transformed_input(nodes, layer, x, unbatched)
    # A Mul by a vector hides the Q as well. One by a scalar gets fused.
    hidden = dynamic_scale is not None or (layer.input_mul is not None and geometry.in_channels > 1)
    if not inputs.rounds:
        x = nodes.op("Identity", x)
    elif not hidden and (not may_fuse or nodes.target.rounds_shared_inputs):
        x = nodes.barrier(x)
    if geometry.padding_mode != "zeros":
        x = padded(nodes, layer, x)
    if inputs.rounds:
        scale = torch.tensor(1.0) if inputs.scale is None else inputs.scale
        x = quantize_dequantize(nodes, "input", x, scale, inputs.scheme.format)
    y = _product(nodes, layer, x, dynamic_scale)

    if layer.output_scale is not None and layer.record.output_format is not None:
        output_format = FORMATS[layer.record.output_format]
        y = y if may_fuse else nodes.barrier(y)
        if layer.output_scale.dim():
            y = quantize_dequantize(nodes, "output", y, torch.tensor(1.0), output_format)
            units = nodes.constant("output_units", geometry.on_channels(layer.output_scale))
            y = nodes.op("Mul", y, units)
        else:
            y = quantize_dequantize(nodes, "output", y, layer.output_scale, output_format)
        y = y if may_fuse and not next_to_q else nodes.barrier(y)
    return finished_output(nodes, layer, y, unbatched)


def has_small_weights(layer: QuantLayer) -> bool:
    """Whether no two products can overflow the 16 bits that the kernels add them in."""
    if layer.record.weights.format != "int8" or layer.weight_zero_point is not None:
        return False
    codes = parts_of(layer).weight.float_codes()
    reach = 2 * codes.abs() if layer.geometry.spatial else pair_reach(codes)  # any two may pair up
    return bool(reach.max() <= PAIR_LIMIT)


def quantize_dequantize(
    nodes: Nodes, side: str, x: ir.Value, scale: Tensor, fmt: Format
) -> ir.Value:
    zero_code, factor = nodes.stored(torch.zeros((), dtype=fmt.dtype), fmt.name, side)
    if factor != 1:  # e4m3fnuz reaches 240, and e4m3fn's largest code is its 224
        x = nodes.clipped(side, x, scale, fmt.name)
    elif nodes.unsigned_input and side == "input":
        x = nodes.op("Clip", x, None, nodes.constant("input_largest", scale * fmt.largest))
    step = nodes.constant(f"{side}_scale", scale * factor)
    zero = nodes.constant(f"{side}_zero_point", zero_code)
    return nodes.op("DequantizeLinear", nodes.op("QuantizeLinear", x, step, zero), step, zero)


def _weight(nodes: Nodes, layer: QuantLayer) -> ir.Value:
    codes, zero, geometry = parts_of(layer).weight.codes, layer.weight_zero_point, layer.geometry
    format = layer.record.weights.format
    if zero is None:
        zero = torch.zeros(layer.weight_scale.shape, dtype=codes.dtype)
    # ONNX has the output channels second, but in a plain convolution.
    axis = int(not geometry.spatial or (bool(geometry.cropping) and geometry.groups == 1))
    codes, factor = nodes.stored(codes.transpose(0, axis), format, "weight")
    weight = nodes.op(
        "DequantizeLinear",
        nodes.constant("weight_codes", codes),
        nodes.constant("weight_scale", layer.weight_scale / output_units(layer) * factor),
        nodes.constant("weight_zero_point", nodes.stored(zero, format, "weight")[0]),
        axis=axis,
    )
    return weight if axis else _in_stock_layout(nodes, geometry, weight)


def _in_stock_layout(nodes: Nodes, geometry: Geometry, weight: ir.Value) -> ir.Value:
    """`Geometry.stock_layout` for a convolution."""
    if not geometry.cropping:
        return weight
    (outputs, inputs, *kernel), groups = geometry.shape, geometry.groups
    weight = nodes.op(
        "Reshape", weight, nodes.integers(groups, outputs // groups, inputs, prod(kernel))
    )
    weight = nodes.op("Transpose", weight, perm=[0, 2, 1, 3])
    return nodes.op("Reshape", weight, nodes.integers(groups * inputs, outputs // groups, *kernel))


def _blocked_weight(nodes: Nodes, layer: QuantLayer) -> ir.Value:
    """A DQ of [in, out] codes, with a scale for each block of inputs, or for all of them."""
    weight, geometry = parts_of(layer).weight, layer.geometry
    size, fmt = weight.scheme.block_columns or geometry.reduction, weight.scheme.format

    def by_block(values: Tensor) -> Tensor:
        spread = weight.scheme.spread(values, weight.shape).expand(weight.shape)
        return spread.flatten(1)[:, ::size].T

    zero = torch.zeros_like(weight.scale) if weight.zero_point is None else weight.zero_point
    codes, zeros = weight.float_codes().flatten(1).T.to(fmt.dtype), by_block(zero).to(fmt.dtype)
    matrix = nodes.op(
        "DequantizeLinear",
        nodes.constant("weight_codes", codes, fmt.bits == 4),
        nodes.constant("weight_scale", by_block(weight.scale)),
        nodes.constant("weight_zero_point", zeros, fmt.bits == 4),
        axis=0,
        block_size=size,
    )
    if geometry.spatial:
        kernel = nodes.op("Reshape", nodes.op("Transpose", matrix), nodes.integers(*weight.shape))
        return _in_stock_layout(nodes, geometry, kernel)
    return matrix


def _product(nodes: Nodes, layer: QuantLayer, x: ir.Value, rescale: ir.Value | None) -> ir.Value:
    geometry = layer.geometry
    weight = (_blocked_weight if is_blocked(layer) else _weight)(nodes, layer)
    bias = parts_of(layer).bias
    bias = None if bias is None else bias / output_units(layer)
    operands, (op_type, attributes) = [x, weight], geometry.onnx_node()
    if geometry.spatial and bias is not None and rescale is None:
        operands, bias = [x, weight, nodes.constant("bias", bias)], None
    y = nodes.op(op_type, *operands, **attributes)
    if rescale is not None:
        y = nodes.op("Mul", y, rescale)
    if bias is None:
        return y
    return nodes.op("Add", y, nodes.constant("bias", geometry.on_channels(bias)))
