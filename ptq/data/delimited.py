"""The rows of a CSV or TSV file, however a spreadsheet or a script has written it."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ptq.data import streams
from ptq.data.sampling import DataOptions
from ptq.errors import PtqError

TEXT_NAMES = ("text", "sentence", "content", "prompt", "document")
_HEADER_NAMES = (*TEXT_NAMES, "sentence1", "premise", "question", "question1", "text1")
_PREVIEW_LINES = 50
_MOST_LINES_IN_A_FIELD = 1000


def is_prose(value: Any) -> bool:
    """Whether the value is a string with at least one letter."""
    return isinstance(value, str) and any(character.isalpha() for character in value)


def plain(name: str) -> str:
    """Normalize a column's name for comparison."""
    return name.strip().lower()


def delimited_rows(path: Path, budget: float, column: str | None) -> Iterator[dict[str, str]]:
    """Yield rows by column name, until about `budget` bytes have been read.

    A large file is read from its start and not at random places, because a line in the middle may
    be part of a quoted field.
    """
    csv.field_size_limit(2**31 - 1)
    lines = streams.lines(path, budget, DataOptions(str(path)), may_jump=False)
    head = list(islice(lines, _PREVIEW_LINES))
    start, delimiter = _find_header(head, path, column)
    header, read = None, 0
    for number, cells in _split(chain(head[start:], lines), delimiter, path, start):
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if header is None:
            header = cells
            names = [plain(name) for name in header if name.strip()]
            if len(set(names)) < len(names):
                raise PtqError(f"{path}, line {number}: two columns have the same name")
        elif any(cell.strip() for cell in cells[len(header) :]):
            raise PtqError(
                f"{path}, line {number}: {len(cells)} fields under a header of {len(header)}. "
                f"Put text that contains {delimiter!r} in double quotes."
            )
        else:
            yield dict(zip(header, cells + [""] * len(header), strict=False))
            if (read := read + sum(map(len, cells))) > budget:
                return streams.only_the_start(path, budget)


def _find_header(lines: Sequence[str], path: Path, column: str | None) -> tuple[int, str]:
    """The header's line index and the delimiter. A title may stand above the header."""
    delimiters = "\t,;|" if streams.suffix_of(path) == ".tsv" else ",;\t|"
    wanted = set(map(plain, [column, *column.split(",")])) if column else set(_HEADER_NAMES)
    cells = [{d: next(csv.reader([line], delimiter=d), []) for d in delimiters} for line in lines]
    filled = [i for i, line in enumerate(lines) if line.strip(f' \n"{delimiters}')]
    for index in filled[:10]:
        for delimiter in delimiters:
            if wanted & {plain(cell) for cell in cells[index][delimiter]}:
                return index, delimiter
    if not filled:
        return 0, delimiters[0]
    # No known column name was found. Take the first delimiter that splits most lines. The header is
    # then the first line with several cells (one, for a single column), if they look like names.
    widths = {d: sorted(len(cells[i][d]) for i in filled)[len(filled) // 2] for d in delimiters}
    delimiter = next((d for d in delimiters if widths[d] > 1), delimiters[0])
    for index in filled:
        names = [cell for cell in cells[index][delimiter] if cell.strip()]
        if len(names) >= min(2, widths[delimiter]):
            if all(is_prose(name) and len(name.split()) <= 3 for name in names):
                return index, delimiter
            break
    raise PtqError(
        f"cannot find the header of {path}. Give it a first line that names the columns, with "
        "the text under `text`, or name the text's column with --column."
    )


def _split(
    lines: Iterable[str], delimiter: str, path: Path, number: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's line number and cells. `number` counts the lines before `lines`."""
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
    """Split tab-separated lines, where a quote may be text (GLUE) or enclose a field (Excel).

    A quote encloses a field only if that field closes properly. A quoted field spans several lines
    only if those lines are not already complete rows.
    """
    stream, ahead, width = iter(lines), deque[str](), None
    while True:
        ahead.extend(islice(stream, _MOST_LINES_IN_A_FIELD - len(ahead)))
        if not ahead:
            return
        fields = ahead[0].rstrip("\n").split("\t")
        width = width or len(fields)
        reader = csv.reader(ahead, delimiter="\t", strict=True)
        try:
            cells, used = next(reader), reader.line_num
        except csv.Error:
            cells, used = fields, 1
        rows_already = all(line.count("\t") + 1 == width for line in islice(ahead, used))
        if used > 1 and (rows_already or len(cells) != width):
            cells, used = fields, 1
        yield number + 1, cells
        number += used
        for _ in range(used):
            ahead.popleft()
