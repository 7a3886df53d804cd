"""GPTQ's refinements: from a sample of the input, and guided by the block's gradients."""

import copy

import pytest
import torch
from torch import nn

import ptq
from ptq.calibrate import per_block
from ptq.calibrate.solve import rounding, sampled
from ptq.calibrate.solve.rounding import Grid, gptq
from ptq.errors import PtqWarning
from ptq.kernels import devices
from ptq.numerics.formats import FORMATS
from ptq.numerics.schemes import Scheme
from tests import models
from tests.models import distance, recipe


def correlated(rows, columns, rank=4):
    return torch.randn(rows, rank) @ torch.randn(rank, columns) + 0.1 * torch.randn(rows, columns)


def weight_error(layer, seen, unseen, **weights):
    keys = recipe("int8", "none", weights=weights)
    model = ptq.quantize(nn.Sequential(copy.deepcopy(layer)), [seen], keys)
    found = torch.func.functional_call(layer, {"weight": model[0].weight}, unseen)
    return distance(found, layer(unseen))


@pytest.mark.parametrize(
    "weights", [{}, {"limit_pairs": True}, {"format": "int4", "group_size": 16}]
)
def test_a_sample_is_enough_for_correlated_inputs(weights, monkeypatch):
    monkeypatch.setattr(sampled, "_MOST_COLUMNS", 50)  # runs that end inside a group
    layer, (seen, unseen) = nn.Linear(128, 32), correlated(512, 128).chunk(2)
    nearest = weight_error(layer, seen, unseen, **weights)
    assert weight_error(layer, seen, unseen, rounding="sampled", **weights) < 0.7 * nearest


@pytest.mark.parametrize("rows", [32, 128, 512])
def test_a_sample_of_noise_does_no_harm(rows):
    layer, seen, unseen = nn.Linear(128, 64), torch.randn(rows, 128), torch.randn(2048, 128)
    nearest = weight_error(layer, seen, unseen)
    assert weight_error(layer, seen, unseen, rounding="sampled") < 1.02 * nearest
    assert weight_error(layer, seen, unseen, rounding="gptq") > 1.02 * nearest


@pytest.mark.parametrize("format", ["int4", "e2m1", "e4m3fnuz"])
def test_the_compiled_loop_gives_the_codes_of_torchs(format, monkeypatch):
    weight, x, scheme = torch.randn(24, 96), correlated(400, 96), Scheme(FORMATS[format], 1, 32)
    arguments = weight, (x.T @ x)[None], Grid.of(weight, scheme, scheme.fit(weight))
    codes = gptq(*arguments)
    monkeypatch.setattr(devices, "has_vector_kernel", lambda: False)
    assert (gptq(*arguments) == codes).float().mean() > 0.98  # a tie may round the other way


def test_rows_in_turns_match_a_float64_least_squares_solve():
    weight, g = torch.randn(16, 40), correlated(200, 16)
    scheme, hessian = Scheme(FORMATS["int4"], 1), torch.eye(40)[None]
    tiles = torch.stack([each.T @ each for each in g.chunk(2, dim=1)])
    grid = Grid.of(weight, scheme, scheme.fit(weight))
    w, steps = weight.double(), grid.steps.double()
    for first, tile in zip((0, 8), tiles.double(), strict=True):
        h = tile + rounding._OUTPUT_DAMPING * tile.diag().diag()
        order, own = tile.diag().argsort(descending=True).tolist(), w[first : first + 8]
        for i, row in enumerate(order):
            rest, step = order[i + 1 :], steps[first + row]
            value = (own[row] / step).round().clamp(-8, 7) * step
            own[rest] += torch.linalg.solve(h[rest][:, rest], h[rest, row])[:, None] * (
                own[row] - value
            )
            own[row] = value
    assert torch.equal(
        gptq(weight, hessian, grid, output_hessian=tiles), (w / steps).round().float()
    )


class Narrow(nn.Module):
    """Only a few directions of the first layer's output reach the block's."""

    def __init__(self, function=torch.tanh):
        super().__init__()
        self.wide, self.function = nn.Linear(32, 64), function
        self.register_buffer("mix", torch.randn(64, 4) @ torch.randn(4, 32) / 16)

    def forward(self, x):
        return x + self.function(self.wide(x) @ self.mix)


def test_guided_rounding_hides_errors_where_the_block_ignores_them():
    model, x, errors = nn.Sequential(Narrow(), Narrow()), torch.randn(1024, 32), []
    for guided in (False, True):
        keys = {"extends": "int4", "quality": None, "server": None}
        keys["weights"] = {"group_size": 32, "guided": guided, "sequential": False}
        errors.append(
            distance(
                ptq.quantize(copy.deepcopy(model), x[:512].chunk(2), keys)(x[512:]), model(x[512:])
            )
        )
    assert errors[1] < 0.75 * errors[0]


def test_a_block_with_no_gradient_is_named_and_still_quantized():
    def opaque(y):
        return torch.from_numpy(y.numpy())

    model = nn.Sequential(Narrow(opaque), Narrow(opaque))
    keys = recipe(weights={"rounding": "gptq", "guided": True})
    with pytest.warns(PtqWarning, match="not guided"):
        ptq.quantize(model, [torch.randn(64, 32)], keys)
    assert isinstance(model[1].wide, ptq.QuantLinear)


def test_remembering_a_stages_outputs_changes_no_code(monkeypatch):
    model, batches = models.llama(), models.token_batches()
    keys = recipe(weights={"rounding": "gptq", "sequential": True})
    expected = ptq.quantize(copy.deepcopy(model), batches, keys).state_dict()
    monkeypatch.setattr(per_block, "computed_once", lambda stand_in, *_: stand_in)
    for name, tensor in ptq.quantize(model, batches, keys).state_dict().items():
        assert not torch.is_tensor(tensor) or torch.equal(tensor.float(), expected[name].float())
