"""One column of a CSV, TSV, JSON Lines or Parquet file, or of a `datasets` data set."""

import csv
import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ptq.errors import PtqError, explained, listing
from ptq.files import open_text

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
_TEXT_NAMES = ("text", "sentence", "content", "prompt", "document")
_IMAGE_NAMES = ("image", "img")
_LABEL_NAMES = ("label", "labels")
_PREVIEW_ROWS = 50
_MOST_LINES_IN_A_FIELD = 1000
# A data set is streamed, and drawing across all of it could take days.
MOST_STREAMED_ROWS = 10_000

Row = Mapping[str, Any]


def read_column(
    data: str,
    column: str | None,
    images: bool,
    at_least: int,
    labelled: bool = False,
    label_column: str | None = None,
) -> Iterator[tuple[Any, Any]]:
    """The non-empty values of the text or image column, streamed, each with its label or None."""
    path = Path(data)
    if not path.is_file():
        rows: Iterator[Row] = islice(_dataset_rows(data), max(MOST_STREAMED_ROWS, at_least))
    elif path.suffix.lower() == ".parquet":
        rows = _parquet_rows(path)
    elif path.suffix.lower() in (".jsonl", ".ndjson"):
        rows = _json_rows(path)
    else:
        rows = _delimited_rows(path, column)
    preview = list(islice(rows, _PREVIEW_ROWS))
    if not preview:
        return
    name = _choose_column(preview, column, images, data)
    label = _choose_labels(preview, label_column, data) if labelled else None
    for number, row in enumerate(chain(preview, rows), start=1):
        if name not in row:
            raise PtqError(f"{data}, row {number}: there is no {name!r}")
        value = row[name]
        if value is not None and not (_is_image(value) if images else isinstance(value, str)):
            raise PtqError(
                f"{data}, row {number}: {name!r} holds {type(value).__name__}, "
                f"not {'an image' if images else 'text'}. Choose the column with --column."
            )
        if value is not None and (images or value.strip()):
            yield value if images else value.strip(), label and row.get(label)


def _is_image(value: Any) -> bool:
    return hasattr(value, "convert") or (isinstance(value, Mapping) and "bytes" in value)


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and any(character.isalpha() for character in value)


def _plain(name: str) -> str:
    return name.strip().lower()


def _choose_column(rows: list[Row], column: str | None, images: bool, data: str) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    if column is not None:
        found = [column] if column in names else [n for n in names if _plain(n) == _plain(column)]
        if len(found) != 1:
            raise PtqError(f"{data} has no column {column!r}. Its columns: {listing(names, 20)}")
        return found[0]
    fits, usual = (_is_image, _IMAGE_NAMES) if images else (_is_prose, _TEXT_NAMES)
    fitting = [name for name in names if any(fits(row.get(name)) for row in rows)]
    found = [name for name in names if _plain(name) in usual] or fitting
    if len(found) != 1:
        raise PtqError(
            f"cannot tell which column of {data} holds the {'images' if images else 'text'}. "
            f"Choose one with --column: {listing(found or names, 20)}"
        )
    return found[0]


def _choose_labels(rows: list[Row], column: str | None, data: str) -> str | None:
    if column is not None:
        return _choose_column(rows, column, False, data)
    return next((name for row in rows for name in row if _plain(name) in _LABEL_NAMES), None)


def _delimited_rows(path: Path, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as file:
        head = list(islice(file, _PREVIEW_ROWS))
        start, delimiter = _find_header(head, path, column)
        lines = chain(head[start:], file)
        header = None
        for number, cells in _split(lines, delimiter, path, start):
            if not any(cell.strip() for cell in cells) or cells == header:
                continue
            if header is None:
                header = cells
                names = [_plain(name) for name in header if name.strip()]
                if len(set(names)) < len(names):
                    raise PtqError(f"{path}, line {number}: two columns have the same name")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise PtqError(
                    f"{path}, line {number}: {len(cells)} fields under a header of {len(header)}. "
                    f"Put text that contains {delimiter!r} in double quotes."
                )
            else:
                yield dict(zip(header, cells + [""] * len(header), strict=False))


def _find_header(lines: Sequence[str], path: Path, column: str | None) -> tuple[int, str]:
    """The header's line index and the delimiter. A title may stand above the header."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    wanted = {_plain(column)} if column else set(_TEXT_NAMES)
    cells = [{d: next(csv.reader([line], delimiter=d), []) for d in delimiters} for line in lines]
    filled = [i for i, line in enumerate(lines) if line.strip(f' \n"{delimiters}')]
    for index in filled[:10]:
        for delimiter in delimiters:
            if wanted & {_plain(cell) for cell in cells[index][delimiter]}:
                return index, delimiter
    if not filled:
        return 0, delimiters[0]
    # No name to go by: the first line that is as wide as most, and looks like a header.
    widths = {d: sorted(len(cells[i][d]) for i in filled)[len(filled) // 2] for d in delimiters}
    delimiter = next((d for d in delimiters if widths[d] > 1), delimiters[0])
    for index in filled:
        names = [cell for cell in cells[index][delimiter] if cell.strip()]
        if len(names) >= min(2, widths[delimiter]):
            if all(_is_prose(name) and len(name.split()) <= 3 for name in names):
                return index, delimiter
            break
    raise PtqError(
        f"cannot find the header of {path}. Give it a first line that names the columns, with "
        "the text under `text`, or name the text's column with --column."
    )


def _split(
    lines: Iterable[str], delimiter: str, path: Path, number: int
) -> Iterator[tuple[int, list[str]]]:
    """Each record's line number and cells. `number` lines came before these."""
    if delimiter == "\t":
        yield from _split_tabs(lines, number)
        return
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    start = number + 1
    try:
        for cells in reader:
            yield start, cells
            start = number + reader.line_num + 1
    except csv.Error as error:
        raise PtqError(f"{path}, line {start}: badly quoted field ({error})") from error


def _split_tabs(lines: Iterable[str], number: int) -> Iterator[tuple[int, list[str]]]:
    """Between tabs, a quote is part of the text (as in GLUE) or quotes a field (as in Excel).

    It quotes a field only if that field closes properly, and it joins lines only if they do not
    already stand as rows on their own.
    """
    stream, ahead, width = iter(lines), deque[str](), None
    while True:
        ahead.extend(islice(stream, _MOST_LINES_IN_A_FIELD - len(ahead)))
        if not ahead:
            return
        plain = ahead[0].rstrip("\n").split("\t")
        width = width or len(plain)
        reader = csv.reader(ahead, delimiter="\t", strict=True)
        try:
            cells, used = next(reader), reader.line_num
        except csv.Error:
            cells, used = plain, 1
        rows_already = all(line.count("\t") + 1 == width for line in islice(ahead, used))
        if used > 1 and (rows_already or len(cells) != width):
            cells, used = plain, 1
        yield number + 1, cells
        number += used
        for _ in range(used):
            ahead.popleft()


def _json_rows(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if line := line.strip().lstrip("\ufeff"):
                with explained(f"{path}, line {number} is not a whole JSON value"):
                    row = json.loads(line)
                yield row if isinstance(row, dict) else {"text": row}


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with explained(f"cannot read {path} as Parquet"), pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=256):
            yield from batch.to_pylist()


def _dataset_rows(data: str) -> Iterator[Row]:
    """Rows of `name[:config][:split]`, streamed."""
    name, config, split = (*data.split(":", 2), "", "")[:3]
    with explained(f"{data!r} is not a file or a folder, and it did not load as a data set"):
        import datasets

        splits = datasets.load_dataset(name, config or None, streaming=True)
        if not split and ("train" in splits or len(splits) == 1):
            split = "train" if "train" in splits else next(iter(splits))
        if split not in splits:
            raise PtqError(
                f"choose a split of {name} as {name}:{config}:SPLIT, from {listing(list(splits))}"
            )
        yield from splits[split]
