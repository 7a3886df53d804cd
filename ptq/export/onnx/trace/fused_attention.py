"""Attention in the forms that ONNX Runtime's CPU runs fastest, from release 1.20 on.

Where the heads are only a view of the projections, as in an encoder, that is its own operator
MultiHeadAttention. Elsewhere it is two matmuls, with keys that several heads share never copied.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ptq.models.graphs.editing import add_before, numbers, replace_with, source

DOMAIN = "com.microsoft"
_HEADS_FIRST, _HEADS_FIRST_TOKENS_LAST = [0, 2, 1, 3], [0, 2, 3, 1]


def rewrite_attention(graph: ir.Graph) -> None:
    """Replace each Attention node of opset 23. Its operands are [batch, heads, tokens, width]."""
    additive = cache(partial(_additive, graph))  # the blocks share one mask
    for node in [node for node in graph if node.op_type == "Attention"]:
        operands: Any = node.inputs[:3]
        mask, dtype = [*node.inputs, None][3], operands[0].dtype
        if mask is not None and mask.dtype == ir.DataType.BOOL:
            mask = additive(mask, dtype)
        if node.attributes.get_int("is_causal", 0):
            mask = _causal_mask(node, dtype)
        scale = node.attributes.get_float("scale", 0) or operands[0].shape[3] ** -0.5
        by_token = [_untransposed(value, _HEADS_FIRST) for value in operands]
        y = _as_one_kernel(node, by_token, mask, scale) or _as_matmuls(node, mask, scale)
        replace_with(node, y)


def fuse_spelled_out(graph: ir.Graph) -> None:
    """Find softmax(Q Kᵀ · scale + mask) V in a source's own graph, and make it one kernel."""
    for last in [node for node in graph if (node.domain, node.op_type) == ("", "MatMul")]:
        softmax = source(last.inputs[0], "Softmax")
        if not softmax or softmax.attributes.get_int("axis", -1) not in (-1, 3):
            continue
        add = source(softmax.inputs[0], "Add")
        scores, mask = add.inputs if add else (softmax.inputs[0], None)
        scores, scale = _unscaled(scores)
        if first := source(scores, "MatMul"):
            (query, of_query), (key, of_key) = map(_unscaled, first.inputs)
            orders = (_HEADS_FIRST, _HEADS_FIRST_TOKENS_LAST, _HEADS_FIRST)
            by_token = [*map(_untransposed, (query, key, last.inputs[1]), orders)]
            if y := _as_one_kernel(last, by_token, mask, scale * of_query * of_key):
                replace_with(last, y)


def _unscaled(value: Any) -> tuple[Any, float]:
    """The value before any multiplication by one number, and that number."""
    node = source(value, "Mul") or source(value, "Div")
    if node and len(factor := list(numbers(node.inputs[1]) or [])) == 1 and factor[0]:
        return node.inputs[0], factor[0] if node.op_type == "Mul" else 1 / factor[0]
    return value, 1.0


def _untransposed(value: Any, order: Sequence[int]) -> Any:
    """The [batch, tokens, heads, width] value of fixed heads that was transposed so, or None."""
    move = source(value, "Transpose")
    x = move.inputs[0] if move and list(move.attributes.get_ints("perm", ())) == order else None
    return x if x and x.shape and all(isinstance(size, int) for size in x.shape[2:]) else None


def _as_one_kernel(node: Any, by_token: list[Any], mask: Any, scale: float) -> ir.Value | None:
    """None unless each of the three operands has its heads in place, and as many as the others."""
    if None in by_token or len({value.shape[2] for value in by_token}) > 1:
        return None
    op, (heads, width) = partial(add_before, node), by_token[2].shape[2:]
    flat = [op("Reshape", x, [0, 0, x.shape[2] * x.shape[3]]) for x in by_token]
    node.graph.opset_imports[DOMAIN] = 1

    def kernel(*bias: ir.Value) -> ir.Node:
        inputs = [*flat, None, None, *bias] if bias else flat
        attributes = {"num_heads": heads, "scale": float(scale)}
        made = ir.node("MultiHeadAttention", inputs, attributes, domain=DOMAIN)
        made.outputs[0].dtype = node.outputs[0].dtype
        return made

    if mask is None:
        node.prepend(made := kernel())
        y = made.outputs[0]
    else:  # with no mask the kernel is a sixth faster, and a text alone has no padding to hide
        lengths = [op("Shape", x, start=1, end=2) for x in flat[:2]]
        spread = ir.node("Expand", [mask, op("Concat", [1, 1], *lengths, axis=0)])
        hides_some = op("Cast", op("ReduceMax", op("Abs", mask), keepdims=0), to=ir.DataType.BOOL)
        masked, plain = _branch(spread, kernel(*spread.outputs)), _branch(kernel())
        y = op("If", hides_some, then_branch=masked, else_branch=plain)
    y.dtype, y.shape = node.outputs[0].dtype, ir.Shape([None, None, heads * width])
    # The model's own Transpose comes next, and ONNX Runtime cancels the two.
    return op("Transpose", op("Reshape", y, [0, 0, heads, width]), perm=_HEADS_FIRST)


def _branch(*nodes: ir.Node) -> ir.Graph:
    return ir.Graph([], nodes[-1].outputs, nodes=nodes, name="attention")


def _as_matmuls(node: Any, mask: Any, scale: float) -> ir.Value:
    """The queries of the heads that share a key are multiplied as one longer sequence."""
    op, (query, key, value) = partial(add_before, node), node.inputs[:3]
    few_keys, few_values = _unrepeated(key), _unrepeated(value)
    if few_keys and few_values and few_keys.shape[1] == few_values.shape[1]:
        key, value = few_keys, few_values
    heads, groups = query.shape[1], key.shape[1]

    def with_heads(x: ir.Value, count: int) -> ir.Value:
        return x if heads == groups else op("Reshape", x, [0, count, -1, 0])

    scores = op("MatMul", with_heads(query, groups), op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = with_heads(op("Mul", scores, np.array(scale, query.dtype.numpy())), heads)
    weights = op("Softmax", scores if mask is None else op("Add", scores, mask))
    return with_heads(op("MatMul", with_heads(weights, groups), value), heads)


def _additive(graph: ir.Graph, mask: ir.Value, dtype: ir.DataType) -> ir.Value:
    """A boolean mask as one to add. It is finite, so that a row of padding gives no NaN."""
    first = next(node for node in graph if mask in node.inputs)
    zero, lowest = (np.array(number, dtype.numpy()) for number in (0, dtype.min))
    return add_before(first, "Where", mask, zero, lowest)


def _causal_mask(node: Any, dtype: ir.DataType) -> ir.Value:
    op = partial(add_before, node)
    lengths = op("Concat", *(op("Shape", x, start=2, end=3) for x in node.inputs[:2]), axis=0)
    return op("Trilu", op("Expand", np.array(dtype.min, dtype.numpy()), lengths), 1)


def _unrepeated(heads: Any) -> Any:
    """The value whose heads are each repeated, in place, to give `heads`. None if there is none."""
    reshape = source(heads, "Reshape")
    expand = reshape and source(reshape.inputs[0], "Expand")
    unsqueeze = expand and source(expand.inputs[0], "Unsqueeze")
    if not unsqueeze or numbers(unsqueeze.inputs[1]) != [2]:
        return None
    few, spread = unsqueeze.inputs[0], expand.outputs[0].shape
    if not (few.shape and spread and len(few.shape) == 4 and len(spread) == 5):
        return None
    groups, repeats = spread[1], spread[2]
    fits = isinstance(groups, int) and isinstance(repeats, int) and few.shape[1] == groups
    fits = fits and (heads.shape[1], heads.shape[3]) == (groups * repeats, few.shape[3])
    return few if fits and few.shape[0] == heads.shape[0] else None
