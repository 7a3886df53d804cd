import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from ptq import PtqError
from ptq.data.samples import read_samples
from ptq.data.sampling import DataOptions
from tests import models

ROWS = ["kab lod", '" mig " nut , pel', "ros kad mif"]
BERT, LLAMA, RESNET, TOKENIZER = models.bert(), models.llama(), models.resnet(), models.tokenizer()


def read(path, model=BERT, count=100, **options):
    processor = models.image_processor if model is RESNET else lambda: TOKENIZER
    return read_samples(
        model, processor, DataOptions(str(path), **{"shuffle": False} | options), count
    )


def texts(samples):
    return [" ".join(TOKENIZER.convert_ids_to_tokens(s["input_ids"])) for s in samples.items]


QUOTED = 'kab lod,1\n""" mig "" nut , pel",0\nros kad mif,1\n'
FILES = {
    "plain.txt": "\n\n".join(ROWS),
    "plain.csv": "text,label\n" + QUOTED,
    "capital.CSV": " Text ,label\n\n,\n" + QUOTED,
    "titled.csv": "Reviews of May, cleaned\n\ntext,label\n" + QUOTED,
    "unusual.csv": "review,stars\n" + QUOTED,
    "semicolons.csv": 'id;text\n1;kab lod\n2;""" mig "" nut , pel"\n3;"ros\nkad mif"\n',
    "glue.tsv": "sentence\tlabel\n" + "".join(f"{row}\t1\n" for row in ROWS),
    "excel.tsv": 'label\tsentence\n1\tkab lod\n0\t""" mig "" nut , pel"\n1\t"ros\nkad mif"\n',
    "rows.jsonl": "\n\n".join(json.dumps({"id": "a", "text": row}) for row in [*ROWS, None, " "]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_text_as_people_save_it(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    assert texts(read(tmp_path / name)) == ROWS


def test_a_lone_quote_in_a_tsv_is_text(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n" kab\t1\nlod\t0\nmig "\t1\n')
    assert texts(read(tmp_path / "a.tsv")) == ['" kab', "lod", 'mig "']


def test_parquet_and_a_data_set_with_splits(tmp_path):
    (tmp_path / "set").mkdir()
    pq.write_table(pa.table({"label": [0, 1, 0], "text": ROWS}), tmp_path / "set" / "train.parquet")
    pq.write_table(pa.table({"label": [0], "text": ["kab"]}), tmp_path / "set" / "test.parquet")
    assert texts(read(tmp_path / "set" / "train.parquet")) == texts(read(tmp_path / "set")) == ROWS
    assert texts(read(f"{tmp_path / 'set'}::test")) == ["kab"]
    with pytest.raises(PtqError, match="choose a split"):
        read(f"{tmp_path / 'set'}::dev")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "is empty"),
        ("a.csv", b"text,label\n", "is empty"),
        ("a.txt", b"caf\x81", "not text in UTF-8"),
        ("a.txt", "kab".encode("utf-16-le"), "UTF-16"),
        ("a.csv", b"question,answer\nkab,lod\n", "--column: question, answer"),
        ("a.csv", b"text,label\nkab, lod,1\n", "line 2: 3 fields"),
        ("a.csv", b'text,label\n"kab,1\nlod,0\n', "line 2: badly quoted"),
        ("a.tsv", b"kab lod mig nut\t1\nros\t0\n", "cannot find the header"),
        ("a.jsonl", b'{"text": "kab"}\n{"text": \n', "line 2"),
        ("a.jsonl", b'{"text": "kab"}\n{"txet": "lod"}\n', "row 2: there is no 'text'"),
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.xlsx", b"PK", "files that end in"),
        ("a.npz", b"PK", "cannot read"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PtqError, match=message):
        read(tmp_path / name)


def test_column_settles_an_ambiguity(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nkab,lod\n")
    assert texts(read(tmp_path / "a.csv", column="Answer")) == ["lod"]
    with pytest.raises(PtqError, match="no column 'reply'"):
        read(tmp_path / "a.csv", column="reply")


def test_a_language_model_gets_windows_of_the_whole_text(folders):
    ids = TOKENIZER(folders.text.read_text())["input_ids"]
    first = read(folders.text, LLAMA, count=4, seq_len=10)
    assert torch.cat([s["input_ids"] for s in first.items]).tolist() == ids[:40]
    assert len(read(folders.text, LLAMA, count=1).items[0]["input_ids"]) == 64
    assert read(folders.text, LLAMA, count=1000).tokens() == len(ids)
    with pytest.raises(PtqError, match="limit of 64"):
        read(folders.text, LLAMA, seq_len=65)


@pytest.mark.parametrize("model", [BERT, LLAMA], ids=["rows", "windows"])
def test_samples_are_drawn_across_the_data_by_the_seed(tmp_path, model):
    (tmp_path / "a.txt").write_text(
        "".join(f"{word} " * 8 + "\n" for word in models.WORDS for _ in range(20))
    )
    a, again, b = (
        texts(read(tmp_path / "a.txt", model, 20, seq_len=8, shuffle=True, seed=s))
        for s in (0, 0, 1)
    )
    assert a == again != b
    assert len({text[:2] for text in a}) >= 4


def test_rows_are_padded_on_the_right(tmp_path):
    (tmp_path / "a.txt").write_text("kab\nkab kad\nkab")
    batches = read(tmp_path / "a.txt", batch_size=2).batches(BERT)
    assert [b.kwargs["attention_mask"].tolist() for b in batches] == [[[1, 0], [1, 1]], [[1]]]


def test_images_of_any_mode_and_orientation(tmp_path):
    grey = Image.fromarray(np.tile(np.arange(0, 240, 6, dtype=np.uint8), (40, 1)))
    (tmp_path / "class").mkdir()
    grey.convert("RGB").save(tmp_path / "a.png")
    grey.save(tmp_path / "class" / "grey.JPG", quality=100)
    grey.convert("RGBA").save(tmp_path / "rgba.png")
    grey.convert("CMYK").save(tmp_path / "cmyk.jpeg", quality=100)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.rotate(90).save(tmp_path / "turned.jpg", exif=exif, quality=100)
    for stray in ("Thumbs.db", "._a.png", "metadata.csv"):
        (tmp_path / stray).write_text("file_name\n")
    with pytest.warns(UserWarning, match="skipped 1 files"):
        pixels = read(tmp_path, RESNET).batches(RESNET)[0].kwargs["pixel_values"]
    torch.testing.assert_close(pixels, pixels[:1].expand(6, 3, 32, 32), rtol=0, atol=0.03)


def test_a_corrupt_image_is_named_and_the_wrong_kind_of_data_is_refused(tmp_path, folders):
    (tmp_path / "broken.png").write_text("not a picture")
    with pytest.raises(PtqError, match=r"broken\.png"):
        read(tmp_path, RESNET)
    with pytest.raises(PtqError, match="takes text"):
        read(tmp_path, BERT)
    with pytest.raises(PtqError, match="takes images"):
        read(folders.text, RESNET)


def test_files_of_tensors(tmp_path):
    model, x = models.mlp(), torch.randn(5, 12)
    save_file({"anything": x}, tmp_path / "a.safetensors")
    np.save(tmp_path / "a.npy", x.double().numpy())
    np.savez(tmp_path / "a.npz", x.numpy())
    torch.save(x, tmp_path / "a.pt")
    for path in tmp_path.iterdir():
        assert torch.equal(read(path, model).batches(model)[0].args[0], x)
    save_file({"x": x, "y": torch.zeros(5)}, tmp_path / "pair.safetensors")
    with pytest.raises(PtqError, match="forward takes input"):
        read(tmp_path / "pair.safetensors", model)
    assert torch.equal(
        read(tmp_path / "pair.safetensors", model, column="x").batches(model)[0].args[0], x
    )
    torch.save(nn.Linear(1, 1), tmp_path / "pickled.pt")
    with pytest.raises(PtqError, match="nothing else"):
        read(tmp_path / "pickled.pt", model)


def test_ids_past_the_models_limit_are_refused(tmp_path):
    torch.save({"input_ids": torch.zeros(2, 65, dtype=torch.long)}, tmp_path / "a.pt")
    with pytest.raises(PtqError, match="limit of 64"):
        read(tmp_path / "a.pt", LLAMA)
