"""A mask hides only its own sequence's padding, even where another is just as long."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import ptq
from ptq.calibrate.refine.distillation import _loss
from ptq.errors import PtqWarning
from ptq.execution.batches import as_batch
from ptq.layers import quant_layers
from ptq.measure.diagnosis import inputs_measured
from ptq.measure.sequences import Sequences
from tests import models
from tests.ranking import effects_of

RECIPE = models.recipe("int8", alpha="none")
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2}


def mask(*lengths):
    return (torch.arange(10) < torch.tensor(lengths)[:, None]).long()


def ids():
    return torch.randint(4, 60, (2, 10))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    batch = {"input_ids": ids(), "attention_mask": mask(6, 7), "decoder_input_ids": ids()}
    return hf.T5ForConditionalGeneration(config).eval(), batch


def rows_seen(model, batches):
    layers = quant_layers(ptq.quantize(model, batches, RECIPE))
    return {name: layer.record.statistics.rows for name, layer in layers.items()}


@pytest.mark.parametrize("form", ["unmasked", "masked", "labels", "function"])
def test_encoder_and_decoder_have_their_own_masks(form):
    model, batch = t5()
    if form == "labels":
        batch["labels"] = batch.pop("decoder_input_ids")
    elif form != "unmasked":
        batch["decoder_attention_mask"] = mask(9, 2)
    decoded = 11 if "decoder_attention_mask" in batch else 20
    for name, rows in rows_seen(
        model, (lambda m: m(**batch)) if form == "function" else [batch]
    ).items():
        reads_encoder = name.startswith("encoder") or name.endswith(
            ("EncDecAttention.k", "EncDecAttention.v")
        )
        assert rows == (13 if reads_encoder else decoded), name


def test_a_text_mask_hides_no_image_patch():
    vision = TOWER | {"image_size": 12, "patch_size": 4}  # nine patches and a class token
    model = hf.CLIPModel(
        hf.CLIPConfig(text_config=TOWER | {"vocab_size": 64}, vision_config=vision)
    )
    batch = {"input_ids": ids(), "attention_mask": mask(6, 7)}
    rows = rows_seen(model, [batch | {"pixel_values": torch.randn(2, 3, 12, 12)}])
    fc1 = "{}_model.encoder.layers.0.mlp.fc1".format
    assert (rows[fc1("text")], rows[fc1("vision")]) == (13, 20)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:calibration gave no input")
def test_torchs_transformer_with_its_sequence_axis_first():
    model = nn.Transformer(8, 2, 1, 1, 8)
    batch = {"src": torch.randn(10, 2, 8), "tgt": torch.randn(10, 2, 8)}
    batch |= dict.fromkeys(["src_key_padding_mask", "memory_key_padding_mask"], mask(6, 7) == 0)
    batch |= {"tgt_key_padding_mask": mask(9, 2) == 0, "tgt_mask": torch.ones(10, 10).triu(1) > 0}
    rows = rows_seen(model, [batch])
    assert (rows["encoder.layers.0.linear1"], rows["decoder.layers.0.linear1"]) == (13, 11)


class Shared(nn.Module):
    def __init__(self, length=-1):
        super().__init__()
        self.layer, self.length = nn.Linear(4, 4), length

    def forward(self, patches, words, attention_mask):
        words = words.view(2, self.length, 4) * attention_mask[..., None]
        return self.layer(patches), self.layer(words)


def test_one_layer_for_two_sequences_and_a_model_of_fixed_length():
    batch = (torch.randn(2, 10, 4), torch.randn(2, 10, 4), mask(6, 7))
    assert rows_seen(Shared(), [batch]) == {"layer": 20 + 13}
    with pytest.warns(PtqWarning, match="cannot tell which input attention_mask masks"):
        rows_seen(Shared(length=10), [batch])


def test_measuring_and_training_count_every_decoder_token():
    reference, batch = t5()
    model = ptq.quantize(copy.deepcopy(reference), [batch], RECIPE)
    # The same batch with a shorter source, whose mask cannot be taken for the decoder's.
    short = batch | {name: batch[name][:, :8] for name in ("input_ids", "attention_mask")}
    q = model.get_submodule(name := "decoder.block.0.layer.0.SelfAttention.q")

    def figures(batch):
        with inputs_measured(model):
            kl = ptq.evaluate(model, reference, [batch]).kl
        ranked = effects_of(reference, [short], models.recipe(include=name), [batch])
        loss = _loss(model, Sequences(reference), as_batch(batch), None).item()
        return [kl, q.record.statistics.input_error, loss, *ranked[name]]

    assert figures(batch) == pytest.approx(figures(short), rel=2e-3)


def test_image_placeholders_are_not_predicted():
    text = hf.LlamaConfig(**TOWER, vocab_size=64)
    vision = hf.CLIPVisionConfig(**TOWER, image_size=8, patch_size=4)
    config = hf.LlavaConfig(text_config=text, vision_config=vision, image_token_id=63)
    model, tokens = hf.LlavaForConditionalGeneration(config).eval(), ids()
    tokens[:, 1:5] = 63
    batch = {"input_ids": tokens, "attention_mask": mask(10, 7)}
    batch["pixel_values"] = torch.randn(2, 3, 8, 8)
    labels = tokens.masked_fill((tokens == 63) | (batch["attention_mask"] == 0), -100)
    found = ptq.evaluate(model, model, [batch])
    expected = model(**batch, labels=labels).loss.exp().item()
    assert (found.samples, found.float_perplexity) == (2, pytest.approx(expected, rel=1e-5))
