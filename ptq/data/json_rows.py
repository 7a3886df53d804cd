"""The rows of a JSON or JSON Lines file. Either is often named as the other."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from ptq.data import portions
from ptq.data.chats import has_roles, is_chat
from ptq.data.names import KNOWN_NAMES, is_prose, names_sought, plain
from ptq.data.sampling import DataOptions
from ptq.data.streams import suffix_of
from ptq.errors import PtqError, explained, listing
from ptq.text_files import open_text

_CHUNK = 2**20
# People paste JSON with comments and code fences around it, and a comma after its last item.
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```).*\n?)*")
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*")|,\s*(?=[}\]])')
_LISTS_OF_ROWS = ("data", "rows", "records", "examples", "samples", "items")


def json_rows(portion: portions.Portion, encoding: str, options: DataOptions) -> Iterator[Any]:
    path, is_whole = portion.path, portion.share == 1
    with open_text(path, encoding) as file:
        by_line = _has_a_value_on_each_line(file)
    if by_line:
        for number, line in enumerate(portions.lines(portion, encoding, options), start=1):
            if _after_gap(line):
                place = f"line {number}" if is_whole else f"the line {line[:40]!r}"
                yield _as_row(_parsed(line, f"{path}, {place}"))
    else:
        with open_text(path, encoding) as file:
            rows = _rows_of_document(file, path, options.column)
            yield from map(_as_row, portion.thinned(rows, options))


def _as_row(value: Any) -> dict[str, Any]:
    """A list of words or of messages is one text. Any other has columns, named as by pandas."""
    cells = value if isinstance(value, list) and not is_chat(value) else ()
    if not all(isinstance(cell, str) and " " not in cell for cell in cells):
        return {str(place): cell for place, cell in enumerate(value)}
    return value if isinstance(value, dict) else {"text": value}


def _has_a_value_on_each_line(file: TextIO) -> bool:
    lines = (line for line in iter(lambda: file.readline(64 * _CHUNK), "") if _after_gap(line))
    head = list(islice(lines, 2))
    try:
        _parsed("".join(head[:1]), "the first line")
    except PtqError:
        return False
    return len(head) == 2


def _after_gap(text: str) -> str:
    return text[_gap_end(text, 0) :]


def _gap_end(text: str, start: int) -> int:
    return _GAP.match(text, start).end()  # type: ignore[union-attr]


def _parsed(line: str, where: str) -> Any:
    with explained(f"{where} is not a whole JSON value"):
        try:
            return json.loads(line)
        except json.JSONDecodeError:
            return json.loads(_STRING_OR_LAST_COMMA.sub(r"\1", _after_gap(line)))


def _rows_of_document(file: TextIO, path: Path, column: str | None) -> Iterator[Any]:
    text = _after_gap(file.read(_CHUNK))
    is_list = text.startswith("[")
    values = _values(text[is_list:], file, is_list, path)
    head = list(islice(values, 2))
    if not is_list and len(head) == 1 and isinstance(head[0], dict):
        yield from _rows_of_object(head[0], path, column)
    elif is_list and has_roles(head):  # the messages of one chat
        yield [*head, *values]
    else:
        yield from chain(head, values)


def _values(text: str, file: TextIO, in_list: bool, path: Path) -> Iterator[Any]:
    """Yield the values that follow each other from the start of `text`, reading on as needed."""
    decoder, position = json.JSONDecoder(), 0
    with explained(f"{path} is not valid JSON", json.JSONDecodeError):
        while True:
            start, problem = _gap_end(text, position), None
            if in_list and text.startswith("]", start):
                position, in_list = start + 1, False
                continue
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                end, problem = len(text), error
            if end == len(text) and (more := file.read(max(_CHUNK, len(text) - position))):
                text, position = text[position:] + more, 0
            elif problem and (in_list or start < len(text)):
                raise problem
            elif problem:
                return
            else:
                position = end
                yield value


def _rows_of_object(content: dict[str, Any], path: Path, column: str | None) -> list[Any]:
    """The rows of a file that is one object: a table as pandas writes it, or else a document."""
    cells, data = list(content.values()), content.get("data")
    if isinstance(data, list) and content.keys() <= {"columns", "name", "index", "data"}:
        names = list(map(str, content.get("columns", ())))  # orient="split"
        return [dict(zip(names, row, strict=False)) for row in data] if names else data
    if cells and all(isinstance(cell, dict) for cell in cells):
        inner = dict.fromkeys(key for cell in cells for key in cell)
        if _any_sought(content, column) or (_are_numbers(inner) and not _are_numbers(content)):
            return [{name: cell.get(row) for name, cell in content.items()} for row in inner]
        if _any_sought(inner, column) or (_are_numbers(content) and not _are_numbers(inner)):
            return cells
        raise _ambiguous(path, [*islice(content, 10), *islice(inner, 10)])
    if cells and _are_numbers(content):  # a Series
        return cells
    return _rows_of_lists(content, path, column)


def _rows_of_lists(content: dict[str, Any], path: Path, column: str | None) -> list[Any]:
    """An object's lists may be its columns, its rows, or just part of one row, as tags are."""
    lists = {key: v for key, v in content.items() if isinstance(v, list) and v and not has_roles(v)}
    tables = [key for key, rows in lists.items() if isinstance(rows[0], dict)]
    is_line = suffix_of(path) != ".json" and "data" not in lists
    if not lists or is_line or "tokens" in lists or any(map(has_roles, content.values())):
        return [content]
    with_texts = [key for key in tables if _any_sought(lists[key][0], column)]
    if listed := [key for key in with_texts if key in _LISTS_OF_ROWS]:
        with_texts = listed
    elif _any_sought(content.keys() - lists.keys(), column):
        return [content]
    are_alike = not tables and len(set(map(len, lists.values()))) == 1
    if are_alike and (_any_sought(lists, column) or len(lists) == len(content)):
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    for key in (key for key in lists if _any_sought([key], column)):
        if key in tables:  # its name stands for the text of each of its records
            name = _text_key(lists[key][0], path)
            return [row | {key: row.get(name)} for row in lists[key]] if column else lists[key]
        return [{key: cell} for cell in lists[key]]
    candidates = with_texts or tables or list(lists)
    is_alone = not any(_holds_prose(v) for key, v in content.items() if key != candidates[0])
    if len(candidates) == 1 and (column or listed or is_alone or candidates == ["data"]):
        return lists[candidates[0]]
    inner_names = (name for key in tables for name in lists[key][0])
    raise _ambiguous(path, list(dict.fromkeys([*content, *inner_names])))


def _any_sought(keys: Iterable[str], column: str | None) -> bool:
    return bool(names_sought(column) & set(map(plain, keys)))


def _holds_prose(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_prose, value.values() if isinstance(value, dict) else value))
    return is_prose(value) and " " in value


def _text_key(row: dict[str, Any], path: Path) -> str:
    keys = [key for key in row if plain(key) in KNOWN_NAMES] or [k for k in row if is_prose(row[k])]
    if len(keys) != 1:
        raise _ambiguous(path, list(row))
    return keys[0]


def _are_numbers(keys: Iterable[str]) -> bool:
    return all(key.lstrip("-").isdigit() for key in keys)


def _ambiguous(path: Path, keys: list[str]) -> PtqError:
    return PtqError(
        f"cannot tell which key of {path} holds the samples. "
        f"Choose one with --column: {listing(keys, 20)}"
    )
