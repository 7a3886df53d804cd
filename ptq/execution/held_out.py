"""Keeping the batches that are measured on apart from those that are worked on."""

from typing import Any

from ptq.errors import warn
from ptq.execution.batches import Batch
from ptq.execution.spool import identity

Labelled = tuple[Batch, Any]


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
