"""Block by block has to give what one plain pass gives, whether the blocks chain or not."""

import copy
from collections import Counter

import pytest
import torch
import transformers as hf
from torch import nn

import ptq
from ptq.calibrate.selection import select_layers
from ptq.calibrate.walk.blocks import find_chain
from ptq.execution import spool
from ptq.execution.batches import as_batch, call
from ptq.execution.patching import inference
from tests import models


def chain_length(model, batch):
    with inference(model):
        return len(find_chain(model, as_batch(batch), select_layers(model, ptq.Recipe())[0]))


def assert_same_as_one_pass(model, batches):
    def run(m):
        for batch in batches:
            call(m, as_batch(batch))

    found = ptq.quantize(copy.deepcopy(model), batches, models.recipe("int8"))
    expected = ptq.quantize(copy.deepcopy(model), run, models.recipe("int8"))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "resnet"])
def test_transformers_models_chain(name, monkeypatch):
    monkeypatch.setattr(spool, "BUDGET", 5000)  # some outputs go through the disk
    monkeypatch.setattr(spool, "SHARE", 0)
    build, data = models.ZOO[name]
    assert chain_length(build(), data()[0]) == 2
    assert_same_as_one_pass(build(), data())


def test_an_encoder_and_a_decoder_chain():
    config = hf.T5Config(vocab_size=64, d_model=16, d_kv=4, d_ff=32, num_layers=3, num_heads=4)
    model = hf.T5ForConditionalGeneration(config).eval()
    batches = [b | {"decoder_input_ids": b["input_ids"][:, :5]} for b in models.token_batches()]
    assert chain_length(model, batches[0]) == 6
    assert_same_as_one_pass(model, batches)


class Stack(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(12, 12), nn.Tanh()) for _ in range(4))
        self.head, self.wiring = nn.Linear(12, 3), wiring

    def forward(self, x):
        outputs = []
        for index, block in enumerate(self.blocks):
            if self.wiring == "early exit" and index == 2 and len(x) == 7:
                break
            if self.wiring == "outer residual":
                x = x + block(x)
            elif self.wiring == "twice":
                x = block(block(x))
            elif self.wiring == "skip" and index == 3:
                x = block(x + outputs[0])
            else:
                x = block(x.mul_(2) if self.wiring == "in place" else x)
            outputs.append(x)
        return self.head(sum(outputs) if self.wiring == "pooled" else x)


@pytest.mark.parametrize(
    ("wiring", "blocks"),
    [
        ("plain", 4),
        ("early exit", 4),
        ("outer residual", 0),
        ("twice", 0),
        ("skip", 0),
        ("pooled", 0),
        ("in place", 0),
    ],
)
def test_any_wiring(wiring, blocks):
    batches = [*models.mlp_batches(2), torch.randn(7, 12) * 100]
    assert chain_length(Stack(wiring), batches[0]) == blocks
    assert_same_as_one_pass(Stack(wiring), batches)


def test_each_block_runs_once_for_each_batch_and_the_head_not_at_all():
    model, rows = models.llama(num_hidden_layers=4), Counter()
    for name in ("model.layers.0.mlp", "model.layers.3.mlp", "lm_head"):
        model.get_submodule(name).register_forward_pre_hook(
            lambda module, args, name=name: rows.update({name: len(args[0])})
        )
    ptq.quantize(model, models.token_batches(count=5, size=4), models.recipe())
    # The probe is one sample, which goes through the model and then through the loop.
    assert rows == {"model.layers.0.mlp": 22, "model.layers.3.mlp": 22, "lm_head": 1}
