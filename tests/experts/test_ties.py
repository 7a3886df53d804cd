"""Rounding may send a token to another expert. That is no fault, but a wrong router is."""

from contextlib import contextmanager

import pytest
import torch
import transformers as hf

import ptq
from ptq.calibrate.transform.proof import keeps_output
from ptq.layers import quant_layers
from tests import models
from tests.experts.mixtures import mixture

FOLDS = models.recipe("int8", smoothing={"alpha": 0.5, "fold": True}, quality="none")


@pytest.mark.parametrize(
    "choose",
    [
        lambda scores: scores.topk(1).indices,
        lambda scores: scores.argmax(dim=-1),
        lambda scores: torch.max(scores, 1)[1],
        lambda scores: (scores > 1.005)[:, 1],
    ],
)
@pytest.mark.parametrize(("runner_up", "is_tie"), [(1.0, True), (0.9, False)])
def test_a_choice_may_change_only_at_a_tie(choose, runner_up, is_tie):
    scores = torch.tensor([[1.004, runner_up, 0.1], [0.2, 0.3, 1.0]])

    @contextmanager
    def overtaken():
        scores[0, 1] = 1.01
        yield
        scores[0, 1] = runner_up

    def run():
        return torch.eye(3)[choose(scores).long().flatten()]

    for known in (run(), None):
        assert keeps_output(run, overtaken(), known, torch.bfloat16) == is_tie
        assert not keeps_output(run, overtaken(), known, torch.float32)


def switch():
    """Its router takes an argmax, and widens its own weight when it is first called."""
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 4}
    sizes |= {"num_layers": 1, "num_sparse_encoder_layers": 1, "num_experts": 2}
    return hf.SwitchTransformersEncoderModel(hf.SwitchTransformersConfig(**sizes)).eval()


def mamba():
    """Its blocks' outputs and its logits are float32, whatever its own dtype."""
    return hf.MambaForCausalLM(hf.MambaConfig(**models._SMALL | {"num_hidden_layers": 1})).eval()


@pytest.mark.parametrize("make", [lambda: mixture("Mixtral"), switch, mamba])
def test_bfloat16_gets_the_folds_that_float32_does(make):
    def folds(dtype):
        torch.manual_seed(0)
        model = ptq.quantize(make().to(dtype), models.token_batches(2, 16), FOLDS)
        return [layer.record.statistics.folded_into for layer in quant_layers(model).values()]

    assert any(expected := folds(torch.float32))
    assert folds(torch.bfloat16) == expected
