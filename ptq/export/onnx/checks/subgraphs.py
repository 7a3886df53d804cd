"""Running parts of a graph alone, on inputs that no call of the whole model would give them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ptq.equivalence import Findings, relative_l2
from ptq.equivalence.checks import all_ids
from ptq.errors import PtqError
from ptq.execution.batches import Batch, call, device_of, named_inputs, with_tensors
from ptq.execution.hooks import Stop, inputs_hooked
from ptq.execution.onnx_session import Runtime, Session
from ptq.execution.patching import left_as_it_was
from ptq.export.onnx.checks.constants import compare_exactly
from ptq.export.onnx.checks.lockstep import compared_output, tolerance_for
from ptq.export.onnx.graph import Call, Graph, is_never_negative
from ptq.export.onnx.probes.calls import Probes
from ptq.layers import QuantLayer, parts_of, quant_embeddings, quant_layers

_ROWS = 4


def check_ranges(
    layers: Mapping[str, QuantLayer], graph: Graph, runtime: Runtime, findings: Findings
) -> None:
    """Each layer on inputs from a hundredth of its range to a thousand times it."""
    sites = {call: site for call, site in graph.sites.items() if call.layer in layers}
    if not sites:
        return
    names = {call: f"{call.prefix}/probe" for call in sites}
    generator, feeds = torch.Generator().manual_seed(0), {}
    for this, site in sites.items():
        layer = layers[this.layer]
        x = _across_the_range(layer, _shape_for(layer, site.input), generator)
        feeds[names[this]] = x.abs() if is_never_negative(site.input) else x
    pieces = ((s.output, {str(s.input.name): names[this]}) for this, s in sites.items())
    outputs = Session(runtime, graph.part(pieces), optimize=False).run(feeds)
    for this, site in sites.items():
        layer = layers[this.layer]
        tolerance = max(1e-4, torch.finfo(layer.float_dtype).eps)  # only the result is rounded
        x = parts_of(layer).inputs.fake_quantize(feeds[names[this]])
        error, _ = compared_output(layer, x, outputs[site.output], relative_l2)
        findings.add(this.layer, "range", error, tolerance, "on inputs past its range")


def _shape_for(layer: QuantLayer, x: ir.Value) -> list[int]:
    """The value's own shape, with its dynamic axes small."""
    geometry = layer.geometry
    sides = zip(
        geometry.shape[2:], geometry.dilation, geometry.cropping or geometry.padding, strict=True
    )
    least = [geometry.in_channels, *(gap * size + max(pad) + 1 for size, gap, pad in sides)]
    own = [None] * (1 + len(least)) if x.shape is None else list(x.shape)
    least = [_ROWS, *[2] * len(own)][: max(0, len(own) - len(least))] + least
    return [size if isinstance(size, int) else n for size, n in zip(own, least, strict=False)]


def _across_the_range(layer: QuantLayer, shape: list[int], generator: torch.Generator) -> Tensor:
    inputs, x = parts_of(layer).inputs, torch.randn(shape, generator=generator)
    exponents = 5 * torch.rand(shape, generator=generator).square() - 2
    x = (x * 10**exponents).to(layer.weight_codes.device)
    if inputs.scale is not None:
        x *= inputs.scheme.format.largest * inputs.scale
    x /= inputs.transform._replace(shift=None)(torch.ones_like(x), inputs.spatial)
    largest = torch.finfo(layer.float_dtype).max
    return x.nan_to_num_(0).clamp_(-largest, largest).to(layer.float_dtype)


def check_embeddings(
    model: nn.Module, graph: Graph, probes: Probes, runtime: Runtime, findings: Findings
) -> None:
    """Every row of each table that an input indexes, as far as the first layer that it reaches."""
    layers = quant_layers(model)
    for name, rows in probes.embedded.items():
        batch, first = probes.with_many(name, rows), _first_call_after(graph, name)
        if first is None or first.layer not in layers:
            findings.skip("embedding", f"{name} reaches no quantized layer directly")
            continue
        value, session = str(graph.sites[first].input.name), None
        for part in _sweep(model, batch, name, rows):
            expected = _input_of(model, part, layers[first.layer], first.number)
            if expected is None:
                findings.skip("embedding", f"the model itself fails on some batches of {name}")
                continue
            session = session or Session(runtime, graph.part([(value, {})]), optimize=False)
            feeds = {k: t for k, t in named_inputs(model, part).items() if k in session.inputs}
            error = _worst_row(session.run(feeds)[value], expected)
            findings.add(name, "embedding", error, tolerance_for(layers), f"at {first.layer}")


def _first_call_after(graph: Graph, input_name: str) -> Call | None:
    """The first call that the input's values reach, if they reach it through no other layer.

    Nor may they pass a router, where a tie can send a token either way.
    """
    outputs = {site.output for site in graph.sites.values()} | set(graph.routing)
    outputs |= {site.output for site in graph.matmuls.values()}
    outputs |= {site.output for site in graph.roundings.values()}
    reached = {value for value in graph.nodes.inputs if value.name == input_name}
    quantized: set[ir.Value] = set()
    for node in graph.nodes:
        if node.op_type != "Shape" and reached.intersection(node.inputs):
            reached.update(node.outputs)
        if quantized.intersection(node.inputs) or any(v.name in outputs for v in node.outputs):
            quantized.update(node.outputs)
    clean = reached - quantized
    return next((this for this, site in graph.sites.items() if site.input in clean), None)


def _sweep(model: nn.Module, batch: Batch, name: str, rows: int) -> Iterator[Batch]:
    inputs = named_inputs(model, batch)
    like = inputs[name]
    for start in range(0, rows, max(1, like.numel())):
        ids = (torch.arange(start, start + like.numel()) % rows).reshape(like.shape).to(like)
        yield with_tensors(batch, (inputs | {name: ids}).values())


def _input_of(model: nn.Module, batch: Batch, layer: QuantLayer, number: int) -> Tensor | None:
    seen: list[Tensor] = []

    def stop(_: nn.Module, x: Tensor) -> None:
        seen.append(x)
        if len(seen) > number:
            raise Stop

    with suppress(Stop, PtqError), left_as_it_was(model), inputs_hooked([layer], stop):
        call(model, batch)  # it may have no answer for these ids
    return seen[number] if len(seen) > number else None


def _worst_row(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return float("inf")
    found, expected = (t.cpu().float().reshape(prod(t.shape[:-1]), -1) for t in (found, expected))
    error = torch.where(found == expected, 0, found - expected).norm(dim=1)
    size = expected.norm(dim=1)
    return torch.where(error == 0, 0, error / size.clamp(min=size.mean())).max().item()


def check_lookups(model: nn.Module, graph: Graph, runtime: Runtime, findings: Findings) -> None:
    """Run each embedding's nodes alone on every id. They have to give exactly its rows."""
    embeddings = quant_embeddings(model)
    for this, nodes in graph.lookups.items():
        given: Any = nodes[0].inputs[1] if nodes[0].op_type == "Gather" else None
        if this.layer not in embeddings or given is None or given.shape is None:
            findings.fail(this.layer, "weights", "its nodes are not those of the model's embedding")
            continue
        embedding, output = embeddings[this.layer], str(nodes[-1].outputs[0].name)
        part = graph.part([(output, {str(given.name): "probe"})], any_shape=True)
        session, rank = Session(runtime, part, optimize=False), len(given.shape)
        for ids in all_ids(embedding, device_of(model)):
            ids = ids.to(torch.int32 if given.dtype.itemsize == 4 else torch.int64)
            for some in [ids.reshape(-1, *[1] * (rank - 1))] if rank else ids:
                found = session.run({"probe": some})[output]
                compare_exactly(findings, this.layer, found, embedding(some))
