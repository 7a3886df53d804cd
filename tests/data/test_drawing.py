"""The samples stand for the data: for all of its rows, and for what differs between them."""

import base64
import gzip
import json
import warnings
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import transformers as hf

import ptq
from ptq.calibrate.held_out import kept_apart, split_samples
from ptq.commands.opening import sample_reader
from ptq.data import portions, rows
from ptq.data.chats import rendered, turns_of
from ptq.data.samples import read_samples
from ptq.data.sampling import DataOptions
from ptq.execution.batches import as_batch
from ptq.models.loading import ModelOptions
from tests import models
from tests.data.test_data import BERT, LLAMA, read, texts
from tests.data.test_examples import TEMPLATE, read_with, write
from tests.test_architectures import build

SORTED = [f"{word} lod" for word in models.WORDS[:10] for _ in range(2000)]


def tenths(samples):
    """How often each tenth of `SORTED` was drawn."""
    firsts = [text.split()[0] for text in texts(samples)]
    return [firsts.count(word) for word in models.WORDS[:10]]


def save(lines, path):
    frame, name = pd.DataFrame({"text": lines}), path.name.removesuffix(".gz")
    if name.endswith(".parquet"):
        return frame.to_parquet(path, compression=None, use_dictionary=False)
    forms = {
        ".txt": "\n".join(lines),
        ".csv": frame.to_csv(),
        ".json": frame.to_json(orient="records"),
        ".jsonl": frame.to_json(orient="records", lines=True),
    }
    content = forms[Path(name).suffix].encode("utf-16" if "wide" in name else "utf-8")
    return path.write_bytes(gzip.compress(content, 0) if name != path.name else content)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize(
    "name",
    ["a.txt", "a.txt.gz", "wide.txt", "a.csv", "a.json", "a.jsonl", "a.jsonl.gz", "a.parquet"],
)
def test_large_sorted_files_are_drawn_from_all_over(tmp_path, monkeypatch, name, count):
    monkeypatch.setattr(portions, "MOST_BYTES", 20_000)
    monkeypatch.setattr(portions, "_STRETCH", 50)
    for index, lines in enumerate(np.array_split(SORTED, count)):
        save(list(lines), tmp_path / f"{index:02}{name}")
    assert all(15 < n < 75 for n in tenths(read(tmp_path, BERT, 400, shuffle=True)))


def test_rows_that_are_mostly_empty_still_give_enough(tmp_path, monkeypatch):
    monkeypatch.setattr(portions, "MOST_BYTES", 1000)
    monkeypatch.setattr(portions, "_STRETCH", 50)
    save(["kab", *[""] * 99] * 100, tmp_path / "a.jsonl")
    assert len(read(tmp_path / "a.jsonl", BERT, 50, shuffle=True)) == 50


def test_any_token_of_running_text_can_be_drawn(tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(models.WORDS))
    drawn = (
        read(tmp_path / "a.txt", LLAMA, 1, seq_len=16, shuffle=True, seed=s) for s in range(40)
    )
    assert {word for samples in drawn for word in texts(samples)[0].split()} == set(models.WORDS)


@pytest.mark.parametrize("data", ["saved", "files::train"])
def test_a_local_data_set_is_drawn_from_all_over(tmp_path, monkeypatch, data):
    monkeypatch.setattr(rows, "POOL_ROWS", 100)
    datasets.Dataset.from_dict({"text": SORTED}).save_to_disk(tmp_path / "saved")
    (tmp_path / "files").mkdir()
    save(SORTED, tmp_path / "files/train.parquet")
    assert all(15 < n < 75 for n in tenths(read(tmp_path / data, BERT, 400, shuffle=True)))


def test_a_streamed_set_is_drawn_from_across_its_shards(tmp_path, monkeypatch):
    for index, lines in enumerate(np.array_split(SORTED, 100)):
        save(list(lines), tmp_path / f"train-{index:03}.parquet")
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **k: load(str(tmp_path), **k))
    monkeypatch.setattr(rows, "POOL_ROWS", 100)
    assert all(15 < n < 75 for n in tenths(read("ada/sorted", BERT, 400, shuffle=True)))


@pytest.mark.parametrize("orient", ["records", "split", "index", "columns", "values", "table"])
@pytest.mark.parametrize("name", ["text", "review"])
@pytest.mark.parametrize("indent", [None, 2])
def test_every_layout_that_pandas_writes(tmp_path, orient, name, indent):
    frame = pd.DataFrame({name: models.sentences(5), "stars": range(5)}, index=[7, 3, 9, 1, 0])
    for each in (frame, frame[name]):
        each.to_json(tmp_path / "a.json", orient=orient, indent=indent)
        assert texts(read(tmp_path / "a.json")) == models.sentences(5)


@pytest.mark.parametrize(
    ("content", "column", "expected"),
    [
        ({"text": "kab lod", "tags": ["mig", "nut"]}, None, ["kab lod"]),
        ({"text": "kab lod", "tags": [{"name": "mig"}, {"name": "nut"}]}, None, ["kab lod"]),
        ({"body": "kab lod", "tags": ["mig", "nut"]}, "body", ["kab lod"]),
        ({"body": "kab lod", "replies": [{"text": "mig"}]}, "replies", ["mig"]),
        ({"a": {"x": "kab", "y": "lod"}, "b": {"x": "mig", "y": "nut"}}, "x", ["kab", "mig"]),
        ([["kab kad", "lod"], ["mig kad", "nut"]], "1", ["lod", "nut"]),
        ([["kab", "lod"], ["mig"]], None, ["kab lod", "mig"]),
        ([{"from": "bob", "text": "kab"}, {"from": "eve", "text": "lod"}], None, ["kab", "lod"]),
        (
            {"version": 1, "text": ["kab", "lod"], "text_pair": ["mig", "nut"]},
            None,
            ["kab mig", "lod nut"],
        ),
        ({"text": "my corpus", "data": [{"text": "kab"}, {"text": "lod"}]}, None, ["kab", "lod"]),
        ({"article": "kab lod", "items": ["mig", "nut"]}, "article", ["kab lod"]),
        ({"parts": ["kab lod"], "tags": [{"name": "mig"}]}, "parts", ["kab lod"]),
    ],
)
def test_an_ambiguous_document_asks_for_its_column(tmp_path, content, column, expected):
    (path := tmp_path / "a.json").write_text(json.dumps(content))
    if column:
        with pytest.raises(ptq.PtqError, match="--column"):
            read(path)
    assert texts(read(path, column=column)) == expected


def test_a_line_inside_a_quoted_field_is_no_header(tmp_path):
    pd.DataFrame({"story": ["kab lod\n\nmig nut\npel ros"] * 3}).to_csv(
        tmp_path / "a.csv", index=False
    )
    assert texts(read(tmp_path / "a.csv")) == ["kab lod mig nut pel ros"] * 3


def test_a_tools_result_may_be_an_object():
    (turn,) = turns_of([{"role": "tool", "content": {"degrees": 21}}], "user", "")
    assert turn["content"] == '{"degrees": 21}'


def chat(system, said):
    return [{"role": "system", "content": system}, {"role": "user", "content": said}]


@pytest.mark.filterwarnings("ignore:.*its middle is left out")
@pytest.mark.parametrize("seq_len", [None, 24])
@pytest.mark.parametrize("layout", ["system", "dated", "tools", "text", "numbered", "prompt"])
def test_a_long_shared_start_does_not_cut_off_what_differs(tmp_path, layout, seq_len):
    long, sentences = " ".join(["pes"] * 700), models.sentences(9)
    forms = {
        "system": lambda i, said: {"messages": chat(long, said)},
        "dated": lambda i, said: {"messages": chat(f"{models.WORDS[i]} {long}", said)},
        "tools": lambda i, said: {"messages": chat("", said), "tools": [{"name": "pes"}] * 700},
        "text": lambda i, said: {"text": f"{long} {said}"},
        "numbered": lambda i, said: {"text": f"{models.WORDS[i]} {long} {said}"},
        "prompt": lambda i, said: {"prompt": long, "completion": said},
    }
    path = write(tmp_path / "a.jsonl", [forms[layout](*each) for each in enumerate(sentences)])
    tokenizer, model = models.tokenizer(), models.llama(max_position_embeddings=1024)
    tokenizer.chat_template = TEMPLATE
    samples = read_with(tokenizer, path, model, seq_len=seq_len)
    for text, said, batch in zip(
        texts(samples), sentences, samples.scored_batches(model), strict=True
    ):
        assert text.endswith(said)
        assert len(text.split()) <= 24 if seq_len else text.count("pes") >= 700
        assert 0 < batch.kwargs["labels"].sum() <= len(said.split())
    assert "labels" not in samples.batches(model)[0].kwargs


def test_only_the_tokens_after_a_preamble_are_measured():
    reference, (batch,) = models.llama(), models.token_batches(1, 1)
    other, scored = models.llama(), torch.arange(16)[None] >= 10
    p, q = (models.output(m, batch)[scored].double().log_softmax(-1) for m in (reference, other))
    found = ptq.evaluate(other, reference, [batch | {"labels": scored}])
    assert found.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-4)


@pytest.mark.parametrize(("distinct", "held"), [(200, 8), (24, 3), (2, 0)])
def test_held_out_samples_never_repeat_those_used(tmp_path, folders, distinct, held):
    (tmp_path / "a.txt").write_text("\n".join(models.sentences(distinct) * 100))
    model, data = type(BERT).from_pretrained(folders.bert), DataOptions(str(tmp_path / "a.txt"))
    with warnings.catch_warnings(action="ignore"):
        split = split_samples(sample_reader(model, ModelOptions(), data), data, 8, share=8)
    used, others = texts(split.used), texts(split.held_out)
    assert len(used) == 128 and len(set(others)) == held and not set(used) & set(others)


def test_the_functions_hold_out_no_batch_that_they_use():
    a, b, c, d = map(as_batch, models.mlp_batches(4))
    assert kept_apart([a, b], [(a, 0), (c, 1), (d, 2)], 2, 2) == ([a, b], [(c, 1), (d, 2)])
    with pytest.warns(UserWarning, match="repeat"):
        assert kept_apart([a, b, c], [(a, 0), (b, 1), (c, 2)], 1, 8) == ([a, b], [(c, 2)])
    with pytest.raises(ptq.PtqError, match="all different"):
        ptq.tune(models.mlp(), [a] * 8, max_kl=1)


CALL = {"name": "weather", "arguments": '{"town": "Oslo"}'}


@pytest.mark.parametrize(
    "message",
    [
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"type": "function", "function": CALL}],
        },
        {"role": "assistant", "tool_calls": json.dumps([{"function": CALL}])},
        {"role": "assistant", "content": None, "function_call": CALL},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_a_tool_calls_arguments_are_parsed_as_a_server_does(message):
    tokenizer, turns = models.tokenizer(), turns_of([message], "user", "")
    for arguments, expected in (
        ("c.function.arguments | tojson", '{"town": "Oslo"}'),
        ("c.function.arguments.town", "Oslo"),
        ("'>' + c.function.arguments", '>{"town": "Oslo"}'),
    ):
        tokenizer.chat_template = (
            f"{{% for c in messages[0].tool_calls %}}{{{{ {arguments} }}}}{{% endfor %}}"
        )
        assert rendered(turns, None, tokenizer)[0] == expected


def test_tools_and_chats_are_found_wherever_a_table_has_them(tmp_path):
    tokenizer, messages = models.tokenizer(), chat("kas", "kab")
    tokenizer.chat_template = TEMPLATE + "{{ 'nut' if add_generation_prompt }}"
    table = [*[{"messages": messages}] * 60, {"messages": messages, "tools": [{"name": "kag"}]}]
    options = DataOptions(str(write(tmp_path / "a.jsonl", table)), shuffle=False)
    assert (
        texts(read_samples(LLAMA, lambda: tokenizer, options, 99))[-1] == "kag rob kas mig kab nut"
    )
    pd.DataFrame(table[:1]).to_csv(tmp_path / "a.csv")
    assert texts(read_with(tokenizer, tmp_path / "a.csv")) == ["rob kas mig kab nut"]


@pytest.mark.parametrize("saved", ["set", "a.parquet"])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["good", "bad"], [1, 0]),
        (["Bad", "fine"], [0, 1]),
        (["yes", "no"], None),
        (["bad", "fair", "great"], None),
    ],
)
def test_class_labels_go_by_name(tmp_path, recwarn, saved, names, expected):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=names)
    )
    table = datasets.Dataset.from_dict({"text": ["kab", "lod"], "label": [0, 1]}, features)
    (table.save_to_disk if saved == "set" else table.to_parquet)(tmp_path / saved)
    items = read(tmp_path / saved, labelled=True).items
    assert [int(item["labels"]) for item in items if "labels" in item] == (expected or [])
    assert any("no accuracy" in str(each.message) for each in recwarn) == (expected is None)


def test_every_part_of_a_long_recording_is_drawn(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.repeat([0.1, 0.2, 0.3, 0.4], 2500), 100)
    extractor = hf.Wav2Vec2FeatureExtractor(sampling_rate=100, do_normalize=False)
    options = DataOptions(str(tmp_path))
    items = read_samples(build("Wav2Vec2ForCTC"), lambda: extractor, options, 9).items
    levels = sorted(item["input_values"].median().item() for item in items)
    assert levels == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=1e-3)


@pytest.mark.parametrize("layout", ["part", "inline", "column", "folder"])
def test_a_language_model_gets_its_sound(tmp_path, layout):
    tokenizer = models.tokenizer()
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    tower = {
        "d_model": 16,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 16,
    }
    config = hf.Qwen2AudioConfig(
        text_config=models._SMALL | {"model_type": "llama", "vocab_size": len(tokenizer)},
        audio_config=tower | {"num_mel_bins": 8, "max_source_positions": 50},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    model = hf.Qwen2AudioForConditionalGeneration(config).eval()
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(8, chunk_length=1), tokenizer)
    soundfile.write(
        clip := tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, 8000), 16000
    )
    inline = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(clip.read_bytes()).decode()},
    }
    part = inline if layout == "inline" else {"type": "audio", "audio": "a.wav"}
    row = {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "kab"}]}]}
    row = {"audio": "a.wav", "text": "kab"} if layout == "column" else row
    path = tmp_path if layout == "folder" else write(tmp_path / "a.jsonl", [row])
    ptq.quantize(model, read_with(processor, path, model).batches(model), models.recipe())
    assert any(isinstance(module, ptq.QuantConv1d) for module in model.modules())
    if layout in ("part", "inline"):
        with pytest.raises(ptq.PtqError, match="takes only text"):
            read(path, LLAMA)


def test_a_video_is_refused_and_not_dropped(tmp_path):
    row = {"messages": [{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]}
    with pytest.raises(ptq.PtqError, match="'video'"):
        read(write(tmp_path / "a.jsonl", [row]), LLAMA)
