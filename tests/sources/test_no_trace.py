"""A model that changes itself when it is called is as it was after ptq has called it."""

import pytest
import torch
import transformers as hf

import ptq
from ptq.execution.patching import left_as_it_was, twin_of
from tests import models


@pytest.mark.parametrize("lengths", [(64,), (8, 64)])
def test_bigbird_keeps_its_sparse_attention(lengths, tmp_path):
    config = hf.BigBirdConfig(**models._SMALL, block_size=4, num_random_blocks=2, sep_token_id=2)
    model = hf.BigBirdForMaskedLM(config).eval()
    reference, batches = twin_of(model), [models.token_batches(1, 2, n)[0] for n in lengths]
    ptq.quantize(model, batches, "int8")
    ptq.evaluate(model, reference, models.token_batches(1, 2, 8))
    assert model.bert.attention_type == reference.bert.attention_type == "block_sparse"
    ptq.save(model, tmp_path / "q")
    reloaded = models.output(ptq.load(tmp_path / "q"), batches[-1])
    assert torch.equal(reloaded, models.output(model, batches[-1]))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic"},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        | {"original_max_position_embeddings": 8},
    ],
    ids=["replaced", "overwritten"],
)
def test_rotary_frequencies_stay(rope):
    model = models.llama(max_position_embeddings=16, rope_parameters=rope | {"factor": 2.0})
    before = model.model.rotary_emb.inv_freq.clone()
    ptq.quantize(model, models.token_batches(2, 2, 48), "int8")
    assert torch.equal(model.model.rotary_emb.inv_freq, before)


def test_hooks_that_a_model_installs_on_first_use_are_not_doubled():
    model, (batch,) = models.llama(), models.token_batches(1)
    with left_as_it_was(model):
        model(**batch, output_hidden_states=True)
    assert len(model(**batch, output_hidden_states=True).hidden_states) == 3


def test_a_model_that_rescales_its_weights_once_does_so_only_once():
    config = hf.RwkvConfig(vocab_size=64, hidden_size=16, num_hidden_layers=2, rescale_every=1)
    model, (batch,) = hf.RwkvForCausalLM(config).eval(), models.token_batches(1)
    expected = model.rwkv.blocks[1].attention.output.weight / 2
    for _ in range(2):
        with left_as_it_was(model):
            models.output(model, batch)
    assert torch.equal(model.rwkv.blocks[1].attention.output.weight, expected)
