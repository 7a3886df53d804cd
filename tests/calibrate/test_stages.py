import copy

import numpy as np
import pytest
import torch
from torch import nn

import ptq
from ptq.layers import quant_layers
from ptq.layers.records import record_of
from ptq.numerics.formats import FORMATS
from ptq.numerics.schemes import Scheme
from tests import models


def single(layer, batches, *args, **keys):
    return ptq.quantize(nn.Sequential(copy.deepcopy(layer)), batches, models.recipe(*args, **keys))[
        0
    ]


def scales(model):
    return {k: t for k, t in model.state_dict().items() if k.endswith(("_scale", "_mul"))}


@pytest.mark.parametrize("alpha", [0, 0.5, 0.8, 1])
def test_multipliers_and_scales_follow_smoothquant(alpha):
    linear, batches = nn.Linear(12, 7), models.mlp_batches()
    layer = single(linear, batches, alpha=alpha)
    a, weight = torch.cat(batches).double().abs().amax(0), linear.weight.double()
    mul = weight.abs().amax(0) ** (1 - alpha) / a**alpha
    torch.testing.assert_close(layer.input_mul, mul.float())
    torch.testing.assert_close(
        layer.input_scale, ((a * mul).max() / 240).float(), rtol=1e-6, atol=0
    )
    expected = ((weight / mul).abs().amax(1) / 240).float()
    torch.testing.assert_close(layer.weight_scale, expected, rtol=1e-6, atol=0)


def test_a_grouped_weights_columns_meet_their_own_groups_channels():
    conv = nn.Conv2d(6, 4, 3, groups=2)
    conv.weight.data[2:] *= 100
    layer = single(conv, [torch.randn(2, 6, 5, 5)], alpha=0)
    expected = [conv.weight[2 * (c // 3) : 2 * (c // 3) + 2, c % 3].abs().max() for c in range(6)]
    torch.testing.assert_close(layer.input_mul, torch.stack(expected))


def test_smoothing_rescues_an_outlier_channel():
    linear, x = nn.Linear(32, 16), torch.randn(256, 32)
    x[:, 3] *= 300
    linear.weight.data[:, 3] /= 300
    plain, smoothed = (single(linear, [x], "int8", alpha)(x) for alpha in ("none", 0.5))
    assert models.distance(smoothed, linear(x)) < models.distance(plain, linear(x)) / 10


def test_per_tensor_power_of_two_scales_with_a_margin():
    linear, x = nn.Linear(12, 7), torch.randn(64, 12)
    spec = {"power_of_two": True, "margin": 2}
    layer = single(linear, [x], alpha="none", weights=spec | {"granularity": "tensor"}, inputs=spec)
    assert layer.input_mul is None
    for scale, tensor in ((layer.weight_scale, linear.weight), (layer.input_scale, x)):
        assert scale.shape == ()
        assert scale == 4 * 2 ** (tensor.abs().max() / 240).log2().ceil()


def test_percentiles_match_numpy():
    linear, batches = nn.Linear(500, 4), [torch.randn(40, 500) ** 3 for _ in range(5)]
    spec = {"range": "percentile", "percentile": 99}
    layer = single(linear, iter(batches), "int8", weights=spec, inputs=spec)
    inputs, weight = torch.cat(batches) * layer.input_mul, linear.weight.detach() / layer.input_mul
    assert layer.input_scale.item() * 127 == pytest.approx(
        np.percentile(inputs.abs(), 99), rel=3e-3
    )
    expected = np.percentile(weight.abs(), 99, axis=1, method="inverted_cdf")
    np.testing.assert_allclose(layer.weight_scale * 127, expected, rtol=1e-5)


def test_mse_ranges_come_near_a_brute_force_search():
    linear = nn.Linear(100_000, 1)
    nn.init.normal_(linear.weight)
    x = torch.distributions.Laplace(0, 1).sample((4, 100_000))
    layer = single(linear, [x], "int8", "none", weights={"range": "mse"}, inputs={"range": "mse"})
    for values, scale in ((x, layer.input_scale), (linear.weight.detach(), layer.weight_scale)):
        steps = [scale, *(values.abs().max() / 127 * torch.linspace(1, 0.4, 40))]
        errors = [
            (Scheme(FORMATS["int8"]).fake_quantize(values, s) - values).square().sum()
            for s in steps
        ]
        assert errors[0] < errors[1]
        assert errors[0] < 1.02 * min(errors)


@pytest.mark.parametrize("range_", ["max", "percentile", "mse"])
@pytest.mark.parametrize("format", ["e4m3fnuz", "int8"])
def test_zero_rows_columns_and_channels(range_, format):
    linear, x = nn.Linear(8, 6), torch.randn(32, 8)
    linear.weight.data[2] = linear.weight.data[:, 3] = x[:, 5] = 0
    layer = single(linear, [x], format, weights={"range": range_}, inputs={"range": range_})
    for tensor in scales(nn.Sequential(layer)).values():
        assert (tensor.isfinite() & (tensor > 0)).all()
    x[:, 5] = 1  # the silent channel wakes
    assert models.distance(layer(x), linear(x)) < 0.06


def test_an_input_of_only_zeros_gets_no_invented_scale():
    linear, x = nn.Linear(8, 6), torch.randn(4, 8)
    with pytest.warns(UserWarning, match="only zeros"):
        layer = single(linear, [x * 0])
    assert layer.input_scale is None
    assert models.distance(layer(x), linear(x)) < 0.06


def test_int8_biases_fit_an_int32_grid_even_on_a_dead_channel():
    linear = nn.Linear(8, 6)
    linear.weight.data[1] *= 1e-9
    layer = single(linear, [torch.randn(32, 8)], "int8")
    steps = layer.bias.double() / (layer.input_scale * layer.weight_scale)
    assert steps.abs().max() < 2**31
    torch.testing.assert_close(steps, steps.round(), rtol=1e-6, atol=0)
    torch.testing.assert_close(layer.bias, linear.bias, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "side"), [("llama", "left"), ("llama", "right"), ("bert", "right")]
)
@pytest.mark.parametrize("range_", ["max", "percentile"])
def test_padding_does_not_change_the_scales(name, side, range_):
    model, recipe = (
        getattr(models, name)(),
        models.recipe(inputs={"range": range_, "percentile": 90}),
    )
    texts, tokenizer = models.sentences(6), models.tokenizer()
    alone = [tokenizer([text], return_tensors="pt") for text in texts]
    padded = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    expected = scales(ptq.quantize(copy.deepcopy(model), alone, recipe))
    found = scales(ptq.quantize(copy.deepcopy(model), [padded], recipe))
    torch.testing.assert_close(found, expected, rtol=1e-4 if range_ == "max" else 3e-3, atol=0)


def test_every_way_to_give_batches_gives_the_same_model():
    model, batches = models.mlp(), models.mlp_batches()
    recipe = models.recipe(inputs={"range": "mse"})  # two passes
    expected = scales(ptq.quantize(copy.deepcopy(model), batches, recipe))
    for given in (
        (x for x in batches),
        [(x,) for x in batches],
        [{"input": x} for x in batches],
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.cat(batches)), 16),
        lambda m: [m(x) for x in batches],
    ):
        found = scales(ptq.quantize(copy.deepcopy(model), given, recipe))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_calibration_runs_in_eval_mode_and_restores_the_mode():
    model = nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 3)).train()
    assert ptq.quantize(model, models.mlp_batches()) is model
    assert model[0].training
    assert model[0].num_batches_tracked == 0


def interrupted(model):
    model(torch.randn(2, 12))
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ptq.PtqError, "no calibration data"),
        (torch.zeros(4, 12), ptq.PtqError, r"\[batch\]"),
        (["text"], ptq.PtqError, "not str"),
        ([(torch.zeros(4, 12), torch.zeros(4), 0)], ptq.PtqError, "drop the labels"),
        ([torch.ones(4, 12), torch.ones(4, 5)], ptq.PtqError, r"batch 1 \(input \[4, 5\]\)"),
        (
            [torch.ones(4, 12), torch.full((4, 12), torch.nan)],
            ptq.PtqError,
            "of 0 holds NaN.* batch 1",
        ),
        ([torch.full((4, 12), torch.inf)], ptq.PtqError, "infinity in batch 0"),
        (lambda model: None, ptq.PtqError, "nothing to quantize"),
        (interrupted, KeyboardInterrupt, None),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(batches, error, message):
    model = models.mlp().train()
    modules, state = list(model.modules()), copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        ptq.quantize(model, batches)
    assert list(model.modules()) == modules
    assert all(
        m.training and not m._forward_pre_hooks and "forward" not in vars(m) for m in modules
    )
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_nan_weights_are_named():
    model = models.mlp()
    model[4].weight.data[0, 0] = torch.nan
    with pytest.raises(ptq.PtqError, match="weights of 4 hold NaN"):
        ptq.quantize(model, models.mlp_batches())


def test_a_layer_that_is_never_called_stays_float_and_the_others_really_run():
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(block, 2).eval(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    model.spare = nn.Linear(4, 4)
    with pytest.warns(UserWarning, match="spare"):
        ptq.quantize(model, [{"src": x, "src_key_padding_mask": padding}])
    assert len(quant_layers(model)) == 12
    assert model.layers[0].linear1.record.statistics.rows == 8
    assert [s.name for s in record_of(model).skipped] == ["spare"]
    with torch.no_grad():  # where torch would take its fused path
        fast = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(fast, model(x, src_key_padding_mask=padding))
