"""Checking that the nodes of a finished graph keep the rules of its target."""

import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from ptq.export.onnx.graph import LAYER_TAG, PRODUCTS
from ptq.numerics.formats import FORMATS
from ptq.targets import Feature, OnnxTarget

_TYPES = {
    ir.DataType.FLOAT8E4M3FNUZ: "e4m3fnuz",
    ir.DataType.FLOAT8E4M3FN: "e4m3fn",
    ir.DataType.FLOAT8E5M2: "e5m2",
    ir.DataType.FLOAT8E5M2FNUZ: "e5m2fnuz",
    ir.DataType.INT8: "int8",
    ir.DataType.UINT8: "uint8",
    ir.DataType.INT4: "int4",
}
_KEEP_THE_RANGE = ("Max", "Cast", "Slice", "Gather", "Transpose", "Reshape", "Unsqueeze", "Pad")


def broken_rules(graph: ir.Graph, target: OnnxTarget) -> Iterator[tuple[ir.Node, str]]:
    first_type = None
    for node in graph:
        if node.domain:
            if node.domain not in target.domains:
                yield node, f"it is not a standard operator, and {target.title} does not have it"
        elif node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            if problem := _quantizer_problem(node, target) or _input_problem(node, target):
                yield node, problem
            first_type = first_type or _type_of(node)
            if not target.mixes_in_a_graph and _type_of(node) != first_type:
                yield node, f"it is {_type_of(node)} in a graph of {first_type}"
        elif node.op_type == "Pad" and LAYER_TAG in node.metadata_props:
            if (mode := node.attributes.get_string("mode", "constant")) not in target.pad_modes:
                yield node, f"{target.name} has no {mode} padding"
        elif node.op_type in PRODUCTS and (problem := _product_problem(node, target)):
            yield node, problem


def _type_of(node: ir.Node) -> str | None:
    zero = node.inputs[2] if len(node.inputs) > 2 else None
    return None if zero is None or zero.const_value is None else _TYPES.get(zero.const_value.dtype)


def _quantizer_problem(node: ir.Node, target: OnnxTarget) -> str | None:
    constants = [v.const_value for v in node.inputs[1:] if v and v.const_value is not None]
    if len(constants) != 2:
        return "its scale and zero point have to be explicit constants"
    scale, zero = (constant.numpy().astype("float32") for constant in constants)
    if _type_of(node) not in target.types:
        return f"{target.name} has no {_type_of(node) or constants[1].dtype}"
    may_be_negative = _type_of(node) == "int4" and Feature.SIGNED_SCALES in target.accepts
    if not ((abs(scale) if may_be_negative else scale) > 0).all():
        return "its scale has to be positive"
    if zero.any() and Feature.ZERO_POINT not in target.accepts:
        return "its zero point has to be 0"
    x = node.inputs[0]
    if scale.ndim and not (x and x.is_initializer()):
        return "an activation has one scale"
    return None


def _input_problem(node: ir.Node, target: OnnxTarget) -> str | None:
    """What may stand in front of a Q."""
    x = node.inputs[0]
    if node.op_type != "QuantizeLinear" or x is None:
        return None
    source = x.producer()
    if source and source.op_type == "Clip" and _type_of(node) not in ("int8", "uint8"):
        return "ONNX Runtime cannot load a Clip right in front of an FP8 quantizer"
    if target.rounds_shared_inputs and any(n.op_type != node.op_type for n in x.consumers()):
        return f"{target.name} may hand its input's other readers the rounded value"
    if target.multiplies_codes and not _is_in_range(node):
        return f"it does not saturate in {target.name}, so it needs a Clip to its range"
    return None


def _is_in_range(quantizer: ir.Node) -> bool:
    """Whether the graph shows that a Q's input is clipped to its range, or is codes already."""

    def number(value: ir.Value | None) -> float:
        constant = value and value.const_value
        return constant.numpy().item() if constant and constant.size == 1 else math.nan

    source: Any = quantizer.inputs[0].producer()  # type: ignore[union-attr]
    while source and source.op_type in _KEEP_THE_RANGE:
        source = source.inputs[0].producer()
    if source is None or source.op_type != "Clip" or len(source.inputs) != 3:
        return source is not None and source.op_type == "QuantizeLinear"
    fmt, step = FORMATS[str(_type_of(quantizer))], number(quantizer.inputs[1]) * 1.001
    low, high = map(number, source.inputs[1:])
    return fmt.lowest * step <= low and high <= fmt.largest * step


def _product_problem(node: ir.Node, target: OnnxTarget) -> str | None:
    x, weight = (value and value.producer() for value in node.inputs[:2])
    if not (weight and weight.op_type == "DequantizeLinear"):
        return None
    codes, scale = weight.inputs[:2]
    if not (codes and codes.is_initializer()):
        return None
    if not (x and x.op_type == "DequantizeLinear"):
        if Feature.FLOAT_INPUTS in target.accepts:  # lockstep finds an input wrongly left in float
            return None
        return "both operands have to come from a DequantizeLinear"
    if _type_of(x) != _type_of(weight) and Feature.MIXED_FORMATS not in target.accepts:
        return "its operands have to be of one type"
    per_channel = scale and scale.const_value is not None and len(scale.const_value.shape) > 0
    if per_channel and weight.attributes.get_int("axis", 1) != int(node.op_type != "Conv"):
        return "a weight's scales have to lie along its output channels"
    return None
