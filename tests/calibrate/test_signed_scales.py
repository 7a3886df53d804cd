"""Negative scales for int4 groups. The tests of `int4` take them through kernels and exports."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import ptq
from ptq.layers import parts_of
from ptq.numerics.formats import FORMATS
from ptq.numerics.quantized import Quantized
from ptq.numerics.schemes import Scheme
from ptq.targets import VLLM, Feature
from ptq.targets.choosing import chosen_recipe

INT4 = {"extends": "int4", "server": None, "quality": None}


def rounded(weight, method, signed):
    scheme = Scheme(FORMATS["int4"], 1, 32, scale_format="bfloat16")
    fitted = scheme.fit(weight, method, power=torch.ones(weight.shape[1]), signed=signed)
    return Quantized.from_codes(scheme, scheme.round_weight(weight, fitted), fitted)


def test_a_groups_largest_weight_lands_on_the_lowest_code():
    weight = torch.randn(40, 32)
    weight[0] = 0
    found = rounded(weight, "max", signed=True)
    assert (found.float_codes().gather(1, weight.abs().argmax(1, keepdim=True))[1:] == -8).all()
    assert found.scale.all() and not found.dequantize()[0].any()


@pytest.mark.parametrize("method", ["max", "percentile", "mse", "weighted"])
def test_signs_lower_the_error(method):
    weight = torch.randn(200, 80)
    plain, signed = (rounded(weight, method, s).dequantize() - weight for s in (False, True))
    assert signed.square().sum() < 0.92 * plain.square().sum()


def test_block_tuning_treats_a_weight_and_its_negative_alike():
    model, batches = nn.Sequential(nn.Linear(64, 16, bias=False)), list(torch.randn(8, 64, 64))
    batches = [x + 2 * x.roll(1, 1) + 2 * x.roll(2, 1) for x in batches]
    mirror = copy.deepcopy(model)
    mirror[0].weight.data.neg_()
    recipe = INT4 | {"weights": {"rounding": "nearest"}, "block_tuning_steps": 20}
    ours, mirrored = (ptq.quantize(each, batches, recipe)[0] for each in (model, mirror))
    assert ours.record.statistics.tuned and torch.equal(ours.weight_codes, mirrored.weight_codes)
    assert torch.equal(ours.weight_scale, -mirrored.weight_scale)


@pytest.mark.parametrize(
    "keys",
    [
        {"format": "int8"},
        {"zero_point": True},
        {"power_of_two": True},
        {"scale_format": "e8m0"},
        {"group_size": None, "scale_format": "float32"},
    ],
    ids=str,
)
def test_inherited_signs_end_where_they_do_not_apply(keys):
    for recipe in (
        ptq.Recipe.load("int4", [f"weights.{key}={value}" for key, value in keys.items()]),
        ptq.Recipe(extends="int4", weights=keys),
        ptq.Recipe(extends="int4", overrides=[{"match": "a", "weights": keys}]),
    ):
        assert not recipe.settings_for(["a"]).weights.signed_scales
    assert recipe.settings_for(["b"]).weights.signed_scales
    with pytest.raises(ptq.PtqError, match="signed_scales needs"):
        ptq.Recipe(extends="int4", weights=keys | {"signed_scales": True})


def test_only_a_layer_with_signed_scales_may_hold_a_negative_one():
    layer = ptq.quantize(nn.Sequential(nn.Linear(64, 16)), [torch.randn(9, 64)], INT4)[0]
    assert (parts_of(layer).weight.scale < 0).any()
    tensors, record = layer.state_dict(), layer.record
    unsigned = record.weights.model_copy(update={"signed_scales": False})
    with pytest.raises(ptq.PtqError, match="has to be positive"):
        type(layer)(record.model_copy(update={"weights": unsigned}), tensors, torch.float32)
    tensors["weight_scale"][3] = 0
    with pytest.raises(ptq.PtqError, match="holds a zero"):
        type(layer)(record, tensors, torch.float32)


def test_a_target_without_them_refuses_them_by_name():
    target = replace(VLLM, accepts=VLLM.accepts - {Feature.SIGNED_SCALES})
    with pytest.raises(ptq.PtqError, match=r"negative scales.*signed_scales: false"):
        chosen_recipe("int4", target, None)
