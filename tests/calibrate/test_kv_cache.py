"""The FP8 KV cache: calibrated, stored, simulated and exported."""

import copy

import ml_dtypes
import pytest
import torch
import transformers as hf

import ptq
from ptq.models.kv_cache import cache_scales
from tests import models
from tests.export.compressed_tensors.folders import loaded, stored
from tests.test_architectures import HEADS, batches_for, build

RECIPE = {"extends": "fp8-vllm", "kv_cache": True}


def hybrid():
    sizes = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    config = hf.Qwen3_5ForCausalLM.config_class(
        **HEADS | sizes, layer_types=["linear_attention", "full_attention"]
    )
    return hf.Qwen3_5ForCausalLM(config).eval()


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("LlamaForCausalLM", 2),
        ("GPT2LMHeadModel", 2),
        ("FalconForCausalLM", 2),
        ("GPTNeoXForCausalLM", 2),
        ("BloomForCausalLM", 2),
        ("DeepseekV3ForCausalLM", 2),
        ("BartForConditionalGeneration", 4),
        ("T5ForConditionalGeneration", 4),
        ("hybrid", 1),
    ],
)
def test_any_attention_is_found_and_rounds_with_or_without_a_cache(name, count, tmp_path):
    model = hybrid() if name == "hybrid" else build(name)
    batches = batches_for(model)[:2]
    plain = ptq.quantize(copy.deepcopy(model), batches, "fp8-vllm")
    ptq.save(ptq.quantize(model, batches, RECIPE), tmp_path / "q")
    assert len(cache_scales(model)) == count
    cached, uncached = (
        models.output(model, batches[0] | {"use_cache": use}) for use in (True, False)
    )
    assert torch.equal(cached, uncached)
    assert not torch.equal(cached, models.output(plain, batches[0]))
    for other in (ptq.load(tmp_path / "q"), copy.deepcopy(model)):
        assert torch.equal(models.output(other, batches[0]), cached)


def test_generation_caches_only_fp8_values_and_the_scales_fit_them():
    model, batches = models.llama(), models.token_batches()
    ptq.quantize(model, batches, RECIPE | {"smoothing": {"alpha": 0.8}})
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "pad_token_id": 0}
    layer = model.generate(**batches[0], **options)[-1].layers[1]
    scales = cache_scales(model)["model.layers.1.self_attn"]
    for cached, scale in zip((layer.keys, layer.values), scales, strict=True):
        codes = (cached / scale).numpy()
        assert abs(codes - codes.astype(ml_dtypes.float8_e4m3fn).astype("float32")).max() < 1e-4
        assert 100 < abs(codes).max() < 300  # half of 448, with the folds in effect
    assert cache_scales(model.half())["model.layers.1.self_attn"][0].dtype == torch.float32


def test_padding_does_not_set_a_scale():
    ids = torch.randint(4, 64, (1, 12))
    padded = torch.cat([ids, torch.zeros_like(ids)], dim=1)

    def scales(batch):
        torch.manual_seed(0)
        model = models.llama()
        model.model.embed_tokens.weight.data[0] = (
            50 * model.model.layers[0].self_attn.v_proj.weight[0]
        )
        return cache_scales(ptq.quantize(model, [batch], RECIPE))

    found = scales({"input_ids": padded, "attention_mask": (padded > 0).long()})
    torch.testing.assert_close(found, scales({"input_ids": ids}))


@pytest.mark.parametrize("build_model", [models.llama, hybrid])
def test_the_export_has_the_checkpoints_scales(build_model, tmp_path):
    model, batches = build_model(), models.token_batches()
    ptq.export_compressed_tensors(ptq.quantize(model, batches, RECIPE), tmp_path)
    keys, _ = cache_scales(model)["model.layers.1.self_attn"]
    assert [t.item() for k, t in stored(tmp_path).items() if k.endswith("1.self_attn.k_scale")] == [
        keys
    ]
    found, expected = (models.output(m, batches[0]) for m in (loaded(tmp_path), model))
    assert models.distance(found, expected) < 1e-3
    ptq.export_compressed_tensors(model, tmp_path, kv_cache=models.token_batches(1, 1, 2))
    assert cache_scales(model)["model.layers.1.self_attn"][0] == keys
    assert torch.equal(models.output(model, batches[0]), expected)


def test_a_model_without_a_cache_and_a_format_without_one_are_refused(tmp_path):
    for build_model, batches in (models.ZOO["mlp"], models.ZOO["bert"]):
        with pytest.raises(ptq.PtqError, match="cannot scale the KV cache"):
            ptq.quantize(build_model(), batches(), RECIPE)
    model = ptq.quantize(models.llama(), batches := models.token_batches(), RECIPE)
    with pytest.raises(ptq.PtqError, match="a quantized KV cache"):
        ptq.export_onnx(model, batches[0], tmp_path / "m.onnx")
