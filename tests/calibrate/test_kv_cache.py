"""The FP8 KV cache: calibrated, stored, simulated and exported."""

import copy

import ml_dtypes
import pytest
import torch
import transformers as hf
from torch.nn import functional as F

import ptq
from ptq.execution.batches import as_batch
from ptq.export.compressed_tensors.checking import verify_folder
from ptq.models.kv_cache import cache_scales
from tests import models
from tests.export.compressed_tensors.folders import stored
from tests.test_architectures import DEEPSEEK, HEADS, batches_for, build

RECIPE = {"extends": "fp8-vllm", "kv_cache": True}
ALONE = RECIPE | {"exclude": "*"}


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
    for cached, scale in zip((layer.keys, layer.values), scales[:2], strict=True):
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
    keys, *_ = cache_scales(model)["model.layers.1.self_attn"]
    for key, scale in cache_scales(model)["model.layers.1.self_attn"].tensors().items():
        assert [t for k, t in stored(tmp_path).items() if k.endswith(f"1.self_attn.{key}")] == [
            scale
        ]
    assert verify_folder(model, [as_batch(batches[0])], tmp_path).ok
    expected = models.output(model, batches[0])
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


def as_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "OPTForCausalLM"])  # OPT scales them first
def test_queries_are_scaled_and_rounded_as_a_server_has_them(name, monkeypatch):
    model, batch, seen = build(name), models.token_batches(1)[0], []
    real = F.scaled_dot_product_attention

    def attend(queries, *args, scale, **options):
        seen.append(queries * scale * 8**0.5)  # a head has 8 channels
        return real(queries, *args, scale=scale, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    models.output(model, batch)
    exact = seen[0]
    scale = next(iter(cache_scales(ptq.quantize(model, [batch], ALONE)).values())).q_scale
    assert scale * 224 == pytest.approx(exact.abs().max().item(), rel=1e-5)
    models.output(model, batch)
    assert models.distance(seen[-2], as_fp8(exact, scale)) < 1e-3 < models.distance(seen[-2], exact)


def test_one_scale_covers_a_latent_cache_and_another_the_absorbed_queries():
    model = hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**DEEPSEEK)).eval()
    attention, batch, seen = model.model.layers[0].self_attn, models.token_batches(1)[0], []
    attention.kv_a_layernorm.weight.data.fill_(1e-3)
    attention.kv_b_proj.weight.data *= 500
    attention.q_b_proj.register_forward_hook(lambda *call: seen.append(call[2]))
    cached = model(input_ids=batch["input_ids"], use_cache=True).past_key_values.layers[0]
    ptq.quantize(model, [batch["input_ids"]], ALONE)
    scales = cache_scales(model)["model.layers.0.self_attn"]
    assert scales.k_scale == scales.v_scale
    assert scales.k_scale * 448 > cached.values.abs().max() > 4 * cached.keys.abs().max()
    up = attention.kv_b_proj.weight.view(4, 16, 16)[:, :8]
    absorbed = seen[0].unflatten(-1, (4, 1, 12))[..., :8] @ up
    assert scales.q_scale * 224 == pytest.approx(absorbed.abs().max().item(), rel=1e-4)


def test_servers_have_no_scales_for_a_latent_cache_so_it_has_to_fit_without(tmp_path):
    def export(size):
        model = hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**DEEPSEEK)).eval()
        model.model.layers[0].self_attn.kv_a_layernorm.weight.data.fill_(size)
        ptq.export_compressed_tensors(ptq.quantize(model, models.token_batches(1), ALONE), tmp_path)

    with pytest.raises(ptq.PtqError, match="would clip"):
        export(500)
    with pytest.warns(match="round it at a scale of 1"):
        export(50)


def test_a_shared_cache_is_read_by_its_writers_scales(tmp_path):
    keys = HEADS | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 8}
    keys |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
    config = hf.Gemma4TextConfig(**keys, layer_types=["sliding_attention", "full_attention"] * 2)
    model = ptq.quantize(hf.Gemma4ForCausalLM(config).eval(), models.token_batches(1), ALONE)
    ptq.export_compressed_tensors(model, tmp_path)
    for side in "kvq":
        found = [stored(tmp_path)[f"model.layers.{i}.self_attn.{side}_scale"] for i in range(4)]
        assert found[0] != found[1] and (found[:2] == found[2:]) == (side != "q")


@pytest.mark.parametrize("name", ["Whisper", "Bart"])
def test_an_encoder_is_not_rounded(name, tmp_path):
    model = build(f"{name}ForConditionalGeneration")
    batch = batches_for(model)[0]
    before = model(**batch).encoder_last_hidden_state
    ptq.export_compressed_tensors(ptq.quantize(model, [batch], ALONE), tmp_path)
    assert torch.equal(model(**batch).encoder_last_hidden_state, before)
    assert sum(key.endswith("k_scale") for key in stored(tmp_path)) == 4
    assert (verdict := verify_folder(model, [as_batch(batch)], tmp_path)).ok, verdict
    theirs = type(model).from_pretrained(tmp_path)(**batch, use_cache=True).logits
    assert models.distance(theirs, model(**batch).logits) < 0.02


def test_an_encoders_padding_hides_nothing_of_a_decoder_of_the_same_length():
    model, ids = build("BartForConditionalGeneration"), torch.randint(4, 64, (1, 12))
    batch = {"input_ids": ids, "decoder_input_ids": ids, "attention_mask": (ids * 0)}
    batch["attention_mask"][0, 0] = 1
    cached = model(**batch, use_cache=True).past_key_values.self_attention_cache.layers[0]
    scales = cache_scales(ptq.quantize(model, [batch], ALONE))["model.decoder.layers.0.self_attn"]
    assert scales.k_scale * 224 == pytest.approx(cached.keys.abs().max().item())


def test_the_cache_alone_goes_through_every_command(cli, folders, tmp_path):
    q, data = tmp_path / "q", ("--data", folders.text, "--seq-len", 16, "--samples", 4)
    changes = ("--recipe", "fp8-vllm", "--set", "kv_cache=e4m3fn", "--set", "exclude=*")
    for command in (
        ("calibrate", "--model", folders.llama, *data, *changes, "--out", q),
        ("export", q, "--format", "compressed-tensors", "--out", tmp_path / "out"),
        ("verify", q, "--exported", tmp_path / "out"),
        *((name, q) for name in ("verify", "inspect", "report")),
    ):
        assert (result := cli(*command)).code == 0, result.err
    assert cli("eval", q, *data, "--json").json["kl"] > 0
    source, export = stored(folders.llama), stored(tmp_path / "out")
    assert all(torch.equal(export[key], tensor) for key, tensor in source.items())
