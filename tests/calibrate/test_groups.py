"""Weights with a scale for each group: what works with them, and what refuses them by name."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import ptq
from ptq.layers import quant_layers
from tests import models


def grouped(format="int8", **weights):
    return models.recipe(format, "none", weights={"group_size": 8, **weights})


@pytest.mark.parametrize("name", ["cnn", "gpt2"])
@pytest.mark.parametrize("format", ["int8", "e4m3fn"])
@pytest.mark.parametrize(
    "keys", [{"range": "mse"}, {"range": "weighted", "rounding": "gptq"}], ids=str
)
def test_they_calibrate_run_save_and_load(name, format, keys, tmp_path):
    build, data = models.ZOO[name]
    model, batches = build(), data()
    expected = models.output(model, batches[0])
    ptq.save(ptq.quantize(model, batches, grouped(format, **keys)), tmp_path / "q")
    loaded = ptq.load(tmp_path / "q", build())
    assert torch.equal(models.output(loaded, batches[0]), models.output(model, batches[0]))
    assert models.distance(models.output(loaded, batches[0]), expected) < 0.1
    assert (verdict := ptq.verify(loaded, batches[:1])).ok, verdict
    for layer in quant_layers(loaded).values():
        assert layer.weight_scale.shape[1] == -(-layer.geometry.reduction // 8)


def test_groups_confine_an_outlying_column_and_gptq_helps_further():
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(512, 8) @ torch.randn(8, 64)
    layer.weight.data[:, 0] *= 50
    errors = []
    for recipe in (models.recipe("int8", "none"), grouped(), grouped(rounding="gptq")):
        weight = ptq.quantize(nn.Sequential(copy.deepcopy(layer)), [x], recipe)[0].weight
        errors.append(models.distance(x @ weight.T, layer(x)))
    assert errors[0] > 2 * errors[1] > 2.4 * errors[2]


def test_every_exporter_refuses_what_it_has_not_learned(tmp_path):
    batches, out = models.token_batches(), tmp_path / "out"
    with_groups = ptq.quantize(models.llama(), batches, grouped("e4m3fn"))
    with_news = ptq.quantize(models.llama(), batches, "fp8-comfyui")
    with_news.model.layers[0].mlp.up_proj.register_buffer("rotation", torch.eye(2))
    for model, message in (with_groups, "groups|per 8"), (with_news, "the tensor rotation"):
        for export in (
            partial(ptq.export_onnx, model, batches[0]),
            partial(ptq.export_compressed_tensors, model),
            partial(ptq.export_quant_params, model),
            partial(ptq.export_comfyui, model),
        ):
            with pytest.raises(ptq.PtqError, match=message):
                export(out)
    assert not list(tmp_path.iterdir())


def test_groups_need_channels():
    with pytest.raises(ptq.PtqError, match="group_size needs"):
        ptq.Recipe.load(grouped(granularity="tensor"))


@pytest.mark.parametrize("group_size", [16, 10, 128])
def test_a_percentile_counts_only_a_groups_own_weights(group_size):
    layer = nn.Linear(16, 1, bias=False)
    layer.weight.data = torch.arange(1.0, 17)[None]
    recipe = grouped(group_size=group_size, range="percentile", percentile=50)
    scales = ptq.quantize(nn.Sequential(layer), [torch.randn(4, 16)], recipe)[0].weight_scale
    assert (127 * scales[0]).tolist() == pytest.approx([5, 13] if group_size == 10 else [8])
