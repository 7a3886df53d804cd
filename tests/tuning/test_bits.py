"""Choosing among 4 bits, 8 bits and float."""

import copy

import pytest
import torch

import ptq
from ptq.layers import quant_layers
from ptq.models.provenance import size_in_bytes
from tests import models


def llama():
    model = models.llama(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    model.model.layers[0].self_attn.o_proj.weight.data *= 0.01  # attention hardly matters
    return model


@pytest.mark.parametrize(
    ("recipe", "wider"), [("int4", "int8"), ("nvfp4", "e4m3fn"), ("mxfp4", "e4m3fn")]
)
def test_a_budget_of_size_is_spent_where_it_helps_and_the_result_exports(tmp_path, recipe, wider):
    model, batches, held = llama(), models.token_batches(4), models.token_batches(6)
    reference = copy.deepcopy(model)
    plain = ptq.quantize(copy.deepcopy(model), batches, recipe)
    budget = size_in_bytes(plain) + 9000
    result = ptq.tune(model, batches, recipe, max_size=budget, held_out=held)
    assert result.ok and result.measured == size_in_bytes(model) <= budget
    assert sum(".mlp." in name for name in result.eight_bit_layers) == 3 and not result.float_layers
    assert {quant_layers(model)[n].record.weights.format for n in result.eight_bit_layers} == {
        wider
    }
    assert result.evaluation.kl < ptq.evaluate(plain, reference, held[2:]).kl / 4
    assert ptq.export_compressed_tensors(model, tmp_path).ok


def test_a_tighter_kl_takes_more_bits_and_the_recipe_reproduces_it():
    start, batches, held = llama(), models.token_batches(4), models.token_batches(6)
    tuned = [copy.deepcopy(start) for _ in range(2)]
    loose, tight = (
        ptq.tune(model, batches, "int4", max_kl=budget, held_out=held)
        for model, budget in zip(tuned, (2e-4, 2e-6), strict=True)
    )
    assert loose.ok and loose.eight_bit_layers and not loose.float_layers
    assert tight.ok and tight.float_layers
    ptq.quantize(start, batches, loose.recipe)
    torch.testing.assert_close(start.state_dict(), tuned[0].state_dict(), rtol=0, atol=0)


def test_the_commands_take_a_size_and_show_the_bits(cli, folders, tmp_path):
    tune = ["tune", "--model", folders.llama, "--data", folders.text, "--seq-len", 16]
    tune += ["--samples", 4, "--recipe", "int4", "--set", "weights.group_size=16"]
    assert "such as 800MB" in cli(*tune, "--max-size", "1,5GB").err
    missed = cli(*tune, "--max-size", "1 kB", "--out", tmp_path / "q")
    assert missed.code == 1 and "Budget NOT met" in missed.out
    listed = cli("inspect", tmp_path / "q", "--json").json
    assert {layer["bits_per_weight"] for layer in listed["layers"]} == {5.0}
    assert "int4 per group of 16  5.00  float" in cli("inspect", tmp_path / "q").out
    cli("report", tmp_path / "q", "--out", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "5.00 bits for each quantized weight" in page and "format: int8" in page
