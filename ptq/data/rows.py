"""The rows of JSON, JSON Lines and Parquet files, and of `datasets` data sets, streamed."""

import json
import os
import random
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ptq.data import streams
from ptq.data.delimited import delimited_rows
from ptq.data.sampling import DataOptions
from ptq.errors import PtqError, cause, explained, listing
from ptq.text_files import open_text

Row = Mapping[str, Any]
# A data set is streamed, and drawing across all of it could take days.
MOST_STREAMED_ROWS = 10_000
_CHUNK = 2**20
# What may stand between rows: commas, lines of comment, and the code fence of a pasted file.
_REMARKS = ("//", "#", "```")
_GAP = re.compile(r"(?:[\s,]+|(?://|#|```).*\n?)*")
# Python allows a comma after the last item, and JSON does not. One inside a string is text.
_LAST_COMMA = re.compile(r",\s*(?=[}\]])")
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*")|' + _LAST_COMMA.pattern)


def file_rows(path: Path, budget: float, options: DataOptions) -> Iterator[Row]:
    """Yield the rows of a table file, reading about `budget` bytes of it at most."""
    suffix = streams.suffix_of(path)
    if suffix == ".parquet":
        return _parquet_rows(path, budget, options)
    if suffix in (".csv", ".tsv"):
        return delimited_rows(path, budget, options)
    if _is_json_lines(path, options):
        return _json_lines(path, budget, options)
    return map(_as_row, _json_values(path, budget, options))


def _as_row(value: Any) -> Row:
    return value if isinstance(value, dict) else {"text": value}


def _json_lines(path: Path, budget: float, options: DataOptions) -> Iterator[Row]:
    whole = path.stat().st_size <= budget
    for number, line in enumerate(streams.lines(path, budget, options, may_jump=True), start=1):
        line = line.lstrip("\ufeff").strip()
        if line and not line.startswith(_REMARKS):
            if _LAST_COMMA.search(line):
                line = _STRING_OR_LAST_COMMA.sub(r"\1", line)
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                where = f"line {number}" if whole else f"the line {line[:40]!r}"
                raise PtqError(
                    f"{path}, {where} is not a whole JSON value: {cause(error)}"
                ) from error
            yield _as_row(row)


def _after_gap(text: str, position: int = 0) -> int:
    """The first position from `position` on that is not in a gap between rows."""
    return _GAP.match(text, position).end()  # type: ignore[union-attr]


def _is_json_lines(path: Path, options: DataOptions) -> bool:
    """Whether the file has one value on each line. Either kind is often named as the other."""
    with open_text(path, options.encoding) as file:
        head = file.read(2 * _CHUNK)
    first, _, rest = head[_after_gap(head) :].partition("\n")
    first, rest = first.strip(), rest[_after_gap(rest) :]
    if streams.suffix_of(path) == ".json":
        return first.startswith("{") and first.endswith("}") and rest.startswith("{")
    # A line may itself be a list: the turns of one chat.
    is_chat = re.match(r'\[\s*\{.*"(role|from)"\s*:', first) and not re.search(r":\s*\[", first)
    return not first.startswith("[") or bool(is_chat or (first.endswith("]") and rest))


def _json_values(path: Path, budget: float, options: DataOptions) -> Iterator[Any]:
    """Yield the rows of a JSON file. A top-level list is parsed one item at a time."""
    encoding = streams.encoding_of(path, options)
    with explained(f"{path} is not valid JSON"), open_text(path, encoding) as file:
        text = file.read(_CHUNK)
        text = text[_after_gap(text) :]
        if not text.startswith("["):
            yield from _object_rows(text + file.read(streams.MOST_BYTES), bool(file.read(1)), path)
            return
        decoder, position, read = json.JSONDecoder(), 1, 0
        while read <= budget:
            start = _after_gap(text, position)
            if text.startswith("]", start):
                rest = text[start + 1 :] + file.read(_CHUNK)
                if _after_gap(rest) < len(rest):
                    raise ValueError("there is more after the end of its list")
                return
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError:
                if len(text) - position > streams.MOST_BYTES or not (more := file.read(_CHUNK)):
                    raise
                text, position = text[position:] + more, 0
                continue
            yield value
            read, position = read + end - position, end
        streams.only_the_start(path, budget)


def _object_rows(text: str, cut_short: bool, path: Path) -> list[Any]:
    """The rows of a JSON file whose top level is not a list.

    An object may hold a list of rows, a list for each column, or the fields of a single row.
    """
    if cut_short:
        raise PtqError(f"{path} is one large object. Save its rows as a list, or as JSON Lines.")
    content, end = json.JSONDecoder().raw_decode(text) if text else ({}, 0)
    if _after_gap(text, end) < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    if not isinstance(content, dict):
        return [content]
    lists = {key: value for key, value in content.items() if isinstance(value, list)}
    tables = [k for k, items in lists.items() if items and isinstance(items[0], dict)]
    if len(tables) > 1:
        raise PtqError(f"{path} holds several lists of rows ({listing(tables)}). Keep one of them.")
    if tables and not {"role", "from"} & lists[tables[0]][0].keys():
        return lists[tables[0]]
    if lists and not tables:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [content] if content else []


def _parquet_rows(path: Path, budget: float, options: DataOptions) -> Iterator[Row]:
    import pyarrow.parquet

    with explained(f"cannot read {path} as Parquet"):
        file = pyarrow.parquet.ParquetFile(path, buffer_size=_CHUNK, pre_buffer=False)
        groups, share = list(range(file.num_row_groups)), float("inf")
        if path.stat().st_size > budget:  # read only the first rows of a few row groups
            groups = sorted(random.Random(options.seed).sample(groups, min(len(groups), 16)))
            share = max(
                budget / path.stat().st_size * file.metadata.num_rows, 4 * options.samples
            ) / len(groups)
        with file:
            for group in groups:
                rows = (r for part in file.iter_batches(64, [group]) for r in part.to_pylist())
                yield from islice(rows, None if share == float("inf") else int(share) + 1)


def dataset_rows(data: str, at_least: int) -> Iterator[Row]:
    """Rows of `name[:config][:split]`, or of a folder that `save_to_disk` wrote."""
    name, config, split = (*data.split(":", 2), "", "")[:3]
    name = os.path.expanduser(name)
    with explained(f"{data!r} is not a file or a folder, and it did not load as a data set"):
        import datasets

        if streams.is_saved_dataset(Path(name)):
            splits, split = datasets.load_from_disk(name), split or config
            splits = splits if isinstance(splits, dict) else {split or "train": splits}
        else:
            splits = datasets.load_dataset(name, config or None, streaming=True)
        if not split and ("train" in splits or len(splits) == 1):
            split = "train" if "train" in splits else next(iter(splits))
        if split not in splits:
            choices = listing(list(splits))
            raise PtqError(f"choose a split of {name} as {name}:{config}:SPLIT, from {choices}")
        rows = splits[split]
        for column, feature in dict(rows.features or {}).items():
            if isinstance(feature, datasets.Audio):  # datasets needs another library to decode it
                rows = rows.cast_column(column, datasets.Audio(decode=False))
        yield from islice(rows, max(MOST_STREAMED_ROWS, at_least))
