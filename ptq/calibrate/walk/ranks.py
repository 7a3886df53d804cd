"""The processes that calibrate one model together. One process alone is a group of size 1."""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ptq.errors import explained
from ptq.progress import launched_rank

Item = TypeVar("Item")
_TIMEOUT = timedelta(hours=1)  # for a rank that is alive, but does not answer
_LOST = "another rank has stopped, or cannot be reached"


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among the ranks, and the collective operations that calibration uses."""

    rank: int = 0
    size: int = 1
    device: torch.device | None = None

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, in rank order, with its tensors on this rank's device."""
        if self.size == 1:
            return [item]
        torch.save(item, buffer := io.BytesIO())
        own = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        sizes = [torch.zeros((), dtype=torch.int64) for _ in range(self.size)]
        with explained(_LOST, RuntimeError):
            dist.all_gather(sizes, torch.tensor(len(own)))
            parts = [
                own if r == self.rank else torch.empty(int(n), dtype=torch.uint8)
                for r, n in enumerate(sizes)
            ]
            for rank, part in enumerate(parts):
                dist.broadcast(part, rank)
        return [item if r == self.rank else self._loaded(part) for r, part in enumerate(parts)]

    def _loaded(self, part: Tensor) -> Any:
        def place(storage: Any, where: str) -> Any:
            return storage if where == "cpu" else storage.to(device=self.device)

        # Unpickling is acceptable here: the ranks run the same program, and torch.distributed
        # already trusts them.
        return torch.load(io.BytesIO(part.numpy().data), map_location=place, weights_only=False)

    def from_first(self, make: Callable[[], Item]) -> Item:
        """Call `make` on rank 0 only, and return its result on every rank."""
        return self.gather(make() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def joined(self, own: Mapping[str, Item]) -> dict[str, Item]:
        """The union of every rank's dict."""
        return {name: item for part in self.gather(dict(own)) for name, item in part.items()}

    def owners(self, costs: Sequence[float]) -> list[int]:
        """Assign each piece of work to a rank: the costliest first, each to the least busy rank."""
        loads, owners = [0.0] * self.size, [0] * len(costs)
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += costs[index]
        return owners

    def add_up(self, tensor: Tensor, owner: int | None = None) -> Tensor:
        """Sum the tensor over all ranks, in place. With an `owner`, only that rank gets the sum."""
        if self.size > 1:
            sent = tensor if tensor.is_cuda else tensor.cpu()  # gloo reads only the host's memory
            with explained(_LOST, RuntimeError):
                dist.all_reduce(sent) if owner is None else dist.reduce(sent, owner)
            tensor.copy_(sent)
        return tensor


ALONE = ProcessGroup()


@contextmanager
def launched_ranks(device: torch.device) -> Iterator[ProcessGroup]:
    """Join the process group that torchrun started, or yield `ALONE` if there is none."""
    if launched_rank() is None:
        yield ALONE
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"  # nccl is RCCL on ROCm
    with explained("cannot join the other ranks"):
        dist.init_process_group(backend, timeout=_TIMEOUT)
    try:
        yield ProcessGroup(dist.get_rank(), dist.get_world_size(), device)
    finally:
        dist.destroy_process_group()


class RowNumbers:
    """Numbers each layer's input rows across the ranks, so that they sample as one process does.

    The ranks take the batches in turns. Padding and routing decide how many rows a batch gives a
    layer, so each rank holds one batch's rows until all have said how many theirs had.
    """

    def __init__(self, ranks: ProcessGroup, take: Callable[[str, Tensor, int, int], None]) -> None:
        """`take` gets a layer's name, some rows, the count of its rows before, and their batch."""
        self.ranks, self.take = ranks, take
        self.held: list[tuple[str, Tensor]] = []
        self.counts, self.turn = Counter[str](), 0

    def add(self, name: str, rows: Tensor, batch: int) -> None:
        """`batch` counts this rank's own batches."""
        while self.ranks.size > 1 and self.turn < batch:
            self._end_turn(is_last=False)
        if len(rows) and self.ranks.size > 1:
            self.held.append((name, rows.clone()))  # the model may go on to overwrite its input
        elif len(rows):
            self._pass_on(name, rows, batch)

    def finish(self) -> None:
        while self.ranks.size > 1 and not self._end_turn(is_last=True):
            pass  # another rank has more batches

    def _end_turn(self, is_last: bool) -> bool:
        """Returns whether it was the last turn of every rank."""
        own = Counter[str]()
        for name, rows in self.held:
            own[name] += len(rows)
        told = self.ranks.gather((dict(own), is_last))
        for rank, (counts, _) in enumerate(told):
            if rank != self.ranks.rank:
                self.counts.update(counts)
                continue
            for name, rows in self.held:
                self._pass_on(name, rows, self.turn * self.ranks.size + rank)
        self.held, self.turn = [], self.turn + 1
        return all(last for _, last in told)

    def _pass_on(self, name: str, rows: Tensor, batch: int) -> None:
        self.take(name, rows, self.counts[name], batch)
        self.counts[name] += len(rows)
