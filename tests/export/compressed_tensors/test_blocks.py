"""4-bit and block formats, as compressed-tensors and transformers read them."""

import json

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

import ptq
from ptq.execution.batches import as_batch
from ptq.export.compressed_tensors import schemes
from ptq.export.compressed_tensors.checking import verify_folder
from ptq.export.compressed_tensors.reading import load_folder
from ptq.layers import parts_of, quant_layers
from ptq.layers.records import record_of
from tests import models
from tests.experts.mixtures import expert_layers, mixture
from tests.export.compressed_tensors.folders import config_of, loaded, published, stored

WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
RECIPES = ["int4", "nvfp4", "mxfp4", "mxfp8", "fp8-block"]
ROTATED = {"extends": "mxfp4", "inputs": {"rotation": 32}}
VARIANTS = [
    {"extends": "int4", "weights": {"zero_point": True}},
    {"extends": "int4", "weights": {"format": "int8"}},
    {"extends": "int4", "weights": {"group_size": None, "scale_format": "float32"}},
    {"extends": "nvfp4", "inputs": {"format": "none"}},
    {"extends": "fp8-vllm", "inputs": {"format": "none"}},
    {"extends": "int4", "overrides": [{"match": "*.mlp.*", "weights": {"format": "int8"}}]},
]


def llama(**changes):
    return models.llama(**WIDE | {"num_key_value_heads": 4} | changes)


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        *((recipe, torch.float32) for recipe in (*RECIPES, *VARIANTS)),
        *((recipe, torch.bfloat16) for recipe in RECIPES),
    ],
    ids=str,
)
def test_the_consumer_matches_every_layer(tmp_path, recipe, dtype):
    model, batches = published(llama(), tmp_path / "float").to(dtype), models.token_batches()
    verdict = ptq.export_compressed_tensors(ptq.quantize(model, batches, recipe), tmp_path / "out")
    assert sum(record.check == "consumer" for record in verdict.layers) == 7
    assert (verdict := verify_folder(model, [as_batch(batches[0])], tmp_path / "out")).ok, verdict
    if dtype == torch.float32:
        theirs = models.output(load_folder(model, tmp_path / "out"), batches[0])
        assert models.distance(theirs, models.output(model, batches[0])) < 0.01


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_dynamic_scales_follow_the_consumers_rule_on_any_input(recipe):
    layer = ptq.quantize(llama(), models.token_batches(1), recipe).model.layers[0].mlp.up_proj
    inputs = parts_of(layer).inputs
    inputs = inputs._replace(transform=inputs.transform.unrotated())
    x = torch.randn(1, 500, 128) * torch.logspace(-3, 2, 500)[:, None]
    x[0, 0] = 0
    args = QuantizationArgs(**schemes.entry(layer, False)["input_activations"])
    factor = schemes.tensors(layer, slice(None), False).get("input_global_scale")
    scale, zero = compute_dynamic_scales_and_zp(x, args, None, factor)
    assert torch.equal(
        fake_quantize(x, scale, zero, args, global_scale=factor), inputs.fake_quantize(x)
    )


def test_a_rotation_stops_transformers_and_its_loss_is_caught(tmp_path):
    model, (batch,) = llama(), models.token_batches(1)
    ptq.quantize(model, [batch], ROTATED)
    with pytest.warns(match="(transformers|SGLang) will refuse .* the rotation"):
        ptq.export_compressed_tensors(model, tmp_path)
    assert verify_folder(model, [as_batch(batch)], tmp_path).ok
    with pytest.raises(ValueError, match="would ignore the rotation"):
        loaded(tmp_path)
    config = config_of(tmp_path)
    del config["quantization_config"]["transform_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    failed = {r.check for r in verify_folder(model, [as_batch(batch)], tmp_path).layers if not r.ok}
    assert failed == {"read-back", "consumer", "lockstep"}


def test_layers_with_a_bias_go_unrotated_or_are_refused(tmp_path):
    batches = models.token_batches(1)
    with pytest.warns(match="a layer with a bias, so these have no rotation"):
        model = ptq.quantize(llama(attention_bias=True), batches, ROTATED)
    rotated = [name for name, layer in quant_layers(model).items() if layer.record.inputs.rotation]
    assert len(rotated) == 3 and all(".mlp." in name for name in rotated)
    assert ptq.export_compressed_tensors(model, tmp_path / "a").ok
    model = ptq.quantize(llama(attention_bias=True), batches, ROTATED | {"server": None})
    with pytest.raises(ptq.PtqError, match=r"a layer with a bias .*`server: vllm`"):
        ptq.export_compressed_tensors(model, tmp_path / "b")


def test_a_width_that_tiles_do_not_divide_is_padded_or_listed(tmp_path):
    batches = models.token_batches(1)
    model = ptq.quantize(llama(hidden_size=192), batches, "fp8-block")
    assert list(quant_layers(model)) == ["model.layers.0.mlp.down_proj"]
    reasons = [layer.reason for layer in record_of(model).skipped]
    assert reasons.count("vLLM needs groups of 128 to divide its 192 inputs") == 6
    ptq.export_compressed_tensors(model, tmp_path / "a")
    assert stored(tmp_path / "a")["model.layers.0.mlp.down_proj.weight_scale"].shape == (2, 1)
    found = models.output(loaded(tmp_path / "a"), batches[0])
    assert models.distance(found, models.output(model, batches[0])) < 1e-3

    with pytest.raises(ptq.PtqError, match=r"nothing to quantize.*groups of 128"):
        ptq.quantize(models.llama(), batches, "fp8-block")
    padded = ptq.quantize(models.llama(), batches, {"extends": "int4", "server": None})
    with pytest.raises(ptq.PtqError, match=r"groups of 64 to divide its 32 .*`server: vllm`"):
        ptq.export_compressed_tensors(padded, tmp_path / "b")


def test_a_scheme_that_no_server_has_is_refused_with_one_that_it_has(tmp_path):
    recipe = {"extends": "nvfp4", "weights": {"group_size": 32}}
    model = ptq.quantize(llama(), models.token_batches(1), recipe)
    with pytest.raises(
        ptq.PtqError, match=r"no kernel for weights in e2m1 per 32 .*extends: nvfp4"
    ):
        ptq.export_compressed_tensors(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        *(("Mixtral", recipe) for recipe in RECIPES),
        *(("Llama4", recipe) for recipe in ("int4", "nvfp4")),
        ("Mixtral", {"extends": "int4", "exclude": "*.experts.*"}),
    ],
    ids=str,
)
def test_experts(tmp_path, family, recipe):
    model = published(mixture(family, **WIDE), tmp_path / "float")
    ptq.quantize(model, batches := models.token_batches(), recipe)
    verdict, experts = ptq.export_compressed_tensors(model, tmp_path / "out"), expert_layers(model)
    assert bool(experts) == isinstance(recipe, str)
    assert {r.name for r in verdict.layers if r.check == "consumer"} >= experts.keys()
    assert (verdict := verify_folder(model, [as_batch(batches[0])], tmp_path / "out")).ok, verdict
