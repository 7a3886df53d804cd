"""One layer in the terms of compressed-tensors: its entry in the config, and its tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.execution.paging import own_tensors, resident
from ptq.export import state
from ptq.layers import QuantEmbedding, QuantLayer, parts_of
from ptq.layers.embedding import table_of
from ptq.numerics.formats import FORMATS
from ptq.numerics.packing import pack
from ptq.numerics.quantized import Quantized
from ptq.recipe import InputSpec, WeightSpec
from ptq.recipe.settings import Spec
from ptq.targets import vllm

PACKED_INTEGERS = "pack-quantized"
# By the formats of the codes and of their scales.
_BLOCK_FORMATS = {
    ("e2m1", "e4m3fn"): "nvfp4-pack-quantized",
    ("e2m1", "e8m0"): "mxfp4-pack-quantized",
    ("e4m3fn", "e8m0"): "mxfp8-quantized",
}
_SCALE_DTYPES = {"e4m3fn": "torch.float8_e4m3fn", "e8m0": "torch.uint8"}


def entry(layer: QuantLayer, is_expert: bool) -> dict[str, Any]:
    """The layer's group in `config_groups`, without its targets."""
    weights, inputs = layer.record.weights, layer.record.inputs
    strategy = "tensor" if _has_one_scale(layer, is_expert) else "channel"
    of_weights, of_inputs = arguments(weights, strategy) | _groups(weights), None
    if parts_of(layer).inputs.rounds:
        of_inputs = arguments(inputs, inputs.granularity, inputs.scaling == "dynamic")
        of_inputs |= _groups(inputs)
        if layer.input_global_scale is not None:
            of_inputs["dynamic"] = "local"  # the groups' scales are, and the global one is not
    return {
        "weights": of_weights | {"symmetric": not weights.zero_point},
        "input_activations": of_inputs,
        "format": _format_of(layer),
    }


def table_entry(embedding: QuantEmbedding) -> dict[str, Any]:
    """Likewise for an embedding, which is a layer of integer weights with its input in float."""
    spec = embedding.record.weights
    weights = arguments(spec, "channel") | _groups(spec)
    return {"weights": weights, "input_activations": None, "format": PACKED_INTEGERS}


def table(embedding: QuantEmbedding) -> dict[str, Tensor]:
    """An embedding's tensors. One that is tied gets a copy, since vLLM ties only float weights."""
    with resident(own_tensors([embedding.holder or embedding])):
        weight, _ = table_of(embedding)
        scale = weight.scale.reshape(len(weight.codes), -1)
        tensors = _packed_integers(weight, slice(None)) | {"weight_scale": scale}
        return {key: tensor.clone() for key, tensor in tensors.items()}


def is_packed(layer: QuantLayer) -> bool:
    """Whether its codes are stored as `weight_packed`, so that it has no `weight`."""
    return "pack" in _format_of(layer)


def arguments(spec: Spec, strategy: str, dynamic: bool = False) -> dict[str, Any]:
    fmt = FORMATS[spec.format]
    kind = {"num_bits": fmt.bits, "type": "int" if fmt.is_integer else "float", "symmetric": True}
    return kind | {"strategy": strategy, "dynamic": dynamic}


def _groups(spec: WeightSpec | InputSpec) -> dict[str, Any]:
    """The arguments that replace those of a channel or a token, if the spec has groups."""
    if spec.group_size is None:
        return {}
    if (rows := getattr(spec, "group_rows", 1)) > 1:
        return {"strategy": "block", "block_structure": [rows, spec.group_size]}
    return {
        "strategy": "tensor_group" if spec.scale_format == "e4m3fn" else "group",
        "group_size": spec.group_size,
        "scale_dtype": _SCALE_DTYPES.get(spec.scale_format),
    }


def _format_of(layer: QuantLayer) -> str:
    weights = layer.record.weights
    if FORMATS[weights.format].is_integer:
        is_w8a8 = parts_of(layer).inputs.rounds and weights.format == "int8"
        return "int-quantized" if is_w8a8 else PACKED_INTEGERS
    return _BLOCK_FORMATS.get((weights.format, weights.scale_format), "float-quantized")


def tensors(layer: QuantLayer, rows: slice, is_expert: bool) -> dict[str, Tensor]:
    """The tensors of these rows of the layer, by their last names."""
    weight, bias = parts_of(layer).weight, state.stock_bias(layer)
    if _has_one_scale(layer, is_expert):
        scale = weight.scale.reshape(1)
    elif weight.scheme.grouped:
        kept, height = range(weight.shape[0])[rows], layer.record.weights.group_rows
        scale = weight.stored_scale[kept.start // height : -(-kept.stop // height)]
    else:
        scale = weight.scale.expand(len(weight.codes))[rows, None]
    found = {
        **_codes(layer, rows),
        "weight_scale": scale,
        "input_scale": None if layer.input_scale is None else layer.input_scale.reshape(1),
        "bias": None if bias is None else bias[rows],
    }
    for key in ("weight_global_scale", "input_global_scale"):
        if (ours := getattr(layer, key)) is not None:
            found[key] = 1 / ours.reshape(1)  # theirs divides. A power of two, so this is exact
    return {key: tensor for key, tensor in found.items() if tensor is not None}


def _codes(layer: QuantLayer, rows: slice) -> dict[str, Tensor]:
    weight = parts_of(layer).weight
    if _format_of(layer) == PACKED_INTEGERS:
        return _packed_integers(weight, rows)
    return {"weight_packed" if is_packed(layer) else "weight": weight.codes[rows]}


def _packed_integers(weight: Quantized, rows: slice) -> dict[str, Tensor]:
    codes, fmt = weight.codes[rows], weight.scheme.format
    # Integers go unsigned into int32 words, lowest bits first. Our int4 bytes are already so.
    unsigned = codes if fmt.bits == 4 else codes.view(torch.uint8) ^ 0x80
    shape = torch.tensor([len(codes), weight.shape[1]])
    found = {"weight_packed": _words(unsigned), "weight_shape": shape}
    if weight.zero_point is not None:  # packed along the output channels
        found["weight_zero_point"] = _words(pack(weight.zero_point[rows].T.float(), fmt)).T
    return found


def _words(rows: Tensor) -> Tensor:
    padded = F.pad(rows, (0, -rows.shape[1] % 4))
    return padded.flatten().view(torch.int32).reshape(len(rows), -1)


def _has_one_scale(layer: QuantLayer, is_expert: bool) -> bool:
    scheme = vllm.scheme_for(layer.record.weights, layer.record.inputs, is_expert)
    return scheme is not None and scheme.weights.endswith("per tensor")


def shared_scales(layer: QuantLayer, is_expert: bool) -> tuple[float | None, ...]:
    """The scales that vLLM keeps only one of, for all the layers that it runs as one."""
    scales = [layer.input_scale, layer.input_global_scale]
    if not is_expert:
        has_one = _has_one_scale(layer, is_expert)
        scales.append(layer.weight_scale if has_one else layer.weight_global_scale)
    return tuple(None if scale is None else scale.item() for scale in scales)
