"""GPTQ from the sample of a layer's input that the first pass keeps.

It needs no further pass over the data, and holds only one small Hessian at a time. A thousand rows
show the input's strongest correlations, which is where most of GPTQ's gain comes from.
"""

import torch
from torch import Tensor

from ptq.calibrate.observe.statistics import InputStats
from ptq.calibrate.solve.rounding import Grid, gptq
from ptq.kernels.float32 import product
from ptq.numerics.quantizer import InputTransform

_MOST_COLUMNS = 2048  # errors are passed on within runs of at most this many
_LEAST_DAMPING, _MOST_DAMPING = 0.3, 100.0
_FEWEST_ROWS = 32


def suits_sampling(stats: InputStats) -> bool:
    """Whether the sample's rows are what the weight multiplies. They are not a kernel's patches."""
    geometry = stats.candidate.geometry
    is_matmul = geometry.groups == 1 and geometry.reduction == geometry.in_channels
    return is_matmul and stats.extremes.rows >= _FEWEST_ROWS


def sampled_gptq(
    weight: Tensor, stats: InputStats, transform: InputTransform, grid: Grid
) -> Tensor:
    """The weight's codes, in float32."""
    centred = transform._replace(shift=stats.centre(transform.shift))
    rows = centred(stats.sample) * stats.outlier_factors(stats.sample)[:, None]
    floor = transform.on_power(stats.peak_power()) * len(rows)
    matrix, codes = weight.flatten(1), []
    size = -(-matrix.shape[1] // -(-matrix.shape[1] // _MOST_COLUMNS))
    for start in range(0, matrix.shape[1], size):
        run = slice(start, start + size)
        columns = rows[:, run].T.contiguous()
        hessian = product(columns, columns)
        hessian.diagonal().clamp_(min=floor[run])
        own, damping = (slice(None), run), _damping(columns, hessian)
        codes.append(gptq(matrix[own], hessian[None], grid.part(own), damping))
    return torch.cat(codes, dim=1).reshape(weight.shape)


def _damping(columns: Tensor, hessian: Tensor) -> Tensor:
    """Enough to shrink the correlations by the share that is chance (Ledoit and Wolf, 2004).

    Where a sample shows nothing else, GPTQ would fit its noise. It then rounds to the nearest code.
    """
    sizes = hessian.diagonal().sqrt().clamp(min=1e-15)
    seen = (hessian / sizes / sizes[:, None]).fill_diagonal_(0).square_().sum()
    squares = (columns / sizes[:, None]).square_()
    chance = squares.sum(dim=0).square().sum() - squares.square().sum()
    ratio = (chance / (seen - chance).clamp(min=0)).nan_to_num(_MOST_DAMPING)
    return _LEAST_DAMPING + ratio.clamp(0, _MOST_DAMPING)
