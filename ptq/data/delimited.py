"""The rows of a CSV or TSV file, however a spreadsheet or a script has written it."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from ptq.data.names import is_prose, names_sought, plain
from ptq.data.streams import suffix_of
from ptq.errors import PtqError
from ptq.text_files import open_text

_FENCE = "```"  # around a table that was pasted from Markdown
_REMARK = re.compile(r"```.*|# [^,;|\t]*|sep=.?")  # the last tells Excel the delimiter
_PREVIEW_LINES, _MOST_TITLE_LINES = 50, 10
_MOST_LINES_IN_A_FIELD = 1000


def delimited_rows(path: Path, encoding: str, column: str | None) -> Iterator[dict[str, str]]:
    """Yield every row by column name. A line may be inside a quoted field, so none is skipped."""
    csv.field_size_limit(2**31 - 1)
    with open_text(path, encoding) as file:
        head = list(islice(file, _PREVIEW_LINES))
        start, delimiter = _find_header(head, path, column)
        header = None
        closing = [_FENCE] if any(line.startswith(_FENCE) for line in head[:start]) else None
        for number, cells in _split(chain(head[start:], file), delimiter, path, start):
            if not any(map(str.strip, cells)) or cells in (header, closing):
                continue
            if header is None:
                header = cells
                names = [plain(name) for name in header if name.strip()]
                if len(set(names)) < len(names):
                    raise PtqError(f"{path}, line {number}: two columns have the same name")
            elif any(map(str.strip, cells[len(header) :])):
                raise PtqError(
                    f"{path}, line {number}: {len(cells)} fields under a header of {len(header)}. "
                    f"Put text that contains {delimiter!r} in double quotes."
                )
            else:
                yield dict(zip(header, cells + [""] * len(header), strict=False))


def _find_header(lines: Sequence[str], path: Path, column: str | None) -> tuple[int, str]:
    """The header's line index, and the delimiter.

    The header is the first line that has a short name for every column. A later such line beats it
    if it follows a blank line, or if it has a sought name that the user gave or that heads prose.
    """
    delimiters = "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|"
    tables = {delimiter: _records(lines, delimiter) for delimiter in delimiters}
    if not all(tables.values()):
        return 0, delimiters[0]
    widths = {d: median_high(len(each.cells) for each in table) for d, table in tables.items()}
    sought, found = names_sought(column), list[tuple[bool, bool, int, int, str]]()
    for delimiter, table in tables.items():
        rows, width = [record.cells for record in table], widths[delimiter]
        named = [at for at, row in enumerate(rows[:_MOST_TITLE_LINES]) if _are_names(row, width)]
        for at in named:
            places = [n for n, cell in enumerate(rows[at]) if cell in sought]
            below = [row[n] for row in rows[at + 1 : at + 2] for n in places if row[n:]]
            is_apart = at > 0 and [each.follows_gap for each in table[at : at + 2]] == [True, False]
            heads_prose = at == 1 and any(len(cell.split()) > 3 for cell in below)
            wins = at == named[0] or is_apart or heads_prose or (column and places)
            if wins and (places or width > 1 or max(widths.values()) == 1):
                found.append((not places, not is_apart, len(found), table[at].line, delimiter))
        # Beside a sought name, the first line's other names may be long, or numbers.
        values = {cell for row in rows[1:] for cell in row}
        is_short = all(len(cell.split()) <= 3 for cell in rows[0])
        if (own := sought & set(rows[0])) and (is_short or not own & values):
            is_narrow = len(rows[0]) < width
            found.append(
                (is_narrow, True, len(found) + len(lines) * is_narrow, table[0].line, delimiter)
            )
    if not found:
        raise PtqError(
            f"cannot find the header of {path}. Give it a first line that names the columns, with "
            "the text under `text`, or name the text's column with --column."
        )
    return min(found)[-2:]


class _Record(NamedTuple):
    line: int
    cells: list[str]
    follows_gap: bool


def _records(lines: Sequence[str], delimiter: str) -> list[_Record]:
    """The rows of a file's first lines, without blank ones and remarks. One may span lines."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records, start, follows_gap = [], 0, False
    for cells in reader:
        is_gap = not lines[start].strip(' \n",;|\t') or _REMARK.fullmatch(lines[start].strip())
        if not is_gap:
            records.append(_Record(start, list(map(plain, cells)), follows_gap))
        start, follows_gap = reader.line_num, bool(is_gap)
    return records


def _are_names(cells: list[str], width: int) -> bool:
    """The first column may have no name, as pandas' index has none, and so may the last."""
    named = [cell for cell in cells if cell]
    is_full = len(cells) >= width and all(cells[1:-1]) and len(named) >= min(2, width)
    return is_full and all(is_prose(cell) and len(cell.split()) <= 3 for cell in named)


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
