"""What vLLM, SGLang and transformers make of an export. benchmarks/servers runs their own code."""

import re

import pytest
import torch
import transformers as hf

import ptq
from ptq.calibrate.serving import gpu_counts
from ptq.execution.batches import as_batch
from ptq.export.compressed_tensors.checking import verify_folder
from ptq.export.compressed_tensors.config import quantization_config
from ptq.export.compressed_tensors.layout import Layout
from ptq.export.compressed_tensors.patterns import Patterns
from ptq.layers import quant_embeddings, quant_layers
from ptq.recipe.settings import merge
from ptq.targets import vllm
from tests import models
from tests.experts.mixtures import expert_layers, mixture
from tests.export.compressed_tensors.folders import config_of, loaded, published, stored
from tests.test_architectures import ARCHITECTURES, HEADS, LM, VISION

WIDE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
INT4 = {"extends": "int4", "weights": {"rounding": "nearest"}, "quality": None}


def export(model, folder, recipe=INT4, batch=None):
    batch = batch or models.token_batches(1)[0]
    model = ptq.quantize(published(model, folder / "float"), [batch], recipe)
    ptq.export_compressed_tensors(model, folder / "out")
    assert (verdict := verify_folder(model, [as_batch(batch)], folder / "out")).ok, verdict
    return model, batch, folder / "out"


def finds(targets, name):
    return any(re.match(t[3:], name) if t.startswith("re:") else t == name for t in targets)


@pytest.mark.parametrize("tower", ["model.vision_tower.encoder", "vision_model.model", "mtp"])
def test_patterns_find_renamed_and_fused_layers_and_not_a_towers(tower):
    ours = [f"model.language_model.layers.1.{last}" for last in ("attn.q_proj", "mlp.gate_up_proj")]
    theirs = f"{tower}.layers.1.attn.q_proj"
    patterns = Patterns([*ours, theirs])
    for prefix in ("model", "language_model.model"):
        for last in ("attn.q_proj", "attn.qkv_proj", "mlp.gate_proj"):
            assert finds(patterns.of(ours), f"{prefix}.layers.1.{last}")
            assert not finds(patterns.of(ours), f"{prefix}.layers.11.{last}")
            assert not finds(patterns.of([theirs]), f"{prefix}.layers.1.{last}")
    assert finds(patterns.of([theirs]), theirs) and not finds(patterns.of(ours), theirs)


def test_a_fused_layer_is_named_in_its_own_scheme(tmp_path):
    wider = [{"match": "*.self_attn.[qkv]_proj", "weights": {"format": "int8"}}]
    *_, out = export(models.llama(**WIDE), tmp_path, INT4 | {"overrides": wider})
    groups = config_of(out)["quantization_config"]["config_groups"].values()
    named = [g for g in groups if finds(g["targets"], "model.layers.0.self_attn.qkv_proj")]
    assert [group["weights"]["num_bits"] for group in named] == [8]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("model.layers.1.mamba.in_proj", "model.layers.1.mixer.in_proj"),
        ("encoder.layer.1.attention.self.query", "model.encoder.layer.1.attention.output.qkv_proj"),
        ("layers.1.attn.Wo", "encoder.layers.1.attention.out_proj"),
        ("model.decoder.layers.1.self_attn.q_proj", ".decoder.layers.1.layers.self_attn.qkv_proj"),
    ],
)
def test_patterns_find_the_names_that_servers_do_not_translate(ours, theirs):
    encoder = "model.encoder.layers.1.self_attn.q_proj"
    patterns = Patterns([ours, encoder])
    assert finds(patterns.of([ours]), theirs) and not finds(patterns.of([encoder]), theirs)


@pytest.mark.parametrize(
    ("changes", "by_class"),
    [
        ({}, True),
        ({"exclude": "*.o_proj"}, False),
        ({"overrides": [{"match": "*.o_proj", "weights": {"format": "int8"}}]}, False),
    ],
)
def test_a_layer_of_an_unknown_name_gets_a_scheme_only_if_all_have_that(changes, by_class):
    model = ptq.quantize(models.llama(**WIDE), models.token_batches(1), INT4 | changes)
    groups = quantization_config(Layout(model))["config_groups"].values()
    assert any("Linear" in group["targets"] for group in groups) == by_class


@pytest.mark.parametrize(
    ("family", "recipe", "reason"),
    [
        ("Mixtral", INT4 | {"quantize_head": True}, "the head of mixtral in float"),
        ("Qwen3Moe", INT4 | {"extends": "mxfp4"}, "MXFP4 experts"),
        ("Qwen3Moe", INT4 | {"quantize_head": True}, None),
    ],
)
def test_sglang_is_stopped_where_it_would_skip_tensors(family, recipe, reason):
    model = mixture(family, **WIDE, moe_intermediate_size=64)
    ptq.quantize(model, models.token_batches(1), recipe)
    groups = quantization_config(Layout(model))["config_groups"]
    stops = [name for name, group in groups.items() if "weights" not in group]
    assert [reason in name for name in stops] == [True] * bool(reason)


@pytest.mark.parametrize(("recipe", "stays"), [("fp8-vllm", True), ("fp8-vllm-dynamic", False)])
def test_a_weight_that_vllm_reads_through_an_identity_is_quantized_only_if_exact(recipe, stays):
    recipe = INT4 | {"extends": recipe, "include": "*.self_attn.*"}
    model = ptq.quantize(mixture("DeepseekV3"), models.token_batches(1), recipe)
    layer = model.model.layers[0].self_attn.kv_b_proj
    assert isinstance(layer, torch.nn.Linear) == stays
    with torch.no_grad():
        torch.testing.assert_close(layer(torch.eye(layer.in_features)).T, layer.weight + 0)


def test_tiles_keep_their_values_under_power_of_two_scales():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    model = ptq.quantize(models.llama(**sizes), models.token_batches(1), "fp8-block")
    weight = model.model.layers[0].mlp.up_proj.weight.clone()
    step = 2 ** (weight.abs().max() / 448).log2().ceil()
    assert torch.equal((weight / step).to(torch.float8_e4m3fn).float() * step, weight)


def test_no_pair_of_int8_weights_overflows_16_bits(tmp_path):
    *_, out = export(models.llama(num_hidden_layers=1), tmp_path, "int8-vllm")
    pairs = torch.cat([t.int().view(-1, 2) for t in stored(out).values() if t.dtype == torch.int8])
    assert 255 * max(pairs.clamp(min=0).sum(1).max(), -pairs.clamp(max=0).sum(1).min()) < 2**15


def granite():
    config = hf.GraniteMoeConfig(**LM | WIDE, num_local_experts=2)
    return hf.GraniteMoeForCausalLM(config).eval()


@pytest.mark.parametrize(
    ("build_model", "changes", "tensor"),
    [
        (granite, {}, "block_sparse_moe.experts.1.up_proj.weight_packed"),
        (lambda: mixture("GptOss", **WIDE), {}, "mlp.experts.1.w13_bias"),
        (
            lambda: mixture("Mixtral", **WIDE),
            {"weights": {"zero_point": True}},
            "block_sparse_moe.experts.1.w2.weight_zero_point",
        ),
    ],
)
def test_transformers_refuses_experts_that_only_servers_read(
    tmp_path, build_model, changes, tensor
):
    model, _, out = export(build_model(), tmp_path, merge(INT4, changes))
    assert expert_layers(model) and f"model.layers.0.{tensor}" in stored(out)
    with pytest.raises(ValueError, match="it cannot unpack these experts"):
        loaded(out)


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_and_an_embedding_are_named_and_load(tmp_path, tied):
    recipe = INT4 | {"quantize_head": True, "embeddings": {"format": "int4", "group_size": 64}}
    model, batch, out = export(models.llama(**WIDE, tie_word_embeddings=tied), tmp_path, recipe)
    assert {"lm_head.weight_packed", "model.embed_tokens.weight_packed"} <= stored(out).keys()
    config = config_of(out)
    ours, for_sglang = config["quantization_config"]["config_groups"].values()
    assert finds(ours["targets"], "lm_head") and finds(ours["targets"], "model.embed_tokens")
    assert "weights" not in for_sglang and not config["tie_word_embeddings"]
    assert models.distance(*(models.output(m, batch) for m in (loaded(out), model))) < 0.02


def test_an_embedding_that_vllm_builds_in_float_stays_so():
    model = ptq.quantize(granite(), models.token_batches(1), INT4 | {"embeddings": "int8"})
    assert not quant_embeddings(model)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "ModernBertModel"])
def test_models_whose_initialization_reads_their_weights_export_packed(tmp_path, name, mixed):
    cls, (batch,) = getattr(hf, name), models.token_batches(1)
    sizes = {"d_model": 64, "d_ff": 64, "d_kv": 16, "num_layers": 1} if "T5" in name else WIDE
    batch |= {"decoder_input_ids": batch["input_ids"]} if "T5" in name else {}
    recipe = INT4 | {"overrides": [{"match": "*.[wW]o", "weights": {"format": "int8"}}] * mixed}
    model = cls(cls.config_class(**ARCHITECTURES[name] | sizes)).eval()
    model, _, out = export(model, tmp_path, recipe, batch)
    if mixed:  # it would unpack them all by one scheme
        with pytest.raises(ValueError, match="several schemes"):
            loaded(out, cls)
    else:
        assert models.distance(loaded(out, cls)(**batch)[0], model(**batch)[0]) < 0.02


def test_rows_that_servers_reorder_stay_in_float():
    model = ptq.quantize(mixture("Llama4", **WIDE, head_dim=16), models.token_batches(1), INT4)
    assert [name[-6:] for name in quant_layers(model) if "self_attn" in name] == ["o_proj"]


def test_a_towers_mlp_stays_in_float_where_vllm_builds_it_so(tmp_path):
    tower = VISION | WIDE | {"intermediate_size": 80, "vision_use_head": False}
    keys = {"mm_tokens_per_image": 4, "image_token_index": 3}
    config = hf.Gemma3Config(text_config=HEADS | WIDE, vision_config=tower, **keys)
    batch = {"input_ids": torch.arange(12).clamp(min=3)[None]}
    batch["pixel_values"] = torch.randn(1, 3, 32, 32)
    model, *_ = export(hf.Gemma3ForConditionalGeneration(config).eval(), tmp_path, INT4, batch)
    in_tower = [name for name in quant_layers(model) if "vision_tower" in name]
    assert in_tower and all("self_attn" in name for name in in_tower)


@pytest.mark.parametrize(
    ("width", "heads", "name", "size"),
    [
        (29568, 64, "down_proj", 32),  # Qwen2.5-72B: 4 GPUs have 7,392 inputs each
        (29568, 64, "up_proj", 64),
        (28672, 64, "down_proj", 64),
        (1600, 25, "down_proj", 64),  # its heads cannot be divided anyway
        (160, 25, "up_proj", 32),
    ],
)
def test_groups_divide_each_gpus_share(width, heads, name, size):
    config = hf.LlamaConfig(num_attention_heads=heads, hidden_size=64 * heads)
    assert vllm.suited_group_size(ptq.Recipe.load("int4").weights, width, name, config) == size


def test_the_summary_says_how_many_gpus_can_share_the_model(cli, folders, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 448, "num_hidden_layers": 1}
    published(models.llama(**sizes), tmp_path / "float")
    data = ("--data", folders.text, "--seq-len", 16, "--samples", 2, "--set", "quality=none")
    quickly = ("--recipe", "int4", "--set", "weights.rounding=nearest", "--out", tmp_path / "q")
    assert (
        "over 1 or 2 GPUs" in cli("calibrate", "--model", tmp_path / "float", *data, *quickly).out
    )
    assert ptq.load(tmp_path / "q").model.layers[0].mlp.down_proj.record.weights.group_size == 32
    model = ptq.quantize(models.llama(), models.token_batches(1), "fp8-vllm-dynamic")
    assert gpu_counts(model) == [1, 2, 4]
