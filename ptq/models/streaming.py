"""A transformers model whose large weights stay in their safetensors files."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ptq.errors import PtqError, explained, listing
from ptq.execution import paging
from ptq.execution.paging import Rows, Stored
from ptq.layers.experts import is_stacked
from ptq.layers.geometry import stock_class
from ptq.models.architecture import Architecture, rebuild
from ptq.models.hugging_face import config_of, quiet

_LARGE_EMBEDDING = 2**22  # in elements
# Memory needed, as a multiple of the float weights: the codes and a block's work come on top.
_ROOM = 1.5


def weight_files(source: str) -> list[Path]:
    """The model's safetensors files, downloaded if `source` is a hub id. Empty if it has none."""
    from transformers.utils import cached_file

    def fetch(name: str) -> Path | None:
        found = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    with quiet(), explained(f"cannot load the model {source!r}"):
        if single := fetch("model.safetensors"):
            return [single]
        index = fetch("model.safetensors.index.json")
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else []
        files = [fetch(name) for name in names]
        if lost := [name for name, file in zip(names, files, strict=True) if file is None]:
            raise PtqError(f"{source} lacks its shards {listing(lost)}")
    return [file for file in files if file]


def bytes_when_loaded(files: Sequence[Path], dtype: torch.dtype | None) -> int:
    total = 0
    for path in files:
        with explained(f"cannot read {path}"), safe_open(path, "pt") as file:
            for tensor in map(file.get_tensor, file.keys()):
                total += tensor.nbytes if dtype is None else tensor.numel() * dtype.itemsize
    return total


def fits(size: int, device: torch.device) -> bool:
    """Whether a model of `size` bytes can be loaded whole.

    Host memory counts even for a GPU, because the model is loaded there first.
    """
    import psutil

    room = [psutil.virtual_memory().available]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's limit
        path = Path("/sys/fs/cgroup", name)
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            room.append(int(limit) - psutil.Process().memory_info().rss)
    if device.type == "cuda":
        room.append(torch.cuda.mem_get_info(device)[0])
    return size * _ROOM < min(room)


def load_paged(
    source: str, dtype: torch.dtype | None, device: torch.device, trust: bool
) -> nn.Module:
    """Load a float model, leaving its large weights on disk until they are needed."""
    with quiet(), explained(f"cannot load the model {source!r}"):
        config = config_of(source, trust)
    if getattr(config, "quantization_config", None):
        raise PtqError(f"{source} is already quantized. Start from the float model.")
    if not (files := weight_files(source)) or not config.architectures:
        raise PtqError(
            f"streaming needs safetensors, and `architectures` in the config of {source}"
        )
    remote = trust and bool(getattr(config, "auto_map", None))
    architecture = Architecture(name=config.architectures[0], remote_code=remote)
    model: Any = rebuild(source, architecture, dtype or config.dtype)
    model.tie_weights()
    state, large = model.state_dict(keep_vars=True), large_weights(model)
    sources = {id(state[name]): read for name, read in _sources(model, files).items()}
    if missing := [name for name, tensor in state.items() if id(tensor) not in sources]:
        raise PtqError(f"{source} has no weights that can be streamed for {listing(missing)}")
    for name, tensor in state.items():
        read = sources[id(tensor)]
        if isinstance(read, Stored) and read().shape != tensor.shape:
            raise PtqError(f"{name} in {source} is not of shape {list(tensor.shape)}")
    # Empty the large weights, so that moving the model does not allocate them on the device.
    for tensor in state.values():
        tensor.data = tensor.data[:0] if id(tensor) in large else tensor.data
    model.to(device)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in large:
            tensor.data = tensor.new_empty(()).expand(large[id(tensor)])
            paging.page_out(tensor, sources[id(tensor)])
        else:
            tensor.data.copy_(sources[id(state[name])](...))
    model.name_or_path = source
    return model.eval()


def large_weights(model: nn.Module) -> dict[int, torch.Size]:
    """The shapes, by tensor id, of the weights to leave on disk.

    Those are the weights of linear and convolution layers, stacked experts and large embeddings.
    The rest stay in memory: they are small, and models often read them without calling their
    modules.
    """
    weights: list[Any] = []
    for module in model.modules():
        embeds = isinstance(module, nn.Embedding) and module.weight.numel() > _LARGE_EMBEDDING
        if embeds or stock_class(module) or is_stacked(module):
            weights += [p for p in module.parameters(recurse=False) if p.dim() > 1]
    return {id(weight): weight.shape for weight in weights}


def _sources(model: Any, files: Sequence[Path]) -> dict[str, Rows]:
    """Map each name in the model's state dict to a function that reads that tensor from disk.

    The files may use other names, or hold each expert separately, so transformers' own conversion
    rules are applied.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    renamings: Any = [t for t in transforms if t not in converters]
    sources: dict[str, Rows] = {}
    pieces: dict[str, dict[str, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    for path in files:
        with explained(f"cannot read {path}"), safe_open(path, "pt") as file:
            keys = list(file.keys())
        for key in keys:
            name, pattern = loading.rename_source_key(
                key, renamings, converters, model.base_model_prefix, state
            )
            name, pattern = (key, None) if name not in state else (name, pattern)
            if name in state and pattern is None:
                sources[name] = Stored(path, key)
            elif name in state and pattern:
                pieces[name][pattern].append(Stored(path, key))
    for name, parts in pieces.items():
        converter = next(c for c in converters if parts.keys() <= set(c.source_patterns))
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            columns = [sorted(parts[pattern], key=_number) for pattern in converter.source_patterns]
            if all(len(column) == len(state[name]) for column in columns):
                sources[name] = partial(_experts, list(zip(*columns, strict=True)))
    return sources


def _number(stored: Stored) -> list[int]:
    """A sort key that puts experts in numeric order: the numbers in a tensor's name."""
    return list(map(int, re.findall(r"\d+", stored.key)))


def _experts(experts: Sequence[Sequence[Stored]], rows: Any) -> Tensor:
    """Read `rows` of a stacked experts' weight from files that hold each expert separately.

    An expert that was saved as a gate and an up projection has the two concatenated.
    """
    if isinstance(rows, int):
        return torch.cat([part() for part in experts[rows]])
    return torch.stack([_experts(experts, index) for index in range(len(experts))[rows]])
