"""What vLLM does with a compressed-tensors folder. Calibration and the exporter both read this.

Every rule was read in vLLM 0.32. Its files are named from `vllm/model_executor/`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ptq.numerics.formats import FORMATS, UNQUANTIZED
from ptq.recipe.settings import InputSpec, WeightSpec
from ptq.targets.features import Feature, formats, scale_formats
from ptq.targets.record import Target

VERSION = "0.32"

# Layers of one parent that vLLM runs as one, from `packed_modules_mapping` in models/.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),  # llama.py. Also whisper.py, whose query has another input
    ("query", "key", "value"),  # bert.py
    ("wq", "wk", "wv"),  # molmo2.py
    ("gate_proj", "up_proj"),  # llama.py
    ("w1", "w3"),  # internlm2.py
    ("c_fc_0", "c_fc_1"),  # exaone.py
    ("q_a_proj", "kv_a_proj_with_mqa"),  # deepseek_v2.py
    ("in_proj_qkv", "in_proj_z"),  # qwen3_5.py
    ("in_proj_b", "in_proj_a"),  # qwen3_5.py
)

# Layers that vLLM builds without quantization, as patterns. The files are in models/.
_IN_FLOAT = {
    # mixtral.py, llama4.py, gemma4.py, qwen2_moe.py
    "a router": ("*.gate", "*.router", "*.router.*", "*.shared_expert_gate"),
    # gpt2.py, bert.py, roberta.py, modernbert.py. A language model's head can be tied.
    "a head": (
        *("lm_head", "*.lm_head", "lm_head.*", "proj_out", "embed_out", "cls.*"),
        *("score", "classifier", "classifier.*", "head.*", "pooler.*", "*.pooler.*"),
    ),
    # paligemma.py, llava_onevision.py, siglip2navit.py
    "a projection of pictures": ("*multi_modal_projector.*", "*.patch_embedding"),
}

VLLM = Target(
    "vllm",
    "vLLM",
    export="compressed-tensors",
    release=VERSION,
    recipes=("fp8-vllm-dynamic", "int8-vllm", "int4", "nvfp4"),
    accepts=formats("e4m3fn", "int8", "int4", "e2m1")
    | scale_formats("bfloat16", "float16", "e4m3fn", "e8m0")
    | {Feature.WEIGHT_GROUPS, Feature.WEIGHT_TILES, Feature.INPUT_GROUPS, Feature.ROTATION}
    | {Feature.GLOBAL_SCALE, Feature.FLOAT_INPUTS, Feature.INT4_ZERO_POINT, Feature.KV_CACHE}
    | {Feature.CHANNEL_SCALES, Feature.DYNAMIC, Feature.LONG_INTEGER_SUM, Feature.EXPERTS},
    fused=_FUSED,
    in_float=_IN_FLOAT,
)

# From layers/quantization/compressed_tensors/compressed_tensors_moe/: every layer of a module's
# experts has one scheme, and the FP8 and 4-bit methods build no bias.
EXPERTS_WITH_BIAS = "vLLM has no place for the bias of a quantized expert"


# From layers/quantization/compressed_tensors/transform/: only a linear layer without a bias is
# rotated, and fused layers share one rotation.
CANNOT_ROTATE = "vLLM rotates the input of neither an expert nor a layer with a bias"
ROTATION_RUNS_ON = "NVIDIA GPUs, without tensor parallelism"


class Scheme(NamedTuple):
    """A pair of weights and inputs that vLLM runs, each written as `scheme_key` writes it."""

    weights: str
    inputs: str
    fused_on: str
    """The hardware that has a fused kernel for it."""
    caveat: str = ""
    """Where it is slow, or does not run."""
    for_experts: bool = True


# What is accepted is from layers/quantization/compressed_tensors/compressed_tensors.py and its
# compressed_tensors_moe/. The hardware is from kernels/linear/.
_FP8 = "NVIDIA Ada and later, and AMD MI300 and later"
_INT8 = "NVIDIA Turing to Hopper, AMD MI200 and later, and CPUs"
_SATURATES = "saturates on x86 CPUs without VNNI, unless calibrated with weights.margin=1"
_UNFUSED = (
    "has only an unfused kernel on AMD GPUs, and does not run on the CPU backend. "
    "fp8-vllm-dynamic has fused kernels on NVIDIA and AMD, and runs on a CPU"
)
_NVFP4, _MXFP4, _MXFP8 = (
    "e2m1 per 16 with e4m3fn scales",
    "e2m1 per 32 with e8m0 scales",
    "e4m3fn per 32 with e8m0 scales",
)
_WEIGHTS_ONLY = "NVIDIA Turing and later, and AMD GPUs"
_BLACKWELL = "NVIDIA Blackwell"
_QUARK_ONLY = "takes experts on AMD GPUs only in Quark's format, which this is not"
SCHEMES = (
    Scheme("e4m3fn per channel", "e4m3fn per token", _FP8),
    Scheme("e4m3fn per channel", "e4m3fn static", "NVIDIA Ada and later", _UNFUSED, False),
    Scheme("e4m3fn per channel", "e4m3fn per tensor", "NVIDIA Ada and later", _UNFUSED, False),
    Scheme("e4m3fn per tensor", "e4m3fn static", _FP8),
    Scheme("e4m3fn per tensor", "e4m3fn per tensor", _FP8, for_experts=False),
    Scheme("int8 per channel", "int8 per token", _INT8, _SATURATES),
    Scheme("int8 per channel", "int8 static", _INT8, _SATURATES, False),
    Scheme("e4m3fn per 128 by 128", "e4m3fn per 128", "NVIDIA Hopper and later, and AMD MI300"),
    Scheme(_NVFP4, _NVFP4, _BLACKWELL),
    Scheme(_MXFP4, _MXFP4, _BLACKWELL, _QUARK_ONLY),
    Scheme(_MXFP8, _MXFP8, _BLACKWELL),
    Scheme(_NVFP4, "float", _WEIGHTS_ONLY),
    Scheme("e4m3fn per channel", "float", _WEIGHTS_ONLY, for_experts=False),
    Scheme("int4 per group", "float", _WEIGHTS_ONLY),
    Scheme("int8 per group", "float", _WEIGHTS_ONLY),
    Scheme("int4 per group with zero points", "float", _WEIGHTS_ONLY, for_experts=False),
    Scheme("int4 per channel", "float", _WEIGHTS_ONLY, for_experts=False),
    Scheme("int8 per channel", "float", _WEIGHTS_ONLY, for_experts=False),
)


def scheme_key(spec: WeightSpec | InputSpec) -> str:
    """The part of a spec that decides which kernel vLLM takes, in words."""
    if spec.format == UNQUANTIZED.name:
        return "float"
    if isinstance(spec, InputSpec) and spec.scaling == "static":
        return f"{spec.format} static"
    block = str(spec.group_size or spec.granularity)
    if (rows := getattr(spec, "group_rows", 1)) > 1:
        block = f"{rows} by {block}"
    elif spec.group_size and FORMATS[spec.format].is_integer:
        block = "group"  # of any size
    scales = f" with {spec.scale_format} scales" * (spec.scale_format in ("e4m3fn", "e8m0"))
    zero_points = " with zero points" * getattr(spec, "zero_point", False)
    return f"{spec.format} per {block}{scales}{zero_points}"


def scheme_for(weights: WeightSpec, inputs: InputSpec, is_expert: bool) -> Scheme | None:
    """The row of `SCHEMES` for a layer, or None if vLLM does not run it.

    Where a weight's one scale has no row, it is written once for each channel.
    """
    as_channels = weights.model_copy(update={"granularity": "channel"})
    for spec in (weights, as_channels):
        for scheme in SCHEMES:
            fits = scheme.for_experts or not is_expert
            if fits and scheme[:2] == (scheme_key(spec), scheme_key(inputs)):
                return scheme
    return None


def misfit(
    weights: WeightSpec, inputs: InputSpec, shape: Sequence[int], name: str, is_part: bool
) -> str | None:
    """Why the layer `name`, of shape [out, in], cannot be loaded with these groups, if it cannot.

    Neither vLLM nor compressed-tensors pads a row. `is_part` says that vLLM stacks the layer with
    others, so that a tile cannot reach past its last row either.
    """
    is_packed = FORMATS[weights.format].is_integer and inputs.format == UNQUANTIZED.name
    in_a_word = 32 // FORMATS[weights.format].bits if is_packed else None
    for size in (weights.group_size, inputs.group_size, in_a_word):
        if size and shape[1] % size:
            return f"vLLM needs groups of {size} to divide its {shape[1]} inputs"
    rows = shape[0] // 2 if name.endswith("gate_up_proj") else shape[0]
    if is_part and rows % weights.group_rows:
        return f"vLLM needs tiles of {weights.group_rows} to divide its {rows} outputs"
    return None
