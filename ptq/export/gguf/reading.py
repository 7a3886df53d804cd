"""A GGUF file's tensors, each beside the rows of the model that it stands for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ptq.errors import PtqError, listing
from ptq.execution.batches import device_of
from ptq.export.gguf import files
from ptq.export.gguf.by_name import ROPE_DIVISORS, placed_by_name
from ptq.export.gguf.by_value import placed_by_value
from ptq.export.gguf.contents import FROM_TEMPLATE
from ptq.export.gguf.weights import Placement, Weight, weights_of
from ptq.layers import QuantEmbedding, QuantLayer, swap_layers
from ptq.layers.base import QuantModule
from ptq.models.gguf_metadata import family_of


def placement_in(file: Any, model: nn.Module, weights: Mapping[str, Weight]) -> Placement:
    """What each of the file's tensors stands for. Raises, with the reason, if that is not known."""
    if FROM_TEMPLATE in file.fields:
        quantized = [name for name, weight in weights.items() if weight.is_quantized]
        return placed_by_value(file.tensors, weights, quantized)
    ours, theirs = family_of(model).name, file.fields["general.architecture"].contents()
    if ours != theirs:
        raise PtqError(f"its architecture is {theirs}, and not {ours}")
    placement = placed_by_name(model, weights)
    found = {t.name: files.shape_of(t) for t in file.tensors if t.name != ROPE_DIVISORS}
    expected = {name: weights[source.name].shape for name, (source,) in placement.items()}
    if odd := [name for name in found | expected if found.get(name) != expected.get(name)]:
        raise PtqError(f"the two do not have the same {listing(odd, 3)}")
    return placement


def with_weights_of(model: nn.Module, path: Path) -> nn.Module:
    """The model with float layers in place of its quantized ones, and the file's values in all."""
    file, weights = files.opened(path), weights_of(model)
    try:
        placement = placement_in(file, model, weights)
    except PtqError as reason:
        raise PtqError(f"{path} is not a file of this checkpoint's model: {reason}") from None
    values = {name: torch.cat([*weight.values()]) for name, weight in weights.items()}
    for tensor in (each for each in file.tensors if each.name in placement):
        sources = placement[tensor.name]
        parts = torch.cat([*files.decoded(tensor)]).flatten().chunk(len(sources))
        for (name, rows), part in zip(sources, parts, strict=True):
            own = values[name]
            own[slice(None) if rows is None else rows] = part.reshape(-1, *own.shape[1:])
    tables, device = {}, device_of(model)
    with torch.no_grad():
        for name, weight in weights.items():
            if weight.is_quantized:
                table = values.pop(name).to(device, weight.module.float_dtype)
                tables[weight.module] = nn.Parameter(table, requires_grad=False)
            else:
                own = getattr(weight.module, weight.key)
                own.data = weight.oriented(values.pop(name).reshape(weight.shape)).to(own)
                if isinstance(weight.module, QuantLayer):  # the file's bias includes it
                    weight.module.bias_offset = None
    quantized = [module for module in model.modules() if isinstance(module, QuantModule)]
    swap_layers(model, {module: _in_float(module, tables) for module in quantized})
    return model


def _in_float(module: Any, tables: Mapping[nn.Module, nn.Parameter]) -> nn.Module:
    rows, width = module.record.geometry.shape
    if isinstance(module, QuantEmbedding):
        embedding = nn.Embedding(rows, width, device="meta")
        embedding.weight, gain = tables[module.holder or module], module.record.gain
        embedding.register_forward_hook(lambda _, __, found: found * gain)
        return embedding
    layer = nn.Linear(width, rows, device="meta")
    layer.weight, layer.bias = tables[module], module.bias
    return layer
