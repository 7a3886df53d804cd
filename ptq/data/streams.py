"""The files that `--data` names: their kinds, splits and encodings."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ptq.data import audio, images, tensors
from ptq.data.sampling import DataOptions
from ptq.errors import PtqError, listing, warn
from ptq.outputs import files_outside_outputs
from ptq.text_files import text_encoding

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
    # Hidden files include the ._name.jpg that macOS leaves beside each image on a foreign disk.
    files = files_outside_outputs(path)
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


def encoding_of(path: Path, options: DataOptions) -> str:
    """The encoding that the text file is read in."""
    encoding = text_encoding(path, options.encoding)
    if options.encoding is None and encoding == "cp1252":
        warn(
            f"{options.data} holds text that is not UTF-8, and it is read as cp1252 (Western "
            "Windows). If that is wrong, name its encoding with --encoding."
        )
    return encoding
