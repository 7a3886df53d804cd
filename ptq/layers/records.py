"""What is known about a quantized layer and model. Checkpoints and exporters read these."""

from collections.abc import Collection, Mapping
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.execution.signature import Argument
from ptq.kernels import Requirements
from ptq.layers.geometry import Geometry
from ptq.numerics.formats import format_named
from ptq.numerics.ggml_scheme import GgmlScheme
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.numerics.schemes import Scheme
from ptq.recipe.settings import (
    AttentionSpec,
    CacheSpec,
    EightBitName,
    InputSpec,
    Spec,
    Strict,
    WeightSpec,
)

# A layer's buffers. All but the first two may be absent.
WEIGHT_TENSORS = ("weight_codes", "weight_scale", "weight_zero_point", "weight_global_scale")
TENSORS = (
    *WEIGHT_TENSORS,
    "input_shift",
    "input_mul",
    "input_scale",
    "input_global_scale",
    "output_scale",
    "bias_offset",
)


class Statistics(Strict):
    """What calibration saw and chose."""

    rows: int
    """The tokens or pixels observed, padding left out."""
    alpha: float | None
    input_max: float
    smoothed_max: float
    cap: float = 1.0
    """Smoothed channels whose maximum was above this quantile were scaled down to it."""
    headroom: float = 1.0
    """The range that the search chose, as a multiple of `smoothed_max`."""
    folded_into: str | None = None
    """The module that applies this layer's multiplier, if the layer does not."""
    ranges_before: tuple[float, ...] = ()
    """Evenly spaced quantiles of the input channels' largest magnitudes, before smoothing."""
    ranges_after: tuple[float, ...] = ()
    weight_error: float | None = None
    """The error that rounding the weight causes in the layer's output, relative to that output."""
    input_error: float | None = None
    clipped: float | None = None
    """The share of input values beyond the format's range."""
    flushed: float | None = None
    """The share of input values that are not zero, but round to zero."""
    held_out: bool = False
    """Whether `input_error`, `clipped` and `flushed` come from data not used to calibrate."""
    folded_rotation: bool = False
    """Whether a rotation between it and another layer was folded into both weights."""
    tuned: bool | None = None
    """Whether tuning its block by gradient did better, and was kept. None if it was not tried."""
    first_sibling: str | None = None
    """The first of the layers in its block that get the same input, which may be itself."""


class LayerRecord(Strict):
    """Everything about a quantized layer except its tensors."""

    geometry: Geometry
    weights: WeightSpec
    inputs: InputSpec
    output_format: EightBitName | None = None
    statistics: Statistics | None = None

    @property
    def own_weights(self) -> int:
        """How many weights the layer stores."""
        return prod(self.geometry.shape)

    @property
    def limits_pairs(self) -> bool:
        """A convolution has no fixed pairs: the runtime chooses the order of its sum."""
        return self.weights.limit_pairs and not self.geometry.spatial

    def requirements(self, has_zero_point: bool) -> Requirements:
        """What the layer needs of QOp's kernel."""
        schemes, geometry = (scheme_of(self.inputs), scheme_of(self.weights)), self.geometry
        needs = Requirements.of(*schemes, geometry.shape, geometry.groups, has_zero_point)
        obstacle = "a transposed convolution is not one matmul"
        return needs._replace(obstacle=obstacle) if geometry.cropping else needs

    def bits_per_weight(self) -> float:
        """What the weight takes in memory and on disk, with its scales and zero points."""
        scheme = scheme_of(self.weights)
        parts = scheme.storage(self.geometry.shape)
        if not self.weights.zero_point:
            del parts["zero_point"]
        size = sum(prod(shape) * dtype.itemsize for shape, dtype in parts.values())
        return 8 * (size + 4 * scheme.has_global_scale) / max(1, prod(self.geometry.shape))


class EmbeddingRecord(LayerRecord):
    """An embedding's table is described as the weight of a linear layer, with a row for each id."""

    inputs: InputSpec = InputSpec(format="none", scaling="dynamic")
    gain: float = 1.0
    """What the module multiplies its rows by, as Gemma's does."""
    padding_idx: int | None = None
    tied_to: str | None = None
    """The head, or the other embedding, that holds its table."""

    @property
    def own_weights(self) -> int:
        return 0 if self.tied_to else super().own_weights


def mean_bits(records: Collection[LayerRecord]) -> float:
    """`bits_per_weight` over all of these layers' weights."""
    counts = [record.own_weights for record in records]
    bits = (n * record.bits_per_weight() for n, record in zip(counts, records, strict=True))
    return sum(bits) / max(1, sum(counts))


def scheme_of(spec: Spec) -> Scheme:
    if spec.format in GGML_TYPES:
        return GgmlScheme.named(spec.format)
    is_whole = getattr(spec, "granularity", "tensor") == "tensor"
    scale_format = getattr(spec, "scale_format", "float32")
    return Scheme(
        format_named(spec.format),
        None if is_whole else getattr(spec, "group_rows", 1),
        getattr(spec, "group_size", None),
        spec.power_of_two,
        spec.margin,
        None if scale_format == "float32" else scale_format,
        getattr(spec, "via_fp8", False),
    )


class Skipped(Strict):
    """A module whose weights stay in float."""

    name: str
    reason: str
    weights: int


class Published(Strict):
    """The float model's weight files, which an export for a server follows."""

    dtype: Literal["float32", "bfloat16", "float16"]
    """The dtype that most of the weights have."""
    tensors: dict[str, str]
    """Each tensor's name there, with its dtype."""
    digest: str
    """A hash of the first values of each tensor, to recognize the files by."""


class QuantizedCache(Strict):
    spec: CacheSpec
    attentions: tuple[str, ...]
    """The modules that round their keys and values."""
    with_queries: tuple[str, ...] = ()
    """Those that round their queries too."""


class AttentionLayout(Strict):
    """How one module attends. An imported one, which has no means, has 0 for its sizes."""

    heads: int = 0
    width: int = 0
    """Of each head's queries and keys."""
    spelled_out: bool = False
    """Whether it has two matmuls of its own, in place of `scaled_dot_product_attention`."""


class QuantizedAttention(Strict):
    spec: AttentionSpec
    modules: dict[str, AttentionLayout]
    in_float: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    """The modules whose attention is not quantized, each with the reason."""


class Provenance(Strict):
    """Where the float model came from."""

    source: str | None = None
    """A hub id, with any @revision, or a folder. Never code. Only a hub id is stored."""
    on_the_hub: bool = False
    from_function: bool = False
    fingerprint: str | None = None
    dtype: str | None = None
    float_bytes: int | None = None
    published: Published | None = None


class ModelRecord(Strict):
    """What ptq knows about a quantized model as a whole. It is saved in the checkpoint."""

    recipe: dict[str, Any] | None = None
    target: str | None = None
    """What will run the model, if calibration was told. An export is for it by default."""
    skipped: tuple[Skipped, ...] = ()
    folded_norms: tuple[str, ...] = ()
    """The BatchNorm modules that were merged into their convolutions."""
    unstacked_experts: tuple[str, ...] = ()
    """The modules whose stacked weights became a pair of layers for each expert."""
    rewritten: tuple[str, ...] = ()
    """The other modules that were rebuilt from plain layers, as in `layers/rewrites.py`."""
    kv_cache: QuantizedCache | None = None
    attention: QuantizedAttention | None = None
    distance: dict[str, float] | None = None
    """How far the outputs are from the float model's, on held-out data."""
    warnings: tuple[str, ...] = ()
    signature: Argument | None = None
    provenance: Provenance = Provenance()


def record_of(model: nn.Module) -> ModelRecord:
    """The model's record. It is empty for a model that was assembled from layers by hand."""
    return vars(model).get("_ptq_record") or ModelRecord()


def attach_record(model: nn.Module, record: ModelRecord) -> None:
    vars(model)["_ptq_record"] = record


def amend_record(model: nn.Module, **changes: Any) -> None:
    attach_record(model, record_of(model).model_copy(update=changes))


def add_warnings(model: nn.Module, *messages: str) -> None:
    """Add to the model's record those of the messages that it does not have yet."""
    amend_record(model, warnings=tuple(dict.fromkeys((*record_of(model).warnings, *messages))))


def check_tensors(record: LayerRecord, tensors: Mapping[str, Tensor | None]) -> None:
    """Raise unless the tensors are valid, and have the shapes and dtypes that the record implies.

    A wrong one might otherwise broadcast or decode silently into wrong results.
    """
    geometry = record.geometry
    out, channels = geometry.shape[:1], (geometry.in_channels,)
    weights, inputs = scheme_of(record.weights), scheme_of(record.inputs)
    stored, static = weights.storage(geometry.shape), record.inputs.scaling == "static"
    # An imported int8 weight may have a zero point that its record does not mention.
    has_zero_point = record.weights.zero_point or (None if weights.format.name == "int8" else False)
    if geometry.spatial and (record.inputs.rotation or inputs.grouped):
        raise PtqError("a convolution's input has neither a rotation nor groups")
    if geometry.in_channels % (record.inputs.rotation or 1):
        raise PtqError("the rotation's size does not divide the input's")
    if (kind := GGML_TYPES.get(weights.format.name)) and geometry.reduction % kind.block:
        raise PtqError(f"the blocks of {kind.name} do not divide a row of {geometry.reduction}")
    output_shape = out if getattr(tensors.get("output_scale"), "ndim", 0) else ()
    expected = {  # shape, dtype, and whether it is required (True), forbidden (False) or optional
        "weight_codes": (*stored["codes"], True),
        "weight_scale": (*stored["scale"], True),
        "weight_zero_point": (*stored["zero_point"], has_zero_point),
        "weight_global_scale": ((), torch.float32, weights.has_global_scale),
        "input_global_scale": ((), torch.float32, inputs.has_global_scale),
        "input_shift": (channels, torch.float32, None),
        "input_mul": (channels, torch.float32, None),
        "input_scale": ((), torch.float32, static),
        "output_scale": (output_shape, torch.float32, record.output_format is not None),
        "bias_offset": (out, torch.float32, None),
        "bias": (out, None, None),
    }
    for name, (shape, dtype, wanted) in expected.items():
        tensor = tensors.get(name)
        if wanted is not None and wanted != (tensor is not None):
            raise PtqError(f"{name} is {'missing' if wanted else 'present, but has no use'}")
        if tensor is None:
            continue
        if tensor.shape != shape or tensor.dtype != (dtype or tensor.dtype):
            raise PtqError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}; "
                f"expected {dtype or tensor.dtype} {list(shape)}"
            )
        if name == "weight_scale":
            scale, _, _, offset, _ = weights.read_scales(tensor)
            tensor = scale if offset is None else scale + 0 * offset  # NaN unless both are finite
        if dtype is not None and tensor.dtype == torch.float32 and not tensor.isfinite().all():
            raise PtqError(f"{name} holds NaN or infinity")
        if name == "weight_codes" and not _all_finite(tensor):
            raise PtqError(f"{name} holds NaN or infinity")
        if name == "weight_scale" and (record.weights.signed_scales or kind):
            if not tensor.all():
                raise PtqError(f"{name} holds a zero")
        elif name.endswith("_scale") and not (tensor > 0).all():
            raise PtqError(f"{name} has to be positive")


def _all_finite(codes: Tensor) -> bool:
    if not codes.is_floating_point() or not codes.numel():
        return True
    # Only two bytes need decoding. NaN and infinity are the largest bytes once the sign is cleared,
    # except in the fnuz types, where NaN is 0x80: the smallest byte as an int8.
    bits = codes.view(torch.uint8)
    suspects = torch.stack([(bits & 0x7F).max(), bits.view(torch.int8).min().view(torch.uint8)])
    return bool(suspects.view(codes.dtype).float().isfinite().all())
