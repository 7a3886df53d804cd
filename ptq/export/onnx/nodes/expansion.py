"""Replacing each placeholder in a traced graph with the nodes of its layer."""

from collections import Counter
from functools import cache, partial
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
from torch import nn

from ptq.export.onnx.graph import Call
from ptq.export.onnx.nodes.attention import matmul_nodes
from ptq.export.onnx.nodes.builder import Nodes
from ptq.export.onnx.nodes.cache import rounding_nodes
from ptq.export.onnx.nodes.embedding import embedding_nodes
from ptq.export.onnx.nodes.integer import integer_layer, is_one_kernel, runtime_one
from ptq.export.onnx.nodes.qdq import choose_storage, fuses_exactly, qdq_layer
from ptq.export.onnx.nodes.qop import qop_layer
from ptq.export.onnx.nodes.softmax import expand_dynamic_softmaxes
from ptq.export.onnx.trace.experts import expand_marks
from ptq.export.onnx.trace.tracing import PLACEHOLDER_DOMAIN
from ptq.layers import quant_embeddings, quant_layers
from ptq.layers.attention import quant_matmuls
from ptq.layers.embedding import embedding_records
from ptq.models.kv_cache import cache_quantizers
from ptq.targets import OnnxTarget

_LONGEST_VECTOR = 2**14


def expand_placeholders(
    model: ir.Model, source: nn.Module, target: OnnxTarget, fused: bool
) -> set[Call]:
    """`model` was traced from `source`, with this `fused`. Returns the calls that it has."""
    layers = quant_layers(source)
    may_fuse = all(fuses_exactly(layer) for layer in layers.values())
    graph, calls = model.graph, set()
    one = cache(partial(runtime_one, graph))
    expand_marks(graph)
    placeholders = [n for n in graph if (n.domain, n.op_type) == (PLACEHOLDER_DOMAIN, "Layer")]
    uses = Counter(node.attributes["layer"].value for node in placeholders)
    for node in placeholders:
        attribute = {name: value.value for name, value in node.attributes.items()}
        call = Call(attribute["layer"], attribute["call"])
        layer, nodes, old = layers[call.layer], Nodes(graph, call, target), node.outputs[0]
        x: Any = node.inputs[0]
        if target.multiplies_codes:
            y = qop_layer(nodes, layer, x, attribute["rank"])
        elif fused and may_fuse and is_one_kernel(layer):
            y = integer_layer(nodes, layer, x, one())
        else:
            # A layer's calls share its constants, so their storage cannot differ.
            choose_storage(nodes, layer, x, may_be_unsigned=may_fuse and uses[call.layer] == 1)
            next_to_q = any(user.op_type not in ("Relu", "Add") for user in old.consumers())
            y = qdq_layer(nodes, layer, x, attribute["rank"], may_fuse, next_to_q)
        _replace(node, nodes, y)
        calls.add(call)
    calls |= _expand_attention(graph, source, target) | _expand_roundings(graph, source, target)
    _expand_embeddings(graph, source, target)
    if target.multiplies_codes:
        expand_dynamic_softmaxes(graph)
    model.opset_imports.pop(PLACEHOLDER_DOMAIN, None)
    if fused:  # with the same constants, ONNX Runtime quantizes the input of siblings only once
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        passes.DeduplicateInitializersPass(size_limit=_LONGEST_VECTOR)(model)
    return calls


def _expand_attention(graph: ir.Graph, source: nn.Module, target: OnnxTarget) -> set[Call]:
    matmuls, calls = quant_matmuls(source), set()
    for node in [n for n in graph if (n.domain, n.op_type) == (PLACEHOLDER_DOMAIN, "Product")]:
        call = Call(*(node.attributes[key].value for key in ("matmul", "call")))
        nodes = Nodes(graph, call, target)
        nodes.tags = call.matmul_tags()
        _replace(node, nodes, matmul_nodes(nodes, *matmuls[call.layer], *node.inputs))
        calls.add(call)
    return calls


def _expand_roundings(graph: ir.Graph, source: nn.Module, target: OnnxTarget) -> set[Call]:
    quantizers, calls = cache_quantizers(source), set()
    for node in [n for n in graph if (n.domain, n.op_type) == (PLACEHOLDER_DOMAIN, "Rounding")]:
        call = Call(*(node.attributes[key].value for key in ("rounding", "call")))
        nodes, (owner, _, operand) = Nodes(graph, call, target), call.layer.rpartition(".")
        nodes.tags = call.rounding_tags()
        x: Any = node.inputs[0]
        scale = quantizers[owner].get_buffer(f"{operand}_scale")
        _replace(node, nodes, rounding_nodes(nodes, x, scale, node.outputs[0].dtype))
        calls.add(call)
    return calls


def _expand_embeddings(graph: ir.Graph, source: nn.Module, target: OnnxTarget) -> None:
    embeddings, records = quant_embeddings(source), embedding_records(source)
    counts: Counter[str] = Counter()
    for node in [node for node in graph if node.domain == PLACEHOLDER_DOMAIN]:
        name, rank = (node.attributes[key].value for key in ("embedding", "rank"))
        nodes = Nodes(graph, Call(name, counts[name]), target, records[name].tied_to or name)
        counts[name] += 1
        ids: Any = node.inputs[0]
        _replace(node, nodes, embedding_nodes(nodes, embeddings[name], ids, rank))


def _replace(placeholder: ir.Node, nodes: Nodes, y: ir.Value) -> None:
    if not (old := placeholder.outputs[0]).is_graph_output():
        old.name = f"{nodes.call.prefix}/output"
    replace = ir.convenience.replace_nodes_and_values
    replace(nodes.graph, placeholder, [placeholder], nodes.made, [old], [y])
