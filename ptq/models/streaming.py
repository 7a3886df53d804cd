"""A transformers model whose large weights stay in their safetensors files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError, explained, listing
from ptq.execution import paging
from ptq.execution.memory import HOST, free_bytes
from ptq.execution.paging import Rows
from ptq.layers.experts import Experts
from ptq.layers.geometry import stock_class
from ptq.layers.rewrites import rewrite_for
from ptq.models.architecture import Architecture, rebuild
from ptq.models.decoded import CONFIG_KEYS, Reader, float_view, quantization_of
from ptq.models.hugging_face import config_of, quiet
from ptq.models.naming import stacks_experts
from ptq.models.prequantized import refuse_codes, refuse_dropped_tensors, refuse_quantized
from ptq.models.stored_files import find_weights, mapped_tensors

_LARGE_EMBEDDING = 2**22  # in elements
# Memory needed, as a multiple of the float weights: the codes and a block's work come on top.
_ROOM = 1.5


def weight_files(source: str) -> list[Path]:
    """The model's safetensors files, downloaded if `source` is a hub id. Empty if it has none."""
    with quiet():
        return find_weights(source, ["model.safetensors"])


def bytes_when_loaded(files: Sequence[Path], dtype: torch.dtype | None) -> int:
    tensors = (like for _, like in float_view(files))
    return sum(tensor.numel() * (dtype or tensor.dtype).itemsize for tensor in tensors)


def fits(size: int, device: torch.device) -> bool:
    """Whether a model of `size` bytes can be loaded whole.

    Host memory counts even for a GPU, because the model is loaded there first.
    """
    return size * _ROOM < min(free_bytes(HOST), free_bytes(device))


def load_paged(
    source: str, dtype: torch.dtype | None, device: torch.device, trust: bool, streams: bool = True
) -> nn.Module:
    """Load a float model, leaving its large weights on disk until they are needed.

    A source in FP8 or compressed-tensors is decoded. Without `streams`, all of it is read now.
    """
    with quiet(), explained(f"cannot load the model {source!r}"):
        config = config_of(source, trust)
    if not (is_decoded := quantization_of(source) is not None):
        refuse_quantized(source)
    if not (files := weight_files(source)) or not config.architectures:
        work = "decoding" if is_decoded else "streaming"
        raise PtqError(f"{work} needs safetensors, and `architectures` in the config of {source}")
    remote = trust and bool(getattr(config, "auto_map", None))
    architecture = Architecture(name=config.architectures[0], remote_code=remote)
    # Only float32 holds a code times its scale.
    dtype = dtype or (torch.float32 if is_decoded else config.dtype or _stored_dtype(files[0]))
    model: Any = rebuild(source, architecture, dtype)
    for part, key in product((model.config, model.config.get_text_config()), CONFIG_KEYS):
        vars(part).pop(key, None)
    model.tie_weights()
    _widen_as_transformers_does(model, dtype)
    view: dict[Any, Tensor] = dict(float_view(files))
    refuse_codes(source, {reader.key: like for reader, like in view.items()})
    readers, unused = _sources(model, view)
    refuse_dropped_tensors(source, model, unused)
    _untie_where_stored_apart(model, readers)
    state, large = model.state_dict(keep_vars=True), large_weights(model) if streams else {}
    sources = {id(state[name]): read for name, read in readers.items()}
    if missing := [name for name, tensor in state.items() if id(tensor) not in sources]:
        raise PtqError(f"{source} has no weights that can be streamed for {listing(missing)}")
    for name, tensor in state.items():
        read = sources[id(tensor)]
        if read in view and view[read].shape != tensor.shape:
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


def _stored_dtype(path: Path) -> torch.dtype:
    """The dtype of a file's first float tensor, which transformers uses if the config has none."""
    floats = (tensor.dtype for _, tensor in mapped_tensors(path) if tensor.is_floating_point())
    return next(floats, torch.float32)


def _widen_as_transformers_does(model: Any, dtype: torch.dtype) -> None:
    """Give float32 to the tensors that `from_pretrained` keeps in it in a half-precision model."""
    from transformers.core_model_loading import build_glob_alternation

    if not (plan := model._get_dtype_plan(dtype)):
        return
    pattern, globs, _ = build_glob_alternation(list(plan))
    for name, tensor in model.state_dict(keep_vars=True).items():
        if match := pattern.search(name):
            tensor.data = torch.empty_like(tensor, dtype=plan[globs[str(match.lastgroup)]])


def _untie_where_stored_apart(model: nn.Module, readers: dict[str, Rows]) -> None:
    """Untie parameters that the config ties but the files give different values.

    `from_pretrained` does the same.
    """
    first: dict[int, Rows] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if (read := readers.get(name)) is None:
            continue
        other = first.setdefault(id(parameter), read)
        if other is not read and not torch.equal(other(...), read(...)):
            module, _, key = name.rpartition(".")
            setattr(model.get_submodule(module), key, nn.Parameter(torch.empty_like(parameter)))


def large_weights(model: nn.Module) -> dict[int, torch.Size]:
    """The shapes, by tensor id, of the weights to leave on disk.

    Those are the weights of linear and convolution layers, stacked experts and large embeddings.
    The rest are small, and stay in memory.
    """
    weights: list[Any] = []
    for module in model.modules():
        embeds = isinstance(module, nn.Embedding) and module.weight.numel() > _LARGE_EMBEDDING
        has_experts = issubclass(rewrite_for(module) or object, Experts)
        if embeds or stock_class(module) or has_experts:
            weights += [p for p in module.parameters(recurse=has_experts) if p.dim() > 1]
    return {id(weight): weight.shape for weight in weights}


def _sources(model: Any, stored: Iterable[Reader]) -> tuple[dict[str, Rows], list[str]]:
    """Map each name in the model's state dict to a function that reads that tensor from disk.

    The files may use other names, or hold each expert separately, so transformers' own conversion
    rules are applied. Also returns the names of the stored tensors that the model has no use for.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    renamings: Any = [t for t in transforms if t not in converters]
    sources: dict[str, Rows] = {}
    unused = []
    pieces: dict[str, dict[str, list[Reader]]] = defaultdict(lambda: defaultdict(list))
    for reader in stored:
        name, pattern = loading.rename_source_key(
            reader.key, renamings, converters, model.base_model_prefix, state
        )
        name, pattern = (reader.key, None) if name not in state else (name, pattern)
        if name in state and pattern is None:
            sources[name] = reader
        elif name in state and pattern:
            pieces[name][pattern].append(reader)
        else:
            unused.append(reader.key)
    for name, parts in pieces.items():
        converter = next(c for c in converters if parts.keys() <= set(c.source_patterns))
        if stacks_experts(converter):
            columns = [sorted(parts[pattern], key=_number) for pattern in converter.source_patterns]
            if all(len(column) == len(state[name]) for column in columns):
                sources[name] = partial(_experts, list(zip(*columns, strict=True)))
    return sources, unused


def _number(stored: Reader) -> list[int]:
    """A sort key that puts experts in numeric order: the numbers in a tensor's name."""
    return list(map(int, re.findall(r"\d+", stored.key)))


def _experts(experts: Sequence[Sequence[Reader]], rows: Any) -> Tensor:
    """Read `rows` of a stacked experts' weight from files that hold each expert separately.

    An expert that was saved as a gate and an up projection has the two concatenated.
    """
    if isinstance(rows, int):
        return torch.cat([part() for part in experts[rows]])
    return torch.stack([_experts(experts, index) for index in range(len(experts))[rows]])
