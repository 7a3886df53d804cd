"""Choosing scales: by the maximum, by a percentile, or for the least squared error."""

from torch import Tensor

from ptq import kernels
from ptq.calibrate.observe.observers import Histogram
from ptq.layers.records import scheme_of
from ptq.numerics.schemes import Scales
from ptq.recipe import InputSpec, WeightSpec

# The multiples of an input's maximum that `range: mse` tries. Inputs have long tails.
_INPUT_TRIALS = [2 ** (-step / 16) for step in range(161)]


def global_weight_scale(weight: Tensor, spec: WeightSpec) -> Tensor | None:
    """With room for the search to try ranges up to twice a group's maximum."""
    return scheme_of(spec).global_scale_for(2 * weight.abs().max())


def weight_scales(
    weight: Tensor,
    spec: WeightSpec,
    power: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Scales:
    """`Scheme.fit`, with a recipe's settings."""
    return scheme_of(spec).fit(
        weight,
        spec.range,
        percentile=spec.percentile,
        power=power,
        zero_point=spec.zero_point,
        limit_pairs=spec.limit_pairs and weight.dim() == 2,
        signed=spec.signed_scales,
        global_scale=global_scale,
        errors=kernels.rounding_errors,
    )


def input_scale(amax: Tensor, histogram: Histogram | None, spec: InputSpec) -> Tensor:
    """The static scale of a smoothed input. Every range but `max` needs its histogram."""
    scheme = scheme_of(spec)
    if histogram is None:
        return scheme.scale_for(amax)
    edges, counts = histogram.upper_edges(), histogram.counts
    if spec.range == "mse":
        amax = scheme.best_range(
            edges[None], counts, amax[None], _INPUT_TRIALS, kernels.rounding_errors
        )[0]
    else:
        may_clip = int(counts.sum().item() * (100 - spec.percentile) / 100)
        index = int((counts.cumsum(0) <= may_clip).sum())
        if index < len(edges) - 1:  # the last bin holds the zeros of a sparse input
            amax = edges[index]
    return scheme.scale_for(amax)
