"""Writing files and folders atomically, and telling files apart."""

import ctypes
import errno
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from ptq.errors import explained

PathLike = str | os.PathLike[str]


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at; on success it takes `destination`'s place.

    The path lies beside the destination, so the last step is a rename. Any exception, Ctrl-C
    included, removes what was written and leaves the destination as it was.
    """
    with explained(f"cannot write {destination}", OSError):
        target = destination.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=partial_prefix(target), dir=target.parent))
        try:
            new = scratch / target.name
            yield new
            for path in [*new.rglob("*"), new]:
                _flush(path)
            if new.is_dir() and target.is_dir():
                _replace_folder(new, target)
            else:
                os.replace(new, target)
            _flush(target.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def partial_prefix(destination: Path) -> str:
    """How the name of the scratch folder that `staged` makes beside `destination` begins."""
    return f".ptq-partial-{destination.name[:100]}-"


def check_writable(destination: Path) -> None:
    """Fail now, not after the work, if nothing can be written beside `destination`."""
    with explained(f"cannot write {destination}", OSError):
        parent = next((p for p in destination.resolve().parents if p.exists()), destination)
        os.rmdir(tempfile.mkdtemp(prefix=".ptq-partial-", dir=parent))


def data_file(path: Path) -> Path:
    """The file beside an ONNX graph that holds its weights, when they are stored externally."""
    return path.with_name(f"{path.name}.data")


def hub_repository_of(path: Path) -> Path | None:
    """If the path lies in the hub's cache, the folder of its repository there."""
    for folder in (path, *path.parents):
        if folder.name in ("snapshots", "blobs") and folder.parent.name.startswith("models--"):
            return folder.parent
    return None


def is_inside(path: Path, folder: Path) -> bool:
    """Whether the path stays in the folder, wherever its links lead.

    A folder in the hub's cache consists of links into its repository's `blobs`, and those may be
    links into the `blobs` that all repositories share.
    """
    homes = [folder.resolve()]
    if repository := hub_repository_of(homes[0]):
        homes += [repository / "blobs", repository.parent / "blobs"]
    return any(map(path.resolve().is_relative_to, homes))


def sha256(path: Path, start: int = 0) -> str:
    """The digest of a file's bytes from `start` on. An unchanged large file is read only once."""
    status = path.stat()
    if status.st_size < 2**24:  # it may be rewritten within one tick of the file system's clock
        return _sha256.__wrapped__(path, start, None)
    return _sha256(path, start, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=4096)
def _sha256(path: Path, start: int, version: object) -> str:
    with path.open("rb") as file:
        file.seek(start)
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    if os.name != "posix" or path.is_symlink():
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems
            raise
    finally:
        os.close(descriptor)


def _replace_folder(new: Path, target: Path) -> None:
    if _exchange(new, target):
        return
    # Without an atomic swap, it takes two renames. A crash between them leaves the old folder whole
    # in the scratch folder.
    old = new.with_name(new.name + ".old")
    try:
        os.rename(target, old)
        os.rename(new, target)
    finally:
        if not target.exists():
            os.rename(old, target)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two paths atomically. Returns False if the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_cwd, rename_exchange = -100, 2
    return bool(renameat2 and renameat2(at_cwd, bytes(a), at_cwd, bytes(b), rename_exchange) == 0)
