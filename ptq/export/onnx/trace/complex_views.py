"""Rewriting the one complex operator in rotary embeddings that the ONNX exporter lacks.

Llama 4 and DeepSeek V2 rotate with complex numbers. The exporter stores those as pairs of reals,
and translates the arithmetic on them, but has no `unsqueeze`.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

aten = torch.ops.aten


def unsqueeze_as_reals(module: GraphModule) -> None:
    """Let each `unsqueeze` of a complex tensor work on its pairs of reals instead."""
    graph = module.graph

    def added(op: Any, x: Node, *more: int) -> Node:
        node = graph.call_function(op, (x, *more))
        node.meta = x.meta | {"val": op(x.meta["val"], *more)}
        return node

    for old in graph.find_nodes(op="call_function", target=aten.unsqueeze.default):
        if old.meta["val"].is_complex():
            x, axis = old.args
            with graph.inserting_before(old):
                pairs = added(aten.view_as_real.default, x)
                pairs = added(aten.unsqueeze.default, pairs, axis % old.meta["val"].dim())
            old.target, old.args = aten.view_as_complex.default, (pairs,)
    module.recompile()
