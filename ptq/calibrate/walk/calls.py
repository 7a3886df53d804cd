"""The calls of the model that calibration runs, in a form that can run more than once."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from ptq.calibrate.walk.own_calls import OwnCalls
from ptq.calibrate.walk.ranks import ALONE, ProcessGroup
from ptq.errors import PtqError
from ptq.execution.batches import (
    Batch,
    Batches,
    as_batches,
    call,
    calls_watched,
    device_of,
    map_leaves,
)
from ptq.execution.labels import are_classes, split_pairs
from ptq.execution.paging import is_paged
from ptq.execution.signature import Argument, ShapeWatch, record_signature
from ptq.execution.spool import Spool, identity, raw_bytes
from ptq.kernels.float32 import quick_linears
from ptq.layers.records import ModelRecord
from ptq.measure.sequences import Sequences
from ptq.models.pair_scorers import with_unmatched_pairs
from ptq.version import __version__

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
        batches: Batches,
        sequences: Sequences,
        ranks: ProcessGroup = ALONE,
        keep: bool = False,
        hashed: bool = False,
    ) -> None:
        """Read and spool the batches for the model of `sequences`. A function is not run yet.

        `keep` says that a function's calls will be run again, as checking a fold does. `hashed`
        says that `identity` will be needed.
        """
        self.model, self.sequences, self.ranks = sequences.model, sequences, ranks
        self.function = batches if callable(batches) else None
        self.spool = Spool(is_paged(self.model))
        """This rank's share of the batches; or a function's calls, if they are to be kept."""
        self._keep, self._first, self._shapes = keep, list[Batch](), ShapeWatch()
        self._digest = hashlib.sha256() if hashed else None
        self.own = OwnCalls(self.model, sequences.layers) if self.function else None
        self.has_classes = False
        """Whether the batches came as pairs of an input and its class."""
        given = () if callable(batches) else self._without_labels(batches)
        for index, batch in enumerate(with_unmatched_pairs(self.model, given)):
            if self._digest:
                self._digest.update(identity(batch))
            sequences.masks_in(batch)  # match masks to layers now, before any block is stubbed
            self._see(batch, keep=index % ranks.size == ranks.rank)
        if not (self._first or callable(batches)):
            raise PtqError("there is no calibration data: batches is empty")

    def run_function(self) -> None:
        """Run the user's function. The first time, also record the calls it makes to the model."""
        assert self.function is not None
        with ExitStack() as watching:
            if not self._first:
                watching.enter_context(
                    calls_watched(self.model, partial(self._see, keep=self._keep))
                )
            if self.own and not self.own.by_part():
                watching.enter_context(self.own.watched())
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

    def identity(self, record: ModelRecord) -> dict[str, Any]:
        """All that the result depends on, to compare with an interrupted run's.

        Raises if another rank's differs.
        """
        assert self._digest is not None
        source = record.provenance
        own = {
            "model": [source.fingerprint, source.dtype, _settings_of(self.model)],
            "data": self._digest.hexdigest(),
            "recipe": [record.recipe, record.target],
            "machine": [device_of(self.model).type, self.ranks.size, __version__],
        }
        if any(other != own for other in self.ranks.gather(own)):
            raise PtqError("the ranks differ in their model, data, recipe or version of ptq")
        return own

    def close(self) -> None:
        self.spool.close()

    def _without_labels(self, batches: Batches) -> Iterator[Batch]:
        for batch, label in split_pairs(self.model, as_batches(batches)):
            self.has_classes = self.has_classes or are_classes(label)
            yield batch

    def _see(self, batch: Batch, keep: bool) -> None:
        self._first = self._first or [map_leaves(Tensor.clone, batch)]
        self._shapes.see(self.model, batch)
        if keep:
            device = device_of(self.model)  # once, and not for each of the many replays
            self.spool.append(map_leaves(lambda tensor: tensor.to(device), batch))


def _settings_of(model: nn.Module) -> str:
    """A hash of what the parameters' fingerprint leaves out: module types, config and buffers."""
    describe = getattr(getattr(model, "config", None), "to_json_string", str)
    digest = hashlib.sha256(f"{[type(m).__name__ for m in model.modules()]}{describe()}".encode())
    for buffer in model.buffers():
        digest.update(raw_bytes(buffer))
    return digest.hexdigest()
