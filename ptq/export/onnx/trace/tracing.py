"""Tracing a model to ONNX, with one placeholder node for each call of a quantized layer.

The tracer never sees the quantization. That makes it several times faster, and leaves the form
of the Q and DQ nodes to plain graph code.
"""

import gc
import io
import logging
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch import Tensor, nn

from ptq.errors import PtqError, cause
from ptq.execution.batches import Batch, call, device_of, forward, named_inputs, with_tensors
from ptq.execution.patching import left_as_it_was, patched
from ptq.export.onnx.dry_run import without_products
from ptq.export.onnx.graph import Call, graph_outputs, is_blocked
from ptq.export.onnx.interface import Interface
from ptq.export.onnx.trace.axes import Example
from ptq.export.onnx.trace.decomposition import for_onnx_export
from ptq.export.onnx.trace.fusing import FUSED_OPSET, rewrite_for_fusion
from ptq.export.onnx.trace.guards import traced_interface
from ptq.export.onnx.trace.shortcuts import shortcuts
from ptq.layers import QuantEmbedding, QuantLayer, quant_embeddings
from ptq.layers.attention import products_replaced
from ptq.models.graphs.reading import OPSET
from ptq.models.kv_cache import roundings_replaced

BLOCKED_OPSET = 21  # the first with int4, and with scales for groups
PLACEHOLDER_DOMAIN = "ptq"


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: nn.Module, batch: Batch, calls: Counter[str]) -> None:
        super().__init__()
        self.model = model
        # In a closure, out of sight of the tracer, which restores attributes and lifts tensors.
        self.state = lambda: (batch, calls)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        batch, calls = self.state()
        calls.clear()
        result = forward(self.model, with_tensors(batch, tensors))
        return tuple(graph_outputs(result, ()).values())


class Traced(NamedTuple):
    model: ir.Model
    calls: list[Call]
    """Every call of a layer, including those whose result goes unused."""
    interface: Interface


def trace(
    model: nn.Module, layers: Mapping[str, QuantLayer], example: Example, fused: bool = False
) -> Traced:
    """With `fused`, what lies between the layers is written as `fusing.py` has it."""
    batch = example.batch
    inputs = named_inputs(model, batch)
    with left_as_it_was(model), without_products(model):
        outputs = graph_outputs(call(model, batch), inputs)
    if not inputs or not outputs:
        raise PtqError(f"the model has no tensor {'outputs' if inputs else 'inputs'} to export")
    dynamic = tuple(
        {axis: torch.export.Dim.AUTO for axis, word in enumerate(shape) if isinstance(word, str)}
        for shape in example.shapes.values()
    )
    tensors = tuple(t.to(device_of(model), copy=True).contiguous() for t in inputs.values())
    calls: Counter[str] = Counter()
    placeholders: list[Any] = [(m, partial(_layer_call, m, n, calls)) for n, m in layers.items()]
    placeholders += [(m, partial(_lookup, m, name)) for name, m in quant_embeddings(model).items()]
    blocked = any(is_blocked(layer) for layer in layers.values())
    matmuls = products_replaced(model, partial(_matmul_call, calls))
    cache = roundings_replaced(model, partial(_rounding_call, calls))
    with (
        left_as_it_was(model),
        patched("forward", placeholders),
        matmuls,
        cache,
        _quiet_and_quick(),
    ):
        try:
            program: Any = torch.onnx.export(
                for_onnx_export(_Flat(model, batch, calls).eval(), tensors, (dynamic,)),
                tensors,
                dynamic_shapes=(dynamic,),
                opset_version=FUSED_OPSET if fused else BLOCKED_OPSET if blocked else OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
        except Exception as error:
            raise PtqError(
                f"PyTorch cannot export this model to ONNX: {cause(error.__cause__ or error)}"
            ) from error
    _tidy(program.model)
    interface, words = traced_interface(program.exported_program, example.shapes, inputs)
    _name_values(program.model.graph, interface, words, list(outputs))
    if fused:
        rewrite_for_fusion(program.model)
    made = [Call(name, i) for name, count in calls.items() for i in range(count)]
    return Traced(program.model, made, interface)


def placeholder(
    kind: str, x: Tensor, dtype: torch.dtype, shape: Sequence[int], **attributes: Any
) -> Tensor:
    """A node that reads `x`, for graph code to replace after tracing."""
    op = f"{PLACEHOLDER_DOMAIN}::{kind}"
    return torch.onnx.ops.symbolic(op, (x,), attributes, dtype=dtype, shape=shape, version=1)


def _layer_call(
    layer: QuantLayer, name: str, calls: Counter[str], input: Tensor, qop: bool | None = None
) -> Tensor:
    geometry = layer.geometry
    axis = input.dim() - 1 - geometry.spatial
    torch._check(input.shape[axis] == geometry.in_channels)
    spatial = geometry.output_sizes(input.shape[axis + 1 :])
    shape, number = [*input.shape[:axis], geometry.shape[0], *spatial], calls[name]
    calls[name] += 1
    attributes = {"layer": name, "call": number, "rank": input.dim()}
    return placeholder("Layer", input, layer.float_dtype, shape, **attributes)


def _matmul_call(calls: Counter[str], name: str, _: Any, __: str, a: Tensor, b: Tensor) -> Tensor:
    attributes: dict[str, Any] = {"matmul": name, "call": calls[name]}
    calls[name] += 1
    op, shape = f"{PLACEHOLDER_DOMAIN}::Product", [*a.shape[:2], b.shape[2]]
    return torch.onnx.ops.symbolic(op, (a, b), attributes, dtype=a.dtype, shape=shape, version=1)


def _rounding_call(calls: Counter[str], name: str, _: Any, x: Tensor) -> Tensor:
    calls[name] += 1
    return placeholder("Rounding", x, x.dtype, x.shape, rounding=name, call=calls[name] - 1)


def _lookup(embedding: QuantEmbedding, name: str, input: Tensor) -> Tensor:
    dtype, shape = embedding.float_dtype, [*input.shape, embedding.embedding_dim]
    return placeholder("Embedding", input, dtype, shape, embedding=name, rank=input.dim())


@contextmanager
def _quiet_and_quick() -> Iterator[None]:
    """Silence the tracer, which prints whole graphs when it fails and warnings when it does not.

    Also spare it the garbage collector, a stack trace for each node, and what `shortcuts` does.
    """
    config: Any = torch.fx.config
    disabled, collecting, sink = logging.root.manager.disable, gc.isenabled(), io.StringIO()
    no_traces = getattr(config, "do_not_emit_stack_traces", False)  # torch 2.11 has no such switch
    config.do_not_emit_stack_traces = True
    logging.disable(logging.CRITICAL)
    gc.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(sink),
            redirect_stderr(sink),
            shortcuts(),
        ):
            yield
    finally:
        logging.disable(disabled)
        config.do_not_emit_stack_traces = no_traces
        if collecting:
            gc.enable()


def _tidy(model: ir.Model) -> None:
    """Fold constants and drop dead nodes. The exporter's pattern rewrites are left out."""
    import onnxscript.optimizer  # slow to import, and only tracing needs it

    passes.InlinePass()(model)
    passes.RemoveUnusedNodesPass()(model)
    onnxscript.optimizer.fold_constants(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.OutputFixPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)  # it holds stack traces, with local paths
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.metadata_props.clear()


def _name_values(
    graph: ir.Graph, interface: Interface, words: Mapping[str, str], outputs: list[str]
) -> None:
    """Name the inputs, the outputs and the dynamic axes. `words` is by the tracer's own names."""
    names = [*interface.shapes, *outputs]
    inner = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*inner, *graph.initializers.values()):
        if value.name in names:
            value.name = f"{value.name}/value"
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name
    for value, shape in zip(graph.inputs, interface.shapes.values(), strict=True):
        value.shape = ir.Shape(shape)
    for value in inner:
        if value.shape is not None:
            dims = [d if isinstance(d, int) else words.get(str(d.value)) for d in value.shape]
            value.shape = ir.Shape(dims)
