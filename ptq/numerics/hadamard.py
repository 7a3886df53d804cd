"""The block Hadamard rotation, which spreads an outlier over the channels of its block."""

import torch
from torch import Tensor


def rotate(x: Tensor, size: int) -> Tensor:
    """Multiply each run of `size` values on the last axis by Sylvester's orthonormal matrix.

    `size` is a power of two. The matrix is symmetric, so rotating twice gives `x` back.
    """
    matrix = pair = x.new_tensor([[1, 1], [1, -1]])
    while len(matrix) < size:
        matrix = torch.kron(matrix, pair)
    return (x.unflatten(-1, (x.shape[-1] // size, size)) @ matrix / size**0.5).flatten(-2)
