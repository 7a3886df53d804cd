"""Observing the activations that have a `Quantizer` but no weight: outputs, caches, attention."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor


class ActivationRanges:
    """The lowest and the highest value of each channel, for some activations."""

    def __init__(self) -> None:
        self.ends: dict[Any, Tensor] = {}
        """[2, channels] for each activation that was seen, by the caller's key for it."""

    def update(self, key: Hashable, rows: Tensor) -> None:
        """`rows` is [tokens or pixels, channels], without padding."""
        if rows.numel():
            ends = torch.stack([rows.amin(dim=0), rows.amax(dim=0)]).float()
            self.ends[key] = torch.stack(torch.cat([ends, self.ends.get(key, ends)]).aminmax(dim=0))

    def merge(self, gather: Callable[[Any], Iterable[Any]]) -> None:
        """Take in what the other processes saw. `gather` returns every process's argument."""
        for key, ends in [item for part in gather(self.ends) for item in part.items()]:
            self.update(key, ends)
