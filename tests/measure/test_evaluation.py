import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import ptq
from tests import models


def pair(build, batches):
    reference = build()
    return ptq.quantize(copy.deepcopy(reference), batches, models.recipe("e5m2")), reference


def test_a_language_model_against_numpy_and_the_models_own_loss():
    batches = models.token_batches(6)
    model, reference = pair(models.llama, batches)
    found = ptq.evaluate(model, reference, batches)
    p, q = (
        np.concatenate([models.output(m, b).double().softmax(-1).numpy() for b in batches])
        for m in (reference, model)
    )
    assert found.kl == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=1e-3)
    assert found.top1_agreement == (p.argmax(-1) == q.argmax(-1)).mean()
    for name, m in (("perplexity", model), ("float_perplexity", reference)):
        loss = np.mean([m(**b, labels=b["input_ids"]).loss.item() for b in batches])
        assert getattr(found, name) == pytest.approx(math.exp(loss), rel=1e-5)
    assert (found.samples, found.accuracy, found.cosine) == (12, None, None)


def test_padding_is_left_out():
    (batch,) = models.token_batches(1)
    model, reference = pair(models.llama, [batch])
    batch["attention_mask"][0, 9:] = 0
    alone = [{"input_ids": batch["input_ids"][:1, :9]}, {"input_ids": batch["input_ids"][1:]}]
    padded, unpadded = (ptq.evaluate(model, reference, data) for data in ([batch], alone))
    assert padded.float_perplexity == pytest.approx(unpadded.float_perplexity, rel=1e-5)
    assert padded.kl == pytest.approx(unpadded.kl, rel=0.02)


def test_accuracy_and_its_interval_match_the_binomial():
    batches = models.mlp_batches(50)
    model, reference = pair(models.mlp, batches)
    labels = [models.output(reference, x).argmax(-1) for x in batches]
    for wrong in labels[:10]:
        wrong.add_(1).remainder_(5)
    found = ptq.evaluate(model, reference, batches, labels=labels)
    margin = 1.96 * math.sqrt(0.8 * 0.2 / 800)
    assert found.float_accuracy == 0.8
    assert found.intervals["float_accuracy"] == pytest.approx(
        (0.8 - margin, 0.8 + margin), abs=4e-3
    )


def test_other_outputs_get_cosine_and_sqnr_and_onnx_gets_the_same(tmp_path):
    batches = models.mlp_batches()
    model, reference = pair(models.mlp, batches)
    ptq.export_onnx(model, batches[0], tmp_path / "m.onnx")
    a, b = (models.output(m, torch.cat(batches)) for m in (reference, model))
    for subject in (model, tmp_path / "m.onnx"):
        found = ptq.evaluate(subject, reference, batches)
        assert found.kl is None
        assert found.sqnr_db == pytest.approx(-20 * math.log10(models.distance(b, a)), abs=0.05)
        assert found.cosine == pytest.approx(torch.cosine_similarity(a, b).mean().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "no data"),
        ({"labels": [torch.zeros(16).long()]}, "fewer items"),
        ({"labels": [torch.zeros(16).long()] * 5}, "more items"),
        ({"labels": [torch.full((16,), 5)] * 4}, "5 classes"),
        ({"labels": [torch.zeros(3).long()] * 4}, "one class index for each"),
        ({"logits": "scores"}, "no output 'scores'"),
        ({"reference": nn.Linear(12, 2)}, "are they a pair"),
        ({"model": "missing.onnx"}, "does not exist"),
    ],
)
def test_bad_arguments(arguments, message):
    batches = models.mlp_batches()
    model, reference = pair(models.mlp, batches)
    with pytest.raises(ptq.PtqError, match=message):
        ptq.evaluate(**{"model": model, "reference": reference, "batches": batches} | arguments)
