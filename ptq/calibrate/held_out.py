"""Splitting data into a part to work on and a part to measure on, with nothing in both."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from ptq.calibrate.observe.observers import spread_keys
from ptq.calibrate.walk.calls import Calls
from ptq.calibrate.walk.own_calls import MOST_SAMPLES, OwnCalls
from ptq.errors import PtqError, warn, warnings_kept
from ptq.execution.batches import Batch, Batches, collected
from ptq.execution.labels import are_classes, labelled, split_pairs
from ptq.execution.patching import inference
from ptq.execution.spool import identity

if TYPE_CHECKING:  # only the commands need the readers of data, which are slow to import
    from ptq.data.samples import Samples
    from ptq.data.sampling import DataOptions

Labelled = tuple[Batch, Any]


@dataclass(frozen=True)
class MeasuringData:
    """What a quantized model is measured on. Each stream is read only as far as it is needed."""

    held_out: Iterable[Labelled] = ()
    own: Iterable[Labelled] = ()
    """Calibration's own batches, for when the held-out ones are missing, or too few to decide."""
    logits: str | None = None
    may_be_scores: bool = False
    """Whether an unnamed output may hold class scores."""
    passes_only_whole: bool = False
    """Whether a result that seems good is measured on all the batches, and not only on enough."""
    function: Callable[[Any], Any] | None = None
    """In the place of `held_out`: one that runs the model on held-out data."""


def given_data(model: nn.Module, held_out: Batches | None) -> MeasuringData:
    """The held-out batches of `ptq.quantize`: as many as may be needed, from across a list."""
    if held_out is None:
        return MeasuringData()
    if callable(held_out):
        return MeasuringData(function=held_out)
    with inference(model):
        batches = collected(model, held_out)
        batches = list(_evenly(batches)) if isinstance(batches, list) else batches
        pairs = list(split_pairs(model, islice(batches, MOST_SAMPLES)))
    if not pairs:
        raise PtqError("held_out is empty")
    has_classes = any(are_classes(label) for _, label in pairs)
    return MeasuringData([(batch, None) for batch, _ in pairs], may_be_scores=has_classes)


def by_part(data: MeasuringData, calls: Calls) -> dict[nn.Module, MeasuringData]:
    """The model, or the parts that a function calls, each with its data.

    That is calibration's own, if there is no other.
    """
    if data.held_out or data.own:
        return {calls.model: data}
    if (watch := calls.own) is None and not data.function:
        own = ((batch, None) for batch in _evenly(calls.spool))
        return {calls.model: MeasuringData(own=own, may_be_scores=calls.has_classes)}
    if data.function:
        watch = OwnCalls(calls.model, calls.sequences.layers)
        with inference(calls.model), watch.watched():
            data.function(calls.model)
    if not (watch and (parts := watch.by_part())):
        raise PtqError(
            "cannot tell whether the quantized model is good: the function makes no call of the "
            "model that can be run again. Pass batches as held_out, or set `quality: none`."
        )
    pairs = {part: [(batch, None) for batch in batches] for part, batches in parts.items()}
    if data.function:
        return {part: MeasuringData(held_out=each) for part, each in pairs.items()}
    return {part: MeasuringData(own=each) for part, each in pairs.items()}


def _evenly(batches: Any) -> Iterator[Batch]:
    """A list's items, in such an order that the first few come from all over it."""
    return (batches[index] for index in spread_keys(0, len(batches)).argsort().tolist())


def used_count(count: int, share: int) -> int:
    """How many of `count` items are left to work on, once the last 1/`share` is held out."""
    return count - math.ceil(count / share)


def split_batches(
    model: nn.Module,
    batches: Batches,
    held_out: Batches | None,
    share: int,
    fewest: int,
    labels: Iterable[Any] | None = None,
) -> tuple[list[Batch], list[Labelled]]:
    """The batches to work on, and at least `fewest` others to measure on, each with its labels.

    Without `held_out`, those are the last 1/`share` of `batches`.
    """
    with inference(model):
        given = list(labelled(model, collected(model, batches)))
        if held_out is not None:
            held = list(labelled(model, collected(model, held_out), labels))
        elif labels is not None:
            raise PtqError("labels belong to held_out, so pass that too")
        else:
            cut = used_count(len(given), share)
            given, held = given[:cut], given[cut:]
    used, held = kept_apart([batch for batch, _ in given], held, fewest, share)
    if not used or len(held) < fewest:
        raise PtqError(
            f"this needs at least 1 batch to work on and {fewest} to hold out, all different; "
            f"there are {len(used)} and {len(held)}"
        )
    return used, held


def kept_apart(
    used: list[Batch], held: list[Labelled], fewest: int, share: int
) -> tuple[list[Batch], list[Labelled]]:
    """The two lists with no batch in both. A held-out batch that repeats a used one is dropped.

    If that leaves under `fewest`, the last 1/`share` of `held` is taken out of `used` instead.
    """
    ours, theirs = list(map(identity, used)), {identity(pair[0]): pair for pair in held}
    fresh = [pair for key, pair in theirs.items() if key not in ours]
    if len(fresh) >= min(fewest, len(theirs)):
        return used, fresh
    keys = list(theirs)[-max(fewest, len(theirs) // share) :]
    warn(f"the held-out batches repeat the others, so {len(keys)} are only measured on")
    rest = [batch for batch, key in zip(used, ours, strict=True) if key not in keys]
    return rest, [theirs[key] for key in keys]


class SampleSplit(NamedTuple):
    used: "Samples"
    held_out: "Samples"

    def measuring_data(
        self, model: nn.Module, read: Callable[..., "Samples"] | None, asked: int
    ) -> MeasuringData:
        """The held-out samples, then further ones that `read` finds, and then calibration's own.

        `asked` is how many samples this split was read with.
        """

        def further() -> Iterator["Samples"]:
            seen, count = {*self.used.identities(), *self.held_out.identities()}, asked
            yield self.held_out
            while read and len(seen) - len(self.used) < MOST_SAMPLES:
                skip, count = count, len(self.used) + 4 * (count - len(self.used))
                with warnings_kept(apart=True):  # they name the user's files, so none is stored
                    more = read(min(count, len(self.used) + MOST_SAMPLES), skip)
                fresh = {key: i for i, key in enumerate(more.identities()) if key not in seen}
                if not fresh:
                    return
                seen |= fresh.keys()
                yield more.select(list(fresh.values()))

        def pairs(parts: Iterable["Samples"]) -> Iterator[Labelled]:
            for samples in parts:
                # One prompt's calls go from noise to picture, so they are taken from all over.
                size = samples.batch_size
                for start in range(0, len(samples), size):
                    some = samples.select(range(start, min(start + size, len(samples))))
                    yield from labelled(model, _evenly(list(some.scored_batches(model))))

        return MeasuringData(pairs(further()), pairs([self.used]))

    def counts(self) -> dict[str, Any]:
        return {"samples": len(self.used), "tokens": self.used.tokens()}


def split_samples(
    read: Callable[[int], "Samples"],
    data: "DataOptions",
    held_out: int,
    share: int,
    insist: bool = False,
    work: str = "calibrating",
) -> SampleSplit:
    """Read a command's data, and set some samples aside to measure on.

    The `held_out` samples come on top of --samples, and none of them equals a sample that is used.
    If the data has none to spare, or with `insist` too few, about 1/`share` of its distinct samples
    is held out instead (at most `held_out`), with a warning.
    """
    for extra in (held_out, 8 * held_out):  # read on if some of them turn out to be repeats
        samples = read(data.samples + extra)
        identities = samples.identities()
        unique = sorted({each: i for i, each in reversed(list(enumerate(identities)))}.values())
        held = [index for index in unique if index >= data.samples][:held_out]
        if len(held) == held_out or len(samples) < data.samples + extra:
            break
    used: Sequence[int] = range(data.samples)
    # With repeats, round down: holding out a sample takes all its copies from calibration.
    repeats = len(unique) < len(samples)
    fallback = min(
        held_out, len(unique) // share if repeats else math.ceil((len(unique) - 1) / share)
    )
    if not held or ((insist or repeats) and len(held) < fallback):
        held = unique[len(unique) - fallback :]
        taken = {identities[index] for index in held}
        used = [i for i, each in enumerate(identities) if each not in taken][: data.samples]
        tokens = samples.select(used).tokens()
        distinct = f", of which {len(unique)} differ" * repeats
        warn(
            f"{data.data} {'gave' if repeats else 'has'} {len(samples)} samples{distinct}, "
            f"and --samples is {data.samples}: "
            f"{work} on {len(used)}"
            f"{f' ({tokens:,} tokens)' if tokens else ''} and holding out {len(held)}"
        )
    return SampleSplit(samples.select(used), samples.select(held))
