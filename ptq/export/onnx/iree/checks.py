"""IREE as the judge of a graph: compiled for MI300, and run on this machine's CPU."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir
from torch import Tensor

from ptq.equivalence.verdict import Compilation
from ptq.export.onnx.checks.lockstep import Lockstep
from ptq.export.onnx.graph import Graph
from ptq.export.onnx.iree import tools as iree_tools
from ptq.export.onnx.iree.assembly import compile_for_gpu
from ptq.export.onnx.probes.calls import Depth, Probes
from ptq.layers import QuantLayer
from ptq.numerics.codes import encode
from ptq.numerics.formats import FORMATS
from ptq.progress import log

Run = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
Steps = Callable[[Run, Depth, str], Iterator[Lockstep]]
"""Runs the probes of at least some depth, under a label for the progress bar."""


def judged_by_iree(
    layers: Mapping[str, QuantLayer],
    graph: Graph,
    examples: Mapping[str, Tensor],
    steps: Steps,
    probes: Probes,
    binary: Path | None,
) -> Compilation:
    """`examples` has, for their ranks, the values that lockstep on codes follows.

    `binary` is where to keep what is compiled for the GPU.
    """
    with tempfile.TemporaryDirectory(prefix="ptq-") as scratch:
        log.info(f"Compiling with IREE for {iree_tools.GPU}")
        mlir = iree_tools.imported(graph.path, Path(scratch))
        compilation = compile_for_gpu(layers, graph, mlir, probes, binary)

        log.info("Compiling with IREE for this CPU")
        session = iree_tools.cpu_session(mlir, graph.input_types, graph.outputs)
        for step in steps(session.run, Depth.END_TO_END, "Checking IREE end to end"):
            step.end_to_end("iree-end-to-end")
        del session
        _check_in_lockstep(layers, graph, examples, steps, Path(scratch, "exposed"))
    return compilation


def _check_in_lockstep(
    layers: Mapping[str, QuantLayer],
    graph: Graph,
    examples: Mapping[str, Tensor],
    steps: Steps,
    folder: Path,
) -> None:
    inner = [name for name in (*examples, *graph.routing) if name not in graph.outputs]
    mlir = iree_tools.imported(_with_outputs(graph, inner, examples, folder), folder)
    session = iree_tools.cpu_session(mlir, graph.input_types, [*graph.outputs, *inner])
    formats = {s.codes: layers[call.layer].record.inputs.format for call, s in graph.sites.items()}
    formats |= dict.fromkeys(graph.attention_codes, "e4m3fnuz")

    def run(feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = session.run(feeds)
        for name, format in formats.items():  # as ONNX Runtime returns them
            values[name] = encode(values[name], FORMATS[str(graph.target.stored_as(format))])
        return values

    for step in steps(run, Depth.DEPLOYED, "Checking IREE in lockstep"):
        step.on_codes("iree")


def _with_outputs(
    graph: Graph, names: Iterable[str], examples: Mapping[str, Tensor], folder: Path
) -> Path:
    """A copy of the file that also returns these values, in float32."""
    model = ir.load(graph.path, format="protobuf")
    values = ir.convenience.create_value_mapping(model.graph)
    for name in names:
        cast = ir.node("Cast", [values[name]], {"to": ir.DataType.FLOAT})
        output = cast.outputs[0]
        output.name, output.dtype = f"{name}/exposed", ir.DataType.FLOAT
        inferred = ir.Shape([None] * examples[name].dim()) if name in examples else None
        output.shape = inferred or values[name].shape
        model.graph.append(cast)
        model.graph.outputs.append(output)
    folder.mkdir()
    ir.save(model, folder / "exposed.onnx", external_data="exposed.data")
    return folder / "exposed.onnx"
