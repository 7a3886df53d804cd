"""Finding the features that a quantized model uses, and refusing those that a target lacks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from typing import Any

from torch import nn

from ptq.errors import PtqError, listing
from ptq.execution.batches import is_graph
from ptq.layers import QuantLayer, parts_of, quant_embeddings, quant_layers
from ptq.layers.attention import quant_attentions
from ptq.layers.records import record_of
from ptq.layers.rewrites import REWRITES, rewrites_in
from ptq.numerics.formats import FORMATS, MOST_INT8_TERMS
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.operators import COMMON_OPERATORS
from ptq.recipe import Recipe
from ptq.targets import Target
from ptq.targets.features import (
    LEFT_IN_FLOAT,
    TURNED_OFF_BY,
    Feature,
    attention_features,
    formats,
    lacked,
    scale_formats,
)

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
_KNOWN_FIELDS |= {"scale_format", "rotation", "via_fp8"}
# A built-in recipe counts as the one in use even if these keys were changed.
_CHOICE_OF_LAYERS = {"include", "exclude", "kv_cache", "embeddings", "overrides", "quality"}
_CHOICE_OF_LAYERS |= {"attention"}


def require(
    model: nn.Module, target: Target, problems: Mapping[str, list[str]] | None = None
) -> None:
    """Refuse a model that uses a feature which the target lacks, and say what to change.

    `problems` adds what the exporter has found itself: each description, with its layers' names.
    """
    used = features_of(model)
    refused = {feature: used[feature] for feature in lacked(used, target.accepts)}
    refused |= {problem: names for problem, names in (problems or {}).items() if names}
    if refused:
        faults = "; ".join(f"{feature} ({listing(names, 3)})" for feature, names in refused.items())
        advice = _advice(model, target, refused.keys())
        raise PtqError(f"{target.title} cannot represent {faults}. {advice}.")


def _advice(model: nn.Module, target: Target, refused: Set[str]) -> str:
    """Lines that turn the features off; or else another recipe; or else fewer layers."""
    if Feature.ONNX_SOURCE in refused:
        return "Export it to ONNX"
    if refused <= LEFT_IN_FLOAT:
        return f"Calibrate with --target {target.name}, which leaves those in float"
    lines = dict.fromkeys(f"`{line}`" for key, line in TURNED_OFF_BY.items() if key in refused)
    is_transposed = any(layer.geometry.transposed for layer in quant_layers(model).values())
    if is_transposed and Feature.OTHER_OPERATOR in refused:
        return "No recipe makes an nn.Linear of a Conv1D, so export this model to ONNX"
    if not refused <= TURNED_OFF_BY.keys():
        if recipe := recipe_to_advise(model, target):
            return f"Use the recipe {recipe}"
        lines["`exclude` for those layers"] = None
    return f"Calibrate with {' and '.join(lines)} in the recipe"


def recipe_to_advise(model: nn.Module, target: Target) -> str | None:
    """The target's recipe whose format is most like the model's. None if that one is in use."""
    first: Any = next(iter((quant_layers(model) or quant_embeddings(model)).values()))
    own = FORMATS[first.record.weights.format]
    recipes = {name: Recipe.load(name) for name in target.recipes}
    theirs = {name: FORMATS[recipe.weights.format] for name, recipe in recipes.items()}
    best = min(recipes, key=lambda name: (theirs[name] != own, theirs[name].bits != own.bits))
    in_use = recipe_of(model).model_dump(exclude=_CHOICE_OF_LAYERS)
    return None if in_use == recipes[best].model_dump(exclude=_CHOICE_OF_LAYERS) else best


def recipe_of(model: nn.Module) -> Recipe:
    """The recipe that the model was calibrated with. An imported model gets the defaults."""
    return Recipe.load(record_of(model).recipe or {})


def features_of(model: nn.Module) -> dict[str, list[str]]:
    """Each feature that the model uses, with the names of the modules that use it."""
    record, found = record_of(model), defaultdict[str, list[str]](list)
    for name, layer in quant_layers(model).items():
        for feature in _features(layer):
            found[feature].append(name)
    found[Feature.ONNX_SOURCE] += ["the whole model"] * is_graph(model)
    found[Feature.MERGED_BATCHNORM] += record.folded_norms
    for name, module in rewrites_in(model).items():
        found[REWRITES[type(module)]].append(name)
    for name, embedding in quant_embeddings(model).items():
        if name.rpartition(".")[0] in found[Feature.RECURRENT]:
            continue
        of_ggml = formats(*GGML_TYPES.keys() & {embedding.record.weights.format})
        for feature in (Feature.EMBEDDINGS, *of_ggml):
            found[feature].append(name)
    if cache := record.kv_cache:
        found[Feature.KV_CACHE] += cache.attentions
        found[Feature.OTHER_CACHE] += cache.attentions * (cache.spec.format != "e4m3fnuz")
    for name, attention in quant_attentions(model).items():
        for feature in attention_features(attention.scheme.format.name, attention.centres):
            found[feature].append(name)
    return {feature: names for feature, names in found.items() if names}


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
        Feature.SIGNED_SCALES: layer.record.weights.signed_scales,
        Feature.VIA_FP8: weights.via_fp8,
        Feature.INPUT_GROUPS: inputs.grouped,
        Feature.ROTATION: parts.inputs.transform.rotation,
        Feature.MIXED_FORMATS: rounds and weights.format != inputs.format,
        Feature.OTHER_OPERATOR: geometry.op != "linear" or geometry.transposed,
        Feature.OTHER_CONVOLUTION: geometry.op not in COMMON_OPERATORS,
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
