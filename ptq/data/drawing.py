"""Drawing examples from lines of text, from tables, or from a folder of pictures or sound."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from ptq.data import chats, columns, portions, rows, streams
from ptq.data.examples import Example, examples_of
from ptq.data.names import plain
from ptq.data.sampling import DataOptions, draw
from ptq.errors import PtqError, listing, warn
from ptq.text_files import composed, open_text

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
    most_bytes: int = field(default_factory=lambda: portions.MOST_BYTES)

    def examples(self, count: int) -> list[Example]:
        if self.kind in ("images", "audio"):
            return list(self._of_media(draw(self.files or (), count, self.options)))
        while True:
            drawn = draw(
                self._of_lines() if self.kind == "text" else self._of_tables(count),
                count,
                self.options,
            )
            if len(drawn) == count or all(portion.starts is None for portion in self._portions()):
                return drawn
            self.most_bytes *= 8  # the rows are so long, or so often empty, that it takes more

    def lines(self) -> Iterator[str]:
        options = self.options
        if column := options.label_column or options.column:
            raise PtqError(f"{options.data} is plain text, so it has no column {column!r}")
        for portion in self._portions():
            line = "\n"
            for line in portions.lines(portion, self._encoding_of(portion.path), options):
                yield composed(line)
            yield "" if line.endswith("\n") or len(self.files or ()) == 1 else "\n"

    @property
    def folder(self) -> Path:
        """The folder that holds all the files."""
        named = Path(self.options.data).expanduser()
        parents = [file.parent for file in self.files or ()]
        return named if named.is_dir() else Path(os.path.commonpath(parents))

    def _portions(self) -> list[portions.Portion]:
        return portions.portions(self.files or (), self.most_bytes, self.options)

    def _of_lines(self) -> Iterator[Example]:
        return (Example((text,)) for line in self.lines() if (text := line.strip()))

    def _of_tables(self, count: int) -> Iterator[Example]:
        if self.files is None:
            yield from self._of_rows(
                rows.dataset_rows(self.options, count), Path(), self.options.data
            )
        for portion in self._portions():
            table = self._file_rows(portion, self.options)
            yield from self._of_rows(table, portion.path.parent, str(portion.path))

    def _file_rows(self, portion: portions.Portion, options: DataOptions) -> Iterable[rows.Row]:
        if streams.suffix_of(portion.path) != ".parquet":
            options = replace(options, encoding=self._encoding_of(portion.path))
        return rows.file_rows(portion, options)

    def _of_rows(self, table: Iterable[rows.Row], folder: Path, data: str) -> Iterator[Example]:
        table = ({name: chats.decoded(cell) for name, cell in row.items()} for row in table)
        preview = list(islice(table, _PREVIEW_ROWS))
        names, chosen = set[str](), columns.Columns()
        for number, row in enumerate(chain(preview, table), start=1):
            if not (
                chosen and names.issuperset(row)
            ):  # in sorted data, `tools` may first come late
                names.update(row, *preview)
                preview = [*preview, row]
                chosen = columns.choose(preview, self.wanted, self.options, data)
                used = (n for part, n in chosen.items() if part != "label" or self.options.labelled)
                self.columns_used += [name for name in used if name not in self.columns_used]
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
                with open_text(beside, self._encoding_of(beside)) as text:
                    known[file] = {"text": text.read()}
        described = ({**known.get(file, {}), _FILE_NAME: file} for file in drawn)
        return self._of_rows(described, self.folder, self.options.data)

    def _metadata_of(self, file: Path) -> Path | None:
        top = self.folder
        folders = (folder for folder in file.parents if folder.is_relative_to(top))
        tables = (folder / name for folder in folders for name in streams.METADATA)
        return next(filter(Path.is_file, tables), None)

    def _rows_by_file(self, table: Path, files: set[Path]) -> dict[Path, rows.Row]:
        options = DataOptions(str(table), column=_FILE_NAME)
        by_name, found = {composed(str(file)): file for file in files}, dict[Path, rows.Row]()
        for row in self._file_rows(portions.Portion(table), options):
            cells = {_FILE_NAME if plain(name) == _FILE_NAME else name: row[name] for name in row}
            if not isinstance(name := cells.get(_FILE_NAME), str):
                raise PtqError(f"{table} needs a {_FILE_NAME} in each row")
            if file := by_name.get(composed(str(table.parent / name.strip().replace("\\", "/")))):
                found[file] = cells
        return found

    def _encoding_of(self, path: Path) -> str:
        encoding = streams.encoding_of(path, self.options)
        self.encodings += [] if encoding in self.encodings else [encoding]
        return encoding
