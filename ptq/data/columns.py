"""Finding the column that holds the text, images or sound, and the one that holds the labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from ptq.data.delimited import TEXT_NAMES, is_prose, plain
from ptq.data.rows import Row
from ptq.data.sampling import DataOptions
from ptq.errors import PtqError, listing

_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "context"),
    ("text", "text_pair"),
    ("text1", "text2"),
)
_PREVIEW_ROWS = 50


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value)


def _is_encoded(value: Any) -> bool:
    """Whether the value is a PIL image, or a data set's `{"bytes": ...}` image or sound."""
    return hasattr(value, "convert") or (isinstance(value, Mapping) and "bytes" in value)


# For each kind of input: the usual column names, a test that each value must pass, and a test that
# recognizes such a column by its values when no name matches.
_KINDS: dict[str, tuple[Sequence[str], Callable[[Any], bool], Callable[[Any], bool]]] = {
    "text": (
        (*TEXT_NAMES, "messages", "conversations", "conversation"),
        lambda value: isinstance(value, str) or _is_chat(value),
        lambda value: is_prose(value) or (_is_chat(value) and bool(value)),
    ),
    "images": (("image", "img"), _is_encoded, _is_encoded),
    "audio": (("audio",), _is_encoded, _is_encoded),
}


def values(
    rows: Iterator[Row], kind: str, options: DataOptions, data: str
) -> Iterator[tuple[Any, Any]]:
    """Yield (value, label) for each row whose input is not empty.

    The value is a tuple for a pair of texts. The label is None unless labels were asked for and the
    row has one.
    """
    preview = list(islice(rows, _PREVIEW_ROWS))
    if not preview:
        return
    names = list(dict.fromkeys(name for row in preview for name in row))
    label = _label_column(names, options.label_column, data)
    columns = _columns(preview, [n for n in names if n != label], kind, options.column, data)
    for number, row in enumerate(chain(preview, rows), start=1):
        found = [_cell(row, name, kind, f"{data}, row {number}") for name in columns]
        if all(cell is not None for cell in found):
            value = found[0] if len(found) == 1 else tuple(found)
            yield value, row.get(label) if options.labelled and label else None


def _cell(row: Row, name: str, kind: str, where: str) -> Any:
    if name not in row:
        raise PtqError(f"{where}: there is no {name!r}")
    value = row[name]
    if value is not None and not _KINDS[kind][1](value):
        raise PtqError(
            f"{where}: {name!r} holds {type(value).__name__}, not {kind}. "
            "Choose the column with --column."
        )
    return (value.strip() if isinstance(value, str) else value) or None


def _named(names: Sequence[str], column: str, data: str) -> str:
    found = [column] if column in names else [n for n in names if plain(n) == plain(column)]
    if len(found) != 1:
        raise PtqError(f"{data} has no column {column!r}. Its columns: {listing(names, 20)}")
    return found[0]


def _label_column(names: Sequence[str], column: str | None, data: str) -> str | None:
    if column is not None:
        return _named(names, column, data)
    return next((name for name in names if plain(name) in ("label", "labels")), None)


def _columns(
    rows: list[Row], names: list[str], kind: str, column: str | None, data: str
) -> list[str]:
    """Choose the input's column, or two for pairs of texts: by --column, by name, or by content."""
    if column is not None:
        wanted = [column] if column in names else column.split(",")
        if len(wanted) > (2 if kind == "text" else 1):
            raise PtqError(f"--column names one column, or two for pairs of texts; got {column!r}")
        return [_named(names, name, data) for name in wanted]
    usual, _, marks = _KINDS[kind]
    for pair in _PAIRS if kind == "text" else ():
        if set(pair) <= set(map(plain, names)):
            return [_named(names, name, data) for name in pair]
    fitting = [name for name in names if any(marks(row.get(name)) for row in rows)]
    chats = [name for name in fitting if plain(name) == "messages"]
    found = chats or [name for name in names if plain(name) in usual] or fitting
    if len(found) != 1:
        raise PtqError(
            f"cannot tell which column of {data} holds the {kind}. "
            f"Choose one with --column: {listing(found or names, 20)}"
        )
    return found
