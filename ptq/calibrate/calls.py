"""The calls of the model that calibration runs, in a form that can run more than once."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ptq.calibrate.team import Team
from ptq.errors import PtqError
from ptq.running.batches import Batch, Batches, as_batches, call, map_leaves, named_tensors
from ptq.running.signature import Argument, ShapeWatch, record_signature
from ptq.running.spool import Spool, raw_bytes

Run = Callable[[], Any]
"""Runs the model, or a block, on one batch and returns its output."""


class Calls:
    """The user's batches, or the user's function together with the calls that it makes."""

    def __init__(self, model: nn.Module, spool: Spool, keeps_calls: bool) -> None:
        self.model = model
        self.spool = spool
        """This rank's share of the batches. Of a function's calls, only if `keeps_calls`."""
        self.function: Callable[[Any], Any] | None = None
        self.digest = hashlib.sha256()
        self._keeps_calls, self._first, self._shapes = keeps_calls, list[Batch](), ShapeWatch()

    def add_batches(self, batches: Batches, team: Team) -> None:
        for index, batch in enumerate(as_batches(batches)):
            for name, tensor in named_tensors(batch).items():
                self.digest.update(f"{name}{tensor.shape}".encode() + raw_bytes(tensor))
            self._see(batch, keep=index % team.size == team.rank)
        if not self._first:
            raise PtqError("there is no calibration data: batches is empty")

    def run_function(self) -> None:
        """Its first run is the one whose calls are recorded."""
        assert self.function is not None
        is_first = not self._first

        def on_call(_: nn.Module, args: Any, kwargs: Any) -> None:
            if is_first:
                self._see(Batch(args, kwargs), self._keeps_calls)

        with self.model.register_forward_pre_hook(on_call, with_kwargs=True):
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
        return call(self.model, self.first())

    def runs(self) -> Iterator[Run]:
        """One for each of this rank's batches."""
        self.first()
        return (partial(call, self.model, batch) for batch in self.spool)

    def signature(self) -> Argument | None:
        if not self._first:
            return None
        return record_signature(self.model, self._first[0], self._shapes.varied)

    def _see(self, batch: Batch, keep: bool) -> None:
        self._first = self._first or [map_leaves(Tensor.clone, batch)]
        self._shapes.see(self.model, batch)
        if keep:
            self.spool.append(batch)


@contextmanager
def replayable(model: nn.Module, batches: Batches, team: Team, folds: bool) -> Iterator[Calls]:
    """With `folds`, a function's calls are kept, so that the folds can be proven on them all."""
    with closing(Spool()) as spool:
        calls = Calls(model, spool, keeps_calls=folds)
        if callable(batches):
            calls.function = batches
        else:
            calls.add_batches(batches, team)
        yield calls
