"""The files that `--data` names, and reading a bounded part of them however large they are."""

import glob
import os
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ptq.data import audio, images, tensors
from ptq.data.sampling import DataOptions
from ptq.errors import PtqError, listing, warn
from ptq.files import open_text, text_encoding

TEXT = (".txt", ".text", ".md", ".raw", ".tokens", "")
TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
KINDS = {
    "text": TEXT,
    "tables": TABLES,
    "tensors": tensors.SUFFIXES,
    "images": images.SUFFIXES,
    "audio": audio.SUFFIXES,
}
METADATA = ("metadata.csv", "metadata.jsonl")
MOST_BYTES = 2**25
"""About how many bytes are read, over all files together, to draw shuffled samples from."""
_STRETCH, _MOST_FILES = 2**15, 1024
_BESIDE_DATA = ("readme", "license", "licence", "dataset_info", *METADATA)


def suffix_of(path: Path) -> str:
    """The file's suffix in lower case, ignoring a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def kind_of(path: Path) -> str | None:
    return next((kind for kind, suffixes in KINDS.items() if suffix_of(path) in suffixes), None)


def expand(data: str) -> list[Path] | None:
    """The files that `data` names, as a file, a folder or a glob, in name order.

    None if nothing matches, or if `data` is a saved data set.
    """
    path = Path(os.path.expanduser(data))
    if not data or is_saved_dataset(path):
        return None
    if path.is_file():
        return [path]
    if not path.is_dir():
        found = [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]
        return [file for file in found if file.is_file()] or None
    files = []
    for parent, folders, names in os.walk(path):
        # Hidden files include the ._name.jpg that macOS leaves beside each image on a foreign disk.
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if not file.name.lower().startswith(_BESIDE_DATA))


def is_saved_dataset(path: Path) -> bool:
    """Whether `path` is a folder that `save_to_disk` of `datasets` wrote."""
    saved = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return saved or (path / "dataset_dict.json").is_file()


def chosen(files: Sequence[Path], kinds: Sequence[str], data: str) -> tuple[str, list[Path]]:
    """Pick the first of `kinds` that has any files, and return that kind with its files.

    Files of other kinds are skipped with a warning.
    """
    for kind in kinds:
        # In a folder, a file with no suffix is more often a stray than text.
        own = {f for f in files if kind_of(f) == kind and (suffix_of(f) or len(files) == 1)}
        if own and (strays := [file.name for file in files if file not in own]):
            warn(f"skipped {len(strays)} files in {data} that are not {kind}: {listing(strays, 3)}")
        if own:
            return kind, _one_split(sorted(own), data)
    found = " and ".join(sorted({kind_of(file) or "other files" for file in files}))
    if not files:
        raise PtqError(f"{data} is empty: it holds no samples for this model")
    raise PtqError(f"the model takes {kinds[0]}, and {data} holds {found}")


def _one_split(files: list[Path], data: str) -> list[Path]:
    """If the files hold several splits, keep only train, so that test data is not calibrated on."""
    root = os.path.commonpath(files)
    words = [set(re.split(r"[\W_\d]+", os.path.relpath(file, root).lower())) for file in files]
    training = [file for file, own in zip(files, words, strict=True) if "train" in own]
    if training and any(own & {"test", "dev", "val", "valid", "validation"} for own in words):
        warn(f"{data} holds several splits, and only train is read. A glob chooses another.")
        return training
    return files


def budgets(files: Sequence[Path], options: DataOptions) -> Iterator[tuple[Path, float]]:
    """The files to read, each with the number of bytes to read from it at most."""
    if not options.shuffle:  # the reader stops once it has enough samples
        return ((file, float("inf")) for file in files)
    if sum(file.stat().st_size for file in files) <= MOST_BYTES:
        return ((file, MOST_BYTES) for file in files)
    some = random.Random(options.seed).sample(list(files), min(len(files), _MOST_FILES))
    return ((file, MOST_BYTES / len(some)) for file in sorted(some))


def encoding_of(path: Path, options: DataOptions) -> str:
    """The encoding that the text file is read in."""
    return options.encoding or text_encoding(path)


def lines(path: Path, budget: float, options: DataOptions, may_jump: bool) -> Iterator[str]:
    """Yield the lines of a text file.

    With `may_jump`, only about `budget` bytes are read: from seeded random places if the file is
    uncompressed UTF-8, and otherwise from its start. Without it, the caller has to stop reading.
    """
    size, seeks = path.stat().st_size, path.suffix.lower() != ".gz"
    if may_jump and seeks and size > budget and text_encoding(path) == "utf-8-sig":
        yield from _stretches(path, size, int(budget), options.seed)
        return
    with open_text(path) as file:
        read = 0
        while line := file.readline(MOST_BYTES):
            yield line
            if may_jump and (read := read + len(line)) > budget:
                return only_the_start(path, budget)


def only_the_start(path: Path, budget: float) -> None:
    """Warn that the samples come only from the start of a large file."""
    if budget >= MOST_BYTES / 4:  # with many files, a little of each is a fair draw
        warn(f"{path} is large, so the samples come from its first {budget / 2**20:.0f} MB")


def _stretches(path: Path, size: int, budget: int, seed: int) -> Iterator[str]:
    """Yield the lines of randomly chosen stretches of the file, about `budget` bytes in all."""
    slots = range(0, size, _STRETCH)
    with path.open("rb") as file:
        for start in sorted(random.Random(seed).sample(slots, max(1, budget // _STRETCH))):
            file.seek(start)
            if (
                start
                and not file.readline(_STRETCH).endswith(b"\n")
                and suffix_of(path) not in TEXT
            ):
                continue  # no record starts here
            while file.tell() <= start + _STRETCH and (line := file.readline(_longest_line(path))):
                # Only a line that was cut can end or start inside a character.
                errors = "strict" if suffix_of(path) not in TEXT else "ignore"
                try:
                    yield line.decode("utf-8-sig", errors).replace("\r\n", "\n")
                except UnicodeError:
                    raise PtqError(f"{path} is not valid UTF-8 text near byte {start:,}") from None


def _longest_line(path: Path) -> int:
    return _STRETCH if suffix_of(path) in TEXT else MOST_BYTES
