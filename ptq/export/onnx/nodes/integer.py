"""One call of an INT8 linear layer, in the form that ONNX Runtime runs as a single kernel.

    [Cast] [Sub shift] [Mul multiplier] Q ─┐
                              weight codes ┴ MatMulInteger, Cast, Mul by both scales, bias, [Cast]

From QDQ nodes it makes the same kernel, but adds the bias in a pass of its own, and with static
shapes it falls back to a float Gemm.
"""

import numpy as np
import onnx_ir as ir
import torch

from ptq.export.onnx.graph import is_blocked
from ptq.export.onnx.nodes.builder import Nodes, finished_output, transformed_input
from ptq.export.onnx.nodes.qdq import has_small_weights
from ptq.layers import QuantLayer, parts_of
from ptq.models.graphs.editing import add_before
from ptq.numerics.formats import MOST_INT8_TERMS


def is_one_kernel(layer: QuantLayer) -> bool:
    geometry, is_static = layer.geometry, parts_of(layer).bias_step() is not None
    is_plain = not (geometry.spatial or is_blocked(layer)) and layer.output_scale is None
    fits = geometry.reduction <= MOST_INT8_TERMS // 2  # the inputs are unsigned, so twice as large
    return is_static and is_plain and fits and has_small_weights(layer)


def runtime_one(graph: ir.Graph) -> ir.Value:
    """The number 1, which ONNX Runtime cannot fold into a constant, as it never folds a DQ.

    It finds the kernel only if a Mul of two scales is still there after constant folding.
    """
    first, code, scale, zero = graph[0], np.uint8(1), np.float32(1), np.uint8(0)
    one = add_before(first, "DequantizeLinear", code, scale, zero)
    return add_before(first, "Abs", one)  # or else the DQ would be copied for each of its readers


def integer_layer(nodes: Nodes, layer: QuantLayer, x: ir.Value, one: ir.Value) -> ir.Value:
    """`one` is from `runtime_one`."""
    parts, (x, _) = parts_of(layer), transformed_input(nodes, layer, x, unbatched=False)
    zero = nodes.constant("input_zero_point", torch.tensor(128, dtype=torch.uint8))
    codes = nodes.op("QuantizeLinear", x, nodes.constant("input_scale", parts.inputs.scale), zero)
    y = nodes.op("MatMulInteger", codes, nodes.constant("weight_codes", parts.weight.codes.T), zero)
    scale = nodes.op("Mul", one, nodes.constant("both_scales", parts.bias_step()))
    y = nodes.op("Mul", nodes.cast(y), scale)
    if parts.bias is not None:
        y = nodes.op("Add", y, nodes.constant("bias", parts.bias))
    return finished_output(nodes, layer, y, unbatched=False)
