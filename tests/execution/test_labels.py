"""(input, label) pairs, as a DataLoader gives them."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ptq
from ptq.errors import PtqWarning
from tests import models

RECIPE = models.recipe("int8")


def test_a_labelled_loader_works_in_every_call(tmp_path):
    reference, x = models.mlp(), torch.randn(64, 12)
    labels = reference(x).argmax(1)
    labels[::4] = (labels[::4] + 1) % 5
    loader = DataLoader(TensorDataset(x, labels), 8)
    model = ptq.quantize(copy.deepcopy(reference), loader, RECIPE)
    assert ptq.evaluate(model, reference, loader).float_accuracy == 0.75
    tuned = ptq.tune(copy.deepcopy(reference), loader, RECIPE, max_drop=0.5)
    assert tuned.evaluation.float_accuracy == 0.75
    assert ptq.verify(model, loader).ok
    assert ptq.export_onnx(model, next(iter(loader)), tmp_path / "m.onnx").ok
    assert ptq.evaluate(tmp_path / "m.onnx", reference, loader).float_accuracy == 0.75
    assert ptq.finetune(model, reference, loader, steps=1).before.samples == 8


class Gained(nn.Linear):
    def forward(self, x, gain=1):
        return super().forward(x) * gain


def test_a_pair_is_two_arguments_only_if_the_forward_runs_on_it():
    model, x = Gained(4, 3), torch.randn(8, 4)
    assert ptq.evaluate(model, model, [(x, model(x).argmax(1))]).accuracy == 1
    assert ptq.evaluate(model, model, [(x, torch.ones(8, 1).long())]).accuracy is None


def test_regression_targets_give_no_accuracy():
    model = models.mlp()
    with pytest.warns(PtqWarning, match="not class indices"):
        found = ptq.evaluate(model, model, [(torch.randn(8, 12), torch.randn(8, 5))])
    assert (found.accuracy, found.cosine) == (None, 1)


@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_transformers_classifiers_get_their_accuracy(name):
    build, batches = models.ZOO[name]
    model, (batch,) = build(), batches(1)
    pair = batch.get("pixel_values", batch), models.output(model, batch).argmax(1)
    found = ptq.evaluate(model, model, [pair])
    assert (found.accuracy, found.cosine) == (1, None)


@pytest.mark.parametrize(
    ("name", "second", "message"),
    [
        ("llama", lambda ids: ids, "only 0 and 1"),
        ("bert", lambda ids: torch.tensor([0, 1]), "for each token"),
        ("gpt2", torch.ones_like, "looks like a mask"),
    ],
)
def test_labels_and_masks_are_not_taken_for_each_other(name, second, message):
    ids = models.token_batches(1)[0]["input_ids"]
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(getattr(models, name)(), [(ids, second(ids))], RECIPE)


def test_a_real_mask_stays_positional():
    ((ids, mask),) = (batch.values() for batch in models.token_batches(1))
    mask[0, 10:] = 0
    model = ptq.quantize(models.llama(), [(ids, mask)], RECIPE)
    assert model.model.layers[0].mlp.up_proj.record.statistics.rows == 26
