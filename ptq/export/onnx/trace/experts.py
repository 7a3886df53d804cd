"""Tracing a mixture of experts into nodes that route any input, not only the example.

PyTorch runs just the experts that got a token, which is a branch on the data. Here every expert is
traced, in one of two forms:

    gathered:  NonZero, Gather, the expert, ScatterND. An expert computes only its own tokens.
    dense:     every expert computes a row for each token, and a Where keeps its own. All shapes
               follow from the inputs' shapes, as the targets that compile a graph need.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ptq.execution.patching import patched
from ptq.export.onnx.graph import Call
from ptq.export.onnx.trace.tracing import OPSET, PLACEHOLDER_DOMAIN, placeholder
from ptq.layers import swap_layers
from ptq.layers.experts import Experts, Routes, experts_in
from ptq.layers.rewrites import rewritten
from ptq.targets import OnnxTarget

_MARK = "Mark"


@contextmanager
def experts_traceable(model: nn.Module, target: OnnxTarget) -> Iterator[None]:
    """While this is open, the tracer sees every expert of the model, quantized or not."""
    stand_ins, gathers = rewritten(model, accepts=()), target.gathers_tokens
    swap_layers(model, stand_ins)
    try:
        modules = experts_in(model).items()
        with patched("forward", [(m, partial(_forward, m, name, gathers)) for name, m in modules]):
            yield
    finally:
        swap_layers(model, {new: old for old, new in stand_ins.items()})


def expand_marks(graph: ir.Graph) -> None:
    """Turn the placeholder of each marked value into an Identity, tagged for the checks to find."""
    counts: Counter[tuple[str, str]] = Counter()
    for node in graph:
        if (node.domain, node.op_type) == (PLACEHOLDER_DOMAIN, _MARK):
            name, role = (node.attributes.pop(key).as_string() for key in ("experts", "role"))
            call = Call(name, counts[name, role])
            counts[name, role] += 1
            node.domain, node.op_type, node.version = "", "Identity", None
            node.metadata_props.update(call.experts_tags(role))
            if not node.outputs[0].is_graph_output():
                node.outputs[0].name = f"{call.prefix}/{role}"


def _forward(experts: Experts, name: str, gathers: bool, *args: Any, **kwargs: Any) -> Tensor:
    if not torch.compiler.is_exporting():
        return Experts.forward(experts, *args, **kwargs)

    def marked(role: str, x: Tensor) -> Tensor:
        return placeholder(_MARK, x, x.dtype, x.shape, experts=name, role=role)

    given = [marked(f"argument_{i}", x) for i, x in enumerate(experts.arguments(*args, **kwargs))]
    routes = experts.routes(*given)
    routes = routes._replace(chosen=marked("chosen", routes.chosen))
    added = _gathered if gathers else _dense
    total = routes.inputs.new_zeros(routes.chosen.shape[1], experts.width)
    if routes.shares is None:  # the model adds up the outputs of presorted experts itself
        total = torch.cat([added(experts, routes, i, total) for i in range(experts.num_experts)])
    else:
        for index in range(experts.num_experts):
            total = added(experts, routes, index, total)
    return marked("output", total)


def _gathered(experts: Experts, routes: Routes, index: int, total: Tensor) -> Tensor:
    """`total` plus one expert's output, computed on its own tokens only."""
    places = routes.chosen[index].nonzero()
    tokens = places.select(1, 0)
    y = experts.expert(index, routes.input_of(index).index_select(0, tokens))
    if routes.shares is not None:
        y = y * routes.shares[index].unsqueeze(1).index_select(0, tokens)
    # ScatterND can add too, but not in float16 in ONNX Runtime.
    operands = [total, places, total.index_select(0, tokens) + y.to(total.dtype)]
    return torch.onnx.ops.symbolic(
        "ScatterND", operands, dtype=total.dtype, shape=total.shape, version=OPSET
    )


def _dense(experts: Experts, routes: Routes, index: int, total: Tensor) -> Tensor:
    """`total` plus one expert's output, computed on as many rows as there are tokens.

    The rows of other experts' tokens repeat one of its own. Zeros would change a dynamic scale that
    covers the whole tensor, since a shift or a bias moves them away from zero.
    """
    chosen = routes.chosen[index]
    every = torch.arange(chosen.shape[0], device=chosen.device)
    tokens = torch.where(chosen, every, chosen.float().argmax(dim=0))
    y = experts.expert(index, routes.input_of(index).index_select(0, tokens))
    if routes.shares is not None:
        y = y * routes.shares[index].unsqueeze(1)
    return torch.where(chosen.unsqueeze(1), total + y.to(total.dtype), total)
