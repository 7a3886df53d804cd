"""Timing an exported file in ONNX Runtime against the same export of the float model."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch import Tensor, nn

from ptq.equivalence import Findings
from ptq.errors import PtqError
from ptq.execution.batches import Batch, float_dtype_of, is_graph, named_inputs
from ptq.execution.onnx_session import Runtime, Session
from ptq.execution.patching import inference
from ptq.execution.placement import on_cpu
from ptq.execution.resizing import with_samples
from ptq.execution.signature import dtype_name
from ptq.export.onnx.checks.constants import check_weights
from ptq.export.onnx.graph import Graph
from ptq.export.onnx.half import half_twin
from ptq.export.onnx.own_graph import own_graph
from ptq.export.onnx.probes.calls import Probes
from ptq.export.onnx.probes.own_graph import probes_for
from ptq.export.onnx.trace.axes import Example
from ptq.export.onnx.trace.experts import expand_marks, experts_traceable
from ptq.export.onnx.trace.tracing import PLACEHOLDER_DOMAIN, trace
from ptq.export.onnx.writing import is_fused
from ptq.files import data_file
from ptq.layers import quant_layers
from ptq.measure import timing
from ptq.models import past
from ptq.progress import log


def against_float_export(
    model: nn.Module, file: Path, example: Batch, batch_sizes: Sequence[int]
) -> dict[str, Any]:
    """Time both files with default options, at the admitted sizes nearest to each batch size."""
    graph, rows = Graph(file), []
    if graph.half == torch.bfloat16:
        raise PtqError(f"{file} is in bfloat16, for which ONNX Runtime has no kernels to time")
    model = half_twin(model, graph.half) if graph.half else model
    findings, layers = Findings(), quant_layers(model)
    check_weights(layers, graph, findings)
    if {call.layer for call in graph.sites} - layers.keys() or not findings.verdict().ok:
        raise PtqError(f"{file} is not an export of this checkpoint: their weights differ")
    with tempfile.TemporaryDirectory(prefix="ptq-") as folder:
        with inference(model), past.with_past(model, graph.has_past, graph.last_token):
            probes = probes_for(model, graph, [with_samples(example, size) for size in batch_sizes])
            traced_on, work = probes.plain(), dict(_workloads(probes))
        files = {"float": Path(folder, "float.onnx"), "onnx": file}
        fused = is_fused(model, graph.target)
        write_float(timing.float_twin(model), traced_on, graph, fused, files["float"])
        sizes = {f"{name}_bytes": _size(path) for name, path in files.items()}
        sessions = {name: Session(Runtime(path)) for name, path in files.items()}
        for (kind, size), inputs in work.items():
            log.info(f"Timing {kind} at batch size {size}")
            runs = {name: partial(session.run, inputs) for name, session in sessions.items()}
            timers = {name: timing.timer_of(run, torch.device("cpu")) for name, run in runs.items()}
            seconds = timing.medians(timers)
            row = {"work": kind, "batch_size": size, "compiled": False}
            row |= {"float_ms": 1000 * seconds["float"], "qop_ms": 1000 * seconds["onnx"]}
            rows.append(row | {"speedup": seconds["float"] / seconds["onnx"]})
    ids = next(iter(work.values())).get("input_ids")
    return sizes | {
        "device": "cpu",
        "threads": None,
        "dtype": dtype_name(float_dtype_of(model)),
        "seq_len": None if ids is None else ids.shape[-1],
        "timings": rows,
    }


def write_float(model: nn.Module, batch: Batch, like: Graph, fused: bool, path: Path) -> None:
    """Export a float model with the inputs of `like`, and `trace`'s `fused`. It is not verified."""
    traced = own_graph(model, batch, {}) if is_graph(model) else _traced(model, batch, like, fused)
    traced.opset_imports.pop(PLACEHOLDER_DOMAIN, None)
    passes.NameFixPass()(traced)
    ir.save(traced, path, external_data=data_file(path).name)


def _traced(model: nn.Module, batch: Batch, like: Graph, fused: bool) -> ir.Model:
    log.info("Tracing the float model")
    example = Example(batch, dict(like.interface.shapes))
    with (
        on_cpu(model),
        inference(model),
        past.with_past(model, like.has_past, like.last_token),
        experts_traceable(model, like.target),
    ):
        traced = trace(model, {}, example, fused).model
    expand_marks(traced.graph)
    return traced


def _workloads(probes: Probes) -> Iterator[tuple[tuple[str, int], dict[str, Tensor]]]:
    """The inputs of each kind of work, at each batch size."""
    for probe in probes.given():
        inputs, kind = named_inputs(probes.model, probe.batch), "forward"
        if probes.has_past:
            kind = "generation" if inputs["input_ids"].shape[1] == 1 else "prompt"
        yield (kind, next((len(t) for t in inputs.values() if t.dim()), 1)), inputs


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, data_file(path)) if file.exists())
