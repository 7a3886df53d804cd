"""Reading a bounded portion of files of any size, in which every row has the same chance to be.

The files are divided into stretches of 32 kB, and a seeded choice of those is made. Where a file
allows seeking, just those stretches are read. Any other file is read to its end, and the same share
of its rows is kept.
"""

import codecs
import io
import random
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from ptq.data.sampling import DataOptions, Item, spread
from ptq.data.streams import TEXT, suffix_of
from ptq.progress import log
from ptq.text_files import decoding, open_text

MOST_BYTES = 2**25
"""About how many bytes, of all files together, shuffled samples are drawn from."""
_STRETCH = 2**15
# Of many large files that have to be read to their ends, only some are opened.
_MOST_BYTES_SCANNED, _FEWEST_FILES_SCANNED = 2**32, 8
_SEEKABLE = (*TEXT, ".jsonl", ".ndjson")


class Portion(NamedTuple):
    """What to read of one file."""

    path: Path
    starts: Sequence[int] | None = None
    """The offsets of its chosen stretches. None for the whole file."""

    @property
    def share(self) -> float:
        return 1.0 if self.starts is None else len(self.starts) / _stretches_in(self.path)

    def thinned(self, rows: Iterable[Item], options: DataOptions) -> Iterable[Item]:
        """This portion's share of all the file's rows."""
        if (share := self.share) == 1:
            return rows
        if self.path.stat().st_size > 8 * MOST_BYTES:
            log.info(f"Reading all of {self.path}, to draw from every part of it")
        generator = random.Random(f"{options.seed} {self.path.name}")
        return (row for row in rows if generator.random() < share)


def portions(files: Sequence[Path], most_bytes: int, options: DataOptions) -> list[Portion]:
    size = sum(file.stat().st_size for file in files)
    if size <= most_bytes or not options.shuffle:  # without shuffling, the reader stops by itself
        return [Portion(file) for file in files]
    if any(file.suffix.lower() not in _SEEKABLE for file in files):
        count = max(
            _FEWEST_FILES_SCANNED, len(files) * max(_MOST_BYTES_SCANNED, most_bytes) // size
        )
        files = [files[index] for index in spread(len(files), count, options.seed)]
    firsts = [0, *accumulate(map(_stretches_in, files))]
    chosen = defaultdict(list)
    for stretch in spread(firsts[-1], most_bytes // _STRETCH, options.seed):
        index = bisect(firsts, stretch) - 1
        chosen[files[index]].append((stretch - firsts[index]) * _STRETCH)
    return [Portion(file, starts) for file, starts in chosen.items()]


def lines(portion: Portion, encoding: str, options: DataOptions) -> Iterator[str]:
    """The portion's lines. Neighbours stay together, since running text goes on across lines."""
    path = portion.path
    with open_text(path, encoding) as file:
        if portion.share == 1:
            yield from iter(lambda: file.readline(MOST_BYTES if _is_text(path) else -1), "")
        elif path.suffix.lower() != ".gz" and encoding in ("utf-8", "cp1252"):
            yield from _lines_at(path, portion.starts or (), encoding)
        else:
            for stretch in portion.thinned(iter(lambda: file.readlines(_STRETCH), []), options):
                yield from stretch


def _stretches_in(path: Path) -> int:
    return -(-path.stat().st_size // _STRETCH)


def _is_text(path: Path) -> bool:
    return suffix_of(path) in TEXT


def _lines_at(path: Path, starts: Sequence[int], encoding: str) -> Iterator[str]:
    """Yield the lines that begin in these stretches. Running text may be cut, and a record not."""
    with path.open("rb") as file, decoding(path, encoding):
        for start in starts:
            file.seek(start)
            if start and not file.readline(_STRETCH).endswith(b"\n"):
                if not _is_text(path):
                    continue  # no record starts here
                file.seek(start)
                for _ in range(3 if encoding == "utf-8" else 0):  # on to a character's first byte
                    file.read(b"\x80" <= file.peek(1)[:1] <= b"\xbf")
            data = file.read(max(0, start + _STRETCH - file.tell()))
            rest = _STRETCH - len(data.rpartition(b"\n")[2]) if _is_text(path) else -1
            data += file.readline(rest)
            # An incremental decoder accepts a line that was cut inside its last character.
            text = codecs.getincrementaldecoder(encoding)().decode(data, final=not file.peek(1))
            yield from (line.removeprefix("\ufeff") for line in io.StringIO(text, newline=None))
