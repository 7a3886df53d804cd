"""The calls of the model that calibration runs, in a form that can run more than once."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.errors import PtqError
from ptq.execution.batches import (
    Batch,
    Batches,
    as_batches,
    call,
    calls_watched,
    map_leaves,
    named_tensors,
)
from ptq.execution.labels import inputs_only
from ptq.execution.signature import Argument, ShapeWatch, record_signature
from ptq.execution.spool import Spool, raw_bytes
from ptq.kernels.float32 import quick_linears

Run = Callable[[], Any]
"""Runs the model, or a block, on one batch and returns its output."""


def quick_call(model: nn.Module, batch: Batch, *label: str) -> Any:
    """`call`, with the fastest float32 matmul that this machine has."""
    with quick_linears():
        return call(model, batch, *label)


class Calls:
    """The user's batches, or the user's function together with the calls that it makes."""

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        ranks: ProcessGroup,
        keep: bool,
        digest: Any = None,
        on_read: Callable[[Batch], Any] = lambda batch: None,
    ) -> None:
        """Read and spool the batches. A function is not run yet.

        `keep` says that a function's calls will be run again, as checking a fold does. `digest`
        is a hash object to update with every batch, or None if no hash is needed. `on_read` is
        called with every batch too.
        """
        self.model, self.function = model, batches if callable(batches) else None
        self.spool = Spool()
        """This rank's share of the batches; or a function's calls, if they are to be kept."""
        self._keep, self._first, self._shapes = keep, list[Batch](), ShapeWatch()
        given = () if callable(batches) else inputs_only(model, as_batches(batches))
        for index, batch in enumerate(given):
            for name, tensor in named_tensors(batch).items() if digest else ():
                digest.update(f"{name}{tensor.shape}".encode() + raw_bytes(tensor))
            on_read(batch)
            self._see(batch, keep=index % ranks.size == ranks.rank)
        if not (self._first or callable(batches)):
            raise PtqError("there is no calibration data: batches is empty")

    def run_function(self) -> None:
        """Run the user's function. The first time, also record the calls it makes to the model."""
        assert self.function is not None
        record = partial(self._see, keep=self._keep)
        with nullcontext() if self._first else calls_watched(self.model, record):
            self.function(self.model)

    def first(self) -> Batch:
        """The first batch of all, which is the same on every rank."""
        if not self._first:
            self.run_function()
        if not self._first:
            raise PtqError(
                "a fold is proven on a call of the model, and the function only calls its parts. "
                "Quantize a part, or set smoothing.fold and fold_batchnorm to false."
            )
        return self._first[0]

    def run_first(self) -> Any:
        return quick_call(self.model, self.first())

    def runs(self) -> Iterator[Run]:
        """For each of this rank's batches, a function that runs the model on it."""
        self.first()
        return (partial(quick_call, self.model, batch) for batch in self.spool)

    def signature(self) -> Argument | None:
        if not self._first:
            return None
        return record_signature(self.model, self._first[0], self._shapes.varied)

    def _see(self, batch: Batch, keep: bool) -> None:
        self._first = self._first or [map_leaves(Tensor.clone, batch)]
        self._shapes.see(self.model, batch)
        if keep:
            self.spool.append(batch)
