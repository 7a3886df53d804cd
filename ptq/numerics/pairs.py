"""Keeping int8 weights within what the fastest integer kernel of AVX2 sums exactly.

That kernel multiplies two neighbouring weights by inputs of up to 255, and adds the two products
in 16 bits. So the positive codes of a pair may add up to 128 at most, and so may the negative ones.
Large weights are rarely neighbours, so this costs far less than giving up a bit of every weight.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PAIR_LIMIT = 128


def _partners(matrix: Tensor) -> Tensor:
    """For each weight, the other one of its pair. The last of an odd row has a zero."""
    columns = matrix.shape[1]
    return F.pad(matrix, (0, columns % 2)).unflatten(1, (-1, 2)).flip(2).flatten(1)[:, :columns]


def pair_reach(matrix: Tensor) -> Tensor:
    """For each row, the largest sum of a pair's positive weights, or of its negative ones."""
    return torch.maximum(matrix.abs(), (matrix + _partners(matrix)).abs()).amax(dim=1)


def pair_bounds(codes: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and the highest code for each weight, such that every pair keeps the limit.

    `codes` are not rounded yet. The two weights of a pair get equal shares of its room.
    """

    def share(sizes: Tensor) -> Tensor:
        half = PAIR_LIMIT / 2
        return half + ((sizes - _partners(sizes)) / 2).round_().clamp_(-half, half)

    return -share(codes.neg().clamp_(min=0)), share(codes.clamp(min=0))
