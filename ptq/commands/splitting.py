"""Splitting a command's data into samples to work on and samples to measure on."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ptq.commands.opening import processor_loader
from ptq.data.samples import Samples, read_samples
from ptq.data.sampling import DataOptions
from ptq.errors import warn
from ptq.models.loading import ModelOptions


class Split(NamedTuple):
    used: Samples
    held_out: Samples

    def counts(self) -> dict[str, Any]:
        return {"samples": len(self.used), "tokens": self.used.tokens()}


def split_samples(
    model: nn.Module,
    options: ModelOptions,
    data: DataOptions,
    held_out: int,
    share: int,
    insist: bool = False,
    checkpoint: Path | None = None,
) -> Split:
    """Read the data, and set some samples aside to measure on.

    The `held_out` samples come on top of --samples, and none of them equals a sample that is used.
    If the data has none to spare, or with `insist` too few, about 1/`share` of its distinct samples
    is held out instead (at most `held_out`), with a warning.
    """
    source = getattr(model, "name_or_path", None) if checkpoint is None else str(checkpoint)
    loader = processor_loader(model, source, options)
    for extra in (held_out, 8 * held_out):  # read on if some of them turn out to be repeats
        samples = read_samples(model, loader, data, data.samples + extra)
        identities = samples.identities()
        firsts = sorted({each: i for i, each in reversed(list(enumerate(identities)))}.values())
        held = [index for index in firsts if index >= data.samples][:held_out]
        if len(held) == held_out or len(samples) < data.samples + extra:
            break
    used: Sequence[int] = range(data.samples)
    # A sample that repeats stands for much of the data, so one of only a few is not given up.
    repeats = len(firsts) < len(samples)
    spare = min(held_out, len(firsts) // share if repeats else math.ceil((len(firsts) - 1) / share))
    if not held or ((insist or repeats) and len(held) < spare):
        held = firsts[len(firsts) - spare :]
        taken = {identities[index] for index in held}
        used = [i for i, each in enumerate(identities) if each not in taken][: data.samples]
        tokens = samples.select(used).tokens()
        distinct = f", of which {len(firsts)} differ" * repeats
        warn(
            f"{data.data} {'gave' if repeats else 'has'} {len(samples)} samples{distinct}, "
            f"and --samples is {data.samples}: "
            f"{'training' if checkpoint else 'calibrating'} on {len(used)}"
            f"{f' ({tokens:,} tokens)' if tokens else ''} and holding out {len(held)}"
        )
    return Split(samples.select(used), samples.select(held))
