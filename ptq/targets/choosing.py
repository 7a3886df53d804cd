"""Choosing a recipe for a target, and telling before any work whether a target takes a recipe."""

from collections.abc import Iterable, Iterator, Sequence

from ptq.errors import PtqError, listing
from ptq.numerics.formats import UNQUANTIZED, format_named
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.operators import COMMON_OPERATORS
from ptq.recipe import LayerSettings, Recipe, RecipeLike
from ptq.targets import LLAMA_CPP, TARGETS, VLLM, Target, target_of, vllm
from ptq.targets.features import (
    TURNED_OFF_BY,
    Feature,
    attention_features,
    formats,
    lacked,
    scale_formats,
)

DEFAULTS = {8: "fp8-mi300", 4: "int4"}
"""For each number of bits, the recipe when no target is named."""
# What a recipe in fewer bits takes over from the user's.
_KEPT_IN_FEWER_BITS: tuple[str, ...] = ("include", "exclude", "quantize_head", "embeddings")
_KEPT_IN_FEWER_BITS += ("kv_cache", "attention")


def target_named(name: str | None) -> Target | None:
    key = None if name is None else str(name).strip().lower()
    if key is not None and key not in TARGETS:
        raise PtqError(f"the target {name!r} is not one of: {', '.join(TARGETS)}")
    return None if key is None else TARGETS[key]


def bits_of(settings: LayerSettings) -> int:
    return format_named(settings.weights.format).bits


def recipe_name(target: Target | None, bits: int | None, to_fit_a_size: bool = False) -> str:
    """The most accurate quick recipe that the target runs on its fast kernels.

    To fit a size, llama.cpp's types are chosen later, which needs the solver for the smallest.
    """
    if to_fit_a_size and target is LLAMA_CPP and bits is None:
        bits = 4
    if bits not in (None, *DEFAULTS):
        raise PtqError(f"the bits are 8 or 4; got {bits!r}")
    if name := recipe_in(target, bits or 8):
        return name
    others = listing([each.name for each in TARGETS.values() if recipe_in(each, bits or 8)])
    raise PtqError(f"{target and target.title} takes no recipe in {bits} bits. These do: {others}")


def recipe_in(target: Target | None, bits: int) -> str | None:
    names = target.recipes if target else DEFAULTS.values()
    return next((name for name in names if bits_of(Recipe.load(name)) == bits), None)


def chosen_recipe(
    given: RecipeLike | None, target: Target | None, bits: int | None, changes: Iterable[str] = ()
) -> Recipe:
    """The given recipe, or else the target's. Raises unless it suits the target and the bits."""
    recipe = Recipe.load(recipe_name(target, bits) if given is None else given, changes)
    if bits is not None and bits_of(recipe) != bits:
        raise PtqError(f"the recipe's weights have {bits_of(recipe)} bits, and not {bits!r}")
    if target is None:
        return recipe
    if recipe.attention and Feature.CENTRED_ATTENTION not in target.accepts:
        recipe = Recipe.load(recipe, ["attention.centre=false"])  # it has no place for the means
    if Feature.OTHER_CONVOLUTION not in target.accepts:
        operators = tuple(name for name in recipe.operators if name in COMMON_OPERATORS)
        recipe = recipe.model_copy(update={"operators": operators})
    base = recipe.settings_for([])
    stacked = [base, *(base.overridden(override).settled() for override in recipe.overrides)]
    refused = lacked((f for each in stacked for f in features_of(recipe, each)), target.accepts)
    if target is VLLM and not refused:
        refused = [
            f"weights in {vllm.scheme_key(s.weights)} with inputs in {vllm.scheme_key(s.inputs)}"
            for s in stacked
            if not (s.conflict() or vllm.scheme_for(s.weights, s.inputs, False))
        ]
    refuse(target, recipe, refused)
    # A target that fuses layers, or keeps some in float, needs calibration to keep its rules.
    if target.fused or target.in_float:
        return Recipe.load(recipe, [f"server={target.name}"])
    other = target_of(recipe)
    return Recipe.load(recipe, ["server=none"] if other and other.in_float else [])


def refuse(target: Target, recipe: Recipe, features: Sequence[str], where: str = "") -> None:
    """Raise if there are any of these features, which the target lacks, and say what to change."""
    if not (features := list(dict.fromkeys(features))):
        return
    if all(feature in TURNED_OFF_BY for feature in features):
        lines = dict.fromkeys(f"`{TURNED_OFF_BY[feature]}`" for feature in features)
        advice = f"Put {' and '.join(lines)} in the recipe"
    elif _differs(recipe, own := recipe_in(target, bits_of(recipe)) or target.recipes[0]):
        advice = f"Its own recipe is {own}, which the target alone chooses"
    else:
        advice = "Choose another target, or `exclude` those layers"
    raise PtqError(f"{target.title} cannot represent {'; '.join(features)}{where}. {advice}.")


def _differs(recipe: Recipe, built_in: str) -> bool:
    return Recipe.load(built_in).model_copy(update={"operators": recipe.operators}) != recipe


def in_fewer_bits(recipe: Recipe, target: Target | None) -> Recipe | None:
    """The target's 4-bit recipe, for the layers that this one selects. None if there is none."""
    if bits_of(recipe) == 4 or (name := recipe_in(target, 4)) is None:
        return None
    kept = recipe.model_dump(mode="json", include={*_KEPT_IN_FEWER_BITS, "operators", "server"})
    return Recipe.load({"extends": name, **kept})


def features_of(recipe: Recipe, settings: LayerSettings) -> Iterator[str]:
    """The features that a layer with these settings may come to use, whatever the model."""
    weights, inputs, smoothing = settings.weights, settings.inputs, settings.smoothing
    rounds, bits = inputs.format != UNQUANTIZED.name, bits_of(settings)
    specs = (weights, inputs) if rounds else (weights,)
    dynamic = rounds and inputs.scaling == "dynamic"
    yield from sorted(formats(*(spec.format for spec in specs)))
    yield from sorted(scale_formats(*{spec.scale_format for spec in specs} - {"float32"}))
    if recipe.embeddings and recipe.embeddings.format in GGML_TYPES:
        yield from formats(recipe.embeddings.format)
    if recipe.attention:
        yield from attention_features(recipe.attention.format, recipe.attention.centre)
    has = {
        Feature.KV_CACHE: recipe.kv_cache,
        Feature.OTHER_CACHE: recipe.kv_cache and recipe.kv_cache.format != "e4m3fnuz",
        Feature.EMBEDDINGS: recipe.embeddings,
        Feature.FLOAT_INPUTS: not rounds,
        Feature.WEIGHT_GROUPS: weights.group_size and weights.group_rows == 1,
        Feature.WEIGHT_TILES: weights.group_rows > 1,
        Feature.INPUT_GROUPS: inputs.group_size,
        Feature.GLOBAL_SCALE: any(spec.scale_format == "e4m3fn" for spec in specs),
        Feature.ROTATION: inputs.rotation,
        Feature.MIXED_FORMATS: rounds and weights.format != inputs.format,
        Feature.CHANNEL_SCALES: weights.granularity == "channel" and not weights.group_size,
        Feature.INT4_ZERO_POINT: weights.zero_point and bits == 4,
        Feature.SIGNED_SCALES: weights.signed_scales,
        Feature.VIA_FP8: weights.via_fp8,
        Feature.MULTIPLIER: smoothing.alpha != "none" and smoothing.fold != "only",
        Feature.SHIFT: inputs.shift,
        Feature.DYNAMIC: dynamic,
        Feature.ADJUSTED_DYNAMIC: dynamic
        and not inputs.group_size
        and (inputs.power_of_two or inputs.margin),
    }
    yield from (feature for feature, applies in has.items() if applies)
