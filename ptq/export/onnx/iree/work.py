"""Counting a graph's multiply-adds, by the instructions that they run on."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import onnx

from ptq.equivalence.verdict import Work
from ptq.execution.batches import named_inputs
from ptq.execution.onnx_session import Runtime, Session
from ptq.export.onnx.graph import PRODUCTS, Graph, float_type
from ptq.export.onnx.interface import Sizes
from ptq.export.onnx.probes.calls import Depth, Probe, Probes
from ptq.layers import QuantLayer
from ptq.models.past import PAST

_COUNTED = (*PRODUCTS, "Gemm", "Einsum", "RNN", "GRU", "LSTM")
_PROMPT_LENGTHS = (128, 32, 8)  # the first that the model takes

Shapes = Mapping[str | None, list[int]]


def work_of(
    layers: Mapping[str, QuantLayer], graph: Graph, probes: Probes, instructions: Mapping[str, str]
) -> dict[str, Work]:
    """`instructions` has `fp8` or `int8` for each product that uses them, by its output's name."""
    nodes = [node for node in graph.nodes if node.op_type in _COUNTED]
    sites = {site: layers[call.layer] for call, site in graph.sites.items()}
    in_layers = {node for site in sites for node in site.products}
    matmuls = graph.matmuls.values()
    in_layers |= {matmul.product for matmul in matmuls}
    others = [node for node in nodes if node not in in_layers]
    values = (value for node in others for value in (*node.inputs[:3], *node.outputs[:1]) if value)
    names = {str(value.name) for value in values} | {site.output for site in sites}
    names |= {name for each in matmuls for name in (str(each.inputs[0].name), each.output)}
    session, work = _session_of_shapes(graph, names), {}
    for kind, probe in _calls(graph, probes):
        inputs = named_inputs(probes.model, probe.batch)
        found = session.run(inputs)
        shapes: Shapes = {name: found[f"{name}/sizes"].tolist() for name in names}
        counts: Counter[str] = Counter()
        for site, layer in sites.items():  # by the output, so that rows of padding do not count
            count = prod(shapes[site.output]) * prod(layer.geometry.shape[1:])
            count //= prod(layer.geometry.stride) if layer.geometry.cropping else 1
            for node in site.products:
                part = instructions.get(str(node.outputs[0].name), "other quantized layers")
                counts[part] += count // len(site.products)
        for matmul in matmuls:
            part = instructions.get(str(matmul.product.outputs[0].name), "other quantized layers")
            counts[part] += prod(shapes[matmul.output]) * shapes[matmul.inputs[0].name][-1]
        for node in others:
            part = instructions.get(str(node.outputs[0].name)) or _float_part(node, shapes)
            counts[part] += _multiply_adds(node, shapes)
        sizes = graph.interface.sizes_of({name: tuple(t.shape) for name, t in inputs.items()})
        free = {word: sizes[word] for word in graph.interface.free_axes}
        work[kind] = Work(free, dict(counts.most_common()))
    return work


def _calls(graph: Graph, probes: Probes) -> Iterator[tuple[str, Probe]]:
    """A prompt and the step after it, for a graph with a past. Else a call like the user's."""
    if not graph.has_past:
        yield "call", next(probes.given())
        return
    shapes = graph.interface.shapes
    axes = (*shapes["input_ids"], shapes[f"{PAST}.0.key"][2])

    def at(*sizes: int) -> Sizes:
        wanted = {word: n for word, n in zip(axes, sizes, strict=True) if isinstance(word, str)}
        return graph.interface.nearest(wanted)

    for length in _PROMPT_LENGTHS:
        sizes = {"prompt": at(1, length, 0), "step": at(1, 1, length)}
        if sizes["prompt"] == sizes["step"]:  # the shapes are fixed
            break
        made = {kind: p for kind in sizes if (p := probes.made_up(sizes[kind], Depth.LOCKSTEP))}
        if len(made) == len(sizes):
            yield from made.items()
            return
    yield "call", next(probes.given())


def _session_of_shapes(graph: Graph, names: set[str]) -> Session:
    """A session that also returns the shapes of these values."""
    extra = onnx.ModelProto()
    for name in names:
        extra.graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name}/sizes"]))
        extra.graph.output.add(name=f"{name}/sizes")
    edited = graph.path.read_bytes() + extra.SerializeToString()  # concatenated messages merge
    return Session(Runtime(graph.path, half=graph.half), edited, optimize=False)


def _multiply_adds(node: Any, shapes: Shapes) -> int:
    x, *rest = (shapes[value.name] for value in node.inputs[:3] if value)
    if node.op_type in ("RNN", "GRU", "LSTM"):
        return prod(x[:2]) * (prod(rest[0]) + prod(rest[1]))
    y = shapes[node.outputs[0].name]
    if node.op_type == "Einsum":  # each output sums over the letters that it lacks
        operands, arrow, result = node.attributes.get_string("equation").partition("->")
        result = result if arrow else [letter for letter in operands if operands.count(letter) == 1]
        sizes: dict[str, int] = {}
        for letters, shape in zip(operands.split(","), (x, *rest), strict=False):
            first, _, last = letters.strip().partition("...")
            named = shape[: len(first)] + shape[len(shape) - len(last) :]
            sizes.update(zip(first + last, named, strict=True))
        return prod(y) * prod(size for letter, size in sizes.items() if letter not in result)
    if node.op_type == "ConvTranspose":
        return prod(x) * prod(rest[0][1:])
    if node.op_type.startswith("Conv"):
        return prod(y) * prod(rest[0][1:])
    return prod(y) * x[0 if node.attributes.get_int("transA", 0) else -1]


def _float_part(node: Any, shapes: Shapes) -> str:
    dtype = float_type(node.outputs[0]).numpy().name
    stored = [shapes[value.name] for value in node.inputs[:2] if _is_stored(value)]
    # A stored batch of matrices is no layer's weight. Attention's means are one.
    has_weight = any(node.op_type != "MatMul" or len(shape) <= 2 for shape in stored)
    return f"{dtype} {'layers' if has_weight else 'products of activations'}"


def _is_stored(value: Any) -> bool:
    while (source := value.producer()) and source.op_type in ("Transpose", "Cast", "Reshape"):
        value = source.inputs[0]
    return bool(value.is_initializer())
