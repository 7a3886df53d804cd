"""`load`. Everything is read and checked before the model is touched."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ptq.checkpoint.buffer_state import restore_buffer_state
from ptq.checkpoint.locating import located
from ptq.checkpoint.manifest import Manifest, StoredLayer, check_files, read_manifest
from ptq.errors import PtqError, explained, listing
from ptq.execution import paging
from ptq.execution.batches import device_of, require_module
from ptq.execution.placement import placed
from ptq.execution.signature import dtype_named
from ptq.files import PathLike
from ptq.layers import QuantEmbedding, QuantLayer, build_layer, swap_layers
from ptq.layers.attention import CalibratedAttention
from ptq.layers.geometry import geometry_of, stock_class
from ptq.layers.records import (
    TENSORS,
    WEIGHT_TENSORS,
    EmbeddingRecord,
    LayerRecord,
    ModelRecord,
    attach_record,
)
from ptq.layers.rewrites import rewrite_for
from ptq.layers.swap import swapped
from ptq.models.architecture import rebuild
from ptq.models.hugging_face import needs_trust
from ptq.models.kv_cache import quantize_caches, unset_scales
from ptq.models.provenance import LOADED_FROM
from ptq.models.stored_files import mapped_tensors
from ptq.models.streaming import large_weights


def load(
    folder: PathLike,
    model: nn.Module | None = None,
    *,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> nn.Module:
    """Load a checkpoint, in eval and QDQ mode. `folder` may be a hub id, with a `revision`.

    A transformers model is rebuilt from the folder, on the CPU. For any other, pass `model`: a
    float instance of the same architecture, with any weights. It is changed in place, stays on
    its devices, and is left as it was if this raises.
    """
    return read_checkpoint(located(folder, revision), model, trust_remote_code)


def read_checkpoint(
    folder: Path,
    model: nn.Module | None,
    trust_remote_code: bool,
    paged_to: torch.device | None = None,
) -> nn.Module:
    """`load`, with optional paging.

    With `paged_to`, the model is loaded for that device, and its large weights stay on disk.
    """
    manifest = read_manifest(folder)
    check_files(folder, manifest)
    if manifest.architecture and manifest.architecture.library == "onnx":
        model = _rebuild_graph(folder, manifest)
    elif model is None:
        model = _rebuild(folder, manifest, trust_remote_code)
    require_module(model)
    kinds = dict.fromkeys(manifest.unstacked_experts, "stack of experts")
    kinds |= dict.fromkeys(manifest.rewritten, "module that ptq can rebuild from layers")
    modules = [_module(model, name, rewrite_for, kind, folder) for name, kind in kinds.items()]
    stand_ins = {module: rewrite_for(module)(module) for module in modules}
    with placed(model), swapped(model, stand_ins), ExitStack() as undo:
        if cache := manifest.kv_cache:  # the scales are filled in like any other buffer
            with explained(f"the model does not match {folder}"):
                undo.push(quantize_caches(model, cache.spec, unset_scales(cache)))
        if manifest.attention:
            with explained(f"the model does not match {folder}"):
                undo.push(CalibratedAttention.unset(manifest.attention).apply(model))
        _fill(model, folder, manifest, paged_to)
        undo.pop_all()
    vars(model)[LOADED_FROM] = str(folder.absolute())
    return model.eval()


def _fill(
    model: nn.Module, folder: Path, manifest: Manifest, paged_to: torch.device | None
) -> None:
    """Put the checkpoint's quantized layers and remaining tensors into the float model."""
    on_disk = _large_weights(model, manifest) if paged_to else set()
    tensors, sources = _read_tensors(
        folder, manifest, on_disk, lambda key: paged_to or _home(model, key)
    )

    layers: dict[nn.Module, nn.Module] = {}
    for name, stored in manifest.layers.items():
        old = _float_layer(model, name, stored, folder)
        own = {key: tensors.get(f"{name}.{key}") for key in (*TENSORS, "bias")}
        codes = sources.get(id(own["weight_codes"]))
        own["weight_codes"] = codes().to(paged_to) if codes else own["weight_codes"]
        try:
            record = LayerRecord(**{key: getattr(stored, key) for key in LayerRecord.model_fields})
            layers[old] = layer = build_layer(record, own, dtype_named(stored.dtype))
        except PtqError as error:
            raise PtqError(f"{folder} is damaged: in {name}, {error}") from None
        if codes:
            paging.page_out(layer.weight_codes, codes)
    layers |= _embeddings(model, folder, manifest, tensors, layers)
    for name in manifest.folded_norms:
        norm = _module(model, name, lambda m: isinstance(m, nn.BatchNorm2d), "BatchNorm2d", folder)
        layers[norm] = nn.Identity()
    assignments = _match_float_tensors(model, layers, tensors, folder)

    parameters: dict[int, nn.Parameter] = {}  # so that tied names get one Parameter
    for module, key, tensor in assignments:
        if (old_parameter := module._parameters.get(key)) is not None:
            new = nn.Parameter(tensor, old_parameter.requires_grad)
            if id(tensor) in sources:
                paging.page_out(new, sources[id(tensor)])
            tensor = parameters.setdefault(id(tensor), new)
        setattr(module, key, tensor)
    swap_layers(model, layers)
    restore_buffer_state(model, manifest.buffer_state)
    # Move the non-persistent buffers one by one, because `model.to` would break paged tensors.
    for module in model.modules() if paged_to else ():
        for key in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(key)) is not None:
                module._buffers[key] = buffer.to(paged_to)
    attach_record(model, ModelRecord(**{k: getattr(manifest, k) for k in ModelRecord.model_fields}))


def _embeddings(
    model: nn.Module,
    folder: Path,
    manifest: Manifest,
    tensors: dict[str, Tensor],
    layers: dict[nn.Module, nn.Module],
) -> dict[nn.Module, nn.Module]:
    """The replacement of each quantized embedding. `layers` has those of the other layers."""
    holders: dict[str | None, Any] = {n: layers[model.get_submodule(n)] for n in manifest.layers}
    embeddings: dict[nn.Module, nn.Module] = {}
    for name, stored in sorted(manifest.embeddings.items(), key=lambda e: bool(e[1].tied_to)):
        old: Any = _module(model, name, lambda m: isinstance(m, nn.Embedding), "embedding", folder)
        if (found := list(old.weight.shape)) != (expected := list(stored.geometry.shape)):
            raise _mismatch(folder, f"{name} is {found}, not {expected}")
        own = {key: tensors.get(f"{name}.{key}") for key in WEIGHT_TENSORS}
        record = EmbeddingRecord(**{k: getattr(stored, k) for k in EmbeddingRecord.model_fields})
        try:
            table = holders.get(stored.tied_to, own)
            embeddings[old] = new = QuantEmbedding(record, table, dtype_named(stored.dtype))
        except PtqError as error:
            raise PtqError(f"{folder} is damaged: in {name}, {error}") from None
        holders[name] = new.holder or new
    return embeddings


def tensor_names(folder: Path, manifest: Manifest) -> set[str]:
    """The names of all the checkpoint's tensors, including the aliases of tied ones."""
    stored = (key for name in manifest.tensor_files for key, _ in mapped_tensors(folder / name))
    return {*manifest.tied, *stored}


def _large_weights(model: nn.Module, manifest: Manifest) -> set[str]:
    large = large_weights(model)
    names = {name for name, p in model.named_parameters(remove_duplicate=False) if id(p) in large}
    return names | {f"{name}.weight_codes" for name in manifest.layers}


def _rebuild(folder: Path, manifest: Manifest, trust_remote_code: bool) -> nn.Module:
    if manifest.architecture is None:
        raise PtqError(
            f"{folder} holds a custom model, and a checkpoint never names code to run. Pass the "
            "model: --model file.py:function, or in Python, ptq.load(folder, model)."
        )
    if manifest.architecture.remote_code and not trust_remote_code:
        raise needs_trust(str(folder))
    dtype = next((dtype_named(layer.dtype) for layer in manifest.layers.values()), None)
    model: Any = rebuild(str(folder), manifest.architecture, dtype)
    vars(model)["name_or_path"] = str(folder)  # where its tokenizer is
    return model


def _rebuild_graph(folder: Path, manifest: Manifest) -> nn.Module:
    from ptq.models.graphs.loading import config_in  # ONNX is slow to import
    from ptq.models.graphs.model import SKELETON, GraphModel

    with explained(f"{folder} is damaged"):
        stored = dict(
            pair for name in manifest.tensor_files for pair in mapped_tensors(folder / name)
        )
        model = GraphModel(stored[SKELETON].numpy().tobytes(), config_in(str(folder)))
    vars(model)["name_or_path"] = str(folder)
    return model


def _home(model: nn.Module, key: str) -> torch.device:
    """The device for the tensor of this name: that of the nearest module that has parameters."""
    name, _, rest = key.partition(".")
    child = model._modules.get(name)
    if child is None or next(child.parameters(), None) is None:
        return device_of(model)
    return _home(child, rest)


def _read_tensors(
    folder: Path, manifest: Manifest, on_disk: set[str], device_for: Callable[[str], torch.device]
) -> tuple[dict[str, Tensor], dict[int, paging.Stored]]:
    """Read the tensors by name. Those named in `on_disk` get a placeholder instead.

    Also returns where each placeholder's values are stored, by the placeholder's id.
    """
    tensors, sources = {}, {}
    for name in manifest.tensor_files:
        for key, mapped in mapped_tensors(folder / name):
            if key in on_disk:
                tensors[key] = paging.placeholder(mapped, device_for(key))
                sources[id(tensors[key])] = paging.Stored(folder / name, key)
            else:  # a copy, since someone may overwrite the file while the model runs
                tensors[key] = mapped.to(device_for(key), copy=True)
    if lost := [name for name in manifest.tied.values() if name not in tensors]:
        raise PtqError(f"{folder} is damaged: it lacks {listing(lost)}")
    return tensors | {alias: tensors[name] for alias, name in manifest.tied.items()}, sources


def _float_layer(model: nn.Module, name: str, stored: StoredLayer, folder: Path) -> nn.Module:
    module = _module(model, name, stock_class, "linear or convolution layer", folder)
    for key, found in geometry_of(module):
        if found != (expected := getattr(stored.geometry, key)):
            raise _mismatch(folder, f"{name} has {key} {found}, not {expected}")
    return module


def _module(
    model: nn.Module, name: str, fits: Callable[[Any], bool], what: str, folder: Path
) -> nn.Module:
    with explained(f"the model does not match {folder}"):
        module = model.get_submodule(name)
    if isinstance(module, QuantLayer):
        raise PtqError("the model is already quantized. Load into a float model.")
    if not name or not fits(module):
        found = type(module).__name__
        raise _mismatch(folder, f"{name!r} is a {found}, and no {what}")
    return module


def _match_float_tensors(
    model: nn.Module, layers: dict[nn.Module, nn.Module], tensors: dict[str, Tensor], folder: Path
) -> list[tuple[nn.Module, str, Tensor]]:
    """Pair each parameter and buffer outside the quantized layers with its stored tensor."""
    assignments, unused, problems = [], dict(tensors), []
    replaced = {inner for layer in layers for inner in layer.modules()}
    for prefix, module in model.named_modules(remove_duplicate=False):
        dotted = f"{prefix}." if prefix else ""
        if module in layers:
            for key in layers[module].state_dict():
                unused.pop(dotted + key, None)
        if module in replaced:
            continue
        for key, current in (*module._parameters.items(), *module._buffers.items()):
            stored = unused.pop(dotted + key, None)
            derived = key in module._non_persistent_buffers_set  # a cache may have any size
            if stored is None:
                if current is not None and not derived:
                    problems.append(f"the checkpoint has no {dotted}{key}")
            elif derived or (current is not None and current.shape == stored.shape):
                assignments.append((module, key, stored))
            else:
                problems.append(f"{dotted}{key} is not of shape {list(stored.shape)}")
    problems += [f"the model has no {name}" for name in unused]
    if problems:
        raise _mismatch(folder, listing(problems, 3))
    return assignments


def _mismatch(folder: Path, difference: str) -> PtqError:
    return PtqError(f"the model does not match {folder}: {difference}")
