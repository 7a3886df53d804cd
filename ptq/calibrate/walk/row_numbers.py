"""Numbering each layer's input rows across the ranks, so that they sample as one process does."""

from collections import Counter
from collections.abc import Callable

from torch import Tensor

from ptq.calibrate.walk.ranks import ProcessGroup

Take = Callable[[str, Tensor, int, int], None]
"""Gets a layer's name, some rows, the count of its rows before them, and their batch's index."""


class RowNumbers:
    """The ranks take the batches in turns. Padding and routing decide how many rows a batch gives a
    layer, so each rank holds one batch's rows until all have said how many theirs had."""

    def __init__(self, ranks: ProcessGroup, take: Take) -> None:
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
