"""Choosing scales: by the maximum, by a percentile, or for the least squared error."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ptq import kernels
from ptq.calibrate.observe.observers import Histogram
from ptq.layers.records import scheme_of
from ptq.numerics.codes import round_
from ptq.numerics.pairs import pair_reach
from ptq.numerics.schemes import Scheme
from ptq.recipe import InputSpec, WeightSpec

# The fractions of the maximum that the MSE search tries. Inputs have the longer tails.
_WEIGHT_FRACTIONS = [2 ** (-step / 16) for step in range(33)]
_INPUT_FRACTIONS = [2 ** (-step / 16) for step in range(161)]
_INT8_FRACTIONS = [1.0, 0.98, 0.96, 0.93, 0.9, 0.85, 0.8, 0.7]
_INT4_FRACTIONS = [1 - step / 32 for step in range(14)]
# FP8 loses no precision to a wider range. So try ranges from 1 to 2 times the maximum, to find the
# one that puts the most important weights nearest to codes.
_PHASES = [2 ** (step / 8) for step in range(8)]
_FP4_FRACTIONS = [*_PHASES, *(2 ** (-step / 8) for step in range(1, 4))]
# A CPU tries every range on this many weights before moving on, so that they stay in its cache.
_CACHED = 2**16


class WeightRange(NamedTuple):
    scale: Tensor
    """One for each block of the weight's scheme."""
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None


def global_weight_scale(weight: Tensor, spec: WeightSpec) -> Tensor | None:
    """With room for the search to try ranges up to twice a group's maximum."""
    return scheme_of(spec).global_scale_for(2 * weight.abs().max())


def weight_range(
    weight: Tensor,
    spec: WeightSpec,
    power: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> WeightRange:
    """Choose the weight's scales, and any zero points.

    `power` is the mean square of the input that each weight multiplies. Only `range: weighted` uses
    it.
    """
    scheme, middle = scheme_of(spec), None
    rows, fmt = scheme.blocks(weight), scheme.format
    if spec.zero_point:
        low, high = rows.amin(dim=1).clamp(max=0), rows.amax(dim=1).clamp(min=0)
        middle, amax = (low + high) / 2, (high - low) * (fmt.largest / (fmt.largest - fmt.lowest))
    elif spec.limit_pairs and weight.dim() == 2:
        amax = pair_reach(weight).reshape(len(rows), -1).amax(dim=1)
    else:
        amax = rows.abs().amax(dim=1)
    search = partial(_least_error_range, global_scale=global_scale, middle=middle)
    if spec.range == "percentile":
        real = scheme.blocks(torch.ones_like(weight, dtype=torch.bool)).sum(dim=1, keepdim=True)
        above = real - (real.double() * spec.percentile / 100).ceil().long().minimum(real)
        clipped = rows.abs().topk(int(above.max()) + 1, dim=1).values.gather(1, above)[:, 0]
        amax = torch.where(clipped > 0, clipped, amax)  # a sparse row would lose everything
    elif spec.range == "mse":
        fractions = _WEIGHT_FRACTIONS if fmt.bits == 8 else _fractions(scheme)
        amax = search(rows, 1.0, amax, scheme, fractions)
    elif spec.range == "weighted" and power is not None:
        counts = scheme.blocks((power / power.max().clamp(min=1e-30)).expand_as(weight))
        amax = search(rows, counts, amax, scheme, _fractions(scheme))
    scale, shape = scheme.scale_for(amax, global_scale), scheme.scale_shape(weight.shape)
    zero_point = None if middle is None else _zero_point(middle, scale, scheme).reshape(shape)
    return WeightRange(scale.reshape(shape), zero_point, global_scale)


def _fractions(scheme: Scheme) -> list[float]:
    if scheme.scale_format == "e8m0":
        return [1.0, 0.5, 2.0]
    if scheme.format.is_integer:
        return _INT8_FRACTIONS if scheme.format.bits == 8 else _INT4_FRACTIONS
    return _PHASES if scheme.format.bits == 8 else _FP4_FRACTIONS


def _zero_point(middle: Tensor, scale: Tensor, scheme: Scheme) -> Tensor:
    """The code of zero that puts `middle` in the middle of the codes."""
    fmt = scheme.format
    return round_((fmt.lowest + fmt.largest) / 2 - middle / scale, fmt)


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
    rows: Tensor,
    counts: Tensor | float,
    amax: Tensor,
    scheme: Scheme,
    fractions: list[float],
    global_scale: Tensor | None = None,
    middle: Tensor | None = None,
) -> Tensor:
    """For each row, the range with the least squared error, among `fractions` of its maximum.

    `counts` weights each value's error. `middle` is each row's centre, if it has a zero point.
    """
    scheme = scheme._replace(margin=0)  # headroom goes on top of the best range
    factors, fmt = amax.new_tensor(fractions), scheme.format
    scales = scheme.scale_for(factors[:, None] * amax, global_scale)
    counts = torch.as_tensor(counts, device=rows.device).expand_as(rows)
    if middle is None and (vector := kernels.one_pass_kernels(rows)):
        errors = vector.rounding_errors(rows, counts, scales, fmt)
    else:
        errors = _rounding_errors(rows, counts, scales, scheme, middle)
    return amax * factors[(errors * (scales / scales[0]).square()).argmin(dim=0)]


def _rounding_errors(
    rows: Tensor, counts: Tensor, scales: Tensor, scheme: Scheme, middle: Tensor | None
) -> Tensor:
    """Each row's squared error at each of its scales. It is in codes, so no square overflows."""
    step, errors = max(1, _CACHED // rows.shape[1]) if rows.is_cpu else len(rows), scales.clone()
    for part in (slice(start, start + step) for start in range(0, len(rows), step)):
        for scale, error in zip(scales[:, part], errors[:, part], strict=True):
            exact = rows[part] / scale[:, None]
            if middle is not None:
                exact += _zero_point(middle[part], scale, scheme)[:, None]
            lost = round_(exact.clone(), scheme.format).sub_(exact)
            torch.sum(lost.square_().mul_(counts[part]), dim=1, out=error)
    return errors
