"""One layer in the terms of compressed-tensors: its entry in the config, and its tensors."""

from typing import Any

from torch import Tensor

from ptq.export import state
from ptq.layers import QuantLayer, parts_of
from ptq.numerics.formats import FORMATS
from ptq.recipe import vllm_rules
from ptq.recipe.settings import Spec


def entry(layer: QuantLayer, is_expert: bool) -> dict[str, Any]:
    """The layer's group in `config_groups`, without its targets."""
    weights, inputs = layer.record.weights, layer.record.inputs
    strategy = "tensor" if _has_one_scale(layer, is_expert) else "channel"
    return {
        "weights": arguments(weights, strategy),
        "input_activations": arguments(inputs, inputs.granularity, inputs.scaling == "dynamic"),
        "format": "int-quantized" if FORMATS[weights.format].is_integer else "float-quantized",
    }


def arguments(spec: Spec, strategy: str, dynamic: bool = False) -> dict[str, Any]:
    fmt = FORMATS[spec.format]
    kind = {"num_bits": fmt.bits, "type": "int" if fmt.is_integer else "float", "symmetric": True}
    return kind | {"strategy": strategy, "dynamic": dynamic}


def tensors(layer: QuantLayer, rows: slice, is_expert: bool) -> dict[str, Tensor]:
    """The tensors of these rows of the layer, by their last names."""
    weight, bias = parts_of(layer).weight, state.stock_bias(layer)
    if _has_one_scale(layer, is_expert):
        scale = weight.scale.reshape(1)
    else:
        scale = weight.scale.expand(len(weight.codes))[rows, None]
    found = {
        "weight": weight.codes[rows],
        "weight_scale": scale,
        "input_scale": None if layer.input_scale is None else layer.input_scale.reshape(1),
        "bias": None if bias is None else bias[rows],
    }
    return {key: tensor for key, tensor in found.items() if tensor is not None}


def _has_one_scale(layer: QuantLayer, is_expert: bool) -> bool:
    scheme = vllm_rules.scheme_for(layer.record.weights, layer.record.inputs, is_expert)
    return scheme is not None and scheme.weights.endswith("per tensor")


def shared_scales(layer: QuantLayer, is_expert: bool) -> tuple[float | None, ...]:
    """The scales that vLLM keeps only one of, for all the layers that it runs as one."""
    has_one = _has_one_scale(layer, is_expert) and not is_expert
    scales = layer.input_scale, layer.weight_scale if has_one else None
    return tuple(None if scale is None else scale.item() for scale in scales)
