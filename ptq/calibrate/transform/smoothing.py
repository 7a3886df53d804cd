"""SmoothQuant multipliers: the input is multiplied by them and the weight divided."""

from typing import NamedTuple

import torch
from torch import Tensor

from ptq.numerics.quantizer import InputTransform


class InputPlan(NamedTuple):
    """The transform that calibration chose for a layer's input, and how it came to that choice."""

    transform: InputTransform
    alpha: float | None = None
    cap: float = 1.0
    """A quantile of the smoothed channels' maxima. Channels above it are scaled down to it."""
    headroom: float = 1.0
    """The input's range, as a multiple of its smoothed maximum."""
    folded_into: str | None = None
    """The module that applies the multiplier, if the layer itself does not."""


def multiplier(input_max: Tensor, column_max: Tensor, alpha: float) -> Tensor:
    """w^(1 - alpha) / a^alpha for each input channel, finite and positive for any a and w.

    `input_max` may have a leading axis, for several sets of maxima at once.
    """
    # A channel that was all zeros in calibration may be active later, so it gets the median
    # maximum. A weight column of zeros ignores its channel, so it gets the smallest maximum, to
    # keep that channel from setting the input's scale.
    a = _filled(input_max, quantile=0.5)
    w = _filled(column_max, quantile=0.0)
    return (w.pow(1 - alpha) / a.pow(alpha)).clamp(2.0**-60, 2.0**60).float()


def _filled(maxima: Tensor, quantile: float) -> Tensor:
    """The maxima in float64, with zeros replaced by a quantile of the nonzero ones."""
    maxima = maxima.double()
    live = maxima > 0
    if maxima.is_cpu and live.all():  # on a GPU, asking would take longer than the work
        return maxima
    typical = maxima.where(live, torch.nan).nanquantile(quantile, dim=-1, keepdim=True)
    return torch.where(live, maxima, typical.nan_to_num(1.0))
