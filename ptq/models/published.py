"""The files that a float model was published in: its tensors' names and dtypes."""

import hashlib
import zipfile
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, explained
from ptq.execution.batches import float_dtype_of
from ptq.execution.signature import dtype_name, dtype_named
from ptq.execution.spool import raw_bytes
from ptq.layers.records import Published, record_of
from ptq.models import adapters, hub
from ptq.models.decoded import float_view
from ptq.models.hub import local_folder
from ptq.models.hugging_face import is_transformers_model
from ptq.models.stored_files import find_weights

_FLOATS = ("float32", "bfloat16", "float16")


def source_name(model: nn.Module) -> str | None:
    """The folder or hub id that the float model, or its adapter, came from."""
    source = record_of(model).provenance.source or vars(model).get(adapters.MERGED_FROM)
    source = source or getattr(model, "name_or_path", None)
    return source if source and isinstance(source, str) else None


def sources_of(model: nn.Module) -> list[str]:
    """Where the model's other files may be: its checkpoint, and then its float model."""
    own, source = getattr(model, "name_or_path", None), source_name(model)
    is_unpinned = source is not None and hub.split(source)[0] == own
    sources = dict.fromkeys([source] if is_unpinned else [own, source])
    return [each for each in sources if each and isinstance(each, str)]


def with_loaded_revision(model: nn.Module, source: str) -> str:
    """A model does not tell its revision, so look for its weights among those in the cache."""
    snapshots = hub.snapshots(source)
    if snapshots == [main := local_folder(source)]:
        return source
    state = model.state_dict()

    def starts_alike(stored: Tensor, own: Tensor) -> bool:
        return torch.equal(stored.flatten()[:16].to(own.dtype), own.flatten()[:16].cpu())

    def holds_the_model(folder: Path) -> bool:
        with suppress(PtqError):
            tensors = stored_tensors(find_weights(str(folder)))
            pairs = [
                (tensor, state[name])
                for name, tensor in tensors
                if name in state and not tensor.is_meta
            ]
            return bool(pairs) and all(starts_alike(*pair) for pair in pairs)
        return False

    matching = list(filter(holds_the_model, snapshots))
    return source if main in matching or not matching else f"{source}@{matching[0].name}"


def weight_files(model: nn.Module, source: str | None = None) -> list[Path]:
    """The float model's weight files, if they are on this machine. An adapter's are its base's."""
    folder = local_folder(source or source_name(model)) if is_transformers_model(model) else None
    with suppress(PtqError):  # the base, or a shard, is gone
        if folder and (folder / adapters.CONFIG).is_file():
            folder = local_folder(adapters.base_of(str(folder)))
        return find_weights(str(folder)) if folder else []
    return []


def stored_tensors(
    files: Sequence[Path], names: Container[str] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of the files with its name. It is mapped into memory, and read only when used.

    A quantized weight is decoded if it is among `names`, and is otherwise on the meta device.
    """
    if all(path.suffix == ".safetensors" for path in files):
        yield from ((r.key, r() if r.key in names else like) for r, like in float_view(files))
        return
    for path in files:
        with explained(f"cannot read {path}"):
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            yield from ((k, t) for k, t in state.items() if isinstance(t, Tensor))


def read_published(files: Sequence[Path]) -> Published | None:
    """Describe the weight files, if any, as if quantized weights had the others' dtype."""
    if not files:
        return None
    digest, dtypes, sizes = hashlib.sha256(), {}, Counter[str]()
    for key, tensor in stored_tensors(files):
        digest.update(
            key.encode() + (b"" if tensor.is_meta else raw_bytes(tensor.reshape(-1)[:16]))
        )
        dtypes[key] = "" if tensor.is_meta else dtype_name(tensor.dtype)
        sizes[dtypes[key]] += tensor.numel()
    main: Any = max(_FLOATS, key=lambda name: sizes[name])
    tensors = {key: dtype or main for key, dtype in dtypes.items()}
    return Published(dtype=main, tensors=tensors, digest=digest.hexdigest()) if tensors else None


def published_of(model: nn.Module) -> Published | None:
    """How the model was published: from its record, or else from its source's files."""
    return record_of(model).provenance.published or read_published(weight_files(model))


def published_tensors(model: nn.Module) -> dict[str, str] | None:
    published = published_of(model)
    return published.tensors if published else None


def published_dtype(model: nn.Module) -> torch.dtype:
    """The dtype to serve the model in: its source's if it was widened to float32, else its own."""
    own, published = float_dtype_of(model), published_of(model)
    return dtype_named(published.dtype) if published and own == torch.float32 else own
