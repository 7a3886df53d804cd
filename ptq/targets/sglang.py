"""What SGLang 1.0 would load from a compressed-tensors folder without an error, and run wrongly.

Its loaders skip a tensor that they have no place for. The files are in `sglang/srt/models/`.
"""

from typing import Any

from ptq.recipe.settings import WeightSpec

# By `model_type`, which names the file too.
_ALL_IN_FLOAT = {"gpt_oss"}
# Many build the head in float, so these are the ones that are known not to.
_QUANTIZED_HEAD = {"llama", "llama4_text", "mistral", "phi3", "exaone4", "deepseek_v3", "glm4"}
_QUANTIZED_HEAD |= {"qwen2", "qwen2_moe", "qwen2_5_vl_text", "qwen3", "qwen3_moe", "qwen3_vl_text"}
_QUANTIZED_HEAD |= {"qwen3_5_text", "qwen3_5_moe_text", "granite", "granitemoe", "granitemoehybrid"}
_MXFP4_EXPERTS = {"granitemoe", "granitemoehybrid"}  # the only ones with `serves_fused_mxfp4` off


def why_wrong(config: Any, name: str, weights: WeightSpec, is_expert: bool) -> str | None:
    """What would go wrong with this quantized layer of a transformers model, if anything."""
    text, last = config.get_text_config(), name.rpartition(".")[2]
    kind = text.model_type
    if kind in _ALL_IN_FLOAT:
        return f"it would take the codes of a {kind} for float weights"
    if weights.via_fp8:  # layers/quantization/compressed_tensors/schemes/, beside models/
        return "it takes W4A8 only for experts, and gives all their tokens one scale"
    if last == "lm_head" and kind not in _QUANTIZED_HEAD:
        return f"it may build the head of {kind} in float"
    is_mxfp4 = (weights.format, weights.scale_format) == ("e2m1", "e8m0")
    if is_expert and is_mxfp4 and kind not in _MXFP4_EXPERTS:
        return "it has no place for MXFP4 experts that are stored one by one"
    # These build q, k and v as one layer even if a part is missing, and leave its scale unset.
    lacks_parts = kind == "whisper" or getattr(text, "num_kv_shared_layers", 0)
    if lacks_parts and last == "q_proj" and weights.scale_format == "e4m3fn":
        return "it would leave a global scale of its attention unset"
    return None
