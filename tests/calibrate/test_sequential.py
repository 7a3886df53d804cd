"""Solving layers in sequence, tuning blocks, and rotations."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

import ptq
from ptq.calibrate.refine import block_reconstruction as block_tuning
from ptq.errors import PtqWarning
from ptq.execution.hooks import sums_hooked
from ptq.layers import quant_layers
from ptq.layers.records import mean_bits
from tests import models

INT4 = {"extends": "int4", "server": None, "weights": {"group_size": 16}}
RECIPES = ["int4", "int4-best", "nvfp4", "mxfp4", "mxfp8", "fp8-block"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def stream():
    model = nn.Sequential(*(Block() for _ in range(4))).eval()
    for block in model:
        block.down.weight.data *= 3
    return model


def error(model, recipe, mixing):
    """On other rows than calibration saw."""
    torch.manual_seed(1)
    *batches, other = torch.randn(9, 512, 32) @ mixing
    quantized = ptq.quantize(copy.deepcopy(model), batches, recipe)
    return models.distance(models.output(quantized, other), models.output(model, other))


def test_each_step_lowers_the_error_on_new_data():
    model, mixing = stream(), torch.randn(32, 32) * torch.logspace(-1.5, -0.3, 32)[:, None]
    steps = [
        {"rounding": "nearest", "range": "max", "sequential": False},
        {"rounding": "nearest", "sequential": False},
        {"sequential": False},
        {},
    ]
    recipes = [INT4 | {"weights": INT4["weights"] | keys} for keys in steps]
    errors = [error(model, recipe, mixing) for recipe in recipes]
    assert all(after < 0.97 * before for before, after in pairwise(errors)), errors
    assert error(model, recipes[2] | {"block_tuning_steps": 60}, mixing) < 0.9 * errors[2]


def test_a_layer_that_adds_to_a_stream_cancels_the_streams_drift():
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.coarse, self.fine = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.coarse(x) + self.fine(x.flip(1))

    def recipe(sequential):
        fine = {"format": "int8", "sequential": sequential}
        coarse = {"match": "coarse", "weights": {"sequential": False}}
        return INT4 | {"overrides": [coarse, {"match": "fine", "weights": fine}]}

    model = Skip()
    alone, making_up = (error(model, recipe(each), torch.eye(32)) for each in (False, True))
    assert making_up < 0.6 * alone


@pytest.mark.parametrize(
    ("use", "reported"),
    [
        (lambda y, x: x + y, True),
        (lambda y, x: torch.add(nn.functional.dropout(y, training=False), x), True),
        (lambda y, x: y.add_(x), True),
        (lambda y, x: y.relu_() + x, False),
        (lambda y, x: y + x[0], False),
        (lambda y, x: y + 1, False),
        (lambda y, x: torch.add(x, y, alpha=2), False),
        (lambda y, x: y * 2 + x, False),
    ],
)
def test_only_a_plain_sum_counts(use, reported):
    layer, x, sums = nn.Linear(4, 4), torch.randn(3, 4), []
    with torch.no_grad():
        expected = use(layer(x), x)
        with sums_hooked([layer], lambda _, total: sums.append(total.clone())):
            assert torch.equal(use(layer(x), x), expected)
    assert [torch.equal(total, expected) for total in sums] == [True] * reported


def test_a_tuned_block_is_kept_only_if_it_does_better_on_other_rows(monkeypatch):
    model, batches = stream(), list(torch.randn(8, 256, 32))
    recipe = INT4 | {"weights": {"group_size": 16, "rounding": "nearest", "sequential": False}}
    plain = ptq.quantize(copy.deepcopy(model), batches, recipe)
    tuned = ptq.quantize(copy.deepcopy(model), batches, recipe | {"block_tuning_steps": 40})
    assert tuned[0].up.record.statistics.tuned
    for key in ("weight_codes", "weight_scale"):
        assert not torch.equal(getattr(tuned[0].up, key), getattr(plain[0].up, key))
    monkeypatch.setattr(block_tuning, "_CODE_REACH", 50.0)
    ruined = ptq.quantize(model, batches, recipe | {"block_tuning_steps": 2})
    assert {layer.record.statistics.tuned for layer in quant_layers(ruined).values()} == {False}
    torch.testing.assert_close(ruined.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama", "bert", "resnet", "cnn"])
@pytest.mark.parametrize("recipe", ["fp8-mi300-best", "int8-onnxruntime"])
def test_any_recipe_can_turn_both_on(name, recipe):
    build, data = models.ZOO[name]
    model, batches = build(), data()
    expected, keys = models.output(model, batches[0]), {"rounding": "gptq", "sequential": True}
    ptq.quantize(model, batches, {"extends": recipe, "weights": keys, "block_tuning_steps": 3})
    assert models.distance(models.output(model, batches[0]), expected) < 0.15
    assert ptq.verify(model, batches[:1]).ok


def test_padding_changes_nothing():
    model, batches = models.llama(), models.token_batches(2)
    for batch in batches:
        batch["attention_mask"][0, 9:] = 0
    other = [b | {"input_ids": b["input_ids"].where(b["attention_mask"] > 0, 7)} for b in batches]
    first, second = (
        ptq.quantize(copy.deepcopy(model), data, INT4 | {"block_tuning_steps": 3}).state_dict()
        for data in (batches, other)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_block_with_no_gradient_keeps_its_solution():
    class Opaque(nn.Sequential):
        def forward(self, x):
            return super().forward(x).exp().add_(x)  # this overwrites what exp's gradient needs

    model = nn.Sequential(*(Opaque(nn.Linear(32, 32)) for _ in range(2)))
    batches, recipe = [torch.randn(8, 32)], {"extends": "int4", "server": None, "quality": None}
    with pytest.warns(PtqWarning, match="rounding is not guided in a block that gives no gradient"):
        plain = ptq.quantize(copy.deepcopy(model), batches, recipe)
    with pytest.warns(PtqWarning, match="a block that gives no gradient is not tuned"):
        ptq.quantize(model, batches, recipe | {"block_tuning_steps": 3})
    assert torch.equal(model(batches[0]), plain(batches[0]))


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_saves_packed_and_verifies(recipe, tmp_path):
    model = models.llama(hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    steps = {"block_tuning_steps": 2} if recipe.endswith("best") else {}
    ptq.save(
        ptq.quantize(model, data := models.token_batches(), {"extends": recipe} | steps), tmp_path
    )
    loaded = ptq.load(tmp_path)
    assert torch.equal(models.output(loaded, data[0]), models.output(model, data[0]))
    assert (verdict := ptq.verify(loaded, data[:1])).ok, verdict
    layers = quant_layers(loaded).values()
    held = sum(t.nbytes for m in layers for k, t in m.state_dict().items() if "weight" in k)
    bits = 8 * held / sum(layer.weight.numel() for layer in layers)
    assert bits == pytest.approx(mean_bits([layer.record for layer in layers]))
    expected = {"nvfp4": 4.5, "mxfp8": 8.25, "fp8-block": 8}.get(recipe, 4.25)
    assert bits == pytest.approx(expected, abs=0.01)


def test_a_zero_point_fits_lopsided_weights():
    model = nn.Sequential(nn.Linear(32, 32))
    model[0].weight.data.abs_()
    plain, shifted = (
        error(model, INT4 | {"weights": INT4["weights"] | {"zero_point": z}}, torch.eye(32))
        for z in (False, True)
    )
    assert shifted < 0.6 * plain


def test_a_rotation_spreads_an_outlier_over_its_group():
    model, mixing = nn.Sequential(nn.Linear(32, 32, bias=False)), torch.eye(32)
    mixing[3] *= 12
    model[0].weight.data[:, 3] = 0
    int4 = {"format": "int4", "granularity": "token", "scaling": "dynamic"}
    plain, rotated = (
        error(model, models.recipe("int8", "none", inputs=int4 | {"rotation": size}), mixing)
        for size in (None, 32)
    )
    assert rotated < 0.5 * plain


def test_a_rotation_folds_through_attention_and_not_through_a_gate():
    model, batches = models.llama(), models.token_batches()
    expected = models.output(model, batches[0])
    recipe = {"extends": "int8-vllm", "smoothing": {"fold_rotation": True}}
    layers = quant_layers(ptq.quantize(model, batches, recipe))
    rotated = {
        n.rpartition(".")[2] for n, m in layers.items() if m.record.statistics.folded_rotation
    }
    assert rotated == {"v_proj", "o_proj"}
    assert models.distance(models.output(model, batches[0]), expected) < 0.05


def test_a_nearly_constant_channel_is_folded_onto_an_fp8_code():
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32))
    model[0].bias.data[:4] = torch.tensor([300.0, 171, 137, 213])
    recipe = {"extends": "fp8-vllm", "weights": {"sequential": False}}
    plain = error(model, recipe | {"smoothing": {"alpha": "none"}}, torch.eye(32))
    assert error(model, recipe, torch.eye(32)) < 0.6 * plain


def test_a_model_with_no_blocks_does_not_cancel_its_drift_several_times():
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(40))

        def forward(self, x):
            for layer in self.layers:
                x = x + layer(x / x.std(dim=1, keepdim=True))
            return x

    model = Flat()
    apart, in_turn = (
        error(model, INT4 | {"weights": {"group_size": 16, "sequential": each}}, torch.eye(32))
        for each in (False, True)
    )
    assert in_turn < 0.9 * apart
