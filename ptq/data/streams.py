"""The files that `--data` names, and reading a bounded part of them however large they are."""

import codecs
import glob
import io
import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ptq.data import audio, images, tensors
from ptq.data.sampling import DataOptions
from ptq.errors import PtqError, listing, warn
from ptq.text_files import decoding, open_text, text_encoding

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
# README.md, license.txt, README.en.md and LICENSE-MIT, but not license_plates.txt.
_NOTICE = re.compile(r"(?i:(readme|licen[cs]e)(\.[a-z-]+)*)|(README|LICEN[CS]E)[-_][^\d].*")
_ABOUT_DATA = ("dataset_info.json", "dataset_infos.json", *METADATA)
_HELD_OUT = {"test", "dev", "val", "valid", "validation"}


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
    return sorted(file for file in files if not _describes_data(file))


def _describes_data(file: Path) -> bool:
    """Whether the file is a README, a licence or metadata, which are not samples."""
    if kind_of(file) in ("text", None) and _NOTICE.fullmatch(file.name):
        return True
    return file.name.lower().removesuffix(".gz") in _ABOUT_DATA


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
    kept = sorted(_without_held_out(files, len(Path(os.path.commonpath(files)).parts)))
    if len(kept) < len(files):
        warn(f"{data} holds several splits, and only train is read. A glob chooses another.")
    return kept


def _without_held_out(files: list[Path], depth: int) -> list[Path]:
    """Keep train in each folder that holds splits. The files share their first `depth` parts."""
    if len(files) == 1:
        return files
    entries = defaultdict(list)
    for file in files:
        entries[file.parts[depth]].append(file)
    if training := _training_entries(entries, depth):
        return [file for name in training for file in entries[name]]
    return [file for own in entries.values() for file in _without_held_out(own, depth + 1)]


def _training_entries(entries: dict[str, list[Path]], depth: int) -> list[str]:
    """The train split among one folder's files and subfolders. Empty if they are not splits.

    Splits have names that differ only in the split's word, such as wiki.train and wiki.test. The
    classes bullet_train and test_tube do not.
    """
    # Numbers, and a shard's ending such as -00000-of-00004-9f3c, are not words.
    words = {
        n: set(re.findall(r"[^\W\d_]+", re.sub(r"\d+-of-\d+.*", "", n.lower()))) for n in entries
    }
    training = [name for name in entries if "train" in words[name]]
    held_out = [name for name in entries if words[name] & _HELD_OUT and name not in training]
    if not (training and held_out):
        return []
    first = entries[training[0]][0]
    levels_below = len(first.parts) - depth - 1
    is_table = levels_below == 0 and kind_of(first) == "tables"
    others = {frozenset(words[name] - _HELD_OUT) for name in held_out}
    twins = any(words[name] - {"train"} in others for name in training)
    bare = is_table and any(name.lower().startswith("train.") for name in training)  # as in GLUE
    # Beside cat and dog, a train that holds only samples is one more class or picture.
    holds_samples = kind_of(first) != "tables" and levels_below == 1
    is_sample = kind_of(first) in ("images", "audio") and levels_below == 0
    is_class = (holds_samples or is_sample) and len(training) + len(held_out) < len(entries)
    return training if (twins or bare) and not is_class else []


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
    encoding = text_encoding(path, options.encoding)
    if options.encoding is None and encoding == "cp1252":
        warn(
            f"{options.data} holds text that is not UTF-8, and it is read as cp1252 (Western "
            "Windows). If that is wrong, name its encoding with --encoding."
        )
    return encoding


def lines(path: Path, budget: float, options: DataOptions, may_jump: bool) -> Iterator[str]:
    """Yield the lines of a text file.

    With `may_jump`, only about `budget` bytes are read: from seeded random places if the file is
    uncompressed UTF-8 or cp1252, and otherwise from its start. Without it, the caller has to stop
    reading.
    """
    size, encoding = path.stat().st_size, encoding_of(path, options)
    seeks = path.suffix.lower() != ".gz" and encoding in ("utf-8", "cp1252")
    with open_text(path, options.encoding) as file:
        if may_jump and seeks and size > budget:
            yield from _stretches(path, encoding, int(budget), options.seed)
            return
        read = 0
        while line := file.readline(MOST_BYTES):
            yield line
            if may_jump and (read := read + len(line)) > budget:
                return only_the_start(path, budget)


def only_the_start(path: Path, budget: float) -> None:
    """Warn that the samples come only from the start of a large file."""
    if budget >= MOST_BYTES / 4:  # with many files, a little of each is a fair draw
        warn(f"{path} is large, so the samples come from its first {budget / 2**20:.0f} MB")


def _stretches(path: Path, encoding: str, budget: int, seed: int) -> Iterator[str]:
    """Yield the lines of randomly chosen stretches of the file, about `budget` bytes in all."""
    size, is_text = path.stat().st_size, suffix_of(path) in TEXT
    slots = range(0, size, _STRETCH)
    longest = _STRETCH if is_text else MOST_BYTES  # running text may be cut, and a record may not
    with path.open("rb") as file, decoding(path, encoding):
        for start in sorted(random.Random(seed).sample(slots, max(1, budget // _STRETCH))):
            file.seek(start)
            if start and not file.readline(_STRETCH).endswith(b"\n"):
                if not is_text:
                    continue  # no record starts here
                for _ in range(3 if encoding == "utf-8" else 0):  # on to a character's first byte
                    file.read(b"\x80" <= file.peek(1)[:1] <= b"\xbf")
            data = file.read(max(0, start + _STRETCH - file.tell()))
            data += file.readline(longest - len(data.rpartition(b"\n")[2]))  # the last line's end
            # An incremental decoder accepts a line that was cut inside its last character.
            text = codecs.getincrementaldecoder(encoding)().decode(data, final=not file.peek(1))
            yield from (line.removeprefix("\ufeff") for line in io.StringIO(text, newline=None))
