"""Splitting a command's data into samples to work on and samples to measure on."""

import math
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

    The `held_out` samples come on top of --samples. If the data has none to spare, or with `insist`
    too few, about 1/`share` of it is held out instead (at most `held_out`), with a warning.
    """
    source = getattr(model, "name_or_path", None) if checkpoint is None else str(checkpoint)
    loader = processor_loader(model, source, options)
    samples = read_samples(model, loader, data, data.samples + held_out)
    count = data.samples
    spare = min(held_out, math.ceil((len(samples) - 1) / share))
    if len(samples) <= count or (insist and len(samples) - spare < count):
        count = len(samples) - spare
        tokens = f" ({samples[:count].tokens():,} tokens)" if samples.tokens() else ""
        warn(
            f"{data.data} has {len(samples)} samples, and --samples is {data.samples}: "
            f"{'training' if checkpoint else 'calibrating'} on {count}{tokens} and holding out "
            f"{len(samples) - count}"
        )
    return Split(samples[:count], samples[count:])
