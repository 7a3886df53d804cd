"""The rows of a CSV or TSV file, however a spreadsheet or a script has written it."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from statistics import median_high
from typing import Any
from unicodedata import normalize

from ptq.data import streams
from ptq.data.sampling import DataOptions
from ptq.errors import PtqError

TEXT_NAMES = ("text", "sentence", "content", "prompt", "document")
_HEADER_NAMES = {
    *TEXT_NAMES,
    *("sentence1", "premise", "question", "question1", "text1"),
    *("completion", "instruction", "input", "output", "chosen", "rejected"),
    *("file_name", "transcription", "caption", "tokens", "ner_tags"),
}
_FENCE = "```"  # around a table that was pasted from Markdown
_PREVIEW_LINES = 50
_MOST_LINES_IN_A_FIELD = 1000


def is_prose(value: Any) -> bool:
    """Whether the value is a string with at least one letter."""
    return isinstance(value, str) and any(character.isalpha() for character in value)


def plain(name: str) -> str:
    """Normalize a column's name for comparison."""
    return normalize("NFKC", name).strip().lower()


def delimited_rows(path: Path, budget: float, options: DataOptions) -> Iterator[dict[str, str]]:
    """Yield rows by column name, until about `budget` bytes have been read.

    A large file is read from its start and not at random places, because a line in the middle may
    be part of a quoted field.
    """
    csv.field_size_limit(2**31 - 1)
    lines = streams.lines(path, budget, options, may_jump=False)
    head = list(islice(lines, _PREVIEW_LINES))
    start, delimiter = _find_header(head, path, options.column)
    header, read = None, 0
    closing = [_FENCE] if any(line.startswith(_FENCE) for line in head[:start]) else None
    for number, cells in _split(chain(head[start:], lines), delimiter, path, start):
        if not any(cell.strip() for cell in cells) or cells in (header, closing):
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
    wanted = set(map(plain, [column, *column.split(",")])) if column else _HEADER_NAMES
    filled = [i for i, line in enumerate(lines) if line.strip(f' \n"{delimiters}')]
    if not filled:
        return 0, delimiters[0]
    tables = {d: [_plain_cells(lines[i], d) for i in filled] for d in delimiters}
    widths = {d: median_high(map(len, rows)) for d, rows in tables.items()}
    # The rows that have a blank line above them and none below, as a header under a title has.
    apart = {at for at, i in enumerate(filled) if at and i - 1 not in filled and i + 1 in filled}
    for at, delimiter in product(range(min(10, len(filled))), delimiters):
        rows, stands_out = tables[delimiter], at in apart or bool(column)
        if wanted & set(rows[at]) and _heads(rows, at, wanted, widths[delimiter], stands_out):
            return filled[at], delimiter
    # No known name heads a column. Take the first delimiter that splits most lines. The header is
    # then a line set apart above numbers, or else the first line as wide as the table.
    delimiter = next((d for d in delimiters if widths[d] > 1), delimiters[0])
    rows = tables[delimiter]
    spanning = [at for at, row in enumerate(rows) if _spans(row, widths[delimiter])] or [0]
    at = next((at for at in spanning[:10] if at in apart and _tops_numbers(rows, at)), spanning[0])
    if "" in rows[at][1:-1] and any(all(row) and _are_names(row) for row in rows[at + 1 : at + 2]):
        at += 1  # the line with gaps names groups of columns
    if _are_names(rows[at]):
        return filled[at], delimiter
    raise PtqError(
        f"cannot find the header of {path}. Give it a first line that names the columns, with "
        "the text under `text`, or name the text's column with --column."
    )


def _plain_cells(line: str, delimiter: str) -> list[str]:
    return [plain(c) for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _are_names(cells: list[str]) -> bool:
    return all(is_prose(cell) and len(cell.split()) <= 3 for cell in cells if cell)


def _spans(cells: list[str], width: int) -> bool:
    """Whether the line reaches across a table of `width` columns, as a title does not."""
    return len(cells) >= width and sum(map(bool, cells)) >= min(2, width)


def _tops_numbers(rows: list[list[str]], at: int) -> bool:
    """Whether row `at` holds names, and one of its columns holds only whole numbers below it."""
    columns = zip(*rows[at + 1 :], strict=False)
    return _are_names(rows[at]) and any(all(map(str.isdigit, cells)) for cells in columns)


def _heads(rows: list[list[str]], at: int, wanted: set[str], width: int, stands_out: bool) -> bool:
    """Whether row `at`, which holds a wanted name, is the header.

    The name may also be a word in a title, or a value, as `text` is in a column of media types.
    The row `stands_out` if a blank line sets it apart, or if the user gave the name.
    """
    row, below = rows[at], rows[at + 1 :]
    if len(row) < width and any(
        _tops_numbers(below, i) or (wanted & set(later) and _are_names(later))
        for i, later in enumerate(below[:10])
        if _spans(later, width) and all(later[1:])
    ):
        return False
    index = next(i for i, cell in enumerate(row) if cell in wanted)
    values = [r[index] for r in below if len(r) > index and r != row]
    above = [r for r in rows[:at] if len(r) == len(row) and _spans(r, width)]
    if not above:
        return _are_names(row) or row[index] not in values or not _are_names(values)
    # A line above could be the header too, so this one has to differ from the table's rows.
    if _are_names(row) and len(set(row) & {*wanted, "label", "labels"}) > 1:
        return True
    if row[index] in values or any(cell.isdigit() for cell in row):
        return False
    starts_text = _are_names([r[index] for r in above]) and any(v.count(" ") > 2 for v in values)
    return stands_out or starts_text or _tops_numbers(rows, at)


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
