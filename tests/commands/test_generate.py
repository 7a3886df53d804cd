"""`ptq generate`, against transformers' own `generate`. Optimum's tests cover its folders."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from tokenizers.processors import TemplateProcessing

import ptq
from ptq.data.text import prompt_ids
from ptq.equivalence import Verdict
from tests import models
from tests.commands.refusals import assert_refused
from tests.export.optimum.zoo import ZOO

PROMPT, IDS = "kab lof mim nur ros", [4, 16, 29, 41, 62]
# With the inputs in float, no flipped rounding can change a token between runtimes.
RECIPE = {"server": "vllm", "weights": {"format": "e4m3fn"}, "inputs": {"format": "none"}}
RECIPE |= {"smoothing": {"alpha": "none"}, "quality": "none"}


def llama():
    return models.llama(num_hidden_layers=1, initializer_range=0.5, tie_word_embeddings=False)


def answer(model, count=8):
    ids = model.generate(torch.tensor([IDS]), do_sample=False, max_new_tokens=count)[0].tolist()
    return ids[1 if model.config.is_encoder_decoder else len(IDS) :]


def checkpoint(folder, build, seed=0):
    torch.manual_seed(seed)
    model, batch = build(), models.token_batches(1, length=8)[0]
    if model.can_generate():  # sampling has to be turned off, and the penalty has to be kept
        settings = {"do_sample": True, "repetition_penalty": 1.5, "eos_token_id": None}
        model.generation_config.update(**settings)
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = batch["input_ids"][:, :5].clone()
    model.save_pretrained(folder / "float")
    models.tokenizer().save_pretrained(folder / "float")
    reference, model = (type(model).from_pretrained(folder / "float") for _ in range(2))
    ptq.save(ptq.quantize(model, [batch], RECIPE), folder / "q")
    return SimpleNamespace(path=folder / "q", model=model, reference=reference, batch=batch)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two checkpoints of each kind. The twin has other weights, and so gives other answers."""
    kinds = {"llama": llama, "bart": ZOO["bart"][0]}
    return {
        name + suffix: checkpoint(tmp_path_factory.mktemp(name), build, seed)
        for name, build in kinds.items()
        for seed, suffix in enumerate(("", "-twin"))
    }


@pytest.fixture
def generate(cli):
    return lambda made, *flags: cli(
        "generate", made.path, "--prompt", PROMPT, "--max-new-tokens", 8, *flags
    )


@pytest.fixture
def unchecked(monkeypatch):
    """The checks of a graph take most of an export's time, and other tests cover them."""
    monkeypatch.setattr("ptq.export.onnx.writing.verify_file", lambda *_, **__: Verdict(()))


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_both_answers_are_those_of_transformers(name, made, generate):
    own, twin = made[name], made[f"{name}-twin"]
    result = generate(own, "--json").json
    assert result["quantized"]["token_ids"] == answer(own.model)
    assert result["float"]["token_ids"] == answer(own.reference)

    other = ("--model", twin.path.with_name("float"))
    ours, theirs = answer(own.model), answer(twin.reference)
    index = next(i for i, pair in enumerate(zip(ours, theirs, strict=True)) if len(set(pair)) > 1)
    words = [models.VOCABULARY[each[index]] for each in (ours, theirs)]
    out = generate(own, *other).out
    assert (
        f"differ at token {index + 1}" in out
        and "{!r} in place of float's {!r}".format(*words) in out
    )
    assert models.tokenizer().decode(ours, skip_special_tokens=True) in out


@pytest.mark.parametrize(
    ("name", "options", "room"),
    [
        ("llama", {"shapes": {"input_ids": (2, 10)}}, 6),
        (
            "llama",
            {"shapes": {"input_ids": (1, 2), "attention_mask": (1, 11)}, "with_past": True},
            7,
        ),
        ("bart", {"shapes": {"input_ids": (1, 9), "decoder_input_ids": (1, 6)}}, 6),
    ],
)
def test_a_file_of_fixed_shapes_answers(name, options, room, made, generate, tmp_path, unchecked):
    twin, file = made[f"{name}-twin"], tmp_path / "m.onnx"
    ptq.export_onnx(twin.model, twin.batch, file, **options)
    result = generate(made[name], "--exported", file, "--json")
    assert result.json["quantized"]["token_ids"] == answer(twin.model, room)
    assert answer(twin.model, room) != answer(made[name].model, room)
    assert f"leave room for only {room} of 8" in result.err
    assert_refused(generate(twin, "--exported", file, "--prompt", "kab " * 12), "takes at most")
    other = made["bart" if name == "llama" else "llama"]
    assert_refused(generate(other, "--exported", file), "not an export of this checkpoint's model")


def test_a_compressed_tensors_folder_answers(made, generate, cli, tmp_path):
    own, twin, folder = made["llama"], made["llama-twin"], tmp_path / "export"
    assert cli("export", twin.path, "--target", "vllm", "--out", folder).code == 0
    result = generate(own, "--exported", folder, "--json")
    assert result.json["quantized"]["token_ids"] == answer(twin.model) != answer(own.model)
    assert_refused(generate(made["bart"], "--exported", folder), "its model_type is llama")


@pytest.mark.parametrize("typed", ["kab", ", kab"])
def test_a_prompt_has_one_start_token(typed):
    tokenizer = models.tokenizer()  # its comma stands for BOS
    with_start = TemplateProcessing(single=", $A", special_tokens=[(",", 2)])
    tokenizer.backend_tokenizer.post_processor = with_start
    assert prompt_ids(typed, tokenizer)[0].tolist() == [[2, 4]]
    tokenizer.chat_template = ", {{ messages[0].content }}{{ ' lof' if add_generation_prompt }}"
    ids, templated = prompt_ids(typed, tokenizer)
    assert (ids.tolist(), templated) == ([[2, 4, 16]], True)


def test_without_the_float_model_it_answers_alone_and_stops_at_its_end(generate, tmp_path):
    own = checkpoint(tmp_path, llama, seed=2)
    shutil.rmtree(tmp_path / "float")
    expected = answer(own.model, 3)
    hf.GenerationConfig(eos_token_id=expected[-1], repetition_penalty=1.5).save_pretrained(own.path)
    result = generate(own, "--json")
    assert (result.json["float"], result.json["quantized"]["ended"]) == (None, True)
    assert result.json["quantized"]["token_ids"] == expected
    assert "no float answer to compare with" in result.err
    assert_refused(generate(own, "--model", tmp_path / "float"), "does not exist")


def test_limits_and_refusals(made, generate, tmp_path):
    own = made["llama"]
    result = generate(own, "--prompt", "kab " * 63, "--json")
    assert len(result.json["quantized"]["token_ids"]) == 2 and "only 2 of 8" in result.err
    for flags, message in (
        (("--prompt", " \n"), "--prompt is empty"),
        (("--prompt", "kab " * 65), "65 tokens, past the model's limit of 64"),
        (("--exported", tmp_path / "none"), "does not exist"),
        (("--exported", own.path), "neither a compressed-tensors export nor an Optimum one"),
        (("--exported", own.path / "config.json"), "not an ONNX file"),
    ):
        assert_refused(generate(own, *flags), message)
    assert_refused(generate(checkpoint(tmp_path, models.bert)), "does not answer a text")
