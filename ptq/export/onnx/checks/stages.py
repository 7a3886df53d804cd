"""The checks of an ONNX file, in order. docs/equivalence.md says what each proves."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path

import onnx.checker
from onnx.shape_inference import InferenceError
from torch import Tensor, nn

from ptq.equivalence import Findings, Verdict
from ptq.equivalence.checks import check_model
from ptq.errors import PtqError, cause, listing, warn
from ptq.execution.batches import Batch, Batches, call, named_inputs
from ptq.execution.onnx_session import CPU, Runtime, RuntimeFailure, Session, provider_named
from ptq.execution.patching import inference, left_as_it_was
from ptq.execution.precision import full_precision
from ptq.export.onnx.checks.attention import check_cache_ranges, check_matmul_ranges
from ptq.export.onnx.checks.cache import check_decoder
from ptq.export.onnx.checks.constants import check_float_tensors, check_weights
from ptq.export.onnx.checks.decoded import decoded_weights
from ptq.export.onnx.checks.experts import check_experts
from ptq.export.onnx.checks.lockstep import Lockstep, followed_values
from ptq.export.onnx.checks.subgraphs import check_embeddings, check_lookups, check_ranges
from ptq.export.onnx.checks.target_rules import broken_rules
from ptq.export.onnx.dry_run import without_products
from ptq.export.onnx.graph import LAYER_TAG, Graph, graph_outputs
from ptq.export.onnx.half import half_twin
from ptq.export.onnx.interface import Sizes
from ptq.export.onnx.iree import tools as iree_tools
from ptq.export.onnx.iree.checks import Run, judged_by_iree
from ptq.export.onnx.probes.calls import Depth, Probe
from ptq.export.onnx.probes.own_graph import probes_for
from ptq.layers import quant_layers
from ptq.models import past
from ptq.models.graphs.reading import is_unofficial
from ptq.progress import bar
from ptq.targets import IREE

GRAPH = "(graph)"

# Exposing a value keeps ONNX Runtime from merging twin quantizers and moving them past operators
# that only copy data. Those counts may differ; no other may.
_MAY_DIFFER = {"QuantizeLinear", "DequantizeLinear", "Identity", "Transpose"}


def verify_file(
    model: nn.Module,
    batches: Batches,
    onnx: Path,
    provider: str | None = None,
    binary: Path | None = None,
) -> Verdict:
    """Check the model's layers, and then the graph in that execution provider of ONNX Runtime.

    `binary` is where to keep what IREE compiles for the GPU.
    """
    provider, graph, findings = provider_named(provider), Graph(onnx), Findings()
    data = check_model(model, batches, findings)
    model = half_twin(model, graph.half) if graph.half else model
    with _checker(model, graph, data, provider, findings) as checker:
        checker.binary = binary
        checker.check()
    cache = (check_decoder(model, past.tokens_of(model, data[0])[0]),) if graph.has_past else ()
    return findings.verdict() + Verdict(cache)


def verify_graph(model: nn.Module, batches: list[Batch], onnx: Path) -> Verdict:
    """Only the checks of the graph, for a file that may hold just a part of the model."""
    with _checker(model, Graph(onnx), batches, CPU, findings := Findings()) as checker:
        checker.check()
    return findings.verdict()


def failing_small_sizes(model: nn.Module, batch: Batch, onnx: Path) -> list[Sizes]:
    """The sets of axes of size 0 or 1 at which a graph is wrong, if it is right as traced."""
    with _checker(model, Graph(onnx), [batch], CPU, Findings()) as checker:
        return checker.failing_small_sizes()


@contextmanager
def _checker(
    model: nn.Module, graph: Graph, data: list[Batch], provider: str, findings: Findings
) -> Iterator["_GraphChecker"]:
    with (
        inference(model),
        full_precision(),
        past.with_past(model, graph.has_past, graph.last_token),
    ):
        yield _GraphChecker(model, graph, data, provider, findings)


class _GraphChecker:
    def __init__(
        self, model: nn.Module, graph: Graph, data: list[Batch], provider: str, findings: Findings
    ) -> None:
        self.model, self.layers, self.graph = model, quant_layers(model), graph
        self.maker, self.findings = probes_for(model, graph, data), findings
        self.probes: list[Probe] = []
        self.binary: Path | None = None
        integer_kernels = provider != CPU or "uint8" in graph.target.types
        self.runtime = Runtime(graph.path, provider, integer_kernels, graph.half, graph.has_noise)

    def check(self) -> None:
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
                for step in self._steps(run, Depth.LOCKSTEP, "Trying a small size"):
                    step.on_values()
            except RuntimeFailure:
                return False
            return self.findings.verdict().ok

        try:
            run = self._run_on_values()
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
        graph, findings, batch = self.graph, self.findings, self.maker.example
        with left_as_it_was(self.model), without_products(self.model):
            outputs = list(graph_outputs(call(self.model, batch), named_inputs(self.model, batch)))
        if set(outputs) != set(graph.outputs):
            findings.fail(GRAPH, "onnx", f"its outputs are {graph.outputs}, the model's {outputs}")
            return False
        try:
            if graph.is_own and any(map(is_unofficial, graph.nodes.all_nodes())):
                findings.skip("onnx", "the source has operators that only ONNX Runtime knows")
            else:
                onnx.checker.check_model(graph.path, full_check=True)
                findings.add(GRAPH, "onnx", 0.0, 0.0)
        except (onnx.checker.ValidationError, InferenceError, ValueError) as error:
            findings.fail(GRAPH, "onnx", f"the ONNX checker rejects it: {cause(error)}")
        findings.add(GRAPH, "target", 0.0, 0.0, graph.target.name)
        for node, problem in broken_rules(graph.nodes, graph.target):
            layer = node.metadata_props.get(LAYER_TAG, str(node.name))
            findings.fail(layer, "target", f"{node.op_type}: {problem}")
        check_weights(self.layers, graph, findings)
        check_float_tensors(self.model, graph, findings)
        return True

    def _run_on_values(self) -> Run:
        points = followed_values(self.graph, self.layers, only_codes=False)
        exposed = [name for name in points if name not in self.graph.interface.shapes]
        weights = decoded_weights(self.graph, self.runtime)
        session = Session(self.runtime, self.graph.exposing(exposed, weights), optimize=False)
        return lambda inputs: session.run({**inputs, **weights})

    def _check_lockstep(self) -> None:
        run = self._run_on_values()
        with self.maker.trying(partial(self._passes, run)):
            for probe in bar("Checking in lockstep", self.maker.all(self.findings)):
                self.probes.append(probe)
                if not probe.passed and (step := self._step(run, probe, self.findings)):
                    step.on_values()

    def _passes(self, run: Run, probe: Probe) -> bool:
        """Try a probe that the model may yet reject, and keep the records only if it passes."""
        with suppress(PtqError):
            step = self._step(run, probe, trial := Findings()) if self.findings.verdict() else None
            if step and not step.overflows():
                step.on_values()
                if verdict := trial.verdict():
                    for r in verdict.layers:
                        self.findings.add(r.name, r.check, r.error, r.tolerance, r.detail)
                    return True
        return False

    def _check_subgraphs(self) -> None:
        common = self.runtime, self.findings
        check_ranges(self.layers, self.graph, *common)
        check_matmul_ranges(self.model, self.graph, *common)
        check_cache_ranges(self.model, self.graph, *common)
        check_lookups(self.model, self.graph, *common)
        check_embeddings(self.model, self.graph, self.maker, *common)
        check_experts(self.model, self.graph, self.probes[0].batch, *common)

    def _check_deployed(self) -> None:
        """With the runtime's default options: first with the codes exposed, then untouched."""
        count = self.runtime.provider == CPU  # other providers compile their parts out of sight
        points = list(followed_values(self.graph, self.layers, only_codes=True))
        session = Session(self.runtime, self.graph.exposing(points), count=count)
        for step in self._steps(session.run, Depth.DEPLOYED, "Checking as deployed"):
            step.on_codes("deployed")
        examples = {name: step.values[name].to("meta") for name in points}

        exposed = session.operators
        del session, step
        session = Session(self.runtime, count=count)
        if count:
            # ONNX Runtime computes float16 in float32, and its own casts move with the quantizers.
            is_half = any(layer.float_dtype.itemsize == 2 for layer in self.layers.values())
            free = _MAY_DIFFER | {"Cast"} if is_half else _MAY_DIFFER
            _check_operators(exposed, session.operators, self.findings, free)
        else:
            self.findings.skip("operators", "only the CPU provider shows what it has fused")
        for step in self._steps(session.run, Depth.END_TO_END, "Checking end to end"):
            step.end_to_end("end-to-end")
        del session
        if self.graph.target is IREE and self.findings.verdict().ok:
            self._check_with_iree(examples)

    def _check_with_iree(self, examples: Mapping[str, Tensor]) -> None:
        if not iree_tools.is_installed():
            reason = "IREE was not run, as it is not installed. It comes with the extra .[iree]"
            self.findings.skip("iree", reason, len(self.layers))
            warn(reason)
            return
        try:
            self.findings.iree = judged_by_iree(
                self.layers, self.graph, examples, self._steps, self.maker, self.binary
            )
        except RuntimeFailure as failure:
            hint = ". It may take fixed axes: try --shape" if self.graph.interface.example else ""
            self.findings.fail(GRAPH, "iree", f"{failure}{hint}")

    def _steps(self, run: Run, depth: Depth, label: str) -> Iterator[Lockstep]:
        for probe in bar(label, [probe for probe in self.probes if probe.depth >= depth]):
            if step := self._step(run, probe, self.findings):
                yield step

    def _step(self, run: Run, probe: Probe, findings: Findings) -> Lockstep | None:
        """None if the graph refuses a probe that it is right to refuse."""
        inputs = named_inputs(self.model, probe.batch)
        try:
            values = inputs | run(inputs)
        except RuntimeFailure:
            if probe.admitted:
                raise
            return None
        return Lockstep(self.model, self.layers, self.graph, probe, values, findings)


def _check_operators(
    exposed: Counter[str], untouched: Counter[str], findings: Findings, free: set[str] = _MAY_DIFFER
) -> None:
    """Exposing the codes could have switched off the very fusion that breaks the real file."""
    names = sorted((exposed | untouched).keys() - free)
    counts = ((name, untouched[name], exposed[name]) for name in names)
    differing = [f"{name}: {one}, or {other}" for name, one, other in counts if one != other]
    detail = f"the runtime optimizes it differently with codes exposed ({listing(differing)})"
    findings.add(GRAPH, "operators", len(differing), 0.0, detail if differing else "")
