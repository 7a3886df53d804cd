"""Rewriting what lies between the layers into the forms that ONNX Runtime's CPU runs fastest.

This is for `server: onnxruntime`. The graph is traced at opset 23, where attention and Gelu are
single operators. Every rewrite keeps to standard operators, and the lockstep check covers it.
"""

from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common as passes

_HEADS_FIRST = [0, 2, 1, 3]
_END = np.iinfo(np.int64).max


def rewrite_for_fusion(model: ir.Model) -> None:
    graph = model.graph
    additive = cache(partial(_additive, graph))  # the blocks share one mask
    for node in list(graph):
        if node.op_type == "Attention" and all(v and v.shape for v in node.inputs[:3]):
            _fit_mask(node, additive)
            _share_heads(node)
            _leave_heads_in_place(node)
        elif node.outputs[0].dtype != ir.DataType.FLOAT:
            continue
        elif node.op_type == "Mul" and (reciprocal := _source(node.inputs[1], "Reciprocal")):
            # An RMS norm is fused only if it divides.
            node.op_type = "Div"
            node.replace_input_with(1, reciprocal.inputs[0])
        elif node.op_type == "LayerNormalization" and (add := _source(node.inputs[0], "Add")):
            # An Add would be fused into SkipLayerNormalization, which is five times slower.
            add.op_type = "Sum"
    passes.RemoveUnusedNodesPass()(model)


def _source(value: Any, op_type: str) -> Any:
    """The node that makes `value`, if it is of this type. Slices that cut nothing are skipped."""
    node = value.producer()
    while node and node.op_type == "Slice" and _keeps_all(node):
        node = node.inputs[0].producer()
    return node if node and node.op_type == op_type and not node.domain else None


def _keeps_all(node: ir.Node) -> bool:
    start, end, *rest = map(_numbers, node.inputs[1:])
    return (start, end) == ([0], [_END]) and rest[1:] in ([], [[1]])


def _numbers(value: ir.Value | None) -> Any:
    return value and value.const_value and value.const_value.numpy().flatten().tolist()


def add_before(node: ir.Node, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
    """Add a node in front of `node`. An input that is not a value becomes a constant."""
    values = [
        x if isinstance(x, ir.Value) else add_before(node, "Constant", value=ir.tensor(np.array(x)))
        for x in inputs
    ]
    node.prepend(new := ir.node(op_type, values, attributes))
    return new.outputs[0]


def _additive(graph: ir.Graph, mask: ir.Value, dtype: ir.DataType) -> ir.Value:
    """A boolean mask as one to add. It is finite, so that a row of padding gives no NaN."""
    first = next(node for node in graph if mask in node.inputs)
    zero, lowest = (np.array(number, dtype.numpy()) for number in (0, dtype.min))
    return add_before(first, "Where", mask, zero, lowest)


def _fit_mask(node: Any, additive: Any) -> None:
    """ONNX Runtime does not broadcast a mask along the queries or the keys."""
    if len(node.inputs) < 4 or (mask := node.inputs[3]) is None:
        return
    query, key = node.inputs[:2]
    broadcasts = not mask.shape or len(mask.shape) < 2 or 1 in list(mask.shape)[-2:]
    mask = additive(mask, query.dtype) if mask.dtype == ir.DataType.BOOL else mask
    if broadcasts:
        lengths = [add_before(node, "Shape", x, start=2, end=3) for x in (query, key)]
        mask = add_before(node, "Expand", mask, add_before(node, "Concat", *lengths, axis=0))
    node.replace_input_with(3, mask)


def _share_heads(node: Any) -> None:
    """Attention repeats grouped keys and values by itself, with no copy."""
    key, value = map(_unrepeated, node.inputs[1:3])
    if key is not None and value is not None and key.shape[1] == value.shape[1]:
        node.replace_input_with(1, key)
        node.replace_input_with(2, value)


def _unrepeated(heads: Any) -> Any:
    """The value whose heads are each repeated, in place, to give `heads`. None if there is none."""
    reshape = _source(heads, "Reshape")
    expand = reshape and _source(reshape.inputs[0], "Expand")
    unsqueeze = expand and _source(expand.inputs[0], "Unsqueeze")
    if not unsqueeze or _numbers(unsqueeze.inputs[1]) != [2]:
        return None
    few, spread = unsqueeze.inputs[0], expand.outputs[0].shape
    if not (few.shape and spread and len(few.shape) == 4 and len(spread) == 5):
        return None
    groups, repeats = spread[1], spread[2]
    fits = isinstance(groups, int) and isinstance(repeats, int) and few.shape[1] == groups
    fits = fits and (heads.shape[1], heads.shape[3]) == (groups * repeats, few.shape[3])
    return few if fits and few.shape[0] == heads.shape[0] else None


def _leave_heads_in_place(node: Any) -> None:
    """Give Attention [batch, tokens, channels], if its inputs were transposed just for it."""
    moves = [_source(value, "Transpose") for value in node.inputs[:3]]
    shapes = [value.shape for value in node.inputs[:3]]
    if not all(m and list(m.attributes.get_ints("perm", ())) == _HEADS_FIRST for m in moves):
        return
    if not all(isinstance(shape[axis], int) for shape in shapes for axis in (1, 3)):
        return
    flat = [
        _joined_heads(node, move.inputs[0], shape[1] * shape[3])
        for move, shape in zip(moves, shapes, strict=True)
    ]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    attributes |= {"q_num_heads": shapes[0][1], "kv_num_heads": shapes[1][1]}
    y = add_before(node, "Attention", *flat, *filter(None, node.inputs[3:4]), **attributes)
    y = add_before(node, "Reshape", y, [0, 0, shapes[0][1], shapes[2][3]])
    # The model's own Transpose comes next, and ONNX Runtime cancels the two.
    node.op_type = "Transpose"
    node.attributes.clear()
    node.attributes.add(ir.AttrInt64s("perm", _HEADS_FIRST))
    node.resize_inputs(1)
    node.resize_outputs(1)
    node.replace_input_with(0, y)


def _joined_heads(node: ir.Node, heads: Any, channels: int) -> ir.Value:
    """[batch, tokens, heads, size] as [batch, tokens, channels], which it was mostly made from."""
    split = _source(heads, "Reshape")
    whole = split and split.inputs[0]
    if whole and whole.shape and heads.shape and len(whole.shape) == 3:
        batch, _, width = whole.shape
        if width == channels and batch == heads.shape[0] and not whole.shape.is_unknown_dim(0):
            return whole
    return add_before(node, "Reshape", heads, [0, 0, channels])
