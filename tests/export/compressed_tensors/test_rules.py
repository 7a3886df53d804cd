"""Calibration keeps vLLM's rules, and the exporter refuses a model that breaks one."""

import re

import pytest
import torch
import transformers as hf
import yaml

import ptq
from ptq.layers import quant_layers
from ptq.layers.records import record_of
from ptq.targets import VLLM
from tests import models
from tests.experts.mixtures import expert_layers, mixture
from tests.export.compressed_tensors.folders import PER_TOKEN, config_of, loaded, published, stored
from tests.test_architectures import MOE, batches_for, build


def with_shared_expert():
    config = hf.Qwen2MoeConfig(**MOE, num_experts=4, shared_expert_intermediate_size=16)
    return hf.Qwen2MoeForCausalLM(config).eval()


def test_groups_are_found_by_whole_names_under_one_parent():
    names = ["a.q_proj", "a.k_proj", "b.v_proj", "a.xv_proj", "w1", "w3", "c.gate_proj"]
    assert VLLM.fused_groups(names) == [["a.q_proj", "a.k_proj"], ["w1", "w3"]]


@pytest.mark.parametrize(
    ("build_model", "keys", "problem"),
    [
        (models.llama, {"exclude": ["*.0.self_attn.k_proj"]}, "fused siblings are not quantized"),
        (models.llama, {"weights": {"granularity": "tensor"}}, "do not share their scales"),
        (models.bert, {}, r"a head in float \(bert.pooler.dense, classifier\)"),
        (lambda: mixture("GptOss"), {"quantize_head": True, "exclude": ["*.experts.*"]}, "a head"),
        (with_shared_expert, {"inputs": PER_TOKEN}, r"a router in float \(.*shared_expert_gate"),
        (lambda: mixture("Mixtral"), {}, "no kernel for experts with .* e4m3fn static"),
        (lambda: mixture("GptOss"), {"inputs": PER_TOKEN}, "the bias of a quantized expert"),
        (
            lambda: mixture("Mixtral"),
            {"inputs": PER_TOKEN, "exclude": ["*.experts.1.*"]},
            "the experts of one module are not quantized alike",
        ),
        (
            models.llama,
            {"server": "vllm", "overrides": [{"match": "*.up_proj", "inputs": PER_TOKEN}]},
            "fused siblings are not quantized alike",
        ),
        (
            models.llama,
            {"extends": "int8-vllm", "inputs": {"scaling": "dynamic"}},
            "no kernel for weights in int8 per channel and inputs in int8 per tensor",
        ),
        (models.llama, {"kv_cache": "e5m2"}, "its KV cache is e4m3fn"),
    ],
)
def test_the_line_that_a_refusal_gives_mends_the_recipe(tmp_path, build_model, keys, problem):
    recipe, batches = {"extends": "fp8-vllm", "server": None} | keys, models.token_batches()
    with pytest.raises(ptq.PtqError, match=problem) as refusal:
        ptq.export_compressed_tensors(
            ptq.quantize(build_model(), batches, recipe), tmp_path / "out"
        )
    assert not list(tmp_path.iterdir())
    for line in map(yaml.safe_load, re.findall("`(.*?)`", str(refusal.value))):
        recipe |= line | {"exclude": [*recipe.get("exclude", ()), *line.get("exclude", ())]}
    model = ptq.quantize(build_model(), batches, recipe)
    assert ptq.export_compressed_tensors(model, tmp_path / "out").ok


def test_half_of_a_fused_group_takes_the_other_half_to_float():
    recipe = {"extends": "fp8-vllm", "exclude": "*.0.mlp.up_proj"}
    model = ptq.quantize(models.llama(), models.token_batches(), recipe)
    reasons = {layer.name: layer.reason for layer in record_of(model).skipped}
    assert "runs it as one with a layer" in reasons["model.layers.0.mlp.gate_proj"]
    assert len(quant_layers(model)) == 12


def test_cross_attention_shares_an_input_scale_though_its_query_has_another_input():
    def scales(server):
        torch.manual_seed(0)
        model = build("WhisperForConditionalGeneration")
        ptq.quantize(model, batches_for(model), {"extends": "fp8-vllm", "server": server})
        attention = model.model.decoder.layers[0].encoder_attn
        return [getattr(attention, f"{part}_proj").input_scale.item() for part in "qkv"]

    assert len(set(alone := scales(None))) == 2
    assert scales("vllm") == [max(alone)] * 3


def test_an_export_says_where_its_scheme_is_slow(tmp_path):
    model = ptq.quantize(models.llama(), models.token_batches(), "fp8-vllm")
    with pytest.warns(match="unfused kernel on AMD GPUs, and does not run on the CPU backend"):
        ptq.export_compressed_tensors(model, tmp_path)


@pytest.mark.parametrize("recipe", ["fp8-vllm", "int8-vllm"])
@pytest.mark.parametrize("family", ["Mixtral", "DeepseekV3", "Llama4"])
def test_each_expert_and_projection_gets_its_own_rows(tmp_path, family, recipe):
    model = published(mixture(family), tmp_path / "float")
    ptq.quantize(model, [{"input_ids": torch.randint(4, 64, (1, 40))}], recipe)
    verdict, export = (
        ptq.export_compressed_tensors(model, tmp_path / "out"),
        stored(tmp_path / "out"),
    )
    layers = expert_layers(model)
    assert {r.name for r in verdict.layers if r.check == "consumer"} >= layers.keys()
    (name, layer), *_ = [pair for pair in layers.items() if pair[0].endswith(".1.gate_up_proj")]
    stem = name.removesuffix("gate_up_proj")
    halves = ("gate_proj", "up_proj")
    if family == "Mixtral":
        stem, halves = stem.replace("mlp", "block_sparse_moe"), ("w1", "w3")
    rows = [export[f"{stem}{h}.weight"].float() * export[f"{stem}{h}.weight_scale"] for h in halves]
    assert torch.equal(torch.cat(rows), layer.weight)
    assert not any(".experts." in key and "input_scale" in key for key in export)


@pytest.mark.parametrize("recipe", ["fp8-vllm", "int8-vllm"])
@pytest.mark.parametrize("family", ["Mixtral", "Llama4", "GptOss"])
def test_experts_in_float_are_ignored_and_load(tmp_path, family, recipe):
    model = published(mixture(family), tmp_path / "float")
    ptq.quantize(model, models.token_batches(), {"extends": recipe, "exclude": "*.experts.*"})
    ptq.export_compressed_tensors(model, out := tmp_path / "out")
    ignored = [name[3:] for name in config_of(out)["quantization_config"]["ignore"] if ":" in name]
    experts = [key for key in stored(out) if ".experts." in key]
    assert experts and all(any(re.match(p, key) for p in ignored) for key in experts)
    (batch,) = models.token_batches(1)
    assert models.distance(models.output(loaded(out), batch), models.output(model, batch)) < 0.02
