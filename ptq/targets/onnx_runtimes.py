"""The targets that read an ONNX graph, and how the graph has to be written for each."""

from dataclasses import dataclass

from ptq.targets.features import Feature, formats, scale_formats
from ptq.targets.record import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class OnnxTarget(Target):
    export: str = "onnx"
    types: tuple[str, ...]
    """The types that the codes in the graph may have."""
    domains: tuple[str, ...] = ()
    """Those whose operators it has, beside the standard one."""
    mixes_in_a_graph: bool = True
    """Whether one graph may have layers in INT8 and layers in FP8."""
    multiplies_codes: bool = False
    """It takes layers in QOp's form, and not as QDQ nodes."""
    prefers_static_shapes: bool = False
    pad_modes: tuple[str, ...] = ("constant", "reflect", "edge", "wrap")
    """The modes of ONNX's Pad that it has."""
    rounds_shared_inputs: bool = False
    """It may give the other readers of a QuantizeLinear's input the rounded value."""
    gathers_tokens: bool = False
    """Whether an expert computes only its own tokens, which gives shapes that depend on the data.

    A target that compiles a graph for known shapes gives each expert a row for every token.
    """

    def stored_as(self, format: str) -> str | None:
        """The type that holds a format's codes exactly, if the target has one."""
        choices = {"int8": ("uint8", "int8"), "e4m3fn": ("e4m3fn", "e4m3fnuz")}.get(format)
        return next((name for name in choices or (format,) if name in self.types), None)


_IN_ANY_GRAPH = formats("e4m3fn", "int8")
_IN_ANY_GRAPH |= {Feature.MERGED_BATCHNORM, Feature.EXPERTS, Feature.OTHER_OPERATOR}
_IN_ANY_GRAPH |= {Feature.MULTIPLIER, Feature.SHIFT, Feature.DYNAMIC, Feature.ADJUSTED_DYNAMIC}
_IN_ANY_GRAPH |= {Feature.CHANNEL_SCALES, Feature.ADDED_BIAS, Feature.HALF_BIAS}
_IN_ANY_GRAPH |= {Feature.OUTPUT_SCALE, Feature.CHANNEL_OUTPUT_SCALES}
_IN_ANY_GRAPH |= {Feature.ATTENTION, Feature.CENTRED_ATTENTION, Feature.ONNX_SOURCE}
_IN_ANY_GRAPH |= {Feature.OTHER_EXPERTS, Feature.MULTIHEAD, Feature.OTHER_CONVOLUTION}
_TABLES = {Feature.EMBEDDINGS, Feature.RECURRENT}
_FNUZ = formats("e4m3fnuz") | {Feature.FNUZ_ATTENTION}

ONNXRUNTIME = OnnxTarget(
    "onnxruntime",
    "ONNX Runtime",
    recipes=("int8-onnxruntime-fast", "int8-onnxruntime", "int8", "int8-best", "int4", "int4-best"),
    accepts=_IN_ANY_GRAPH
    | _FNUZ
    | formats("e5m2", "e5m2fnuz", "int4")
    | scale_formats("bfloat16", "float16")  # written as float32
    | {Feature.FLOAT_INPUTS, Feature.WEIGHT_GROUPS, Feature.INT4_ZERO_POINT, Feature.ZERO_POINT}
    | _TABLES
    | {Feature.MIXED_FORMATS, Feature.LONG_INTEGER_SUM, Feature.SIGNED_SCALES},
    evidence="oldest",  # export/onnx/releases.py finds it for each file
    shares_inputs=True,
    types=("e4m3fnuz", "e4m3fn", "e5m2", "e5m2fnuz", "int8", "uint8", "int4"),
    domains=("com.microsoft", "ai.onnx.ml"),
    gathers_tokens=True,
)
IREE = OnnxTarget(
    "iree",
    "IREE",
    recipes=("fp8-mi300", "fp8-mi300-best", "int8"),
    accepts=_IN_ANY_GRAPH | _FNUZ | _TABLES | {Feature.KV_CACHE},
    types=("e4m3fnuz", "int8"),
    release="3.14",
    evidence="checked",  # the oldest that the extra `iree` installs
    multiplies_codes=True,
    pad_modes=("constant",),
)
MIGRAPHX = OnnxTarget(  # by src/onnx/parse_pad.cpp and src/simplify_qdq.cpp of MIGraphX 2.16
    "migraphx",
    "MIGraphX",
    recipes=("fp8-mi300", "fp8-mi300-best", "int8"),
    accepts=_IN_ANY_GRAPH | _FNUZ | {Feature.ZERO_POINT, Feature.LONG_INTEGER_SUM},
    types=("e4m3fnuz", "int8"),
    release="2.16",
    prefers_static_shapes=True,
    pad_modes=("constant", "reflect", "edge"),
    rounds_shared_inputs=True,
)
TENSORRT = OnnxTarget(
    "tensorrt",
    "TensorRT",
    recipes=("fp8-h100", "int8"),
    accepts=_IN_ANY_GRAPH | {Feature.LONG_INTEGER_SUM},
    types=("e4m3fn", "int8"),
    release="9.0",  # the first with opset 19, by docs/operators.md of onnx-tensorrt
    mixes_in_a_graph=False,
)
