"""`load`. Everything is read and checked before the model is touched."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ptq.checkpoint.manifest import Manifest, StoredLayer, check_files, read_manifest
from ptq.errors import PtqError, explained, listing
from ptq.files import PathLike
from ptq.layers import QuantLayer, build_layer, swap_layers
from ptq.layers.experts import Experts, is_stacked
from ptq.layers.geometry import geometry_of, stock_class
from ptq.layers.records import TENSORS, LayerRecord, ModelRecord, attach_record
from ptq.layers.swap import swapped
from ptq.running.batches import device_of
from ptq.running.signature import dtype_named
from ptq.sources.architecture import rebuild


def load(
    folder: PathLike, model: nn.Module | None = None, *, trust_remote_code: bool = False
) -> nn.Module:
    """Load a checkpoint, in eval and QDQ mode.

    A transformers model is rebuilt from the folder, on the CPU. For any other, pass `model`: a
    float instance of the same architecture, with any weights. It is changed in place, stays on
    its device, and is left as it was if this raises.
    """
    folder = Path(folder).expanduser()
    manifest = read_manifest(folder)
    check_files(folder, manifest)
    if model is None:
        model = _rebuild(folder, manifest, trust_remote_code)
    elif not isinstance(model, nn.Module):
        raise PtqError(f"the model has to be a torch.nn.Module, not {type(model).__name__}")
    stacks = [
        _module(model, name, is_stacked, "stack of experts", folder)
        for name in manifest.unstacked_experts
    ]
    with swapped(model, {stack: Experts(stack) for stack in stacks}):
        _fill(model, folder, manifest)
    return model.eval()


def _fill(model: nn.Module, folder: Path, manifest: Manifest) -> None:
    device = device_of(model)
    tensors = _read_tensors(folder, manifest, "cpu" if device.type == "meta" else device)

    layers: dict[nn.Module, nn.Module] = {}
    for name, stored in manifest.layers.items():
        old = _float_layer(model, name, stored, folder)
        own = {key: tensors.get(f"{name}.{key}") for key in (*TENSORS, "bias")}
        try:
            record = LayerRecord(**{key: getattr(stored, key) for key in LayerRecord.model_fields})
            layers[old] = build_layer(record, own, dtype_named(stored.dtype))
        except PtqError as error:
            raise PtqError(f"{folder} is damaged: in {name}, {error}") from None
    for name in manifest.folded_norms:
        norm = _module(model, name, lambda m: isinstance(m, nn.BatchNorm2d), "BatchNorm2d", folder)
        layers[norm] = nn.Identity()
    assignments = _match_the_rest(model, layers, tensors, folder)

    parameters: dict[int, nn.Parameter] = {}  # so that tied names get one Parameter
    for module, key, tensor in assignments:
        if (old_parameter := module._parameters.get(key)) is not None:
            new = nn.Parameter(tensor, old_parameter.requires_grad)
            tensor = parameters.setdefault(id(tensor), new)
        setattr(module, key, tensor)
    swap_layers(model, layers)
    attach_record(model, ModelRecord(**{k: getattr(manifest, k) for k in ModelRecord.model_fields}))


def tensor_names(folder: Path, manifest: Manifest) -> set[str]:
    names = set(manifest.tied)
    for name in manifest.tensor_files:
        with explained(f"cannot read {folder / name}"), safe_open(folder / name, "pt") as file:
            names.update(file.keys())
    return names


def _rebuild(folder: Path, manifest: Manifest, trust_remote_code: bool) -> nn.Module:
    if manifest.architecture is None:
        raise PtqError(
            f"{folder} holds a custom model, and a checkpoint never names code to run. Pass the "
            "model: --model file.py:function, or in Python, ptq.load(folder, model)."
        )
    dtype = next((dtype_named(layer.dtype) for layer in manifest.layers.values()), None)
    model: Any = rebuild(folder, manifest.architecture, dtype, trust_remote_code)
    vars(model)["name_or_path"] = str(folder)  # where its tokenizer is
    return model


def _read_tensors(
    folder: Path, manifest: Manifest, device: torch.device | str
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in manifest.tensor_files:
        with explained(f"cannot read {folder / name}"), safe_open(folder / name, "pt") as file:
            # Copied out of the mapped file, which someone may overwrite while the model runs.
            tensors |= {key: file.get_tensor(key).to(device, copy=True) for key in file.keys()}  # noqa: SIM118
    if lost := [name for name in manifest.tied.values() if name not in tensors]:
        raise PtqError(f"{folder} is damaged: it lacks {listing(lost)}")
    return tensors | {alias: tensors[name] for alias, name in manifest.tied.items()}


def _float_layer(model: nn.Module, name: str, stored: StoredLayer, folder: Path) -> nn.Module:
    with explained(f"the model does not match {folder}"):
        module = model.get_submodule(name)
    if isinstance(module, QuantLayer):
        raise PtqError("the model is already quantized. Load into a float model.")
    if not name or not stock_class(module):
        raise PtqError(f"the model does not match {folder}: {name!r} is a {type(module).__name__}")
    for key, found in geometry_of(module):
        if found != (expected := getattr(stored.geometry, key)):
            raise PtqError(
                f"the model does not match {folder}: {name} has {key} {found}, not {expected}"
            )
    return module


def _module(
    model: nn.Module, name: str, fits: Callable[[Any], bool], what: str, folder: Path
) -> nn.Module:
    with explained(f"the model does not match {folder}"):
        module = model.get_submodule(name)
    if not name or not fits(module):
        raise PtqError(f"the model does not match {folder}: {name!r} is no {what}")
    return module


def _match_the_rest(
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
        raise PtqError(f"the model does not match {folder}: {listing(problems, 3)}")
    return assignments
