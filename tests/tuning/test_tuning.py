import copy

import pytest
import torch
from torch import nn

import ptq
from ptq.calibrate import per_block
from ptq.calibrate.refine.moves import Move
from ptq.calibrate.refine.repairing import THOROUGH, search
from ptq.layers import quant_layers
from tests import models

PLAIN = models.recipe("int8", "none")


class Lopsided(nn.Module):
    """One layer meets a few huge rows, and one a huge channel that it ignores."""

    def __init__(self):
        super().__init__()
        self.rows, self.channel, self.easy, self.head = (nn.Linear(16, 16) for _ in range(4))
        self.channel.weight.data[:, 0] = 0

    def forward(self, x):
        size = torch.where(x[:, :1] > 1.5, 100.0, 1.0)
        loud = torch.cat([200 * x[:, :1].sign(), x[:, 1:]], dim=1)
        hidden = self.rows(x * size) / size + self.channel(loud) + self.easy(x)
        return self.head(hidden.relu_()) * 4


def rows(count=12):
    return [torch.randn(64, 16) for _ in range(count)]


def test_each_layer_moves_only_as_far_as_it_needs_and_the_recipe_reproduces_it():
    model, batches = Lopsided(), rows()
    reference = copy.deepcopy(model)
    result = ptq.tune(model, batches, PLAIN, max_kl=1e-3, held_out=rows())
    assert (result.ok, result.dynamic_layers, result.float_layers) == (
        True,
        ("rows",),
        ("channel",),
    )
    assert (result.dynamic_share, result.float_share) == (0.25, 0.25)
    assert ptq.evaluate(model, reference, rows(), logits="output").kl < 1e-3
    ptq.quantize(reference, batches, result.recipe)
    torch.testing.assert_close(reference.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_budget_that_is_met_already_moves_nothing():
    result = ptq.tune(Lopsided(), rows(), PLAIN, max_kl=10)
    assert (result.ok, result.recipe) == (True, ptq.Recipe.load(PLAIN))


def test_an_unreachable_budget_gives_the_closest_result():
    model = Lopsided()
    result = ptq.tune(model, rows(), PLAIN, max_kl=1e-12)
    assert not result.ok
    assert len(quant_layers(model)) == 1
    assert 1e-12 < result.measured < 1e-3


def test_a_budget_for_accuracy():
    model, held = Lopsided(), rows()
    labels = [models.output(model, x).argmax(-1) for x in held]
    result = ptq.tune(model, rows(), PLAIN, max_drop=0.03, held_out=held, labels=labels)
    assert result.ok
    assert result.float_share + result.dynamic_share > 0
    assert result.measured == pytest.approx(1 - result.evaluation.accuracy)


def test_a_folding_recipe_meets_its_budget_as_folded():
    model = models.llama()
    recipe = {"extends": "fp8-mi300", "smoothing": {"alpha": 0.5, "fold": True}}
    result = ptq.tune(model, models.token_batches(12), recipe, max_kl=5e-4)
    assert result.ok
    assert result.float_layers
    assert any(layer.record.statistics.folded_into for layer in quant_layers(model).values())


def test_fused_siblings_move_together_so_that_vllm_still_takes_the_result(tmp_path):
    model = models.llama()
    result = ptq.tune(model, models.token_batches(12), "fp8-vllm", max_kl=5e-4)
    assert any(name.endswith(("v_proj", "up_proj")) for name in result.float_layers)
    assert ptq.export_compressed_tensors(model, tmp_path / "export").ok


@pytest.mark.parametrize("power", [0.3, 1, 3])
def test_the_search_needs_few_trials_even_where_the_ranking_misleads(power):
    moves, tried = [Move((str(i),), "float", 1 / (i + 1), 1 / 300) for i in range(300)], []

    def loss(count):
        return (sum(move.gain for move in moves[count:]) / 6.3) ** power / 0.5

    total = sum(move.gain for move in moves)
    search(moves, total, loss(0), lambda count: tried.append(count) or loss(count), THOROUGH)
    assert len(tried) <= 8
    assert max(loss(count) for count in tried if loss(count) <= 1) >= 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "one budget"),
        ({"max_kl": 1, "max_drop": 0.1}, "one budget"),
        ({"max_kl": float("nan")}, "0 or more"),
        ({"max_drop": 2}, "fraction"),
        ({"max_drop": 0.01}, "needs labelled data"),
        ({"max_kl": 1, "held_out": []}, "2 to hold out"),
    ],
)
def test_bad_budgets_leave_the_model_in_float(arguments, message):
    model = Lopsided()
    with pytest.raises(ptq.PtqError, match=message):
        ptq.tune(model, rows(), **arguments)
    assert type(model.head) is nn.Linear


def test_budgets_for_an_embedding_and_for_a_single_score():
    model, x = Lopsided(), torch.cat(rows())
    reference = copy.deepcopy(model)
    assert ptq.tune(model, rows(), PLAIN, min_cosine=0.999).ok
    assert (
        torch.cosine_similarity(*(models.output(m, x) for m in (model, reference))).mean() > 0.999
    )
    scorer = nn.Sequential(copy.deepcopy(reference), nn.Linear(16, 1))
    right = models.output(scorer, x)
    assert ptq.tune(scorer, rows(), PLAIN, max_score_error=0.05).ok
    assert (models.output(scorer, x) - right).square().mean().sqrt() < 0.05 * right.std()


def test_a_trial_solves_only_the_layers_that_changed(monkeypatch):
    real, solved = per_block.solve, []
    monkeypatch.setattr(per_block, "solve", lambda layer: solved.append(layer.name) or real(layer))
    assert ptq.tune(Lopsided(), rows(), PLAIN, max_kl=1e-3).dynamic_layers == ("rows",)
    assert (solved.count("rows"), solved.count("easy"), solved.count("head")) == (2, 1, 1)


def test_a_size_that_eight_bits_cannot_reach_takes_four():
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128))
    result = ptq.tune(model, torch.randn(512, 128).split(64), "int8", max_size=28_000)
    assert result.ok and result.measured <= 28_000
    assert {layer.record.weights.format for layer in quant_layers(model).values()} == {
        "int4",
        "int8",
    }


def test_convolutions_go_to_four_bits_too():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.Flatten())
    result = ptq.tune(model, torch.randn(64, 64, 4, 4).split(16), max_size=30_000)
    assert result.ok and len(quant_layers(model)) == 2
