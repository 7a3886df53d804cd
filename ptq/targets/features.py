"""What a quantized model can make use of. Each target lists the features that it accepts.

Any other feature is refused by name before a file is written. So a new format, scheme or tensor
stays out of every export until a target lists it.
"""

from collections.abc import Iterable, Set
from enum import StrEnum


class Feature(StrEnum):
    """Something that not every export format can represent. The value names it in errors."""

    MERGED_BATCHNORM = "a BatchNorm merged into its convolution"
    ONNX_SOURCE = "a model that came from an ONNX file"
    EXPERTS = "quantized experts"
    OTHER_EXPERTS = "quantized experts in DBRX's or JetMoE's layout"
    MULTIHEAD = "a quantized nn.MultiheadAttention"
    RECURRENT = "a quantized recurrent layer"
    OTHER_CONVOLUTION = "a transposed or three-dimensional convolution"
    EMBEDDINGS = "quantized embeddings"
    KV_CACHE = "a quantized KV cache"
    OTHER_CACHE = "a KV cache in another format than e4m3fnuz"
    ATTENTION = "quantized attention"
    FNUZ_ATTENTION = "attention in e4m3fnuz"
    CENTRED_ATTENTION = "attention with centred queries and keys"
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
    SIGNED_SCALES = "negative scales"
    VIA_FP8 = "int4 weights that are decoded to FP8"
    MULTIPLIER = "an unfolded multiplier"
    SHIFT = "a shift"
    DYNAMIC = "a dynamic input scale"
    ADJUSTED_DYNAMIC = "a dynamic scale with a margin or a power of two"
    ADDED_BIAS = "a bias that the architecture lacks"
    HALF_BIAS = "a bias correction in half precision"
    OUTPUT_SCALE = "a quantized output"
    CHANNEL_OUTPUT_SCALES = "an output scale for each channel"
    LONG_INTEGER_SUM = "a sum that could overflow 32 bits"


# The line of a recipe that turns a feature off and leaves the rest of the recipe as it is.
TURNED_OFF_BY: dict[str, str] = {
    Feature.KV_CACHE: "kv_cache: none",
    Feature.OTHER_CACHE: "kv_cache: e4m3fnuz",
    Feature.ATTENTION: "attention: none",
    Feature.FNUZ_ATTENTION: "attention: e4m3fn",
    Feature.CENTRED_ATTENTION: "attention: {centre: false}",
    Feature.EMBEDDINGS: "embeddings: none",
    Feature.SIGNED_SCALES: "weights: {signed_scales: false}",
    Feature.SHIFT: "inputs: {shift: false}",
    Feature.ROTATION: "inputs: {rotation: none}",
    Feature.ADDED_BIAS: "bias_correction: false",
    Feature.HALF_BIAS: "bias_correction: false",
    Feature.OUTPUT_SCALE: "quantize_conv_outputs: false",
}
# Calibration for a target that lacks one of these leaves such layers in float.
LEFT_IN_FLOAT = {Feature.OTHER_EXPERTS, Feature.MULTIHEAD, Feature.RECURRENT}
LEFT_IN_FLOAT |= {Feature.OTHER_CONVOLUTION}


def attention_features(format: str, centre: bool) -> list[Feature]:
    has = {Feature.FNUZ_ATTENTION: format == "e4m3fnuz", Feature.CENTRED_ATTENTION: centre}
    return [Feature.ATTENTION, *(feature for feature, applies in has.items() if applies)]


def lacked(features: Iterable[str], accepts: Set[str]) -> list[str]:
    """Those of the features that a target lacks, but for the details of one that it lacks."""
    found = [feature for feature in features if feature not in accepts]
    details = (Feature.FNUZ_ATTENTION, Feature.CENTRED_ATTENTION) * (Feature.ATTENTION in found)
    details += (Feature.OTHER_CACHE,) * (Feature.KV_CACHE in found)
    return [feature for feature in found if feature not in details]


def formats(*names: str) -> set[str]:
    """The features that stand for these number formats, for a target's `accepts`."""
    return {f"the format {name}" for name in names}


def scale_formats(*names: str) -> set[str]:
    """Likewise for the formats of scales, other than float32."""
    return {f"scales in {name}" for name in names}
