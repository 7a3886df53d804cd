"""Loading an ONNX file as a `GraphModel`, and proving that the two compute the same."""

from pathlib import Path, PurePosixPath
from typing import Any

import onnx_ir as ir
from torch import Tensor, nn

from ptq.errors import PtqError, explained
from ptq.execution.batches import Batch, call, named_inputs
from ptq.execution.onnx_session import Runtime, RuntimeFailure, Session
from ptq.execution.patching import inference
from ptq.execution.precision import full_precision
from ptq.models import hub
from ptq.models.graphs.lifting import lift
from ptq.models.graphs.model import GraphModel, program_of
from ptq.models.graphs.reading import read_graph
from ptq.models.hugging_face import quiet
from ptq.models.stored_files import find_file, read_json

_FILE = "_ptq_file"


def load_graph(source: str, name: str | None) -> GraphModel:
    """`source` is an ONNX file, or else the folder or hub id in which the file has this `name`."""
    path = (find_file(source, name) if name else None) or Path(source)

    def fetch(weights: str) -> None:
        if name:
            find_file(source, str(PurePosixPath(name).parent / weights))

    graph = read_graph(path, fetch)
    with explained(f"cannot find the layers of {path}"):
        tensors = lift(graph)
    home = source if name else str(hub.local_folder(source))
    model = GraphModel(ir.to_proto(graph).SerializeToString(), config_in(home))
    parameters = {id(tensor): nn.Parameter(tensor, False) for tensor in tensors.values()}
    for key, tensor in tensors.items():
        module, _, own = key.rpartition(".")
        setattr(model.get_submodule(module), own, parameters[id(tensor)])
    vars(model).update({"name_or_path": source, _FILE: path})
    return model.eval()


def config_in(source: str) -> Any:
    """The transformers config that lies beside a graph, or None. No code of its own is run."""
    if not (kind := (keys := read_json(source, "config.json") or {}).get("model_type")):
        return None  # it is some other program's
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    # The mapping is lazy, and its `get` finds nothing.
    config_class = CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
    with quiet(), explained(f"cannot read the config.json of {source}"):
        return config_class.from_dict(keys)


def require_same_as_its_file(model: Any, batch: Batch) -> None:
    """Raise unless the float module gives what ONNX Runtime gives for the untouched file.

    All else is checked against the module, so this covers the change of opset and the lifting.
    """
    path, program = vars(model)[_FILE], program_of(model)
    inputs = model.completed(named_inputs(model, batch))
    try:
        expected = Session(Runtime(path, has_noise=program.has_noise), optimize=False).run(inputs)
    except RuntimeFailure as failure:
        raise PtqError(f"{path} itself does not run: {failure}") from None
    with inference(model), full_precision():
        found = call(model, Batch((), inputs))
    for name, theirs in expected.items():
        if not (error := _distance(found[name].cpu(), theirs)) <= (
            0.05 if program.was_half else 0.005
        ):
            raise PtqError(
                f"ptq's reading of {path} differs from ONNX Runtime's, by {error:.2g} of the "
                f"output {name!r}. Either the graph is random, or it magnifies rounding, "
                "or ptq has a fault."
            )


def _distance(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return float("inf")
    found, expected = (tensor.double().nan_to_num(0, 0, 0) for tensor in (found, expected))
    return ((found - expected).norm() / expected.norm().clamp(min=1e-30)).item()
