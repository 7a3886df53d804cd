"""`verify`: the checks, in order. docs/equivalence.md says what each proves."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnx.checker
import torch
from torch import Tensor, nn

from ptq.equivalence.graph import Graph, dequantized_weight, graph_outputs, layer_of, output_units
from ptq.equivalence.lockstep import Lockstep
from ptq.equivalence.per_layer import check_layers
from ptq.equivalence.shapes import calls_for
from ptq.equivalence.targets import broken_rules
from ptq.equivalence.verdict import Findings, Verdict, relative_l2
from ptq.errors import PtqError, cause, listing, warn
from ptq.files import PathLike
from ptq.layers import QuantLayer, quant_layers
from ptq.progress import bar
from ptq.running.batches import Batch, Batches, call, collected, named_inputs
from ptq.running.onnx_session import CPU, Runtime, RuntimeFailure, Session, provider_named
from ptq.running.patching import inference, patched

Layers = Mapping[str, QuantLayer]
GRAPH = "(graph)"

# Three runs measure the floor of a large output. For a classifier's two logits they are three
# draws of one random number, which now and then all fall short by chance, so a graph fails only
# once the floor has been measured properly.
_MOST_FLOOR_RUNS = 30

# Exposing a value keeps ONNX Runtime from merging twin quantizers and moving them past operators
# that only copy data. Those counts may differ; no other may.
_MAY_DIFFER = {"QuantizeLinear", "DequantizeLinear", "Identity", "Transpose"}


def verify(
    model: nn.Module, batches: Batches, onnx: PathLike | None = None, *, provider: str | None = None
) -> Verdict:
    """Check that QDQ and QOp agree in every layer and, given `onnx`, that the graph does too.

    `provider` is the execution provider of ONNX Runtime to run it on; by default the CPU. A failed
    check is reported in the verdict, not raised. The model is left as it was.
    """
    layers, findings = quant_layers(model), Findings()
    if provider is not None and onnx is None:
        raise PtqError("a provider runs an ONNX file, so name that too: --onnx FILE")
    provider = provider_named(provider)
    graph = None if onnx is None else Graph(Path(onnx).expanduser())
    with inference(model), _full_precision():
        data = list(collected(model, batches))
        if not data:
            raise PtqError("cannot verify: there is no data")
        reached: set[str] = set()
        for batch in bar("Checking QDQ and QOp", data):
            reached |= check_layers(model, layers, batch, findings)
        if not reached:
            raise PtqError("cannot verify: the data reached no quantized layer")
        if unreached := [name for name in layers if name not in reached]:
            warn(
                f"the data did not reach these layers, so they are unchecked: {listing(unreached)}"
            )
        if graph is not None:
            with calls_for(model, graph, data) as calls:
                _check_graph(model, layers, graph, calls, provider, findings)
    return findings.verdict()


@contextmanager
def _full_precision() -> Iterator[None]:
    """A GPU runs float32 in TF32 where it may, which would cost 13 of the 24 bits."""
    flags: Any = torch.backends
    backends = [flags.cuda.matmul, flags.cudnn.conv] if torch.cuda.is_available() else []
    saved = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, saved, strict=True):
            backend.fp32_precision = precision


def _check_graph(
    model: nn.Module,
    layers: Layers,
    graph: Graph,
    data: list[Batch],
    provider: str,
    findings: Findings,
) -> None:
    outputs = list(graph_outputs(call(model, data[0]), named_inputs(model, data[0])))
    if set(outputs) != set(graph.outputs):
        findings.fail(GRAPH, "onnx", f"its outputs are {graph.outputs}, the model's {outputs}")
        return
    try:
        onnx.checker.check_model(graph.path, full_check=True)
        findings.add(GRAPH, "onnx", 0.0, 0.0)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        findings.fail(GRAPH, "onnx", f"the ONNX checker rejects it: {cause(error)}")
    findings.add(GRAPH, "target", 0.0, 0.0, graph.target.name)
    for node, problem in broken_rules(graph.nodes, graph.target):
        findings.fail(layer_of(node), "target", f"{node.op_type}: {problem}")
    _check_weights(layers, graph, findings)
    runtime = Runtime(graph.path, provider, provider != CPU or "uint8" in graph.target.types)
    count = provider == CPU  # other providers compile their parts, and cannot show them

    def in_step(session: Session, label: str) -> Iterator[Lockstep]:
        for batch in bar(label, data):
            inputs = named_inputs(model, batch)
            yield Lockstep(model, layers, graph, batch, inputs | session.run(inputs), findings)

    check, sites = "lockstep", graph.sites.items()
    try:
        inputs = {value.name for value in graph.inputs}
        points = [name for _, site in sites for name in (site.input, site.output)]
        session = Session(
            runtime, graph.exposing(p for p in points if p not in inputs), optimize=False
        )
        for step in in_step(session, "Checking in lockstep"):
            step.on_values()
        if not findings.verdict().ok:
            return  # the later checks would see the same fault one layer late, and blame that one

        check = "deployed"
        del session
        rounding = {name for name, layer in layers.items() if layer.output_scale is not None}
        points = [s.codes for _, s in sites] + [s.output for c, s in sites if c.layer in rounding]
        session = Session(runtime, graph.exposing(points), count=count)
        for step in in_step(session, "Checking as deployed"):
            step.on_codes()

        exposed = session.operators
        del session
        session = Session(runtime, count=count)
        if count:
            _check_operators(exposed, session.operators, findings)
        for step in in_step(session, "Checking end to end"):
            _check_end_to_end(step)
    except RuntimeFailure as failure:
        findings.fail(GRAPH, check, str(failure))


def _check_weights(layers: Layers, graph: Graph, findings: Findings) -> None:
    """Exactly, since one wrong row among thousands can hide under any tolerance on outputs."""
    for site_call, site in graph.sites.items():
        if (layer := layers.get(site_call.layer)) is None:
            continue  # lockstep reports it
        scale = layer.geometry.on_rows(layer.weight_scale / output_units(layer))
        expected = (layer._centered_codes().float() * scale).cpu()
        found = dequantized_weight(site.weight)
        expected = expected.T if layer.geometry.op == "linear" else expected
        if found is None:
            findings.fail(site_call.layer, "weights", "its scales do not fit its codes")
        else:
            same = found.shape == expected.shape and torch.equal(found, expected)
            findings.add(
                site_call.layer, "weights", 0.0 if same else relative_l2(found, expected), 0.0
            )


def _check_operators(exposed: Counter[str], untouched: Counter[str], findings: Findings) -> None:
    """Exposing the codes could have switched off the very fusion that breaks the real file."""
    names = sorted((exposed | untouched).keys() - _MAY_DIFFER)
    differing = [
        f"{n}: {untouched[n]}, or {exposed[n]}" for n in names if exposed[n] != untouched[n]
    ]
    detail = f"the runtime optimizes it differently with codes exposed ({listing(differing)})"
    findings.add(GRAPH, "operators", len(differing), 0.0, detail if differing else "")


def _check_end_to_end(step: Lockstep) -> None:
    """The untouched file, against how far PyTorch's own outputs move when roundings flip."""
    generator = torch.Generator().manual_seed(0)

    def jittered(layer: QuantLayer, x: Tensor) -> Tensor:
        smoothed = QuantLayer._smooth(layer, x)
        noise = torch.randn(smoothed.shape, generator=generator).to(smoothed.device)
        return smoothed * (1 + 1e-3 * noise)

    def outputs() -> dict[str, Tensor]:
        return graph_outputs(call(step.model, step.batch), step.inputs)

    expected = outputs()
    errors = {
        name: step.distance(step.values[name], output, name) for name, output in expected.items()
    }
    allowed = dict.fromkeys(expected, step.tolerance)
    with patched("_smooth", [(layer, partial(jittered, layer)) for layer in step.layers.values()]):
        for _ in range(_MOST_FLOOR_RUNS):
            for name, moved in outputs().items():
                allowed[name] = max(allowed[name], 3 * step.distance(moved, expected[name], name))
            if all(errors[name] <= allowed[name] for name in errors):
                break  # more runs could only raise the floor
    for name, error in errors.items():
        step.findings.add(name, "end-to-end", error, allowed[name], "model output")
