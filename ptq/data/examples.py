"""A row of a table as examples: what it says, before a tokenizer or a processor has seen it."""

import ast
import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ptq.data.chats import Turn, is_chat, turns_of
from ptq.data.columns import Columns, is_encoded
from ptq.data.rows import Row
from ptq.errors import PtqError, explained
from ptq.text_files import composed

_MEDIA = ("images", "audio")
_SOURCE_KEYS = ("image", "audio", "path", "url", "image_url", "audio_url", "input_audio")


@dataclass(frozen=True)
class Example:
    texts: tuple[str, ...] = ()
    """One text or a pair. Beside a picture or a sound, it is the caption or the transcript."""
    turns: tuple[Turn, ...] = ()
    """A chat, or an instruction with its answer, in place of `texts`."""
    tools: Any = None
    images: tuple[Any, ...] = ()
    """Each a path, a PIL image, or a data set's `{"bytes": ...}`."""
    audio: tuple[Any, ...] = ()
    """Each a path, or a data set's `{"bytes": ...}`."""
    label: Any = None
    words: tuple[str, ...] = ()
    """The text's words, if the table has split it."""

    @property
    def media(self) -> tuple[Any, ...]:
        return (*self.images, *self.audio)


def examples_of(row: Row, columns: Columns, folder: Path, where: str) -> Iterator[Example]:
    """None for an empty row, and two for a preference pair. Paths are relative to `folder`."""
    cells = {part: row.get(name) for part, name in columns.items()}
    # With pictures, some rows may have none and some no text.
    for part in ("text", "pair", "prompt", "completion", "chosen", "rejected"):
        if part in columns and columns[part] not in row and not any(map(cells.get, _MEDIA)):
            raise PtqError(f"{where}: there is no {columns[part]!r}")
    media = {
        k: tuple(_medium(each, folder, where) for each in _listed(cells.get(k))) for k in _MEDIA
    }
    base = Example(label=cells.get("label"), images=media["images"], audio=media["audio"])
    if "text" in columns and not is_chat(cells["text"]):
        yield from _of_texts(columns, cells, base, where)
        return
    tools = _parsed(cells.get("tools"), where)
    if tools and columns["tools"].strip().lower() == "functions":  # OpenAI's older format
        tools = [
            each if "function" in each else {"type": "function", "function": each} for each in tools
        ]
    base = replace(base, tools=tools)

    def turns(part: str, role: str) -> list[Turn]:
        value = cells.get(part)
        if not (value is None or isinstance(value, str) or is_chat(value) or value == []):
            raise _not_text(where, columns[part], value)
        return turns_of(value, role, where)

    start = turns("system", "system") + _history(cells.get("history"), where)
    prompt = turns("text", "user") + turns("prompt", "user")
    if prompt and (context := turns("context", "user")):
        both = f"{prompt[-1]['content']}\n\n{context[0]['content']}"
        prompt[-1] = {"role": prompt[-1]["role"], "content": both}
    answers = [part for part in ("chosen", "rejected", "completion") if part in columns][:2]
    for answer in [turns(part, "assistant") for part in answers] or [[]]:
        repeats_prompt = len(answer) > 1 and answer[0]["role"] != "assistant"
        chat = [*start, *([] if repeats_prompt else prompt), *answer]
        if chat or base.media:
            yield _with_named_media(replace(base, turns=tuple(chat)), folder, where)


def _of_texts(
    columns: Columns, cells: Mapping[str, Any], base: Example, where: str
) -> Iterator[Example]:
    texts, words = [], list[str]()
    for part in (part for part in ("text", "pair") if part in columns):
        value: Any = cells[part]
        if columns[part].strip().lower() in ("tokens", "words"):
            value = as_list(value, where)
        if isinstance(value, list) and all(isinstance(word, str) for word in value):
            if base.media:  # the list holds alternative captions
                value = value[0] if value else None
            else:
                words = list(map(composed, value))
                value = " ".join(words)
        if not (value is None or isinstance(value, str)):
            raise _not_text(where, columns[part], value)
        texts.append(composed(value or "").strip())
    if all(texts) or base.media:
        given = tuple(filter(None, texts))
        yield replace(base, texts=given, words=tuple(words))


def as_list(cell: Any, where: str) -> Any:
    """In a CSV, a list is written as Python or JSON prints it, or with spaces between its items."""
    if not isinstance(cell, str):
        return cell
    if not (cell.strip().startswith("[") and cell.strip().endswith("]") and "," in cell):
        return cell.split()
    with explained(f"{where}: cannot read a list"):
        return ast.literal_eval(cell.strip())


def _listed(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list) else [value]) if each]


def _parsed(cell: Any, where: str) -> Any:
    """Tables often hold nested values as JSON text."""
    if not isinstance(cell, str):
        return cell or None
    with explained(f"{where}: its tools or history are not valid JSON"):
        return json.loads(cell) if cell.strip() else None


def _history(cell: Any, where: str) -> list[Turn]:
    """Earlier messages, or Alpaca's pairs of a question and its answer."""
    history = _parsed(cell, where) or []
    if not is_chat(history):
        with explained(f"{where}: its history is not a list of pairs"):
            history = [{"user": question, "assistant": answer} for question, answer in history]
    return turns_of(history, "user", where)


def _with_named_media(example: Example, folder: Path, where: str) -> Example:
    """Move the pictures and sounds in messages to the example, and leave a mark in their place."""
    named: dict[str, list[Any]] = {"image": [], "audio": []}
    turns = []
    for turn in example.turns:
        parts = []
        for part in turn["content"] if isinstance(turn["content"], list) else ():
            if isinstance(part, Mapping) and "text" not in part:
                described = str(part.get("type") or next(iter(part), ""))
                if (kind := next((kind for kind in named if kind in described), None)) is None:
                    raise PtqError(
                        f"{where}: a message holds a {described!r}, which ptq cannot read"
                    )
                source = next(filter(None, map(part.get, _SOURCE_KEYS)), None)
                source = source.get("url", source) if isinstance(source, Mapping) else source
                named[kind] += [_medium(source, folder, where)] if source else []
                part = {"type": kind}
            parts.append(part)
        turns.append(turn | {"content": parts} if parts else turn)
    images, audio = tuple(named["image"]) or example.images, tuple(named["audio"]) or example.audio
    return replace(example, turns=tuple(turns), images=images, audio=audio)


def _medium(value: Any, folder: Path, where: str) -> Any:
    if isinstance(value, Mapping) and not value.get("bytes") and value.get("path"):
        value = value["path"]
    inline = value.get("data") if isinstance(value, Mapping) else None  # as OpenAI's input_audio
    if isinstance(value, str) and value.startswith("data:"):
        inline = value.partition(",")[2]
    if inline:
        with explained(f"{where}: a picture or a sound is not valid base64"):
            return {"bytes": base64.b64decode(inline)}
    if is_encoded(value) or isinstance(value, Path):
        return value
    if not isinstance(value, str):
        raise PtqError(f"{where}: a {type(value).__name__} is no picture, sound or file name")
    if "://" in value.removeprefix("file://"):
        raise PtqError(f"{where} gives a URL, and ptq reads only files. Download it first.")
    return folder / value.removeprefix("file://").strip().replace("\\", "/")


def _not_text(where: str, name: str, value: Any) -> PtqError:
    kind = type(value).__name__
    return PtqError(f"{where}: {name!r} holds {kind}, not text. Choose the column with --column.")
