"""4-bit codes, two to a byte along each row, with the first in the low half.

An int4 nibble is the code plus 8. Any other is the code's place in its format's `levels`.
compressed-tensors stores int4 and e2m1 in just this way.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ptq.numerics.codes import nearest_level
from ptq.numerics.constants import constant, kept
from ptq.numerics.formats import Format


def nibble_values(fmt: Format) -> list[float]:
    """The value of each of the 16 nibbles."""
    return [float(value) for value in fmt.levels or range(-8, 8)]


def pack(codes: Tensor, fmt: Format) -> Tensor:
    """[rows, columns] of codes in float32, as [rows, half the columns] bytes. Odd rows end in 0."""
    codes = F.pad(codes, (0, codes.shape[1] % 2))
    if fmt.is_integer:
        nibbles = (codes + 8).to(torch.uint8)
    else:
        by_rank = [fmt.levels.index(level) for level in fmt.rising_levels]
        nibbles = constant(by_rank, codes, torch.uint8)[nearest_level(codes, fmt)]
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def unpack(packed: Tensor, fmt: Format, columns: int) -> Tensor:
    """The inverse of `pack`."""
    table = kept(_pairs, fmt, packed, torch.float32)
    return F.embedding(packed.int(), table).flatten(1)[:, :columns]


def _pairs(fmt: Format, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[256, 2]: the two values in each byte."""
    values = nibble_values(fmt)
    pairs = [(low, high) for high in values for low in values]
    return torch.tensor(pairs, dtype=dtype, device=device)
