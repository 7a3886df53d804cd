"""The three matmuls and the scaling rules, against ml_dtypes and float64."""

import copy
import io
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ptq
from ptq.errors import PtqWarning
from ptq.numerics.codes import round_stochastically
from ptq.numerics.formats import FORMATS
from ptq.training.linear import TrainLinear
from tests import models

RECIPES = ["train-fp8", "train-fp8-delayed", "train-int8"]
LARGEST = {"e4m3fn": 448, "e5m2": 57344, "e4m3fnuz": 240, "e5m2fnuz": 57344, "int8": 127}


def rounded(tensor, format, scale=None, by_row=False):
    values, largest = tensor.detach().float().numpy(), np.float32(LARGEST[format])
    if scale is None:
        scale = np.abs(values).max(axis=1 if by_row else None, keepdims=True) / largest
    codes = np.clip(values / np.float32(scale), -largest - (format == "int8"), largest)
    codes = (
        codes.round() if format == "int8" else codes.astype(getattr(ml_dtypes, f"float8_{format}"))
    )
    return torch.from_numpy(codes.astype(np.float64) * np.float32(scale))


def prepared(recipe="train-fp8", *changes):
    layers = nn.Sequential(nn.Linear(12, 7))
    return ptq.prepare_training(layers, ptq.Recipe.load(recipe, changes))


def step(model, x, gradient=None):
    """The output, and the gradients of the input, the weight and the bias."""
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(torch.ones_like(y) if gradient is None else gradient)
    return y.detach(), x.grad, model[0].weight.grad, model[0].bias.grad


def assert_products(model, forward, backward, by_row=False):
    x, g = torch.randn(2, 3, 5, 12), torch.randn(2, 3, 5, 7) * 1e-4
    found = step(model, x, g)
    x, g, w = x.flatten(0, 2), g.flatten(0, 2), model[0].weight

    def product(a, format, b):
        return rounded(a, format, by_row=by_row) @ rounded(b, forward, by_row=by_row).T

    expected = product(x, forward, w) + model[0].bias, product(g, backward, w.T)
    expected += product(g.T, backward, x.T), g.sum(dim=0)
    for one, other in zip(found, expected, strict=True):
        assert models.distance(one.reshape(other.shape), other) < 1e-6


@pytest.mark.parametrize(
    ("forward", "backward"),
    [("e4m3fn", "e5m2"), ("e4m3fnuz", "e5m2fnuz"), ("e5m2", "e4m3fn"), ("int8", "int8")],
)
@pytest.mark.parametrize("by_row", [False, True])
def test_all_three_products_take_rounded_operands(forward, backward, by_row):
    changes = [f"{key}.format={forward}" for key in ("weights", "inputs")]
    changes += [f"training.gradients={{format: {backward}, rounding: nearest}}"]
    assert_products(
        prepared("train-int8" if by_row else "train-fp8", *changes), forward, backward, by_row
    )


@pytest.mark.parametrize("arch", ["sm89", "sm90", "gfx942", "gfx950"])
def test_each_gpu_gets_three_real_matmuls_in_its_own_formats(pretend, arch):
    calls, kind = pretend(arch), "fnuz" if arch == "gfx942" else ""
    assert_products(prepared(), f"e4m3{kind or 'fn'}", f"e5m2{kind}")
    step(prepared().bfloat16(), torch.randn(5, 12).bfloat16())
    step(prepared("train-int8"), torch.randn(5, 12))
    assert [call.kernel for call in calls] == ["scaled_mm"] * 6 + ["int_mm"] * 3


def power_of_two(amax, margin):
    return 2.0 ** -(math.floor(math.log2(448 / amax)) - margin)


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        (["training.scaling=current"], lambda past, now: now / 448),
        ([], lambda past, now: max(past or [now]) / 448),
        (["training.history=2"], lambda past, now: max(past[-2:] or [now]) / 448),
        (["training.amax=most_recent"], lambda past, now: (past or [now])[-1] / 448),
        (["inputs.margin=2"], lambda past, now: 4 * max(past or [now]) / 448),
        (
            ["training.scaling=current", "inputs={power_of_two: true, margin: 1}"],
            lambda past, now: power_of_two(now, 1),
        ),
    ],
)
def test_scaling_rules(changes, rule):
    model, past, scale = prepared("train-fp8-delayed", *changes), [], None
    weight, delayed = rounded(model[0].weight, "e4m3fn"), "training.scaling=current" not in changes
    for size in (3e-5, 90.0, 0.0, 2.0, math.inf, 5.0, math.nan, 0.3, 7.0):
        x = torch.rand(4, 12) * min(1, size)
        x[0, 0] = size
        if 0 < size < math.inf or delayed:
            scale = rule(past, size)
        past += [size] * (0 < size < math.inf)
        y, *_ = step(model, x)
        assert model[0].input_scaler.scale.item() == pytest.approx(scale, rel=1e-6)
        expected = rounded(x[1:].nan_to_num(0), "e4m3fn", scale) @ weight.T + model[0].bias
        if not math.isnan(size):
            torch.testing.assert_close(y[1:].double(), expected, rtol=1e-5, atol=1e-6)
        assert y[0].isfinite().all() == math.isfinite(size)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_loss_scaler_sees_an_overflow_and_the_next_step_is_clean(recipe):
    model, x, gradient = prepared(recipe), torch.randn(4, 12), torch.randn(4, 7)
    step(model, x, gradient)
    assert not step(model, x, gradient.index_fill(0, torch.tensor(1), math.inf))[2].isfinite().any()
    assert all(t.isfinite().all() for t in (*step(model, x, gradient), *model.buffers()))


@pytest.mark.parametrize("format", models.FORMATS)
def test_stochastic_rounding_picks_a_neighbour_and_is_right_on_average(format):
    fmt, generator = FORMATS[format], torch.Generator().manual_seed(0)
    values = torch.tensor([0.3 * fmt.smallest_step, -1.1, 17.3, -100.7, 4.0])
    draws = round_stochastically(values.expand(20_000, 5), fmt, generator)
    assert draws.to(fmt.dtype).float().equal(draws)
    assert [len(column.unique()) for column in draws.T] == [2, 2, 2, 2, 1]
    assert ((draws.mean(dim=0) - values).abs() <= 4 * draws.std(dim=0) / 20_000**0.5).all()


def test_the_noise_advances_and_follows_its_seed_alone():
    x, gradient = torch.randn(4, 12), torch.randn(4, 7)

    def run(seed):
        torch.manual_seed(0)
        model = prepared("train-int8", f"training.seed={seed}")
        state = torch.get_rng_state()
        found = [step(model, x, gradient)[2].tolist() for _ in range(2)]
        assert torch.get_rng_state().equal(state)
        return found

    assert run(0) == run(0) != run(1)
    assert run(0)[0] != run(0)[1]


class Shared(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.reentrant = nn.Linear(12, 12), reentrant
        self.block = nn.Sequential(nn.Linear(12, 12), nn.Tanh())

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            plain = self.reentrant is None
            x = self.block(x) if plain else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return x


def trained(recipe, steps, reentrant=None, saved=None):
    """Each step has two micro-batches. Returns the model's state and the optimizer's, saved."""
    torch.manual_seed(steps.start)
    model = ptq.prepare_training(Shared(reentrant), recipe)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if saved:
        for part, state in zip((model, optimizer), torch.load(io.BytesIO(saved)), strict=True):
            part.load_state_dict(state)
    for index in steps:
        torch.manual_seed(index)
        for x in torch.randn(2, 8, 12):
            model(x * (1 + index % 3)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}, file.getvalue()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_goes_on_bit_for_bit(recipe):
    resumed, _ = trained(recipe, range(3, 6), saved=trained(recipe, range(3))[1])
    assert resumed == trained(recipe, range(6))[0]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(recipe, reentrant):
    found, expected = (trained(recipe, range(4), way)[0] for way in (reentrant, None))
    for name in expected:
        if not name.endswith("scaler.scale"):  # the latest may be that of another use of the layer
            torch.testing.assert_close(found[name], expected[name], rtol=1e-5, atol=1e-7)


def test_each_micro_batch_leaves_one_entry_however_often_a_layer_is_used():
    state, _ = trained("train-fp8-delayed", range(3), reentrant=False)
    assert {np.count_nonzero(t) for name, t in state.items() if "history" in name} == {6}


@pytest.mark.parametrize("recipe", RECIPES)
def test_eval_mode_the_optimizer_and_half_leave_the_state_alone(recipe):
    def state():
        return {
            k: (t.dtype, t.tolist())
            for k, t in model[0].state_dict().items()
            if k[0] == "_" or "." in k
        }

    model = prepared(recipe)
    step(model, torch.randn(4, 12))
    before = state()
    torch.optim.AdamW(model.parameters(), weight_decay=0.5).step()
    step(model.eval(), 100 * torch.randn(4, 12))
    model.half()
    assert state() == before


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(12,), (0, 12), (1, 12), (2, 1, 3, 2, 12)])
def test_any_rank_under_autocast(recipe, shape):
    model, x = prepared(recipe), torch.randn(shape)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (
            step(model, x),
            step(nn.Sequential(copy.deepcopy(model[0].float_layer())), x),
        )
    assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in expected]
    torch.testing.assert_close(found, expected, rtol=0.2, atol=0.3)


def test_the_compute_dtype_rounds_the_results():
    *products, _ = step(prepared("train-fp8", "training.dtype=bfloat16"), torch.randn(4, 12))
    assert all(t.dtype == torch.float32 and t.bfloat16().float().equal(t) for t in products)


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_compiles(recipe):
    model, x = prepared(recipe), torch.randn(4, 12)
    twin = copy.deepcopy(model)
    twin.compile(backend="aot_eager", fullgraph=recipe == "train-fp8")
    for size in (1, 5):
        torch.testing.assert_close(step(twin, x * size), step(model, x * size))


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, TrainLinear)]


def test_selection_keeps_parameters_and_ties():
    model = Shared()
    model.again, model.tied, model.other = model.block[0], nn.Linear(12, 12), nn.Linear(12, 12)
    model.tied.weight = model.first.weight
    parameters = list(map(id, model.parameters()))
    recipe = {"extends": "train-fp8", "exclude": ["other"]}
    assert ptq.prepare_training(model, recipe, lambda module, name: name != "first") is model
    assert converted(model) == ["block.0", "tied"]
    assert model.again is model.block[0]
    assert list(map(id, model.parameters())) == parameters


def test_what_cannot_be_converted_is_named():
    model = nn.TransformerEncoderLayer(8, 2, 16)
    with pytest.warns(PtqWarning, match="train in float: self_attn"):
        assert converted(ptq.prepare_training(model)) == ["linear1", "linear2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["int8"], "no training section"),
        (["train-fp8", lambda module, name: False], "not accepted by select"),
        (["train-fp8", "*.proj"], "select is a function"),
        ([{"extends": "train-int8", "training": {"scaling": "delayed"}}], "granularity: tensor"),
        ([{"training": {"gradients": {"fromat": "int8"}}}], "nearest valid key is 'format'"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.prepare_training(models.mlp(), *arguments)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_model_learns_and_ends_in_an_ordinary_checkpoint(name, tmp_path):
    model, (batch,) = ptq.prepare_training(getattr(models, name)().train()), models.token_batches(1)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(20):
        losses.append(model(**batch, labels=batch["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2
    expected = models.output(model.eval(), batch)
    ptq.save(ptq.quantize(model, [batch], "train-fp8"), tmp_path)
    assert models.distance(models.output(ptq.load(tmp_path), batch), expected) < 0.02
