"""Each kind of model is measured on what it is for."""

import copy
import json

import pytest
import torch
import transformers as hf
from torch import nn

import ptq
from ptq.execution.batches import Batch
from ptq.layers import quant_layers
from ptq.measure.estimates import summed_up
from ptq.models.pair_scorers import with_unmatched_pairs
from tests import models


def tiny(cls, **changes):
    return cls(hf.BertConfig(**models._SMALL | changes)).eval()


class Fixed(nn.Module):
    """A model that gives these outputs."""

    def __init__(self, **outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, input_ids):
        return self.outputs


def test_a_masked_model_is_measured_at_its_masks_alone():
    reference, batches, seen = tiny(hf.BertForMaskedLM, mask_token_id=2), models.token_batches(), []
    model = ptq.quantize(copy.deepcopy(reference), batches, models.recipe())
    hook = reference.bert.embeddings.word_embeddings.register_forward_pre_hook(
        lambda _, args: seen.append(args[0])
    )
    found = ptq.evaluate(model, reference, batches)
    hook.remove()
    ids = torch.cat(seen[-len(batches) :])
    assert (ids == 2).sum(dim=1).tolist() == [2] * 6
    p, q = (
        models.output(each, {"input_ids": ids})[ids == 2].double().log_softmax(-1)
        for each in (reference, model)
    )
    assert found.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.02)


def test_a_single_score_gets_its_error_its_rank_correlation_and_its_worst_samples():
    right, found = torch.tensor([1.0, 2, 3, 4, 5]), torch.tensor([1.0, 2, 3, 7, 6])
    model, reference = Fixed(logits=found[:, None]), Fixed(logits=right[:, None])
    result = ptq.evaluate(model, reference, [torch.zeros(5, 1)])
    assert result.cosine is None and result.kl is None
    assert result.score_error == pytest.approx(2**0.5)
    assert result.relative_score_error == pytest.approx(1)
    assert result.rank_correlation == pytest.approx(1 - 6 * 2 / (5 * 24))  # Spearman's formula
    assert result.worst["score_error"][:2] == [(3, 3), (4, 1)]


def test_answers_get_exact_match_and_f1():
    def marking(*spans):
        ends = 9 * nn.functional.one_hot(torch.tensor(spans), 8).float()
        return Fixed(start_logits=ends[:, 0], end_logits=ends[:, 1])

    batch, labels = {"input_ids": torch.arange(8).repeat(2, 1)}, torch.tensor([[2, 3], [4, 6]])
    model, reference = marking((2, 3), (5, 6)), marking((2, 3), (4, 6))
    found = ptq.evaluate(model, reference, [batch], labels=[labels])
    assert (found.float_exact_match, found.exact_match, found.span_agreement) == (1, 0.5, 0.5)
    assert found.answer_f1 == pytest.approx((1 + 0.8) / 2)
    assert found.kl > 1


def test_the_command_finds_answers_in_squads_layout(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny(hf.BertForQuestionAnswering).save_pretrained("model")
    models.tokenizer().save_pretrained("model")
    texts = models.sentences(24)
    rows = [
        {"question": a, "context": b, "answers": {"text": [b.split()[2]], "answer_start": [8]}}
        for a, b in zip(texts[::2], texts[1::2], strict=True)
    ]
    (tmp_path / "qa.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert cli("calibrate", "--model", "model", "--data", "qa.jsonl", "--out", "q").code == 0
    assert "Answer F1" in cli("eval", "q", "--data", "qa.jsonl").out
    rows[0]["answers"]["text"] = ["absent"]
    (tmp_path / "qa.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "not in its context" in cli("eval", "q", "--data", "qa.jsonl").err


def test_a_tagger_gets_the_f1_of_whole_entities():
    class ForTokenClassification(Fixed):
        config = hf.BertConfig(id2label=dict(enumerate(["O", "B-PER", "I-PER", "B-LOC"])))

    def tagging(*tags):
        return ForTokenClassification(logits=nn.functional.one_hot(torch.tensor([tags]), 4) * 9.0)

    right, batch = (1, 2, 0, 3, 3, 0), {"input_ids": torch.arange(6)[None]}
    model = tagging(1, 0, 0, 3, 3, 1)  # the first is cut short, and the last is made up
    found = ptq.evaluate(model, tagging(*right), [batch], labels=[torch.tensor([right])])
    assert found.float_entity_f1 == 1
    assert found.entity_f1 == found.entity_agreement == pytest.approx(2 * 2 / (3 + 4))


def test_the_interval_of_a_skewed_mean_covers_the_truth():
    covered = 0
    for _ in range(60):
        kls = torch.randn(32, dtype=torch.float64).exp()
        low, high = summed_up([{"kl": torch.stack([kls, kls**0], dim=1)}]).intervals["kl"]
        covered += low <= torch.e**0.5 <= high
    assert covered >= 52


def test_a_scorer_of_pairs_also_sees_pairs_that_do_not_match():
    model = tiny(hf.BertForSequenceClassification, num_labels=1)
    ids = torch.tensor([[4, 5, 10, 11, 12], [6, 20, 21, 0, 0]])
    types = torch.tensor([[0, 0, 1, 1, 1], [0, 1, 1, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long(), "token_type_ids": types}
    _, mixed = with_unmatched_pairs(model, [Batch((), inputs)])
    assert mixed.kwargs["input_ids"].tolist() == [[4, 5, 20, 21, 0], [6, 10, 11, 12, 0]]
    assert mixed.kwargs["token_type_ids"].tolist() == [[0, 0, 1, 1, 0], [0, 1, 1, 1, 0]]
    assert len(list(with_unmatched_pairs(models.bert(), [Batch((), inputs)]))) == 1


@pytest.mark.parametrize("count", [2, 4, 16])
def test_channels_that_differ_only_by_chance_are_not_smoothed(count):
    reference, x = nn.Sequential(nn.Linear(128, 64)), torch.randn(300, 128)

    model = ptq.quantize(
        copy.deepcopy(reference), [x[:count]], {"extends": "int8", "quality": None}
    )
    assert model[0].record.statistics.alpha is None
    assert models.distance(*(models.output(m, x[100:]) for m in (model, reference))) < 0.04


def test_bias_correction_spares_quiet_rows():
    """Half of the rows are pauses. A constant that suits the others would drown them."""
    reference = nn.Sequential(nn.Linear(32, 32, bias=False))
    x = (torch.randn(512, 32) + 2) * torch.tensor([1, 1e-3]).repeat(256)[:, None]
    model = ptq.quantize(copy.deepcopy(reference), [x], {"extends": "fp8-mi300", "quality": None})
    assert quant_layers(model)
    assert models.distance(*(models.output(m, x[1::2]) for m in (model, reference))) < 0.1


def test_each_of_several_labels_has_its_own_kl():
    """One confident label would hide all the others from a softmax."""
    model, reference = (Fixed(logits=torch.tensor([[30.0, sign * 9]])) for sign in (1, -1))
    reference.config = hf.BertConfig(problem_type="multi_label_classification")
    found = ptq.evaluate(model, reference, [torch.zeros(1, 1)])
    assert found.kl == pytest.approx(9 / 2, rel=1e-3) and found.top1_agreement == 0.5


def test_a_model_that_ends_in_a_softmax_has_its_true_kl():
    p, q = torch.tensor([[0.9, 0.1]]), torch.tensor([[0.5, 0.5]])
    found = ptq.evaluate(Fixed(logits=q), Fixed(logits=p), [torch.zeros(1, 1)])
    assert found.kl == pytest.approx((p * (p / q).log()).sum().item())
