"""What lies under a mask's zeros reaches no convolution's statistics."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptq
from tests import models


class Net(nn.Module):
    """A stride, then a linear layer on the shorter sequence. No real output reads any padding."""

    def __init__(self, spatial=1, fixed=False):
        super().__init__()
        conv = nn.Conv1d if spatial == 1 else nn.Conv2d
        self.convs = nn.Sequential(conv(8, 8, 1), conv(8, 8, 2, 2), conv(8, 8, 1))
        self.last, self.spatial, self.fixed = nn.Linear(8, 8), spatial, fixed

    def forward(self, x, attention_mask):
        assert not self.fixed or x.shape[1] == 24
        if self.spatial == 2:  # time is the last axis
            return self.last(self.convs(torch.stack([x.mT, x.mT], dim=2))[:, :, 0].mT)
        return self.convs[0](x.mT) if self.fixed else self.last(self.convs(x.mT).mT)


def quantized_with(filler, model, x, mask, recipe, name="attention_mask"):
    real = mask[..., None] if name == "attention_mask" else mask[:, None]
    batch = {"x": x.where(real > 0, filler), name: mask}
    return ptq.quantize(copy.deepcopy(model), [batch], recipe).state_dict()


@pytest.mark.filterwarnings("ignore:calibration gave no input")
@pytest.mark.parametrize("recipe", ["int8", "int8-best", "int8-onnxruntime"])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("options", [{}, {"spatial": 2}, {"fixed": True}], ids=str)
def test_padding_changes_no_tensor(recipe, side, options):
    model, x = Net(**options), torch.randn(4, 24, 8)
    mask = (torch.arange(24) < torch.tensor([[24], [13], [8], [17]])).long()
    mask = mask.flip(1) if side == "left" else mask
    plain, loud = (quantized_with(filler, model, x, mask, recipe) for filler in (0.0, -100.0))
    torch.testing.assert_close(loud, plain)


def test_nor_does_that_of_a_picture():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.Conv2d(4, 4, 1))

        def forward(self, x, pixel_mask):
            return self.convs(x)

    model, x, mask = Detector(), torch.randn(2, 3, 16, 16), torch.ones(2, 16, 16, dtype=torch.long)
    mask[0, 9:], mask[1, :, 6:] = 0, 0
    states = (quantized_with(f, model, x, mask, "int8-best", "pixel_mask") for f in (0.0, 100.0))
    torch.testing.assert_close(*states)


def test_learned_queries_of_the_masks_length_keep_all_their_rows():
    class Queries(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.theirs = nn.Linear(4, 4), nn.Linear(4, 4)
            self.queries = nn.Parameter(torch.arange(6.0)[:, None].repeat(1, 4))

        def forward(self, x, attention_mask):
            return self.own(self.queries.expand(len(x), -1, -1)) @ self.theirs(x).mT

    batch = {"x": torch.randn(2, 6, 4), "attention_mask": (torch.arange(6) < 3).long().expand(2, 6)}
    model = ptq.quantize(Queries(), [batch], models.recipe("int8", alpha="none"))
    assert model.own.input_scale.item() == pytest.approx(5 / 127)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: F.pad(x, (7, 7)),
        lambda x: F.pad(x, (0, 6)),
        lambda x: F.pad(x, (3, 0), value=2.0),
        lambda x: F.avg_pool1d(x, 3, 1),
        lambda x: x.repeat_interleave(2, dim=2),
        lambda x: x[..., ::2],
    ],
)
def test_the_mask_follows_a_sequence_that_grows_or_shrinks(change, side):
    class Changing(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.rows, self.steps = nn.Conv1d(8, 8, 1), nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x, attention_mask):
            x = change(x.mT)
            return (
                self.conv(x).mT + self.rows(x.mT) + self.steps(x.permute(2, 0, 1)).transpose(0, 1)
            )

    model, x = Changing(), torch.randn(4, 40, 8)
    mask = (torch.arange(40) < torch.tensor([[40], [24], [10], [30]])).long()
    mask = mask.flip(1) if side == "left" else mask
    torch.testing.assert_close(*(quantized_with(f, model, x, mask, "int8") for f in (0.0, -100.0)))
    batches = [
        {"x": x.where(mask[..., None] > 0, f), "attention_mask": mask} for f in (0.0, -100.0)
    ]
    quantized = ptq.quantize(copy.deepcopy(model), batches[:1], "int8")
    plain, loud = (ptq.evaluate(quantized, model, [batch]).sqnr_db for batch in batches)
    assert loud == pytest.approx(plain)
