"""One call of a quantized layer as ONNX nodes that multiply the codes themselves, as QOp does.

    [Sub shift] [Mul multiplier] [Reshape or Pad] Clip Q Cast ─┐
                                        weight codes ─── Cast ─┴ MatMul or Conv, Mul scales, bias

IREE merges the two Casts into the operator, and compiles that to FP8 matrix instructions. INT8
takes MatMulInteger or ConvInteger in their place. The rest is what IREE 3.14 needs to get there:

- Its Q does not saturate, so a Clip comes first.
- On a CPU, its Q gives 0 for an FP8 subnormal that should round up to the smallest normal value.
  So the graph divides by the scale itself, and rounds the subnormals before the Q.
- Nothing may stand between a Cast and its operator. So a linear layer's input is laid out as
  `rows.py` says, and a convolution's is padded, before the Q.
- It has no such kernel for a strided 1 x 1 convolution, or for one with groups. Those become plain
  convolutions of slices of the input.
- It has no integer convolution in one dimension, so that one gets a height of 1.
- It has no such kernel for a convolution of a dynamic batch. That becomes a matmul of its patches.
- It crashes on some padded 3-D convolutions of a fixed batch. So those are matmuls too.
- It cannot compile a depthwise transposed convolution. That becomes a plain one.
"""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ptq.export.onnx.graph import output_units
from ptq.export.onnx.nodes.builder import Nodes, finished_output, padded, transformed_input
from ptq.export.onnx.nodes.rows import Rows, patches
from ptq.layers import QuantLayer, parts_of
from ptq.layers.geometry import Geometry
from ptq.numerics.formats import FORMATS
from ptq.operators.conv import spans

_TO_THE_END = 2**63 - 1


def qop_layer(nodes: Nodes, layer: QuantLayer, x: ir.Value, rank: int) -> ir.Value:
    geometry, format = layer.geometry, layer.record.inputs.format
    unbatched = geometry.spatial > 0 and rank == geometry.spatial + 1
    shape = list(x.shape or [None] * rank)
    rows = None if geometry.spatial else Rows(nodes, x, [*shape[:-1], geometry.in_channels])
    x, dynamic_scale = transformed_input(nodes, layer, rows.flattened() if rows else x, unbatched)
    scale = torch.tensor(1.0) if layer.input_scale is None else layer.input_scale
    x = rows.tiled(x) if rows else padded(nodes, layer, x)
    if geometry.skips_positions:
        ends, axes = [_TO_THE_END] * geometry.spatial, range(2, 2 + geometry.spatial)
        bounds = ([0] * geometry.spatial, ends, axes, geometry.stride)
        x = nodes.op("Slice", x, *(nodes.integers(*each) for each in bounds))
    if geometry.op == "conv1d":
        x = nodes.op("Unsqueeze", x, nodes.integers(2))
    codes, input_factor = encoded(nodes, "input", x, scale, format)
    weight, weight_factor = nodes.stored(parts_of(layer).weight.codes, format, "weight")
    if geometry.cropping and geometry.is_depthwise:
        y = _spread_and_convolved(nodes, geometry, nodes.cast(codes), weight)
    elif geometry.cropping:  # it has no integer form
        op_type, attributes = geometry.onnx_node()
        kernel = nodes.constant("weight_codes", geometry.stock_layout(weight))
        y = nodes.op(op_type, nodes.cast(codes), nodes.cast(kernel), **attributes)
    elif rows is None:
        y = _convolution(nodes, geometry, codes, weight, None if unbatched else shape)
        y = nodes.op("Squeeze", y, nodes.integers(2)) if geometry.spatial == 1 else y
    else:
        y = _product(nodes, "MatMul", codes, nodes.constant("weight_codes", rows.weight(weight)))
        y = rows.untiled(y, geometry.shape[0])

    units = output_units(layer)
    rescale = (scale * input_factor) * (layer.weight_scale * weight_factor) / units
    y = nodes.op("Mul", y, nodes.constant("rescale", geometry.on_channels(rescale)))
    if dynamic_scale is not None:
        y = nodes.op("Mul", y, dynamic_scale)
    if (bias := parts_of(layer).bias) is not None:
        y = nodes.op("Add", y, nodes.constant("bias", geometry.on_channels(bias / units)))
    if layer.output_scale is not None and layer.record.output_format is not None:
        step = torch.tensor(1.0) if layer.output_scale.dim() else layer.output_scale
        y, factor = encoded(nodes, "output", y, step, layer.record.output_format)
        real = nodes.constant("output_units", geometry.on_channels(layer.output_scale * factor))
        y = nodes.op("Mul", nodes.cast(y), real)
    if rows:
        y = rows.unflattened(y, geometry.shape[0])
    return finished_output(nodes, layer, y, unbatched)


def encoded(
    nodes: Nodes, side: str, x: ir.Value, scale: Tensor, format: str
) -> tuple[ir.Value, int]:
    """The codes of `x`, and what their scale was multiplied by for the target's type."""
    zero, factor = nodes.stored(torch.zeros((), dtype=FORMATS[format].dtype), format, side)
    step = nodes.constant(f"{side}_scale", scale * factor)
    zero_point = nodes.constant(f"{side}_zero_point", zero)
    if format == "int8":
        x = nodes.clipped(side, x, scale, format)
        return nodes.op("QuantizeLinear", x, step, zero_point), factor
    x = _with_subnormals_rounded(nodes, nodes.op("Div", x, step))
    x = nodes.clipped(side, x, torch.tensor(1 / factor), format)
    return nodes.op("QuantizeLinear", x, nodes.constant("one", 1.0), zero_point), factor


def _with_subnormals_rounded(nodes: Nodes, x: ir.Value) -> ir.Value:
    """These are the values that the Q would round to anyway."""
    fmt = FORMATS["e4m3fnuz"]
    step = nodes.constant("subnormal_step", fmt.smallest_step)
    normal = nodes.constant("smallest_normal", fmt.smallest_normal)
    rounded = nodes.op("Mul", nodes.op("Round", nodes.op("Div", x, step)), step)
    return nodes.op("Where", nodes.op("Less", nodes.op("Abs", x), normal), rounded, x)


def _product(
    nodes: Nodes, op_type: str, codes: ir.Value, weight: ir.Value, **attributes: Any
) -> ir.Value:
    """The operator on two tensors of codes, in float32."""
    if weight.dtype == ir.DataType.INT8:
        return nodes.cast(nodes.op(f"{op_type}Integer", codes, weight, **attributes))
    return nodes.op(op_type, nodes.cast(codes), nodes.cast(weight), **attributes)


def _spread_and_convolved(
    nodes: Nodes, geometry: Geometry, x: ir.Value, weight: Tensor
) -> ir.Value:
    """A transposed convolution is a plain one, with a flipped kernel and zeros between inputs."""
    count, steps = geometry.spatial, geometry.stride
    sizes = nodes.op("Mul", nodes.op("Shape", x), nodes.integers(1, 1, *steps))
    x = nodes.op("Unsqueeze", x, nodes.integers(*range(3, 3 + 2 * count, 2)))
    after = [0, 0, *(amount for step in steps for amount in (0, step - 1))]
    x = nodes.op("Reshape", nodes.op("Pad", x, nodes.integers(*[0] * len(after), *after)), sizes)
    # Pad one place more than the kernel reaches, so that each Slice ends at a negative index.
    sides = [0, 0, *spans(geometry)]
    x = nodes.op("Pad", x, nodes.integers(*sides, *sides))
    starts = [1 + cuts[0] for cuts in geometry.cropping]
    ends = [-step - cuts[1] for step, cuts in zip(steps, geometry.cropping, strict=True)]
    x = nodes.op("Slice", x, *(nodes.integers(*n) for n in (starts, ends, range(2, 2 + count))))
    kernel = nodes.constant("weight_codes", weight.float().flip([*range(-count, 0)]).to(weight))
    attributes = {"dilations": [*geometry.dilation], "group": geometry.groups}
    return nodes.op("Conv", x, nodes.cast(kernel), **attributes)


def _convolution(
    nodes: Nodes, geometry: Geometry, codes: ir.Value, weight: Tensor, shape: list[Any] | None
) -> ir.Value:
    """A depthwise convolution stays whole: it has no matrix product to find.

    `shape` is that of the layer's input, if it has a batch axis.
    """
    parts = 1 if geometry.is_depthwise else geometry.groups
    weight, height = (weight[:, :, None], [1]) if geometry.spatial == 1 else (weight, [])
    strides = [*height, *geometry.stride]
    attributes: dict[str, Any] = {
        "kernel_shape": list(weight.shape[2:]),
        "strides": [1] * len(strides) if geometry.skips_positions else strides,
        "dilations": [*height, *geometry.dilation],
        "group": geometry.groups // parts,
    }
    is_fixed = [isinstance(size, int) for size in shape or [1]]
    needs_patches = bool(shape) and (geometry.spatial == 3 or not is_fixed[0])
    by_patches = needs_patches and all(is_fixed[2:]) and not geometry.is_depthwise
    if parts == 1 and not by_patches:
        return _product(nodes, "Conv", codes, nodes.constant("weight_codes", weight), **attributes)

    # Slice takes no FP8, so the codes pass through float32, and a Q of scale 1 restores them.
    values, results = nodes.cast(codes), []
    restore = nodes.constant("one", 1.0), nodes.constant("zero_code", weight.new_zeros(()))
    width = geometry.in_channels // parts
    for index, own in enumerate(weight.chunk(parts)):
        bounds = map(nodes.integers, (index * width, (index + 1) * width, 1))
        part = nodes.op("Slice", values, *bounds) if parts > 1 else values
        if shape and by_patches:
            rows = Rows(nodes, *patches(nodes, geometry, part, shape))
            part = nodes.op("QuantizeLinear", rows.tiled(rows.flattened()), *restore)
            matrix = nodes.constant(f"group_{index}.weight_matrix", rows.weight(own.flatten(1)))
            y = rows.untiled(_product(nodes, "MatMul", part, matrix), len(own))
            order = [0, own.dim() - 1, *range(1, own.dim() - 1)]  # the channels go second
            results.append(nodes.op("Transpose", rows.unflattened(y, len(own)), perm=order))
        else:
            part = nodes.op("QuantizeLinear", part, *restore)
            kernel = nodes.constant(f"group_{index}.weight_codes", own)
            results.append(_product(nodes, "Conv", part, kernel, **attributes))
    return nodes.op("Concat", *results, axis=1) if parts > 1 else results[0]
