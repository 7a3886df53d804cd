"""What vLLM does with a compressed-tensors folder. Calibration and the exporter both read this.

The rules are from vLLM 0.36, whose files are named from `vllm/model_executor/`, and SGLang 1.0.
benchmarks/servers/check.py tries them on the servers' own code.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ptq.numerics.formats import FORMATS, UNQUANTIZED
from ptq.recipe.patterns import matches
from ptq.recipe.settings import CacheSpec, InputSpec, WeightSpec
from ptq.targets.features import Feature, formats, scale_formats
from ptq.targets.record import Target

VERSION = "0.36"

# Layers of one parent that a server runs as one, and its names for that one. They are from
# `packed_modules_mapping` in models/.
_FUSED = {
    tuple(f"linear_attn.{part}_proj" for part in "qkvg"): ("in_proj_qkvz",),  # olmo_hybrid.py
    # llama.py. Also whisper.py, whose query has another input, and kimi_k3, which has all six.
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"): ("qkv_proj", "kv_proj"),
    ("query", "key", "value"): ("qkv_proj",),  # bert.py
    ("wq", "wk", "wv"): ("merged_qkv",),  # molmo2.py
    ("gate_proj", "up_proj"): ("gate_up_proj",),  # llama.py
    ("w1", "w3"): ("gate_up_proj", "w13"),  # internlm2.py, lfm2.py
    ("fc1", "fc3"): ("fc13",),  # dots_ocr.py
    ("c_fc_0", "c_fc_1"): ("gate_up_proj",),  # SGLang's exaone.py
    # deepseek_v2.py, in vLLM and in SGLang
    ("q_a_proj", "kv_a_proj_with_mqa"): ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"): ("in_proj_qkvz",),  # qwen3_5.py
    ("in_proj_b", "in_proj_a"): ("in_proj_ba",),  # qwen3_5.py
}
# Other endings that a server has for a layer's name, and that it does not translate the config to.
_ALIASES = {
    # Its parts, even if it was published fused: glm4.py
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    # Parts that only the server has: SGLang's gemma4_causal.py, where a cache is shared
    "self_attn.q_proj": ("self_attn.k_proj", "self_attn.v_proj"),
    # bert.py
    "self.query": ("output.qkv_proj", "output.query", "output.key", "output.value"),
    # olmo_hybrid.py
    "linear_attn.b_proj": ("linear_attn.in_proj_ba.b_proj",),
    "linear_attn.a_proj": ("linear_attn.in_proj_ba.a_proj",),
    "linear_attn.o_proj": ("linear_attn.out_proj",),
    # granitemoehybrid.py
    "mamba.in_proj": ("mixer.in_proj",),
    "mamba.out_proj": ("mixer.out_proj",),
    # lfm2.py, whose own translation does not reach a rotation
    "conv.in_proj": ("short_conv.in_proj",),
    "conv.out_proj": ("short_conv.out_proj",),
    # SGLang's towers for pictures
    "self_attn.out_proj": ("self_attn.proj",),
    # SGLang's modernbert.py
    "attn.Wqkv": ("attention.qkv_proj",),
    "attn.Wo": ("attention.out_proj",),
    "mlp.Wi": ("mlp.gate_up_proj",),
    "mlp.Wo": ("mlp.down_proj",),
}
# Layers that are published as one, and that vLLM holds in several parts with no names.
_IN_PARTS = {"qkv_proj", "query_key_value", "Wqkv", "Wi", "input_linear"}
_IN_PARTS |= {"in_proj", "in_proj_qkv", "in_proj_z", "in_proj_ba"}

# Layers that vLLM builds without quantization, as patterns. The files are in models/.
_IN_FLOAT = {
    # mixtral.py, llama4.py, gemma4.py, qwen2_moe.py
    "a router": ("*.gate", "*.router", "*.router.*", "*.shared_expert_gate"),
    # gpt2.py, bert.py, roberta.py, modernbert.py, whisper.py
    "a head": (
        *("lm_head.*", "proj_out", "embed_out", "cls.*", "decoder"),
        *("score", "classifier", "classifier.*", "head.*", "pooler.*", "*.pooler.*"),
    ),
    # paligemma.py, llava_onevision.py, siglip2navit.py, gemma3n_mm.py, mistral3.py
    "a projection of pictures or sound": (
        *("*multi_modal_projector.*", "*.patch_embedding", "*.embedding_projection"),
    ),
    # deepseek_v2.py
    "the indexer of sparse attention": ("*.indexer.wk", "*.indexer.weights_proj"),
}
# By `model_type`: the models whose file in models/ builds the head without quantization, and the
# only ones whose file builds the embedding with it.
_FLOAT_HEAD = {"bloom", "falcon_h1", "gpt_oss", "mamba2", "opt", "phimoe", "qwen3_next", "zamba2"}
_FLOAT_HEAD |= {"exaone_moe"}
_QUANTIZED_EMBEDDING = {"llama", "mistral", "qwen3", "qwen3_moe", "qwen3_vl_text", "granite"}
_QUANTIZED_EMBEDDING |= {"gemma3_text", "gemma4_text", "deepseek_v2", "deepseek_v3", "exaone4"}
_QUANTIZED_EMBEDDING |= {"llama4_text"}
# The models whose file builds attention with no place for the scales of a cache.
_UNSCALED_CACHE = {"bailing_moe", "lfm2", "lfm2_moe", "plamo3", "step3_text", "zamba2"}
# The layers of a tower that are quantized only if 64 divides its widths: siglip.py, gemma4_mm.py.
_ONLY_BY_64 = {
    "siglip_vision_model": "*vision*.mlp.*",
    "gemma4_vision": "*vision_tower.*",
    "gemma4_audio": "*audio_tower.*",
}

# The layers whose input is divided among the GPUs: each `RowParallelLinear` in models/.
_SPLIT_INPUT = {"o_proj", "out_proj", "down_proj", "fc2", "linear_fc2", "w2", "wo", "Wo", "c_proj"}
_SPLIT_INPUT |= {"dense", "dense_4h_to_h", "output_linear"}
_GPU_COUNTS = (1, 2, 4, 8)
# From kernels/linear/mixed_precision/: Marlin's sizes of group, and the width of its tiles.
_GROUP_SIZES, _NARROWEST_SHARD = (128, 64, 32), 128
# What has to divide a layer's sizes in W4A8: cutlass.py there, and for experts
# layers/quantization/compressed_tensors/compressed_tensors_moe/compressed_tensors_moe_w4a8_fp8.py.
_W4A8_TILE, _W4A8_EXPERT_TILE = 128, 256

VLLM = Target(
    "vllm",
    "vLLM",
    export="compressed-tensors",
    release=VERSION,
    recipes=(
        *("fp8-vllm-dynamic", "fp8-vllm", "fp8-block", "mxfp8", "int8-vllm"),
        *("int4", "int4-best", "w4a8", "nvfp4", "mxfp4"),
    ),
    accepts=formats("e4m3fn", "int8", "int4", "e2m1")
    | scale_formats("bfloat16", "float16", "e4m3fn", "e8m0")
    | {Feature.WEIGHT_GROUPS, Feature.WEIGHT_TILES, Feature.INPUT_GROUPS, Feature.ROTATION}
    | {Feature.GLOBAL_SCALE, Feature.FLOAT_INPUTS, Feature.INT4_ZERO_POINT, Feature.KV_CACHE}
    | {Feature.CHANNEL_SCALES, Feature.DYNAMIC, Feature.LONG_INTEGER_SUM, Feature.EXPERTS}
    | {Feature.MIXED_FORMATS, Feature.VIA_FP8, Feature.OTHER_CACHE}
    # Only Marlin's path for INT8 inputs read scales as unsigned, and this release has dropped it.
    | {Feature.EMBEDDINGS, Feature.SIGNED_SCALES},
    fused=tuple(_FUSED),
    in_float=_IN_FLOAT,
)

# From layers/quantization/compressed_tensors/transform/. Fused layers share one rotation.
CANNOT_ROTATE = "vLLM rotates no head, expert or layer published fused, nor a layer with a bias"


class Scheme(NamedTuple):
    """A pair of weights and inputs that vLLM runs, each written as `scheme_key` writes it."""

    weights: str
    inputs: str
    fused_on: str
    """The hardware that has a fused kernel for it."""
    caveat: str = ""
    """Where it is slow, or does not run."""
    for_experts: bool = True

    def caveat_for(self, weights: WeightSpec) -> str:
        """The caveat, unless these weights were made so that it does not apply."""
        avoided = {
            _SATURATES: weights.limit_pairs or weights.margin,
            _ROUNDED_AGAIN: weights.power_of_two,
        }
        return "" if avoided.get(self.caveat) else self.caveat


# What is accepted is from layers/quantization/compressed_tensors/compressed_tensors.py and its
# compressed_tensors_moe/. The hardware is from kernels/linear/.
_FP8 = "NVIDIA Ada and later, and AMD MI300 and later"
_INT8 = "NVIDIA Turing to Hopper, AMD MI200 and later, and CPUs"
_SATURATES = "saturates on x86 CPUs without VNNI, unless calibrated with weights.limit_pairs"
_TILES = "NVIDIA Hopper and later, and AMD MI300"
# From layers/quantization/utils/fp8_utils.py
_ROUNDED_AGAIN = "is rounded again on NVIDIA GPUs, unless calibrated with weights.power_of_two"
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
# The kernel takes a factor for each row from the scales that its GPU holds. In float16, Humming's
# kernel runs in its place, and does not round to FP8.
_HOPPER_ONLY = (
    "runs on no other GPU. Its weights differ from those of `eval` by FP8's rounding if it is "
    "served in float16, or split over GPUs"
)
SCHEMES = (
    Scheme("e4m3fn per channel", "e4m3fn per token", _FP8),
    Scheme("e4m3fn per channel", "e4m3fn static", "NVIDIA Ada and later", _UNFUSED, False),
    Scheme("e4m3fn per channel", "e4m3fn per tensor", "NVIDIA Ada and later", _UNFUSED, False),
    Scheme("e4m3fn per tensor", "e4m3fn static", _FP8),
    Scheme("e4m3fn per tensor", "e4m3fn per tensor", _FP8, for_experts=False),
    Scheme("int8 per channel", "int8 per token", _INT8, _SATURATES),
    Scheme("int8 per channel", "int8 static", _INT8, _SATURATES, False),
    Scheme("e4m3fn per 128 by 128", "e4m3fn per 128", _TILES, _ROUNDED_AGAIN),
    Scheme(_NVFP4, _NVFP4, _BLACKWELL),
    Scheme(_MXFP4, _MXFP4, _BLACKWELL, _QUARK_ONLY),
    Scheme(_MXFP8, _MXFP8, _BLACKWELL),
    # With INT8 inputs, vLLM would choose a kernel that leaves them in float.
    Scheme("int4 per 128 via FP8", "e4m3fn per token", "NVIDIA Hopper", _HOPPER_ONLY),
    Scheme(_NVFP4, "float", _WEIGHTS_ONLY),
    Scheme("e4m3fn per channel", "float", _WEIGHTS_ONLY, for_experts=False),
    Scheme("int4 per group", "float", _WEIGHTS_ONLY),
    Scheme("int8 per group", "float", _WEIGHTS_ONLY),
    Scheme("int4 per group with zero points", "float", _WEIGHTS_ONLY),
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
    if getattr(spec, "via_fp8", False):
        block += " via FP8"
    elif (rows := getattr(spec, "group_rows", 1)) > 1:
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


def no_kernel(weights: WeightSpec, inputs: InputSpec, is_expert: bool) -> str:
    """The words for a layer that `scheme_for` finds nothing for."""
    keys = f"{scheme_key(weights)} and inputs in {scheme_key(inputs)}"
    return f"it has no kernel for {'experts with ' * is_expert}weights in {keys}"


def misfit(
    weights: WeightSpec,
    inputs: InputSpec,
    shape: Sequence[int],
    name: str,
    is_part: bool = False,
    is_expert: bool = False,
) -> str | None:
    """Why the layer `name`, of shape [out, in], cannot be loaded with these groups, if it cannot.

    Neither vLLM nor compressed-tensors pads a row. `is_part` says that vLLM stacks the layer with
    others, as it does an expert's, so that a tile cannot reach past its last row either.
    """
    tile = _W4A8_EXPERT_TILE if is_expert else _W4A8_TILE
    if weights.via_fp8 and (shape[0] % tile or shape[1] % tile):
        sizes = f"{shape[1]} inputs and {shape[0]} outputs"
        return f"vLLM's W4A8 needs {tile} to divide its {sizes}, which the recipe int4 does not"
    is_packed = FORMATS[weights.format].is_integer and inputs.format == UNQUANTIZED.name
    in_a_word = 32 // FORMATS[weights.format].bits if is_packed else None
    for size in (weights.group_size, inputs.group_size, in_a_word):
        if size and shape[1] % size:
            return f"vLLM needs groups of {size} to divide its {shape[1]} inputs"
    rows = shape[0] // 2 if name.endswith("gate_up_proj") else shape[0]
    last = name.rpartition(".")[2]
    if (is_part or is_expert or last in _IN_PARTS) and rows % weights.group_rows:
        return f"vLLM needs tiles of {weights.group_rows} to divide its {rows} outputs"
    if weights.zero_point and rows % (16 if last == "in_proj_ba" else 8):  # that one has two parts
        return f"vLLM packs zero points in eights, which do not fit its {rows} outputs"
    return None


def other_names(name: str) -> list[str]:
    """The names that a server may look this layer up by, beside its own."""

    def has(ending: str) -> bool:
        return f".{name}".endswith(f".{ending}")

    parent = name.removesuffix(name.rpartition(".")[2])
    fused = next((own for endings, own in _FUSED.items() if any(map(has, endings))), ())
    aliases = [name.removesuffix(e) + own for e in filter(has, _ALIASES) for own in _ALIASES[e]]
    found = [parent + last for last in fused] + aliases
    if block := re.match(r"model\.decoder\.layers\.\d+\.", name):  # whisper.py repeats a word
        found += [own.replace(block[0], f"{block[0]}layers.") for own in (name, *found)]
    return found


def rotates(model: Any, name: str, is_expert: bool) -> bool:
    """Whether vLLM can rotate the input of this layer of the model."""
    layer, last = model.get_submodule(name), name.rpartition(".")[2]
    kind = getattr(getattr(model, "config", None), "model_type", None)
    in_parts = last in _IN_PARTS or (last, kind) == ("gate_up_proj", "phi3")
    return not (is_expert or in_parts or last == "lm_head" or layer.bias is not None)


def why_float_in(
    model: Any, name: str, weights: WeightSpec, inputs: InputSpec, is_expert: bool
) -> str | None:
    """Why a layer of this transformers model has to stay in float, apart from its name alone."""
    layer, kind = model.get_submodule(name), model.config.get_text_config().model_type
    is_head = layer is model.get_output_embeddings()
    if is_head and (name.rpartition(".")[2] != "lm_head" or kind in _FLOAT_HEAD):
        return f"vLLM runs a head in float in {kind}"
    in_groups = scheme_key(weights) in ("int4 per group", "int8 per group")
    if is_expert and layer.bias is not None and not (in_groups and scheme_key(inputs) == "float"):
        return "vLLM loads the bias of a quantized expert only in int4 or int8 groups"  # gpt_oss.py
    if kind == "llama4_text" and name.endswith(("q_proj", "k_proj")) and "vision" not in name:
        # SGLang's mllama4.py misses the scales, and vLLM's llama4.py zero points and tiles.
        return "servers reorder its rows as they load it, and not all that belongs to those rows"
    keeps_ones = inputs.scaling == "dynamic" and inputs.format != "e2m1" and not inputs.rotation
    if name.endswith(".kv_b_proj") and not (keeps_ones or scheme_key(inputs) == "float"):
        # layers/attention/mla_attention.py
        return "vLLM reads its weight by running it on an identity matrix, which it would round"
    if is_expert and kind == "granitemoehybrid" and inputs.scale_format == "e4m3fn":
        return "vLLM does not load the global input scale of these experts"  # granitemoehybrid.py
    for tower in (getattr(model.config, key, None) for key in ("vision_config", "audio_config")):
        widths = (getattr(tower, key, 0) for key in ("hidden_size", "intermediate_size"))
        pattern = _ONLY_BY_64.get(getattr(tower, "model_type", ""))
        if pattern and matches(pattern, [name]) and any(width % 64 for width in widths):
            return "vLLM runs this part of a tower in float, as 64 does not divide its widths"
    return None


def why_float_embedding(weights: WeightSpec, width: int, is_of_tokens: bool, config: Any) -> str:
    """Likewise for an embedding, or empty. From layers/quantization/compressed_tensors/."""
    kind = config.get_text_config().model_type
    if not is_of_tokens or kind not in _QUANTIZED_EMBEDDING:
        return f"vLLM runs this embedding in float in {kind}"
    if not FORMATS[weights.format].is_integer or weights.zero_point or weights.via_fp8:
        return "vLLM takes an embedding only in int8 or int4, with no zero points and not via FP8"
    return misfit(weights, InputSpec(format="none"), (1, width), "") or ""


def cache_misfit(spec: CacheSpec, config: Any) -> tuple[str, str] | None:
    """Why vLLM cannot load this model's KV cache, and the recipe line that mends that."""
    if (kind := config.get_text_config().model_type) in _UNSCALED_CACHE:
        return f"it takes no scales for the KV cache of {kind}", "kv_cache: null"
    if spec.format != "e4m3fn":
        return "its KV cache is e4m3fn", "kv_cache: {format: e4m3fn}"
    return None


def _counts_for(config: Any) -> list[int]:
    """The numbers of GPUs that the float model's heads can be divided among."""
    heads = getattr(config.get_text_config(), "num_attention_heads", 1)
    shared = getattr(config.get_text_config(), "num_key_value_heads", None) or heads
    return [n for n in _GPU_COUNTS if heads % n == 0 and 0 in (shared % n, n % shared)]


def suited_group_size(weights: WeightSpec, width: int, name: str, config: Any) -> int | None:
    """The largest size of group, up to the recipe's, that lets a layer go on the most GPUs.

    A group has to divide each GPU's share of the layer's `width` inputs. Integers have a choice,
    except in W4A8.
    """
    has_choice = FORMATS[weights.format].is_integer and not weights.via_fp8
    if not has_choice or weights.group_size not in _GROUP_SIZES:
        return weights.group_size
    counts = _counts_for(config) if name.rpartition(".")[2] in _SPLIT_INPUT else [1]
    counts = [count for count in counts if width >= count * _NARROWEST_SHARD]
    sizes = [size for size in _GROUP_SIZES if size <= weights.group_size]
    return max(sizes, key=lambda size: sum(width % (count * size) == 0 for count in counts))


def gpu_counts(records: Mapping[str, Any], experts: Collection[str], config: Any) -> list[int]:
    """Which of 1, 2, 4 and 8 GPUs a model with these layers' records can be split over."""
    shared = getattr(config.get_text_config(), "num_key_value_heads", None) or max(_GPU_COUNTS)

    def fits(name: str, record: Any, count: int) -> bool:
        (rows, columns), last = record.geometry.shape[:2], name.rpartition(".")[2]
        specs, is_expert = (record.weights, record.inputs), name in experts
        if last in _SPLIT_INPUT:
            shard, left = (rows, columns // count), columns % count
            return not (left or misfit(*specs, shard, name, False, is_expert))
        count = min(count, shared) if last in ("k_proj", "v_proj") else count  # or they are copied
        is_split = (other_names(name) or last in _IN_PARTS) and "_a_proj" not in last
        shard = rows // count, columns
        return not (is_split and misfit(*specs, shard, name, True, is_expert))

    if any(record.inputs.rotation for record in records.values()):
        return [1]
    return [n for n in _counts_for(config) if all(fits(*pair, n) for pair in records.items())]
