"""A run's finished blocks on disk, so that the same command can resume after being killed.

Every file appears by a rename, whole or not at all, so a run can resume from any moment. The
blocks' outputs are not kept: a resumed run computes them again, in one pass over the data.
"""

import glob
import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ptq.errors import PtqError, QualityError, explained
from ptq.files import partial_prefix, staged
from ptq.progress import log

_RUN, _LOCK, _SAMPLES = "run.json", "lock", "samples"
_WORTH_RESUMING = 60  # seconds


class Packed(NamedTuple):
    """A block's result, in a form that can go into a file."""

    tensors: dict[str, Tensor]
    json: str


class Journal:
    """A folder with a run's identity, and each finished block's result."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.resumed = False

    def begin(self, run: Mapping[str, Any]) -> None:
        """Start a new journal, or resume the one in the folder.

        `run` is everything that the result depends on. Resuming is refused if any of it changed.
        """
        if not ((self.folder / _RUN).is_file() and self._has_results()):
            self.clear(but=_SAMPLES)
            with staged(self.folder / _RUN) as new:
                new.write_text(json.dumps(run))
            return
        self.resumed = True
        with self._readable():
            earlier = dict(json.loads((self.folder / _RUN).read_bytes()))
        if changed := [key for key in run if earlier.get(key) != run[key]]:
            raise PtqError(
                f"cannot resume the interrupted run: its {' and '.join(changed)} changed. "
                f"Run it as it was, or delete {self.folder} to start again."
            )

    def clear(self, but: str = _LOCK) -> None:
        # Delete this file first: without it, whatever else is left is never resumed from.
        (self.folder / _RUN).unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.name not in (_LOCK, but):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    @contextmanager
    def cleared_unless_worth_resuming(self, streamed: bool) -> Iterator[None]:
        """Clear the journal on exit, unless the run failed and is worth resuming.

        It is worth resuming if a block has finished, and the run was streamed, resumed or long. A
        killed process cannot clean up, so it always leaves its journal.
        """
        start = time.monotonic()
        try:
            yield
        except BaseException as error:
            worth_it = streamed or self.resumed or time.monotonic() - start > _WORTH_RESUMING
            # The same run would miss its ceiling again.
            if isinstance(error, QualityError) or not (worth_it and self._has_results()):
                self.clear()
            else:
                log.info(f"The finished blocks are kept in {self.folder}")
            raise
        self.clear()

    def _has_results(self) -> bool:
        return any(self.folder.glob("block-*"))

    def result_file(self, key: str) -> Path:
        """`key` stands for a block's layers and their settings, which repairs may change."""
        return self.folder / f"block-{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    def read_result(self, key: str, device: torch.device) -> Packed | None:
        if not (path := self.result_file(key)).is_file():
            return None
        with self._readable(), safe_open(path, "pt") as file:
            tensors = {n: file.get_tensor(n).to(device, copy=True) for n in file.keys()}  # noqa: SIM118
            return Packed(tensors, file.metadata()["rest"])

    def write_result(self, key: str, packed: Packed) -> None:
        with staged(self.result_file(key)) as new, explained(f"cannot write to {self.folder}"):
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in packed.tensors.items()}
            save_file(tensors, new, {"rest": packed.json})

    def samples(self, key: str, write: Callable[[], Tensor]) -> Tensor:
        """The model's own samples: an interrupted run's, if that had this `key`, or new ones."""
        if (path := self.folder / _SAMPLES).is_file():
            with self._readable(), safe_open(path, "pt") as file:
                if file.metadata()["key"] == key:
                    return file.get_tensor("ids").clone()
        ids = write()
        with staged(path) as new, explained(f"cannot write to {self.folder}"):
            save_file({"ids": ids}, new, {"key": key})
        return ids

    def _readable(self) -> Any:
        return explained(f"{self.folder} is damaged. Delete it to start again")


@contextmanager
def journal_for(out: Path) -> Iterator[Journal]:
    """Lock and yield the journal for the checkpoint `out`, in a hidden folder beside it.

    On exit the folder is removed, unless it holds a run to resume.
    """
    out = out.resolve()
    folder = out.with_name(f".{out.name}.ptq-work")
    missing = [parent for parent in out.parents if not parent.exists()]
    lock = filelock.FileLock(folder / _LOCK)
    with explained(f"cannot write {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise PtqError(f"another run is writing {out}. Wait for it, or stop it.") from None
    try:
        for stale in out.parent.glob(glob.escape(partial_prefix(out)) + "?" * 8):
            if not any(stale.glob("*.old")):  # it may be a checkpoint's only copy
                shutil.rmtree(stale, ignore_errors=True)
        yield Journal(folder)
    finally:
        if not (folder / _RUN).exists():
            shutil.rmtree(folder, ignore_errors=True)
            for parent in missing:
                with suppress(OSError):  # it holds the checkpoint now
                    parent.rmdir()
        lock.release()
