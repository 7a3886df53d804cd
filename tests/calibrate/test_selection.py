import hashlib

import pytest
import torch
from torch import nn

import ptq
from ptq.layers import quant_layers
from ptq.layers.records import record_of
from tests import models


def reasons(model):
    return {layer.name: layer.reason for layer in record_of(model).skipped}


@pytest.mark.parametrize(("name", "count"), [("gpt2", 8), ("llama", 14)])
def test_a_language_model_keeps_its_head_in_float_and_tied(name, count):
    model = ptq.quantize(getattr(models, name)(), models.token_batches())
    assert len(quant_layers(model)) == count
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert "output head" in reasons(model)["lm_head"]


def test_the_head_is_quantized_on_request_unless_that_unties_it():
    recipe = models.recipe(quantize_head=True)
    untied = ptq.quantize(models.llama(tie_word_embeddings=False), models.token_batches(), recipe)
    assert isinstance(untied.lm_head, ptq.QuantLinear)
    with pytest.warns(UserWarning, match="lm_head stays in float.*tied"):
        ptq.quantize(models.llama(), models.token_batches(), recipe)


def test_names_globs_regular_expressions_and_overrides():
    recipe = models.recipe(
        include=["*.mlp.*", "model.layers.0.self_attn.q_proj"],
        exclude=[r"re:.*\.1\.mlp\.(up|gate)_proj"],
        overrides=[
            {"match": "*.down_proj", "inputs": {"granularity": "token", "scaling": "dynamic"}}
        ],
    )
    model = ptq.quantize(models.llama(), models.token_batches(), recipe)
    static = {name[13:]: m.input_scale is not None for name, m in quant_layers(model).items()}
    assert static == {
        "0.self_attn.q_proj": True,
        "0.mlp.gate_proj": True,
        "0.mlp.up_proj": True,
        "0.mlp.down_proj": False,
        "1.mlp.down_proj": False,
    }
    assert reasons(model)["model.layers.1.mlp.up_proj"] == "excluded by the recipe"
    assert reasons(model)["model.layers.1.self_attn.q_proj"] == "not included by the recipe"


@pytest.mark.parametrize(
    "keys",
    [{"include": ["q_proj"]}, {"exclude": ["*.q_prj"]}, {"overrides": [{"match": "re:q_proj"}]}],
)
def test_a_pattern_that_matches_nothing_shows_near_names(keys):
    with pytest.raises(ptq.PtqError, match=r"matches no layer.*self_attn\.q_proj"):
        ptq.quantize(models.llama(), models.token_batches(), keys)


def test_one_module_under_two_names_stays_one():
    shared = nn.Linear(12, 12)
    model = ptq.quantize(nn.Sequential(shared, nn.ReLU(), shared), models.mlp_batches())
    assert isinstance(model[0], ptq.QuantLinear)
    assert model[0] is model[2]
    assert model[0].record.statistics.rows == 2 * 64


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_layers_that_do_more_than_their_operator_stay_float():
    model = nn.Sequential(
        Doubling(12, 12), nn.Linear(12, 12), nn.Linear(12, 12), nn.LayerNorm((16, 12))
    )
    model[1].register_forward_hook(lambda module, args, output: -output)
    with pytest.warns(UserWarning, match="stays? in float"):
        ptq.quantize(model, models.mlp_batches())
    assert list(quant_layers(model)) == ["2"]
    assert "forward of its own" in reasons(model)["0"]
    assert "hooks" in reasons(model)["1"]
    assert "LayerNorm is not a linear layer" in reasons(model)["3"]


@pytest.mark.parametrize(
    ("build", "keys", "message"),
    [
        (lambda: ptq.quantize(models.mlp(), models.mlp_batches()), {}, "already quantized"),
        (lambda: nn.Linear(12, 2), {}, "Sequential"),
        (lambda: nn.Sequential(nn.ReLU()), {}, "nothing to quantize"),
        (models.mlp, {"exclude": ["*"]}, "nothing to quantize.*excluded"),
        (lambda: nn.Sequential(nn.LazyLinear(2)), {}, "no values yet"),
        (lambda: "gpt2", {}, "torch.nn.Module, not str"),
    ],
)
def test_refusals(build, keys, message):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(build(), [torch.randn(2, 12)], keys)


def test_patterns_are_matched_before_any_work_and_only_the_weights_are_hashed(monkeypatch):
    hashes, real = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda *data: hashes.append(1) or real(*data))
    batches = iter(models.mlp_batches(2))
    with pytest.raises(ptq.PtqError, match="matches no layer"):
        ptq.quantize(models.mlp(), batches, {"exclude": "nothing"})
    rest = list(batches)
    assert not hashes and len(rest) == 2
    ptq.quantize(models.mlp(), rest)
    assert len(hashes) == 1, "the fingerprint, which a checkpoint keeps"
