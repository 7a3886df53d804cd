"""GPTQ (Frantar et al., 2022): round column by column, and let later columns absorb the error."""

import torch
from torch import Tensor

from ptq.numerics.pairs import pair_bounds
from ptq.numerics.schemes import Scheme

# The Hessian's diagonal is raised by this share of itself. With less damping, GPTQ overfits a
# calibration set of a few thousand rows.
DAMPING = 0.2
_COLUMNS_AT_ONCE = 64


def gptq(
    weight: Tensor,
    hessian: Tensor,
    scheme: Scheme,
    scale: Tensor,
    damping: float = DAMPING,
    zero_point: Tensor | None = None,
    limit_pairs: bool = False,
) -> Tensor:
    """The weight's codes, in float32. `hessian` is [a convolution's groups, columns, columns]."""
    # Columns with the strongest inputs go first, while many columns remain to absorb their errors.
    order = hessian.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    spread = _error_spread(hessian, order, damping)
    index = order[:, :, None].expand(-1, -1, len(weight) // len(hessian))

    def by_column(values: Tensor) -> Tensor:
        return values.reshape(len(hessian), -1, hessian.shape[1]).mT.gather(1, index).contiguous()

    # Errors move along a row. If the row has one scale, they can be counted in codes throughout.
    steps = scheme.spread(scale, weight.shape)
    column_steps = by_column(steps) if scheme.grouped else None
    if zero_point is not None:  # a constant added to a weight changes none of the errors
        weight = weight + scheme.spread(zero_point, weight.shape) * steps
    exact = by_column(weight if scheme.grouped else weight / steps)
    bounds = [by_column(each) for each in pair_bounds(weight / steps)] if limit_pairs else []
    columns = exact.clone()  # each takes up the errors before it, and is then replaced by its codes
    for start in range(0, columns.shape[1], _COLUMNS_AT_ONCE):
        stop = start + _COLUMNS_AT_ONCE
        near, within = columns[:, start:stop], spread[:, start:stop, start:stop]
        errors = exact[:, start:stop]
        for i in range(near.shape[1]):
            column = near[:, i : i + 1].baddbmm(within[:, None, :i, i], errors[:, :i])
            if bounds:
                column.clamp_(*(each[:, start + i, None] for each in bounds))
            step = None if column_steps is None else column_steps[:, start + i, None]
            codes, values = scheme.round_column(column, step)
            near[:, i : i + 1] = codes
            errors[:, i : i + 1].sub_(values)
        columns[:, stop:].baddbmm_(spread[:, start:stop, stop:].mT, errors)
    return torch.empty_like(columns).scatter_(1, index, columns).mT.reshape(weight.shape)


def drift_corrected(weight: Tensor, hessian: Tensor, missing: Tensor, damping: float) -> Tensor:
    """The weight that, on the quantized model's inputs x, comes nearest to the float output.

    `hessian` is Σ x xᵀ. `missing` is Σ (y_float - y_quant) xᵀ, summed apart for each of two halves
    of the rows. What the halves disagree on is noise, which a correction would only add to the
    output. So the least-squares correction is scaled down to the share that they agree on.
    """
    size = hessian.diagonal().sqrt()
    size = size.where(size > 1e-15, 1.0)
    correlations = hessian / size[:, None] / size
    correlations.diagonal().fill_(1 + damping)
    lower = torch.linalg.cholesky(correlations)
    first, second = (torch.linalg.solve_triangular(lower, h.T, upper=False) for h in missing / size)
    both, unit = first + second, (first.abs() + second.abs()).max()
    agreed = 1 - ((first - second) / unit).square().sum() / (both / unit).square().sum()
    change = torch.linalg.solve_triangular(lower.T, both, upper=True)
    return weight + change.T * (agreed.nan_to_num(0.0).clamp(min=0) / size)


def _error_spread(hessian: Tensor, order: Tensor, damping: float) -> Tensor:
    """[groups, i, j]: how much of column i's error the later column j takes over.

    Errors are counted from the exact weight. This is then the U of H = U D Uᵀ, with U upper
    triangular, so the Hessian is never inverted (Chee et al., 2023).
    """
    # A Cholesky factor is lower triangular, so factor the Hessian in reverse order.
    backwards = order.flip(1)
    group = torch.arange(len(order), device=order.device)[:, None, None]
    h = hessian[group, backwards[:, :, None], backwards[:, None, :]]
    # Normalized to correlations and damped, the Hessian is well conditioned in float32 whatever the
    # channels' sizes. A column whose input is all zeros correlates with no other column, so it is
    # simply rounded to its nearest code.
    size = h.diagonal(dim1=1, dim2=2).sqrt()
    size = size.where(size > 1e-15, 1.0)
    h = h.div_(size[:, :, None]).div_(size[:, None, :])
    h.diagonal(dim1=1, dim2=2).fill_(1 + damping)
    upper = torch.linalg.cholesky(h).mul_(size[:, :, None]).flip(1, 2)
    return upper.div_(upper.diagonal(dim1=1, dim2=2).clone()[:, None, :])
