"""Streaming statistics of a layer's input. Each is bounded in size, and two can be merged."""

from typing import Self

import torch
from torch import Tensor


class ChannelMax:
    """The largest magnitude in each channel, and how many rows were seen."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self.amax = torch.zeros(channels, dtype=torch.float32, device=device)
        self.rows = 0

    def update(self, rows: Tensor) -> None:
        if len(rows):
            self.amax = torch.maximum(self.amax, rows.abs().amax(dim=0).float())
            self.rows += len(rows)

    def merge(self, other: Self) -> None:
        self.amax = torch.maximum(self.amax, other.amax)
        self.rows += other.rows


class Histogram:
    """Counts of magnitudes up to `amax`, in bins that each span 0.14% of their value.

    The bins are logarithmic because an outlier can be 10,000 times the typical value.
    """

    PER_OCTAVE = 512
    BINS = 32 * PER_OCTAVE

    def __init__(self, amax: Tensor) -> None:
        self.amax = amax
        self.counts = torch.zeros(self.BINS, dtype=torch.int64, device=amax.device)

    def update(self, values: Tensor) -> None:
        octaves_down = -(values.abs().float() / self.amax).log2()
        bins = (octaves_down * self.PER_OCTAVE).clamp(0, self.BINS - 1).long()
        self.counts += torch.bincount(bins.flatten(), minlength=self.BINS)

    def merge(self, other: Self) -> None:
        self.counts += other.counts

    def upper_edges(self) -> Tensor:
        """Each bin's largest magnitude, from `amax` downwards."""
        return self.amax * torch.exp2(-torch.arange(self.BINS).to(self.amax) / self.PER_OCTAVE)
