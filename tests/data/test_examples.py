"""What a row becomes: all of its parts, in the model's template, with the right special tokens."""

import json
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from tokenizers.processors import TemplateProcessing

from ptq import PtqError
from ptq.data import images
from ptq.data.chats import rendered, turns_of
from ptq.data.samples import read_samples
from ptq.data.sampling import DataOptions
from tests import models
from tests.data.test_data import BERT, LLAMA, read, texts
from tests.test_architectures import build

# The words for the roles are rob (system), mig (user), nut (assistant) and pet (tool).
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}{% for m in messages %}"
    "{{ {'system': 'rob', 'user': 'mig', 'assistant': 'nut', 'tool': 'pet'}[m.role] }} "
    "{{ m.content }} {% for call in m.tool_calls or [] %}{{ call.name }} {% endfor %}{% endfor %}"
)
USER, ANSWER = {"role": "user", "content": "kab"}, {"role": "assistant", "content": "lod"}
OTHER = {"role": "assistant", "content": "lof"}
CALL = [USER, {"role": "assistant", "tool_calls": [{"name": "kaf"}]}]
WHOLE_ROWS = [
    ({"prompt": "kab", "completion": " lod"}, ["mig kab nut lod"]),
    ({" Question": "kab", "ANSWER": "lod"}, ["mig kab nut lod"]),
    ({"prompt": [USER], "completion": [ANSWER]}, ["mig kab nut lod"]),
    ({"instruction": "kab", "input": "", "output": "lod"}, ["mig kab nut lod"]),
    ({"instruction": "kab", "input": "kad", "output": "lod"}, ["mig kab kad nut lod"]),
    ({"instruction": "kab", "context": "kad", "response": "lod"}, ["mig kab kad nut lod"]),
    (
        {"system": "kas", "instruction": "kab", "output": "lod", "history": [["kad", "lof"]]},
        ["rob kas mig kad nut lof mig kab nut lod"],
    ),
    ({"prompt": "kab", "chosen": "lod", "rejected": "lof"}, ["mig kab nut lod", "mig kab nut lof"]),
    (
        {"prompt": "kab", "chosen": [USER, ANSWER], "rejected": [USER, OTHER]},
        ["mig kab nut lod", "mig kab nut lof"],
    ),
    ({"messages": [USER, ANSWER]}, ["mig kab nut lod"]),
    (
        {"conversations": [{"from": "human", "value": "kab"}, {"from": "gpt", "value": "lod"}]},
        ["mig kab nut lod"],
    ),
    (
        {"dialog": [{"speaker": "User", "text": "kab"}, {"speaker": "Bot", "text": "lod"}]},
        ["mig kab nut lod"],
    ),
    (
        {"messages": [*CALL, {"role": "tool", "content": "lod"}], "tools": [{"name": "kag"}]},
        ["kag mig kab nut kaf pet lod"],
    ),
]


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def read_with(tokenizer, path, model=LLAMA, **options):
    options = DataOptions(str(path), shuffle=False, **options)
    return read_samples(model, lambda: tokenizer, options, 9)


@pytest.mark.parametrize(("row", "expected"), WHOLE_ROWS)
def test_whole_rows_go_through_the_template(tmp_path, row, expected):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = TEMPLATE
    assert texts(read_with(tokenizer, write(tmp_path / "a.jsonl", [row]))) == expected


def test_parquet_fills_the_keys_that_a_message_lacks(tmp_path):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = TEMPLATE
    path = write(tmp_path / "a.parquet", [{"messages": CALL}])
    assert texts(read_with(tokenizer, path)) == ["mig kab nut kaf"]


def test_without_a_template_the_parts_follow_each_other(tmp_path):
    (tmp_path / "a.csv").write_text("instruction,input,output\nkab,kad,lod\nmig,,nut\n")
    assert texts(read(tmp_path / "a.csv", LLAMA)) == ["kab kad lod", "mig nut"]
    assert texts(read(tmp_path / "a.csv", LLAMA, column="output")) == ["lod", "nut"]


def test_an_encoder_decoder_gets_the_answer_in_its_decoder(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "kab kad", "completion": "lod lof"}])
    model = build("T5ForConditionalGeneration")
    samples = read(path, model)
    answer = models.tokenizer()("lod lof")["input_ids"]
    assert texts(samples) == ["kab kad"]
    start = model.generation_config.decoder_start_token_id
    assert samples.items[0]["decoder_input_ids"].tolist() == [start, *answer]


def test_text_that_is_left_out_or_ambiguous_offers_the_flag(tmp_path):
    long = "kab kad kaf kag kal"
    with pytest.raises(PtqError, match=r"--column.*title.*notes"):
        read(write(tmp_path / "a.jsonl", [{"title": long, "notes": long}]))
    with pytest.warns(UserWarning, match=r"also has text in .*notes.*--column"):
        assert texts(read(write(tmp_path / "a.jsonl", [{"text": "lod", "notes": long}]))) == ["lod"]
    with pytest.raises(PtqError, match="needs a role"):
        read(write(tmp_path / "a.jsonl", [{"messages": [{"who": "a", "said": "kab"}]}]))


@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize("content", ["kab lod", "rot kab lod"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_the_start_token_comes_once_if_a_prompt_gets_one(tmp_path, name, content, adds):
    tokenizer, start = models.tokenizer(), models.VOCABULARY.index("rot")
    if adds:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "rot $A", special_tokens=[("rot", start)]
        )
    running = " ".join([content, *["kab lod"] * 20])
    (tmp_path / name).write_text(running if name == "a.txt" else json.dumps({"text": running}))
    found = texts(read_with(tokenizer, tmp_path / name, seq_len=8))
    starts = [text.split().count("rot") for text in found]
    assert starts == ([1] * len(found) if adds else [content.count("rot"), *[0] * (len(found) - 1)])
    assert len(found[0].split()) == 8


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_16_bit_images_are_scaled(tmp_path, suffix):
    Image.fromarray(np.array([[0, 257 * 40, 65535]], np.uint16)).save(tmp_path / f"a{suffix}")
    assert np.asarray(images.opened(tmp_path / f"a{suffix}", "")).tolist() == [[0, 40, 255]]


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_32_bit_images_are_refused(tmp_path, dtype):
    Image.fromarray(np.ones((2, 2), dtype)).save(tmp_path / "a.tif")
    with pytest.raises(PtqError, match=r"a\.tif.*32-bit"):
        images.opened(tmp_path / "a.tif", "")


def test_labels_of_minus_one_and_one_are_ambiguous(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nkab,-1\nlod,1\n")
    with pytest.raises(PtqError, match="-1 and 1"):
        read(tmp_path / "a.csv", BERT, labelled=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"tokens": ["kab", "lod,mig", "nut"], "ner_tags": [1, 0, 1]})),
        ("a.jsonl", json.dumps({"text": "kab lod,mig nut", "tags": "LABEL_1 LABEL_0 LABEL_1"})),
        ("a.csv", "tokens,ner_tags\n\"['kab', 'lod,mig', 'nut']\",\"[1, 0, 1]\"\n"),
    ],
)
def test_a_words_label_goes_on_its_first_token(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    samples = read(tmp_path / name, build("RobertaForTokenClassification"), labelled=True)
    assert texts(samples) == ["kab lod , mig nut"]
    assert samples.items[0]["labels"].tolist() == [1, 0, -100, -100, 1]


def test_too_few_token_labels_are_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"tokens": ["kab", "lod", "nut"], "ner_tags": [1, 0]}])
    with pytest.raises(PtqError, match="3 words and 2 labels"):
        read(path, build("RobertaForTokenClassification"), labelled=True)


def test_labels_however_they_are_spelled(tmp_path):
    spelled = ["1", "+1", "1.0", "1.000e+00", "\uff11", "\u00a0Good", "0e0", "-1.0", ""]
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"kab,{s}\n" for s in spelled))
    found = [int(item["labels"]) for item in read(tmp_path / "a.csv", labelled=True).items]
    assert found == [1, 1, 1, 1, 1, 1, 0, -100, -100]


def test_spaces_around_a_cell_count_only_without_a_template():
    turns = turns_of(" kab:", "user", "") + turns_of(" lod\n", "assistant", "")
    tokenizer = models.tokenizer()
    assert rendered(turns, None, tokenizer) == ("kab: lod", False)
    tokenizer.chat_template = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    assert rendered(turns, None, tokenizer) == ("<kab:><lod>", True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "kab café"),
        ("a.csv", "text\nkab café"),
        ("a.csv", "prompt,completion\nkab,café"),
        ("a.jsonl", '{"messages": [{"role": "User:", "content": "kab café"}]}'),
    ],
)
def test_accents_stored_apart_read_the_same(tmp_path, name, content):
    tokenizer = models.tokenizer()
    tokenizer.add_tokens(["café"])
    (tmp_path / name).write_text(unicodedata.normalize("NFD", content), encoding="utf-8")
    (sample,) = read_with(tokenizer, tmp_path / name).items
    assert tokenizer.convert_ids_to_tokens(sample["input_ids"]) == ["kab", "café"]
