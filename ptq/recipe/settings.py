"""The keys of a recipe, with their types and defaults. The JSON Schema is made from these."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    field_serializer,
)

from ptq.recipe.patterns import valid_pattern


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _alpha(value: Any) -> Any:
    word = str(value).lower()
    if word in ("none", "no", "off", "false", "null"):
        return "none"
    try:
        if 0 <= float(word) <= 1:
            return float(word)
    except ValueError:
        pass
    raise ValueError(f"expected a number from 0 to 1, or none; got {value!r}")


def _one_or_many(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str) else value


FormatName = Literal["e4m3fnuz", "e4m3fn", "e5m2", "e5m2fnuz", "int8"]
Pattern = Annotated[str, AfterValidator(valid_pattern)]
Patterns = Annotated[
    tuple[Pattern, ...],
    BeforeValidator(_one_or_many),
    WithJsonSchema({"type": ["array", "string", "null"], "items": {"type": "string"}}),
]
Alpha = Annotated[Annotated[float, Field(ge=0, le=1)] | Literal["none"], BeforeValidator(_alpha)]


class Strict(BaseModel):
    """An immutable record that rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


class Spec(Strict):
    """How one tensor is quantized."""

    format: FormatName = "e4m3fnuz"
    """The 8-bit format of the codes."""
    range: Literal["max", "percentile", "mse"] = "max"
    """How the magnitude that maps to the format's largest value is chosen."""
    percentile: Annotated[float, Field(ge=50, le=100), BeforeValidator(_not_a_boolean)] = 99.99
    """With range: percentile, the percentage of magnitudes that stay unclipped."""
    power_of_two: bool = False
    """Round each scale up to a power of two."""
    margin: Annotated[int, Field(ge=0, le=16), BeforeValidator(_not_a_boolean)] = 0
    """Headroom: each scale is multiplied by 2 to this power."""


class WeightSpec(Spec):
    """How a layer's weight is quantized."""

    granularity: Literal["channel", "tensor"] = "channel"
    """One scale for each output channel, or one for the whole weight."""
    rounding: Literal["nearest"] = "nearest"
    """How a weight is given its code."""


class InputSpec(Spec):
    """How a layer's input is quantized."""

    granularity: Literal["tensor", "token"] = "tensor"
    """One scale for the whole input, or one for each token (for a convolution, each image)."""
    scaling: Literal["static", "dynamic"] = "static"
    """Static scales come from calibration; dynamic ones from each input as it arrives."""


class Smoothing(Strict):
    """SmoothQuant: moves range from a layer's input channels into its weight columns."""

    alpha: Alpha = 0.5
    """How much of the range moves, from 0 to 1, or none for no multiplier."""
    fold: Literal[False] = False
    """Multipliers stay in the layer that they belong to."""


class LayerSettings(Strict):
    """Everything that can differ from layer to layer."""

    weights: WeightSpec = WeightSpec()
    inputs: InputSpec = InputSpec()
    smoothing: Smoothing = Smoothing()

    def conflict(self) -> str | None:
        """Why these settings cannot be used together, if they cannot."""
        if self.inputs.granularity == "token" and self.inputs.scaling == "static":
            return "inputs.granularity: token needs inputs.scaling: dynamic"
        if self.inputs.scaling == "dynamic" and self.inputs.range != "max":
            return "inputs.scaling: dynamic needs inputs.range: max"
        return None

    def overridden(self, override: "Override") -> Self:
        changes = override.model_dump(exclude_unset=True, exclude={"match"})
        return self.model_validate(merge(self.model_dump(), changes))


class Override(LayerSettings):
    """Settings for the layers that a pattern matches. Keys left out keep their values."""

    match: Pattern
    """A layer name, a glob, or re: and a regular expression."""


class RecipeKeys(LayerSettings):
    """A whole recipe."""

    include: Patterns = ("*",)
    """The layers to quantize."""
    exclude: Patterns = ()
    """Layers to leave in float, even if included."""
    quantize_head: bool = False
    """Whether a language model's output head may be quantized."""
    overrides: Annotated[tuple[Override, ...], BeforeValidator(_one_or_many)] = ()
    """Per-layer settings. A later override beats an earlier one."""

    @field_serializer("overrides")
    def _only_given_keys(self, overrides: tuple[Override, ...]) -> list[dict[str, Any]]:
        return [{"match": o.match, **o.model_dump(exclude_unset=True)} for o in overrides]


class RecipeFile(RecipeKeys):
    """A ptq recipe."""

    extends: str | None = None
    """A built-in recipe's name, or a path relative to this file."""


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge mappings key by key. Any other value in `changes` replaces the one in `base`."""
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both else value
    return merged
