"""Streaming statistics of a layer's input. Each is bounded in size, and two can be merged."""

from functools import lru_cache
from math import isqrt
from typing import Self

import torch
from torch import Tensor

from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.kernels.float32 import add_product, product
from ptq.numerics.quantizer import InputTransform


class Extremes:
    """Each channel's highest and lowest value, in each of several cross-validation folds.

    The input rows are split among the folds. A search can then set a range from all folds but one,
    and measure the clipping on the fold that it held out. Neighbouring tokens are alike, so a fold
    takes runs of consecutive rows. The runs start short, so that every fold fills early, and
    lengthen as rows arrive. They do not depend on the size of a batch.
    """

    FOLDS = 8

    def __init__(self, channels: int, device: torch.device) -> None:
        self.low = torch.full((self.FOLDS, channels), torch.inf, dtype=torch.float32, device=device)
        self.high = -self.low
        self.rows = 0

    def update(self, rows: Tensor, start: int) -> None:
        """`start` counts the rows before these, including those that other ranks have seen."""
        self.rows += len(rows)
        while len(rows):
            run = isqrt(start) // 2
            count, fold = (2 * run + 2) ** 2 - start, run % self.FOLDS
            part, rows, start = rows[:count], rows[count:], start + count
            self.high[fold].clamp_(min=part.amax(dim=0))
            self.low[fold].clamp_(max=part.amin(dim=0))

    def is_finite(self) -> Tensor:
        return (self.high.max() < torch.inf) & (self.low.min() > -torch.inf)

    def merge(self, other: Self) -> None:
        self.high, self.low = self.high.maximum(other.high), self.low.minimum(other.low)
        self.rows += other.rows

    @property
    def amax(self) -> Tensor:
        return torch.maximum(self.high, -self.low).amax(dim=0).clamp(min=0)

    def after(self, transform: InputTransform) -> Tensor:
        """Each channel's largest magnitude after a transform. With a rotation, a bound on it."""
        ends = torch.stack([self.high.amax(dim=0), self.low.amin(dim=0)])
        largest, size = transform.unrotated()(ends).abs().amax(dim=0), transform.rotation
        return largest.reshape(-1, size).norm(dim=1).repeat_interleave(size) if size else largest


class Reservoir:
    """Up to `SIZE` rows, sampled evenly from all the rows, whatever the size of a batch.

    Each row has a key, by its place among all rows. Those with the smallest keys are the sample.
    """

    SIZE = 1024

    def __init__(self) -> None:
        self.rows: list[Tensor] = []
        self.keys: list[Tensor] = []

    def update(self, rows: Tensor, start: int) -> None:
        """`start` is as in `Extremes.update`."""
        keys, chosen = _contenders(start, len(rows), rows.device)
        self.rows.append(rows.index_select(0, chosen).float())
        self.keys.append(keys)
        if sum(map(len, self.keys)) > 2 * self.SIZE or len(self.keys) > self.SIZE:
            self.sample()

    def merge(self, other: Self) -> None:
        self.rows += other.rows
        self.keys += other.keys

    def sample(self) -> Tensor:
        """The rows in the order of their keys, so that any prefix is an even sample too."""
        keys, order = (each[: self.SIZE] for each in torch.cat(self.keys).sort(stable=True))
        rows = torch.cat(self.rows)
        self.rows, self.keys = [rows.index_select(0, order)], [keys]
        return self.rows[0]


@lru_cache(maxsize=64)  # a block's layers mostly have the same number of rows
def _contenders(start: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The keys of those of these rows that may end up in the sample, and their indices.

    The keys are spread so evenly that the number below any bound is within a few of its share.
    """
    # Counted on the host, so that it need not wait for the device.
    wanted = int((spread_keys(start, count) < (Reservoir.SIZE + 32) / (start + count)).sum())
    return spread_keys(start, count, device).topk(wanted, largest=False)


def spread_keys(start: int, count: int, device: torch.device | None = None) -> Tensor:
    """Sampling keys in [0, 1) for `count` rows from row `start`, from the golden-ratio sequence.

    The rows with the smallest keys are spread evenly, and do not line up with a period in the data.
    """
    golden = (5**0.5 - 1) / 2
    places = torch.arange(start + 1, start + count + 1, dtype=torch.float64, device=device)
    return (places * golden).frac()


class Hessian:
    """GPTQ's Hessian for each convolution group: the sum of x xᵀ over input rows or patches."""

    def __init__(self, groups: int, columns: int, device: torch.device) -> None:
        self.sum = torch.zeros(groups, columns, columns, dtype=torch.float32, device=device)
        self.drift: Tensor | None = None
        """For a sequential layer, Σ (x_float - x_quant) xᵀ over each half of the rows."""
        self.residual_error: Tensor | None = None
        """For one that adds to a residual stream s, likewise Σ (s_float - s_quant) xᵀ."""
        self.rows = 0

    def update(self, rows: Tensor) -> None:
        """Add to the upper triangle only, in strips, which nearly halves the work."""
        columns = rows.T.contiguous().unflatten(0, (len(self.sum), -1))
        for strip in self._strips():
            onward = slice(strip.start, None)
            add_product(self.sum[:, strip, onward], columns[:, strip], columns[:, onward])
        self.rows += len(rows)

    def finish(self, ranks: ProcessGroup, owner: int) -> None:
        """Fill in the lower triangle, and sum over the ranks. Only rank `owner` gets the sums."""
        for strip in self._strips():
            self.sum[:, strip.stop :, strip] = self.sum[:, strip, strip.stop :].mT
        for tensor in (self.sum, self.drift, self.residual_error):
            if tensor is not None:
                ranks.add_up(tensor, owner)
        self.rows = sum(ranks.gather(self.rows))

    def missing(self, weight: Tensor) -> Tensor | None:
        """Σ (y_float - y_quant) xᵀ over each half of the rows. None if no drift was observed."""
        if self.drift is None:
            return self.residual_error
        own = torch.stack([product(weight, half.T) for half in self.drift])
        return own if self.residual_error is None else own + self.residual_error

    def _strips(self) -> list[slice]:
        size = max(192, self.sum.shape[1] // 8)
        return [slice(start, start + size) for start in range(0, self.sum.shape[1], size)]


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
        bins = (octaves_down * self.PER_OCTAVE).clamp(0, self.BINS - 1).long().flatten()
        self.counts.scatter_add_(0, bins, bins.new_ones(()).expand_as(bins))  # bincount would wait

    def merge(self, other: Self) -> None:
        self.counts += other.counts

    def upper_edges(self) -> Tensor:
        """Each bin's largest magnitude, from `amax` downwards."""
        bins = torch.arange(self.BINS, dtype=self.amax.dtype, device=self.amax.device)
        return self.amax * torch.exp2(-bins / self.PER_OCTAVE)
