"""GPTQ (Frantar et al., 2022): round column by column, and let later columns absorb the error."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ptq import kernels
from ptq.numerics.pairs import pair_bounds
from ptq.numerics.schemes import Scales, Scheme

# The Hessian's diagonal is raised by this share of itself. With less damping, GPTQ overfits a
# calibration set of a few thousand rows.
DAMPING = 0.2
_COLUMNS_AT_ONCE, _ROWS_AT_ONCE = 64, 8192
_OUTPUT_DAMPING, _TURNS = 0.5, 8
_WORTH_TURNS = 0.8  # rows are rounded in turns if at most this share of the error should be left


class Grid(NamedTuple):
    """The values that each weight may take. Every tensor is [rows, columns], like the weight."""

    scheme: Scheme
    steps: Tensor
    zero_points: Tensor | None
    bounds: tuple[Tensor, ...]
    """The lowest and the highest code of each weight, if those are not the format's."""

    @classmethod
    def of(cls, weight: Tensor, scheme: Scheme, fitted: Scales, limit_pairs: bool = False) -> Self:
        def spread(values: Tensor) -> Tensor:
            return scheme.spread(values, weight.shape).expand_as(weight).flatten(1)

        steps, zeros = spread(fitted.scale), fitted.zeros
        bounds = pair_bounds(weight / steps) if limit_pairs else ()
        return cls(scheme, steps, None if zeros is None else spread(zeros), bounds)

    def part(self, index: Any) -> "Grid":
        """The grid of `weight[index]`."""
        zero_points = None if self.zero_points is None else self.zero_points[index]
        return Grid(
            self.scheme, self.steps[index], zero_points, tuple(b[index] for b in self.bounds)
        )

    def values(self, codes: Tensor) -> Tensor:
        return (codes if self.zero_points is None else codes - self.zero_points) * self.steps


def gptq(
    weight: Tensor,
    hessian: Tensor,
    grid: Grid,
    damping: float | Tensor = DAMPING,
    output_hessian: Tensor | None = None,
) -> Tensor:
    """The weight's codes, in float32. `hessian` is [a convolution's groups, columns, columns].

    `output_hessian`, [tiles, rows, rows], says how the errors of each tile of rows combine. Rows
    are then rounded in turns, and later rows absorb errors just as later columns do.
    """
    # Columns with the strongest inputs go first, while many columns remain to absorb their errors.
    order = _strongest_first(hessian)
    spread, matrix = _error_spread(hessian, order, damping), weight.flatten(1)
    if output_hessian is None or not (turns := _turns(output_hessian)):
        # A head is taken some rows at a time, as each step makes several copies of them.
        count = len(matrix) if len(order) > 1 else _ROWS_AT_ONCE
        parts = (slice(start, start + count) for start in range(0, len(matrix), count))
        found = [_by_columns(matrix[rows], grid.part(rows), order, spread) for rows in parts]
        return torch.cat(found).reshape(weight.shape)
    codes, errors = torch.empty_like(matrix), torch.zeros_like(matrix)
    for rows, shares in turns:
        taken_over = shares @ errors.unflatten(0, (len(shares), -1))
        own = grid.part(rows)
        codes[rows] = _by_columns(matrix[rows] + taken_over.flatten(0, 1), own, order, spread)
        errors[rows] = matrix[rows] - own.values(codes[rows])
    return codes.reshape(weight.shape)


def _by_columns(matrix: Tensor, grid: Grid, order: Tensor, spread: Tensor) -> Tensor:
    groups, scheme = torch.arange(len(order), device=order.device)[:, None], grid.scheme

    def by_column(values: Tensor) -> Tensor:
        return values.reshape(len(order), -1, order.shape[1]).mT.contiguous()[groups, order]

    if grid.zero_points is not None:  # a constant added to a weight changes none of the errors
        matrix = matrix + grid.zero_points * grid.steps
    # Errors move along a row. If the row has one scale, they can be counted in codes throughout.
    steps = by_column(grid.steps) if scheme.grouped else None
    errors = by_column(matrix if scheme.grouped else matrix / grid.steps)
    bounds = [by_column(each) for each in grid.bounds]
    columns = errors.clone()  # each takes up the errors before it, and then becomes its codes
    for start in range(0, columns.shape[1], _COLUMNS_AT_ONCE):
        near, later = slice(start, stop := start + _COLUMNS_AT_ONCE), slice(stop, None)
        kernels.round_columns(
            scheme,
            columns[:, near],
            errors[:, near],
            spread[:, near, near],
            None if steps is None else steps[:, near],
            [each[:, near] for each in bounds],
        )
        columns[:, later].baddbmm_(spread[:, near, later].mT, errors[:, near])
    return columns[groups, order.argsort(dim=1)].mT.reshape(matrix.shape)


def _turns(output_hessian: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each turn, its rows, and their shares of the earlier rows' errors: [tiles, rows, tile].

    Empty if the rows hardly affect each other, as in an MLP. An attention head's do.
    """
    order, (tiles, size, _) = _strongest_first(output_hessian), output_hessian.shape
    upper = _upper_factor(output_hessian, order, _OUTPUT_DAMPING)
    left = upper.diagonal(dim1=1, dim2=2).square().sum() / upper.square().sum()
    if not left < _WORTH_TURNS:
        return []
    firsts = size * torch.arange(tiles, device=order.device)[:, None]
    places, count, turns = order.argsort(dim=1)[:, None], -(-size // _TURNS), []
    for start in range(0, size, count):
        own = slice(start, start + count)
        shares = torch.linalg.solve_triangular(
            upper[:, own, own].mT, upper[:, :, own].mT, upper=False
        )
        turns.append(((firsts + order[:, own]).flatten(), shares.take_along_dim(places, dim=2)))
    return turns


def _strongest_first(hessian: Tensor) -> Tensor:
    return hessian.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)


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


def _error_spread(hessian: Tensor, order: Tensor, damping: float | Tensor) -> Tensor:
    """[groups, i, j]: how much of column i's error the later column j takes over.

    Errors are counted from the exact weight. This is then the U of H = U D Uᵀ, with U upper
    triangular, so the Hessian is never inverted (Chee et al., 2023).
    """
    upper = _upper_factor(hessian, order, damping)
    return upper.div_(upper.diagonal(dim1=1, dim2=2).clone()[:, None, :])


def _upper_factor(hessian: Tensor, order: Tensor, damping: float | Tensor) -> Tensor:
    """The upper triangular U for which U Uᵀ is the damped Hessian, taken in this order."""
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
    h.diagonal(dim1=1, dim2=2).fill_(1).add_(damping)
    return torch.linalg.cholesky(h).mul_(size[:, :, None]).flip(1, 2)
