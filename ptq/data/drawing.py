"""Drawing examples from lines of text, from tables, or from a folder of pictures or sound."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from ptq.data import columns, rows, streams
from ptq.data.delimited import plain
from ptq.data.examples import Example, examples_of
from ptq.data.sampling import DataOptions, draw
from ptq.errors import PtqError, listing, warn
from ptq.text_files import composed

_PREVIEW_ROWS = 50
_FILE_NAME = "file_name"


@dataclass
class Source:
    """The data that one command reads. As it is read, this notes how."""

    kind: str
    """A key of `streams.KINDS`."""
    files: Sequence[Path] | None
    """None for a data set."""
    options: DataOptions
    wanted: columns.Wanted
    encodings: list[str] = field(default_factory=list)
    columns_used: list[str] = field(default_factory=list)

    def examples(self, count: int) -> list[Example]:
        if self.kind in ("images", "audio"):
            return list(self._of_media(draw(self.files or (), count, self.options)))
        if self.kind == "text":
            lines = (line.strip() for line in self.lines())
            return [Example((line,)) for line in draw(filter(None, lines), count, self.options)]
        return draw(self._of_tables(count), count, self.options)

    def lines(self) -> Iterator[str]:
        options, files = self.options, self.files or ()
        if column := options.label_column or options.column:
            raise PtqError(f"{options.data} is plain text, so it has no column {column!r}")
        for path, budget in streams.budgets(files, options):
            self._note_encoding(path)
            line = "\n"
            for line in streams.lines(path, budget, options, may_jump=True):
                yield composed(line)
            yield "" if line.endswith("\n") or len(files) == 1 else "\n"

    @property
    def folder(self) -> Path:
        """The folder that holds all the files."""
        named = Path(self.options.data).expanduser()
        parents = [file.parent for file in self.files or ()]
        return named if named.is_dir() else Path(os.path.commonpath(parents))

    def _of_tables(self, count: int) -> Iterator[Example]:
        data = self.options.data
        if self.files is None:
            yield from self._of_rows(rows.dataset_rows(data, count), Path(), data)
        for path, budget in streams.budgets(self.files or (), self.options):
            self._note_encoding(path)
            yield from self._of_rows(
                rows.file_rows(path, budget, self.options), path.parent, str(path)
            )

    def _of_rows(self, table: Iterable[rows.Row], folder: Path, data: str) -> Iterator[Example]:
        table = iter(table)
        if not (preview := list(islice(table, _PREVIEW_ROWS))):
            return
        chosen = columns.choose(preview, self.wanted, self.options, data)
        used = [name for part, name in chosen.items() if part != "label" or self.options.labelled]
        self.columns_used += [name for name in used if name not in self.columns_used]
        for number, row in enumerate(chain(preview, table), start=1):
            for example in examples_of(row, chosen, folder, f"{data}, row {number}"):
                if example.media or not self.wanted.needs_media:
                    yield example

    def _of_media(self, drawn: list[Path]) -> Iterable[Example]:
        """Each file with its row of the nearest metadata file, or with the .txt file beside it."""
        tables = {file: self._metadata_of(file) for file in drawn}
        known: dict[Path, rows.Row] = {}
        for table in filter(None, dict.fromkeys(tables.values())):
            known |= self._rows_by_file(table, set(drawn))
        if missing := [file.name for file in drawn if tables[file] and file not in known]:
            warn(
                f"the metadata has no row for {listing(missing, 3)}, so they have no label or text"
            )
        if self.options.label_column and not any(tables.values()):
            raise PtqError(
                f"--label-column needs a {' or '.join(streams.METADATA)} in {self.folder}"
            )
        for file in drawn:
            if not tables[file] and (beside := file.with_suffix(".txt")).is_file():
                self._note_encoding(beside)
                lines = streams.lines(beside, streams.MOST_BYTES, self.options, may_jump=False)
                known[file] = {"text": "".join(lines)}
        described = ({**known.get(file, {}), _FILE_NAME: file} for file in drawn)
        return self._of_rows(described, self.folder, self.options.data)

    def _metadata_of(self, file: Path) -> Path | None:
        top = self.folder
        folders = (folder for folder in file.parents if folder.is_relative_to(top))
        tables = (folder / name for folder in folders for name in streams.METADATA)
        return next(filter(Path.is_file, tables), None)

    def _rows_by_file(self, table: Path, files: set[Path]) -> dict[Path, rows.Row]:
        self._note_encoding(table)
        options = DataOptions(str(table), column=_FILE_NAME, encoding=self.options.encoding)
        by_name, found = {composed(str(file)): file for file in files}, dict[Path, rows.Row]()
        for row in rows.file_rows(table, float("inf"), options):
            cells = {_FILE_NAME if plain(name) == _FILE_NAME else name: row[name] for name in row}
            if not isinstance(name := cells.get(_FILE_NAME), str):
                raise PtqError(f"{table} needs a {_FILE_NAME} in each row")
            if file := by_name.get(composed(str(table.parent / name.strip().replace("\\", "/")))):
                found[file] = cells
        return found

    def _note_encoding(self, path: Path) -> None:
        if streams.suffix_of(path) != ".parquet":
            encoding = streams.encoding_of(path, self.options)
            self.encodings += [] if encoding in self.encodings else [encoding]
