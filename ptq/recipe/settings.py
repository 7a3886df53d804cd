"""The keys of a recipe, with their types and defaults. The JSON Schema is made from these."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args
from unicodedata import normalize

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_serializer,
    field_validator,
    model_validator,
)

from ptq.numerics.formats import FORMATS, NATIVE_FORMATS, UNQUANTIZED
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.operators import OPERATORS
from ptq.recipe.patterns import valid_pattern

_ON = ("true", "yes", "on")
_OFF = ("none", "no", "off", "false", "null")


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _alpha(value: Any) -> Any:
    word = str(value).lower()
    if word in _OFF:
        return "none"
    if word == "auto":
        return word
    try:
        if 0 <= float(word) <= 1:
            return float(word)
    except ValueError:
        pass
    raise ValueError(f"expected a number from 0 to 1, auto or none; got {value!r}")


def _fold(value: Any) -> Any:
    if (word := str(value).lower()) not in (*_ON, "false", "no", "off", "only"):
        raise ValueError(f"expected false, true or only; got {value!r}")
    return word if word == "only" else word in _ON


def _none_in_words(value: Any) -> Any:
    return None if str(value).lower() in _OFF else value


def _float_in_words(value: Any) -> Any:
    return UNQUANTIZED.name if str(value).lower() in (*_OFF, "float") else value


def _power_of_two(size: int | None) -> int | None:
    if size is not None and (size < 2 or size.bit_count() > 1):
        raise ValueError(f"expected a power of two, from 2; got {size}")
    return size


def _optional_section(value: Any) -> Any:
    """Such a section may also be written as a switch, or as just its format."""
    if str(value).lower() in _ON:
        return {}
    value = _none_in_words(value)
    return {"format": value} if isinstance(value, str) else value


def _ceiling(value: Any) -> Any:
    return {} if str(value).lower() in _ON else _none_in_words(value)


def _one_or_many(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str) else value


if TYPE_CHECKING:
    FormatName = str
    InputFormatName = str
    EightBitName = str
    Operator = str
else:
    FormatName = Literal[tuple(FORMATS)]
    _FOR_INPUTS = [n for n, fmt in FORMATS.items() if not (fmt.is_table or n in GGML_TYPES)]
    InputFormatName = Literal[(*_FOR_INPUTS, UNQUANTIZED.name)]
    EightBitName = Literal[tuple(NATIVE_FORMATS)]
    Operator = Literal[tuple(OPERATORS)]
Pattern = Annotated[str, AfterValidator(valid_pattern)]
Patterns = Annotated[
    tuple[Pattern, ...],
    BeforeValidator(_one_or_many),
    WithJsonSchema({"type": ["array", "string", "null"], "items": {"type": "string"}}),
]
Size = Annotated[
    Annotated[int, Field(ge=1), BeforeValidator(_not_a_boolean)] | None,
    BeforeValidator(_none_in_words),
]
Alpha = Annotated[
    Annotated[float, Field(ge=0, le=1)] | Literal["auto", "none"], BeforeValidator(_alpha)
]


class Strict(BaseModel):
    """An immutable record that rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _choice_in_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        word = normalize("NFKC", value).strip().lower()
        choices = get_args(cls.model_fields[str(info.field_name)].annotation)
        choices += tuple(inner for choice in choices for inner in get_args(choice))  # with None
        return word if word in choices else value


class Spec(Strict):
    """How one tensor is quantized."""

    format: FormatName = "e4m3fnuz"
    """The format of the codes."""
    power_of_two: bool = False
    """Round each scale up to a power of two."""
    margin: Annotated[int, Field(ge=0, le=16), BeforeValidator(_not_a_boolean)] = 0
    """Headroom: each scale is multiplied by 2 to this power."""


class CalibratedSpec(Spec):
    percentile: Annotated[float, Field(ge=50, le=100), BeforeValidator(_not_a_boolean)] = 99.99
    """With range: percentile, the percentage of magnitudes that stay unclipped."""
    group_size: Size = None
    """Give each run of this many values, in an output channel or a token, a scale of its own."""
    scale_format: Literal["float32", "bfloat16", "float16", "e4m3fn", "e8m0"] = "float32"
    """What a group's scale is stored in. e4m3fn scales are relative to one global scale."""


class WeightSpec(CalibratedSpec):
    """How a layer's weight is quantized."""

    granularity: Literal["channel", "tensor"] = "channel"
    """One scale for each output channel, or one for the whole weight."""
    group_rows: Annotated[int, Field(ge=1), BeforeValidator(_not_a_boolean)] = 1
    """How many output channels share each group's scale, which makes the group a tile."""
    zero_point: bool = False
    """Fit each range from its lowest weight to its highest. For int4."""
    signed_scales: bool = False
    """Give each group's scale the sign that lets its largest weight take the code -8. For int4."""
    via_fp8: bool = False
    """Round each int4 code times its scale to FP8, as vLLM's kernel for FP8 inputs does."""
    rounding: Literal["nearest", "sampled", "gptq"] = "nearest"
    """gptq makes up for each column's rounding error in the columns still to be rounded.
    sampled does so from a sample of the input, which takes no further pass over the data."""
    range: Literal["max", "percentile", "mse", "weighted"] = "max"
    """How the scale is chosen. weighted is mse, with each column counted by its input's power."""
    sequential: bool = False
    """With gptq, solve the layer on the inputs that the quantized layers before it give."""
    guided: bool = False
    """With gptq, make up for errors in other rows too, as the block's gradients show how."""
    limit_pairs: bool = False
    """Keep a linear layer's neighbouring int8 codes within what AVX2's fastest kernel can sum."""

    def for_width(self, width: int) -> Self:
        """For rows of this length. One of ggml's types may have to give way to a narrower one."""
        kind = GGML_TYPES[self.format].for_width(width) if self.format in GGML_TYPES else None
        return self if kind is None else self.model_copy(update={"format": kind.name})


_OF_SCALES = {"granularity", "group_size", "group_rows", "scale_format", "power_of_two", "margin"}
_OWN_SCALES = "ggml's types, such as q4_k, have their own groups and scales"


def _is_symmetric_int4(weights: Mapping[str, Any]) -> bool:
    """Whether weights with these keys are int4 groups that have just a scale, of any value."""
    is_in_groups = weights.get("format") == "int4" and weights.get("group_size")
    has_sign_bit = weights.get("scale_format") not in ("e4m3fn", "e8m0")
    is_plain = not (weights.get("zero_point") or weights.get("power_of_two"))
    return bool(is_in_groups and has_sign_bit and is_plain)


class InputSpec(CalibratedSpec):
    """How a layer's input is quantized."""

    format: Annotated[InputFormatName, BeforeValidator(_float_in_words)] = "e4m3fnuz"
    """The format of the codes. With none, the input stays in float."""
    granularity: Literal["tensor", "token"] = "tensor"
    """One scale for the whole input, or one for each token (for a convolution, each image)."""
    scaling: Literal["static", "dynamic"] = "static"
    """Static scales come from calibration; dynamic ones from each input as it arrives."""
    range: Literal["max", "percentile", "mse"] = "max"
    """How a static scale is chosen. With smoothing.alpha: auto, the search adjusts max."""
    shift: bool = False
    """Centre each channel before quantizing it. Not applied across zero padding."""
    align: bool = False
    """With smoothing.alpha: auto, move each channel of a static FP8 input to where it rounds best.
    That takes a multiplier. Multipliers that fold always do it."""
    rotation: Annotated[Size, AfterValidator(_power_of_two)] = None
    """Rotate each run of this many channels by a Hadamard matrix, to spread outliers."""


class CacheSpec(Spec):
    """How attention's cached keys and values are quantized. Each has one static scale."""

    format: Literal["e4m3fn", "e4m3fnuz", "e5m2"] = "e4m3fn"
    """The format of the codes."""
    margin: Annotated[int, Field(ge=0, le=16), BeforeValidator(_not_a_boolean)] = 1
    """Headroom: each scale is multiplied by 2 to this power, which costs FP8 no precision."""


class AttentionSpec(Spec):
    """How the queries, keys, probabilities and values of attention's two matmuls are quantized."""

    format: Literal["e4m3fnuz", "e4m3fn"] = "e4m3fnuz"
    """The format of the codes."""
    margin: Annotated[int, Field(ge=0, le=16), BeforeValidator(_not_a_boolean)] = 1
    """Headroom: each scale but the probabilities' is multiplied by 2 to this power."""
    centre: bool = True
    """Take each head's mean out of its queries and keys before rounding them."""
    exclude: Patterns = ()
    """The modules whose attention stays in float."""


class EmbeddingSpec(Strict):
    """How the tables of embeddings are quantized. One tied to a head has the head's settings."""

    format: FormatName = "int8"
    """The format of the codes."""
    group_size: Size = None
    """Give each run of this many values a scale of its own, and not each row."""

    @model_validator(mode="after")
    def _has_one_kind_of_group(self) -> Self:
        if self.group_size and self.format in GGML_TYPES:
            raise ValueError(f"{_OWN_SCALES}, so leave out group_size")
        return self

    def as_weights(self) -> WeightSpec:
        """With so few codes, under 8 bits gain from clipping the largest values."""
        search: Any = "mse" if FORMATS[self.format].bits < 8 else "max"
        return WeightSpec(format=self.format, group_size=self.group_size, range=search)


class Smoothing(Strict):
    """SmoothQuant: moves range from a layer's input channels into its weight columns."""

    alpha: Alpha = 0.5
    """How much of the range moves, from 0 to 1; auto to search each layer; or none."""
    fold: Annotated[bool | Literal["only"], BeforeValidator(_fold)] = False
    """Fold multipliers into the layer before. With only, what cannot fold goes unsmoothed,
    and layers that read the same input share its scale."""
    fold_rotation: bool = False
    """Rotate the channels between two layers where both weights can absorb it, as with values."""


class Quality(Strict):
    """The ceiling on the distance from float. A limit that is left out suits the recipe's bits."""

    max_kl: Annotated[float, Field(ge=0), BeforeValidator(_not_a_boolean)] | None = None
    """For class scores and predicted tokens: the mean KL from float, in nats."""
    min_cosine: Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_boolean)] | None = None
    """For embeddings and other outputs. The worst sample may be five times as far from 1."""
    max_score_error: Annotated[float, Field(ge=0), BeforeValidator(_not_a_boolean)] | None = None
    """For a single score: its RMS error, over the standard deviation of float's scores."""


class GradientSpec(Spec):
    """How the gradient of a layer's output is quantized."""

    format: EightBitName = "e5m2"
    """The format of the codes."""
    granularity: Literal["tensor", "token"] = "tensor"
    """One scale for the whole gradient, or one for each row that a product keeps."""
    rounding: Literal["nearest", "stochastic"] = "nearest"
    """stochastic is right on average, so small gradients are not all lost."""


class Training(Strict):
    """For prepare_training. Calibration does not read it."""

    gradients: GradientSpec = GradientSpec()
    scaling: Literal["current", "delayed"] = "current"
    """Scale each operand by its own maximum, or by those of earlier steps."""
    history: Annotated[int, Field(ge=1, le=2**16), BeforeValidator(_not_a_boolean)] = 1024
    """How many steps delayed scaling remembers."""
    amax: Literal["max", "most_recent"] = "max"
    """Which of them sets a delayed scale."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """What the three matmuls give their results in. auto follows autocast, or else the input."""
    seed: Annotated[int, Field(ge=0), BeforeValidator(_not_a_boolean)] = 0
    """Of stochastic rounding."""


class LayerSettings(Strict):
    """Everything that can differ from layer to layer."""

    weights: WeightSpec = WeightSpec()
    inputs: InputSpec = InputSpec()
    smoothing: Smoothing = Smoothing()
    bias_correction: bool = False
    """Cancel the mean error that quantization adds to each output channel."""
    fold_batchnorm: bool = False
    """Merge a BatchNorm2d into the convolution that feeds it. smoothing.fold does so too."""
    quantize_conv_outputs: bool = False
    """Round a convolution's output too, in its input's format. Integer runtimes fuse only those."""
    training: Training | None = None

    def conflict(self) -> str | None:
        """Why these settings cannot be used together, if they cannot."""
        weights, inputs, training = self.weights, self.inputs, self.training
        rounds, static = inputs.format != UNQUANTIZED.name, inputs.scaling == "static"
        of_scales = weights.model_dump(include=_OF_SCALES, exclude_defaults=True)
        needs = {
            f"{_OWN_SCALES}, so weights takes no {', '.join(of_scales) or 'percentile'}": (
                weights.format in GGML_TYPES and (of_scales or weights.range == "percentile")
            ),
            "inputs.granularity: token needs inputs.scaling: dynamic": (
                rounds and inputs.granularity == "token" and static
            ),
            "inputs.scaling: dynamic needs inputs.range: max": (
                rounds and not static and inputs.range != "max"
            ),
            "weights.group_size needs weights.granularity: channel": (
                weights.group_size and weights.granularity != "channel"
            ),
            "inputs.group_size needs inputs.granularity: token": (
                rounds and inputs.group_size and inputs.granularity != "token"
            ),
            "inputs.rotation needs inputs.scaling: dynamic": rounds and static and inputs.rotation,
            "weights.group_rows needs weights.group_size": (
                weights.group_rows > 1 and not weights.group_size
            ),
            "weights.scale_format needs weights.group_size": (
                weights.scale_format != "float32" and not weights.group_size
            ),
            "inputs.scale_format needs inputs.group_size": (
                rounds and inputs.scale_format != "float32" and not inputs.group_size
            ),
            "weights.zero_point needs weights.format: int4, and a range other than percentile": (
                weights.zero_point and (weights.format != "int4" or weights.range == "percentile")
            ),
            "weights.signed_scales needs int4 in groups, with scales in float32, bfloat16 or "
            "float16, no zero_point and no power_of_two": (
                weights.signed_scales and not _is_symmetric_int4(vars(weights))
            ),
            "weights.via_fp8 needs inputs in e4m3fn, and int4 in groups of one row, with bfloat16 "
            "scales, no zero_point and no power_of_two": weights.via_fp8
            and (
                not _is_symmetric_int4(vars(weights))
                or (inputs.format, weights.scale_format) != ("e4m3fn", "bfloat16")
                or weights.group_rows > 1
            ),
            "weights.sequential needs weights.rounding: gptq": (
                weights.sequential and weights.rounding != "gptq"
            ),
            "weights.guided needs weights.rounding: gptq": (
                weights.guided and weights.rounding != "gptq"
            ),
            "weights.limit_pairs needs weights in int8, with range: max and no groups": (
                weights.limit_pairs
                and (weights.format != "int8" or weights.range != "max" or weights.group_size)
            ),
            "quantize_conv_outputs needs inputs in 8 bits, without groups": (
                self.quantize_conv_outputs
                and (inputs.format not in NATIVE_FORMATS or inputs.group_size)
            ),
            "training needs 8-bit formats, with no groups and no rotation": training
            and (
                not {weights.format, inputs.format} <= NATIVE_FORMATS.keys()
                or weights.group_size
                or inputs.group_size
                or inputs.rotation
            ),
            "training.scaling: delayed needs granularity: tensor for all three operands": (
                training
                and training.scaling == "delayed"
                and any(s.granularity != "tensor" for s in (weights, inputs, training.gradients))
            ),
        }
        return next((rule for rule, is_broken in needs.items() if is_broken), None)

    def is_fine_grained(self) -> bool:
        """Whether no scale spans a whole input or token, so that a range needs no searching."""
        return self.inputs.format == UNQUANTIZED.name or self.inputs.group_size is not None

    def settled(self) -> Self:
        """The settings without those keys that an input in float has no use for."""
        if self.inputs.format != UNQUANTIZED.name:
            return self
        kept = self.inputs.model_dump(include={"format", "shift", "rotation"})
        return self.model_copy(update={"inputs": InputSpec(**kept, scaling="dynamic")})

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
    operators: tuple[Operator, ...] = tuple(OPERATORS)
    """The kinds of layer to quantize."""
    quantize_head: bool = False
    """Whether a language model's output head may be quantized."""
    embeddings: Annotated[EmbeddingSpec | None, BeforeValidator(_optional_section)] = None
    """Quantize the tables of embeddings too. One that is tied to the head needs quantize_head."""
    server: Annotated[
        Literal["vllm", "comfyui", "onnxruntime", "llama.cpp"] | None,
        BeforeValidator(_none_in_words),
    ] = None
    """Keep this server's rules: which layers it fuses, and which it needs in float."""
    mix: Annotated[
        Literal["q2_k", "q3_k_m", "q4_0", "iq4_nl", "q4_k_m", "q5_k_m"] | None,
        BeforeValidator(_none_in_words),
    ] = None
    """Give larger types to the layers that gain most, up to the size of this mix of llama.cpp's."""
    kv_cache: Annotated[CacheSpec | None, BeforeValidator(_optional_section)] = None
    """Quantize the cache of keys and values too."""
    attention: Annotated[AttentionSpec | None, BeforeValidator(_optional_section)] = None
    """Quantize the operands of attention's two matmuls too."""
    block_tuning_steps: Annotated[int, Field(ge=0), BeforeValidator(_not_a_boolean)] = 0
    """Then tune each block's roundings and scales by gradient, for this many steps."""
    expert_tokens: Literal["routed", "all"] = "routed"
    """Which tokens calibrate each expert of a mixture. With all, none is left without scales."""
    quality: Annotated[Quality | None, BeforeValidator(_ceiling)] = Quality()
    """Repair a model that is past this ceiling, or fail. none applies the recipe as written."""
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
    """Merge mappings key by key. Any other value in `changes` replaces the one in `base`.

    `sequential` and `guided` only refine GPTQ, so a change that turns it off takes them with it.
    Likewise, inherited `signed_scales` end with a change to weights that cannot have them.
    """
    merged = dict(base)
    if changes.get("rounding") in ("nearest", "sampled"):
        merged |= {key: False for key in ("sequential", "guided") if base.get(key)}
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both else value
    if base.get("signed_scales") and "signed_scales" not in changes:
        merged["signed_scales"] = _is_symmetric_int4(merged)
    return merged
