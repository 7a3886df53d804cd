"""Encodings, headers and splits: files that could be misread without anyone noticing."""

import json

import pytest

from ptq import PtqError, text_files
from ptq.data import portions, rows, streams
from ptq.data.sampling import DataOptions

LONG = "a long and winding film"


def written(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def table(path, **options):
    return list(rows.file_rows(portions.Portion(path), DataOptions(str(path), **options)))


def lines(path, budget=2**30, **options):
    options = DataOptions(str(path), **options)
    (portion,) = portions.portions([path], budget, options)
    return list(portions.lines(portion, streams.encoding_of(path, options), options))


FORMS = {"a.csv": "text\r\n%s\r\n", "a.json": '["%s"]', "a.jsonl": '{"text": "%s"}\n'}


@pytest.mark.parametrize("name", FORMS)
def test_windows_text_is_read_with_a_warning(tmp_path, name):
    text = "le café de Noël coûte 5 € à la gare"
    with pytest.warns(UserWarning, match="read as cp1252"):
        assert table(written(tmp_path, name, (FORMS[name] % text).encode("cp1252"))) == [
            {"text": text}
        ]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["cp1251", "gbk", "utf-16-le"])
def test_other_encodings_are_refused_until_they_are_named(tmp_path, name, encoding):
    text = "Hello there" if encoding == "utf-16-le" else "Это обычный русский текст для пробы"
    path = written(tmp_path, name, (FORMS[name] % text).encode(encoding))
    with pytest.raises(PtqError, match="--encoding"):
        table(path)
    assert table(path, encoding=encoding) == [{"text": text}]


@pytest.mark.parametrize("encoding", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_named(tmp_path, encoding):
    with pytest.raises(PtqError, match=f"--encoding '{encoding}' is not a text encoding"):
        lines(written(tmp_path, "a.txt", "kab"), encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["", "1\t£5\t€6", "ÀÉÎÕÜ çñß", "é😀好 " * 40, "charset=cp1252 é"])
def test_unicode_is_read_however_odd_and_wherever_the_sample_ends(
    tmp_path, monkeypatch, encoding, text
):
    for size in range(40, 64, 4):
        monkeypatch.setattr(text_files, "_SAMPLE_BYTES", size)
        assert "".join(lines(written(tmp_path, f"{size}.txt", text.encode(encoding)))) == text


def test_a_rewritten_file_is_looked_at_again(tmp_path):
    for encoding in ("utf-8", "utf-16"):
        path = written(tmp_path, "a.txt", "café".encode(encoding))
        assert streams.encoding_of(path, DataOptions(str(path))) == encoding


@pytest.mark.filterwarnings("ignore:.*read as cp1252")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_large_file_loses_no_letters(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(portions, "_STRETCH", 100)
    path = written(tmp_path, "a.txt", "un café noir\r\n".encode(encoding) * 1000)
    assert set(lines(path, 2000)) == {"un café noir\n"}


def test_one_long_line_is_cut_between_characters(tmp_path, monkeypatch):
    monkeypatch.setattr(portions, "_STRETCH", 100)
    found = lines(written(tmp_path, "a.txt", "好😀é" * 2000), 2000)
    assert len(found) >= 19 and all(piece in "好😀é" * 20 for piece in found)


@pytest.mark.parametrize("budget", [2000, 2**30])
def test_a_foreign_byte_far_into_a_file_is_an_error(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(portions, "_STRETCH", 100)
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", 100)
    path = written(tmp_path, "a.txt", b"plain\n" * 2000 + b"un caf\xe9 noir\n" * 1000)
    with pytest.raises(PtqError, match=r"not valid UTF-8 text at .*caf\\xe9.*--encoding"):
        lines(path, budget)


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("id,body,type", [f"1,{LONG},image", f"2,{LONG},text", f"3,{LONG},text"]),
        ("body,type", [f"{LONG},text", f"{LONG},image"]),
        ("body,type", ["fine,text", f"{LONG},image"]),
        ("id,body", ["1,question", f"2,{LONG}"]),
        ("body", [LONG, "content", LONG]),
        ("task,body,stars", [f"caption,{LONG},1", f"output,{LONG},2"]),
        ("text,2020", [f"{LONG},1", "text,2"]),
    ],
)
@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_a_cell_that_reads_like_a_name_is_data(tmp_path, header, body, gap):
    found = table(written(tmp_path, "a.csv", gap.join([header, *body])))
    assert found == [dict(zip(header.split(","), row.split(","), strict=True)) for row in body]


@pytest.mark.parametrize("header", ["id,text,stars", "id,review,stars", "id,prompt,completion"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Reviews of May, cleaned\n", ""),
        ("Details,,Values\n", ""),
        ("Document,reviews.xlsx\nRows,2\n\n", ""),
        ("```csv\n", "```\n"),
    ],
)
def test_the_header_is_found_under_a_title(tmp_path, before, header, after):
    content = f"{before}{header}\n" + f"1,{LONG},5\n" * 4 + after
    row = dict(zip(header.split(","), ["1", LONG, "5"], strict=True))
    assert table(written(tmp_path, "a.csv", content)) == [row] * 4


@pytest.mark.parametrize(
    "content",
    ["Source,Bob\ntext,mood\n" + f"{LONG},glad\n" * 3, "Source,Bob\n\ntext,mood\nok,glad"],
)
def test_a_title_as_wide_as_the_table(tmp_path, content):
    assert list(table(written(tmp_path, "a.csv", content))[0]) == ["text", "mood"]


def test_export_details_above_unusual_names(tmp_path):
    path = written(tmp_path, "a.csv", "Source,Bob\nDate,2024-05-01\n\nreview,stars\nok,5\n")
    assert table(path) == [{"review": "ok", "stars": "5"}]


def test_a_table_with_no_header_is_refused_whatever_its_cells_say(tmp_path):
    with pytest.raises(PtqError, match="cannot find the header"):
        table(written(tmp_path, "a.csv", f"1,{LONG},text\n2,{LONG},text\n"))


RECORDS = [{"text": "a, ] // b"}, {"text": "# c,}"}]
ONE_A_LINE = "\n".join(map(json.dumps, RECORDS))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("around", ["%s", "// exported today\n%s", "```json\n%s\n```\n"])
@pytest.mark.parametrize(
    "content",
    [json.dumps(RECORDS), json.dumps(RECORDS, indent=1), ONE_A_LINE, ONE_A_LINE[:-1] + ",}"],
)
def test_json_as_people_paste_it(tmp_path, name, around, content):
    assert table(written(tmp_path, name, around % content)) == RECORDS


@pytest.mark.parametrize("count", [1, 2])
def test_a_line_may_be_a_list_of_turns(tmp_path, count):
    chat = [{"role": "user", "content": "kab"}]
    path = written(tmp_path, "a.jsonl", f"{json.dumps(chat)}\n" * count)
    assert table(path) == [{"text": chat}] * count


@pytest.mark.filterwarnings("ignore:.*several splits")
@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        ("bullet_train/1.png test_tube/1.png", ""),
        ("train/1.png test_tube/1.png", ""),
        ("train/1.png test/1.png cat/1.png", ""),
        ("train.png test.png cat.png", ""),
        ("train_ride.txt test_match.txt", ""),
        ("license_plate_1.jpg license.png licenses/1.png", "LICENSE.txt README.md metadata.csv"),
        ("license_terms.txt readme_first_chapter.txt", "LICENSE-MIT README.en.md licence"),
        ("train/bullet_train/1.png train/test_tube/1.png", "test/bullet_train/1.png"),
        ("train/cat/1.png", "val/cat/1.png extra/cat/1.png"),
        ("train2017/1.png", "val2017/1.png"),
        ("train-clean-100/1/1.wav train-other-500/1/1.wav", "dev-clean/1/1.wav"),
        ("wiki.train.tokens", "wiki.valid.tokens wiki.test.tokens"),
        ("train.tsv", "dev_matched.tsv diagnostic.tsv"),
        ("en/train.json fr/train.json", "en/test.json fr/test.json"),
        ("train-00000-of-00001-9f3c.parquet", "test-00000-of-00001-ab12.parquet"),
    ],
)
def test_only_real_splits_and_licences_are_left_out(tmp_path, read, left_out):
    for name in f"{read} {left_out}".split():
        written(tmp_path, name, "")
    _, files = streams.chosen(streams.expand(str(tmp_path)), list(streams.KINDS), "data")
    assert set(files) == {tmp_path / name for name in read.split()}
