"""Tiny random models of many architectures, through quantize, save, load and verify."""

import pytest
import torch
import transformers as hf

import ptq
from ptq.layers import quant_layers
from ptq.layers.records import record_of
from tests import models
from tests.models import _SMALL

LM = _SMALL | {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEADS = LM | {"head_dim": 8}
MOE = HEADS | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
DEEPSEEK = LM | LATENT | {"v_head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 2, "topk_group": 1}
DEEPSEEK |= {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 0}
HALVES = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
VISION = {key: _SMALL[key] for key in list(_SMALL)[1:5]} | {"image_size": 32, "patch_size": 8}
ARCHITECTURES = {
    "LlamaForCausalLM": LM,
    "MistralForCausalLM": LM | {"sliding_window": 8},
    "Qwen2ForCausalLM": LM,
    "Qwen3ForCausalLM": HEADS,
    "GemmaForCausalLM": HEADS,
    "Gemma2ForCausalLM": HEADS,
    "Gemma3ForCausalLM": HEADS,
    "PhiForCausalLM": LM,
    "Phi3ForCausalLM": LM,
    "Olmo2ForCausalLM": LM,
    "OPTForCausalLM": LM | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "FalconForCausalLM": _SMALL,
    "GPTNeoXForCausalLM": _SMALL,
    "GPT2LMHeadModel": _SMALL | {"bos_token_id": 1, "eos_token_id": 2},
    "BloomForCausalLM": _SMALL,
    "MixtralForCausalLM": MOE | {"num_local_experts": 4},
    "Qwen3MoeForCausalLM": MOE | {"num_experts": 4},
    "GptOssForCausalLM": MOE
    | {"num_local_experts": 4, "rope_parameters": {"rope_type": "default"}},
    "DeepseekV2ForCausalLM": DEEPSEEK,
    "DeepseekV3ForCausalLM": DEEPSEEK,
    "Llama4ForCausalLM": HEADS | {"num_local_experts": 4, "intermediate_size_mlp": 48},
    "BertForMaskedLM": _SMALL,
    "RobertaForTokenClassification": _SMALL,
    "DebertaV2ForSequenceClassification": _SMALL | {"pooler_hidden_size": 32},
    "AlbertModel": _SMALL | {"embedding_size": 16},
    "ModernBertModel": _SMALL | {f"{t}_token_id": 1 for t in ("pad", "bos", "eos", "cls", "sep")},
    "T5ForConditionalGeneration": SEQ2SEQ
    | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    "BartForConditionalGeneration": SEQ2SEQ | HALVES | {"max_position_embeddings": 64},
    "WhisperForConditionalGeneration": SEQ2SEQ
    | HALVES
    | {"num_mel_bins": 8, "max_source_positions": 16},
    "Wav2Vec2ForCTC": _SMALL
    | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
    "ViTForImageClassification": VISION,
    "Dinov2Model": VISION,
    "SwinForImageClassification": {"image_size": 32, "embed_dim": 8, "window_size": 4}
    | {"depths": [2, 2], "num_heads": [2, 2]},
    "ConvNextForImageClassification": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [2, 2]},
    "MobileNetV2ForImageClassification": {
        "image_size": 32,
        "depth_multiplier": 0.25,
        "initializer_range": 0.4,
    },
}


def build(name):
    cls = getattr(hf, name)
    return cls(cls.config_class(**ARCHITECTURES[name])).eval()


def batches_for(model):
    shape = {"pixel_values": (3, 32, 32), "input_values": (400,), "input_features": (8, 32)}
    batches, name = models.token_batches(4, 4), model.main_input_name
    inputs = [{name: torch.randn(4, *shape[name])} for _ in batches] if name in shape else batches
    if getattr(model.config, "is_encoder_decoder", False):
        return [
            i | {"decoder_input_ids": b["input_ids"][:, :7]}
            for i, b in zip(inputs, batches, strict=True)
        ]
    return inputs


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize(
    "recipe", ["fp8-mi300", {"extends": "int8", "smoothing": {"fold": True}}], ids=["fp8", "folded"]
)
def test_quantize_save_load_and_verify(name, recipe, tmp_path):
    model = build(name)
    batches, float_weights = batches_for(model), sum(p.numel() for p in model.parameters())
    expected = model(**batches[0])[0]
    ptq.quantize(model, batches, recipe)
    ptq.save(model, tmp_path / "q")
    loaded = ptq.load(tmp_path / "q")
    assert torch.equal(loaded(**batches[0])[0], model(**batches[0])[0])
    assert models.distance(loaded(**batches[0])[0], expected) < (
        0.6 if "MobileNet" in name else 0.25
    )
    assert (verdict := ptq.verify(loaded, batches[:1])).ok, verdict
    assert sum(q.weight_codes.numel() for q in quant_layers(loaded).values()) > 0.35 * float_weights
    skipped = [s for s in record_of(loaded).skipped if not s.name.endswith(".router")]
    assert not [s for s in skipped if "expert" in s.name or "forward" in s.reason]


@pytest.mark.filterwarnings("ignore:calibration gave no input")
def test_experts_that_are_rarely_or_never_routed_get_no_invented_scale(tmp_path):
    model, batch = build("MixtralForCausalLM"), {"input_ids": torch.tensor([[5]])}
    with pytest.warns(match="under 32 tokens"):
        ptq.quantize(model, [batch], "int8")
    experts = [layer for name, layer in quant_layers(model).items() if ".experts." in name]
    assert len(experts) == sum(".experts." in s.name for s in record_of(model).skipped) == 8
    assert all(layer.input_scale is None for layer in experts)
    ptq.save(model, tmp_path / "q")
    (other,) = models.token_batches(1)
    assert torch.equal(models.output(ptq.load(tmp_path / "q"), other), models.output(model, other))


def test_experts_stay_stacked_if_they_are_excluded_or_calibration_fails():
    model = build("MixtralForCausalLM")
    stacked = model.model.layers[0].mlp.experts
    with pytest.raises(ptq.PtqError):
        ptq.quantize(model, [])
    ptq.quantize(model, models.token_batches(), {"exclude": "*.experts.*"})
    assert model.model.layers[0].mlp.experts is stacked
