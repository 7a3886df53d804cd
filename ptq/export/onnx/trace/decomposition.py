"""Sparing PyTorch's ONNX exporter its decomposition, which traces the graph three more times.

That is half of its time, and most language models need it only for a cast and a logical and.
The exporter takes a traced program, and asks that program to decompose itself. Ours declines where
it can. If a later PyTorch stops asking, the export is only slower.
"""

from collections.abc import Container
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config as shape_config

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


class _RarelyDecomposed(ExportedProgram):
    def run_decompositions(self, decomp_table: Any = None, *args: Any, **kwargs: Any) -> Any:
        calls = [node for node in self.graph.nodes if node.op == "call_function"]
        if decomp_table is None or not all(_is_ready(node, decomp_table) for node in calls):
            program = super().run_decompositions(decomp_table, *args, **kwargs)
        else:
            program = self
            for node in calls:
                _as_decomposed(node)
        _unsqueeze_as_reals(program.graph_module)
        _join_in_one_dtype(program.graph_module)
        return program


def _as_decomposed(node: Node) -> None:
    """Rewrite a cast or a logical and as decomposition would."""
    if node.target is aten.__and__.Tensor:
        node.target = aten.bitwise_and.Tensor
    elif getattr(node.target, "overloadpacket", None) is aten.to:
        node.target, node.args = aten._to_copy.default, node.args[:1]
        node.kwargs = {"dtype": node.meta["val"].dtype}


def for_onnx_export(model: nn.Module, inputs: tuple[Tensor, ...], dynamic_shapes: Any) -> Any:
    """The traced program; or the model itself, where the exporter's own tracing can do more.

    That keeps a recurrent layer's length dynamic, and has a second tracer to try if one fails.
    """
    if not any(isinstance(module, nn.RNNBase) for module in model.modules()):
        with suppress(Exception), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            traced = torch.export.export(
                model,
                inputs,
                dynamic_shapes=dynamic_shapes,
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
            traced.__class__ = _RarelyDecomposed  # a new program would copy and check the graph
            return traced
    return model


def _is_ready(node: Node, table: Container[Any]) -> bool:
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):  # arithmetic on sizes, or a nested graph
        return not isinstance(target, torch._ops.HigherOrderOperator)
    if target.overloadpacket is aten.to or target is aten.__and__.Tensor:
        return True
    aliases = any(result.alias_info for result in target._schema.returns)
    unusual = target._schema.is_mutable or torch.Tag.maybe_aliasing_or_mutating in target.tags
    return not (target in table or unusual or (aliases and target.overloadpacket not in _VIEWS))


def _join_in_one_dtype(module: GraphModule) -> None:
    """Cast the parts of each concatenation to its result's dtype, which ONNX does not do itself.

    In half precision, SDXL joins its text's embedding to a float32 one of the picture's size.
    """
    graph, joins = module.graph, (aten.cat, aten.concat, aten.concatenate, aten.stack)
    for join in [n for n in graph.nodes if getattr(n.target, "overloadpacket", None) in joins]:
        dtype = join.meta["val"].dtype
        for part in [
            each for each in dict.fromkeys(join.args[0]) if each.meta["val"].dtype != dtype
        ]:
            with graph.inserting_before(join):
                cast = graph.call_function(aten._to_copy.default, (part,), {"dtype": dtype})
            cast.meta = part.meta | {"val": part.meta["val"].to(dtype)}
            join.replace_input_with(part, cast)


def _unsqueeze_as_reals(module: GraphModule) -> None:
    """Let each `unsqueeze` of a complex tensor work on its pairs of reals instead.

    Llama 4 and DeepSeek V2 rotate with complex numbers. The exporter stores those as pairs of
    reals, and translates the arithmetic on them, but has no `unsqueeze`.
    """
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
