"""The same rows, kept in the ways that people keep them."""

import gzip
import json
from pathlib import Path

import datasets
import pytest
from PIL import Image

from ptq import PtqError
from ptq.data import images, json_rows
from ptq.data.samples import read_samples
from ptq.data.sampling import DataOptions
from tests import models
from tests.data.test_data import LLAMA, RESNET, read, texts

ROWS = models.sentences(6)
RECORDS = [{"id": index, "text": row} for index, row in enumerate(ROWS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.json", json.dumps(RECORDS, indent=1)),
        ("strings.json", json.dumps(ROWS)),
        ("wrapped.json", json.dumps({"version": 1, "data": RECORDS})),
        ("columns.json", json.dumps({"id": list(range(6)), "text": ROWS})),
        ("lines.json", LINES),
        ("a.jsonl", LINES),
        ("a.txt", "\n".join(ROWS)),
        ("a.tsv", "\n".join(["text", *ROWS])),
    ],
)
def test_json_and_gzip(tmp_path, monkeypatch, name, content, zipped):
    monkeypatch.setattr(json_rows, "_CHUNK", 100)
    path = tmp_path / (name + ".gz" * zipped)
    path.write_bytes(gzip.compress(content.encode()) if zipped else content.encode())
    assert texts(read(path)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", json.dumps(RECORDS).encode()[:-9], "not valid JSON"),
        (
            "a.json",
            json.dumps({"train": RECORDS, "test": RECORDS}).encode(),
            "--column: train, test",
        ),
        ("a.txt.gz", gzip.compress(LINES.encode())[:-20], "cannot read"),
        ("a.txt.gz", b"plain", "Not a gzipped file"),
    ],
)
def test_damage_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PtqError, match=message):
        read(tmp_path / name)


def test_folders_globs_and_saved_data_sets(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "README.md").write_text("kab")
    for index, row in enumerate(ROWS):
        (tmp_path / "parts" / f"{index}.txt").write_text(row)
    saved = datasets.Dataset.from_list(RECORDS)
    saved.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=saved.take(1), test=saved).save_to_disk(tmp_path / "splits")
    for data in ("parts", "p*/?.txt", "one", "splits:test", "splits::test"):
        assert texts(read(tmp_path / data)) == ROWS
    assert texts(read(tmp_path / "parts", LLAMA)) == [" ".join(ROWS)]


def test_pairs_and_chats(tmp_path):
    (tmp_path / "nli.csv").write_text("premise,hypothesis,label\nkab,lod mig,1\n")
    assert texts(read(tmp_path / "nli.csv")) == ["kab lod mig"]
    assert texts(read(tmp_path / "nli.csv", column="hypothesis,premise")) == ["lod mig kab"]
    chats = [
        {"messages": [{"role": "user", "content": "kab"}, {"role": "assistant", "content": "lod"}]},
        {"messages": [{"from": "human", "value": "kab"}, {"from": "gpt", "value": "lod"}]},
    ]
    (tmp_path / "chat.json").write_text(json.dumps(chats))
    tokenizer = models.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ 'mig' if m.role == 'user' else 'nut' }} "
        "{{ m.content }} {% endfor %}"
    )
    samples = read_samples(LLAMA, lambda: tokenizer, DataOptions(str(tmp_path / "chat.json")), 9)
    assert texts(samples) == ["mig kab nut lod"] * 2


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MOST_PIXELS", 99)
    Image.new("RGB", (10, 10)).save(Path(tmp_path, "big.png"))
    with pytest.raises(PtqError, match=r"big\.png: it is 10 x 10, and the limit is 99"):
        read(tmp_path, RESNET)
