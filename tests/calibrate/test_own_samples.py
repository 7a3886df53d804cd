"""A language model writes calibration samples of its own."""

import copy

import pytest
import torch

import ptq
from ptq.calibrate import pipeline
from ptq.calibrate.walk.journal import Journal
from ptq.data import own_samples
from ptq.models.decoding import sampled
from tests import models
from tests.commands.refusals import assert_refused

INT4 = ("--recipe", "int4", "--set", "weights.group_size=32", "--set", "quality=none")
SIZES = ("--samples", 4, "--seq-len", 16)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_tokens_are_drawn_by_the_models_own_probabilities():
    model = models.llama(initializer_range=0.5)
    model.generation_config.update(top_k=1, repetition_penalty=5.0, eos_token_id=3)
    prompts, draws = torch.tensor([[5, 6]]).expand(200, -1), torch.rand(200, 3)
    ids = sampled(model, prompts, draws, barred=[0, 1])
    scores = model(ids).logits[:, 1:-1].detach().double()
    scores[..., :2] = -torch.inf
    expected = torch.searchsorted(scores.softmax(-1).cumsum(-1), draws.double()[..., None])
    assert torch.equal(ids[:, 2:], expected[..., 0])
    assert model.generation_config.top_k == 1


@pytest.mark.parametrize("length", [1, 20, 64])
def test_samples_are_seeded_and_hold_no_special_token(length):
    model, tokenizer = models.gpt2(), models.tokenizer()
    first, again, other = (own_samples.write(model, tokenizer, 5, length, s) for s in (0, 0, 1))
    assert first.shape == (5, length) and torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not set(first.flatten().tolist()) & set(tokenizer.all_special_ids)


def test_every_fourth_sample_starts_with_a_chat():
    tokenizer = models.tokenizer()
    tokenizer.chat_template = "[PAD] kab {{ messages[0].content }} [PAD] kad"
    ids = own_samples.write(models.llama(), tokenizer, 6, 48, seed=0)
    words = [tokenizer.convert_ids_to_tokens(row) for row in ids.tolist()]
    is_chat = [row[:2] + row[26:28] == ["[PAD]", "kab", "[PAD]", "kad"] for row in words]
    assert is_chat == [True, False, False, False, True, False]
    assert own_samples.chat_count(tokenizer, 6, 48) == 2
    assert own_samples.chat_count(tokenizer, 6, 16) == 0


@pytest.mark.parametrize(
    ("flags", "count"),
    [(INT4, 4), ((*INT4, "--own-samples", 0), 0), ((), 0), (("--own-samples", 3), 3)],
)
def test_the_command_adds_them_under_8_bits(cli, folders, flags, count):
    data = ("--data", folders.text, *SIZES)
    result = cli("calibrate", "--model", folders.llama, *data, *flags, "--out", "q")
    assert result.code == 0, result.err
    assert (f"{count} that the model wrote" in result.out) == bool(count)
    layer = ptq.load("q").model.layers[0].mlp.up_proj
    assert layer.record.statistics.rows == (4 + count) * 16


def test_with_no_data_they_are_the_data(cli, folders):
    result = cli("calibrate", "--model", folders.llama, *SIZES, "--out", "q", "--json")
    assert result.code == 0, result.err
    assert result.json["own_samples"]["are_the_data"] and result.json["samples"] == 4
    assert result.json["distance"]["samples"] and not result.json["distance"]["own_samples"]
    for flags, why in (
        (("--model", folders.llama, "--own-samples", 0), "--own-samples is 0"),
        (("--model", folders.llama, "--low-memory"), "streamed"),
        (("--model", folders.bert), "only a causal language model"),
        (("--model", folders.bert, "--data", folders.text, "--own-samples", 2), "only a causal"),
    ):
        assert_refused(cli("calibrate", *flags, *SIZES, "--out", "other"), why)


def test_a_streamed_model_writes_only_on_request(cli, folders):
    command = ("calibrate", "--model", folders.llama, "--data", folders.text, *SIZES, *INT4)
    assert "left out, since a streamed model" in cli(*command, "--low-memory", "--out", "a").out
    assert cli(*command, "--low-memory", "--own-samples", 4, "--out", "b").code == 0
    assert cli(*command, "--out", "c").code == 0
    streamed, held = (ptq.load(each).model.layers[1].mlp.up_proj.weight for each in "bc")
    assert torch.equal(streamed, held)


def test_an_interrupted_run_does_not_write_them_again(cli, folders, monkeypatch):
    command = ("calibrate", "--model", folders.llama, *SIZES, "--out", "q", "--json")
    with monkeypatch.context() as killed:
        killed.setattr(Journal, "clear", lambda *_, **__: None)
        killed.setattr(pipeline, "_apply", lambda *_: (_ for _ in ()).throw(ptq.PtqError("kill")))
        assert cli(*command).code == 2
    monkeypatch.setattr(own_samples, "write", lambda *_: pytest.fail("it wrote them again"))
    assert cli(*command).json["resumed"]


def test_python_adds_them_only_on_request():
    model, batches = models.llama(), models.token_batches()

    def rows(given, **options):
        found = ptq.quantize(copy.deepcopy(model), given, models.recipe(), **options)
        return found.model.layers[0].mlp.up_proj.record.statistics.rows

    assert rows(batches, own_samples=3) == rows(batches) + 3 * 16
    assert rows([], own_samples=2) == 2 * model.config.max_position_embeddings
    for given, count, why in (
        (batches, -1, "whole number"),
        (lambda m: m(**batches[0]), 1, "not to a function"),
        ([batches[0] | {"pixel_values": torch.ones(1)}], 1, "pixel_values"),
    ):
        with pytest.raises(ptq.PtqError, match=why):
            rows(given, own_samples=count)
