"""Sparing PyTorch's ONNX exporter its decomposition, which traces the graph three more times.

That is half of its time, and most language models need it only for a cast and a logical and.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.fx import Node

aten = torch.ops.aten
# Decomposition also rewrites operators that return a view. These export well as they are.
_VIEWS = {
    aten.alias,
    aten.contiguous,
    aten.expand,
    aten.reshape,
    aten.select,
    aten.slice,
    aten.transpose,
    aten.unsqueeze,
    aten.view,
}


@contextmanager
def decomposing_only_if_needed() -> Iterator[None]:
    decompose = ExportedProgram.run_decompositions

    def run(program: ExportedProgram, table: Any = None, *args: Any, **kwargs: Any) -> Any:
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        if table is None or not all(_is_ready(node, table) for node in calls):
            return decompose(program, table, *args, **kwargs)
        for node in calls:
            if node.target is aten.__and__.Tensor:
                node.target = aten.bitwise_and.Tensor
            elif getattr(node.target, "overloadpacket", None) is aten.to:
                node.target, node.args = aten._to_copy.default, node.args[:1]
                node.kwargs = {"dtype": node.meta["val"].dtype}
        return program

    with patch.object(ExportedProgram, "run_decompositions", run):
        yield


def _is_ready(node: Node, table: Container[Any]) -> bool:
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):  # arithmetic on sizes, or a nested graph
        return not isinstance(target, torch._ops.HigherOrderOperator)
    if target.overloadpacket is aten.to or target is aten.__and__.Tensor:
        return True
    aliases = any(result.alias_info for result in target._schema.returns)
    unusual = target._schema.is_mutable or torch.Tag.maybe_aliasing_or_mutating in target.tags
    return not (target in table or unusual or (aliases and target.overloadpacket not in _VIEWS))
