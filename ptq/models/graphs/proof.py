"""Proving that a `GraphModel` computes what ONNX Runtime does for the untouched file.

All else is checked against the module, so this covers the change of opset and the lifting.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from torch import Tensor

from ptq.errors import PtqError, warn
from ptq.execution.batches import Batch, call, device_of, named_inputs
from ptq.execution.onnx_session import Runtime, RuntimeFailure, Session
from ptq.execution.patching import inference
from ptq.execution.precision import full_precision
from ptq.models.graphs.loading import file_of
from ptq.models.graphs.model import program_of, run_step


def require_same_as_its_file(model: Any, batch: Batch) -> None:
    """The outputs have to agree or, where the graph magnifies rounding, each step on its own."""
    path, tolerance = file_of(model), 0.05 if program_of(model).was_half else 0.005
    inputs = model.completed(named_inputs(model, batch))
    with inference(model), full_precision():
        expected = _from_file(model, inputs)
        found = call(model, Batch((), inputs))
        if all(_distance(found[name], value) <= tolerance for name, value in expected.items()):
            return
        for name, error in _errors_in_lockstep(model, inputs):
            if not error <= tolerance:
                raise PtqError(
                    f"ptq's reading of {path} differs from ONNX Runtime's, by {error:.2g} of the "
                    f"value {name!r}. Either the graph is random there, or ptq has a fault."
                )
    warn(
        f"{path} magnifies rounding: its float outputs already differ from one runtime to another. "
        "Its export will probably fail the checks."
    )


def _errors_in_lockstep(model: Any, inputs: Mapping[str, Tensor]) -> Iterator[tuple[str, float]]:
    """Each step goes on from the file's own values, so no error is handed on."""
    program, device = program_of(model), device_of(model)
    ours = {name for step in program.steps for name in step.outputs}
    expected = _from_file(model, inputs, _exposing(file_of(model), ours))
    values = {name: tensor.to(device) for name, tensor in inputs.items()}
    for step in program.steps:
        for name, found in run_step(model, step, values, program.constants(device)).items():
            if name in expected:
                yield name, _distance(found, expected[name])
                found = expected[name].to(device, found.dtype)
            values[name] = found
    values = program.constants(device) | values
    yield from ((name, _distance(values[name], expected[name])) for name in program.outputs)


def _exposing(path: Path, names: set[str]) -> bytes:
    """The file, with those of its tensors that have these names among its outputs."""
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    nodes = (node for node in proto.graph.node if "Sequence" not in node.op_type)
    own = {name for node in nodes for name in node.output if name}
    further = (own & names) - {value.name for value in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(further))
    return proto.SerializeToString()


def _from_file(
    model: Any, inputs: Mapping[str, Tensor], edited: bytes | None = None
) -> dict[str, Tensor]:
    runtime = Runtime(file_of(model), has_noise=program_of(model).has_noise)
    try:
        return Session(runtime, edited, optimize=False).run(inputs)
    except RuntimeFailure as failure:
        raise PtqError(f"{runtime.file} itself does not run: {failure}") from None


def _distance(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return float("inf")
    found, expected = (tensor.cpu().double().nan_to_num(0, 0, 0) for tensor in (found, expected))
    return ((found - expected).norm() / expected.norm().clamp(min=1e-30)).item()
