"""Writing files and folders atomically."""

import ctypes
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ptq.errors import PtqError, explained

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


def check_file_destination(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Fail early if an output file cannot be written at `path`, or would do damage there.

    `inputs` must not be overwritten. They are the files that the work reads, or that the model came
    from.
    """
    if path.is_dir():
        raise PtqError(f"{path} is a folder. Name the file to write.")
    refuse_overwriting([path, data_file(path)], inputs)
    if (
        (path.parent / "ptq.json").exists()
        and path.exists()
        and path.suffix not in (".onnx", ".html")
    ):
        raise PtqError(f"will not overwrite {path}, which belongs to a checkpoint")
    # On bools, `a > b` is `a and not b`: the folder has a config, and no such file yet.
    if path.name == "model.safetensors" and (path.parent / "config.json").exists() > path.exists():
        raise PtqError(f"will not write {path}: transformers would take it for that folder's model")
    check_writable(path)


def refuse_overwriting(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise if one of `outputs` is also one of `inputs`.

    Files are compared by device and inode, so links and other spellings of a path are caught.
    """

    def identity(path: Path) -> tuple[int, int]:
        return (status := path.stat()).st_dev, status.st_ino

    if existing := {identity(path): path for path in outputs if os.path.isfile(path)}:
        for path in filter(os.path.isfile, inputs):
            if output := existing.get(identity(path)):
                same = "" if output == path else f" ({path})"
                raise PtqError(
                    f"will not overwrite {output}, which is one of the inputs{same}. "
                    "Choose another place for the output."
                )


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
