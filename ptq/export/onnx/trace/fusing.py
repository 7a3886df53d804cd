"""Rewriting what lies between the layers into the forms that ONNX Runtime's CPU runs fastest.

This is for `server: onnxruntime`, and the lockstep check covers it. A model is traced at opset 23,
where attention is one node. ONNX Runtime has that opset only from 1.24 on, so its two new
operators are then written in other ways.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common as passes

from ptq.export.onnx.trace.fused_attention import fuse_spelled_out, rewrite_attention
from ptq.models.graphs.editing import add_before, replace_with, source

FUSED_OPSET, _OLDER_OPSET = 23, 21


def rewrite_for_fusion(model: ir.Model, is_traced: bool = True) -> None:
    """A source's own graph keeps its opset, and any operators that come with that."""
    if is_traced:
        rewrite_attention(model.graph)
        for node in [node for node in model.graph if node.op_type == "RMSNormalization"]:
            _spell_out_rms_norm(node)
        model.opset_imports[""] = _OLDER_OPSET
    else:
        fuse_spelled_out(model.graph)
    for node in model.graph:
        if node.outputs[0].dtype != ir.DataType.FLOAT:
            continue
        if node.op_type == "Mul" and (reciprocal := source(node.inputs[1], "Reciprocal")):
            # An RMS norm is fused only if it divides.
            node.op_type = "Div"
            node.replace_input_with(1, reciprocal.inputs[0])
        elif node.op_type in ("LayerNormalization", "ReduceMean") and (
            add := source(node.inputs[0], "Add")
        ):
            # An Add would be fused into SkipLayerNormalization, which is five times slower.
            add.op_type = "Sum"
    passes.RemoveUnusedNodesPass()(model)


def _spell_out_rms_norm(node: Any) -> None:
    op, (x, weight) = partial(add_before, node), node.inputs
    first = node.attributes.get_int("axis", -1)
    axes = range(first, 0 if first < 0 else len(x.shape))
    wide = op("Cast", x, to=ir.DataType.FLOAT)
    power = op("ReduceMean", op("Pow", wide, np.float32(2)), [*axes])
    size = op("Sqrt", op("Add", power, np.float32(node.attributes.get_float("epsilon", 1e-5))))
    replace_with(node, op("Mul", op("Cast", op("Div", wide, size), to=x.dtype), weight))
