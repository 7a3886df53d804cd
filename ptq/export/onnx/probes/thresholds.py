"""The numbers at which a model or its graph may start to behave differently: windows and chunks."""

import re
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from torch import nn

from ptq.export.onnx.graph import GUARD_TAG, LAYER_TAG

_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_ARITHMETIC = ("Add", "Sub", "Div", "Mod", "Min", "Max", "Clip", "Where", "Trilu")
_WINDOW = re.compile(r"window|chunk|max_distance|original_max_position|local_attention")


def in_graph(graph: ir.Graph) -> set[int]:
    """The whole numbers that the graph compares, or combines with sizes, positions or ids."""
    found: set[int] = set()
    for node in graph.all_nodes():
        if node.metadata_props.keys() & {GUARD_TAG, LAYER_TAG}:
            continue
        if node.op_type in (*_COMPARISONS, *_ARITHMETIC):
            for value in node.inputs:
                found.update(_numbers(value, floats=node.op_type in _COMPARISONS))
        elif node.op_type == "Slice" and _cuts_dynamic_axis(node):
            found.update(number for value in node.inputs[1:3] for number in _numbers(value))
    return found


def in_model(model: nn.Module) -> set[int]:
    """The settings of the model's modules and config that are named like a window or a chunk."""
    holders = {id(each): each for m in model.modules() for each in (m, getattr(m, "config", m))}
    settings = (getattr(holder, "__dict__", {}) for holder in holders.values())
    return {number for each in settings for number in _windows(each)}


def special_tokens(model: nn.Module) -> list[int]:
    settings = getattr(getattr(model, "config", None), "__dict__", {})
    return [n for key, n in settings.items() if key.endswith("token_id") and type(n) is int]


def _windows(settings: dict[Any, Any]) -> Iterator[int]:
    for key, value in settings.items():
        if type(value) is dict and not str(key).startswith("_"):
            yield from _windows(value)
        elif isinstance(key, str) and _WINDOW.search(key):
            values = value if isinstance(value, list | tuple) else [value]
            yield from (number for number in values if type(number) is int)


def _numbers(value: ir.Value | None, floats: bool = False) -> Iterator[int]:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is not None and tensor.size <= 4 and (floats or tensor.dtype.is_integer()):
        numbers = tensor.numpy().flatten().tolist()
        yield from (abs(int(number)) for number in numbers if abs(number) < 2**31 - 1)


def _cuts_dynamic_axis(node: ir.Node) -> bool:
    shape = node.inputs[0] and node.inputs[0].shape
    axes = node.inputs[3:4] and node.inputs[3] and ir.convenience.get_const_tensor(node.inputs[3])
    if not shape or not axes:
        return True
    chosen = (axis for axis in axes.numpy().flatten().tolist() if -len(shape) <= axis < len(shape))
    return any(shape.is_dynamic(axis) for axis in chosen)
