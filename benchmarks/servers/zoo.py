"""Tiny random models of current architectures, just wide enough for tiles of 128."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

_ENCODER = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.05,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TEXT = _ENCODER | {"num_key_value_heads": 2, "head_dim": 64}
_TWO = _TEXT | {"num_hidden_layers": 2}
_MOE = _TEXT | {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_GROUPED = {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_GROUPED |= {"first_k_dense_replace": 0}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64}
_LATENT |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
_HYBRID = _TWO | {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {f"linear_{part}_head_dim": 64 for part in ("key", "value")}
_HYBRID |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
_SHARING = _TEXT | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 16}
_SHARING |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARING |= {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 128}
_TOWER = {"hidden_size": 128, "intermediate_size": 144, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_QWEN_TOWER = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 128, "deepstack_visual_indexes": []}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "beta_fast": 32.0, "beta_slow": 1.0}
_YARN |= {"original_max_position_embeddings": 64}
_PICTURE = 127

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "LlamaForCausalLM": _TWO,
    "MistralForCausalLM": _TEXT,
    "Qwen2ForCausalLM": _TEXT,
    "Qwen3ForCausalLM": _TEXT | {"tie_word_embeddings": True},
    "Phi3ForCausalLM": _TEXT,
    "Gemma2ForCausalLM": _TEXT,
    "Gemma3ForCausalLM": _TWO | {"layer_types": ["sliding_attention", "full_attention"]},
    "Gemma4ForCausalLM": _SHARING | {"global_head_dim": 64},
    "Glm4ForCausalLM": _TEXT,
    "GraniteForCausalLM": _TEXT,
    "Exaone4ForCausalLM": _TEXT | {"layer_types": ["full_attention"]},
    "Cohere2ForCausalLM": _TEXT,
    "SmolLM3ForCausalLM": _TEXT,
    "Lfm2ForCausalLM": _TWO
    | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "OlmoHybridForCausalLM": _HYBRID,
    "Qwen3NextForCausalLM": _MOE
    | _HYBRID
    | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    # Wide enough for experts in W4A8, on two GPUs.
    "MixtralForCausalLM": _MOE
    | {"num_local_experts": 4, "hidden_size": 256, "intermediate_size": 512}
    | {"head_dim": 128},
    "Qwen2MoeForCausalLM": _MOE | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "MiniMaxM2ForCausalLM": _MOE | {"num_local_experts": 4, "intermediate_size": 128},
    "Qwen3MoeForCausalLM": _MOE | {"num_experts": 4, "num_hidden_layers": 2},
    "Glm4MoeForCausalLM": _MOE | _GROUPED,
    "DeepseekV3ForCausalLM": _MOE | _GROUPED | _LATENT,
    "GptOssForCausalLM": _MOE | {"num_local_experts": 4, "rope_parameters": _YARN},
    "Llama4ForConditionalGeneration": {
        "text_config": _TEXT | {"num_local_experts": 4, "intermediate_size_mlp": 128},
        "vision_config": _TOWER
        | {"intermediate_size": 512, "vision_output_dim": 128}
        | {"projector_input_dim": 128, "projector_output_dim": 128},
    },
    "GraniteMoeForCausalLM": _MOE | {"num_local_experts": 4, "intermediate_size": 128},
    "GraniteMoeHybridForCausalLM": _TWO
    | {"num_local_experts": 4, "intermediate_size": 128, "shared_intermediate_size": 128}
    | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 16}
    | {"mamba_chunk_size": 16},
    "Qwen3_5ForConditionalGeneration": {
        "text_config": _HYBRID | {"rope_parameters": _MROPE | {"mrope_section": [2, 3, 3]}},
        "vision_config": _QWEN_TOWER,
    },
    "Qwen3_5MoeForConditionalGeneration": {
        "text_config": _MOE
        | _HYBRID
        | {"num_experts": 4, "shared_expert_intermediate_size": 128}
        | {"rope_parameters": _MROPE | {"mrope_section": [2, 3, 3]}},
        "vision_config": _QWEN_TOWER,
    },
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": _TEXT | {"rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER,
    },
    "Qwen3VLForConditionalGeneration": {
        "text_config": _TEXT | {"rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER,
    },
    "Gemma3ForConditionalGeneration": {
        "text_config": _TEXT,
        "vision_config": _TOWER | {"vision_use_head": False},
        "mm_tokens_per_image": 16,
        "image_token_index": _PICTURE,
    },
    "LlavaForConditionalGeneration": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model"},
        "vision_feature_layer": -1,
        "image_token_index": _PICTURE,
    },
    "WhisperForConditionalGeneration": {
        **{key: _ENCODER[key] for key in _ENCODER if "token" in key or key == "vocab_size"},
        **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
        "d_model": 128,
        "max_source_positions": 16,
        "max_target_positions": 128,
        "decoder_start_token_id": 1,
    },
    "BertModel": _ENCODER,
    "ModernBertModel": _ENCODER | {"cls_token_id": 1, "sep_token_id": 2},
}
# Two have no KV cache, and for the third vLLM takes no scales, so ptq refuses to make any.
NO_CACHE_SCALES = {"BertModel", "ModernBertModel", "Lfm2ForCausalLM"}
# Keys of the published configs that a server reads, and that transformers does not write by itself.
_PUBLISHED_KEYS: dict[str, dict[str, Any]] = {
    "BertModel": {"position_embedding_type": "absolute"},
    "DeepseekV3ForCausalLM": {"moe_layer_freq": 1, "topk_method": "noaux_tc"}
    | {"scoring_func": "sigmoid"},
    "Exaone4ForCausalLM": {"sliding_window_pattern": "LLLG"},
    "Gemma2ForCausalLM": {"hidden_act": "gelu_pytorch_tanh"},
    "GraniteMoeHybridForCausalLM": {"layers_block_type": ["linear_attention", "full_attention"]},
    "Lfm2ForCausalLM": {"conv_dim": 128, "block_dim": 128, "block_ff_dim": 256},
    "MiniMaxM2ForCausalLM": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "Qwen3NextForCausalLM": {"full_attention_interval": 2},
    "Qwen3_5ForConditionalGeneration": {"full_attention_interval": 2},
    "Qwen3_5MoeForConditionalGeneration": {"full_attention_interval": 2},
}
_IN_A_WRAPPER = {"vision_tower.": "vision_tower.vision_model."}
_PUBLISHED_NAMES = {
    "Gemma3ForConditionalGeneration": _IN_A_WRAPPER,
    "LlavaForConditionalGeneration": _IN_A_WRAPPER,
    "ModernBertModel": {"^": "model."},
    "OlmoHybridForCausalLM": {
        r"\.attention_layer_norm": ".input_layernorm",
        r"\.feedforward_layer_norm": ".post_attention_layernorm",
    },
}


def class_of(name: str) -> Any:
    return getattr(hf, name)


def build(name: str) -> Any:
    cls = class_of(name)
    model = cls(cls.config_class(**ARCHITECTURES[name])).eval()
    for parameter in model.parameters():
        if parameter.std() == 0:  # a lost bias or norm would not show
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def publish(model: Any, folder: Path) -> None:
    """Save the model as its makers did, who used an earlier transformers."""
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(_PUBLISHED_KEYS.get(type(model).__name__, {}))
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
    for pattern, published in _PUBLISHED_NAMES.get(type(model).__name__, {}).items():
        tensors = {re.sub(pattern, published, key): t for key, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def batch_for(model: Any) -> dict[str, torch.Tensor]:
    """Tokens, with sound or with a picture's 16 tokens where the model is built for that here."""
    ids = torch.randint(4, _PICTURE, (2, 24))
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(2, 80, 32), "decoder_input_ids": ids}
    if getattr(model.config, "image_token_index", None) == _PICTURE:
        ids[:, 1:17] = _PICTURE
        return {"input_ids": ids, "pixel_values": torch.randn(2, 3, 32, 32)}
    return {"input_ids": ids}
