"""A run's finished blocks on disk, so that the same command can resume after being killed.

Every file appears by a rename, whole or not at all. A block's result is written before its outputs,
and older outputs are deleted only after that. So a run can resume from any moment.
"""

import glob
import hashlib
import io
import json
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ptq.errors import PtqError, explained
from ptq.execution.spool import Spool
from ptq.files import partial_prefix, staged
from ptq.progress import log

_RUN, _LOCK = "run.json", "lock"
_WORTH_RESUMING = 60  # seconds


class Packed(NamedTuple):
    """A block's result, in a form that can go into a file."""

    tensors: dict[str, Tensor]
    json: str


class Journal:
    """A folder with a run's identity, each finished block's result, and the latest outputs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.resumed = False

    def begin(self, run: Mapping[str, Any]) -> None:
        """Start a new journal, or resume the one in the folder.

        `run` is everything that the result depends on. Resuming is refused if any of it changed.
        """
        if not ((self.folder / _RUN).is_file() and self._has_results()):
            self.clear()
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

    def clear(self) -> None:
        # Delete this file first: without it, whatever else is left is never resumed from.
        (self.folder / _RUN).unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.name != _LOCK:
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
        except BaseException:
            worth_it = streamed or self.resumed or time.monotonic() - start > _WORTH_RESUMING
            if not (worth_it and self._has_results()):
                self.clear()
            else:
                log.info(f"The finished blocks are kept in {self.folder}")
            raise
        self.clear()

    def _has_results(self) -> bool:
        return any(self.folder.glob("block-*"))

    def result_file(self, layers: Sequence[str]) -> Path:
        return self.folder / f"block-{hashlib.sha256(json.dumps(layers).encode()).hexdigest()[:16]}"

    def read_result(self, layers: Sequence[str], device: torch.device) -> Packed | None:
        if not (path := self.result_file(layers)).is_file():
            return None
        with self._readable(), safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key).to(device, copy=True) for key in file.keys()}  # noqa: SIM118
            return Packed(tensors, file.metadata()["rest"])

    def write_result(self, layers: Sequence[str], packed: Packed) -> None:
        with staged(self.result_file(layers)) as new, explained(f"cannot write to {self.folder}"):
            tensors = {key: tensor.to("cpu", copy=True) for key, tensor in packed.tensors.items()}
            save_file(tensors, new, {"rest": packed.json})

    def read_outputs(self, index: int, outputs: Spool) -> bool:
        """Load any stored outputs of block `index`. Returns False if they have to be computed."""
        if (path := self.folder / f"outputs.{index}").is_file():
            with self._readable(), path.open("rb") as file:
                while size := int.from_bytes(file.read(8)):
                    outputs.append(torch.load(io.BytesIO(file.read(size)), weights_only=True))
        return any(int(path.suffix[1:]) >= index for path in self.folder.glob("outputs.*"))

    def write_outputs(self, index: int, outputs: Spool, holders: Sequence[Any]) -> bool:
        """Store the outputs of block `index`, and delete those of earlier blocks in its list.

        `holders` has each block's list. Returns False, and stores nothing, if the outputs hold more
        than plain tensors. A resumed run then computes them again.
        """
        if not _is_plain(outputs[0]):
            return False
        with staged(self.folder / f"outputs.{index}") as new, new.open("wb") as file:
            for output in outputs:
                torch.save(output, buffer := io.BytesIO())
                file.write(buffer.tell().to_bytes(8) + buffer.getvalue())
        for earlier in range(index):
            if holders[earlier] is holders[index]:
                (self.folder / f"outputs.{earlier}").unlink(missing_ok=True)
        return True

    def _readable(self) -> Any:
        return explained(f"{self.folder} is damaged. Delete it to start again")


def _is_plain(output: Any) -> bool:
    if type(output) in (tuple, list):
        return all(map(_is_plain, output))
    return output is None or type(output) is Tensor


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
