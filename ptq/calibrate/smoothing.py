"""SmoothQuant multipliers: the input is multiplied by them and the weight divided."""

import torch
from torch import Tensor


def multiplier(input_max: Tensor, column_max: Tensor, alpha: float) -> Tensor:
    """w^(1 - alpha) / a^alpha for each input channel, finite and positive for any a and w."""
    # A channel that was silent in calibration may wake later, so it is taken for a typical one.
    # A weight column of zeros ignores its channel, so that channel should not set the scale.
    a = _filled(input_max, quantile=0.5)
    w = _filled(column_max, quantile=0.0)
    return (w.pow(1 - alpha) / a.pow(alpha)).clamp(2.0**-60, 2.0**60).float()


def _filled(maxima: Tensor, quantile: float) -> Tensor:
    """In float64, with zeros replaced by a quantile of the others."""
    maxima = maxima.double()
    live = maxima > 0
    if not live.any():
        return torch.ones_like(maxima)
    return torch.where(live, maxima, maxima[live].quantile(quantile))
