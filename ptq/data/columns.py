"""Choosing the columns of a table that make a sample."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ptq.data.chats import is_chat
from ptq.data.names import TEXT_NAMES, is_prose, plain
from ptq.data.rows import Row
from ptq.data.sampling import DataOptions
from ptq.data.streams import kind_of
from ptq.errors import PtqError, listing, warn

Columns = dict[str, str]
"""The name of the column that plays each part, such as `prompt` or `completion`."""

# The usual names of each part of an instruction row, the likeliest first.
_INSTRUCTION = {
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input", "inputs"),
    "context": ("input", "context"),
    "completion": ("completion", "response", "output", "answer", "solution", "target", "targets"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "tools": ("tools", "functions"),
}
_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "context"),
    ("query", "passage"),
    ("query", "document"),
    ("text", "text_pair"),
    ("text1", "text2"),
)
_TEXTS = (*TEXT_NAMES, "conversations", "conversation", "tokens", "words")
_CAPTIONS = ("transcription", "transcript", "caption", "captions", "text", "sentence")
_MEDIA = {"images": ("image", "img", "images"), "audio": ("audio", "audios")}
_PATHS = ("file_name", "file_names", "file", "path", "image_path", "audio_path", "audio_filepath")
_LABELS = ("label", "labels")
_TAGS = ("ner_tags", "tags", *_LABELS, "pos_tags", "upos")
_ANSWERS = ("answers", "answer")
_WORDS_OF_PROSE = 4


class Wanted(NamedTuple):
    """What a model can make of a row."""

    media: tuple[str, ...] = ()
    """Which of `images` and `audio` it takes."""
    needs_media: bool = False
    """If so, any text is optional: a transcript or a caption."""
    generates: bool = False
    tags_tokens: bool = False
    marks_answers: bool = False


def choose(rows: Sequence[Row], wanted: Wanted, options: DataOptions, data: str) -> Columns:
    """By --column, or else by the columns' names, or else by what the first `rows` hold."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    usual = _TAGS if wanted.tags_tokens else _ANSWERS if wanted.marks_answers else _LABELS
    label = _first(names, usual)
    label = _named(names, options.label_column, data) if options.label_column else label
    asked = [options.column] if options.column in names else (options.column or "").split(",")
    given = [_named(names, name, data) for name in asked if options.column]
    columns = {"label": label} if label else {}
    for kind in wanted.media:
        free = [name for name in names if name not in columns.values()]
        if found := _media_column(rows, free, given, kind, wanted, data):
            columns[kind] = found
    given = [name for name in given if name not in map(columns.get, _MEDIA)]
    rest = [name for name in given or names if given or name not in columns.values()]
    if wanted.needs_media:
        caption = next(iter(given), None) or _first(rest, _CAPTIONS)
        return columns | ({"text": caption} if caption else {})
    columns |= _text_columns(rows, rest, bool(given), wanted, data)
    if not columns.keys() - {"label"}:
        raise _ambiguous(data, "text", rest or names)
    left = [name for name in names if name not in columns.values() and _is_long_text(rows, name)]
    if left and not given:
        used = listing([name for part, name in columns.items() if part != "label"])
        warn(f"{data} also has text in {listing(left)}. Only {used} is read; see --column.")
    return columns


def _text_columns(
    rows: Sequence[Row], names: list[str], given: bool, wanted: Wanted, data: str
) -> Columns:
    if given and len(names) == 1:
        return {"text": names[0]}
    texts = [name for name in names if any(_is_text(row.get(name)) for row in rows)]
    parts = _instruction_columns(rows, names)
    chat_parts = {part: name for part, name in parts.items() if part in ("system", "tools")}
    whole = {"chosen", "rejected"} <= parts.keys() or {"prompt", "completion"} <= parts.keys()
    # Only a model that writes answers takes a question and its answer for one text.
    whole = whole and (
        wanted.generates or plain(parts.get("prompt", "")) not in ("question", "query")
    )
    if given:
        if whole and set(names) == set(parts.values()) and (wanted.generates or len(names) > 2):
            return parts
        if len(names) == 2:
            return dict(zip(("text", "pair"), names, strict=True))
        raise PtqError(
            f"--column names one column, two for pairs of texts, or all the parts of an "
            f"instruction row; got {listing(names)}"
        )
    if messages := _first(texts, ("messages",)):
        return chat_parts | {"text": messages}
    usual = [name for name in names if plain(name) in (*_TEXTS, *_CAPTIONS * bool(wanted.media))]
    if whole and set(usual) <= set(parts.values()):
        return parts
    for pair in _PAIRS:
        if set(pair) <= set(map(plain, names)):
            return {"text": _named(names, pair[0], data), "pair": _named(names, pair[1], data)}
    if wanted.tags_tokens and (words := _first(names, ("tokens", "words"))):
        return {"text": words}
    usual = [name for name in usual if plain(name) not in ("tokens", "words")] or usual
    chats = [name for name in texts if any(is_chat(row.get(name)) for row in rows)]
    found = usual or [name for name in chats if name not in chat_parts.values()] or texts
    if len(found) > 1:
        raise _ambiguous(data, "text", found)
    return (chat_parts if found[0] in chats else {}) | {"text": found[0]} if found else {}


def _instruction_columns(rows: Sequence[Row], names: list[str]) -> Columns:
    parts: Columns = {}
    for part, usual in _INSTRUCTION.items():
        free = [name for name in names if name not in parts.values()]
        if part not in ("history", "tools"):
            free = [name for name in free if all(_may_be_text(row.get(name)) for row in rows)]
        if name := _first(free, usual):
            parts[part] = name
    return parts


def _media_column(
    rows: Sequence[Row], names: list[str], given: list[str], kind: str, wanted: Wanted, data: str
) -> str | None:
    usual = (*_MEDIA[kind], *_PATHS)
    names = [name for name in names if all(_may_be(kind, name, row.get(name)) for row in rows)]
    given = [name for name in given if name in names]
    encoded = [name for name in names if any(is_encoded(row.get(name)) for row in rows)]
    if asked := [name for name in given if name in encoded or plain(name) in usual]:
        return asked[0]
    found = _first(encoded, usual) or _first(names, usual)
    if found is None and len(encoded) != 1 and (encoded or wanted.needs_media):
        if given:
            return given[0]
        raise _ambiguous(data, kind, encoded or names or list(rows[0]))
    return found or next(iter(encoded), None)


def _may_be(kind: str, name: str, cell: Any) -> bool:
    """False if the column's name, or the suffix of the file that it names, is of the other kind."""
    other = next(each for each in _MEDIA if each != kind)
    is_other_file = isinstance(cell, str | Path) and kind_of(Path(cell)) == other
    return not (plain(name) in _MEDIA[other] or is_other_file)


def is_encoded(value: Any) -> bool:
    """Whether the value is a PIL image, or a data set's `{"bytes": ...}` image or sound."""
    return hasattr(value, "convert") or (
        isinstance(value, Mapping) and bool({"bytes", "path"} & value.keys())
    )


def _is_text(value: Any) -> bool:
    return is_prose(value) or is_chat(value)


def _may_be_text(value: Any) -> bool:
    return value is None or value == [] or isinstance(value, str) or is_chat(value)


def _is_long_text(rows: Sequence[Row], name: str) -> bool:
    cells = [row.get(name) for row in rows]
    words = sum(len(str(cell).split()) for cell in filter(is_prose, cells))
    return words >= _WORDS_OF_PROSE * len(rows) or any(map(is_chat, cells))


def _first(names: Sequence[str], usual: Sequence[str]) -> str | None:
    return next((name for word in usual for name in names if plain(name) == word), None)


def _named(names: Sequence[str], column: str, data: str) -> str:
    found = [column] if column in names else [n for n in names if plain(n) == plain(column)]
    if len(found) != 1:
        raise PtqError(f"{data} has no column {column!r}. Its columns: {listing(names, 20)}")
    return found[0]


def _ambiguous(data: str, what: str, names: Sequence[str]) -> PtqError:
    return PtqError(
        f"cannot tell which column of {data} holds the {what}. "
        f"Choose one with --column: {listing(names, 20)}"
    )
