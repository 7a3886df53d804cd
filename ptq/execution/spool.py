"""A list of nested tensors that moves to a temporary file once it outgrows a budget."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from ptq.errors import explained
from ptq.execution.batches import map_leaves, named_tensors

BUDGET = 16 * 2**20  # bytes of tensors that one spool keeps in memory


@dataclass(frozen=True, slots=True)
class _OnDisk:
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's bytes in row-major order; its own memory if it is contiguous and on the CPU."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


class Spool:
    """An append-only list of nested tensors. Past `BUDGET`, they go to a temporary file.

    Tensors are copied on the way in and on the way out, so callers may change theirs in place.
    """

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._held = 0
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        return map_leaves(self._read, map_leaves(Tensor.clone, self._items[index]), _OnDisk)

    def append(self, item: Any) -> None:
        self._items.append(map_leaves(self._keep, item))

    def close(self) -> None:
        self._items.clear()
        if self._file is not None:
            self._file.close()

    def _keep(self, tensor: Tensor) -> Tensor | _OnDisk:
        if self._held + tensor.nbytes <= BUDGET or not tensor.numel():
            self._held += tensor.nbytes
            return tensor.detach().clone()
        folder = tempfile.gettempdir()
        with explained(f"cannot spool tensors to {folder} (set TMPDIR to move them)", OSError):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (see close)
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(raw_bytes(tensor))
            self._file.flush()
        return _OnDisk(offset, tensor.shape, tensor.dtype, tensor.device)

    def _read(self, stored: _OnDisk) -> Tensor:
        file: Any = self._file
        tensor = torch.empty(stored.shape, dtype=stored.dtype)
        file.seek(stored.offset)
        file.readinto(raw_bytes(tensor))
        return tensor.to(stored.device)


def identity(tensors: Any) -> bytes:
    """A digest of the tensors in a nested value, such as a batch. Equal inputs have the same."""
    digest = hashlib.sha256()
    for name, tensor in named_tensors(tensors).items():
        digest.update(f"{name}{tensor.shape}".encode() + raw_bytes(tensor))
    return digest.digest()
