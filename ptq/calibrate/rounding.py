"""GPTQ (Frantar et al., 2022): round column by column, and let later columns absorb the error."""

import torch
from torch import Tensor

from ptq.formats import Format, round_

# The share of the Hessian's diagonal that is added to it. A few thousand rows overfit with less.
DAMPING = 0.2
_COLUMNS_AT_ONCE = 64


def gptq(weight: Tensor, hessian: Tensor, fmt: Format, damping: float = DAMPING) -> Tensor:
    """Codes, in float32, for a weight that is already divided by its scales.

    `weight` is [groups, rows, columns] and `hessian` is [groups, columns, columns].
    """
    # The columns with the strongest inputs go first, while the most others can still help.
    order = hessian.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    spread = _error_spread(hessian, order, damping)
    index = order[:, :, None].expand(-1, -1, weight.shape[1])
    columns = weight.mT.gather(1, index).contiguous()
    for start in range(0, columns.shape[1], _COLUMNS_AT_ONCE):
        stop = start + _COLUMNS_AT_ONCE
        near, within = columns[:, start:stop], spread[:, start:stop, start:stop]
        errors = torch.empty_like(near)
        for i in range(near.shape[1]):
            column = near[:, i : i + 1].baddbmm(within[:, None, :i, i], errors[:, :i], alpha=-1)
            near[:, i : i + 1] = code = round_(column.clone(), fmt)
            torch.sub(column, code, out=errors[:, i : i + 1])
        columns[:, stop:].baddbmm_(spread[:, start:stop, stop:].mT, errors, alpha=-1)
    return torch.empty_like(columns).scatter_(1, index, columns).mT


def _error_spread(hessian: Tensor, order: Tensor, damping: float) -> Tensor:
    """[groups, i, j]: how much of column i's error the later column j takes over.

    That is the inverse Hessian's upper Cholesky factor, with each row divided by its diagonal.
    """
    backwards = order.flip(1)  # factoring it backwards and inverting that spares the inverse
    group = torch.arange(len(order), device=order.device)[:, None, None]
    h = hessian[group, backwards[:, :, None], backwards[:, None, :]]
    # As correlations, with the damping, it is well conditioned in float32 whatever the channels'
    # sizes. A silent column is unrelated to the others, and is rounded to its nearest code.
    size = h.diagonal(dim1=1, dim2=2).sqrt()
    size = size.where(size > 1e-15, 1.0)
    h = h.div_(size[:, :, None]).div_(size[:, None, :])
    h.diagonal(dim1=1, dim2=2).fill_(1 + damping)
    identity = torch.eye(h.shape[1], dtype=h.dtype, device=h.device)
    inverse = torch.linalg.solve_triangular(torch.linalg.cholesky(h), identity, upper=False)
    upper = inverse.div_(size[:, None, :]).flip(1, 2)
    return upper / upper.diagonal(dim1=1, dim2=2)[:, :, None]
