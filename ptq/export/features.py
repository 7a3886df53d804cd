"""What a quantized model makes use of. Each exporter lists the features that it accepts.

Any other feature is refused by name before a file is written. So a new format, scheme or tensor
stays out of every export until that exporter lists it.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from enum import StrEnum
from typing import Any

from torch import nn

from ptq.errors import PtqError, listing
from ptq.kernels.matmul import MOST_INT8_TERMS
from ptq.layers import QuantLayer, parts_of, quant_embeddings, quant_layers
from ptq.layers.records import record_of


class Feature(StrEnum):
    """Something that not every export format can represent. The value names it in errors."""

    MERGED_BATCHNORM = "a BatchNorm merged into its convolution"
    EXPERTS = "quantized experts"
    EMBEDDINGS = "quantized embeddings"
    KV_CACHE = "a quantized KV cache"
    FLOAT_INPUTS = "inputs that stay in float"
    WEIGHT_GROUPS = "weight scales for groups"
    WEIGHT_TILES = "weight scales for tiles"
    INPUT_GROUPS = "input scales for groups"
    GLOBAL_SCALE = "a global scale"
    ROTATION = "a rotation of the input"
    OTHER_OPERATOR = "a layer other than nn.Linear"
    MIXED_FORMATS = "inputs and weights in different formats"
    CHANNEL_SCALES = "per-channel weight scales"
    ZERO_POINT = "a zero point"
    INT4_ZERO_POINT = "a zero point in 4 bits"
    MULTIPLIER = "an unfolded multiplier"
    SHIFT = "a shift"
    DYNAMIC = "a dynamic input scale"
    ADJUSTED_DYNAMIC = "a dynamic scale with a margin or a power of two"
    ADDED_BIAS = "a bias that the architecture lacks"
    HALF_BIAS = "a bias correction in half precision"
    OUTPUT_SCALE = "a quantized output"
    CHANNEL_OUTPUT_SCALES = "an output scale for each channel"
    LONG_INTEGER_SUM = "a sum that could overflow 32 bits"


# The feature that each of a layer's tensors needs. None means that every exporter supports it.
_TENSORS = {
    **dict.fromkeys(("weight_codes", "weight_scale", "input_scale", "bias", "bias_offset")),
    "weight_zero_point": None,  # its feature depends on the format
    **dict.fromkeys(("weight_global_scale", "input_global_scale"), Feature.GLOBAL_SCALE),
    "input_mul": Feature.MULTIPLIER,
    "input_shift": Feature.SHIFT,
    "output_scale": Feature.OUTPUT_SCALE,
}
# The fields of Scheme and InputTransform that `_features` handles. Any other field that is set
# counts as an unknown feature.
_KNOWN_FIELDS = {"format", "block_rows", "block_columns", "power_of_two", "margin", "shift", "mul"}
_KNOWN_FIELDS |= {"scale_format", "rotation"}


def formats(*names: str) -> set[str]:
    """The features that stand for these number formats, for an exporter's accepted set."""
    return {f"the format {name}" for name in names}


def scale_formats(*names: str) -> set[str]:
    """Likewise for the formats of scales, other than float32."""
    return {f"scales in {name}" for name in names}


def require(
    model: nn.Module,
    accepted: Container[str],
    consumer: str,
    recipe: str,
    problems: Mapping[str, list[str]] | None = None,
) -> None:
    """Refuse a model that uses a feature outside `accepted`, and suggest `recipe` instead.

    `consumer` names the export format in the error. `problems` adds what the exporter has found
    itself: each description, with the names of the layers that it affects.
    """
    layers, record = quant_layers(model), record_of(model)
    found: dict[str, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        for feature in _features(layer):
            found[feature].append(name)
    found[Feature.MERGED_BATCHNORM] += record.folded_norms
    found[Feature.EXPERTS] += record.unstacked_experts
    found[Feature.EMBEDDINGS] += quant_embeddings(model)
    found[Feature.KV_CACHE] += record.kv_cache.attentions if record.kv_cache else ()
    refused = {f: names for f, names in found.items() if f not in accepted} | dict(problems or {})
    if texts := [f"{feature} ({listing(names, 3)})" for feature, names in refused.items() if names]:
        raise PtqError(f"{consumer} cannot represent {'; '.join(texts)}. Use the recipe {recipe}.")


def _features(layer: QuantLayer) -> Iterator[str]:
    parts, geometry, corrected = parts_of(layer), layer.geometry, layer.bias_offset is not None
    weights, inputs, rounds = parts.weight.scheme, parts.inputs.scheme, parts.inputs.rounds
    dynamic = rounds and parts.inputs.scale is None
    quantizers = {"input": parts.inputs} | ({"output": parts.outputs} if parts.outputs else {})
    schemes = {"weight": weights} | {side: q.scheme for side, q in quantizers.items() if q.rounds}
    yield from sorted(formats(*(scheme.format.name for scheme in schemes.values())))
    yield from sorted(scale_formats(*filter(None, (s.scale_format for s in schemes.values()))))
    part: Any
    for part in (*schemes.values(), *(each.transform for each in quantizers.values())):
        new = (key for key in part._fields if key not in _KNOWN_FIELDS)
        yield from (f"the setting {key}" for key in new if getattr(part, key))
    has_zero_point = parts.weight.zero_point is not None
    has = {
        Feature.FLOAT_INPUTS: not rounds,
        Feature.WEIGHT_GROUPS: weights.grouped and weights.block_rows == 1,
        Feature.WEIGHT_TILES: weights.grouped and weights.block_rows != 1,
        Feature.ZERO_POINT: has_zero_point and weights.format.bits == 8,
        Feature.INT4_ZERO_POINT: has_zero_point and weights.format.bits == 4,
        Feature.INPUT_GROUPS: inputs.grouped,
        Feature.ROTATION: parts.inputs.transform.rotation,
        Feature.MIXED_FORMATS: rounds and weights.format != inputs.format,
        Feature.OTHER_OPERATOR: geometry.op != "linear" or geometry.transposed,
        Feature.CHANNEL_SCALES: weights.block_rows and not weights.grouped,
        Feature.DYNAMIC: dynamic,
        Feature.ADJUSTED_DYNAMIC: dynamic and (inputs.power_of_two or inputs.margin),
        Feature.ADDED_BIAS: corrected and layer.bias is None,
        Feature.HALF_BIAS: corrected and layer.bias is not None and layer.float_dtype.itemsize < 4,
        Feature.CHANNEL_OUTPUT_SCALES: layer.output_scale is not None and layer.output_scale.dim(),
        Feature.LONG_INTEGER_SUM: weights.format.is_integer
        and rounds
        and geometry.reduction > MOST_INT8_TERMS,
    }
    yield from filter(None, (_TENSORS.get(key, f"the tensor {key}") for key in layer.state_dict()))
    yield from (feature for feature, applies in has.items() if applies)
