"""A list of nested tensors, kept on their device, in the host's memory, or else in a file."""

import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any
from weakref import WeakSet

import torch
from torch import Tensor

from ptq.errors import explained
from ptq.execution.batches import map_leaves, named_tensors
from ptq.execution.memory import HOST, free_bytes, memory_of

BUDGET = 16 * 2**20  # bytes of tensors that a spool keeps where they are, whatever is free
SHARE = 0.25  # of a memory's free bytes, for all spools. Hessians and codes need the rest
_SPOOLS: "WeakSet[Spool]" = WeakSet()


@dataclass(frozen=True, slots=True)
class _Kept:
    data: Tensor | int
    """A copy, or its offset in the file."""
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's bytes in row-major order; its own memory if it is contiguous and on the CPU."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


class Spool:
    """An append-only list of nested tensors. Each goes to the nearest place that has room.

    Tensors are copied on the way in and on the way out, so callers may change theirs in place.
    """

    def __init__(self, streamed: bool) -> None:
        """For a `streamed` model, the memory that computes is left to the weights and the work."""
        self._streamed, self._items = streamed, list[Any]()
        self._held = Counter[torch.device]()
        self._limits: dict[torch.device, float] = {}
        self._file: IO[bytes] | None = None
        _SPOOLS.add(self)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        return map_leaves(self._read, self._items[index], _Kept)

    def append(self, item: Any) -> None:
        self._items.append(
            map_leaves(lambda t: _Kept(self._keep(t), t.shape, t.dtype, t.device), item)
        )

    def close(self) -> None:
        self._items.clear()
        self._held.clear()
        if self._file is not None:
            self._file.close()

    def _keep(self, tensor: Tensor) -> Tensor | int:
        own, size = memory_of(tensor.device), tensor.nbytes
        is_small = not size or self._held[own] + size <= BUDGET
        places = (m for m in (own, HOST) if not (self._streamed and m == own))
        if place := own if is_small else next((m for m in places if self._fits(size, m)), None):
            self._held[place] += size
            return tensor.detach().to(tensor.device if place == own else HOST, copy=True)
        folder = tempfile.gettempdir()
        with explained(f"cannot spool tensors to {folder} (set TMPDIR to move them)", OSError):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (see close)
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(raw_bytes(tensor))
            self._file.flush()
        return offset

    def _fits(self, size: int, memory: torch.device) -> bool:
        held = sum(spool._held[memory] for spool in _SPOOLS)
        if memory not in self._limits:
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if memory == HOST else 1
            self._limits[memory] = SHARE / ranks * (free_bytes(memory) + held)
        return held + size <= self._limits[memory]

    def _read(self, kept: _Kept) -> Tensor:
        if isinstance(kept.data, Tensor):
            return kept.data.to(kept.device, copy=True)
        file: Any = self._file
        tensor = torch.empty(kept.shape, dtype=kept.dtype)
        file.seek(kept.data)
        file.readinto(raw_bytes(tensor))
        return tensor.to(kept.device)


def identity(tensors: Any) -> bytes:
    """A digest of the tensors in a nested value, such as a batch. Equal inputs have the same."""
    digest = hashlib.sha256()
    for name, tensor in named_tensors(tensors).items():
        digest.update(f"{name}{tensor.shape}".encode() + raw_bytes(tensor))
    return digest.digest()
