"""Loading an ONNX file as a `GraphModel`."""

from pathlib import Path, PurePosixPath
from typing import Any

import onnx_ir as ir
from torch import nn

from ptq.errors import explained
from ptq.models import hub
from ptq.models.graphs.lifting import lift
from ptq.models.graphs.model import GraphModel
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


def file_of(model: GraphModel) -> Path:
    path: Path = vars(model)[_FILE]
    return path
