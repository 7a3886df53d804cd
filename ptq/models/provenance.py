"""Recording which float model a quantized one came from."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from torch import nn

from ptq.errors import PtqError
from ptq.execution.batches import float_dtype_of
from ptq.execution.paging import is_paged, paged_in
from ptq.execution.signature import dtype_name
from ptq.execution.spool import raw_bytes
from ptq.layers.records import Provenance
from ptq.models import adapters, hub
from ptq.models.graphs.finding import local_graph
from ptq.models.published import read_published, sources_of, weight_files, with_loaded_revision
from ptq.models.stored_files import has_torch_weights
from ptq.outputs import files_outside_outputs, sealed_files

LOADED_FROM = "_ptq_checkpoint"
"""The attribute of a loaded model that holds its checkpoint's folder."""


def provenance_of(model: nn.Module) -> Provenance:
    """Record where a float model came from, without the fingerprint, which reads all weights."""
    source = vars(model).get(adapters.MERGED_FROM) or getattr(model, "name_or_path", None)
    if not source or not isinstance(source, str):
        source = None
    elif os.path.exists(source):
        source = os.path.abspath(source)
    elif hub.is_id(source) and not is_paged(model):
        source = with_loaded_revision(model, source)
    return Provenance(
        source=source,
        dtype=dtype_name(float_dtype_of(model)),
        float_bytes=size_in_bytes(model),
        published=read_published(weight_files(model, source)),
    )


def public_name(provenance: Provenance) -> str | None:
    """The float model's hub id. None if it came from a folder, whose path is private."""
    source = provenance.source
    return source if source and (provenance.on_the_hub or hub.is_downloaded(source)) else None


def require_values(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise PtqError(f"{name} has no values yet. Load or initialise the weights first.")


def fingerprint(parameters: Iterable[nn.Parameter]) -> str:
    """SHA-256 over a model's parameters, in order."""
    digest = hashlib.sha256()
    for parameter in parameters:
        digest.update(raw_bytes(paged_in(parameter)))
    return digest.hexdigest()


def size_in_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def source_files(model: nn.Module) -> Iterator[Path]:
    """The files that a quantized model came from: its float model's, and its checkpoint's."""
    for source in (*sources_of(model), vars(model).get(LOADED_FROM, "")):
        yield from model_files(source)


def model_files(source: str) -> Iterator[Path]:
    """The files of a model, which no output may overwrite.

    `source` is a folder, a hub id (for its cached copy) or `file.py:function`. An adapter's files
    include its base's. ptq's own outputs in the folder are left out, and so are pages, and ONNX
    graphs other than the model itself.
    """
    yield from _own_files(source)
    folder = os.path.expanduser(source)
    if source and Path(folder, adapters.CONFIG).is_file():
        with suppress(PtqError):  # a base that cannot be found has no files to protect
            yield from _own_files(adapters.base_of(folder))


def _graph_files(source: str, folder: Path) -> Iterator[Path]:
    with suppress(PtqError):  # loading it reports the problem
        if (hub.is_graph_file(source) or not has_torch_weights(str(folder))) and (
            graph := local_graph(source)
        ):
            from ptq.models.graphs.reading import weight_files as of_graph  # ONNX is slow to import

            yield graph
            yield from of_graph(graph)


def _own_files(source: str) -> Iterator[Path]:
    yield Path(os.path.expanduser(source.rpartition(":")[0]))
    if folder := hub.local_folder(source):
        yield from _graph_files(source, folder)
        is_file = hub.is_graph_file(source)  # its folder may be anything, such as a whole home
        for path in folder.glob("*.json") if is_file else files_outside_outputs(folder):
            unread = path.name.endswith((".onnx", ".onnx.data", ".onnx_data", ".html"))
            if not (unread or sealed_files(path)):
                yield path
