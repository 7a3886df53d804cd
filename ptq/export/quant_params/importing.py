"""Importing the quant_params.json and params.safetensors that Brevitas, or ptq, wrote."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ptq.calibrate.selection import select_layers
from ptq.errors import PtqError, explained, listing, warn
from ptq.execution.placement import placed
from ptq.execution.precision import without_autocast
from ptq.export.quant_params.attention import is_attention_entry, read_attention
from ptq.files import PathLike
from ptq.layers import QuantLayer, build_layer, swap_layers
from ptq.layers.geometry import geometry_of, obstacle, stock_class
from ptq.layers.quant_params import ENTRIES_FILE, WEIGHTS_FILE, read_entry, read_multiplier
from ptq.layers.records import ModelRecord, Skipped, attach_record
from ptq.layers.swap import Model
from ptq.models.provenance import fingerprint, provenance_of
from ptq.numerics.quantizer import InputTransform
from ptq.recipe import Recipe
from ptq.text_files import open_text


@without_autocast()
def import_quant_params(folder: PathLike, model: Model, *, skip_unsupported: bool = False) -> Model:
    """Load the weights into `model`, a float instance of the architecture, and quantize it.

    `folder` may be the JSON file itself. An entry that ptq cannot honour is an error; with
    `skip_unsupported`, its module stays in float. If this raises, the model is as it was.
    """
    with placed(model):
        candidates, _, skipped = select_layers(model, Recipe(quantize_head=True))
    entries, stored = _read(Path(folder).expanduser())
    state, provenance = model.state_dict(keep_vars=True), provenance_of(model)
    _check_tensors(state, stored, entries)
    provenance = provenance.model_copy(update={"fingerprint": fingerprint(model.parameters())})

    layers, refused = dict[str, QuantLayer](), dict[str, str]()
    for name, entry in entries.items():
        try:
            if not is_attention_entry(name, entry):
                layers[name] = _layer(model, name, entry, stored)
        except PtqError as error:
            refused[name] = str(error)
    attention, unfit = read_attention(model, entries)
    refused |= unfit
    if not (layers or refused):
        raise PtqError("the entries quantize only attention, and ptq needs a quantized layer too")
    reasons = listing([f"{name} ({reason})" for name, reason in refused.items()], 3)
    if refused and not (skip_unsupported and layers):
        hint = " To leave them in float, pass --skip-unsupported." if layers else ""
        raise PtqError(f"cannot honour these entries: {reasons}.{hint}")
    if refused:
        warn(f"these entries were skipped, and their modules stay in float: {reasons}")
    for name in refused:
        _unsmooth(model, name, entries[name], stored)

    # New tensors, so that a copy of the model which shares the old ones stays as it is.
    values = {id(state[key]): tensor for key, tensor in stored.items() if key in state}
    new = {id(t): _like(values[id(t)], t) for t in state.values()}
    model.load_state_dict({key: new[id(tensor)] for key, tensor in state.items()}, assign=True)
    swap_layers(model, {model.get_submodule(name): layer for name, layer in layers.items()})
    floats = {s.name: s for s in (*skipped, *(c.skipped("it has no entry") for c in candidates))}
    for name, reason in refused.items():
        weights = floats[name].weights if name in floats else 0
        reason = f"its entry was skipped: {reason}"
        floats[name] = Skipped(name=name, reason=reason, weights=weights)
    left = tuple(layer for name, layer in floats.items() if name not in layers)
    attach_record(model, ModelRecord(skipped=left, provenance=provenance))
    if attention:
        attention.apply(model)
    return model


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    found = sorted(path.glob(f"*{ENTRIES_FILE}")) if path.is_dir() else [path]
    if len(found) > 1:
        raise PtqError(f"name one of the files in {path}: {listing([p.name for p in found])}")
    if not (found and found[0].is_file() and found[0].name.endswith(ENTRIES_FILE)):
        raise PtqError(f"{path} is neither a {ENTRIES_FILE} nor a folder that holds one")
    with open_text(found[0]) as file:
        text = file.read()
    with explained(f"{found[0]} is not valid JSON"):
        entries = json.loads(text, object_pairs_hook=_without_repeats)
    if not isinstance(entries, dict) or not entries:
        raise PtqError(f"{found[0]} has to map the names of modules to their entries")
    weights = found[0].with_name(found[0].name.removesuffix(ENTRIES_FILE) + WEIGHTS_FILE)
    with explained(f"cannot read {weights}"):
        return entries, load_file(weights)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is repeated")
        mapping[key] = value
    return mapping


def _check_tensors(
    state: Mapping[str, Tensor], stored: Mapping[str, Tensor], entries: Mapping[str, Any]
) -> None:
    """Require the stored tensors to match the model's state dict.

    A quantized layer may have an extra bias, because bias correction can add one.
    """
    covered = {id(state[key]) for key in stored if key in state}
    added = {f"{name}.bias" for name in entries}
    problems = [f"it lacks {key}" for key, tensor in state.items() if id(tensor) not in covered]
    for key, tensor in stored.items():
        if key not in state and key not in added:
            problems.append(f"the model has no {key}")
        elif key in state and tensor.shape != state[key].shape:
            problems.append(f"{key} is {list(tensor.shape)}, not {list(state[key].shape)}")
        elif tensor.element_size() == 1 and (key not in state or state[key].is_floating_point()):
            problems.append(f"{key} is {tensor.dtype}, not a float weight")
    if problems:
        raise PtqError(f"{WEIGHTS_FILE} does not match the model: {listing(problems, 3)}")


def _layer(model: nn.Module, name: str, entry: Any, stored: Mapping[str, Tensor]) -> QuantLayer:
    with explained("the model has no such module", AttributeError):
        module: Any = model.get_submodule(name)
    if reason := obstacle(module) or (f"{name}.weight" not in stored and "its weight is tied"):
        raise PtqError(reason)
    geometry, dtype, device = geometry_of(module), module.weight.dtype, module.weight.device
    weight = stored[f"{name}.weight"].to(device, torch.float32)
    record, tensors = read_entry(geometry, geometry.stock_layout(weight), entry)
    if (bias := stored.get(f"{name}.bias")) is not None:
        bias = bias.to(device, torch.float32, copy=True)
        tensors["bias"] = own = None if module.bias is None else bias.to(dtype)
        offset = bias if own is None else bias - own.float()
        tensors["bias_offset"] = offset if offset.any() else None
    return build_layer(record, tensors, dtype)


def _unsmooth(model: nn.Module, name: str, entry: Any, stored: dict[str, Tensor]) -> None:
    """Change a skipped layer's tensors in `stored` so that they work in a float layer.

    The stored weight expects an input scaled by `smoothquant_mul`. A float layer does not scale its
    input, so the multiplier is folded back into the weight.
    """
    module: Any = dict(model.named_modules(remove_duplicate=False)).get(name)
    if f"{name}.bias" in stored and getattr(module, "bias", None) is None:
        del stored[f"{name}.bias"]  # it corrected an error that the float layer does not make
    if not isinstance(entry, Mapping) or entry.get("smoothquant_mul") is None:
        return
    if module is None or not stock_class(module) or f"{name}.weight" not in stored:
        raise PtqError(f"cannot skip {name}: its smoothquant_mul would be lost")
    geometry = geometry_of(module)
    try:
        mul = read_multiplier(geometry, entry)
    except PtqError as error:
        raise PtqError(f"cannot skip {name}: {error}") from None
    weight = InputTransform(mul=mul).out_of_weight(geometry.stock_layout(stored[f"{name}.weight"]))
    stored[f"{name}.weight"] = geometry.stock_layout(weight)


def _like(value: Tensor, current: Tensor) -> Tensor:
    """Copy `value` with the device and dtype of `current`, as a Parameter if `current` is one."""
    value = value.to(current.device, current.dtype, copy=True)
    is_parameter = isinstance(current, nn.Parameter)
    return nn.Parameter(value, current.requires_grad) if is_parameter else value
