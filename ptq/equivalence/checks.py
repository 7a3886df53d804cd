"""`verify`: the checks, in order. docs/equivalence.md says what each proves."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

import onnx.checker
from onnx.shape_inference import InferenceError
from torch import Tensor, nn

from ptq.equivalence.constants import check_float_tensors, check_weights
from ptq.equivalence.experts import check_experts
from ptq.equivalence.graph import Graph, graph_outputs, layer_of
from ptq.equivalence.interface import Sizes
from ptq.equivalence.iree_checks import Run, judged_by_iree
from ptq.equivalence.lockstep import Lockstep
from ptq.equivalence.per_layer import check_layers
from ptq.equivalence.probes import Depth, Probe, Probes
from ptq.equivalence.subgraphs import check_embeddings, check_ranges
from ptq.equivalence.tables import check_lookups, check_tables
from ptq.equivalence.targets import broken_rules
from ptq.equivalence.verdict import Findings, Verdict
from ptq.errors import PtqError, cause, listing, warn
from ptq.execution import iree_tools
from ptq.execution.batches import Batch, Batches, call, collected, named_inputs
from ptq.execution.labels import inputs_only
from ptq.execution.onnx_session import CPU, Runtime, RuntimeFailure, Session, provider_named
from ptq.execution.patching import inference, left_as_it_was
from ptq.execution.precision import full_precision
from ptq.files import PathLike
from ptq.layers import quant_layers
from ptq.models import past
from ptq.progress import bar

GRAPH = "(graph)"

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
    with inference(model), full_precision():
        data = list(inputs_only(model, collected(model, batches)))
        if not data:
            raise PtqError("cannot verify: there is no data")
        reached: set[str] = set()
        for batch in bar("Checking QDQ and QOp", data):
            reached |= check_layers(model, layers, batch, findings)
        if not reached:
            raise PtqError("cannot verify: the data reached no quantized layer")
        if unreached := [name for name in layers if name not in reached]:
            reason = f"the data did not reach {listing(unreached)}"
            findings.skip("qop", reason, len(unreached))
            warn(f"some layers are unchecked: {reason}")
        check_tables(model, findings)
        if graph is not None:
            with past.with_past(model, graph.has_past):
                _GraphChecker(model, graph, data, provider, findings).check()
    return findings.verdict()


def verify_graph(model: nn.Module, batches: list[Batch], onnx: Path) -> Verdict:
    """Only the checks of the graph, for a file that may hold just a part of the model."""
    graph, findings = Graph(onnx), Findings()
    with inference(model), full_precision(), past.with_past(model, graph.has_past):
        _GraphChecker(model, graph, batches, CPU, findings).check()
    return findings.verdict()


def failing_small_sizes(model: nn.Module, batch: Batch, onnx: Path) -> list[Sizes]:
    """The sets of axes of size 0 or 1 at which a graph is wrong, if it is right as traced."""
    graph = Graph(onnx)
    with inference(model), full_precision(), past.with_past(model, graph.has_past):
        return _GraphChecker(model, graph, [batch], CPU, Findings()).failing_small_sizes()


class _GraphChecker:
    def __init__(
        self, model: nn.Module, graph: Graph, data: list[Batch], provider: str, findings: Findings
    ) -> None:
        self.model, self.layers, self.graph = model, quant_layers(model), graph
        self.maker, self.findings = Probes(model, graph, data), findings
        self.probes: list[Probe] = []
        self.runtime = Runtime(
            graph.path, provider, provider != CPU or "uint8" in graph.target.types
        )

    def check(self) -> None:
        self.probes = self.maker.all(self.findings)
        if not self._check_file():
            self.findings.skip("lockstep", "an earlier check failed")
            return
        stages = {
            "lockstep": self._check_lockstep,
            "range": self._check_subgraphs,
            "deployed": self._check_deployed,
        }
        for check, run in stages.items():
            # After a failure, a check would see the same fault one layer late, and blame that.
            if check != "lockstep" and not self.findings.verdict().ok:
                self.findings.skip(check, "an earlier check failed")
                continue
            try:
                run()
            except RuntimeFailure as failure:
                self.findings.fail(GRAPH, check, str(failure))

    def failing_small_sizes(self) -> list[Sizes]:
        def is_right(probe: Probe | None) -> bool:
            self.probes, self.findings = [probe] if probe else [], Findings()
            try:
                for step in self._steps(session.run, Depth.LOCKSTEP, "Trying a small size"):
                    step.on_values()
            except RuntimeFailure:
                return False
            return self.findings.verdict().ok

        try:
            session = self._session_on_values()
        except RuntimeFailure:
            return []
        failing: list[Sizes] = []
        if is_right(self.maker.made_up(self.graph.interface.example, Depth.LOCKSTEP)):
            maker = self.maker
            for sizes, probe in chain(maker.small(maker.tiny), maker.small(maker.usual)):
                known = any(other.items() <= sizes.items() for other in failing)
                if max(sizes.values()) < 2 and not known and not is_right(probe):
                    failing.append(sizes)
        return failing

    def _check_file(self) -> bool:
        """What needs no runtime. Returns whether the file is fit to compare with the model."""
        graph, findings = self.graph, self.findings
        batch = [probe.batch for probe in self.probes if probe.depth == Depth.END_TO_END][-1]
        with left_as_it_was(self.model):
            outputs = list(graph_outputs(call(self.model, batch), named_inputs(self.model, batch)))
        if set(outputs) != set(graph.outputs):
            findings.fail(GRAPH, "onnx", f"its outputs are {graph.outputs}, the model's {outputs}")
            return False
        try:
            onnx.checker.check_model(graph.path, full_check=True)
            findings.add(GRAPH, "onnx", 0.0, 0.0)
        except (onnx.checker.ValidationError, InferenceError, ValueError) as error:
            findings.fail(GRAPH, "onnx", f"the ONNX checker rejects it: {cause(error)}")
        findings.add(GRAPH, "target", 0.0, 0.0, graph.target.name)
        for node, problem in broken_rules(graph.nodes, graph.target):
            findings.fail(layer_of(node), "target", f"{node.op_type}: {problem}")
        check_weights(self.layers, graph, findings)
        check_float_tensors(self.model, graph, findings)
        return True

    def _session_on_values(self) -> Session:
        sites, inputs = self.graph.sites.values(), self.graph.interface.shapes
        points = (
            name for site in sites for name in (str(site.input.name), site.codes, site.output)
        )
        exposed = self.graph.exposing(name for name in points if name not in inputs)
        return Session(self.runtime, exposed, optimize=False)

    def _check_lockstep(self) -> None:
        session = self._session_on_values()
        for step in self._steps(session.run, Depth.LOCKSTEP, "Checking in lockstep"):
            step.on_values()

    def _check_subgraphs(self) -> None:
        common = self.runtime, self.findings
        check_ranges(self.layers, self.graph, *common)
        check_lookups(self.model, self.graph, *common)
        check_embeddings(self.model, self.layers, self.graph, self.maker, *common)
        check_experts(self.model, self.layers, self.graph, self.probes[0].batch, *common)

    def _check_deployed(self) -> None:
        """With the runtime's default options: first with the codes exposed, then untouched."""
        count = self.runtime.provider == CPU  # other providers compile their parts out of sight
        rounding = {name for name, layer in self.layers.items() if layer.output_scale is not None}
        sites = self.graph.sites.items()
        points = [s.codes for _, s in sites] + [s.output for c, s in sites if c.layer in rounding]
        session = Session(self.runtime, self.graph.exposing(points), count=count)
        for step in self._steps(session.run, Depth.DEPLOYED, "Checking as deployed"):
            step.on_codes("deployed")
        examples = {name: step.values[name].to("meta") for name in points}

        exposed = session.operators
        del session, step
        session = Session(self.runtime, count=count)
        if count:
            _check_operators(exposed, session.operators, self.findings)
        else:
            self.findings.skip("operators", "only the CPU provider shows what it has fused")
        for step in self._steps(session.run, Depth.END_TO_END, "Checking end to end"):
            step.end_to_end("end-to-end")
        del session
        if self.graph.target.name == "iree" and self.findings.verdict().ok:
            self._check_with_iree(examples)

    def _check_with_iree(self, examples: Mapping[str, Tensor]) -> None:
        if not iree_tools.is_installed():
            reason = "IREE was not run, as it is not installed. It comes with the extra .[iree]"
            self.findings.skip("iree", reason, len(self.layers))
            warn(reason)
            return
        try:
            self.findings.iree = judged_by_iree(self.layers, self.graph, examples, self._steps)
        except RuntimeFailure as failure:
            self.findings.fail(GRAPH, "iree", str(failure))

    def _steps(self, run: Run, depth: Depth, label: str) -> Iterator[Lockstep]:
        for probe in bar(label, [probe for probe in self.probes if probe.depth >= depth]):
            inputs = named_inputs(self.model, probe.batch)
            try:
                values = inputs | run(inputs)
            except RuntimeFailure:
                if probe.admitted:
                    raise
                continue
            yield Lockstep(self.model, self.layers, self.graph, probe, values, self.findings)


def _check_operators(exposed: Counter[str], untouched: Counter[str], findings: Findings) -> None:
    """Exposing the codes could have switched off the very fusion that breaks the real file."""
    names = sorted((exposed | untouched).keys() - _MAY_DIFFER)
    differing = [
        f"{n}: {untouched[n]}, or {exposed[n]}" for n in names if exposed[n] != untouched[n]
    ]
    detail = f"the runtime optimizes it differently with codes exposed ({listing(differing)})"
    findings.add(GRAPH, "operators", len(differing), 0.0, detail if differing else "")
