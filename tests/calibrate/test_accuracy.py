"""Each technique, on data of the kind that it is for, scored on rows that it did not see."""

import copy

import pytest
import torch
from torch import nn

import ptq
from ptq.calibrate.solve.rounding import DAMPING, Grid, gptq
from ptq.layers import quant_layers
from ptq.numerics.codes import decode, encode
from ptq.numerics.formats import FORMATS
from ptq.numerics.schemes import Scales, Scheme
from tests import models
from tests.models import distance, output, recipe


def error(layer, rows, keys):
    model = ptq.quantize(nn.Sequential(copy.deepcopy(layer)), rows[: len(rows) // 2].chunk(4), keys)
    unseen = rows[len(rows) // 2 :]
    return distance(output(model, unseen), output(layer, unseen))


@pytest.mark.parametrize("format", ["int8", "e4m3fnuz"])
@pytest.mark.parametrize("outliers", [1, 100])
def test_the_search_is_about_as_good_as_the_best_fixed_alpha(format, outliers):
    layer, rows = nn.Linear(64, 48), torch.randn(4096, 64)
    rows[:, :3] *= outliers
    layer.weight.data[:, :3] /= outliers
    fixed = [error(layer, rows, recipe(format, alpha)) for alpha in ("none", 0.25, 0.5, 0.75, 1)]
    assert error(layer, rows, recipe(format, "auto")) < 1.25 * min(fixed)


def test_the_search_leaves_fp8_unsmoothed_where_smoothing_gains_nothing():
    model = ptq.quantize(
        models.mlp(), [torch.randn(512, 12)], {"extends": "fp8-mi300", "inputs": {"align": False}}
    )
    assert all(layer.input_mul is None for layer in quant_layers(model).values())


@pytest.mark.parametrize("format", models.FORMATS)
@pytest.mark.parametrize("conv", [False, True])
def test_gptq_beats_nearest_rounding_on_correlated_inputs(format, conv):
    layer = nn.Conv2d(32, 16, 3, padding=1, groups=2) if conv else nn.Linear(32, 16)
    rows = torch.randn(4096, 3) @ torch.randn(3, 32) + 0.05 * torch.randn(4096, 32)
    rows = rows.reshape(64, 8, 8, 32).movedim(-1, 1) if conv else rows
    errors = []
    for rounding in ("nearest", "gptq"):
        keys = recipe(format, "none", weights={"rounding": rounding})
        model = ptq.quantize(nn.Sequential(copy.deepcopy(layer)), [rows[::2]], keys)
        rounded = torch.func.functional_call(layer, {"weight": model[0].weight}, rows[1::2])
        errors.append(distance(rounded, layer(rows[1::2])))
    assert errors[1] < 0.6 * errors[0]


def test_gptq_matches_a_float64_least_squares_solve_at_each_column():
    fmt, x = FORMATS["int8"], torch.randn(400, 70) @ torch.randn(70, 70)
    weight, hessian = torch.randn(9, 70) * 20, x.T @ x
    h = hessian.double() + DAMPING * hessian.diag().diag()
    order, w = hessian.diag().argsort(descending=True).tolist(), weight.double()
    for i, column in enumerate(order):
        rest, code = order[i + 1 :], decode(encode(w[:, column], fmt))
        spread = torch.linalg.solve(h[rest][:, rest], h[rest, column])
        w[:, rest] += (w[:, column] - code)[:, None] * spread
        w[:, column] = code
    assert torch.equal(
        gptq(weight, hessian[None], Grid.of(weight, Scheme(fmt), Scales(torch.ones(())))), w.float()
    )


@pytest.mark.parametrize("format", ["int8", "e4m3fnuz"])
@pytest.mark.parametrize("bias_correction", [False, True])
def test_a_shift_removes_the_cost_of_an_offset(format, bias_correction):
    layer, rows = nn.Linear(32, 16, bias=False), torch.randn(2048, 32) + 20 * torch.randn(32)
    plain, shifted = (
        error(layer, rows, recipe(format, inputs={"shift": s}, bias_correction=bias_correction))
        for s in (False, True)
    )
    assert shifted < 0.5 * plain


def test_no_shift_crosses_zero_padding():
    model = ptq.quantize(models.cnn(), models.cnn_batches(), "int8-best")
    shifted = [layer.input_shift is not None for layer in quant_layers(model).values()]
    assert shifted == [False, False, True, True]


@pytest.mark.parametrize("conv", [False, True])
def test_bias_correction_cancels_the_mean_error(conv):
    layer = nn.Conv2d(32, 16, 3, padding=1) if conv else nn.Linear(32, 16)
    rows = torch.randn(256, 32, 4, 4) + 3 if conv else torch.randn(4096, 32) + 3
    means = []
    for corrects in (False, True):
        keys = recipe(alpha="none", bias_correction=corrects)
        model = ptq.quantize(nn.Sequential(copy.deepcopy(layer)), [rows[::2]], keys)
        difference = output(model, rows[1::2]) - output(layer, rows[1::2])
        means.append(difference.transpose(0, 1).flatten(1).mean(dim=1).norm())
    assert means[1] < 0.2 * means[0]


@pytest.mark.parametrize("name", ["int8", "int8-best"])
@pytest.mark.parametrize("period", [256, 4096])
def test_a_rare_huge_token_keeps_its_output(name, period):
    """A language model's first token: too rare to show in an average, and all others read it."""
    layer, rows = nn.Linear(64, 32), torch.randn(32768, 64)
    rows[:, 5] *= 0.01
    rows[::period, 5] = 3000
    recipe = {"extends": name, "quality": None}
    model = ptq.quantize(nn.Sequential(copy.deepcopy(layer)), rows.chunk(8), recipe)
    assert distance(output(model, rows[::period]), output(layer, rows[::period])) < 0.02


@pytest.mark.parametrize("name", ["fp8-mi300-best", "int8-best"])
@pytest.mark.parametrize("kind", ["cnn", "llama", "resnet"])
def test_everything_survives_a_reload_qop_and_export(name, kind, tmp_path):
    build, batches = models.ZOO[kind]
    model, batches = build(), batches()
    expected = output(model, batches[0])
    ptq.quantize(model, batches, {"extends": name, "smoothing": {"fold": True}})
    assert distance(output(model, batches[0]), expected) < 0.15
    ptq.save(model, tmp_path / "checkpoint")
    loaded = ptq.load(tmp_path / "checkpoint", build())
    assert torch.equal(output(loaded, batches[0]), output(model, batches[0]))
    ptq.export_onnx(loaded, batches[0], tmp_path / "model.onnx")
    assert ptq.verify(model, batches[1:], onnx=tmp_path / "model.onnx").ok
