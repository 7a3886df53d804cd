"""Choosing scales: by the maximum, by a percentile, or for the least squared error."""

import torch
from torch import Tensor

from ptq.calibrate.observers import Histogram
from ptq.layers.records import scheme_of
from ptq.numerics.codes import round_
from ptq.numerics.schemes import Scheme
from ptq.recipe import InputSpec, WeightSpec

# The fractions of the maximum that the MSE search tries. Inputs have the longer tails.
_WEIGHT_FRACTIONS = [2 ** (-step / 16) for step in range(33)]
_INPUT_FRACTIONS = [2 ** (-step / 16) for step in range(161)]
_INTEGER_FRACTIONS = [1.0, 0.98, 0.96, 0.93, 0.9, 0.85, 0.8, 0.7]
# FP8 loses no precision to a wider range. So try ranges from 1 to 2 times the maximum, to find the
# one that puts the most important weights nearest to codes.
_PHASES = [2 ** (step / 8) for step in range(8)]
# A CPU tries every range on this many weights before moving on, so that they stay in its cache.
_CACHED = 2**16


def weight_scale(weight: Tensor, spec: WeightSpec, power: Tensor | None = None) -> Tensor:
    """One scale for each block of the weight's scheme.

    `power` is the mean square of the input that each weight multiplies. Only `range: weighted` uses
    it.
    """
    scheme = scheme_of(spec)
    rows = scheme.blocks(weight)
    amax = rows.abs().amax(dim=1)
    if spec.range == "percentile":
        real = scheme.blocks(torch.ones_like(weight, dtype=torch.bool)).sum(dim=1, keepdim=True)
        above = real - (real.double() * spec.percentile / 100).ceil().long().minimum(real)
        clipped = rows.abs().topk(int(above.max()) + 1, dim=1).values.gather(1, above)[:, 0]
        amax = torch.where(clipped > 0, clipped, amax)  # a sparse row would lose everything
    elif spec.range == "mse":
        amax = _least_error_range(rows, 1.0, amax, scheme, _WEIGHT_FRACTIONS)
    elif spec.range == "weighted" and power is not None:
        counts = scheme.blocks((power / power.max().clamp(min=1e-30)).expand_as(weight))
        fractions = _INTEGER_FRACTIONS if scheme.format.is_integer else _PHASES
        amax = _least_error_range(rows, counts, amax, scheme, fractions)
    return scheme.scale_for(amax).reshape(scheme.scale_shape(weight.shape))


def input_scale(amax: Tensor, histogram: Histogram | None, spec: InputSpec) -> Tensor:
    """The static scale of a smoothed input. Every range but `max` needs its histogram."""
    scheme = scheme_of(spec)
    if histogram is None:
        return scheme.scale_for(amax)
    edges, counts = histogram.upper_edges(), histogram.counts
    if spec.range == "mse":
        amax = _least_error_range(edges[None], counts, amax[None], scheme, _INPUT_FRACTIONS)[0]
    else:
        may_clip = int(counts.sum().item() * (100 - spec.percentile) / 100)
        index = int((counts.cumsum(0) <= may_clip).sum())
        if index < len(edges) - 1:  # the last bin holds the zeros of a sparse input
            amax = edges[index]
    return scheme.scale_for(amax)


def _least_error_range(
    rows: Tensor, counts: Tensor | float, amax: Tensor, scheme: Scheme, fractions: list[float]
) -> Tensor:
    """For each row, the range with the least squared error, among `fractions` of its maximum.

    `counts` weights each value's error.
    """
    scheme = scheme._replace(margin=0)  # headroom goes on top of the best range
    factors, fmt = amax.new_tensor(fractions), scheme.format
    scales = scheme.scale_for(factors[:, None] * amax)
    step = max(1, _CACHED // rows.shape[1]) if rows.is_cpu else len(rows)
    counts, errors = torch.as_tensor(counts, device=rows.device).expand_as(rows), scales.clone()
    for part in (slice(start, start + step) for start in range(0, len(rows), step)):
        for scale, error in zip(scales[:, part], errors[:, part], strict=True):
            exact = rows[part] / scale[:, None]  # in codes, so that no square overflows
            lost = round_(exact.clone(), fmt).sub_(exact)
            torch.sum(lost.square_().mul_(counts[part]), dim=1, out=error)
    return amax * factors[(errors * (scales / scales[0]).square()).argmin(dim=0)]
